"""What a model's own `state_dict()` makes of its parameters and buffers: extra state, and the work of its hooks.

Parameters and buffers are always saved as they are, under their own names. This is what has to be saved besides, so
that the model gets all its state back, and so that an export equals the state dict that plain PyTorch would give.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint.naming import Naming
from harness.compat.torch_names import has_own_state_dict, tree_map_only
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.engines.on_demand.bindings import binding_of
from harness.errors import Refusal, listing


@dataclass(frozen=True)
class Part:
    """One of the task's modules, with the names that it has by itself. It stands in for the engine that holds it."""

    model: nn.Module
    layout: Layout
    engine: Engine

    @property
    def world(self) -> World:
        """The engine's ranks."""
        return self.engine.world

    def settle(self, thoroughly: bool = False) -> list[str]:
        """As the engine does."""
        changed = set(self.engine.settle(thoroughly))
        tensors = {id(it.tensor) for it in self.engine.layout.params if it.name in changed}
        return [param.name for param in self.layout.params if id(param.tensor) in tensors]


def is_customised(model: nn.Module) -> bool:
    """Whether any of its modules has a hand in saving or loading."""
    return any(map(has_own_state_dict, model.modules()))


def describe(engine: Engine | Part) -> tuple[Naming, dict[str, Any]]:
    """Collective. How the state dict names the parameters and buffers, and its other entries, with their values."""
    if not is_customised(engine.model):
        return Naming(), {}
    layout = engine.layout
    own: dict[str, Tensor] = {name: param.tensor for param in layout.params for name in param.names} | layout.buffers
    own = {name: tensor for name, tensor in own.items() if not layout.is_tasks(name)}
    names = {id(tensor): name for name, tensor in reversed(own.items())}
    renamed, kept, added = {}, set(), {}
    for key, value in _state_dict(engine.model).items():
        if key in own and _is_same(value, own[key]):
            kept.add(key)
        elif id(value) in names:
            renamed[key] = names[id(value)]
        else:
            added[key] = tree_map_only(Tensor, Tensor.detach, value)
    engine.settle()
    return Naming(renamed, [name for name in own if name not in kept]), added


def load(engine: Engine | Part, added: dict[str, Any]) -> list[str]:
    """Collective. Have the model load these entries beside its present tensors, through its own hooks.

    Returns the names of the parameters that the hooks have written to.
    """
    state = _state_dict(engine.model)
    own = set(state)
    state.update(added)
    with torch.no_grad():
        result = engine.model.load_state_dict(state, **_if_accepted(engine.model.load_state_dict, strict=False))
    if unknown := [key for key in getattr(result, "unexpected_keys", ()) if key in added and key not in own]:
        raise Refusal(
            f"the weights hold {listing(unknown)}, which the model does not take.",
            "Use the model that they were saved from, or init.weights with such names in init.allow_unexpected=[...].",
        )
    return engine.settle(thoroughly=True)


def _state_dict(model: nn.Module) -> dict[str, Any]:
    """With the parameters themselves in it, so that only a hook that reads one has it gathered."""
    with torch.no_grad():
        return model.state_dict(**_if_accepted(model.state_dict, keep_vars=True))


def _if_accepted(method: Any, **keyword: Any) -> dict[str, Any]:
    try:
        inspect.signature(method).bind_partial(**keyword)
    except TypeError:
        return {}
    return keyword


def _is_same(value: Any, own: Tensor) -> bool:
    if value is own or not isinstance(value, Tensor):
        return value is own
    binding = binding_of(own)
    if binding_of(value) or (binding and not binding.has_values):
        return False
    return value.dtype == own.dtype and value.device == own.device and value.is_set_to(own.detach())


class ExtraStates:
    """The modules' `get_extra_state` values, by module name."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {
            name: module
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }

    def __bool__(self) -> bool:
        return bool(self._modules)

    def get(self) -> dict[str, Any]:
        """The values, which may still belong to the modules."""
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def set(self, states: dict[str, Any]) -> None:
        """Give the modules these values."""
        for name, module in self._modules.items():
            module.set_extra_state(states[name])
