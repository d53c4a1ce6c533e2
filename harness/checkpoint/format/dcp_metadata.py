"""DCP's `.metadata` file: writing it fast, and reading it without running any code from it.

A *chunk* is one stored rectangular part of a tensor. The file is a pickle with two records for each chunk: one says
where the chunk lies in its tensor, and the other says where it lies on disk. For 1.6 million chunks, building those
records and pickling them takes 37 s and 3.8 GiB. So this module writes the pickle's instructions itself, which takes
under 3 s. The records of one tensor all consist of the same instructions, and differ only in the numbers that the
instructions carry. So NumPy can build all of them at once, as the rows of one byte array.

The private functions return pickle instructions. A docstring that says "Build ..." describes what the unpickler builds
when it runs the returned instructions.
"""

import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp

from harness.checkpoint.format.index import BOX, FILE, LENGTH, OFFSET, ByteRange, ChunkTable
from harness.compat.torch_names import StorageInfo
from harness.engines.boxes import Box

NAME = ".metadata"

# A pickle is a program for a stack machine with a memo. Objects that every record uses are put in these memo slots.
_CHUNK, _SIZE, _INDEX, _STORAGE_INFO, _KEY, _FIRST_FILE = range(6)

# A part of a record: either bytes that all records share, or an array with one row of bytes for each record.
Part = bytes | np.ndarray


def encode(table: ChunkTable) -> Iterator[bytes]:
    """Yield the content of the `.metadata` file for `table`, in pieces.

    It unpickles to `Metadata(state_dict_metadata, planner_data, storage_data, None, "1.0.0")`.
    """
    yield pickle.PROTO + bytes([4])
    classes = {
        _CHUNK: dcp.ChunkStorageMetadata,
        _SIZE: torch.Size,
        _INDEX: dcp.MetadataIndex,
        _STORAGE_INFO: StorageInfo,
    }
    yield b"".join(_remember(slot, _class(kind)) for slot, kind in classes.items())
    yield b"".join(_remember(_FIRST_FILE + number, _text(name)) for number, name in enumerate(table.files))
    yield _class(dcp.Metadata) + pickle.MARK + pickle.EMPTY_DICT  # state_dict_metadata
    yield from (_text(key) + _tensor(table, key) + pickle.SETITEM for key in table.tensors)
    yield from (_text(key) + _call(_class(dcp.BytesStorageMetadata)) + pickle.SETITEM for key in table.objects)
    yield pickle.EMPTY_DICT  # planner_data, which tells `dcp_to_torch_save` how to nest the keys
    for key in [*table.tensors, *table.objects]:
        yield _text(key) + _tuple(*map(_text, key.split(".", 1))) + pickle.SETITEM
    yield pickle.EMPTY_DICT  # storage_data
    yield from (_storage_entries(table, key) for key in table.tensors)
    for key, place in table.objects.items():
        where = _call(_recall(_STORAGE_INFO), _text(place.file), _number(place.offset), _number(place.length))
        yield _call(_recall(_INDEX), _text(key)) + where + pickle.SETITEM
    yield pickle.NONE + _text("1.0.0") + pickle.TUPLE + pickle.REDUCE + pickle.STOP


def _tensor(table: ChunkTable, key: str) -> bytes:
    """Build `TensorStorageMetadata(TensorProperties(dtype), Size, [ChunkStorageMetadata(offsets, sizes), ...])`."""
    info, rows = table.tensors[key], table.rows_of(key)
    boxes = rows[:, BOX : BOX + 2 * len(info.shape)]  # The offsets and the sizes alternate.
    offsets, sizes = _sizes(boxes[:, ::2]), _sizes(boxes[:, 1::2])
    chunks = _records(len(rows), _recall(_CHUNK), *offsets, *sizes, pickle.TUPLE2 + pickle.REDUCE)
    return _call(
        _class(dcp.TensorStorageMetadata),
        _call(_class(dcp.TensorProperties), pickle.GLOBAL + f"torch\n{info.dtype}\n".encode()),
        _call(_recall(_SIZE), _tuple(*map(_number, info.shape))),
        pickle.MARK + chunks + pickle.LIST,
    )


def _storage_entries(table: ChunkTable, key: str) -> bytes:
    """Add `MetadataIndex(key, offsets): _StorageInfo(file, offset, length)` to the open dict, for each chunk."""
    rows = table.rows_of(key)
    offsets = rows[:, BOX : BOX + 2 * len(table.tensors[key].shape) : 2]
    return _remember(_KEY, _text(key)) + _records(
        len(rows),
        _recall(_INDEX) + _recall(_KEY),
        *_tuples(offsets),
        pickle.TUPLE2 + pickle.REDUCE,
        _recall(_STORAGE_INFO) + pickle.LONG_BINGET,
        _little_endian(rows[:, FILE] + _FIRST_FILE, 4),  # The memo slot of the file's name.
        *_numbers(rows[:, OFFSET]),
        *_numbers(rows[:, LENGTH]),
        pickle.TUPLE3 + pickle.REDUCE + pickle.SETITEM,
    )


def _records(count: int, *parts: Part) -> bytes:
    """Return `count` records: the shared parts are repeated, and each record's own bytes are filled in between."""
    pieces = [part if isinstance(part, bytes) else bytes(part.shape[1]) for part in parts]
    records = np.tile(np.frombuffer(b"".join(pieces), np.uint8), (count, 1))
    start = 0
    for part, piece in zip(parts, pieces, strict=True):
        if not isinstance(part, bytes):
            records[:, start : start + len(piece)] = part
        start += len(piece)
    return records.tobytes()


def _sizes(rows: np.ndarray) -> list[Part]:
    """Build a `torch.Size` in each record, from that record's row of `rows`."""
    return [_recall(_SIZE), *_tuples(rows), pickle.TUPLE1 + pickle.REDUCE]


def _tuples(rows: np.ndarray) -> list[Part]:
    """Build a tuple of integers in each record, from that record's row of `rows`."""
    return [pickle.MARK, *(part for column in rows.T for part in _numbers(column)), pickle.TUPLE]


def _numbers(column: np.ndarray) -> list[Part]:
    """Build an integer in each record, with four bytes if all of `column` fits in them, and otherwise with eight."""
    if column.max() < 2**31:
        return [pickle.BININT, _little_endian(column, 4)]
    return [pickle.LONG1 + bytes([8]), _little_endian(column, 8)]


def _little_endian(column: np.ndarray, width: int) -> np.ndarray:
    return np.ascontiguousarray(column, f"<i{width}").view(np.uint8).reshape(-1, width)


def _number(value: int) -> bytes:
    return pickle.LONG1 + struct.pack("<Bq", 8, value)


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text.encode())) + text.encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _class(kind: type) -> bytes:
    return pickle.GLOBAL + f"{kind.__module__}\n{kind.__name__}\n".encode()


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + _tuple(*arguments) + pickle.REDUCE


def _remember(slot: int, value: bytes) -> bytes:
    """Build `value`, and move it from the stack to a slot of the memo."""
    return value + pickle.LONG_BINPUT + struct.pack("<I", slot) + pickle.POP


def _recall(slot: int) -> bytes:
    """Push the object in a slot of the memo onto the stack."""
    return pickle.BINGET + bytes([slot])


class Metadata:
    """The `.metadata` of the DCP checkpoint in `folder`, opened for reading. It has the interface of `ChunkIndex`.

    This class is used only for a checkpoint without the harness's own index (see `index.py`). Such a checkpoint was
    written by another program, or has format version 1.
    """

    def __init__(self, folder: Path) -> None:
        with (folder / NAME).open("rb") as file:
            metadata = _DataOnly(file).load()
        entries = metadata.state_dict_metadata.items()
        self._tensors = {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}
        self._storage_entries = metadata.storage_data
        self.shapes = {key: entry.size for key, entry in self._tensors.items()}
        self.dtypes = {key: entry.properties.dtype for key, entry in self._tensors.items()}

    def chunks(self, key: str, start: int, stop: int) -> Iterator[tuple[Box, ByteRange]]:
        """Yield the box and the byte range of every chunk of the tensor `key`.

        `start` and `stop` are the range of the flattened tensor that the caller wants. They are not used to skip any
        chunk, since another program's chunks need not be contiguous in the flattened tensor.
        """
        for chunk in self._tensors[key].chunks:
            place = self._storage_entries[dcp.MetadataIndex(key, chunk.offsets)]
            box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
            yield box, ByteRange(place.relative_path, place.offset, place.length)


class _DataOnly(pickle.Unpickler):
    """An unpickler that builds DCP's record classes and nothing else, so that a file cannot run code."""

    _RECORDS = "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING"
    _ALLOWED = {
        dcp.__name__: f"{_RECORDS} TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata".split(),
        StorageInfo.__module__: ["_StorageInfo"],
        "torch": ["Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))],
        "torch.serialization": ["_get_layout"],
        "collections": ["OrderedDict"],
    }

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "pathlib" and name.endswith("Path"):
            return lambda *_: None  # The path says where the folder was first saved, which nothing needs.
        if name not in self._ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)
