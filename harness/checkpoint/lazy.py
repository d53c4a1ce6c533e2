"""Running a library's conversion of a state dict without holding the state dict.

Its code gets stand-ins, which remember how they derive from the file. Each is computed when it is read, and dropped.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.source import Source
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
_SAME_VALUES = (_aten.detach.default, _aten.alias.default, _aten.clone.default)


class NeedsValues(BaseException):
    """The code changes a stand-in in place. Not an Exception, so that its own `except` does not swallow it."""


class Lazy(Tensor):
    """A stand-in for a CPU tensor. It derives from the file's `keys`; `key` is set if it simply is that one."""

    meta: Tensor
    compute: Callable[[], Tensor]
    keys: frozenset[str]
    key: str | None
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, meta: Tensor, compute: Callable[[], Tensor], keys: frozenset[str], key: str | None) -> "Lazy":
        self = make_wrapper_subclass(cls, meta.shape, meta.stride(), dtype=meta.dtype, device=torch.device("cpu"))
        self.meta, self.compute, self.keys, self.key = meta, compute, keys, key
        return self

    def __init__(self, *_: Any) -> None:
        """Everything is set in __new__."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def for_real() -> Any:
            real_args, real_kwargs = tree_map_only(Lazy, lambda it: it.compute(), (args, kwargs))
            return func(*real_args, **real_kwargs)

        if any(it.alias_info and it.alias_info.is_write for it in schema_of(func).arguments):
            if any(isinstance(it, Lazy) for it in tree_leaves((args[0], kwargs.get("out")))):
                raise NeedsValues
            return for_real()
        try:
            meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            results, structure = tree_flatten(func(*meta_args, **meta_kwargs))
        except (RuntimeError, NotImplementedError):  # the result depends on the values
            return for_real()
        if not all(isinstance(it, Tensor) and it.is_meta for it in results):
            return for_real()
        keys = frozenset().union(*(it.keys for it in tree_leaves((args, kwargs)) if isinstance(it, Lazy)))
        key = args[0].key if func in _SAME_VALUES else None
        computes = [partial(lambda at: tree_leaves(for_real())[at], at) for at in range(len(results))]
        return tree_unflatten([Lazy(*pair, keys, key) for pair in zip(results, computes, strict=True)], structure)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({list(self.shape)})"


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, Lazy) else tensor.to("meta")


class Derived(Source):
    """Tensors by new names: each is one of the source's, by its key, or is computed from some."""

    def __init__(self, source: Source, entries: Mapping[str, str | Tensor]) -> None:
        self.source, self.objects, self.identity = source, source.objects, source.identity
        self.entries = {name: it.key or it if isinstance(it, Lazy) else it for name, it in entries.items()}
        self.shapes = {
            name: source.shapes[it] if isinstance(it, str) else it.shape for name, it in self.entries.items()
        }

    def tensor(self, name: str) -> Tensor:
        """A whole tensor."""
        entry = self.entries[name]
        if isinstance(entry, str):
            return self.source.tensor(entry)
        return entry.compute() if isinstance(entry, Lazy) else entry

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Of a tensor that is only renamed, just the range is read. One that is computed is whole for a moment."""
        if isinstance(entry := self.entries[name], str):
            self.source.read(entry, start, out)
        elif out.numel():
            out.copy_(self.tensor(name).reshape(-1)[start : start + out.numel()])


def derive(source: Source, convert: Callable[[dict[str, Tensor]], Mapping[str, str | Tensor]]) -> Derived:
    """What `convert` makes of the source's state dict, whose floating-point tensors it sees in fp32."""
    last: dict[str, Tensor] = {}  # the pieces of a tensor that is split are read one after the other

    def read(key: str) -> Tensor:
        if key not in last:
            last.clear()
            values = source.tensor(key)
            last[key] = values.float() if values.is_floating_point() else values
        return last[key]

    metas = {key: torch.empty(shape, device="meta") for key, shape in source.shapes.items()}
    try:
        state: dict[str, Tensor] = {
            key: Lazy(it, partial(read, key), frozenset([key]), key) for key, it in metas.items()
        }
        return Derived(source, convert(state))
    except NeedsValues:
        return Derived(source, convert({key: read(key).clone() for key in metas}))
