"""Learning how a model's own loading code renames, fuses or resizes a file's tensors, without reading the file.

The loading code runs on a copy of the model that is on the meta device. In place of the file's tensors it is given lazy
tensors (see `lazy_tensors.py`), which record the operations on them. When the code copies a lazy tensor into a
parameter or buffer, that record says how to compute the parameter or buffer from the file.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat import fsdp2_names
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import TorchDispatchMode, module_slots, storage_id
from harness.pretrained import adapters
from harness.pretrained.description import meta_parameters, named_tensors, unwrap_peft
from harness.pretrained.lazy_tensors import DerivedSource, LazyTensor, derive

Load = Callable[[nn.Module, dict[str, Tensor]], Any]  # loads a state dict into a model


def through_loading_code(source: DerivedSource, model: nn.Module, wanted: set[str], load: Load | None) -> DerivedSource:
    """Run the loading code of `model`, and return `source` plus the `wanted` tensors that the code has computed.

    The result leaves out the file's tensors that the wanted ones were computed from, except those whose name the model
    has too. For example, if the code fuses `q`, `k` and `v` into `qkv`, the result has `qkv` in place of those three.

    `load` is the loading code. If `load` is None, `load_state_dict` is called, which runs the modules' load hooks.
    """

    def convert(state: dict[str, Tensor]) -> dict[str, str | Tensor]:
        skeleton = _meta_copy(model)
        tensors = named_tensors(skeleton)
        unused = list(state)
        with _CopyRecorder() as copies, torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns for each tensor that a copy to the meta device does nothing
            with contextlib.suppress(Exception):  # after an error, the remaining tensors are reported as missing
                result = load(skeleton, dict(state)) if load else skeleton.load_state_dict(dict(state), strict=False)
                unused = getattr(result, "unexpected_keys", unused)
        copied = {name: copies.source_of(tensor) for name, tensor in tensors.items() if name in wanted}
        made = {name: values for name, values in copied.items() if values is not None}
        used: set[str] = set()
        # A lazy tensor knows which of the file's keys it was computed from. A real tensor does not, so it is assumed to
        # come from every key that the loading code did not report as unexpected.
        for values in made.values():
            used |= values.keys if isinstance(values, LazyTensor) else state.keys() - unused
        return {key: key for key in state if key not in used or key in tensors} | made

    converted = derive(source, convert).entries
    # `converted` refers to the names in `source`. Translate those to the keys of the underlying file, so that a tensor
    # which is only renamed can still be found in the file.
    entries = {name: source.entries[entry] if isinstance(entry, str) else entry for name, entry in converted.items()}
    return DerivedSource(source.source, entries)


def _meta_copy(model: nn.Module) -> nn.Module:
    """Return a copy of the model on the meta device, as it was before FSDP2 and peft changed it."""
    memo = meta_parameters(model) | {id(buffer): torch.empty_like(buffer, device="meta") for buffer in model.buffers()}
    with fsdp2_names.unwrapped(model.modules()):
        skeleton = deep_copy(unwrap_peft(model), memo)
    for parent in list(skeleton.modules()):
        module_slots(parent).update({name: adapters.original_of(child) for name, child in parent.named_children()})
    return skeleton


class _CopyRecorder(TorchDispatchMode):
    """A dispatch mode that records what is copied into each meta tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Any]] = {}  # the target and the source of the last copy, by storage

    def source_of(self, tensor: Tensor) -> Any:
        """Return what was last copied into the whole of `tensor`, or None."""
        target, values = self._copies.get(storage_id(tensor.untyped_storage()), (tensor, None))
        return values if (target.shape, target.stride()) == (tensor.shape, tensor.stride()) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[0].is_meta and not args[1].is_meta:
            self._copies[storage_id(args[0].untyped_storage())] = args[0], args[1]
            return args[0]
        return func(*args, **(kwargs or {}))
