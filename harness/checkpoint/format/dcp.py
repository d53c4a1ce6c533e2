"""The data files of torch.distributed.checkpoint (DCP), written and read one chunk at a time.

A *chunk* is one rectangular box of a tensor, stored as `torch.save` would store it. `dcp.save` and `dcp.load` are not
used, because they need a process group in the background thread, leave no room for checksums, and unpickle `.metadata`
in a way that can run arbitrary code. The files are in DCP's format all the same, and the tests load them with
`dcp.load`.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.checkpoint.format import dcp_metadata, index, tensor_records
from harness.checkpoint.format.index import ByteRange, RowCollector, WrittenFile
from harness.checkpoint.format.source import TensorSource
from harness.engines.boxes import Box, Region
from harness.engines.shards import Shard
from harness.errors import Refusal, first_line
from harness.liveness import heartbeat

BOX_ELEMENTS = 2**22  # The most elements in a chunk. This bounds the temporary memory for writing and reading.


class SaveItem(NamedTuple):
    """A part of a tensor that this rank saves: the flat `values` of one `region` of the tensor called `key`."""

    key: str
    region: Region
    values: Tensor

    @classmethod
    def whole(cls, key: str, tensor: Tensor) -> "SaveItem":
        """Return the item that saves all of `tensor` under `key`."""
        return cls(key, Region.whole(tensor.shape), tensor.detach().reshape(-1))

    @classmethod
    def of_bytes(cls, key: str, content: bytes) -> "SaveItem":
        """Return the item that saves `content` under `key`, for `DcpFolder.read_bytes`."""
        return cls.whole(key, torch.frombuffer(bytearray(content), dtype=torch.uint8))

    @classmethod
    def of_shard(cls, key: str, shard: Shard, values: Tensor) -> "SaveItem":
        """Return the item that saves this rank's `values` of a tensor that is sharded like `shard`, under `key`."""
        return cls(key, shard.owned_region, values.view(-1)[shard.owned_slice])


class SaveObject(NamedTuple):
    """A plain Python `value` to save under `key`, for readers that use `dcp.load`. The harness never reads it back."""

    key: str
    value: Any


class Chunk(NamedTuple):
    """A copy in host memory of the `values` in one `box` of the tensor `key`, whose full shape is `shape`."""

    key: str
    shape: torch.Size
    box: Box
    values: Tensor


def copy_to_host(items: Iterable[SaveItem | SaveObject]) -> Iterator[Chunk | SaveObject]:
    """Yield copies of `items` in host memory, cut into chunks. Each `SaveObject` is passed on as it is.

    The copies are not pinned, because torch never gives pinned memory back to the system.
    """
    for item in items:
        if isinstance(item, SaveObject):
            yield item
            continue
        key, region, values = item
        pieces = region.narrow(0, region.numel, BOX_ELEMENTS).pieces(values)
        if not region.shape.numel():  # A tensor with no elements is stored as one empty box.
            pieces = [(Box.whole(region.shape), values.view(region.shape))]
        for box, piece in pieces:
            yield Chunk(key, region.shape, box, torch.empty(box.sizes, dtype=values.dtype).copy_(piece))
            heartbeat()


def write_chunks(folder: Path, rank: int, chunks: Iterable[Chunk | SaveObject]) -> WrittenFile:
    """Write `chunks` to the data file of `rank` in `folder`, sync the file, and return a description of it.

    Rank 0 builds the checkpoint's index from the descriptions of all ranks' files.
    """
    path = folder / f"__{rank}_0.distcp"
    digest = hashlib.sha256()
    collector = RowCollector(rank)
    objects = {}
    with path.open("wb") as file:
        for chunk in chunks:
            offset = file.tell()
            for piece in tensor_records.pieces_of(chunk.value if isinstance(chunk, SaveObject) else chunk.values):
                digest.update(piece)
                file.write(piece)
            if isinstance(chunk, SaveObject):
                objects[chunk.key] = ByteRange(path.name, offset, file.tell() - offset)
            else:
                key, shape, box, values = chunk
                collector.add(key, shape, values.dtype, box, offset, file.tell() - offset)
        file.flush()
        os.fsync(file.fileno())
        return WrittenFile(path.name, file.tell(), digest.hexdigest(), collector.rows(), collector.tensors, objects)


class DcpFolder(TensorSource):
    """The tensors of the DCP checkpoint in `folder`, whether the harness or another program wrote it.

    Raises:
        Refusal: The checkpoint's index or metadata cannot be read.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        is_indexed = (folder / index.CHUNKS).exists()
        try:
            self._index = index.ChunkIndex(folder) if is_indexed else dcp_metadata.Metadata(folder)
        except Exception as error:
            names = f"{index.TENSORS} and {index.CHUNKS}" if is_indexed else dcp_metadata.NAME
            raise Refusal(f"cannot read {folder}/{names}: {first_line(error)}") from None
        self.shapes, self.dtypes = self._index.shapes, self._index.dtypes

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Fill `out` with the tensor's flat elements from `start`, loading only the chunks that overlap them."""
        self._read_boxes(name, Region.of_range(self.shapes[name], start, start + out.numel()), out)

    def read_region(self, name: str, region: Region, out: Tensor) -> None:
        """Fill `out` with the values of `region`, loading only the chunks that overlap it."""
        if region.shape == self.shapes[name]:
            self._read_boxes(name, region, out)
        else:  # The stored tensor has the same elements in another shape.
            super().read_region(name, region, out)

    def _read_boxes(self, name: str, region: Region, out: Tensor) -> None:
        missing = region.numel
        pieces = region.pieces(out)
        for stored, byte_range in self._index.chunks(name, *region.extent):
            values = None
            for box, piece in pieces:
                if (common := box.overlap(stored)) is not None:
                    if values is None:
                        values = self._load(name, byte_range)
                    piece[common.within(box)] = values[common.within(stored)]
                    missing -= common.numel
        if missing > 0:
            raise Refusal(f"{self.folder} holds only a part of {name}. It was not saved by all ranks.")

    def tensor(self, name: str) -> Tensor:
        """Return the whole tensor `name`, in the dtype that it was stored in."""
        return self.read_whole(name, self.dtypes[name])

    def read_bytes(self, name: str) -> bytes:
        """Return the content that `SaveItem.of_bytes` has saved under `name`."""
        return self.tensor(name).numpy().tobytes()

    def _load(self, name: str, byte_range: ByteRange) -> Tensor:
        path = self.folder / byte_range.file
        heartbeat()
        try:
            with path.open("rb") as file:
                file.seek(byte_range.offset)
                return torch.load(io.BytesIO(file.read(byte_range.length)), map_location="cpu", weights_only=True)
        except Exception as error:
            raise Refusal(f"cannot read {name} from {path}: {first_line(error)}") from None
