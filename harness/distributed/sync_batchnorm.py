"""`trainer.sync_batchnorm`: batch statistics over all ranks' samples, on any device, with padding left out.

No layer is replaced. Every kind of BatchNorm ends in `torch.nn.functional.batch_norm` or `torch.batch_norm`,
which are replaced for a pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.torch_names import BatchNorm
from harness.distributed.global_batch import Share, stacked
from harness.errors import Refusal

_plain, _native = nn.functional.batch_norm, torch.batch_norm
_current: list[tuple[Share, dict[int, str]]] = []


@contextmanager
def synchronised(share: Share, names: dict[int, str]) -> Iterator[None]:
    """Around a forward and its backward. `names` tells the layers by the ids of their weights or running means."""
    _current.append((share, names))
    outer = nn.functional.batch_norm, torch.batch_norm
    nn.functional.batch_norm, torch.batch_norm = _batch_norm, _native_batch_norm
    try:
        yield
    finally:
        nn.functional.batch_norm, torch.batch_norm = outer
        _current.pop()


def prepare(model: nn.Module, is_on: bool, ranks: int, device: torch.device) -> list[str]:
    """Take over torch's own SyncBatchNorm layers, which count padding and fail on CPU. Returns notes."""
    layers = [it for it in model.modules() if isinstance(it, nn.SyncBatchNorm)]
    for layer in layers if is_on else ():
        layer.forward = BatchNorm.forward.__get__(layer)  # type: ignore[method-assign]
    if layers and not is_on and ranks > 1:
        if device.type == "cpu":
            raise Refusal("torch's SyncBatchNorm does not run on CPU ranks.", "Set trainer.sync_batchnorm=true.")
        return ["torch's SyncBatchNorm counts the padding of a rank with no samples; trainer.sync_batchnorm does not"]
    if is_on and not any(isinstance(it, BatchNorm) or "BatchNorm" in type(it).__name__ for it in model.modules()):
        return ["trainer.sync_batchnorm is set, but the model has no BatchNorm layer"]
    return []


def _native_batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if not training or _current[-1][0].alone:
        return _native(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)
    return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@torch.compiler.disable
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    share, names = _current[-1]
    if not training or share.alone:
        return _plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
    share.synced.append(names.get(id(weight)) or names.get(id(running_mean), ""))
    with torch.autocast(input.device.type, enabled=False):
        own = input[:0] if share.is_padding else input
        moments = _Moments.apply(own)  # type: ignore[no-untyped-call]
        count = moments.new_full((1, input.shape[1]), own.numel() // input.shape[1])
        means, variances, counts = stacked(torch.cat([moments, count])).unbind(1)
        counts = counts.detach()
        total = counts.sum(0).clamp(min=1)
        mean = (means * counts).sum(0) / total
        variance = ((variances + (means - mean).square()) * counts).sum(0) / total
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_(
                (variance.detach() * total / (total - 1).clamp(min=1)).to(running_var.dtype), momentum
            )
        # torch's fused kernel treats its statistics as constants. Their gradients go through the scale and the shift,
        # whose factors are exactly 1 and 0.
        inverse = (variance + eps).rsqrt()
        scale = inverse / inverse.detach() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - (mean - mean.detach()) * inverse.detach() * scale
        return _plain(input, mean.detach(), variance.detach(), scale, shift, False, 0.0, eps)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance in fp32, or zeros if there are no values. It keeps no fp32 copy of the input."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        moments = wide.new_zeros(2, values.shape[1])
        if values.numel():
            moments[1], moments[0] = torch.var_mean(wide, [0, *range(2, values.dim())], correction=0)
        ctx.save_for_backward(values, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        values, moments = ctx.saved_tensors
        shape, count = (-1, *[1] * (values.dim() - 2)), max(1, values.numel() // values.shape[1])
        of_mean, of_variance = (it.view(shape) / count for it in gradient)
        return torch.addcmul(of_mean, values - moments[0].view(shape), 2 * of_variance).to(values.dtype)
