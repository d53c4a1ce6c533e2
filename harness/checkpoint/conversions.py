"""Between the names in transformers' files and those of its models, by transformers' own tables."""

import copy
import re
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.lazy import derive
from harness.checkpoint.source import Source
from harness.compat.transformers_names import ignored_on_load
from harness.errors import Refusal, first_line


def is_transformers_model(model: Any) -> bool:
    """It does not import transformers."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def as_loaded(source: Source, model: Any, names: Collection[str]) -> Source:
    """The file as `from_pretrained` gives it to a model with these `names`. Other keys stay as they are."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    def convert(state: dict[str, Tensor]) -> dict[str, str | Tensor]:
        rules, prefix, known = get_model_conversion_mapping(model), model.base_model_prefix, dict.fromkeys(names, True)
        renamings = [it for it in rules if isinstance(it, loading.WeightRenaming)]
        converters = [it for it in rules if isinstance(it, loading.WeightConverter)]
        by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
        entries: dict[str, str | Tensor] = {}
        pending: dict[str, Any] = {}
        for key in sorted(state, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
            if name not in known or (pattern is None and name in entries):
                entries[key] = key
            elif pattern is None:
                entries[name] = key
            else:
                pending[name] = pending.get(name) or copy.deepcopy(by_pattern[pattern])
                pending[name].add_tensor(name, key, pattern, state[key].detach)
        for name, converter in pending.items():
            try:
                made = converter.convert(name, model=model, config=model.config)
            except Exception as error:
                raise Refusal(f"transformers cannot make {name} from the weights: {first_line(error)}") from None
            made = made[0] if isinstance(made, tuple) else made  # its first releases of version 5 also return errors
            entries |= {it: values[0] if isinstance(values, list) else values for it, values in made.items()}
        return entries

    with torch.no_grad():
        return derive(source, convert)


def as_saved(source: Source, model: Any) -> Source:
    """The reverse: a model's tensors as `save_pretrained` writes them, which is how other programs read them too."""
    from transformers.core_model_loading import revert_weight_conversion

    with torch.no_grad():
        return derive(source, lambda state: revert_weight_conversion(model, state))


def excused(model: Any, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
    """Those of the two kinds of names that the model's class says do not matter."""
    may_lack, may_have = ignored_on_load(model)
    may_have += [r"\.inv_freq$", r"\.position_ids$", r"\.(attn|attention)\.(masked_)?bias$"]  # old versions' buffers
    return (
        [name for name in missing if any(re.search(it, name) for it in may_lack)],
        [name for name in unexpected if any(re.search(it, name) for it in may_have)],
    )
