"""torch.distributed.checkpoint's files, written and read a box at a time.

`dcp.save` and `dcp.load` are not used: they need a process group in the background thread, leave no room for
checksums, and unpickle `.metadata` unrestricted. The files are theirs all the same, and the tests load them so.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.checkpoint import dcp_metadata, index, tensor_records
from harness.checkpoint.index import Place, RowCollector, Written
from harness.checkpoint.source import Source
from harness.engines.boxes import Box, Region
from harness.engines.shards import Shard
from harness.errors import Refusal, first_line
from harness.pulse import heartbeat

BOX_ELEMENTS = 2**22  # bounds the memory that writing or reading needs besides the state itself


class SaveItem(NamedTuple):
    """A region of the tensor `key`, and its flat values."""

    key: str
    region: Region
    values: Tensor

    @classmethod
    def whole(cls, key: str, tensor: Tensor) -> "SaveItem":
        """All of a tensor."""
        return cls(key, Region.whole(tensor.shape), tensor.detach().reshape(-1))

    @classmethod
    def of_shard(cls, key: str, shard: Shard, values: Tensor) -> "SaveItem":
        """This rank's part of a tensor that is sharded like `shard`."""
        return cls(key, shard.owned_region, values.view(-1)[shard.owned_slice])


class SaveObject(NamedTuple):
    """A plain Python value, for torch's own reader. The harness reads none back."""

    key: str
    value: Any


class Chunk(NamedTuple):
    """A copy of one box of a tensor."""

    key: str
    shape: torch.Size
    box: Box
    values: Tensor


def copy_to_host(items: Iterable[SaveItem | SaveObject]) -> Iterator[Chunk | SaveObject]:
    """Copies of the items, cut into boxes. They are not pinned: torch would keep pinned memory for good."""
    for item in items:
        if isinstance(item, SaveObject):
            yield item
            continue
        key, region, values = item
        pieces = region.narrow(0, region.numel, BOX_ELEMENTS).pieces(values)
        if not region.shape.numel():  # a tensor with no elements is stored as one empty box
            pieces = [(Box.whole(region.shape), values.view(region.shape))]
        for box, piece in pieces:
            yield Chunk(key, region.shape, box, torch.empty(box.sizes, dtype=values.dtype).copy_(piece))
            heartbeat()


def write_chunks(folder: Path, rank: int, chunks: Iterable[Chunk | SaveObject]) -> Written:
    """Write and sync this rank's file."""
    path, digest, collector, objects = folder / f"__{rank}_0.distcp", hashlib.sha256(), RowCollector(rank), {}
    with path.open("wb") as file:
        for chunk in chunks:
            offset = file.tell()
            for piece in tensor_records.pieces_of(chunk.value if isinstance(chunk, SaveObject) else chunk.values):
                digest.update(piece)
                file.write(piece)
            if isinstance(chunk, SaveObject):
                objects[chunk.key] = Place(path.name, offset, file.tell() - offset)
            else:
                key, shape, box, values = chunk
                collector.add(key, shape, values.dtype, box, offset, file.tell() - offset)
        file.flush()
        os.fsync(file.fileno())
        return Written(path.name, file.tell(), digest.hexdigest(), collector.rows(), collector.tensors, objects)


class DcpFolder(Source):
    """The tensors of any DCP folder, ours or not."""

    def __init__(self, folder: Path) -> None:
        self.folder, is_indexed = folder, (folder / index.CHUNKS).exists()
        try:
            self._index = index.Index(folder) if is_indexed else dcp_metadata.Metadata(folder)
        except Exception as error:
            names = f"{index.TENSORS} and {index.CHUNKS}" if is_indexed else dcp_metadata.NAME
            raise Refusal(f"cannot read {folder}/{names}: {first_line(error)}") from None
        self.shapes, self.dtypes = self._index.shapes, self._index.dtypes

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Load only the chunks that overlap the range."""
        self._read_boxes(name, Region.of_range(self.shapes[name], start, start + out.numel()), out)

    def read_region(self, name: str, region: Region, out: Tensor) -> None:
        """Load only the chunks that overlap the region."""
        if region.shape == self.shapes[name]:
            self._read_boxes(name, region, out)
        else:  # format 1 gave the state of a scalar parameter one dimension
            super().read_region(name, region, out)

    def _read_boxes(self, name: str, region: Region, out: Tensor) -> None:
        missing, pieces = region.numel, region.pieces(out)
        for stored, place in self._index.chunks(name, *region.extent):
            values = None
            for box, piece in pieces:
                if (common := box.overlap(stored)) is not None:
                    values = self._load(name, place) if values is None else values
                    piece[common.within(box)] = values[common.within(stored)]
                    missing -= common.numel
        if missing > 0:
            raise Refusal(f"{self.folder} holds only a part of {name}. It was not saved by all ranks.")

    def tensor(self, name: str) -> Tensor:
        """A whole tensor, in the type that it was stored in."""
        return self.read_whole(name, self.dtypes[name])

    def _load(self, name: str, place: Place) -> Tensor:
        path = self.folder / place.file
        heartbeat()
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
        except Exception as error:
            raise Refusal(f"cannot read {name} from {path}: {first_line(error)}") from None
