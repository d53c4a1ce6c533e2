"""Lets the harness listen to the collective calls of the user's code.

The methods of `ProcessGroup` are patched, and not the functions of torch.distributed, so that a call is noticed even
if the user's code has imported the function directly, as in `from torch.distributed import all_reduce`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

Listener = Callable[[str, tuple[Any, ...]], None]  # takes the name of the ProcessGroup method, and its arguments
# The packages whose collective calls do not count as the user's own.
LIBRARIES = ("harness.", "fairscale.", "torchmetrics.", "torch.distributed.fsdp.", "torch.nn.parallel.")
# Every collective function of torch.distributed ends up in a ProcessGroup method whose name starts like this.
_COLLECTIVE = re.compile("_*(allreduce|all_?gather|all_?to_?all|broadcast|reduce|gather|scatter|barrier)")
_METHODS = {name: method for name, method in vars(dist.ProcessGroup).items() if _COLLECTIVE.match(name)}
_listeners: list[Listener] = []


@contextmanager
def listening(before_call: Listener) -> Iterator[None]:
    """Call `before_call` before each collective call that the block makes on a group of all ranks.

    If such blocks are nested, the outer block's listener is called first.
    """
    if not _listeners:
        for name, method in _METHODS.items():
            setattr(dist.ProcessGroup, name, _with_listeners(name, method))
    _listeners.append(before_call)
    try:
        yield
    finally:
        _listeners.pop()
        if not _listeners:
            for name, method in _METHODS.items():
                setattr(dist.ProcessGroup, name, method)


def _with_listeners(name: str, method: Any) -> Any:
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group.size() == dist.get_world_size():
            for listener in _listeners:
                listener(name, args)
        return method(group, *args, **kwargs)

    return call
