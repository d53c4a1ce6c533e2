"""DCP's `.metadata`, a pickle with two records for each chunk: writing it fast, and reading it without running code.

Building and pickling those records takes a minute for the largest jobs. But all records of one tensor are the same
pickle instructions with other numbers in them, so they are written as the rows of one array of bytes.
"""

import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp

from harness.checkpoint.index import BOX, FILE, LENGTH, OFFSET, Place, Table
from harness.compat.torch_names import StorageInfo
from harness.engines.boxes import Box

NAME = ".metadata"

# A pickle is a program for a stack machine with a memo. Objects that every record uses are put in these memo slots.
_CHUNK, _SIZE, _INDEX, _PLACE, _KEY, _FIRST_FILE = range(6)

Part = bytes | np.ndarray  # instructions that are the same in each record, or a row of them for each


def encode(table: Table) -> Iterator[bytes]:
    """The file's content, in pieces. It unpickles to `Metadata(tensors, nesting, places, None, "1.0.0")`."""
    yield pickle.PROTO + bytes([4])
    classes = {_CHUNK: dcp.ChunkStorageMetadata, _SIZE: torch.Size, _INDEX: dcp.MetadataIndex, _PLACE: StorageInfo}
    yield b"".join(_remember(slot, _class(kind)) for slot, kind in classes.items())
    yield b"".join(_remember(_FIRST_FILE + number, _text(name)) for number, name in enumerate(table.files))
    yield _class(dcp.Metadata) + pickle.MARK + pickle.EMPTY_DICT
    yield from (_text(key) + _tensor(table, key) + pickle.SETITEM for key in table.tensors)
    yield from (_text(key) + _call(_class(dcp.BytesStorageMetadata)) + pickle.SETITEM for key in table.objects)
    yield pickle.EMPTY_DICT
    for key in [*table.tensors, *table.objects]:  # how `dcp_to_torch_save` nests it
        yield _text(key) + _tuple(*map(_text, key.split(".", 1))) + pickle.SETITEM
    yield pickle.EMPTY_DICT
    yield from (_places(table, key) for key in table.tensors)
    for key, place in table.objects.items():
        where = _call(_recall(_PLACE), _text(place.file), _number(place.offset), _number(place.length))
        yield _call(_recall(_INDEX), _text(key)) + where + pickle.SETITEM
    yield pickle.NONE + _text("1.0.0") + pickle.TUPLE + pickle.REDUCE + pickle.STOP


def _tensor(table: Table, key: str) -> bytes:
    """`TensorStorageMetadata(TensorProperties(dtype), Size, [ChunkStorageMetadata(Size, Size), ...])`."""
    info, rows = table.tensors[key], table.rows_of(key)
    offsets, sizes = (rows[:, BOX + which : BOX + 2 * len(info.shape) : 2] for which in (0, 1))
    size: list[list[Part]] = [[_recall(_SIZE), *_tuples(it), pickle.TUPLE1 + pickle.REDUCE] for it in (offsets, sizes)]
    chunks = _records(len(rows), _recall(_CHUNK), *size[0], *size[1], pickle.TUPLE2 + pickle.REDUCE)
    return _call(
        _class(dcp.TensorStorageMetadata),
        _call(_class(dcp.TensorProperties), pickle.GLOBAL + f"torch\n{info.dtype}\n".encode()),
        _call(_recall(_SIZE), _tuple(*map(_number, info.shape))),
        pickle.MARK + chunks + pickle.LIST,
    )


def _places(table: Table, key: str) -> bytes:
    """Adds `MetadataIndex(key, offsets): _StorageInfo(file, offset, length)` to the open dict, for each chunk."""
    rows, dimensions = table.rows_of(key), len(table.tensors[key].shape)
    index = [_recall(_INDEX) + _recall(_KEY), *_tuples(rows[:, BOX : BOX + 2 * dimensions : 2])]
    file: list[Part] = [pickle.LONG_BINGET, _little_endian(rows[:, FILE] + _FIRST_FILE, 4)]
    place: list[Part] = [_recall(_PLACE), *file, *_numbers(rows[:, OFFSET]), *_numbers(rows[:, LENGTH])]
    ends = pickle.TUPLE2 + pickle.REDUCE, pickle.TUPLE3 + pickle.REDUCE + pickle.SETITEM
    return _remember(_KEY, _text(key)) + _records(len(rows), *index, ends[0], *place, ends[1])


def _records(count: int, *parts: Part) -> bytes:
    """`count` copies of the shared instructions, with each record's own bytes filled into the gaps between them."""
    pieces = [it if isinstance(it, bytes) else bytes(it.shape[1]) for it in parts]
    records, end = np.tile(np.frombuffer(b"".join(pieces), np.uint8), (count, 1)), 0
    for part, piece in zip(parts, pieces, strict=True):
        end += len(piece)
        if not isinstance(part, bytes):
            records[:, end - len(piece) : end] = part
    return records.tobytes()


def _tuples(rows: np.ndarray) -> list[Part]:
    return [pickle.MARK, *(part for column in rows.T for part in _numbers(column)), pickle.TUPLE]


def _numbers(column: np.ndarray) -> list[Part]:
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
    return value + pickle.LONG_BINPUT + struct.pack("<I", slot) + pickle.POP


def _recall(slot: int) -> bytes:
    return pickle.BINGET + bytes([slot])


class Metadata:
    """The `.metadata` of any DCP folder, opened for reading. Checkpoints of format 1 have no other index."""

    def __init__(self, folder: Path) -> None:
        with (folder / NAME).open("rb") as file:
            metadata = _DataOnly(file).load()
        entries = metadata.state_dict_metadata.items()
        self._tensors = {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}
        self._places = metadata.storage_data
        self.shapes = {key: entry.size for key, entry in self._tensors.items()}
        self.dtypes = {key: entry.properties.dtype for key, entry in self._tensors.items()}

    def chunks(self, key: str, start: int, stop: int) -> Iterator[tuple[Box, Place]]:
        """All of the tensor's chunks: another program's need not be flat ranges, so the range cannot choose."""
        for chunk in self._tensors[key].chunks:
            place = self._places[dcp.MetadataIndex(key, chunk.offsets)]
            yield Box(tuple(chunk.offsets), tuple(chunk.sizes)), Place(place.relative_path, place.offset, place.length)


class _DataOnly(pickle.Unpickler):
    """Builds DCP's record classes and nothing else, so that a file cannot run code."""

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
            return lambda *_: None  # where the folder was first saved, which nothing needs
        if name not in self._ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which a checkpoint has no need of")
        return super().find_class(module, name)
