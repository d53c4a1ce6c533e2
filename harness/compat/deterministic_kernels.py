"""A deterministic backward for adaptive average pooling on CUDA, with which most CNNs end.

torch has none, and so refuses such a model under `trainer.deterministic`. Pooling is a matrix product along each
dimension, and so is its backward.
"""

import torch
from torch import Tensor

from harness.compat.kernels import KernelOverrides


def _register(library: torch.library.Library) -> None:
    for name in ("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"):
        library.impl(name, adaptive_avg_pool_backward, "CUDA", allow_override=True)


switch = KernelOverrides(_register).switch


def adaptive_avg_pool_backward(gradient: Tensor, pooled_input: Tensor) -> Tensor:
    """The gradient of the input, from that of the output."""
    result = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    with torch.autocast(gradient.device.type, enabled=False):
        for dim, (outputs, inputs) in enumerate(zip(gradient.shape, pooled_input.shape, strict=True)):
            if outputs != inputs:
                result = (result.movedim(dim, -1) @ _window_means(outputs, inputs, result)).movedim(-1, dim)
    return torch.empty_like(pooled_input).copy_(result)


def _window_means(outputs: int, inputs: int, like: Tensor) -> Tensor:
    """A row for each output, with the weight that each input has in it."""
    rows, columns = torch.arange(outputs, device=like.device)[:, None], torch.arange(inputs, device=like.device)
    inside = ((columns >= rows * inputs // outputs) & (columns * outputs < (rows + 1) * inputs)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)
