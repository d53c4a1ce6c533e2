"""Untying tensors that a transformers model's config ties, but for which its weights file has different values.

Flan-T5's embedding and head are such a pair, and transformers' `from_pretrained` unties them too. The tensors have to
be untied before the model is sharded.
"""

from typing import Any

import torch
from torch import nn

from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.format.source import TensorSource
from harness.compat.torch_names import parameter_slots
from harness.config.schema import InitConfig
from harness.distributed.world import World
from harness.engines.layout import list_parameters
from harness.engines.tree import base_of
from harness.init import weights
from harness.init.task_modules import modules_of
from harness.init.teachers import mark_of
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import unwrap_peft

_COMPARED_ELEMENTS = 2**16  # the number of elements that `_differ` compares at each end of two tensors


def untie_as_stored(model: nn.Module, task: Any, init: InitConfig, stored: Manifest | None, world: World) -> None:
    """Collective. Untie the tied parameters that have different values in the weights which are about to be loaded.

    Args:
        model: The model, before it is sharded.
        task: The task object. Its frozen models are untied too, each according to its own weights.
        init: The `init` section, which names the initial weights. In a new run, those weights decide what is untied.
        stored: The manifest of the checkpoint to be loaded, if any. Its `aliases` record which parameters were tied
            when it was saved, and only those stay tied.
        world: The job's ranks.
    """
    _untie(model, init, stored["aliases"] if stored else None, world)
    for module in modules_of(task, model, [])[1].values():
        if mark := mark_of(module):
            _untie(module, mark.init, None, world)


def _untie(model: nn.Module, init: InitConfig, aliases: dict[str, str] | None, world: World) -> None:
    tied = [param for param in list_parameters(model) if len(param.names) > 1]
    if not tied or not is_transformers_model(unwrap_peft(model)):
        return
    source = weights.open_unchecked(model, init, world) if aliases is None else None

    def stay_tied(name: str, other: str) -> bool:
        if aliases is not None:
            return aliases.get(name, name) == aliases.get(other, other)
        return source is None or not _differ(source, name, other)

    for param in tied:
        shared = param.tensor
        names = [name for name in param.names if source is None or name in source.shapes]
        # Sort the names into groups that stay tied. `groups` maps the first name of each group to the group's tensor.
        groups = dict.fromkeys(names[:1], shared)
        for name in names[1:]:
            first = next((other for other in groups if stay_tied(name, other)), name)
            if first == name:
                groups[name] = nn.Parameter(shared.detach().clone(), shared.requires_grad)
                if param.name in base_of(model):
                    base_of(model).add(name)
            module, attribute = param.sites[param.names.index(name)]
            parameter_slots(module)[attribute] = groups[first]


def _differ(source: TensorSource, name: str, other: str) -> bool:
    """Return whether two tensors differ in their first or last elements.

    If the tensors differ only in the middle, they stay tied. Loading then compares them in full, and refuses the file.
    """
    if source.shapes[name] != source.shapes[other]:
        return False  # loading refuses this file, with a message that gives the shapes
    total = source.shapes[name].numel()
    first, second = torch.empty(2, min(total, _COMPARED_ELEMENTS))
    for start in (0, total - len(first)):
        source.read(name, start, first)
        source.read(other, start, second)
        if not torch.equal(first, second):
            return True
    return False
