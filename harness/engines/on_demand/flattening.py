"""Between a unit's parameters and the one flat tensor in which some engines lay them end to end."""

import torch
from torch import Tensor

from harness.compat.torch_names import flatten_tensors
from harness.engines.on_demand.bindings import Binding


def split_flat(flat: Tensor, offsets: list[int], bindings: list[Binding]) -> list[Tensor]:
    """A view of each parameter in a flat tensor."""
    pairs, first = zip(offsets, bindings, strict=True), flat.storage_offset()
    return [flat.as_strided(it.info.shape, it.info.strides, first + start) for start, it in pairs]


def main_dtype(gradients: dict[int, Tensor | None]) -> torch.dtype:
    """The type of the largest. In half precision a unit's gradients may differ, and are reduced as one tensor."""
    present = [gradient for gradient in gradients.values() if gradient is not None]
    return max(present, key=Tensor.numel).dtype if present else torch.float32


def flat_gradient(gradients: dict[int, Tensor | None], offsets: list[int], length: int, device: torch.device) -> Tensor:
    """The gradients laid out at their offsets in one fp32 tensor, with zeros for the rest. It empties the dict."""
    dtype, end, pieces = main_dtype(gradients), 0, []
    for position in list(gradients):
        if (gradient := gradients.pop(position)) is not None:
            if offsets[position] > end:
                pieces.append(torch.zeros(offsets[position] - end, dtype=dtype, device=device))
            pieces.append(gradient if gradient.dtype == dtype else gradient.to(dtype))
            end = offsets[position] + gradient.numel()
    if end < length:
        pieces.append(torch.zeros(length - end, dtype=dtype, device=device))
    is_view = len(pieces) == 1  # of a gradient that may lie on the same memory as another unit's
    flat, gradient, pieces = flatten_tensors(pieces), None, []
    return flat.to(torch.float32, copy=is_view)
