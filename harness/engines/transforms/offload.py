"""`engine.offload_activations`: moves the tensors that a block (a *unit*) saves for its backward to host memory.

torch's `save_on_cpu` would also copy the weights, copy a tensor once for each operation that saves it, and make the
host wait for each copy. Here each storage is copied once, on the current stream, and the host does not wait.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from harness.compat.autograd_names import no_torch_function, storage_id_of, version_of
from harness.compat.saved_tensors import require_unchanged
from harness.compat.torch_names import tree_leaves

_MIN_BYTES = 1024  # A smaller tensor is not worth a copy.


class HostCopy:
    """A copy in host memory of the whole storage of `tensor`."""

    def __init__(self, tensor: Tensor) -> None:
        source = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._bytes = torch.empty(len(source), dtype=torch.uint8, pin_memory=source.is_cuda)
        self._bytes.copy_(source, non_blocking=True)
        self._restored: Callable[[], torch.UntypedStorage | None] = lambda: None

    def view(self, empty: Tensor, offset: int, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
        """Copy the storage back to the device, and return a view of it with this `offset`, `shape` and `strides`.

        `empty` is an empty tensor with the dtype and the device that the view must have.

        The views that backward uses at one time share a single copy of the storage.
        """
        if (storage := self._restored()) is None:
            storage = self._bytes.to(empty.device, non_blocking=True).untyped_storage()
            self._restored = weakref.ref(storage)
        return empty.new_empty(0).set_(storage, offset, shape, strides)


def call(
    module: nn.Module, to_host: Callable[[Tensor], HostCopy], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return `forward(*args, **kwargs)`, and copy the tensors that autograd saves meanwhile to the host.

    `forward` belongs to the unit `module`, and `to_host` makes each copy. The unit's weights stay on the device. So do
    those `args` and `kwargs` that need no gradient, such as a mask that all units share. The exception is `args[0]`,
    the unit's own input, which is copied even if it needs no gradient.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    shared = [leaf for leaf in tree_leaves((args[1:], kwargs)) if isinstance(leaf, Tensor) and not leaf.requires_grad]
    copies: dict[tuple[StorageWeakRef, int], HostCopy] = {}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if isinstance(tensor, DTensor):
            local, mesh, placements = pack(tensor.to_local().detach()), tensor.device_mesh, tensor.placements
            shape, strides = tensor.shape, tensor.stride()
            return lambda: DTensor.from_local(local(), mesh, placements, shape=shape, stride=strides)
        with no_torch_function():
            version = version_of(tensor)
            is_dense = tensor.layout == torch.strided and not (isinstance(tensor, nn.Parameter) or tensor.is_nested)
            is_large = is_dense and tensor.nbytes >= _MIN_BYTES
            if not is_large or storage_id_of(tensor) in map(storage_id_of, [*module.parameters(), *shared]):
                # The tensor may be the output of the autograd node that saves it. Without `detach`, the two would refer
                # to each other, and would never be freed.
                kept = tensor if tensor.is_leaf else tensor.detach()
                return lambda: require_unchanged(kept, version)
        tensor = tensor.resolve_conj().resolve_neg()  # `conj()` only sets a flag, which a copy of the storage lacks.
        key = StorageWeakRef(tensor.untyped_storage()), version
        copy = copies[key] = copies.get(key) or to_host(tensor)
        return partial(copy.view, tensor.new_empty(0), int(tensor.storage_offset()), tensor.shape, tensor.stride())

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
            return forward(*args, **kwargs)
    finally:
        # Autograd keeps `pack`, and so `copies`, until the unit's backward ends. Emptying the dict lets each host copy
        # be freed as soon as the backward has used it.
        copies.clear()
