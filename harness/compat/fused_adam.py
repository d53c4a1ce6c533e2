"""The step of torch's fused Adam and AdamW, without the Python code that `step` runs for each parameter.

This module calls the same kernel on the optimizer's own groups and state, and keeps nothing between steps. So the
result equals that of `optimizer.step()` to the last bit, even if other code changes the optimizer between two steps.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from harness.compat.torch_names import has_step_hooks


def try_step(optimizer: Any, gradients: dict[int, Tensor]) -> bool:
    """Step the optimizer by calling the fused kernel directly, if the optimizer's own `step` would do nothing else.

    Args:
        optimizer: Any optimizer.
        gradients: The gradients by the `id` of their parameter, each in its parameter's shape.

    Returns:
        Whether the step was made. If not, nothing has changed, and the caller must call `optimizer.step()`. That
        happens, for example, if the optimizer has a hook, or if a parameter has no state yet.
    """
    if not _is_unmodified(optimizer):
        return False
    updates = []
    for group in optimizer.param_groups:
        parameters = [param for param in group["params"] if id(param) in gradients]
        states = list(map(optimizer.state.get, parameters))
        has_other_gradients = any(param.grad is not None for param in group["params"] if id(param) not in gradients)
        if has_other_gradients or not (all(states) and _is_usual(group)):
            return False
        if parameters:
            updates.append((group, parameters, [gradients[id(param)] for param in parameters], states))
    label = f"Optimizer.step#{type(optimizer).__name__}.step"  # the name that torch gives the step in a profile
    with (
        torch.no_grad(),
        torch.profiler.record_function(label) if torch.autograd._profiler_enabled() else nullcontext(),
    ):
        for update in updates:
            _update(*update, getattr(optimizer, "found_inf", None))
    return True


def _is_unmodified(optimizer: Any) -> bool:
    """Return whether this is torch's own Adam or AdamW, with its own `step` and no hooks."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or "step" in vars(optimizer):
        return False
    method = type(optimizer).step
    while getattr(method, "__globals__", {}).get("__package__") == "torch.optim":  # unwraps torch's decorators
        if (method := getattr(method, "__wrapped__", None)) is None:
            return not (has_step_hooks(optimizer) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    return False


def _is_usual(group: dict[str, Any]) -> bool:
    """Return whether a parameter group is fused, and has only settings that `_update` implements."""
    has_tensors = any(isinstance(setting, Tensor) for setting in (group["lr"], *group["betas"]))
    return bool(group["fused"]) and not (has_tensors or group["amsgrad"] or group["differentiable"])


def _update(
    group: dict[str, Any],
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[Any],
    found_inf: Tensor | None,
) -> None:
    """Update the parameters of one group. A nonzero `found_inf`, the scaler's overflow flag, skips the update."""
    steps, exp_avgs, exp_avg_sqs = ([state[key] for state in states] for key in ("step", "exp_avg", "exp_avg_sq"))
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "maximize", "amsgrad")}
    settings["beta1"], settings["beta2"] = group["betas"]
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    if steps[0].is_cpu:  # on CPU, torch would convert a plain 1 to a tensor again for each step counter
        torch._foreach_add_(steps, torch.ones(()), alpha=1)
    else:
        torch._foreach_add_(steps, 1)
    kernel(parameters, gradients, exp_avgs, exp_avg_sqs, [], steps, found_inf=found_inf, **settings)
    if found_inf is not None:
        torch._foreach_sub_(steps, [found_inf] * len(steps))
