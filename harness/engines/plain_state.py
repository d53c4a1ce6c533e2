"""The kinds of Python value in which a model's code keeps state, and how to copy or restore each."""

import copy
import random
import sys
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.compat.autograd_names import copy_on_write
from harness.distributed.watchdog.stacks import is_users_file

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def copied(value: Any) -> Any:
    """A copy that changes to the value do not reach, one level deep. What holds no such state is itself returned."""
    kind: Any = type(value)
    if kind is Tensor:
        return value if value.requires_grad or value.layout != torch.strided else copy_on_write(value)
    if kind in GENERATORS:
        return copy.deepcopy(value)
    return copy.copy(value) if kind in (list, dict, set) or _is_plain_object(kind) else value


def remember(value: Any) -> Callable[[], Any]:
    """A function that gives the value itself the content that it has now. Tensors are left alone."""
    kind = type(value)
    saved = value if kind is Tensor else copied(value)
    if saved is value:
        return lambda: None
    if kind is list:
        return lambda: value.__setitem__(slice(None), saved)
    if kind is random.Random:
        return lambda: value.setstate(saved.getstate())
    if kind is np.random.Generator:
        return lambda: setattr(value.bit_generator, "state", saved.bit_generator.state)
    if kind in GENERATORS:
        return lambda: value.set_state(saved.get_state())
    if kind is set:
        return lambda: value.symmetric_difference_update(value ^ saved)
    return partial(_restore_entries, *((value, saved) if kind is dict else (vars(value), vars(saved))))


def _restore_entries(own: dict[Any, Any], old: dict[Any, Any]) -> None:
    for key in own.keys() - old.keys():  # never emptied, since another thread may be reading it
        del own[key]
    own.update(old)


def is_users_class(kind: type) -> bool:
    """Whether it is defined in a file of the user's own."""
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None))


@cache
def _is_plain_object(kind: type) -> bool:
    """Of a class of the user's that keeps nothing but attributes, and does nothing when an instance goes."""
    is_plain = kind is not object and all(it is object or is_users_class(it) for it in kind.__mro__)
    has_specials = any(hasattr(kind, name) for name in ("__slots__", "__del__", "__getattr__", "__copy__"))
    return kind is SimpleNamespace or (is_plain and not has_specials)
