"""Opening weights that other programs have saved, without running code from them or reading them whole.

The formats are safetensors, `torch.save` files (including those with fairscale's shards), and torch's distributed
checkpoints. Each is opened as a TensorSource, from which a rank reads only the ranges that it needs.
"""

import argparse
import glob
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from harness.checkpoint import folder
from harness.checkpoint.format import dcp_metadata, manifest
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.format.source import TensorSource, copy_overlap
from harness.engines.layout import ParamInfo
from harness.errors import Refusal, first_line, listing
from harness.pretrained import shard_layout

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".torch")
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict", "module", "weights")  # where scripts put a state dict
_READ_ELEMENTS = 2**22

Ranges = list[tuple[int, Tensor]]  # parts of a flattened tensor, each with the index at which it starts


def open_weights(location: str, params: list[ParamInfo] | None = None) -> TensorSource:
    """Open the weights at `location`, which is a local file, a folder, or a pattern of files.

    fairscale's shards that were saved without their metadata can be read only with the model's `params`.

    Raises:
        Refusal: There are no weights, or they are damaged, incomplete, or would run code when loaded.
    """
    path = Path(location)
    if not path.exists():
        return _open_files(map(Path, glob.glob(location)), location, params)
    if path.is_file():
        return _open_files(_files_in_index(path) if path.suffix == ".json" else [path], location, params)
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise Refusal(f"{location} is a peft adapter.", "Name the run that trained it, or a model with it merged in.")
    if folder.has_checkpoint(path):
        return DcpFolder(folder.choose(path, "latest", manifest.read)[0])
    if (path / dcp_metadata.NAME).exists():
        return DcpFolder(path)
    for name in ("model.safetensors", "*.safetensors.index.json", "pytorch_model.bin", "*.bin.index.json"):
        if len(found := list(path.glob(name))) == 1:
            return open_weights(str(found[0]))
    files = list(path.glob("*.safetensors")) or [file for file in path.iterdir() if file.suffix in _TORCH_SUFFIXES]
    return _open_files(files, location, params)


def load_torch_files(location: str, missing_ok: bool = False) -> list[Any]:
    """Return, in rank order, the content of each `torch.save` file at `location`: a file, a folder or a pattern.

    Tensors are memory-mapped. In a folder, a file is skipped unless it has one of torch's usual suffixes, such as .pt.
    With `missing_ok`, such a file is skipped even if `location` names it or matches it, and the result may be empty.

    Raises:
        Refusal: A file cannot be loaded safely; or there is none, and `missing_ok` is false.
    """
    path = Path(location)
    if path.is_dir():
        paths = list(path.iterdir())
    else:
        paths = [path] if path.is_file() else list(map(Path, glob.glob(location)))
    if missing_ok or path.is_dir():
        paths = [file for file in paths if file.suffix in _TORCH_SUFFIXES]
    if not paths and not missing_ok:
        raise Refusal(f"found no torch file at {location}.", "Name a file, a folder or a pattern of files.")
    return [_torch_load(file) for file in _in_rank_order(paths)]


def shard_metadata(contents: list[Any], params: list[ParamInfo] | None, location: str) -> list[Any]:
    """Return each rank's `local_metadata_dict()` if the files' `contents` are fairscale's shards; else an empty list.

    If the files lack the metadata, it is inferred from the model's `params`, provided that those are given. `location`
    is for messages.
    """
    if saved := [found for content in contents if (found := _find(content, _is_shard_metadata))]:
        return saved
    states = [found for content in contents if (found := _state_dict_in(content))]
    if params and states and shard_layout.are_shards(states, params):
        return shard_layout.infer_metadata(states, params, location)
    return []


def _in_rank_order(paths: Iterable[Path]) -> list[Path]:
    """Sort the paths by the numbers in them, so that rank 10 follows rank 9."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), str(path)))


def _files_in_index(index: Path) -> list[Path]:
    try:
        return [index.parent / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(
            f"{index} is not an index of weights: it has no weight_map.", "Name the weights' folder."
        ) from None


def _open_files(files: Iterable[Path], location: str, params: list[ParamInfo] | None) -> TensorSource:
    if not (paths := _in_rank_order(files)):
        raise Refusal(f"found no weights at {location}.", "Name a safetensors or torch file, or a checkpoint folder.")
    if paths[0].suffix == ".safetensors":
        return _Safetensors(paths)
    contents = [_torch_load(path) for path in paths]
    states = [found for content in contents if (found := _state_dict_in(content))]
    if metadata := shard_metadata(contents, params, location):
        return _open_fairscale_shards(states, metadata, location)
    if len(states) < len(paths):
        raise Refusal(
            f"{location} holds no state dict, on its own or under one of the keys {listing(_STATE_DICT_KEYS)}."
        )
    names = [name for state in states for name, value in state.items() if isinstance(value, Tensor)]
    if any("flat_param" in name for name in names):
        raise Refusal(
            f"{location} holds fairscale's flat shards, without the metadata that says what is in them.",
            "Load them into a run without LoRA, and start from that run; or save the model's whole state_dict().",
        )
    _refuse_repeats(names, location)
    return InMemory({name: value for state in states for name, value in state.items()})


def _refuse_repeats(names: list[str], location: object) -> None:
    if len(set(names)) < len(names):
        raise Refusal(
            f"several files in {location} hold the same tensors.",
            "Name the one file to load.",
        )


class _Safetensors(TensorSource):
    """The tensors of one or more safetensors files."""

    def __init__(self, paths: list[Path]) -> None:
        self.shapes = {}
        self._paths = {}  # the file of each tensor
        names = []
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118  it is not a dict
                        names.append(name)
                        self.shapes[name] = torch.Size(file.get_slice(name).get_shape())
                        self._paths[name] = path
            except (SafetensorError, OSError) as error:
                raise Refusal(f"{path} is missing, cut short, or not safetensors: {first_line(error)}") from None
        _refuse_repeats(names, paths[0].parent)

    def tensor(self, name: str) -> Tensor:
        """Return a whole tensor, in the dtype that it was stored in."""
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Read only the rows that hold the range, a few at a time."""
        if not out.numel():
            return
        row_size = self.shapes[name][1:].numel()
        stop_row = -(-(start + out.numel()) // row_size)  # rounded up
        step = max(1, _READ_ELEMENTS // row_size)
        for row in range(start // row_size, stop_row, step):
            with safe_open(self._paths[name], "pt") as file:  # opened anew each time, to release the mapped pages
                end = min(row + step, stop_row)
                values = file.get_slice(name)[row:end] if self.shapes[name] else file.get_tensor(name)
                copy_overlap(out, start, values.reshape(-1), row * row_size)


class InMemory(TensorSource):
    """The entries of the state dict `state`, whose tensors are in memory or memory-mapped."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.shapes = {}
        self._ranges: dict[str, Ranges] = {}
        self.objects = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
        for name, value in state.items():
            if isinstance(value, Tensor):
                self.add(name, value.shape, [(0, value)])

    def add(self, name: str, shape: torch.Size, ranges: Ranges) -> None:
        """Add a tensor with this `name` and `shape`, whose flattened values lie in `ranges`.

        A range may start before the tensor or end after it, as a shard of a flat parameter does. For example, the range
        `(-3, values)` means that the tensor's first element is `values[3]`.
        """
        self.shapes[name], self._ranges[name] = shape, ranges

    def tensor(self, name: str) -> Tensor:
        """Return a whole tensor, in the dtype that it was stored in."""
        _, values = self._ranges[name][0]
        return self.read_whole(name, values.dtype)

    def read(self, name: str, start: int, out: Tensor) -> None:
        """Copy from each of the tensor's ranges that overlaps the requested one."""
        for offset, values in self._ranges[name]:
            copy_overlap(out, start, values.detach().reshape(-1), offset)


def _torch_load(path: Path) -> Any:
    """Load a file with `weights_only`. An argparse namespace is allowed, as many scripts save their arguments."""
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise Refusal(
                f"{path} holds more than tensors: loading it would run {needed[1]}.",
                "If you trust it, load it yourself and save only its state_dict.",
            ) from None
        raise Refusal(f"{path} is damaged, or was not written by torch.save.") from None
    except Exception as error:
        raise Refusal(f"{path} is damaged, or was not written by torch.save: {first_line(error)}") from None


def _is_shard_metadata(value: Any) -> bool:
    return isinstance(value, Mapping) and "param_metadata" in value


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(inner, Tensor) for inner in value.values())


def children_of(content: Any) -> Iterable[Any]:
    """Return the values in `content` if it is a mapping, a list or a tuple. Otherwise return an empty tuple."""
    if isinstance(content, Mapping):
        return content.values()
    return content if isinstance(content, list | tuple) else ()


def _find(content: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """Return `content` if `is_wanted` accepts it; else the first direct child that `is_wanted` accepts; else None."""
    return next(filter(is_wanted, (content, *children_of(content))), None)


def _state_dict_in(content: Any) -> dict[str, Any] | None:
    """Return the model's state dict in a file's content: the one under a usual key, or else the content itself."""
    if isinstance(content, Mapping):
        for key in _STATE_DICT_KEYS:
            if isinstance(content.get(key), Mapping) and (nested := _state_dict_in(content[key])):
                return nested
    # Beside fairscale's metadata, the weights may be under any key.
    state = _find(content, _holds_tensors) if _find(content, _is_shard_metadata) else content
    return {str(name): value for name, value in state.items()} if _holds_tensors(state) else None


def _open_fairscale_shards(states: list[dict[str, Tensor]], metadata: list[Any], location: str) -> InMemory:
    """Join each rank's `local_state_dict()` in `states` into whole tensors.

    `metadata` has each rank's `local_metadata_dict()`. Both lists are in rank order.

    What fairscale shards is called a *backing* tensor here. It is either a flat parameter, which joins several of the
    model's parameters, or one parameter that is not flattened.
    """
    incomplete = Refusal(f"{location} does not hold the weights and the metadata of every rank of a fairscale run.")
    if len(states) != len(metadata):
        raise incomplete
    source = InMemory({})
    for index, unit in enumerate(metadata[0]["param_metadata"]):
        prefix = unit["fsdp_path"] + "." if unit["fsdp_path"] else ""
        rank_count = 1 if unit["no_broadcast_optim_state"] else len(states)  # such a unit is not sharded
        for backing, held in unit["params"].items():
            ranges, total = [], 0
            for rank in range(rank_count):
                if prefix + backing not in states[rank]:
                    raise incomplete
                shard = states[rank][prefix + backing].reshape(-1)
                count = shard.numel() - metadata[rank]["param_metadata"][index]["params"][backing]["padding"]
                ranges.append((total, shard[:count]))
                total += count
            if total != sum(held["numels"]):
                raise incomplete
            position = 0  # where the parameter starts in its backing tensor
            for name, shape, numel in zip(held["names"], held["shapes"], held["numels"], strict=True):
                source.add(prefix + name, torch.Size(shape), [(start - position, values) for start, values in ranges])
                position += numel
    for name in metadata[0]["buffer_names"]:
        if name in states[0]:
            source.add(name, states[0][name].shape, [(0, states[0][name])])
    return source
