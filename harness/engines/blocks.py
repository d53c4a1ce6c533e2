"""Readying the modules: their buffers, checkpointing and compilation. No module is replaced."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from harness.compat.torch_names import NormBase, buffer_slots
from harness.config.schema import EngineConfig
from harness.engines.compilation import Compiler, outside_units
from harness.engines.layout import Layout
from harness.engines.recomputation import Recomputation
from harness.engines.tree import model_of

Scope = Callable[[nn.Module], AbstractContextManager[Any]]


def move_to(model: nn.Module, device: torch.device) -> None:
    """Move the buffers. The parameters are the engine's to move."""
    moved: dict[int, torch.Tensor] = {}
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # on CUDA this would move its weights out of the engine's storage
            module.flatten_parameters = _do_nothing  # type: ignore[method-assign]
        for name, buffer in buffer_slots(module).items():
            if buffer is not None:
                buffer_slots(module)[name] = moved.setdefault(id(buffer), buffer.to(device))


def _do_nothing() -> None:
    pass


def transform(
    layout: Layout, config: EngineConfig, recomputation: Recomputation, scope: Scope, compiler: Compiler | None
) -> None:
    """Wrap each outermost unit's `forward` in compilation, and then in checkpointing. Compile what is beside them too.

    `scope(module)` is a context in which the unit has its values. A recomputation calls `forward` and not the module,
    so it lies between the two: compiled code cannot fetch values by itself.
    """
    if not (compiler or config.activation_checkpointing):
        return
    model, units = model_of(layout.root.module), layout.outermost()
    names = {module: path or "model" for path, module in model.named_modules()}
    for number, module in enumerate([*units, *(outside_units(model, units) if compiler else ())]):
        plain, is_unit = module.forward, number < len(units)
        forward = compiler.forward_of(module, names[module], is_unit) if compiler else plain
        forward = functools.partial(_in_scope, scope, module, forward)
        if config.activation_checkpointing and is_unit and number % config.recompute_every == 0:
            forward = functools.partial(recomputation.call, module, config.keep_matmuls, forward)
        module.forward = functools.update_wrapper(_Forward(forward), plain)  # type: ignore[method-assign]


def has_own_forward(module: nn.Module) -> bool:
    """Whether the user's code has replaced the `forward` of this one module."""
    own = vars(module).get("forward")
    own = own.__wrapped__ if isinstance(own, _Forward) else own
    return own is not None and getattr(own, "__func__", None) is not type(module).forward


class _Forward(functools.partial):
    """A transformed `forward`. A copy of its module gets the plain one, bound to the copy."""

    __wrapped__: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def _in_scope(scope: Scope, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with scope(module):
        return forward(*args, **kwargs)


def running_statistics(module: nn.Module, kinds: Any = NormBase) -> list[torch.Tensor]:
    """The buffers of the module's BatchNorm and InstanceNorm layers, or of some `kinds` of those."""
    norms = (layer for layer in module.modules() if isinstance(layer, kinds))
    return [buffer for layer in norms for buffer in layer.buffers(recurse=False)]


@contextmanager
def statistics_kept(module: nn.Module, is_synced: bool) -> Iterator[None]:
    """Undo a padding batch's updates to running statistics. Those of a BatchNorm that `is_synced` leave it out."""
    kinds = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d) if is_synced else NormBase
    saved = [(buffer, buffer.clone()) for buffer in running_statistics(module, kinds)]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)  # .data: backward has saved the buffer, though it does not read it
