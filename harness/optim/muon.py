"""The Muon optimizer (Jordan et al., 2024) for a model's hidden matrices, with AdamW for the other parameters."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

# The coefficients of the quintic Newton-Schulz iteration, which takes singular values to between about 0.7 and 1.2.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_LR_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}


class Muon(torch.optim.Optimizer):
    """Muon and AdamW in one optimizer. Muon orthogonalises each matrix's momentum before applying it.

    A convolution's kernel counts as one matrix, with a row for each output channel. A parameter group may have three
    settings besides the constructor's arguments:

    - `use_muon` chooses between Muon and AdamW. By default a group uses Muon if all its parameters have two or more
      dimensions.
    - `transposed` is for weights that have their input channels first, as a transposed convolution's do. Set it to the
      convolution's `groups`, which is usually 1. The default, 0, means that the weights are not transposed.
    - `stacked` says that the last two dimensions are the matrix, and that the leading dimensions count experts or
      heads.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate.
        weight_decay: The decoupled weight decay, for both Muon and AdamW.
        momentum: The decay of Muon's momentum buffer.
        nesterov: Whether Muon uses Nesterov momentum.
        ns_steps: The number of Newton-Schulz iterations.
        ns_dtype: The dtype of those iterations. By default it is `bfloat16` on CUDA, and `float32` elsewhere.
        adjust_lr_fn: How Muon's rate is scaled for a matrix's shape. `match_rms_adamw` gives updates of the size of
            AdamW's, and `original` multiplies by `sqrt(max(1, rows / columns))`.
        adamw_lr: The learning rate of the AdamW groups that have none of their own. By default it is `lr`.
        betas: The decay rates of AdamW's two moments.
        eps: The term that AdamW adds to its denominator.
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
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_steps": ns_steps, "ns_dtype": ns_dtype, "adjust_lr_fn": adjust_lr_fn}
        defaults |= {"betas": betas, "eps": eps, "use_muon": None, "stacked": False, "transposed": 0}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group`, and decide whether it uses Muon. Raises ValueError if one of its settings is invalid."""
        group = param_group
        has_own_lr = "lr" in group
        super().add_param_group(group)
        are_matrices = all(parameter.dim() > 1 for parameter in group["params"])
        if group["use_muon"] is None:
            group["use_muon"] = are_matrices
        if not (group["use_muon"] or has_own_lr or self._adamw_lr is None):
            group["lr"] = self._adamw_lr
        if group["use_muon"] and not are_matrices:
            raise ValueError("use_muon is only for parameters of two or more dimensions")
        if group["adjust_lr_fn"] not in _LR_ADJUSTMENTS:
            raise ValueError(f"adjust_lr_fn must be {' or '.join(_LR_ADJUSTMENTS)}")
        if group["ns_dtype"] not in (None, "float32", "bfloat16"):
            raise ValueError("ns_dtype must be float32 or bfloat16")
        if not all(0 <= decay < 1 for decay in (group["momentum"], *group["betas"])):
            raise ValueError("momentum and betas must be at least 0 and below 1")
        if min(group["lr"], group["weight_decay"], group["eps"]) < 0:
            raise ValueError("lr, weight_decay and eps must be at least 0")
        if type(group["ns_steps"]) is not int or group["ns_steps"] < 1:
            raise ValueError("ns_steps must be a whole number, at least 1")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. If `closure` is given, call it first and return its loss."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["use_muon"]:
                for parameter in parameters:
                    self._step_muon(parameter, group)
            elif parameters:
                self._step_adamw(parameters, group)
        return loss

    def _step_muon(self, parameter: Any, group: dict[str, Any]) -> None:
        state, gradient = self.state[parameter], parameter.grad
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        direction = _swap_channels(direction, group.get("transposed"))
        matrices = direction.reshape(matrix_shape(direction.shape, group["stacked"]))
        default_dtype = "bfloat16" if parameter.is_cuda else "float32"
        update = orthogonalised(matrices.to(getattr(torch, group["ns_dtype"] or default_dtype)), group["ns_steps"])
        update = _swap_channels(update.reshape(direction.shape), group.get("transposed"))
        lr = group["lr"] * _LR_ADJUSTMENTS[group["adjust_lr_fn"]](*matrices.shape[1:])
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-lr)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if "exp_avg" not in state:
                moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                state.update(moments, step=torch.zeros(()))
        first, second, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        gradients = [parameter.grad for parameter in parameters]
        adamw(parameters, gradients, first, second, [], steps, **settings)


def matrix_shape(shape: torch.Size, stacked: bool) -> tuple[int, int, int]:
    """Return `(count, rows, columns)` of the matrices in a parameter of `shape`. The count is 1 unless `stacked`."""
    return (shape[:-2].numel(), shape[-2], shape[-1]) if stacked else (1, shape[0], shape[1:].numel())


def orthogonalised(matrices: Tensor, steps: int) -> Tensor:
    """Return a batch of `matrices` with their singular values taken close to 1, by `steps` Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices  # The wide form has the smaller Gram matrix.
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(steps):
        gram = torch.bmm(wide, wide.mT)
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.mT if is_tall else wide


def _swap_channels(weight: Tensor, groups: int | None) -> Tensor:
    """Swap the input and output channels in each of `groups` channel groups. If `groups` is 0, change nothing."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1) if groups else weight
