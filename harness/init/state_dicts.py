"""Saving and loading for models that customise their `state_dict()`, with extra state, hooks or overrides.

A checkpoint always holds the parameters and buffers unchanged, under their attribute names. This module finds what else
has to be saved, so that the model gets all its state back, and so that an export equals the state dict that plain
PyTorch would give. The entries of a state dict that are neither parameters nor buffers are called *added*.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint.format.naming import Naming
from harness.compat.torch_names import has_own_state_dict, tree_map_only
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.engines.on_demand.bindings import binding_of
from harness.errors import Refusal, listing


@dataclass(frozen=True)
class ModuleOnEngine:
    """Presents one of the task's modules as if it were an engine's whole model, for saving and loading.

    Attributes:
        model: The module.
        layout: The module's own layout, in which names lack the `task.` path that they have on the engine.
        engine: The engine that holds the module.
    """

    model: nn.Module
    layout: Layout
    engine: Engine

    @property
    def world(self) -> World:
        """The engine's ranks."""
        return self.engine.world

    def writeback(self, thoroughly: bool = False) -> list[str]:
        """Call the engine's `writeback` with `thoroughly`. Return the changed parameters' names in `layout`."""
        changed = set(self.engine.writeback(thoroughly))
        tensors = {id(param.tensor) for param in self.engine.layout.params if param.name in changed}
        return [param.name for param in self.layout.params if id(param.tensor) in tensors]


def is_customised(model: nn.Module) -> bool:
    """Return whether any module of `model` has hooks or methods of its own for saving or loading."""
    return any(map(has_own_state_dict, model.modules()))


def describe(engine: Engine | ModuleOnEngine) -> tuple[Naming, dict[str, Any]]:
    """Collective. Call `state_dict()` on the model of `engine`, and compare the result with the model's tensors.

    Returns:
        How the state dict names the parameters and buffers, and its added entries with their values.
    """
    if not is_customised(engine.model):
        return Naming(), {}
    layout = engine.layout
    tensors = {
        name: param.tensor for param in layout.model_params for name in param.names if not layout.belongs_to_task(name)
    }
    tensors |= layout.model_buffers
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    renamed, kept, added = {}, set(), {}
    for key, value in _state_dict(engine.model).items():
        if key in tensors and _is_same_tensor(value, tensors[key]):
            kept.add(key)
        elif id(value) in first_names:
            renamed[key] = first_names[id(value)]
        else:
            added[key] = tree_map_only(Tensor, Tensor.detach, value)
    engine.writeback()  # the hooks may have changed parameters
    return Naming(renamed, [name for name in tensors if name not in kept]), added


def load(engine: Engine | ModuleOnEngine, added: dict[str, Any]) -> list[str]:
    """Collective. Call `load_state_dict` on the model of `engine`, with its present state plus the entries `added`.

    Returns:
        The names of the parameters that the model's hooks have written to.

    Raises:
        Refusal: The model does not take one of the entries.
    """
    state = _state_dict(engine.model)
    new_keys = added.keys() - state.keys()
    state.update(added)
    with torch.no_grad():
        result = engine.model.load_state_dict(state, **_if_accepted(engine.model.load_state_dict, strict=False))
    if unknown := [key for key in getattr(result, "unexpected_keys", ()) if key in new_keys]:
        raise Refusal(
            f"the weights hold {listing(unknown)}, which the model does not take.",
            "Use the model that they were saved from. Or load them through init.weights, and list those names in "
            "init.allow_unexpected=[...].",
        )
    return engine.writeback(thoroughly=True)


def _state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the model's state dict. With `keep_vars`, a parameter is unsharded only if a hook reads its values."""
    with torch.no_grad():
        return model.state_dict(**_if_accepted(model.state_dict, keep_vars=True))


def _if_accepted(method: Any, **keyword: Any) -> dict[str, Any]:
    """Return `keyword` if `method` accepts that argument, and otherwise an empty dict.

    A user's override of `state_dict` or `load_state_dict` may lack some of torch's arguments.
    """
    try:
        inspect.signature(method).bind_partial(**keyword)
    except TypeError:
        return {}
    return keyword


def _is_same_tensor(value: Any, tensor: Tensor) -> bool:
    """Return whether a state dict's `value` is the model's `tensor` or an alias of it, without unsharding either."""
    if value is tensor:
        return True
    binding = binding_of(tensor)
    if not isinstance(value, Tensor) or binding_of(value) or (binding and not binding.has_values):
        return False
    return value.dtype == tensor.dtype and value.device == tensor.device and value.is_set_to(tensor.detach())


class ExtraStates:
    """Gets and sets the extra state of each module of `model` that has both `get_extra_state` and `set_extra_state`.

    An ExtraStates is falsy if the model has no such module.
    """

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
        """Return each module's extra state, by the module's name. The values are not copied."""
        return {name: module.get_extra_state() for name, module in self._modules.items()}

    def set(self, states: dict[str, Any]) -> None:
        """Give each module its entry of `states`, which is a result of `get`."""
        for name, module in self._modules.items():
            module.set_extra_state(states[name])
