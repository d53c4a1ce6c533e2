"""Sends a batch from a loader worker to its rank, whatever the limits on shared memory and open files are.

torch gives each tensor a file in /dev/shm, and does so on a background thread. When /dev/shm or the open files run out,
the batch is lost in silence, and the rank waits for it for ever.

Here a batch is packed on the worker's main thread, where an error can be reported. The batch's tensors are copied into
one buffer. A small buffer goes through the worker's pipe, and a large one is an anonymous file, which the size of
/dev/shm does not limit. The rest of the batch is pickled, with each tensor's location in the buffer in place of the
tensor.
"""

import fcntl
import io
import os
import pickle
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import IO, Any

import torch
from torch import Tensor

# A smaller batch goes through the worker's pipe, since handing over a file takes a handshake of a millisecond or more.
_MIN_FILE_BYTES = 2**16
_ALIGNMENT = 64


class BatchFiles:
    """The anonymous files in which a loader worker sends batches. The latest `max_files` are kept for reuse.

    The kernel's work of providing fresh pages for each batch can take a third of a worker's time. A file is used again
    only if no process has it open or mapped any more, so a batch that the user's code keeps is never overwritten.
    """

    def __init__(self, max_files: int = 0) -> None:
        self._max_files = max_files
        self._kept: list[IO[bytes]] = []

    def open(self) -> IO[bytes]:
        """Return a file to write a batch to. The file is in use until all copies of its descriptor are closed."""
        file = next(filter(_is_unused, self._kept), None)
        if file is None:
            # The kernel counts only the openings that are made through a path, so the first descriptor is replaced.
            with open(os.memfd_create("batch"), "rb") as first:
                file = _reopen(first)
            self._kept.append(file)
        opened = _reopen(file)
        if len(self._kept) > self._max_files:
            self._kept.pop(0).close()
        return opened


def _reopen(file: IO[bytes]) -> IO[bytes]:
    return open(f"/proc/self/fd/{file.fileno()}", "r+b")


def _is_unused(file: IO[bytes]) -> bool:
    """Return whether `file` is not open or mapped anywhere else. Only then does the kernel grant a write lease."""
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return False
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return True


class SerializedBatch:
    """Stands in for `value` on a multiprocessing queue, and is unpickled as that value.

    Large tensors travel in one of the worker's `files`.
    """

    def __init__(self, value: Any, files: BatchFiles) -> None:
        pickled = io.BytesIO()
        packer = _Packer(pickled)
        packer.dump(value)
        self._unpack_arguments = (pickled.getvalue(), packer.pack_tensors(files), packer.size)

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _unpack, self._unpack_arguments


class _Packer(ForkingPickler):
    """Pickles a value, but replaces each plain CPU tensor with its location in one buffer of `size` bytes."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Each tensor with its location in the buffer: (offset, dtype, shape, strides), as `_view` takes them.
        self._tensors: list[tuple[Tensor, Any]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not _is_plain(value):
            return None
        strides = torch.empty_like(value, device="meta").stride()  # These are dense, and keep a channels-last layout.
        location = (self.size, value.dtype, tuple(value.shape), strides)
        self._tensors.append((value, location))
        self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        return location

    def pack_tensors(self, files: BatchFiles) -> Any:
        """Copy the tensors into the buffer. Return its bytes if it is small, and else a handle on one of `files`."""
        if self.size < _MIN_FILE_BYTES or not hasattr(os, "memfd_create"):
            self._write(buffer := io.BytesIO())
            return buffer.getvalue()
        with files.open() as file:
            self._write(file)
            return DupFd(file.fileno())

    def _write(self, file: IO[bytes]) -> None:
        """Write the tensors to `file`. This is faster than filling a mapping, which faults once for each page."""
        for tensor, (_, _, shape, strides) in self._tensors:
            if tensor.stride() != strides or tensor.is_conj() or tensor.is_neg():
                tensor = torch.empty_strided(shape, strides, dtype=tensor.dtype).copy_(tensor)
            file.write(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
            file.write(bytes(-tensor.nbytes % _ALIGNMENT))
        file.flush()


class _Unpacker(pickle.Unpickler):
    """Unpickles what `_Packer` has pickled, with each tensor as a view of `buffer`."""

    def __init__(self, pickled: bytes, buffer: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self._buffer = buffer

    def persistent_load(self, location: Any) -> Tensor:
        return _view(self._buffer, *location)


def _is_plain(tensor: Tensor) -> bool:
    """Return whether dtype, shape and values describe `tensor` fully. If not, torch's own pickling must send it."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad or vars(tensor)
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided and not is_special


def _view(buffer: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    # The tensor's storage covers only its own part of the buffer, so that a user's torch.save of it stores just that.
    storage = buffer.untyped_storage()[offset : offset + torch.Size(shape).numel() * dtype.itemsize]
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)


def _unpack(pickled: bytes, packed: Any, size: int) -> Any:
    """Rebuild the value of a `SerializedBatch`. `packed` is what `_Packer.pack_tensors` has returned."""
    if isinstance(packed, bytes):
        buffer = torch.empty(size, dtype=torch.uint8)
        buffer.numpy().data[:] = packed
    else:
        with open(packed.detach(), "rb", buffering=0) as file:
            buffer = _map(file.fileno(), size)
    return _Unpacker(pickled, buffer).load()


def _map(descriptor: int, size: int) -> Tensor:
    """Map an open file as bytes. The mapping outlives the descriptor, so a batch that is kept takes no open file."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", shared=True, size=size, dtype=torch.uint8)
