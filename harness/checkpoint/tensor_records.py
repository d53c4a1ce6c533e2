"""A tensor as `torch.save` writes it, made with little Python.

`torch.save` holds the GIL for about a millisecond and two copies of the data. Called for every chunk by a background
save, it would hold up the training thread. But for one shape and type it always writes the same zip file, apart from
the data and their CRC. So that frame is made once, and filled in by calls that release the GIL.
"""

import io
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MARK = 0xA5  # the bytes of the tensor from which a frame is made


class _Frame(NamedTuple):
    head: bytes
    tail: list[bytes]  # between which the CRC goes


def pieces_of(value: Any) -> list[Any]:
    """Buffers that, one after the other, are a file for `torch.load`. A tensor must be contiguous and on the CPU."""
    if isinstance(value, Tensor) and value.numel() and (frame := _frame(value.shape, value.dtype)):
        data = value.view(-1).view(torch.uint8).numpy().data
        return [frame.head, data, _crc(data).join(frame.tail)]
    return [_saved(value)]


@lru_cache(maxsize=4096)
def _frame(shape: torch.Size, dtype: torch.dtype) -> _Frame | None:
    """None if torch's file is not laid out as expected."""
    example = torch.empty(shape, dtype=dtype)
    data = example.view(-1).view(torch.uint8).fill_(_MARK).numpy().data
    content = _saved(example)
    # A zip record's name is followed by an extra field, whose length stands just before the name.
    name = content.find(b"archive/data/0")
    start = name + len("archive/data/0") + int.from_bytes(content[name - 2 : name], "little")
    head, tail, crc = content[:start], content[start + len(data) :], _crc(data)
    has_data = name >= 0 and content.count(_MARK, start, start + len(data)) == len(data)
    if not has_data or crc in head or tail.count(crc) != 2:  # after the data, and in the directory at the end
        return None
    return _Frame(head, tail.split(crc))


def _saved(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _crc(data: Any) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
