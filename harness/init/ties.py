"""A model from transformers whose config ties two tensors that its weights have apart, as Flan-T5's do.

`from_pretrained` then unties them, and so does this.
"""

from typing import Any

import torch
from torch import nn

from harness.checkpoint import conversions
from harness.checkpoint.description import unwrapped
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.source import Source
from harness.compat.torch_names import parameter_slots
from harness.config.schema import InitConfig
from harness.distributed.world import World
from harness.engines.layout import list_parameters
from harness.engines.tree import base_of
from harness.init import weights
from harness.init.task_modules import modules_of
from harness.init.teachers import mark_of

_COMPARED = 2**16  # elements, at each end


def follow_weights(model: nn.Module, task: Any, init: InitConfig, stored: Manifest | None, world: World) -> None:
    """Collective. Untie what the `stored` checkpoint, or else the starting weights, have apart. Teachers too."""
    _follow(model, init, stored["aliases"] if stored else None, world)
    for module in modules_of(task, model, [])[1].values():
        if mark := mark_of(module):
            _follow(module, mark.init, None, world)


def _follow(model: nn.Module, init: InitConfig, aliases: dict[str, str] | None, world: World) -> None:
    tied = [it for it in list_parameters(model) if len(it.names) > 1]
    if not tied or not conversions.is_transformers_model(unwrapped(model)):
        return
    source = weights.open_by_own_names(model, init, world) if aliases is None else None

    def is_apart(name: str, other: str) -> bool:
        if aliases is not None:
            return aliases.get(name, name) != aliases.get(other, other)
        return source is not None and _differ(source, name, other)

    for param in tied:
        old, names = param.tensor, [name for name in param.names if source is None or name in source.shapes]
        tensors = dict.fromkeys(names[:1], old)  # one for each group of names that stay tied
        for name in names[1:]:
            if (first := next((it for it in tensors if not is_apart(name, it)), None)) is None:
                tensors[first := name] = nn.Parameter(old.detach().clone(), old.requires_grad)
                base_of(model).update([name] if param.name in base_of(model) else [])
            module, attribute = param.sites[param.names.index(name)]
            parameter_slots(module)[attribute] = tensors[first]


def _differ(source: Source, name: str, other: str) -> bool:
    """Only the ends are read. Loading compares all of what stays tied."""
    total = source.shapes[name].numel()
    if source.shapes[name] != source.shapes[other]:
        return False  # which loading refuses
    first, second = torch.empty(2, min(total, _COMPARED))
    for start in (0, total - len(first)):
        source.read(name, start, first)
        source.read(other, start, second)
        if not torch.equal(first, second):
            return True
    return False
