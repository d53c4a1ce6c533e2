"""Muon (Jordan et al., 2024) for a model's hidden matrices, with AdamW for the rest."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# Of the quintic Newton-Schulz iteration, which takes singular values to between about 0.7 and 1.2.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_LR_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}


class Muon(torch.optim.Optimizer):
    """Takes the arguments of `torch.optim.Muon`, and `adamw_lr`, `betas` and `eps` for the groups that use AdamW.

    A group uses Muon if its `use_muon` is true, or is not given and all its parameters have two or more dimensions. A
    convolution's kernel is one matrix, with a row for each output channel. In a `stacked` group the last two
    dimensions are the matrix, and the others count experts or heads. `ns_dtype` is the type of the orthogonalisation:
    by default bfloat16 on CUDA, and float32 elsewhere.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_dtype: str | None = None,
        adjust_lr_fn: str = "match_rms_adamw",
        adamw_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        self._adamw_lr = adamw_lr
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_steps": ns_steps, "ns_dtype": ns_dtype, "adjust_lr_fn": adjust_lr_fn}  # type: ignore[dict-item]
        super().__init__(params, defaults | {"betas": betas, "eps": eps, "use_muon": None, "stacked": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Settle whether the group uses Muon, and check its settings."""
        group, has_own_rate = param_group, "lr" in param_group
        super().add_param_group(group)
        are_matrices = all(parameter.dim() > 1 for parameter in group["params"])
        group["use_muon"] = are_matrices if group["use_muon"] is None else group["use_muon"]
        if not (group["use_muon"] or has_own_rate or self._adamw_lr is None):
            group["lr"] = self._adamw_lr
        problems = {
            "use_muon is only for parameters of two or more dimensions": group["use_muon"] and not are_matrices,
            f"adjust_lr_fn must be {' or '.join(_LR_ADJUSTMENTS)}": group["adjust_lr_fn"] not in _LR_ADJUSTMENTS,
            "ns_dtype must be float32 or bfloat16": group["ns_dtype"] not in (None, "float32", "bfloat16"),
            "momentum and betas must be at least 0 and below 1": not all(
                0 <= it < 1 for it in (group["momentum"], *group["betas"])
            ),
            "lr, weight_decay and eps must be at least 0": min(group["lr"], group["weight_decay"], group["eps"]) < 0,
            "ns_steps must be a whole number, at least 1": type(group["ns_steps"]) is not int or group["ns_steps"] < 1,
        }
        for problem in (problem for problem, is_there in problems.items() if is_there):
            raise ValueError(problem)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [it for it in group["params"] if it.grad is not None]:
                (self._step_muon if group["use_muon"] else self._step_adamw)(parameters, group)
        return loss

    def _step_muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            state, gradient = self.state[parameter], parameter.grad
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
            direction = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
            matrices = direction.reshape(matrix_shape(parameter.shape, group["stacked"]))
            dtype = getattr(torch, group["ns_dtype"] or ("bfloat16" if parameter.is_cuda else "float32"))
            update = orthogonalised(matrices.to(dtype), group["ns_steps"])
            rate = group["lr"] * _LR_ADJUSTMENTS[group["adjust_lr_fn"]](*matrices.shape[1:])
            parameter.mul_(1 - group["lr"] * group["weight_decay"]).add_(update.reshape(parameter.shape), alpha=-rate)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in (it for it in parameters if "exp_avg" not in self.state[it]):
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self.state[parameter].update(moments, step=torch.zeros(()))
        first, second, steps = ([self.state[it][key] for it in parameters] for key in ("exp_avg", "exp_avg_sq", "step"))
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(parameters, [it.grad for it in parameters], first, second, [], steps, **settings)


def matrix_shape(shape: torch.Size, stacked: bool) -> tuple[int, int, int]:
    """How many matrices Muon sees in a parameter, and their rows and columns."""
    return (shape[:-2].numel(), shape[-2], shape[-1]) if stacked else (1, shape[0], shape[1:].numel())


def orthogonalised(matrices: Tensor, steps: int) -> Tensor:
    """Each matrix of a batch, with its singular vectors kept and its singular values taken close to 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices  # whose Gram matrix is the smaller one
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(steps):
        gram = torch.bmm(wide, wide.mT)
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.mT if is_tall else wide
