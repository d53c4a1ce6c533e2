"""A deterministic backward for adaptive average pooling on CUDA, the layer with which most CNNs end.

torch has no deterministic kernel for that backward, and so raises an error under `trainer.deterministic`. Pooling can
be written as a matrix product along each dimension, and this module computes the backward as such products.
`switch(True)` makes the process use this kernel, and `switch(False)` restores torch's kernel.
"""

import torch
from torch import Tensor

from harness.compat.kernels import KernelOverrides


def _register(library: torch.library.Library) -> None:
    for name in ("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"):
        library.impl(name, adaptive_avg_pool_backward, "CUDA", allow_override=True)


switch = KernelOverrides(_register).switch


def adaptive_avg_pool_backward(gradient: Tensor, pooled_input: Tensor) -> Tensor:
    """Return the gradient of `pooled_input`, the pooling's input, given the `gradient` of its output."""
    result = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    with torch.autocast(gradient.device.type, enabled=False):
        for dim, (outputs, inputs) in enumerate(zip(gradient.shape, pooled_input.shape, strict=True)):
            if outputs != inputs:
                result = (result.movedim(dim, -1) @ _window_means(outputs, inputs, result)).movedim(-1, dim)
    return torch.empty_like(pooled_input).copy_(result)


def _window_means(outputs: int, inputs: int, like: Tensor) -> Tensor:
    """Return the `outputs` x `inputs` matrix that pools one dimension, with the dtype and device of `like`."""
    rows, columns = torch.arange(outputs, device=like.device)[:, None], torch.arange(inputs, device=like.device)
    inside = ((columns >= rows * inputs // outputs) & (columns * outputs < (rows + 1) * inputs)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)
