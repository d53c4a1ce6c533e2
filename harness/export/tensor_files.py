"""Casting exported tensors, and writing them as safetensors files."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.checkpoint.format.source import TensorSource
from harness.errors import Refusal
from harness.files import write_json

_MAX_FILE_BYTES = 5 * 10**9


def cast(name: str, values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Return `values` cast to `dtype`. They stay unchanged if `dtype` is None or they are not floating-point.

    Raises:
        Refusal: A value would overflow. The message calls the tensor `name`.
    """
    if dtype is None or not values.is_floating_point():
        return values
    result = values.to(dtype)
    if (result.isinf() & values.isfinite()).any():
        raise Refusal(f"{name} holds values too large for {dtype}.", "Use --dtype bf16 or fp32.")
    return result


def write_safetensors(state: dict[str, Tensor], path: Path) -> None:
    """Write `state` to the file `path`. Views of larger tensors are copied, as the format cannot share memory."""

    def standalone(tensor: Tensor) -> Tensor:
        is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        return tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)

    save_file({key: standalone(tensor) for key, tensor in state.items()}, path, {"format": "pt"})
    # safetensors makes its files readable by the owner alone. Give this one the permissions of any new file.
    umask = os.umask(0o022)  # The umask can only be read by setting it.
    os.umask(umask)
    path.chmod(0o666 & ~umask)


def write_weights(source: TensorSource, folder: Path, dtype: torch.dtype | None, may_split: bool = True) -> None:
    """Write the tensors of `source`, cast to `dtype`, into `folder` as model.safetensors.

    With `may_split`, a large model is written as several files of up to 5 GB, with an index. Only one file's tensors
    are in memory at a time.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        source.shapes,
        get_storage_size=lambda shape: shape.numel() * (dtype or torch.float32).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_MAX_FILE_BYTES if may_split else sys.maxsize,
    )
    for file, keys in split.filename_to_tensors.items():
        write_safetensors({key: cast(key, source.tensor(key), dtype) for key in keys}, folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)
