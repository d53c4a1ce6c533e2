"""Copying and restoring the ordinary Python values in which a model keeps state.

Those values are tensors, random generators, the standard containers and simple objects of the user's own classes.
Activation checkpointing and the checks of the first step use this module to undo the side effects of a forward.
"""

import copy
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.compat.autograd_names import copy_on_write, storage_id_of, version_of
from harness.distributed.watchdog.stacks import is_users_file

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DICTS = (dict, Counter, OrderedDict, defaultdict)


def shallow_copy(value: Any) -> Any:
    """Return a shallow copy of `value`, or `value` itself if this module does not handle its type.

    A tensor that is sparse or requires a gradient is not copied either.
    """
    kind: Any = type(value)
    if kind is Tensor:
        return value if value.requires_grad or value.layout != torch.strided else copy_on_write(value)
    if kind in GENERATORS:
        return copy.deepcopy(value)
    return copy.copy(value) if kind in (list, deque, set, *_DICTS) or _is_plain_object(kind) else value


def remember(value: Any) -> Callable[[], Any]:
    """Return a function that restores `value` in place to its present content. A tensor is not restored."""
    kind = type(value)
    saved = value if kind is Tensor else shallow_copy(value)
    if saved is value:
        return lambda: None
    if kind is list:
        return lambda: value.__setitem__(slice(None), saved)
    if kind is deque:
        return lambda: (value.clear(), value.extend(saved))
    if kind is random.Random:
        return lambda: value.setstate(saved.getstate())
    if kind is np.random.Generator:
        return lambda: setattr(value.bit_generator, "state", saved.bit_generator.state)
    if kind in GENERATORS:
        return lambda: value.set_state(saved.get_state())
    if kind is set:
        return lambda: value.symmetric_difference_update(value ^ saved)
    if kind in _DICTS:
        return partial(_restore_entries, value, saved)
    return partial(_restore_entries, vars(value), vars(saved))


def remember_tensor(tensor: Tensor, compares: bool = False) -> Callable[[], None]:
    """Return a function that gives `tensor` its present values again. They take memory only if the tensor is changed.

    A change is noticed by the version counter, which a write through `.data` does not increment. With `compares`, the
    values are compared too, for which the host must wait for the GPU.
    """
    if tensor.is_meta or tensor.is_inference() or (saved := shallow_copy(tensor)) is tensor:
        return lambda: None
    version, storage = version_of(tensor), storage_id_of(tensor)

    def restore() -> None:
        if version_of(tensor) == version and not (compares and not torch.equal(tensor, saved)):
            return
        if storage_id_of(tensor) == storage and tensor.shape == saved.shape and 0 not in tensor.stride():
            tensor.data.copy_(saved)  # The tensor may be a view of a parameter, and must stay one.
        else:
            tensor.data = saved.clone()

    return restore


def parts_of(value: Any) -> Collection[Any]:
    """Return the values that a standard container or a simple object holds. Any other `value` has no parts."""
    kind: Any = type(value)
    if kind in (list, tuple, deque):
        return value
    return value.values() if kind in _DICTS else vars(value).values() if _is_plain_object(kind) else ()


def _restore_entries(current: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Make `current` equal to `saved` without ever emptying it, since another thread may be reading it."""
    for key in current.keys() - saved.keys():
        del current[key]
    for key, value in saved.items():  # A Counter's `update` would add the values.
        current[key] = value


def is_user_class(kind: Any) -> bool:
    """Return whether the class or function `kind` is defined in one of the user's own files."""
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None))


@cache
def _is_plain_object(kind: type) -> bool:
    """Return whether `kind` is SimpleNamespace, or a user's class whose instances are safe to copy.

    Such a class keeps all its state in `__dict__`, and customises neither copying nor deletion.
    """
    is_plain = kind is not object and all(map(is_user_class, kind.__mro__[:-1]))  # the last is `object`
    has_specials = any(hasattr(kind, name) for name in ("__slots__", "__del__", "__getattr__", "__copy__"))
    return kind is SimpleNamespace or (is_plain and not has_specials)
