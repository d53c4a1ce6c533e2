"""Sending a batch from a loader worker to its rank, whatever the limits on shared memory and open files.

torch gives each tensor a file in /dev/shm, and does so on a background thread. When that fails the batch is lost, and
the rank waits for it for ever. Here a batch's tensors travel together in one anonymous file, which /dev/shm's size
does not limit, and are packed on the worker's main thread, where an error can be reported.
"""

import io
import os
import pickle
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch
from torch import Tensor

_MOST_SHARED = 8  # tensors that are in shared memory already go as they are, without a copy, up to this many
LEAST_FILE_BYTES = 2**16  # less is quicker through the pipe
_ALIGNMENT = 64


class Parcel:
    """Stands in for a value on a multiprocessing queue, and comes out of the queue as that value."""

    def __init__(self, value: Any) -> None:
        packer = _Packer(skeleton := io.BytesIO())
        packer.dump(value)
        self._arguments = (skeleton.getvalue(), _pack(packer.tensors, packer.size), packer.size)

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _unpack, self._arguments


class _Packer(ForkingPickler):
    """Pickles a value, but only notes where in the file each plain CPU tensor will lie."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[Tensor, int, tuple[int, ...]]] = []
        self.size = self._shared = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not _is_plain(value):
            return None
        if value.is_shared() and self._shared < _MOST_SHARED:
            self._shared += 1
            return None
        offset, strides = self.size, torch.empty_like(value, device="meta").stride()  # channels-last stays so
        self.tensors.append((value, offset, strides))
        self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        return offset, value.dtype, tuple(value.shape), strides


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, memory: Tensor) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._memory = memory

    def persistent_load(self, place: Any) -> Tensor:
        return _view(self._memory, *place)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its type, shape and values are all there is to it. Any other goes torch's own way."""
    special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad or vars(tensor)
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided and not special


def _view(memory: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    # With a storage of its own over its part of the memory, so that the user's torch.save of it stores just that.
    storage = memory.untyped_storage()[offset : offset + torch.Size(shape).numel() * dtype.itemsize]
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)


def _pack(tensors: list[tuple[Tensor, int, tuple[int, ...]]], size: int) -> Any:
    """The tensors' bytes, or a handle on a file that has them."""

    def fill(memory: Tensor) -> Tensor:
        for tensor, offset, strides in tensors:
            _view(memory, offset, tensor.dtype, tuple(tensor.shape), strides).copy_(tensor)
        return memory

    if size < LEAST_FILE_BYTES or not hasattr(os, "memfd_create"):
        return fill(torch.empty(size, dtype=torch.uint8)).numpy().tobytes()
    descriptor = os.memfd_create("batch")
    try:
        os.ftruncate(descriptor, size)
        fill(_mapped(descriptor, size))
        return DupFd(descriptor)
    finally:
        os.close(descriptor)


def _unpack(skeleton: bytes, content: Any, size: int) -> Any:
    if isinstance(content, bytes):
        memory = torch.empty(size, dtype=torch.uint8)
        memory.numpy().data[:] = content
    else:
        descriptor = content.detach()
        try:
            memory = _mapped(descriptor, size)
        finally:
            os.close(descriptor)
    return _Unpacker(skeleton, memory).load()


def _mapped(descriptor: int, size: int) -> Tensor:
    """The mapping outlives the descriptor, so a batch that is held takes no open file."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", shared=True, size=size, dtype=torch.uint8)
