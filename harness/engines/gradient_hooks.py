"""The user's hooks on parameters. They see what they see in one process: the whole batch's gradient, unscaled.

So they are silenced during backward, which has only one rank's and one micro-batch's part, and run after it.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.compat.autograd_names import hook_tables, no_torch_function
from harness.distributed.world import World
from harness.engines.shards import Shard, gather_whole

_OURS = "harness"  # the key of the engine's own hook, among the user's


def on_gradient(parameter: Tensor, hook: Callable[[Tensor], None] | None) -> None:
    """Have `hook` called whenever backward has added to the gradient, even if that is frozen now. None removes it."""
    if hook is None:
        del hook_tables(parameter)[1][_OURS]
        return
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook).remove()  # that makes the table
    hook_tables(parameter)[1][_OURS] = hook
    parameter.requires_grad_(requires_grad)


def users_tables(parameter: Tensor) -> tuple[Any, Any]:
    """Copies of the parameter's two tables of hooks, without the engine's own. None for one that is then empty."""
    before, after = (
        OrderedDict(it for it in (table or {}).items() if it[0] != _OURS) for table in hook_tables(parameter)
    )
    return before or None, after or None


def has_hooks(parameter: Tensor) -> bool:
    """Whether the user has put any hook on it."""
    before, after = hook_tables(parameter)
    return bool(before) or (bool(after) and len(after) > (_OURS in after))


@contextmanager
def silenced(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside the block, backward calls none of the user's hooks on these parameters."""
    with no_torch_function():
        tables = [table for parameter in parameters for table in hook_tables(parameter) if table]
    taken = [{key: table.pop(key) for key in list(table) if key != _OURS} for table in tables]
    try:
        yield
    finally:
        for table, hooks in zip(tables, taken, strict=True):
            table.update(hooks)


def run_all(hooked: list[tuple[Tensor, Shard, Tensor | None]], used: set[int], world: World) -> None:
    """Collective. Pass each whole gradient through its parameter's hooks, and put this rank's part back in place.

    Every rank that has hooks calls them, but all take the first one's result, since a hook may be random. If any rank
    gives no parameters, none are run.
    """
    with no_torch_function():
        ranks = world.gather([(has_hooks(parameter), shard.param.index in used) for parameter, shard, _ in hooked])
    for (parameter, shard, gradient), states in zip(hooked, zip(*ranks, strict=False), strict=False):
        having, using = zip(*states, strict=True)
        if any(having) and any(using) and gradient is not None:
            is_dropped = _run(parameter, shard, gradient, having.index(True), world)
            used.difference_update([shard.param.index] if is_dropped else [])


def _run(parameter: Any, shard: Shard, gradient: Tensor, source: int, world: World) -> bool:
    """Returns whether a hook has set `.grad` to None, as one that steps an optimizer of its own does."""
    is_dropped = False
    whole = gather_whole(shard, gradient, world)
    with no_torch_function():
        before, after = users_tables(parameter)
    with torch.no_grad():
        for hook in (before or {}).values():
            result = hook(whole)
            whole = whole if result is None else result
        if after:
            parameter.detach()  # fetches its values, whose type its gradient must have
            parameter.grad = whole
            for hook in after.values():
                hook(parameter)
            is_dropped = parameter.grad is None
            whole, parameter.grad = torch.zeros_like(whole) if is_dropped else parameter.grad, None
    whole = whole.float().reshape(-1).clone()
    if world.size > 1:
        dist.broadcast(whole, source)
    gradient.copy_(shard.region.take(whole))
    return world.broadcast(is_dropped, source)
