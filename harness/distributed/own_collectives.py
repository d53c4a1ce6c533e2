"""Notices the collective calls that the user's model or loss makes through torch.distributed.

The calls are recorded in the `MicroBatchContext`, where the training step and validation look for them. An all-gather
is also checked before it runs, for two reasons: tensors of unequal sizes would abort the process, and a rank with no
real samples would contribute the stand-in samples of its padding batch.
"""

import inspect
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor

from harness.compat import collective_calls
from harness.compat.torch_names import tree_leaves
from harness.distributed.global_batch import MicroBatchContext
from harness.distributed.watchdog.stacks import users_line
from harness.distributed.world import World
from harness.errors import Refusal

CURE = "Use harness.all_gather(tensor), which takes any numbers of rows, leaves out padding, and has gradients."


def tracking_calls(context: MicroBatchContext, world: World) -> AbstractContextManager[None]:
    """Return a context manager that records the user's collective calls in `context`, and checks their all-gathers.

    The ranks of `world` compare the sizes of each all-gather's tensors.
    """
    return collective_calls.listening(partial(_before_call, context, world))


def _before_call(context: MicroBatchContext, world: World, method: str, arguments: tuple[Any, ...]) -> None:
    """Record a call of the process group's `method`. Collective for an all-gather, whose sizes the ranks compare."""
    if not _is_called_by_user():
        return
    context.user_collective_at = context.user_collective_at or users_line()
    if "allgather" not in method.replace("_", "") or len(arguments) < 2:
        return
    output_sizes, input_sizes = map(_sizes_of_tensors, arguments[:2])
    if len(input_sizes) != 1:
        return
    context.user_gather_at = context.user_gather_at or users_line()
    size = input_sizes[0]
    expects_equal = output_sizes in (input_sizes * world.size, [size * world.size])
    seen = world.negotiate(
        "all-gather", (size if expects_equal else None, context.is_padding and not context.simulated_ranks)
    )
    if len({size for size, _ in seen if size is not None}) > 1:
        raise Refusal(
            f"the all-gather at {users_line()} needs equally many rows on all ranks, and this batch does not divide.",
            CURE,
        )
    if any(is_padding for _, is_padding in seen):
        raise Refusal(f"the all-gather at {users_line()} would take in the padding of a rank with no samples.", CURE)


def _sizes_of_tensors(argument: Any) -> list[int]:
    return [leaf.numel() for leaf in tree_leaves(argument) if isinstance(leaf, Tensor)]


def _is_called_by_user() -> bool:
    """Return whether the user's code has made the current collective call.

    The stack is searched from the innermost frame outwards. The call is the user's if a frame outside torch comes
    before any frame of the harness or of the libraries that it drives.
    """
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        # Skip `__torch_function__` frames, which only pass on a call that other code has made.
        if module not in (__name__, collective_calls.__name__) and frame.f_code.co_name != "__torch_function__":
            if module.startswith(collective_calls.LIBRARIES):
                return False
            if not module.startswith("torch."):
                return True
        frame = frame.f_back
    return False
