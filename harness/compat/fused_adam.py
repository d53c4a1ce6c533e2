"""The step of torch's fused Adam and AdamW, without the Python that they spend on each parameter.

It calls the same kernel on the optimizer's own groups and state, and keeps nothing between steps. So the result is
the same to the last bit, whatever is done to the optimizer in between.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from harness.compat.torch_names import has_step_hooks


def try_step(optimizer: Any, gradients: dict[int, Tensor]) -> bool:
    """`gradients` are by the `id` of their parameter, and have its shape.

    Returns False, with nothing changed, where it takes `optimizer.step()`: for a hook, or a parameter's first step.
    """
    if not _is_unmodified(optimizer):
        return False
    updates = []
    for group in optimizer.param_groups:
        parameters = [it for it in group["params"] if id(it) in gradients]
        states = list(map(optimizer.state.get, parameters))
        has_others = any(it.grad is not None for it in group["params"] if id(it) not in gradients)
        if has_others or not (all(states) and _is_usual(group)):
            return False
        if parameters:
            updates.append((group, parameters, [gradients[id(it)] for it in parameters], states))
    label = f"Optimizer.step#{type(optimizer).__name__}.step"  # torch's own, in a profiler's trace
    with (
        torch.no_grad(),
        torch.profiler.record_function(label) if torch.autograd._profiler_enabled() else nullcontext(),
    ):
        for update in updates:
            _update(*update, getattr(optimizer, "found_inf", None))
    return True


def _is_unmodified(optimizer: Any) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or "step" in vars(optimizer):
        return False
    method = type(optimizer).step
    while getattr(method, "__globals__", {}).get("__package__") == "torch.optim":  # through torch's decorators
        if (method := getattr(method, "__wrapped__", None)) is None:
            return not (has_step_hooks(optimizer) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    return False


def _is_usual(group: dict[str, Any]) -> bool:
    has_tensors = any(isinstance(it, Tensor) for it in (group["lr"], *group["betas"]))
    return bool(group["fused"]) and not (has_tensors or group["amsgrad"] or group["differentiable"])


def _update(
    group: dict[str, Any],
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[Any],
    found_inf: Tensor | None,
) -> None:
    steps, first, second = ([state[key] for state in states] for key in ("step", "exp_avg", "exp_avg_sq"))
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
    settings["beta1"], settings["beta2"] = group["betas"]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    # On CPU a number would be made into a tensor for each of them.
    torch._foreach_add_(steps, torch.ones(()), alpha=1) if steps[0].is_cpu else torch._foreach_add_(steps, 1)
    kernel(parameters, gradients, first, second, [], steps, found_inf=found_inf, **settings)
    if found_inf is not None:
        torch._foreach_sub_(steps, [found_inf] * len(steps))
