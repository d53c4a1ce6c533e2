"""Infers the roles of a model's parameters from module types and names.

`groups.py` needs two such facts. Muon leaves embeddings and output layers to AdamW, so those must be recognised.
Layer-wise learning rate decay needs to know how deep in the model each parameter lies.
"""

import re

from torch import nn

from harness.config.parse import matches
from harness.engines.layout import ParamInfo, repeated_blocks

_EMBEDDING = re.compile(r"embed|(^|[._])(emb|wte|wpe|positions?|pos_\w+|\w+_tokens?|\w+_bias_table)($|\.)")
_HEAD = re.compile(r"(^|\.)(\w*_)?(head|heads|classifier|score)$|^fc$")
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED_CONVOLUTIONS)


def is_convolution(param: ParamInfo) -> bool:
    """Return whether `param` belongs to a convolution.

    Any parameter of four or more dimensions counts, since a parametrization such as weight norm moves a convolution's
    kernel into a module of another type.
    """
    return isinstance(param.sites[0][0], _CONVOLUTIONS) or len(param.shape) > 3


def input_groups(param: ParamInfo) -> int:
    """Return the number of channel groups if `param` is stored with its input channels first, and otherwise 0.

    Most weights have the output channels in dimension 0, and give 0. A transposed convolution gives its `groups`, and
    GPT-2's linear layer gives 1.
    """
    module = param.sites[0][0]
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        return module.groups
    return int(type(module).__name__ == "Conv1D")  # GPT-2's linear layer stores its weight transposed.


def is_embedding(param: ParamInfo) -> bool:
    """Return whether `param` belongs to a token, position or patch embedding."""
    is_table = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module, _ in param.sites)
    return is_table or bool(_EMBEDDING.search(param.name))


def heads(model: nn.Module, params: list[ParamInfo]) -> set[str]:
    """Return the names of those `params` that belong to the output layers of `model`.

    A module is a *head* if the model declares it as one, as transformers' and timm's models do. A module outside the
    repeated blocks is also a head if it has a name such as `classifier`. The output layer of a head is the head's last
    layer with a matrix. If no head is found, the model's last layer with a matrix is the output layer. But a model with
    no head and only one matrix has no output layer.
    """
    declared = [getattr(model, name)() for name in ("get_output_embeddings", "get_classifier") if hasattr(model, name)]
    block_prefixes = tuple(path + "." for path in _blocks(model))
    matrices = [name for param in params for name in param.names if len(param.shape) > 1]
    last_matrices = []
    for path, module in model.named_modules(remove_duplicate=False):
        if any(module is head for head in declared) or (_HEAD.search(path) and not path.startswith(block_prefixes)):
            last_matrices += [name for name in matrices if name.startswith(path + ".")][-1:]
    layers = {_parent(name) or name for name in last_matrices or matrices[1:][-1:]}
    return {param.name for param in params if any(name in layers or _parent(name) in layers for name in param.names)}


def depths(model: nn.Module, params: list[ParamInfo]) -> dict[str, int]:
    """Return the layer number in `model` of each of `params`, by name.

    Layers are counted as in BEiT. Whatever precedes the first block is layer 0, each repeated block is one layer, and
    whatever follows the last block is the top layer. In a model with no repeated blocks, each module with a matrix
    counts as a block.
    """
    head = heads(model, params)
    matrices = [param for param in params if len(param.shape) > 1]
    blocks = _blocks(model) or dict.fromkeys(_parent(param.name) for param in matrices if not is_embedding(param))
    block_numbers = {path: number for number, path in enumerate(filter(None, blocks), start=1)}
    matrix_layers = {_parent(param.name) for param in matrices}
    # `stems` has the paths of the stems and downsampling modules, such as a Sequential of a norm and a convolution
    # between two stages. Such a module contains no block, and one of its children holds a matrix. All its children,
    # including the norms, get the same layer number.
    stems = {
        path
        for path in map(_parent, matrix_layers)
        if path and not any(block.startswith(path + ".") for block in block_numbers)
    }
    found = {}
    last_block = 0
    for param in params:
        block, layer = param.name, _parent(param.name)
        while block and block not in block_numbers:
            block = _parent(block)
        # A head may have a name such as `unembed`. A head that is tied to an embedding table counts as that table.
        is_linear_head = param.name in head and all(isinstance(module, nn.Linear) for module, _ in param.sites)
        if block:
            found[param.name] = last_block = block_numbers[block]
        elif is_embedding(param) and not is_linear_head:
            found[param.name] = 0
        elif param.name in head or last_block == len(block_numbers):
            found[param.name] = len(block_numbers) + 1
        elif last_block and (layer in matrix_layers or _parent(layer) in stems):
            found[param.name] = last_block + 1  # A downsampling layer goes with the block after it.
        else:
            found[param.name] = last_block  # A norm goes with the block before it.
    return found


def exempt_from_decay(model: nn.Module, params: list[ParamInfo]) -> set[str]:
    """Return the names of those `params` that `model` or its submodules exempt from weight decay.

    A module lists such parameters in `no_weight_decay()` or `no_weight_decay_keywords()`, as timm's modules do.
    """
    patterns = []
    for path, module in model.named_modules():
        prefix = path + "." if path else ""
        for method, form in (("no_weight_decay", "{}"), ("no_weight_decay_keywords", "*{}*")):
            if callable(getattr(module, method, None)):
                patterns += [prefix + form.format(name) for name in getattr(module, method)()]
    return {param.name for param in params if any(matches(name, patterns) for name in param.names)}


def _blocks(model: nn.Module) -> list[str]:
    """Return the paths of the repeated blocks, in order.

    If a repeated module is a stage with a container named `blocks` or `layers`, the blocks in that container are
    listed instead of the stage.
    """
    outermost = repeated_blocks(model)
    found: list[str] = []
    for path, module in model.named_modules():
        if path in outermost:
            inner = [
                f"{path}.{name}.{number}"
                for name, container in module.named_children()
                if name in ("blocks", "layers")
                for number, child in container.named_children()
                if list(child.children()) and list(child.parameters())
            ]
            found += inner or [path]
    return found


def _parent(name: str) -> str:
    """Return the path of the module that holds a parameter or a module."""
    return name.rpartition(".")[0]
