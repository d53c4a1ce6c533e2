"""torch.distributed.checkpoint's files, written and read a box at a time.

`dcp.save` and `dcp.load` are not used: they need a process group in the background thread, leave no room for
checksums, and unpickle `.metadata` unrestricted. The files are theirs all the same, and the tests load them so.
"""

import hashlib
import io
import os
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp

from harness.checkpoint.boxes import Box, cover
from harness.checkpoint.source import Source
from harness.compat.torch_names import StorageInfo
from harness.engines.shards import Shard
from harness.errors import Refusal, first_line
from harness.pulse import heartbeat

METADATA = ".metadata"
_BOX_ELEMENTS = 2**22  # bounds the memory that writing or reading needs besides the state itself


class SaveItem(NamedTuple):
    """A flat range, from `start`, of the tensor `key`."""

    key: str
    shape: torch.Size
    start: int
    values: Tensor

    @classmethod
    def whole(cls, key: str, tensor: Tensor) -> "SaveItem":
        """All of a tensor."""
        return cls(key, tensor.shape, 0, tensor.detach().reshape(-1))

    @classmethod
    def of_shard(cls, key: str, shard: Shard, values: Tensor) -> "SaveItem":
        """This rank's part of a tensor that is sharded like `shard`."""
        return cls(key, shard.shape, shard.start + shard.owned_slice.start, values.view(-1)[shard.owned_slice])


class Chunk(NamedTuple):
    key: str
    shape: torch.Size
    box: Box
    values: Tensor


@dataclass
class Written:
    """One rank's file: its checksum, and where each chunk lies in it."""

    name: str
    size: int
    sha256: str
    chunks: list[tuple[str, torch.Size, torch.dtype, Box, int, int]]


def copy_to_host(parts: Iterable[SaveItem]) -> Iterator[Chunk]:
    """Copies of the parts, cut into boxes. Copies from a GPU are complete after the next synchronisation."""
    for key, shape, start, values in parts:
        boxes = list(cover(shape, start, start + values.numel(), _BOX_ELEMENTS))
        if not shape.numel():
            boxes = [Box((0,) * len(shape), tuple(shape))]
        for box, piece in zip(boxes, values.split([box.numel for box in boxes]) if boxes else (), strict=True):
            copy = torch.empty(box.sizes, dtype=values.dtype, pin_memory=values.is_cuda)
            yield Chunk(key, shape, box, copy.copy_(piece.view(box.sizes), non_blocking=True))


def write_chunks(folder: Path, rank: int, chunks: Iterable[Chunk]) -> Written:
    path, digest, index = folder / f"__{rank}_0.distcp", hashlib.sha256(), []
    with path.open("wb") as file:
        for key, shape, box, values in chunks:
            buffer = io.BytesIO()
            torch.save(values, buffer)
            digest.update(buffer.getbuffer())
            index.append((key, shape, values.dtype, box, file.tell(), buffer.tell()))
            file.write(buffer.getbuffer())
        file.flush()
        os.fsync(file.fileno())
        return Written(path.name, file.tell(), digest.hexdigest(), index)


def metadata_bytes(files: list[Written], aliases: dict[str, str]) -> bytes:
    """The content of `.metadata`. Each alias is a second key for the same stored bytes."""
    others: dict[str, list[str]] = {}
    for alias, key in aliases.items():
        others.setdefault(key, []).append(alias)
    tensors: dict[str, Any] = {}
    places = {}
    for file in files:
        for own_key, shape, dtype, box, offset, length in file.chunks:
            for key in (own_key, *others.get(own_key, ())):
                entry = tensors.setdefault(key, dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), shape, []))
                entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
                places[dcp.MetadataIndex(key, box.offsets)] = StorageInfo(file.name, offset, length)
    nesting = {key: tuple(key.split(".", 1)) for key in tensors}
    return pickle.dumps(dcp.Metadata(tensors, nesting, places, version="1.0.0"), protocol=4)


class DcpFolder(Source):
    """The tensors of any DCP folder, ours or not."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with (folder / METADATA).open("rb") as file:
                metadata = _DataOnly(file).load()
            entries = metadata.state_dict_metadata.items()
            self._tensors = {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}
            self._places = metadata.storage_data
        except Exception as error:
            raise Refusal(f"cannot read {folder / METADATA}: {first_line(error)}") from None
        self.shapes = {key: entry.size for key, entry in self._tensors.items()}
        self.dtypes = {key: entry.properties.dtype for key, entry in self._tensors.items()}

    def read(self, name: str, start: int, out: Tensor) -> None:
        boxes = list(cover(self.shapes[name], start, start + out.numel()))
        targets = out.split([box.numel for box in boxes]) if boxes else ()
        missing = out.numel()
        for chunk in self._tensors[name].chunks:
            stored, values = Box(tuple(chunk.offsets), tuple(chunk.sizes)), None
            for box, target in zip(boxes, targets, strict=True):
                if (common := box.overlap(stored)) is not None:
                    values = self._load(name, stored) if values is None else values
                    target.view(box.sizes)[common.within(box)] = values[common.within(stored)]
                    missing -= common.numel
        if missing > 0:
            raise Refusal(f"{self.folder} holds only a part of {name}. It was not saved by all ranks.")

    def tensor(self, name: str) -> Tensor:
        return self.read_whole(name, self.dtypes[name])

    def _load(self, name: str, box: Box) -> Tensor:
        place = self._places[dcp.MetadataIndex(name, box.offsets)]
        path = self.folder / place.relative_path
        heartbeat()
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
        except Exception as error:
            raise Refusal(f"cannot read {name} from {path}: {first_line(error)}") from None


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
