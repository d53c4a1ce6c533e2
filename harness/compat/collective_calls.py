"""Hearing of the collective calls that the user's code makes, by whatever name it has imported them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

Listener = Callable[[str, tuple[Any, ...]], None]  # it is given the process group's method, and the arguments
# Every function of torch.distributed that all ranks of a group must call ends in a method that starts like these.
_STEMS = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "broadcast", "reduce", "gather", "scatter")
_METHODS = {
    name: method
    for name, method in vars(dist.ProcessGroup).items()
    if name.lstrip("_").startswith((*_STEMS, "barrier"))
}
_listeners: list[Listener] = []


@contextmanager
def announced(before_call: Listener) -> Iterator[None]:
    """Inside the block, `before_call` runs before each collective call on a group of all ranks; outer blocks' first."""
    for name, method in () if _listeners else _METHODS.items():
        setattr(dist.ProcessGroup, name, _announcing(name, method))
    _listeners.append(before_call)
    try:
        yield
    finally:
        _listeners.pop()
        for name, method in () if _listeners else _METHODS.items():
            setattr(dist.ProcessGroup, name, method)


def _announcing(name: str, method: Any) -> Any:
    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        for listener in _listeners if group.size() == dist.get_world_size() else ():
            listener(name, args)
        return method(group, *args, **kwargs)

    return call


# The packages whose collective calls are not the user's own.
LIBRARIES = ("harness.", "fairscale.", "torchmetrics.", "torch.distributed.fsdp.", "torch.nn.parallel.")
