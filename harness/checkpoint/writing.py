"""Writing exported tensors."""

import os
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.checkpoint.source import Source
from harness.errors import Refusal
from harness.files import write_json

_FILE_BYTES = 5 * 10**9


def converted(source: Source, key: str, dtype: torch.dtype | None) -> Tensor:
    """One of the source's tensors; in this type, if it is one of floating-point numbers."""
    return in_type(key, source.tensor(key), dtype)


def in_type(name: str, values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The same for the values themselves. Those that would overflow are refused."""
    if dtype is None or not values.is_floating_point():
        return values
    if (values.to(dtype).isinf() & values.isfinite()).any():
        raise Refusal(f"{name} holds values too large for {dtype}.", "Use --dtype bf16 or fp32.")
    return values.to(dtype)


def write_safetensors(state: dict[str, Tensor], path: Path) -> None:
    """Tensors that are parts of others are copied, as the format has no shared memory."""
    own = {
        key: it
        if it.is_contiguous() and it.untyped_storage().nbytes() == it.nbytes
        else it.clone(memory_format=torch.contiguous_format)
        for key, it in state.items()
    }
    save_file(own, path, {"format": "pt"})
    with_usual_permissions(path)


def write_weights(source: Source, folder: Path, dtype: torch.dtype | None, may_split: bool = True) -> None:
    """As model.safetensors; or as several files of 5 GB with an index, of which one at a time is in memory."""
    sizes = {key: shape.numel() * (dtype or torch.float32).itemsize for key, shape in source.shapes.items()}
    groups: list[list[str]] = [[]]
    for key, size in sizes.items():
        if may_split and groups[-1] and sum(sizes[other] for other in groups[-1]) + size > _FILE_BYTES:
            groups.append([])
        groups[-1].append(key)
    files = {}
    for number, group in enumerate(groups, start=1):
        file = f"model-{number:05d}-of-{len(groups):05d}.safetensors" if len(groups) > 1 else "model.safetensors"
        write_safetensors({key: converted(source, key, dtype) for key in group}, folder / file)
        files.update(dict.fromkeys(group, file))
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / "model.safetensors.index.json", index)


def with_usual_permissions(path: Path) -> None:
    """Those that any new file of the user's gets. safetensors makes its files readable by their owner alone."""
    os.umask(mask := os.umask(0o022))
    path.chmod(0o666 & ~mask)
