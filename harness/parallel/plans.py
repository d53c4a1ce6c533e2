"""Reads a tensor-parallel plan: which layers of a model are split, and whether their sizes allow that.

A plan maps patterns of module names to styles. An example is `{"mlp.up": "colwise", "mlp.down": "rowwise"}`. The user
can give a plan as `engine.tp_plan`. Otherwise the plan is the model's `tp_plan` attribute, which the built-in models
and many of transformers' models have.
"""

from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from harness.compat.torch_names import is_defined_in
from harness.errors import Refusal, listing, suggest
from harness.parallel.forwards import has_replaced_forward


@dataclass(frozen=True)
class Style:
    """How a linear layer is split.

    Attributes:
        is_colwise: Whether each rank computes some of the outputs. Otherwise the layer is rowwise: each rank reads some
            of the inputs, and the ranks' results are summed.
        parts: The number of equally large layers that are fused into this one, such as 3 for a joint projection of
            queries, keys and values. Each fused layer is split separately.
        is_whole_outside: Whether the layer takes and returns whole tensors. Otherwise a colwise layer returns only this
            rank's features, and must be followed by a rowwise layer that reads them.
    """

    is_colwise: bool
    parts: int = 1
    is_whole_outside: bool = False


# transformers has more styles than these, and a module with any other style stays whole. Most of the other styles only
# ask for a gradient to be summed over the ranks, which the engine always does.
STYLES = {
    "colwise": Style(True),
    "rowwise": Style(False),
    "packed_colwise": Style(True, parts=2),
    "qkv_colwise": Style(True, parts=3),
    "colwise_gather_output": Style(True, is_whole_outside=True),
    "rowwise_split_input": Style(False, is_whole_outside=True),
}
_STYLES_OF_MODELS = STYLES | {"unit_colwise": STYLES["colwise"], "unit_rowwise": STYLES["rowwise"]}


@dataclass(frozen=True)
class PlannedLayer:
    """A linear layer that is to be split.

    Attributes:
        path: The layer's name in the model.
        module: The layer, or peft's wrapper around it.
        parent: The module that holds the layer, such as an attention module or an MLP.
        style: How the layer is split.
    """

    path: str
    module: Any
    parent: Any
    style: Style

    @property
    def linear(self) -> Any:
        """The layer without peft's wrapper."""
        return getattr(self.module, "base_layer", self.module)

    @property
    def features(self) -> int:
        """The number of features that the ranks divide: a rowwise layer's inputs, or a colwise layer's outputs.

        For a fused layer, this counts the outputs of one part, such as the queries.
        """
        return self.linear.out_features // self.style.parts if self.style.is_colwise else self.linear.in_features

    @property
    def indivisible_count(self) -> int:
        """The number of pieces that the ranks share out: the layer's attention heads, or else its `features`.

        A head cannot be divided between ranks.
        """
        head_dim = getattr(self.parent, "head_dim", None)
        has_heads = isinstance(head_dim, int) and self.style.is_colwise and not self.style.is_whole_outside
        return self.features // head_dim if head_dim and has_heads and self.features % head_dim == 0 else self.features

    def shares_heads(self, size: int) -> bool:
        """Return whether several of `size` ranks must share each of the layer's heads.

        That happens in grouped-query attention, if a key or value projection has fewer heads than there are ranks.
        """
        is_grouped = self.path.endswith(("k_proj", "v_proj")) and hasattr(self.parent, "num_key_value_groups")
        heads = self.indivisible_count
        return is_grouped and heads < size and size % heads == 0 and self.features % size == 0

    def allows(self, size: int) -> bool:
        """Return whether the layer can be split among `size` ranks."""
        return self.indivisible_count % size == 0 or self.shares_heads(size)


def read(model: Any, users_plan: dict[str, str]) -> list[PlannedLayer]:
    """Return the layers of `model` that `users_plan` names. If `users_plan` is empty, use the model's own plan.

    The model's own plan may also name the embedding and the head. Those two layers are not returned here, but by
    `vocabulary_layers`.

    Raises:
        Refusal: There is no plan, or the user's plan names something that cannot be split.
    """
    modules = dict(model.named_modules())
    layers: dict[str, PlannedLayer] = {}
    for pattern, name in (users_plan or getattr(model, "tp_plan", None) or {}).items():
        paths = [path for path in modules if fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}")]
        paths = [path for path in paths if not hasattr(modules[path.rpartition(".")[0]], "base_layer")]
        if users_plan and not paths:
            linear = {path.rpartition(".")[2] for path, module in modules.items() if isinstance(module, nn.Linear)}
            hint = suggest(pattern.rpartition(".")[2], linear)
            raise Refusal(f"engine.tp_plan has {pattern}, which matches no module.", hint)
        if users_plan and name not in STYLES:
            raise Refusal(f"engine.tp_plan has the style {name}.", suggest(str(name), STYLES))
        if name not in _STYLES_OF_MODELS:
            continue
        for path in paths:
            layer = PlannedLayer(path, modules[path], modules[path.rpartition(".")[0]], _STYLES_OF_MODELS[name])
            if _is_plain_linear(layer.linear):
                layers.setdefault(path, layer)
            elif users_plan:
                raise Refusal(f"engine.tp_plan names {path}, which is no plain nn.Linear.", "Name only such layers.")
    head = None if users_plan else head_of(model)
    planned = [layer for layer in layers.values() if layer.module is not head]
    if not planned:
        raise Refusal(
            f"engine.tp_size is set, but {type(model).__name__} has no plan for tensor parallelism.",
            "Give one, such as '+engine.tp_plan={up: colwise, down: rowwise}'.",
        )
    holders = _holders(model)
    if tied := [layer.path for layer in planned if len(holders[layer.linear.weight]) > 1]:
        raise Refusal(f"{listing(tied, 3)}: tied weights cannot be split.", "Give an engine.tp_plan without them.")
    return planned


def vocabulary_layers(model: Any) -> tuple[Any, Any] | None:
    """Return the embedding and the head of the language `model` if both can be split by vocabulary, or else None."""
    head = head_of(model)
    if type(head) is not nn.Linear or has_replaced_forward(head):
        return None
    embedding, holders = model.get_input_embeddings(), _holders(model)
    is_known = isinstance(embedding, nn.Embedding) and is_defined_in(type(embedding), "torch.", "transformers.")
    if not is_known or embedding.max_norm is not None:
        return None
    parameters = [*embedding.parameters(), *head.parameters()]
    return (embedding, head) if all(holders[parameter] <= {embedding, head} for parameter in parameters) else None


def head_of(model: Any) -> Any:
    """Return the layer of the language `model` that computes the logits, or None if the model declares none."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def _is_plain_linear(module: nn.Module) -> bool:
    is_float8 = is_defined_in(type(module), "harness.engines.transforms.float8.")
    return (type(module) is nn.Linear or is_float8) and not has_replaced_forward(module)


def _holders(model: nn.Module) -> dict[nn.Parameter, set[nn.Module]]:
    """Return, for each parameter of the model, the modules that hold it."""
    holders = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[parameter].add(module)
    return holders
