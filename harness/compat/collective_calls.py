"""Lets the harness listen to the collective calls of the user's code.

The methods of `ProcessGroup` are patched, and not the functions of torch.distributed, so that a call is noticed even
if the user's code has imported the function directly, as in `from torch.distributed import all_reduce`. torch's
functional collectives bypass those methods. Each of them first looks up its group, so that lookup is patched too.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.distributed_c10d import _get_group_size_by_name

Listener = Callable[[str, tuple[Any, ...]], None]  # takes the name of the ProcessGroup method, and its arguments
# The packages whose collective calls do not count as the user's own.
LIBRARIES = ("harness.", "fairscale.", "torchmetrics.", "torch.distributed.fsdp.", "torch.nn.parallel.")
PARALLELISM = ("torch.distributed.tensor.", "harness.parallel.")  # Their functional collectives are not reported.
# The names of ProcessGroup's collective methods, and of the functional collectives, start like this.
_COLLECTIVE = re.compile("_*(all_?reduce|all_?gather|all_?to_?all|broadcast|reduce|gather|scatter|barrier)")
_METHODS = {name: method for name, method in vars(dist.ProcessGroup).items() if _COLLECTIVE.match(name)}
# The operators that a torch function mode sees of the functional collectives.
FUNCTIONAL_OPERATORS = {
    getattr(torch.ops._c10d_functional, name)
    for name in ("all_gather_into_tensor", "all_reduce", "all_to_all_single", "broadcast", "reduce_scatter_tensor")
}
_LOOKUP = "_resolve_group" if hasattr(functional, "_resolve_group") else "_resolve_group_name"  # in older releases
_resolve_group = getattr(functional, _LOOKUP)
_listeners: list[Listener] = []


@contextmanager
def listening(before_call: Listener) -> Iterator[None]:
    """Call `before_call` before each collective call that the block makes on a group of all ranks.

    If such blocks are nested, the outer block's listener is called first.
    """
    if not _listeners:
        for name, method in _METHODS.items():
            setattr(dist.ProcessGroup, name, _with_listeners(name, method))
        setattr(functional, _LOOKUP, _resolve_group_with_listeners)
    _listeners.append(before_call)
    try:
        yield
    finally:
        _listeners.pop()
        if not _listeners:
            for name, method in _METHODS.items():
                setattr(dist.ProcessGroup, name, method)
            setattr(functional, _LOOKUP, _resolve_group)


def _with_listeners(name: str, method: Any) -> Any:
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group.size() == dist.get_world_size():
            for listener in _listeners:
                listener(name, args)
        return method(group, *args, **kwargs)

    return call


def _resolve_group_with_listeners(group: Any, tag: str = "") -> Any:
    """Look up the `group` of a functional collective, and tell the listeners of the call that is about to be made."""
    resolved = _resolve_group(group, tag)
    if torch.compiler.is_compiling():
        return resolved
    frame: Any = sys._getframe(1)
    name, tensor, size = frame.f_code.co_name, frame.f_locals.get("self"), dist.get_world_size()
    while frame.f_globals is vars(functional):
        frame = frame.f_back
    # The harness's own tensor and context parallelism makes functional calls too, mostly through DTensor.
    is_parallelism = frame.f_globals.get("__name__", "").startswith(PARALLELISM)
    if _COLLECTIVE.match(name) and not is_parallelism and _get_group_size_by_name(resolved) == size:
        for listener in _listeners:
            listener(name, ([tensor] * size, tensor))
    return resolved
