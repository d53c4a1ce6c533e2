"""Opening weights that people already have, without running code from them or reading them whole."""

import argparse
import glob
import json
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from harness.checkpoint import dcp_metadata, folder, manifest
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.source import Source, copy_overlap
from harness.errors import Refusal, first_line, listing

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".torch")
_NESTS = ("model", "state_dict", "model_state_dict", "module", "weights")
_READ_ELEMENTS = 2**22


def open_weights(location: str) -> Source:
    """A file, a folder, or a pattern of files."""
    path = Path(location)
    if not path.exists():
        return _open_files([Path(name) for name in glob.glob(location)], location)
    if path.is_file():
        return _open_files(_listed_in(path) if path.suffix == ".json" else [path], location)
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise Refusal(f"{location} is a peft adapter.", "Name the run that trained it, or a model with it merged in.")
    if folder.holds_any(path):
        return DcpFolder(folder.choose(path, "latest", manifest.read)[0])
    if (path / dcp_metadata.NAME).exists():
        return DcpFolder(path)
    for name in ("model.safetensors", "*.safetensors.index.json", "pytorch_model.bin", "*.bin.index.json"):
        if len(found := list(path.glob(name))) == 1:
            return open_weights(str(found[0]))
    files = list(path.glob("*.safetensors")) or [file for file in path.iterdir() if file.suffix in _TORCH_SUFFIXES]
    return _open_files(files, location)


def load_torch_files(location: str, missing_ok: bool = False) -> list[Any]:
    """The content of a file that `torch.save` wrote, or of each in a folder or a pattern. Tensors are mapped."""
    path = Path(location)
    paths = [path] if path.is_file() else list(path.iterdir()) if path.is_dir() else map(Path, glob.glob(location))
    if missing_ok or path.is_dir():
        paths = [it for it in paths if it.suffix in _TORCH_SUFFIXES]
    if not (contents := [_torch_load(it) for it in _in_rank_order(paths)]) and not missing_ok:
        raise Refusal(f"found no torch file at {location}.", "Name a file, a folder or a pattern of files.")
    return contents


def shard_metadata(contents: list[Any]) -> list[Any]:
    """fairscale's `local_metadata_dict()`, from each of the files that has one."""
    return [found for content in contents if (found := _find(content, _is_shard_metadata))]


def _in_rank_order(paths: Iterable[Path]) -> list[Path]:
    """By the numbers in their names, so that rank 10 follows rank 9."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), str(path)))


def _listed_in(index: Path) -> list[Path]:
    try:
        return [index.parent / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(
            f"{index} is not an index of weights: it has no weight_map.", "Name the weights' folder."
        ) from None


def _open_files(paths: list[Path], location: str) -> Source:
    if not paths:
        raise Refusal(f"found no weights at {location}.", "Name a safetensors or torch file, or a checkpoint folder.")
    paths = _in_rank_order(paths)
    if paths[0].suffix == ".safetensors":
        return Safetensors(paths)
    contents = [_torch_load(path) for path in paths]
    metadata = shard_metadata(contents)
    states = [found for content in contents if (found := _state_dict_in(content))]
    if metadata:
        return Segments(_fairscale_segments(states, metadata, location), {})
    if len(states) < len(paths):
        raise Refusal(f"{location} holds no state dict, on its own or under one of the keys {listing(_NESTS)}.")
    _refuse_repeats([name for state in states for name, it in state.items() if isinstance(it, Tensor)], location)
    if any("flat_param" in name for name in states[0]):
        raise Refusal(f"{location} is one rank's flat shard.", "Name the folder with all shards and their metadata.")
    entries = {name: it for state in states for name, it in state.items()}
    tensors = {name: (it.shape, [(0, it)]) for name, it in entries.items() if isinstance(it, Tensor)}
    return Segments(tensors, {name: it for name, it in entries.items() if name not in tensors})


def _refuse_repeats(names: list[str], location: object) -> None:
    if len(set(names)) < len(names):
        raise Refusal(f"several files in {location} hold the same tensors.", "Name the one file to load.")


class Safetensors(Source):
    """The tensors of one or more safetensors files."""

    def __init__(self, paths: list[Path]) -> None:
        self.shapes, self._paths, names = {}, {}, []
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names += (keys := file.keys())
                    self.shapes.update({name: torch.Size(file.get_slice(name).get_shape()) for name in keys})
                    self._paths.update(dict.fromkeys(keys, path))
            except (SafetensorError, OSError) as error:
                raise Refusal(f"{path} is missing, cut short, or not safetensors: {first_line(error)}") from None
        _refuse_repeats(names, paths[0].parent)

    def tensor(self, name: str) -> Tensor:
        """A whole tensor, in the type that it was stored in."""
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Read only the rows that hold the range, a few at a time."""
        if not out.numel():
            return
        row = self.shapes[name][1:].numel()
        first, last, step = start // row, -(-(start + out.numel()) // row), max(1, _READ_ELEMENTS // row)
        for at in range(first, last, step):
            with safe_open(self._paths[name], "pt") as file:  # opened anew, to let go of the mapped pages
                rows = file.get_slice(name)[at : min(at + step, last)] if self.shapes[name] else file.get_tensor(name)
                copy_overlap(out, start, rows.reshape(-1), at * row)


class Segments(Source):
    """Tensors in memory or mapped from files, each as one or more ranges with their starts."""

    def __init__(
        self, tensors: dict[str, tuple[torch.Size, list[tuple[int, Tensor]]]], objects: dict[str, Any]
    ) -> None:
        self._tensors, self.objects = tensors, objects
        self.shapes = {name: shape for name, (shape, _) in tensors.items()}

    def tensor(self, name: str) -> Tensor:
        """A whole tensor, in the type that it was stored in."""
        return self.read_whole(name, self._tensors[name][1][0][1].dtype)

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Copy from each range that overlaps."""
        for at, values in self._tensors[name][1]:
            copy_overlap(out, start, values.detach().reshape(-1), at)


def _torch_load(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed:
            raise Refusal(
                f"{path} holds more than tensors: loading it would run {needed[1]}.",
                "If you trust it, load it yourself and save only its state_dict.",
            ) from None
        raise Refusal(f"{path} is damaged, or was not written by torch.save.") from None
    except Exception as error:
        raise Refusal(f"{path} is damaged, or was not written by torch.save: {first_line(error)}") from None


def _is_shard_metadata(value: Any) -> bool:
    return isinstance(value, Mapping) and "param_metadata" in value


def _find(content: Any, wanted: Any) -> Any:
    inside = content.values() if isinstance(content, Mapping) else content if isinstance(content, list | tuple) else ()
    return next((value for value in (content, *inside) if wanted(value)), None)


def _state_dict_in(content: Any) -> dict[str, Any] | None:
    def holds_tensors(value: Any) -> bool:
        return isinstance(value, Mapping) and any(isinstance(inner, Tensor) for inner in value.values())

    for key in _NESTS if isinstance(content, Mapping) else ():
        if isinstance(content.get(key), Mapping) and (nested := _state_dict_in(content[key])):
            return nested
    # Beside fairscale's metadata the weights may be under any key.
    state = _find(content, holds_tensors) if _find(content, _is_shard_metadata) else content
    return {str(name): it for name, it in state.items()} if holds_tensors(state) else None


def _fairscale_segments(states: list[dict[str, Tensor]], metadata: list[Any], location: str) -> dict[str, Any]:
    """`local_state_dict` and `local_metadata_dict` of each rank, in rank order, flat or not."""
    incomplete = Refusal(f"{location} does not hold the weights and the metadata of every rank of a fairscale run.")
    if len(states) != len(metadata):
        raise incomplete
    tensors: dict[str, Any] = {}
    for index, unit in enumerate(metadata[0]["param_metadata"]):
        prefix = unit["fsdp_path"] + "." if unit["fsdp_path"] else ""
        for backing, held in unit["params"].items():
            ranges, total = [], 0
            for state, own in list(zip(states, metadata, strict=True))[
                : 1 if unit["no_broadcast_optim_state"] else None
            ]:
                if prefix + backing not in state:
                    raise incomplete
                shard = state[prefix + backing].reshape(-1)
                count = shard.numel() - own["param_metadata"][index]["params"][backing]["padding"]
                ranges.append((total, shard[:count]))
                total += count
            if total != sum(held["numels"]):
                raise incomplete
            position = 0
            for name, shape, numel in zip(held["names"], held["shapes"], held["numels"], strict=True):
                tensors[prefix + name] = (torch.Size(shape), [(at - position, values) for at, values in ranges])
                position += numel
    buffers = [name for name in metadata[0]["buffer_names"] if name in states[0]]
    return tensors | {name: (states[0][name].shape, [(0, states[0][name])]) for name in buffers}
