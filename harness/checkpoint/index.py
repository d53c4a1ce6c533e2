"""The index of a checkpoint's chunks: a table of numbers that a rank maps, and reads only its own rows of.

DCP's `.metadata` says the same as one Python object a chunk. At 70B parameters on 512 ranks that is 1.6 million chunks,
and over a gigabyte on every rank that loads it.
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
# The columns of a chunk's row: the extent of its box in the flattened tensor, which determines the box, and where its
# bytes are. index.npy has just these.
START, COUNT, FILE, OFFSET, LENGTH = range(5)
# Until the table is written, they are followed by the tensor's id, and by the box's offset and size in each dimension.
TENSOR_ID, BOX = 5, 6


class Place(NamedTuple):
    """Where some bytes are in a checkpoint's folder."""

    file: str
    offset: int
    length: int


class TensorInfo(NamedTuple):
    """A stored tensor, and the rows of its chunks, in the order of their starts."""

    dtype: str
    shape: tuple[int, ...]
    first_row: int = 0
    rows: int = 0


@dataclass
class Written:
    """What one rank tells rank 0 of the file that it wrote."""

    name: str
    size: int
    sha256: str
    rows: np.ndarray
    tensors: dict[str, TensorInfo]  # only those whose first element is in this file, so each is described once
    objects: dict[str, Place]


@dataclass
class RowCollector:
    """Notes a rank's chunks as it writes them."""

    rank: int
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    _rows: list[list[int]] = field(default_factory=list)

    def add(self, key: str, shape: torch.Size, dtype: torch.dtype, box: Box, offset: int, length: int) -> None:
        """Note a box of the tensor `key`, whose bytes lie at `offset` in this rank's file."""
        (start, stop), sides = box.extent(shape), [number for pair in zip(*box, strict=True) for number in pair]
        self._rows.append([start, stop - start, self.rank, offset, length, _id_of(key), *sides])
        if start == 0:
            self.tensors[key] = TensorInfo(str(dtype).removeprefix("torch."), tuple(shape))

    def rows(self) -> np.ndarray:
        """The rows so far, padded to one width."""
        width = max(map(len, self._rows), default=BOX)
        return np.array([row + [0] * (width - len(row)) for row in self._rows], np.int64).reshape(-1, width)


@dataclass
class Table:
    """All ranks' chunks, sorted by tensor."""

    files: list[str]
    tensors: dict[str, TensorInfo]
    rows: np.ndarray
    objects: dict[str, Place]

    @classmethod
    def merge(cls, written: list[Written], aliases: dict[str, str]) -> "Table":
        """From each rank's report, in rank order. Each alias becomes a second key for the same stored bytes."""
        rows = np.zeros((sum(len(it.rows) for it in written), max(it.rows.shape[1] for it in written)), np.int64)
        filled = 0
        for file in written:
            rows[filled : filled + len(file.rows), : file.rows.shape[1]] = file.rows
            filled += len(file.rows)
        rows = rows[np.lexsort((rows[:, START], rows[:, TENSOR_ID]))]
        ids, firsts, counts = (
            it.tolist() for it in np.unique(rows[:, TENSOR_ID], return_index=True, return_counts=True)
        )
        spans = {
            id_: {"first_row": first, "rows": count} for id_, first, count in zip(ids, firsts, counts, strict=True)
        }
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
        """One tensor's rows."""
        info = self.tensors[key]
        return self.rows[info.first_row : info.first_row + info.rows]

    def encode(self) -> dict[str, bytes]:
        """The content of the index's two files, by name."""
        np.save(chunks := io.BytesIO(), np.ascontiguousarray(self.rows[:, :TENSOR_ID], "<i8"))
        tensors = {key: info._asdict() for key, info in self.tensors.items()}
        return {TENSORS: json.dumps({"files": self.files, "tensors": tensors}).encode(), CHUNKS: chunks.getvalue()}


class Index:
    """A checkpoint's index, opened for reading."""

    def __init__(self, folder: Path) -> None:
        content = json.loads((folder / TENSORS).read_bytes())
        self._files, self._rows = content["files"], np.load(folder / CHUNKS, mmap_mode="r")
        self._tensors = {key: TensorInfo(**info) for key, info in content["tensors"].items()}
        self.shapes = {key: torch.Size(info.shape) for key, info in self._tensors.items()}
        self.dtypes = {key: getattr(torch, info.dtype) for key, info in self._tensors.items()}

    def chunks(self, key: str, start: int, stop: int) -> Iterator[tuple[Box, Place]]:
        """The stored chunks that may hold any of the tensor's elements from `start` to `stop`."""
        info = self._tensors[key]
        rows = np.asarray(self._rows[info.first_row : info.first_row + info.rows])
        overlaps = np.maximum(rows[:, START], start) < np.minimum(rows[:, START] + rows[:, COUNT], stop)
        for first, count, file, offset, length in rows[overlaps].tolist():
            yield Box.from_extent(info.shape, first, first + count), Place(self._files[file], offset, length)


def _id_of(key: str) -> int:
    """A number for the key that all ranks arrive at without talking."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little", signed=True)
