"""`trainer.sync_batchnorm`: computes batch statistics over all ranks' samples, on any device, leaving out padding.

No layer is replaced. Every kind of BatchNorm ends in a call of `torch.nn.functional.batch_norm` or `torch.batch_norm`,
so those two functions are patched during a forward and its backward.

A rank with no real samples runs a padding batch of stand-in samples, so that it makes the same collective calls as the
other ranks. The stand-in samples must not enter the statistics.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.torch_names import BatchNorm, NormBase
from harness.distributed.global_batch import MicroBatchContext, stacked
from harness.errors import Refusal

_ENOUGH_SAMPLES = 32  # with this many samples, a rank's own statistics are about as good as the global batch's
_torch_functional, _torch_native = nn.functional.batch_norm, torch.batch_norm
_current: list[tuple[MicroBatchContext | None, dict[int, str]]] = []  # the arguments of each open `synchronised`
_instance_norms: list[nn.Module] = []  # the user's instance norms whose forward is running


@contextmanager
def synchronised(context: MicroBatchContext | None, names: dict[int, str]) -> Iterator[None]:
    """Make BatchNorm use all ranks' samples inside the block, which must span a forward and its backward.

    Args:
        context: Says whether this rank's batch is padding, and records the layers that ran. Only
            `without_batch_statistics` passes None.
        names: Maps the `id` of a layer's weight or running mean to the layer's name.
    """
    outer = nn.functional.batch_norm, torch.batch_norm
    _current.append((context, names))
    replacements: Any = _batch_norm, _native_batch_norm
    nn.functional.batch_norm, torch.batch_norm = replacements
    try:
        yield
    finally:
        nn.functional.batch_norm, torch.batch_norm = outer
        _current.pop()


def without_batch_statistics() -> AbstractContextManager[None]:
    """Return a context manager in which BatchNorm uses a mean of 0 and a variance of 1 in place of batch statistics.

    The diagnostics use this to make each sample's result independent of the other samples.
    """
    return synchronised(None, {})


def should_synchronise(setting: bool | str, model: nn.Module, samples: int) -> bool:
    """Return whether to synchronise BatchNorm, given the `setting` of `trainer.sync_batchnorm`.

    `samples` is the number of samples in one forward of one rank. The setting `auto` means yes in two cases: `model`
    has a SyncBatchNorm, or `model` has any BatchNorm and `samples` is small.
    """
    if setting != "auto":
        return bool(setting)
    layers = batch_norms_of(model)
    return any(isinstance(layer, nn.SyncBatchNorm) or samples < _ENOUGH_SAMPLES for layer in layers)


def batch_norms_of(model: nn.Module) -> list[nn.Module]:
    """Return the BatchNorm layers of `model`, which are recognised by their base class or their class name.

    A class such as `FrozenBatchNorm2d` is left out, since it never computes batch statistics.
    """
    return [
        module
        for module in model.modules()
        if isinstance(module, BatchNorm) or re.fullmatch(r"(?!\w*Frozen)\w*BatchNorm\w*", type(module).__name__)
    ]


def prepare(model: nn.Module, setting: bool | str, ranks: int, device: torch.device) -> list[str]:
    """Make torch's SyncBatchNorm layers run as plain BatchNorm, which this module then synchronises.

    torch's own SyncBatchNorm would include padding samples in its statistics, and fails on CPU. This function also
    exempts the user's own instance norms from synchronisation.

    Args:
        model: The model, whose layers are changed in place.
        setting: The value of `trainer.sync_batchnorm`. If it is false, the layers are left as they are.
        ranks: The number of ranks in the job.
        device: The device that the ranks compute on.

    Returns:
        Notes for the user.

    Raises:
        Refusal: The setting is false, and torch's SyncBatchNorm would have to run on several CPU ranks.
    """
    layers = [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]
    if setting and ranks > 1 and (setting is True or batch_norms_of(model)):
        for layer in filter(_is_own_instance_norm, model.modules()):
            layer.register_forward_pre_hook(_enter_instance_norm)
            layer.register_forward_hook(_leave_instance_norm, always_call=True)
    if setting:
        for layer in layers:
            if type(layer).forward is nn.SyncBatchNorm.forward:
                layer.forward = BatchNorm.forward.__get__(layer)  # type: ignore[method-assign]
            elif not isinstance(layer, _PlainForward):
                # A subclass, such as timm's SyncBatchNormAct, keeps its own forward. The added base class comes next in
                # the method resolution order, so the subclass's call of `super().forward` reaches `_PlainForward`.
                layer.__class__ = type(type(layer).__name__, (type(layer), _PlainForward), {})
    elif layers and ranks > 1 and device.type == "cpu":
        raise Refusal("torch's SyncBatchNorm does not run on CPU ranks.", "Set trainer.sync_batchnorm=true.")
    if setting is True and not batch_norms_of(model):
        return ["trainer.sync_batchnorm is set, but the model has no BatchNorm layer"]
    return []


def _is_own_instance_norm(module: nn.Module) -> bool:
    """Return whether `module` is, by its class name, an instance norm that is not torch's.

    AdaIN is often written as a call of `batch_norm` on one sample that has the channels of all samples. The statistics
    of such a call must stay on their rank.
    """
    is_named = re.search("InstanceNorm|(?i:adain)", type(module).__name__)
    return bool(is_named) and not isinstance(module, NormBase | torch.jit.ScriptModule) and not batch_norms_of(module)


def _enter_instance_norm(module: nn.Module, _inputs: Any) -> None:
    _instance_norms.append(module)


def _leave_instance_norm(module: nn.Module, _inputs: Any, _output: Any) -> None:
    if module in _instance_norms:
        _instance_norms.remove(module)


class _PlainForward(nn.SyncBatchNorm):
    """A SyncBatchNorm that runs as a plain BatchNorm."""

    forward = BatchNorm.forward  # type: ignore[assignment]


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
    """Stand in for `torch.batch_norm`, whose arguments have a different order from those of the functional form."""
    context = _current[-1][0]
    if not training or _instance_norms or (context and context.simulated_ranks):
        return _torch_native(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)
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
    """Collective in training. Stand in for `torch.nn.functional.batch_norm`, with the statistics of all ranks."""
    context, names = _current[-1]
    if not training or _instance_norms or (context and context.simulated_ranks):
        return _torch_functional(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if context is None:  # inside `without_batch_statistics`
        zeros = input.new_zeros(input.shape[1], dtype=torch.float32)
        return _torch_native(input, weight, bias, zeros, zeros + 1, False, momentum, eps, False)
    context.synced_layers.append(names.get(id(weight)) or names.get(id(running_mean), ""))
    with torch.autocast(input.device.type, enabled=False):
        local = input[:0] if context.is_padding or context.is_duplicate else input
        moments = _Moments.apply(local)  # type: ignore[no-untyped-call]
        count = moments.new_full((1, input.shape[1]), local.numel() // input.shape[1])
        means, variances, counts = stacked(torch.cat([moments, count])).unbind(1)
        counts = counts.detach()
        total = counts.sum(0).clamp(min=1)
        mean = (means * counts).sum(0) / total
        variance = ((variances + (means - mean).square()) * counts).sum(0) / total
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            unbiased = variance.detach() * total / (total - 1).clamp(min=1)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
        # torch's kernel is called in evaluation mode below, since only that mode normalises with given statistics. But
        # that mode gives no gradient to the mean and the variance. So the scale gets a factor that is exactly 1 and
        # depends on the variance, and the shift gets a term that is exactly 0 and depends on the mean. The gradients of
        # the statistics flow through that factor and that term.
        inverse = (variance + eps).rsqrt()
        scale = inverse / inverse.detach() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - (mean - mean.detach()) * inverse.detach() * scale
        return _torch_functional(input, mean.detach(), variance.detach(), scale, shift, False, 0.0, eps)


class _Moments(torch.autograd.Function):
    """Computes each channel's mean and variance in fp32, or zeros for an empty input.

    The input is saved for backward in its own dtype. Plain autograd would save an fp32 copy.
    """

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
        shape = (-1, *[1] * (values.dim() - 2))  # broadcasts one value for each channel
        count = max(1, values.numel() // values.shape[1])
        mean_grad, variance_grad = (row.view(shape) / count for row in gradient)
        return torch.addcmul(mean_grad, values - moments[0].view(shape), 2 * variance_grad).to(values.dtype)
