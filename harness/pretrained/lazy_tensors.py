"""Running a library's conversion of a state dict without holding the state dict in memory.

The library's code gets a `LazyTensor` for each tensor of the file. An operation on a lazy tensor returns a new lazy
tensor, which records how it derives from the file. The values are computed when they are read, and dropped afterwards.

Meta tensors and FakeTensors would give the results' shapes, but no way to compute their values. The tensors of
`init.deferred` can compute their values, but they work only under a dispatch mode that defers every new tensor, and
they cannot read inputs from a file.

If the conversion leaves a tensor of the file unchanged, or only renames it, the lazy tensor records that. Each rank
then reads only its own part of that tensor from the file.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.format.source import TensorSource
from harness.compat.torch_names import (
    NO_TORCH_FUNCTION,
    make_wrapper_subclass,
    schema_of,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

_aten = torch.ops.aten
_IDENTITIES = (_aten.detach.default, _aten.alias.default, _aten.clone.default)


class _NeedsValues(BaseException):
    """Raised if a conversion writes to a lazy tensor. It is a BaseException, so that `except Exception` misses it."""


class LazyTensor(Tensor):
    """An immutable stand-in for a CPU tensor, whose values are computed on request.

    Attributes:
        meta: A meta tensor of the same shape, strides and dtype.
        compute: Returns the values.
        keys: The keys of the file's tensors that this one derives from.
        key: The key in the file, if this tensor is an unchanged tensor of the file.
    """

    meta: Tensor
    compute: Callable[[], Tensor]
    keys: frozenset[str]
    key: str | None
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls, meta: Tensor, compute: Callable[[], Tensor], keys: frozenset[str] = frozenset(), key: str | None = None
    ) -> "LazyTensor":
        self = make_wrapper_subclass(cls, meta.shape, meta.stride(), dtype=meta.dtype, device=torch.device("cpu"))
        self.meta, self.compute, self.keys, self.key = meta, compute, keys, key
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def run_now() -> Any:
            real_args, real_kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.compute(), (args, kwargs))
            return func(*real_args, **real_kwargs)

        if any(argument.alias_info and argument.alias_info.is_write for argument in schema_of(func).arguments):
            if _lazy_among(args[0], kwargs.get("out")):
                raise _NeedsValues
            return run_now()
        try:
            meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            metas, structure = tree_flatten(func(*meta_args, **meta_kwargs))
        except RuntimeError:  # the result's shape or value depends on the inputs' values
            return run_now()
        if not all(isinstance(meta, Tensor) and meta.is_meta for meta in metas):
            return run_now()
        keys = frozenset(key for lazy in _lazy_among(args, kwargs) for key in lazy.keys)
        key = args[0].key if func in _IDENTITIES else None

        def compute(index: int) -> Tensor:
            return tree_leaves(run_now())[index]

        results = [LazyTensor(meta, partial(compute, index), keys, key) for index, meta in enumerate(metas)]
        return tree_unflatten(results, structure)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({list(self.shape)})"


def _lazy_among(*values: Any) -> list[LazyTensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, LazyTensor)]


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, LazyTensor) else tensor.to("meta")


class DerivedSource(TensorSource):
    """A view of another source under new names. Each tensor is either renamed, or computed from that source's tensors.

    Args:
        source: The underlying source.
        entries: For each name, a key of `source`, or a lazy or real tensor. A lazy tensor that is an unchanged tensor
            of `source` is replaced with its key.
    """

    def __init__(self, source: TensorSource, entries: Mapping[str, str | Tensor]) -> None:
        self.source, self.objects, self.identity = source, source.objects, source.identity
        self.entries = {
            name: entry.key if isinstance(entry, LazyTensor) and entry.key else entry for name, entry in entries.items()
        }
        self.shapes = {
            name: source.shapes[entry] if isinstance(entry, str) else entry.shape
            for name, entry in self.entries.items()
        }

    def updated(self, entries: Mapping[str, str | Tensor]) -> "DerivedSource":
        """Return a source that has these `entries` in addition to, or in place of, the present ones."""
        return DerivedSource(self.source, {**self.entries, **entries})

    def tensor(self, name: str) -> Tensor:
        """Return the whole tensor `name`."""
        entry = self.entries[name]
        if isinstance(entry, str):
            return self.source.tensor(entry)
        return entry.compute() if isinstance(entry, LazyTensor) else entry

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Read a range of a tensor. A tensor that is computed, and not just renamed, is briefly whole in memory."""
        if isinstance(entry := self.entries[name], str):
            self.source.read(entry, start, out)
        elif out.numel():
            out.copy_(self.tensor(name).reshape(-1)[start : start + out.numel()])


def derive(source: TensorSource, convert: Callable[[dict[str, Tensor]], Mapping[str, str | Tensor]]) -> DerivedSource:
    """Apply `convert` to the state dict of `source`, with all floating-point tensors in fp32, and return the result.

    `convert` returns the entries of a DerivedSource. It is first called with lazy tensors. If it writes to a lazy
    tensor, that call is abandoned, and `convert` is called again with the whole state dict in memory.
    """

    @lru_cache(maxsize=1)  # if a conversion splits a tensor, the pieces are read in a row and share one read
    def read(key: str) -> Tensor:
        values = source.tensor(key)
        return values.float() if values.is_floating_point() else values

    state: dict[str, Tensor] = {
        key: LazyTensor(torch.empty(shape, device="meta"), partial(read, key), frozenset([key]), key)
        for key, shape in source.shapes.items()
    }
    try:
        return DerivedSource(source, convert(state))
    except _NeedsValues:
        return DerivedSource(source, convert({key: read(key).clone() for key in source.shapes}))
