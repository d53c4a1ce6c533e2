"""Hearing of the collective calls that the user's code makes, by whatever name it has imported them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

# Every function of torch.distributed that all ranks of a group must call ends in a method that starts like these.
_STEMS = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "broadcast", "reduce", "gather", "scatter")
_METHODS = {
    name: method
    for name, method in vars(dist.ProcessGroup).items()
    if name.lstrip("_").startswith((*_STEMS, "barrier"))
}


@contextmanager
def announced(before_call: Callable[[], None]) -> Iterator[None]:
    """Inside the block, `before_call` runs before each collective call on a group of all ranks."""

    def announcing(method: Any) -> Any:
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if group.size() == dist.get_world_size():
                before_call()
            return method(group, *args, **kwargs)

        return call

    for name, method in _METHODS.items():
        setattr(dist.ProcessGroup, name, announcing(method))
    try:
        yield
    finally:
        for name, method in _METHODS.items():
            setattr(dist.ProcessGroup, name, method)
