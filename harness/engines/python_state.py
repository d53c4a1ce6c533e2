"""Records the Python state that the user's code keeps beside its weights, so that a check can restore it."""

import functools
import inspect
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from harness.compat.torch_names import FakeTensor, buffer_slots
from harness.distributed.watchdog.stacks import is_users_file
from harness.engines import plain_state

_CACHED_FUNCTION = type(functools.cache(print))
_TORCH_ATTRIBUTES = set(vars(nn.Module()))
# A variable may hold a whole dataset. So nested values are recorded only to this depth, in containers with at most this
# many parts, and arrays only up to this many elements.
_DEPTH, _MOST_PARTS, _MOST_ELEMENTS = 2, 256, 2**22


def remember(task: Any, tree: nn.Module, with_modules: bool = False) -> ExitStack:
    """Record the class variables of the user's classes, and the global variables of the files that define them.

    Args:
        task: The user's task object. The variables of its class are recorded.
        tree: The model with the task's modules. If the user has defined a module's class, that class is recorded.
        with_modules: Whether to record the buffers of all modules too, and the attributes of the user's modules.

    Returns:
        A context manager that restores the recorded state when it exits, or when its `close` is called.
    """
    undo = ExitStack()
    for holder in classes_and_files([task, *tree.modules()]):
        _remember_variables(holder, undo)
    if with_modules:
        for module in tree.modules():
            if slots := buffer_slots(module):
                values = {name: buffer.detach().clone() for name, buffer in slots.items() if buffer is not None}
                undo.callback(_restore_buffers, slots, dict(slots.items()), values)
            if plain_state.is_user_class(type(module)):
                _remember_variables(module, undo)
    return undo


def remember_caches() -> ExitStack:
    """Record the global and class variables of all the user's files, and the state of their `functools` caches.

    The user's code may cache a tensor, such as a rotary table. If it does so while it runs on fake tensors, the real
    run must not get that tensor.

    Returns:
        A context manager. When it exits, it restores each variable that now holds a fake tensor, and clears each cache
        that has got a new entry. Other changes stay, such as the entries that a late import has added to a registry.
    """
    # `vars` is used because a lazy module would import something to answer `getattr`.
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    files = [module for module in modules if is_users_file(vars(module).get("__file__"))]
    values = [value for file in files for value in vars(file).values()]
    classes = {value for value in values if inspect.isclass(value) and plain_state.is_user_class(value)}
    undo = ExitStack()
    for holder in (*files, *classes):
        recorded = {name: (value, ExitStack()) for name, value in vars(holder).items() if not name.startswith("__")}
        undo.callback(_restore_faked, holder, recorded)
        for value, content in recorded.values():
            _remember_content(value, content, _DEPTH)
            function = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if type(function) is _CACHED_FUNCTION:
                undo.callback(_clear_if_changed, function, function.cache_info().misses)
    return undo


def _restore_faked(holder: Any, recorded: dict[str, tuple[Any, ExitStack]]) -> None:
    """Restore the variables of `holder` that hold a fake tensor. `recorded` has their values, and undoes changes."""
    for name in [name for name, value in vars(holder).items() if _holds_fake(value, _DEPTH + 1)]:
        if name in recorded:
            value, content = recorded[name]
            content.close()
            setattr(holder, name, value)
        else:
            delattr(holder, name)


def _holds_fake(value: Any, depth: int) -> bool:
    """Return whether `value` is a FakeTensor, or holds one within `depth` levels. A huge container is not searched."""
    if isinstance(value, Tensor):
        return isinstance(value, FakeTensor)
    parts = plain_state.parts_of(value)
    return bool(depth) and len(parts) <= _MOST_PARTS**2 and any(_holds_fake(part, depth - 1) for part in list(parts))


def _clear_if_changed(function: Any, misses: int) -> None:
    if function.cache_info().misses != misses:
        function.cache_clear()


def classes_and_files(objects: list[Any]) -> list[Any]:
    """Return the user-defined classes and base classes of `objects`, and the Python modules that define them.

    The Trainer turns a plain loss function into a task by putting it in a SimpleNamespace. If such a task is among
    `objects` and the user has defined its function, the result also has the Python module of that function.
    """
    classes = {kind for value in objects for kind in type(value).__mro__ if plain_state.is_user_class(kind)}
    losses = [value.loss for value in objects if type(value) is SimpleNamespace]
    functions = [loss for loss in losses if hasattr(loss, "__globals__") and plain_state.is_user_class(loss)]
    return [*classes, *{sys.modules[definition.__module__] for definition in (*classes, *functions)}]


def generators_of(holders: Iterable[Any]) -> list[Any]:
    """Return the random generators that the objects in `holders` keep in their attributes."""
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [value for value in values if isinstance(value, plain_state.GENERATORS)]


def preserve_generators(generators: list[Any]) -> ExitStack:
    """Return a context manager that, on exit, puts `generators` back into the state that they have now."""
    undo = ExitStack()
    for generator in generators:
        undo.callback(plain_state.remember(generator))
    return undo


def _remember_variables(holder: Any, undo: ExitStack) -> None:
    """Have `undo` restore the variables of a class, a Python module or an nn.Module, and also their contents."""
    is_instance = isinstance(holder, nn.Module)
    skipped = _TORCH_ATTRIBUTES if is_instance else set()
    variables = {
        name: value for name, value in vars(holder).items() if not name.startswith("__") and name not in skipped
    }
    for value in variables.values():
        _remember_content(value, undo, _DEPTH)

    @undo.callback
    def restore_names() -> None:
        if is_instance:
            for name in vars(holder).keys() - variables.keys() - skipped:
                del vars(holder)[name]
        for name, value in variables.items():
            if vars(holder).get(name) is not value:
                setattr(holder, name, value)


def _remember_content(value: Any, undo: ExitStack, depth: int) -> None:
    """Have `undo` restore `value` in place, and also the values that it holds, down to `depth` levels."""
    if type(value) is Tensor:
        undo.callback(plain_state.remember_tensor(value, compares=value.numel() <= _MOST_ELEMENTS))
    elif type(value) is np.ndarray and value.flags.writeable and value.size <= _MOST_ELEMENTS:
        undo.callback(np.copyto, value, value.copy())
    else:
        undo.callback(plain_state.remember(value))
        parts = plain_state.parts_of(value)
        if depth and len(parts) <= _MOST_PARTS:
            for part in list(parts):
                _remember_content(part, undo, depth - 1)


def _restore_buffers(slots: Any, buffers: dict[str, Any], values: dict[str, Tensor]) -> None:
    """Make a module's `slots` hold exactly these `buffers` again, with these `values`."""
    for name in set(slots.keys()) - buffers.keys():
        del slots[name]
    for name, buffer in buffers.items():
        slots[name] = buffer
        if buffer is None:
            continue
        if buffer.shape == values[name].shape and 0 not in buffer.stride():
            buffer.data.copy_(values[name])
        else:  # the buffer has been resized in place, or is an expanded view
            buffer.data = values[name]
