"""Running the user's parameter hooks on the unscaled gradient of the whole batch, as a single process would.

One backward produces only the gradient of one micro-batch on one rank. So the user's hooks are silenced during
backward, and `run_all` runs them once the step's gradients have been reduced.

A parameter has two hook tables: one for `register_hook`, and one for `register_post_accumulate_grad_hook`.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.compat.autograd_names import hook_tables, no_torch_function
from harness.distributed.watchdog.stacks import users_line
from harness.distributed.world import World
from harness.engines.shards import Shard, gather_whole
from harness.errors import Refusal

_HARNESS_KEY = "harness"  # the key of the harness's own hook in a parameter's hook table


def set_harness_hook(parameter: Tensor, hook: Callable[[Tensor], None] | None) -> None:
    """Set the harness's own post-accumulate `hook` on `parameter`, or remove it if `hook` is None.

    Unlike `register_post_accumulate_grad_hook`, this function also works on a parameter that is frozen at the moment.
    """
    if hook is None:
        del hook_tables(parameter)[1][_HARNESS_KEY]
        return
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook).remove()  # this creates the table
    hook_tables(parameter)[1][_HARNESS_KEY] = hook
    parameter.requires_grad_(requires_grad)


def user_hook_tables(parameter: Tensor) -> tuple[Any, Any]:
    """Return copies of the two hook tables of `parameter` without the harness's hook. An empty table is None."""
    before, after = (OrderedDict(table or {}) for table in hook_tables(parameter))
    after.pop(_HARNESS_KEY, None)
    return before or None, after or None


def has_hooks(parameter: Tensor) -> bool:
    """Return whether the user has registered any gradient hook on `parameter`."""
    before, after = hook_tables(parameter)
    return bool(before) or (bool(after) and len(after) > (_HARNESS_KEY in after))


@contextmanager
def silenced(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keep backward from calling the user's hooks on `parameters` inside the context."""
    with no_torch_function():
        tables = [table for parameter in parameters for table in hook_tables(parameter) if table]
    removed = [{key: table.pop(key) for key in list(table) if key != _HARNESS_KEY} for table in tables]
    try:
        yield
    finally:
        for table, hooks in zip(tables, removed, strict=True):
            table.update(hooks)


def require_repeatable(parameter: Tensor, name: str) -> None:
    """Refuse a hook on `parameter` that would change the gradient of a `backward()` in the loss a second time.

    That backward has run the hooks already, and `run_all` will run them again on the step's whole gradient. A mask
    does no harm then, but a factor would be applied twice. `name` is the parameter's name, for the message.
    """
    if (gradient := parameter.grad) is None:
        return
    for hook in (user_hook_tables(parameter)[0] or {}).values():
        again = hook(gradient.clone())
        if again is not None and not torch.allclose(again, gradient, atol=0, equal_nan=True):
            cause = f"the hook on {name} would run twice on the gradient of the backward() inside the loss."
            raise Refusal(cause, "Use torch.autograd.grad there, and return the sum of the losses.")


@contextmanager
def refusing_grad(parameter_class: Any) -> Iterator[None]:
    """Inside the context, refuse the user's code any use of `.grad` on a parameter of `parameter_class`.

    Once a step's gradients are reduced, only the shards have them. Code such as `clip_grad_norm_` would find None in
    every parameter's `.grad`, and would silently do nothing.
    """

    def guarded(access: Callable[..., Any], *args: Any) -> Any:
        caller: Any = inspect.currentframe()
        if caller.f_back.f_globals.get("__name__", "").startswith(("harness.", "torch.distributed.")):
            return access(*args)
        raise Refusal(
            f"a parameter's .grad is used at {users_line()}, but the gradients are sharded, and .grad is None.",
            "Read them with trainer.gradient_norms(), clip them with trainer.clip_norm, or change one with the "
            "parameter's register_hook.",
        )

    real: Any = Tensor.grad
    parameter_class.grad = property(partial(guarded, real.__get__), partial(guarded, real.__set__))
    try:
        yield
    finally:
        del parameter_class.grad


def run_all(hooked: list[tuple[Tensor, Shard, Tensor | None]], used: set[int], world: World) -> None:
    """Collective. Run the user's hooks on each full gradient, and write this rank's part of the result back.

    Every rank on which a parameter has hooks calls them. A hook may draw random numbers, so all ranks then take the
    result of the first of those ranks.

    Args:
        hooked: Each hooked parameter, with its shard and that shard's gradient. If the list is empty on any rank, no
            hook runs on any rank.
        used: The indices of the parameters that this rank has used. A parameter is removed from the set if a hook sets
            its `.grad` to None.
        world: The job's ranks.
    """
    with no_torch_function():
        by_rank = world.gather([(has_hooks(parameter), shard.param.index in used) for parameter, shard, _ in hooked])
    for (parameter, shard, gradient), *flags in zip(hooked, *by_rank, strict=False):  # it stops at the shortest list
        is_hooked, is_used = zip(*flags, strict=True)
        if not any(is_hooked) or not any(is_used) or gradient is None:
            continue
        if _run_hooks(parameter, shard, gradient, is_hooked.index(True), world):
            used.discard(shard.param.index)


def _run_hooks(parameter: Any, shard: Shard, gradient: Tensor, source: int, world: World) -> bool:
    """Collective. Run the hooks of one parameter, and copy the result of rank `source` into `gradient`.

    Returns whether a hook has set `.grad` to None. A hook that steps an optimizer of its own usually does that.
    """
    is_dropped = False
    whole = gather_whole(shard, gradient, world)
    with no_torch_function():
        before, after = user_hook_tables(parameter)
    with torch.no_grad():
        for hook in (before or {}).values():
            result = hook(whole)
            whole = whole if result is None else result
        if after:
            # `.grad` must have the dtype of the parameter's full values, so the parameter must be unsharded first. Any
            # operation on the parameter makes the engine unshard it, and `detach` is called only for that effect.
            parameter.detach()
            parameter.grad = whole
            for hook in after.values():
                hook(parameter)
            is_dropped = parameter.grad is None
            whole = torch.zeros_like(whole) if is_dropped else parameter.grad
            parameter.grad = None
    whole = whole.float().reshape(-1).clone()
    if world.size > 1:
        dist.broadcast(whole, source)
    gradient.copy_(shard.region.take(whole))
    return world.broadcast(is_dropped, source)
