"""Converting between the tensors in transformers' files and those in its models, by transformers' own rules.

A file differs from its model if transformers has renamed, fused or split tensors since the weights were published.
The rules run on lazy tensors (see `lazy_tensors.py`), so no conversion needs the whole state dict in memory.
"""

import copy
import re
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.format.source import TensorSource
from harness.compat.transformers_names import ignored_on_load
from harness.errors import Refusal, first_line
from harness.pretrained.lazy_tensors import derive

# Buffers that earlier versions of transformers saved, and that its models now compute.
_FORMER_BUFFERS = [r"\.inv_freq$", r"\.position_ids$", r"\.(attn|attention)\.(masked_)?bias$"]


def is_transformers_model(model: Any) -> bool:
    """Return whether `model` is a PreTrainedModel, without importing transformers."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


@torch.no_grad()
def as_loaded(source: TensorSource, model: Any, names: Collection[str]) -> TensorSource:
    """Return the tensors of `source` as `from_pretrained` would give them to `model`, whose tensors have these `names`.

    If the conversion of a key of `source` gives a name that is not among `names`, the tensor keeps its old key.

    Raises:
        Refusal: One of transformers' conversions fails.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    known = dict.fromkeys(names, True)  # `rename_source_key` wants a state dict, but only looks up its keys

    def convert(state: dict[str, Tensor]) -> dict[str, str | Tensor]:
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        entries: dict[str, str | Tensor] = {}
        pending: dict[str, Any] = {}  # for each tensor to be computed, a converter that collects its inputs
        for key in sorted(state, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
            if name not in known or (pattern is None and name in entries):
                entries[key] = key
            elif pattern is None:
                entries[name] = key
            else:
                pending[name] = pending.get(name) or copy.deepcopy(by_pattern[pattern])
                pending[name].add_tensor(name, key, pattern, state[key].detach)  # takes a function that gives a tensor
        for name, converter in pending.items():
            try:
                made = converter.convert(name, model=model, config=model.config)
            except Exception as error:
                raise Refusal(f"transformers cannot make {name} from the weights: {first_line(error)}") from None
            if isinstance(made, tuple):  # the first releases of transformers 5 also return errors
                made = made[0]
            entries |= {target: value[0] if isinstance(value, list) else value for target, value in made.items()}
        return entries

    return derive(source, convert)


@torch.no_grad()
def as_saved(source: TensorSource, model: Any) -> TensorSource:
    """Return the tensors of `model`, given in `source`, with the keys and shapes that `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    return derive(source, lambda state: revert_weight_conversion(model, state))


def ignorable_names(model: Any, missing: list[str], unexpected: list[str]) -> set[str]:
    """Return those of the `missing` and the `unexpected` names that `from_pretrained` would ignore for `model`."""

    def matching(names: list[str], patterns: list[str]) -> set[str]:
        return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}

    may_lack, may_have = ignored_on_load(model)
    return matching(missing, may_lack) | matching(unexpected, may_have + _FORMER_BUFFERS)
