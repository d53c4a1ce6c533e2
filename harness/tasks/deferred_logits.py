"""Postpones the computation of a language model's head, so that its full logits need never be in memory.

Inside `deferring(model)`, the head returns a `DeferredLogits` instead of a tensor. The model's code after the head
still runs, and the casts, scaling and soft-capping that it applies are recorded. `chunked_loss.py` then runs the head
and the recorded operations on one chunk of rows at a time.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from harness.compat.torch_names import has_output_hooks, tree_map_only
from harness.parallel.forwards import has_replaced_forward
from harness.parallel.groups import Group
from harness.parallel.model import HeadSplit, head_split_of
from harness.pretrained.description import unwrap_peft

SMALLEST_VOCABULARY = 8192  # with a smaller vocabulary, the logits take less memory than the blocks' activations
LogitOp = Callable[[Tensor], Tensor]  # an element-wise operation that the model applies after its head


def apply_ops(logits: Tensor, ops: tuple[LogitOp, ...]) -> Tensor:
    """Apply the recorded `ops` to `logits`, in order."""
    for op in ops:
        logits = op(logits)
    return logits


def compute_dtype(hidden: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would compute on `hidden`, given the present autocast state."""
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


class DeferredLogits:
    """Stands in for logits that have not been computed yet.

    Casts, multiplication and division by a number, and `torch.tanh` are only recorded. Any other operation
    *materializes* the logits: the full tensor is computed, and the operation runs on that tensor.

    Args:
        hidden: The head's input.
        head: The layer that would compute the logits.
        dtype: The dtype that the logits would have.
        split: Two groups of ranks: those among which the vocabulary is split, and those among which the tokens are.
        ops: The operations that have been recorded so far.
    """

    def __init__(
        self, hidden: Tensor, head: nn.Linear, dtype: torch.dtype, split: HeadSplit, ops: tuple[LogitOp, ...] = ()
    ) -> None:
        self.hidden, self.head, self.dtype, self.head_split, self.ops = hidden, head, dtype, split, ops
        self.shape = torch.Size([*hidden.shape[:-1], head.out_features])
        self.device = hidden.device

    @cached_property
    def tensor(self) -> Tensor:
        """The full logits, which the first access materializes."""
        own = nn.functional.linear(self.hidden, self.head.weight, self.head.bias)
        return apply_ops(self.head_split.vocabulary.gather(own, -1, self.head.out_features), self.ops)

    @property
    def is_materialized(self) -> bool:
        """Whether `tensor` exists. If so, callers must use that tensor, as the model may have changed it in place."""
        return "tensor" in vars(self)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Act as `Tensor.to`. The result stays deferred if `args` is a single dtype and there are no `kwargs`."""
        if len(args) == 1 and isinstance(dtype := args[0], torch.dtype) and not kwargs:
            return self if dtype == self.dtype else self._record(lambda logits: logits.to(dtype), dtype)
        return self.tensor.to(*args, **kwargs)

    def float(self) -> Any:
        """Record a cast to fp32."""
        return self.to(torch.float32)

    def contiguous(self) -> Any:
        """Act as `Tensor.contiguous`, without materializing the logits."""
        return self.tensor.contiguous() if self.is_materialized else self

    def new_zeros(self, *args: Any, **kwargs: Any) -> Tensor:
        """Act as `Tensor.new_zeros` with `args` and `kwargs`, without materializing the logits."""
        kwargs.setdefault("dtype", self.dtype)
        return self.hidden.new_zeros(*args, **kwargs)

    def __mul__(self, factor: Any) -> Any:
        return self._record(lambda logits: logits * factor) if type(factor) in (int, float) else self.tensor * factor

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._record(lambda logits: logits / other) if type(other) in (int, float) else self.tensor / other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor, name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0]._record(torch.tanh)
        args, kwargs = tree_map_only(cls, lambda deferred: deferred.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _record(self, op: LogitOp, dtype: torch.dtype | None = None) -> Any:
        """Return these logits with `op` applied: deferred, unless they are materialized already."""
        if self.is_materialized:
            return op(self.tensor)
        return DeferredLogits(self.hidden, self.head, dtype or self.dtype, self.head_split, (*self.ops, op))


def _materializing(name: str) -> Callable[..., Any]:
    """Return a method that calls the full tensor's method `name`. `__torch_function__` handles deferred operands."""
    return lambda self, *operands: getattr(self.tensor, name)(*operands)


# Python looks operators up on the class, so `__getattr__` does not cover them.
_OPERATORS = ("getitem", "setitem", "len", "neg", "add", "radd", "sub", "rsub", "rtruediv", "pow", "matmul", "gt", "lt")
for _name in _OPERATORS:
    setattr(DeferredLogits, f"__{_name}__", _materializing(f"__{_name}__"))


def deferring(model: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which the head of `model` returns `DeferredLogits`, if deferring is safe and worthwhile.

    Deferring is safe if the model is the built-in GPT or one of transformers' own classes, and its head is a plain
    `nn.Linear`. The user's classes and hooks may do anything with the logits, so they always get a real tensor.
    Deferring is worthwhile if the head is large, or if several ranks compute the head together.
    """
    core: Any = unwrap_peft(model)
    is_known = type(core).__module__.startswith(("transformers.models.", "harness.models.gpt"))
    head: Any = core.get_output_embeddings() if is_known else None
    if type(head) is not nn.Linear or has_replaced_forward(head) or any(map(has_output_hooks, _path_to(head, model))):
        return nullcontext()
    if (split := head_split_of(head)) is None and head.out_features < SMALLEST_VOCABULARY:
        return nullcontext()
    split = split or HeadSplit(Group(), Group())
    return mock.patch.object(head, "forward", lambda hidden: DeferredLogits(hidden, head, compute_dtype(hidden), split))


def _path_to(head: nn.Module, root: nn.Module) -> list[nn.Module]:
    """Return the modules from `root` down to `head`, both included, or an empty list if the head is not in the root."""
    if root is head:
        return [head]
    for child in reversed(list(root.children())):  # a head is usually the last child
        if path := _path_to(head, child):
            return [root, *path]
    return []
