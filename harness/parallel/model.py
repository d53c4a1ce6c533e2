"""Applies the tensor, context and expert parallelism that the `engine` section asks for to one model."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import nn

from harness.compat.torch_names import is_defined_in
from harness.config.schema import EngineConfig
from harness.errors import Refusal, listing
from harness.parallel import context, plans, tensor
from harness.parallel.expert import ExpertSplit, experts_of
from harness.parallel.forwards import Forward, replace_forward, wrap_forward
from harness.parallel.groups import Group, Groups
from harness.parallel.plans import PlannedLayer
from harness.parallel.sequence import RandomStreams, SequenceSplit
from harness.parallel.tensor import Cut, TensorSplit


class HeadSplit(NamedTuple):
    """The groups that share the computation of a language model's loss.

    Attributes:
        vocabulary: The ranks that each compute the logits for a part of the vocabulary.
        tokens: The ranks that each compute the loss for a part of the batch's tokens.
    """

    vocabulary: Group
    tokens: Group


def head_split_of(head: nn.Module) -> HeadSplit | None:
    """Return how the loss of a model with the output layer `head` is divided, or None if it is not divided."""
    # `ParallelModel` sets `split` on the wrapped `forward`. A deep copy of the model has the original `forward`, and so
    # has no `split`.
    return getattr(head.forward, "split", None)


def require_divisible(model: nn.Module, config: EngineConfig) -> tuple[Any, list[nn.Module], list[PlannedLayer]]:
    """Check that `model` can be divided as `config` asks, without changing it.

    Returns:
        The core model, its blocks, and the layers that tensor parallelism is to split. The core model is usually
        `model` itself. If `model` is a wrapper, such as a peft model, it is the built-in or transformers model inside.

    Raises:
        Refusal: The model cannot be divided in this way, or among this many ranks.
    """
    core: Any = next((module for module in model.modules() if hasattr(module, "tp_plan")), model)
    stack, name = _stack_of(core), type(core).__name__
    layers = plans.read(model if config.tp_plan else core, config.tp_plan) if config.tp_size > 1 else []
    if misfit := next((layer for layer in layers if not layer.allows(config.tp_size)), None):
        unit = "features" if misfit.indivisible_count == misfit.features else "heads"
        counts = f"the {misfit.indivisible_count} {unit} of {misfit.path}"
        _require_size("tp_size", config, lambda size: all(layer.allows(size) for layer in layers), counts)
    if config.cp_size > 1:
        if reason := context.why_not_divisible(core, stack):
            raise Refusal(f"engine.cp_size cannot divide the tokens of {name}: {reason}.", "Set it to 1.")
        has_config = hasattr(core, "config")
        heads = core.config.get_text_config().num_attention_heads if has_config else core.blocks[0].attention.heads
        splits_heads = any(
            "attention" in type(layer.parent).__name__.lower() and not layer.style.is_whole_outside for layer in layers
        )
        own = max(1, heads // config.tp_size) if splits_heads else heads
        counts = f"the {own} attention heads" + (" of a tensor-parallel rank" if splits_heads else "")
        _require_size("cp_size", config, lambda size: own % size == 0, counts)
    if config.ep_size > 1:
        if not (numbers := [module.num_experts for module in experts_of(core)]):
            raise Refusal(
                f"engine.ep_size is set, but {name} has no experts that transformers can divide.", "Set it to 1."
            )
        _require_size("ep_size", config, lambda size: math.gcd(*numbers) % size == 0, f"the {min(numbers)} experts")
    return core, stack, layers


def _require_size(name: str, config: EngineConfig, allows: Callable[[int], bool], counts: str) -> None:
    """Refuse the value of `engine.<name>` unless `allows(value)` is true.

    `counts` is a phrase for the message that says what the ranks must divide, such as "the 12 attention heads".
    """
    if not allows(size := getattr(config, name)):
        sizes = [other for other in range(1, 1025) if allows(other)]
        raise Refusal(f"engine.{name}={size} does not divide {counts}.", f"These sizes would: {listing(sizes, 12)}.")


class ParallelModel:
    """Wraps the layers of `model` as `config` asks, for the ranks in `groups`. Call `wrap_blocks` afterwards.

    The parameters are left whole. The engine later replaces each parameter in `cuts` with this rank's slice.

    Args:
        model: The user's model. It may be a wrapper, such as a peft model, around a built-in or transformers model.
        config: The `engine` section.
        groups: This rank's groups.
        draws: Whether dropout draws real random numbers. It is false if the model runs on fake tensors.

    Attributes:
        cuts: How each split parameter is divided.
        layers: The linear layers that tensor parallelism splits.
        blocks: The blocks that run on a part of the tokens.
        split: Says how the tokens are divided, and can turn the division off for a check.
        experts: The division of the experts under expert parallelism, and otherwise None.
        has_users_plan: Whether the split layers are those of `engine.tp_plan`, and not of the model's own plan.
        description: Which of sequence parallelism and loss parallelism are in use, such as "sequence and loss".

    Raises:
        Refusal: The model cannot be divided in this way, or among this many ranks.
    """

    def __init__(self, model: nn.Module, config: EngineConfig, groups: Groups, draws: bool = True) -> None:
        self.model, self.groups, self.has_users_plan = model, groups, bool(config.tp_plan)
        core, stack, self.layers = require_divisible(model, config)
        is_sequence_parallel = (
            bool(self.layers)
            and not context.why_not_divisible(core, stack)
            and tensor.allows_sequence_parallelism(self.layers, stack)
        )
        self.split = SequenceSplit(groups, is_sequence_parallel, RandomStreams(groups.rank) if draws else None)
        self._attention = context.AttentionOverHeads(core, stack, self.split) if config.cp_size > 1 else None
        self.blocks = stack if is_sequence_parallel or self._attention else []
        if self.blocks and hasattr(core, "base_model"):
            wrap_forward(core.base_model, self.split.join_recorded)
        if (self.blocks or self.layers) and hasattr(core, "base_model"):
            wrap_forward(core.base_model, self._refusing_partial_attentions, core.config)

        layers = TensorSplit(groups.tp, self.split)
        layers.split_layers(self.layers, _may_have_dropout(model))
        vocabulary = plans.vocabulary_layers(core) if self.layers and not config.tp_plan else None
        if vocabulary and not groups.tp.lengths(vocabulary[0].num_embeddings)[-1]:
            vocabulary = None  # The vocabulary is so small that the last rank would get none of it.
        if vocabulary:
            layers.split_vocabulary(*vocabulary)
        head = plans.head_of(core)
        if vocabulary or (self._attention and type(head) is nn.Linear):
            replace_forward(head, head.forward)
            head.forward.split = HeadSplit(groups.tp if vocabulary else Group(), groups.cp)
        self.experts = ExpertSplit(core, groups.ep) if config.ep_size > 1 else None
        self.cuts: dict[nn.Parameter, Cut] = layers.cuts | (self.experts.cuts if self.experts else {})
        kinds = {"sequence": is_sequence_parallel, "loss": vocabulary}
        self.description = " and ".join(kind for kind, is_on in kinds.items() if is_on)

    def refuse_own_checkpointing(self) -> None:
        """Refuse transformers' checkpointing of the blocks, which would recompute them as if they had all tokens.

        The native schedule needs no such check. FSDP2 gives each block a new class, which turns that checkpointing off.
        """
        if any(getattr(block, "gradient_checkpointing", False) for block in self.blocks):
            raise Refusal(
                "transformers' own gradient checkpointing cannot recompute a block under engine.cp_size.",
                "Remove the call that enables it, and set engine.activation_checkpointing=true.",
            )

    def wrap_blocks(self) -> None:
        """Make the blocks run on this rank's tokens. Call this after compiling them, and before checkpointing them."""
        self.split.wrap_blocks(self.blocks, self._attention.installed if self._attention else nullcontext)

    def _refusing_partial_attentions(self, config: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Call the `forward` of a transformers model with this `config`. Refuse to return a part of its attentions."""
        output = forward(*args, **kwargs)
        is_divided = self.layers or self.split.last_length
        if is_divided and kwargs.get("output_attentions", getattr(config, "output_attentions", False)):
            raise Refusal(
                "output_attentions is set, but under engine.tp_size or cp_size no rank has all attention weights.",
                "Set both sizes to 1.",
            )
        return output


def _stack_of(core: Any) -> list[nn.Module]:
    """Return the blocks of a built-in or transformers model in order, or no blocks for any other model."""
    if not is_defined_in(type(core), "harness.models.") and not hasattr(core, "base_model"):
        return []
    body = core.get_decoder() if hasattr(core, "get_decoder") else core
    stacks = [module for module in body.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    return list(max(stacks, key=lambda stack: sum(map(nn.Parameter.numel, stack.parameters())), default=[]))


def _may_have_dropout(model: nn.Module) -> bool:
    """Return False only if the model is known to use no dropout.

    A class of the user's may call `F.dropout` with a constant, which cannot be seen from outside. The known libraries
    keep the rate in a float attribute, and either the attribute or the module's class has "drop" in its name.
    `nn.Dropout.p` and `attention_dropout` are examples.
    """
    for module in model.modules():
        if not is_defined_in(type(module), "torch.", "harness.", "transformers.", "peft."):
            return True
        for name, value in vars(module).items():
            if isinstance(value, float) and value and "drop" in f"{type(module).__name__} {name}".lower():
                return True
    return False
