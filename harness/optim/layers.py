"""What a model's parameters are for: which are its embeddings and its head, and how deep each one lies."""

import re

from torch import nn

from harness.config.parse import matches
from harness.engines.layout import ParamInfo, repeated_blocks

_EMBEDDING = re.compile(r"embed|(^|[._])(emb|wte|wpe|positions?|pos_\w+|\w+_tokens?|\w+_bias_table)($|\.)")
_HEAD = re.compile(r"(^|\.)(\w*_)?(head|heads|classifier|score)$|^fc$")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def is_convolution(param: ParamInfo) -> bool:
    """Whether it belongs to a convolution, perhaps through a parametrization such as weight norm."""
    return isinstance(param.sites[0][0], _CONVOLUTIONS) or len(param.shape) > 3


def is_embedding(param: ParamInfo) -> bool:
    """Whether it is a table of tokens or positions, or a patch embedding."""
    is_table = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module, _ in param.sites)
    return is_table or bool(_EMBEDDING.search(param.name))


def heads(model: nn.Module, params: list[ParamInfo]) -> set[str]:
    """The parameters of the layers that give the model's outputs.

    Those are the last layer of each module that the model declares as a head, or that has the name of one and lies in
    no block. If there is none, it is the model's last layer with a matrix.
    """
    declared = [getattr(model, name)() for name in ("get_output_embeddings", "get_classifier") if hasattr(model, name)]
    blocks = [path + "." for path in _blocks(model)]
    paths = [
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if any(module is it for it in declared) or (_HEAD.search(path) and not path.startswith(tuple(blocks)))
    ]
    matrices = [name for param in params for name in param.names if len(param.shape) > 1]
    found = [inside[-1] for path in paths if (inside := [it for it in matrices if it.startswith(path + ".")])]
    layers = {_module_of(name) or name for name in found or matrices[1:][-1:]}
    return {it.name for it in params if any(name in layers or _module_of(name) in layers for name in it.names)}


def depths(model: nn.Module, params: list[ParamInfo]) -> dict[str, int]:
    """Each parameter's layer, counted as in BEiT: 0 before the first block, then one a block, and one for the rest.

    In a model with no repeated blocks, each module with a matrix counts as one.
    """
    head, blocks = heads(model, params), _blocks(model)
    if not blocks:
        blocks = list(dict.fromkeys(_module_of(it.name) for it in params if len(it.shape) > 1 and not is_embedding(it)))
    numbers = {path: number for number, path in enumerate(filter(None, blocks), start=1)}
    has_matrix = {_module_of(param.name) for param in params if len(param.shape) > 1}
    has_matrix |= {  # and the other layers of a stem or a downsampling module
        _module_of(param.name)
        for param in params
        if (parent := _module_of(_module_of(param.name)))
        and any(_module_of(it) == parent for it in has_matrix)
        and not any(it.startswith(parent + ".") for it in numbers)
    }
    found, passed = {}, 0
    for param in params:
        path = param.name
        while path and path not in numbers:
            path = _module_of(path)
        if path:
            found[param.name] = passed = numbers[path]
        elif is_embedding(param):
            found[param.name] = 0
        elif param.name in head or passed == len(numbers):
            found[param.name] = len(numbers) + 1
        else:  # a downsampling layer goes with the block after it, and a norm with the layer before it
            found[param.name] = passed + (passed > 0 and _module_of(param.name) in has_matrix)
    return found


def exempt_from_decay(model: nn.Module, params: list[ParamInfo]) -> set[str] | None:
    """What the model or its parts list in `no_weight_decay()`, as timm's do. None if none has that method."""
    patterns, has_method = [], False
    for path, module in model.named_modules():
        prefix = path + "." if path else ""
        for method, form in (("no_weight_decay", "{}"), ("no_weight_decay_keywords", "*{}*")):
            if callable(getattr(module, method, None)):
                has_method = True
                patterns += [prefix + form.format(name) for name in getattr(module, method)()]
    return {it.name for it in params if any(matches(name, patterns) for name in it.names)} if has_method else None


def _blocks(model: nn.Module) -> list[str]:
    """The repeated blocks in the model's order. A stage with a list of `blocks` or `layers` stands for those."""
    outermost = repeated_blocks(model)
    found: list[str] = []
    for path, module in model.named_modules():
        if path in outermost:
            lists = {name: it for name, it in module.named_children() if name in ("blocks", "layers")}
            inner = [
                f"{path}.{name}.{number}"
                for name, children in lists.items()
                for number, child in children.named_children()
                if next(child.children(), None) is not None and next(child.parameters(), None) is not None
            ]
            found += inner or [path]
    return found


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]
