"""Stopping a language model at its head, so that its logits need never be in memory all at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint.description import unwrapped
from harness.compat.torch_names import has_hooks, tree_map_only
from harness.engines.blocks import has_own_forward

SMALLEST_VOCABULARY = 8192  # below it, the logits take less memory than the blocks' activations
Step = Callable[[Tensor], Tensor]


class DeferredLogits:
    """Stands in for a head's output. It remembers casts, scaling and soft-capping; any other use computes it whole."""

    def __init__(self, hidden: Tensor, head: nn.Linear, dtype: torch.dtype, steps: tuple[Step, ...] = ()) -> None:
        self.hidden, self.head, self.dtype, self.steps = hidden, head, dtype, steps
        self.shape, self.device = torch.Size([*hidden.shape[:-1], head.out_features]), hidden.device

    @cached_property
    def whole(self) -> Tensor:
        """The tensor that the model would have had."""
        logits = nn.functional.linear(self.hidden, self.head.weight, self.head.bias)
        for step in self.steps:
            logits = step(logits)
        return logits

    @property
    def is_computed(self) -> bool:
        """Whether that has been asked for. The model may have changed it since."""
        return "whole" in vars(self)

    def to(self, *arguments: Any, **options: Any) -> Any:
        """Deferred, if it is only given a type."""
        if len(arguments) == 1 and isinstance(dtype := arguments[0], torch.dtype) and not options:
            return self if dtype == self.dtype else self._then(lambda it: it.to(dtype), dtype)
        return self.whole.to(*arguments, **options)

    def float(self) -> Any:
        """In fp32."""
        return self.to(torch.float32)

    def contiguous(self) -> Any:
        """As it is."""
        return self.whole.contiguous() if self.is_computed else self

    def new_zeros(self, *arguments: Any, **options: Any) -> Tensor:
        """As a tensor's."""
        options.setdefault("dtype", self.dtype)
        return self.hidden.new_zeros(*arguments, **options)

    def __mul__(self, factor: Any) -> Any:
        return self._then(lambda it: it * factor) if type(factor) in (int, float) else self.whole * factor

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._then(lambda it: it / divisor) if type(divisor) in (int, float) else self.whole / divisor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.whole, name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.tanh and not options:
            return arguments[0]._then(torch.tanh)
        arguments, options = tree_map_only(cls, lambda it: it.whole, (arguments, options or {}))
        return function(*arguments, **options)

    def _then(self, step: Step, dtype: torch.dtype | None = None) -> Any:
        if self.is_computed:
            return step(self.whole)
        return DeferredLogits(self.hidden, self.head, dtype or self.dtype, (*self.steps, step))


def _on_the_whole(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.whole, name)(
        *(it.whole if isinstance(it, DeferredLogits) else it for it in others)
    )


for _name in (
    "getitem",
    "setitem",
    "len",
    "neg",
    "add",
    "radd",
    "sub",
    "rsub",
    "rtruediv",
    "pow",
    "matmul",
    "gt",
    "lt",
):
    setattr(DeferredLogits, f"__{_name}__", _on_the_whole(f"__{_name}__"))


@contextmanager
def deferring(model: nn.Module) -> Iterator[None]:
    """Inside the block, a large plain head of the built-in GPT or of transformers' own classes gives DeferredLogits.

    The user's own classes and hooks may do anything with the logits, and so get a real tensor.
    """
    core: Any = unwrapped(model)
    is_known = type(core).__module__.startswith(("transformers.models.", "harness.models.gpt"))
    head: Any = core.get_output_embeddings() if is_known else None
    is_large = type(head) is nn.Linear and head.out_features >= SMALLEST_VOCABULARY
    if not is_large or has_own_forward(head) or any(map(has_hooks, _from_down_to(model, head))):
        yield
        return

    def forward(hidden: Tensor) -> DeferredLogits:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        return DeferredLogits(hidden, head, dtype)

    compiled, head.forward = vars(head).get("forward"), forward
    try:
        yield
    finally:
        del head.forward
        if compiled:
            head.forward = compiled


def _from_down_to(module: nn.Module, head: Any) -> list[nn.Module]:
    """The head and the modules that it lies in. Heads come last, so the search starts there."""
    if module is head:
        return [head]
    below = next(filter(None, (_from_down_to(child, head) for child in reversed(list(module.children())))), None)
    return [module, *below] if below else []
