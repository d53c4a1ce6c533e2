"""Producing the bytes that `torch.save` writes for a tensor, while hardly holding the GIL.

`torch.save` holds the GIL for about a millisecond, plus the time that it takes to copy the data twice. A background
save that calls it for every chunk slows the training thread: the steps of a tiny model take 1.9 times their usual time,
against 1.4 times with this module.

For one shape and dtype, `torch.save` always writes the same zip file apart from the data and their CRC. So this module
makes the unchanging bytes, called the *frame*, only once. It adds each tensor's data and CRC by calls that release the
GIL.
"""

import io
import zlib
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

_MARK = 0xA5  # Every byte of the example tensor from which a frame is made has this value.


def pieces_of(value: Any) -> list[Any]:
    """Return buffers whose concatenation `torch.load` reads as `value`. A tensor must be contiguous and on the CPU."""
    if isinstance(value, Tensor) and value.numel() and (frame := _frame(value.shape, value.dtype)):
        data = value.view(-1).view(torch.uint8).numpy().data
        head, tail = frame
        return [head, data, _crc(data).join(tail)]
    return [_saved(value)]


@lru_cache(maxsize=4096)
def _frame(shape: torch.Size, dtype: torch.dtype) -> tuple[bytes, list[bytes]] | None:
    """Return the frame for tensors of this shape and dtype, or None if torch's file is not laid out as expected.

    The frame consists of the bytes before the data, and the bytes after the data, split wherever the CRC goes.
    """
    example = torch.empty(shape, dtype=dtype)
    data = example.view(-1).view(torch.uint8).fill_(_MARK).numpy().data
    content = _saved(example)
    # A zip record's name is followed by an extra field, whose length stands just before the name.
    name = content.find(b"archive/data/0")
    start = name + len("archive/data/0") + int.from_bytes(content[name - 2 : name], "little")
    head, tail = content[:start], content[start + len(data) :]
    crc = _crc(data)
    has_data = name >= 0 and content.count(_MARK, start, start + len(data)) == len(data)
    # A zip file has the CRC twice: directly after the data, and in the directory at its end.
    if not has_data or crc in head or tail.count(crc) != 2:
        return None
    return head, tail.split(crc)


def _saved(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _crc(data: Any) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
