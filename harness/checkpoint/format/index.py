"""The index of a checkpoint's chunks: a table of integers that each rank memory-maps, to read only the rows it needs.

A *chunk* is one stored box, or rectangular part, of a tensor. The `.metadata` file of torch.distributed.checkpoint
holds the same facts as this index, but as Python objects for every chunk. A model of 70B parameters on 512 ranks has
1.6 million chunks, and their objects would take over a gigabyte on every rank that loads `.metadata`.

In a save, each rank notes its chunks in a `RowCollector`, and rank 0 merges all rows into a `ChunkTable`. In a load,
`ChunkIndex` looks chunks up. docs/checkpoints.md describes the index's files, index.json and index.npy.
"""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from harness.engines.boxes import Box
from harness.errors import HarnessError

TENSORS, CHUNKS = "index.json", "index.npy"
# The columns of a chunk's row in index.npy. START is the position of the box's first element in the flattened tensor,
# and COUNT is the number of positions from there through its last element. Those two elements are opposite corners, so
# they determine the box. FILE, OFFSET and LENGTH locate the chunk's bytes.
START, COUNT, FILE, OFFSET, LENGTH = range(5)
# During a save, a row has more columns. TENSOR_ID identifies the tensor. The columns from BOX onwards hold the box's
# offset and size in the first dimension, then those in the second dimension, and so on.
TENSOR_ID, BOX = 5, 6


class ByteRange(NamedTuple):
    """The `length` bytes at `offset` in one `file` of a checkpoint."""

    file: str
    offset: int
    length: int


class TensorInfo(NamedTuple):
    """A stored tensor.

    The tensor's chunks take up consecutive rows of the table, sorted by their START column. `first_row` is the first of
    those rows, and `rows` is their number.
    """

    dtype: str
    shape: tuple[int, ...]
    first_row: int = 0
    rows: int = 0


@dataclass
class WrittenFile:
    """One rank's report to rank 0 about the data file that it wrote.

    Attributes:
        name: The file's name.
        size: The file's length in bytes.
        sha256: The file's checksum.
        rows: One row for each chunk in the file.
        tensors: The tensors whose first element is in this file. So exactly one rank describes each tensor.
        objects: Where the file has each plain Python object, by key.
    """

    name: str
    size: int
    sha256: str
    rows: np.ndarray
    tensors: dict[str, TensorInfo]
    objects: dict[str, ByteRange]


@dataclass
class RowCollector:
    """Collects the rows for the chunks that `rank` writes.

    `tensors` describes each tensor whose first element lies in one of those chunks.
    """

    rank: int
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    _rows: list[list[int]] = field(default_factory=list)

    def add(self, key: str, shape: torch.Size, dtype: torch.dtype, box: Box, offset: int, length: int) -> None:
        """Add the row for one `box` of the tensor `key`, which has the given `shape` and `dtype`.

        The box is stored in the `length` bytes at `offset` in this rank's file.
        """
        start, stop = box.extent(shape)
        offsets_and_sizes = [number for pair in zip(*box, strict=True) for number in pair]
        self._rows.append([start, stop - start, self.rank, offset, length, _id_of(key), *offsets_and_sizes])
        if start == 0:
            self.tensors[key] = TensorInfo(str(dtype).removeprefix("torch."), tuple(shape))

    def rows(self) -> np.ndarray:
        """Return the rows as one array. The rows of tensors with fewer dimensions are padded with zeros."""
        width = max(map(len, self._rows), default=BOX)
        return np.array([row + [0] * (width - len(row)) for row in self._rows], np.int64).reshape(-1, width)


@dataclass
class ChunkTable:
    """The chunks of all ranks.

    Attributes:
        files: The names of the data files, in rank order.
        tensors: Each tensor's description, by key.
        rows: One row for each chunk, grouped by tensor.
        objects: Where each plain Python object is stored, by key.
    """

    files: list[str]
    tensors: dict[str, TensorInfo]
    rows: np.ndarray
    objects: dict[str, ByteRange]

    @classmethod
    def merge(cls, written: list[WrittenFile], aliases: dict[str, str]) -> "ChunkTable":
        """Return the table of all ranks' chunks.

        Args:
            written: Each rank's report, in rank order.
            aliases: A tied weight has several keys, but is stored under only one. This dict maps each of the other keys
                to the stored key.

        Raises:
            HarnessError: No rank has saved the first element of some tensor.
        """
        width = max(file.rows.shape[1] for file in written)
        rows = np.concatenate([np.pad(file.rows, ((0, 0), (0, width - file.rows.shape[1]))) for file in written])
        rows = rows[np.lexsort((rows[:, START], rows[:, TENSOR_ID]))]
        groups = np.column_stack(np.unique(rows[:, TENSOR_ID], return_index=True, return_counts=True))
        spans = {tensor_id: {"first_row": first, "rows": count} for tensor_id, first, count in groups.tolist()}
        tensors = {key: info._replace(**spans[_id_of(key)]) for file in written for key, info in file.tensors.items()}
        if len(tensors) != len(spans):
            raise HarnessError(
                "some state exists on only a part of the ranks that share its parameter, so it cannot be saved.",
                "Have the optimizer make the same state for every part of a parameter.",
            )
        tensors |= {alias: tensors[key] for alias, key in aliases.items()}
        objects = {key: place for file in written for key, place in file.objects.items()}
        return cls([file.name for file in written], tensors, rows, objects)

    def rows_of(self, key: str) -> np.ndarray:
        """Return the rows of the tensor `key`."""
        info = self.tensors[key]
        return self.rows[info.first_row : info.first_row + info.rows]

    def encode(self) -> dict[str, bytes]:
        """Return the content of the index's two files, by file name."""
        chunks = io.BytesIO()
        np.save(chunks, np.ascontiguousarray(self.rows[:, :TENSOR_ID], "<i8"))
        tensors = {key: info._asdict() for key, info in self.tensors.items()}
        return {TENSORS: json.dumps({"files": self.files, "tensors": tensors}).encode(), CHUNKS: chunks.getvalue()}


class ChunkIndex:
    """The index of the checkpoint in `folder`, opened for reading. `shapes` and `dtypes` describe its tensors."""

    def __init__(self, folder: Path) -> None:
        content = json.loads((folder / TENSORS).read_bytes())
        self._files = content["files"]
        self._rows = np.load(folder / CHUNKS, mmap_mode="r")
        self._tensors = {key: TensorInfo(**info) for key, info in content["tensors"].items()}
        self.shapes = {key: torch.Size(info.shape) for key, info in self._tensors.items()}
        self.dtypes = {key: getattr(torch, info.dtype) for key, info in self._tensors.items()}

    def chunks(self, key: str, start: int, stop: int) -> Iterator[tuple[Box, ByteRange]]:
        """Yield the box and byte range of each chunk of the tensor `key` that may overlap a range of its elements.

        The range goes from `start` to `stop` in the flattened tensor.
        """
        info = self._tensors[key]
        rows = np.asarray(self._rows[info.first_row : info.first_row + info.rows])
        overlaps = np.maximum(rows[:, START], start) < np.minimum(rows[:, START] + rows[:, COUNT], stop)
        for first, count, file, offset, length in rows[overlaps].tolist():
            yield Box.from_extent(info.shape, first, first + count), ByteRange(self._files[file], offset, length)


def _id_of(key: str) -> int:
    """Return a 64-bit id for a tensor's key. It is a hash, so all ranks agree on it without communicating."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little", signed=True)
