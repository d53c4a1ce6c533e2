"""Context parallelism by all-to-all over heads, as in DeepSpeed-Ulysses.

Outside attention, a rank has all heads of some tokens. Just before attention, an all-to-all gives the rank some heads
of all tokens. Just after attention, a second all-to-all restores the first layout. The model's own attention function
therefore runs unchanged, with its own masks for padding, packed documents and sliding windows.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from harness.compat.torch_names import is_defined_in
from harness.compat.transformers_names import attention_name
from harness.parallel.forwards import Forward, shadowing, wrap_forward
from harness.parallel.sequence import SequenceSplit

# The entries of a transformers config's `layer_types` that stand for attention layers.
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def why_not_divisible(model: Any, blocks: list[nn.Module]) -> str | None:
    """Return why the `blocks` of `model` cannot run on a part of the tokens, or None if they can."""
    if not blocks or not all(is_defined_in(type(block), "harness.models.", "transformers.") for block in blocks):
        return "its blocks are neither the built-in ones nor transformers' own"
    if not hasattr(model, "config"):
        return None
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return "it is not a single stack of blocks over text"
    other_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _ATTENTION_TYPES
    mixers = (nn.Conv1d, nn.RNNBase)
    if other_types or any(isinstance(module, mixers) for block in blocks for module in block.modules()):
        return "it mixes tokens outside attention, in recurrent or convolutional layers"
    if any(value for module in model.modules() for name, value in vars(module).items() if "layerdrop" in name):
        return "it skips layers at random"
    if not model.is_backend_compatible():
        return "its attention does not go through transformers' AttentionInterface"
    return None


class AttentionOverHeads:
    """Lets attention in the `blocks` of `model` see all tokens, although `split` divides the tokens among the ranks.

    The harness's built-in models have their attention modules wrapped permanently. transformers' models look up their
    attention function in a registry, so each of their blocks must run inside `with self.installed()`.
    """

    def __init__(self, model: Any, blocks: list[nn.Module], split: SequenceSplit) -> None:
        self._split, self._config = split, model.config.get_text_config() if hasattr(model, "config") else None
        if self._config is None:
            for block in blocks:
                wrap_forward(block.get_submodule("attention.core"), self._built_in)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Inside the `with` block, add the all-to-alls to the attention function that the transformers model uses."""
        if self._config is None:
            yield
            return
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

        name = attention_name(self._config)
        attend = functions.get(name)
        functions[name] = partial(self._of_transformers, attend)
        try:
            yield
        finally:
            # The registry keeps assigned entries apart from the registered functions, so deleting our entry uncovers
            # the registered function. If our entry replaced one that the user's code had assigned, put that one back.
            del functions[name]
            if functions.get(name) is not attend:
                functions[name] = attend

    def _built_in(self, forward: Forward, *projections: Tensor) -> Tensor:
        """Run a built-in model's attention. All tensors have the shape (batch, heads, tokens, features)."""
        if not self._split.length:
            return forward(*projections)
        return self._to_tokens(forward(*map(self._to_heads, projections)))

    def _of_transformers(
        self, attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        """Run transformers' attention function `attend`. If it is None, run the model's own eager function."""
        attend = attend or sys.modules[type(module).__module__].eager_attention_forward
        # Each rank must get equally many key-value heads, so repeat the heads to a multiple of the number of ranks.
        repeats = math.lcm(key.shape[1], self._split.cp.size) // key.shape[1]
        if repeats > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        with shadowing(module, "num_key_value_groups", query.shape[1] // key.shape[1]):
            output, _ = attend(module, *map(self._to_heads, (query, key, value)), *args, **kwargs)
        return self._to_tokens(output.transpose(1, 2)).transpose(1, 2).contiguous(), None

    def _to_heads(self, part: Tensor) -> Tensor:
        """Collective. Trade all heads of this rank's tokens for this rank's heads of all tokens."""
        group = self._split.cp
        lengths = group.lengths(self._split.length)
        # The rows are ordered by the receiving rank, and then by token.
        rows = part.unflatten(1, (group.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        return group.all_to_all(rows, [lengths[group.rank]] * group.size, lengths).permute(1, 2, 0, 3)

    def _to_tokens(self, part: Tensor) -> Tensor:
        """Collective. Undo `_to_heads`."""
        group = self._split.cp
        lengths = group.lengths(self._split.length)
        rows = group.all_to_all(part.permute(2, 0, 1, 3), lengths, [lengths[group.rank]] * group.size)
        return rows.unflatten(0, (group.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)
