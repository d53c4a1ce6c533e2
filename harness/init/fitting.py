"""Giving a weights file the names that a model has, as the model's own loading code would, without reading it."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import matching
from harness.checkpoint.description import unwrapped
from harness.checkpoint.lazy import Derived, Lazy, derive
from harness.checkpoint.source import Source
from harness.compat import fsdp2_names
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import TorchDispatchMode, module_slots, storage_id
from harness.init import adapters

Load = Callable[[nn.Module, dict[str, Tensor]], Any]


def load_state_dict(model: nn.Module, state: dict[str, Tensor]) -> Any:
    """The usual way to load, which runs the modules' hooks."""
    return model.load_state_dict(state, strict=False)


def respelt(source: Source, names: set[str], base: str, mixed: bool) -> Derived:
    """Without the prefixes that wrappers have left."""
    return Derived(source, matching.respell(list(source.shapes), names, base, mixed))


def through_loading_code(source: Derived, model: nn.Module, load: Load, wanted: set[str]) -> Derived:
    """With those of the `wanted` tensors that `load(model, state)` makes from others, by renaming, fusing or resizing.

    It runs on a copy of the model that has no values, and the harness notes what it copies into each tensor.
    """

    def convert(state: dict[str, Tensor]) -> dict[str, str | Tensor]:
        twin = _copy_without_values(model)
        tensors = [*twin.named_parameters(remove_duplicate=False), *twin.named_buffers(remove_duplicate=False)]
        left = list(state)  # the keys that it has had no use for
        with _Copies() as copies, torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch says of each tensor that a copy to the meta device does nothing
            with contextlib.suppress(Exception):  # what it has not given is reported as missing
                left = getattr(load(twin, dict(state)), "unexpected_keys", left)
        made = {name: copies.into(it) for name, it in tensors if name in wanted and copies.into(it) is not None}
        used = {key for it in made.values() if isinstance(it, Lazy) for key in it.keys}
        if not all(isinstance(it, Lazy) for it in made.values()):  # these do not say what they derive from
            used |= state.keys() - set(left)
        own_names = {name for name, _ in tensors}
        return {key: key for key in state if key not in used or key in own_names} | made

    converted = derive(source, convert)
    entries = {name: source.entries[it] if isinstance(it, str) else it for name, it in converted.entries.items()}
    return Derived(source.source, entries)


def _copy_without_values(model: nn.Module) -> nn.Module:
    memo: dict[int, Any] = {
        id(it): nn.Parameter(torch.empty(it.shape, device="meta"), False) for it in model.parameters()
    }
    memo |= {id(it): torch.empty_like(it, device="meta") for it in model.buffers()}
    with fsdp2_names.unwrapped(model.modules(), "harness.engines.native."):
        twin = deep_copy(unwrapped(model), memo)
    for parent in list(twin.modules()):
        module_slots(parent).update({name: adapters.original_of(it) for name, it in parent.named_children()})
    return twin


class _Copies(TorchDispatchMode):
    """Notes what is copied into the whole of each tensor on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, tuple[Tensor, Any]] = {}

    def into(self, tensor: Tensor) -> Any:
        target, values = self._sources.get(storage_id(tensor.untyped_storage()), (tensor, None))
        return values if (target.shape, target.stride()) == (tensor.shape, tensor.stride()) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[0].is_meta and not args[1].is_meta:
            self._sources[storage_id(args[0].untyped_storage())] = args[0], args[1]
            return args[0]
        return func(*args, **(kwargs or {}))
