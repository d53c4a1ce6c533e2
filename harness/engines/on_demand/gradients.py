"""The gradients of one step, on their way from the user's parameters to the shards.

Backward leaves a full gradient on a parameter, and `stash` moves it to `pending`. The engine hands pending gradients to
the *library* (FSDP or DDP), which reduces them. `collect` adds the reduced gradients to the step's sums, and `take`
returns the sums.

A *unit* is a module whose parameters are unsharded and reduced together. A *pass* is one micro-batch's forward and
backward.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import flatten_tensors
from harness.engines.layout import sparse_refusal
from harness.engines.on_demand.bindings import ParamBinding
from harness.engines.shards import FlatBuffer


class Gradients:
    """The pending and the reduced gradients of the current step.

    The methods that take bindings must be called under `no_torch_function`.

    Args:
        buffers: The engine's buffers, which get the reduced gradients.
        count: The number of parameters.
        used: The set `Engine.used`, to which this object adds each parameter that gets a gradient from real samples.

    Attributes:
        pending: The full gradients that are not reduced yet, by parameter index.
        arrivals: The indices of all parameters that have ever had a gradient, in the order of their first gradients.
        counts: False while this rank runs a stand-in batch because it has no samples. `used` then stays unchanged.
    """

    def __init__(self, buffers: list[FlatBuffer], count: int, used: set[int]) -> None:
        self._buffers, self._count, self.used = buffers, count, used
        self._reduced: list[Tensor | None] = [None] * len(buffers)
        self.pending: dict[int, Tensor] = {}
        self.arrivals: dict[int, None] = {}
        self.counts = True

    def record(self, binding: ParamBinding) -> Tensor:
        """Record that the parameter of `binding` has a gradient, and return the gradient. Refuse a sparse one."""
        gradient: Any = binding.parameter.grad
        if gradient.is_sparse:
            raise sparse_refusal(binding.info.name, "")
        self.arrivals.setdefault(binding.info.index)
        if self.counts:
            self.used.add(binding.info.index)
        return gradient

    def record_all(self, bindings: list[ParamBinding]) -> None:
        """Do what `record` does for each of `bindings`, with fewer Python calls. Refuse a sparse gradient."""
        for binding in bindings:
            if binding.parameter.grad.is_sparse:  # type: ignore[union-attr]
                raise sparse_refusal(binding.info.name, "")
        indices = dict.fromkeys([binding.info.index for binding in bindings])
        self.arrivals.update(indices)
        if self.counts:
            self.used.update(indices)

    def stash(self, binding: ParamBinding) -> None:
        """Move the gradient from the parameter of `binding` to `pending`, adding it in fp32 to any that is there.

        The sum is not made in place, since autograd may give two parameters gradients that share memory.
        """
        gradient = self.record(binding)
        binding.parameter.grad = None
        if gradient.requires_grad:
            gradient = gradient.detach()
        earlier = self.pending.get(binding.info.index)
        self.pending[binding.info.index] = gradient if earlier is None else earlier.float() + gradient

    def collect(self, positions: Iterable[int]) -> None:
        """Take the library's reduced gradients of the buffers at these `positions`, and add them to the step's sums.

        The libraries could accumulate the gradients themselves, but FSDP1 then loses gradients under CPU offload.
        """
        for position in positions:
            new, earlier = self._buffers[position].take_gradient(), self._reduced[position]
            if new is not None:
                new = new if new.dim() == 1 and new.is_contiguous() else new.ravel()
                self._reduced[position] = new if earlier is None else earlier.add_(new)

    @property
    def has_reduced(self) -> bool:
        """Whether an earlier pass of this step has reduced any gradients."""
        return any(gradient is not None for gradient in self._reduced)

    def reduced(self, positions: Iterable[int]) -> list[Tensor]:
        """Return the step's sums so far for the buffers at these `positions`, leaving out buffers that have none."""
        return [gradient for position in positions if (gradient := self._reduced[position]) is not None]

    def take(self) -> list[Tensor | None]:
        """Return the gradient of each parameter's shard, and start a new step.

        The gradient is None for a frozen parameter, and for one whose unit did not run.
        """
        gradients: list[Tensor | None] = [None] * self._count
        for buffer, gradient in zip(self._buffers, self._reduced, strict=True):
            if gradient is None:
                continue
            for part in buffer.slices:
                if part.param.trainable:
                    is_all = part.length == gradient.numel()
                    gradients[part.param.index] = gradient if is_all else gradient.narrow(0, part.offset, part.length)
        self._reduced = [None] * len(self._buffers)
        self.pending.clear()
        return gradients


def main_dtype(gradients: dict[int, Tensor | None]) -> torch.dtype:
    """Return the dtype of the largest of `gradients`, or fp32 if all are None.

    A unit's gradients are joined into one tensor for the reduction. In half precision they may differ in dtype, and are
    then all cast to this one.
    """
    present = [gradient for gradient in gradients.values() if gradient is not None]
    return max(present, key=Tensor.numel).dtype if present else torch.float32


def flat_gradient(gradients: dict[int, Tensor | None], offsets: list[int], length: int, device: torch.device) -> Tensor:
    """Return the fp32 gradient of a unit's flat parameter, with zeros wherever no gradient is given.

    Args:
        gradients: The full gradients, by position in the unit. The dict is emptied, to free their memory early.
        offsets: Where each of the unit's parameters starts in the flat parameter.
        length: The length of the flat parameter, with its padding.
        device: The device of the gradients.
    """
    dtype = main_dtype(gradients)
    pieces, end = [], 0
    for position in list(gradients):
        if (gradient := gradients.pop(position)) is not None:
            if offsets[position] > end:
                pieces.append(torch.zeros(offsets[position] - end, dtype=dtype, device=device))
            pieces.append(gradient if gradient.dtype == dtype else gradient.to(dtype))
            end = offsets[position] + gradient.numel()
    if end < length:
        pieces.append(torch.zeros(length - end, dtype=dtype, device=device))
    flat = flatten_tensors(pieces)
    is_view = len(pieces) == 1  # a single gradient is not copied, and may share its memory with another unit's
    gradient, pieces = None, []  # free the pieces before the cast allocates
    return flat.to(torch.float32, copy=is_view)
