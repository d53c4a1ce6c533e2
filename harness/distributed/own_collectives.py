"""Noticing the collective calls that a model or a loss makes by itself, and refusing an all-gather that would abort."""

import inspect
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from harness.compat import collective_calls
from harness.compat.torch_names import tree_leaves
from harness.distributed.global_batch import Share
from harness.distributed.watchdog.stacks import users_line
from harness.distributed.world import World
from harness.errors import Refusal

CURE = "Use harness.all_gather(tensor), which takes any numbers of rows, leaves out padding, and has gradients."


def watched(share: Share, world: World) -> AbstractContextManager[None]:
    """Inside the block, such calls are noted in `share`."""
    return collective_calls.announced(partial(_before_call, share, world))


def _before_call(share: Share, world: World, method: str, arguments: tuple[Any, ...]) -> None:
    if not _is_users():
        return
    share.own_call_at = share.own_call_at or users_line()
    tensors = [[it for it in tree_leaves(side) if isinstance(it, Tensor)] for side in arguments[:2]]
    if "allgather" not in method.replace("_", "") or len(tensors) < 2 or len(tensors[1]) != 1:
        return
    share.own_gather_at = share.own_gather_at or users_line()
    size, outputs = tensors[1][0].numel(), [it.numel() for it in tensors[0]]
    expects_equal = outputs in ([size] * world.size, [size * world.size])
    if len({it for it in world.poll("all-gather", size if expects_equal else None) if it is not None}) > 1:
        raise Refusal(
            f"the all-gather at {users_line()} needs equally many rows on all ranks, and this batch does not divide.",
            CURE,
        )


def _is_users() -> bool:
    """Whether the nearest caller outside torch's own functions is neither the harness nor a library that it drives."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module not in (__name__, collective_calls.__name__):
            if module.startswith(collective_calls.LIBRARIES):
                return False
            if not module.startswith("torch."):
                return True
        frame = frame.f_back
    return False
