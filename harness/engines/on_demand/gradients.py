"""A step's gradients on their way: from the user's parameters, through the library's reduction, to the shards."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from harness.engines.layout import sparse_refusal
from harness.engines.on_demand.bindings import Binding
from harness.engines.shards import FlatBuffer


class Gradients:
    """Call the methods that take a binding under `no_torch_function`."""

    def __init__(self, buffers: list[FlatBuffer], count: int, used: set[int]) -> None:
        """`count` is the number of the model's parameters. `used` is the engine's set of that name, to add to."""
        self._buffers, self._count, self.used = buffers, count, used
        self._reduced: list[Tensor | None] = [None] * len(buffers)
        self.pending: dict[int, Tensor] = {}  # whole gradients that are not reduced yet, by parameter index
        self.arrivals: dict[int, None] = {}  # all that ever got one, in the order in which backward first gave it
        self.counts = True  # false in a pass over padding

    def note(self, binding: Binding) -> Tensor:
        """The gradient that the parameter has, which makes it a used one."""
        gradient: Any = binding.parameter.grad
        if gradient.is_sparse:
            raise sparse_refusal(binding.info.name, "")
        self.arrivals.setdefault(binding.info.index)
        if self.counts:
            self.used.add(binding.info.index)
        return gradient

    def note_all(self, bindings: list[Binding]) -> None:
        """The same for many."""
        for binding in [it for it in bindings if it.parameter.grad.is_sparse]:  # type: ignore[union-attr]
            self.note(binding)
        indices = dict.fromkeys([it.info.index for it in bindings])
        self.arrivals.update(indices)
        if self.counts:
            self.used.update(indices)

    def stash(self, binding: Binding) -> None:
        """Move the parameter's gradient to `pending`. Sums are kept in fp32.

        They are not made in place: autograd may give two parameters gradients that lie on the same memory.
        """
        gradient, held = self.note(binding), self.pending.get(binding.info.index)
        gradient, binding.parameter.grad = gradient.detach() if gradient.requires_grad else gradient, None
        self.pending[binding.info.index] = gradient if held is None else held.float() + gradient

    def collect(self, positions: Iterable[int]) -> None:
        """Take what the library has reduced into these buffers.

        The libraries' own accumulation is not used: FSDP1's loses gradients under offload.
        """
        for position in positions:
            new, held = self._buffers[position].take_gradient(), self._reduced[position]
            if new is not None:
                new = new if new.dim() == 1 and new.is_contiguous() else new.ravel()
                self._reduced[position] = new if held is None else held.add_(new)

    @property
    def has_reduced(self) -> bool:
        """Whether an earlier pass of this step has reduced any gradients."""
        return any(gradient is not None for gradient in self._reduced)

    def reduced(self, positions: Iterable[int]) -> list[Tensor]:
        """The sums so far, of those of these buffers that have one."""
        return [gradient for position in positions if (gradient := self._reduced[position]) is not None]

    def take(self) -> list[Tensor | None]:
        """This rank's range of each parameter's gradient; None if it is frozen, or its unit did not run."""
        found: list[Tensor | None] = [None] * self._count
        for buffer, gradient in zip(self._buffers, self._reduced, strict=True):
            if gradient is not None:
                for part in buffer.slices:
                    if part.param.trainable:
                        is_all = part.length == gradient.numel()
                        found[part.param.index] = gradient if is_all else gradient.narrow(0, part.offset, part.length)
        self._reduced = [None] * len(self._buffers)
        self.pending.clear()
        return found
