"""A short text that changes when a dataset does, for a checkpoint to record."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from harness.data.loading.batches import Split
from harness.data.loading.mixing import Mixture

_LOOKED_AT = 256  # rows of each array or list


def of_split(split: Split) -> dict[str, dict[str, Any]]:
    """By key under `data`, the count of samples and a digest: of the dataset, or of each source of a mixture.

    No sample is drawn, as that may have effects. A dataset with no `fingerprint` is judged by what it holds.
    """
    sources = split.dataset.sources if isinstance(split.dataset, Mixture) else None
    datasets = {f"sources.{name}": it for name, it in sources.items()} if sources else {split.name: split.dataset}
    found = {}
    for name, dataset in datasets.items():
        length = None if split.length is None else len(dataset)
        digest = hashlib.sha256()
        for piece in _pieces(dataset, length, 0):
            digest.update(piece)
        found[name] = {"samples": length, "digest": digest.hexdigest()[:16]}
    return found


def _pieces(value: Any, length: int | None, depth: int) -> Iterator[bytes]:
    if isinstance(own := getattr(value, "fingerprint", None), str):
        yield own.encode(errors="replace")
    elif length is None or depth > 3:
        return
    elif (
        isinstance(value, torch.Tensor | np.ndarray | list | tuple)
        and getattr(value, "ndim", None) != 0
        and len(value) == length
    ):
        yield from (_bytes_of(value[at]) for at in _spread(length))
    elif isinstance(value, list | tuple | Mapping):  # TensorDataset's tensors, or ConcatDataset's datasets
        for inner in list(value.values() if isinstance(value, Mapping) else value)[:_LOOKED_AT]:
            yield from _pieces(inner, _length_of(inner, length), depth + 1)
    elif hasattr(value, "slice") and hasattr(value, "num_rows"):  # the Arrow table of a Hugging Face dataset
        yield from (ascii(value.slice(at, 1).to_pydict()).encode() for at in _spread(value.num_rows))
    elif hasattr(value, "__getitem__") and hasattr(value, "__dict__"):
        for inner in vars(value).values():
            yield from _pieces(inner, _length_of(inner, length), depth + 1)


def _length_of(inner: Any, outer: int) -> int:
    is_dataset = isinstance(inner, torch.utils.data.Dataset) and hasattr(inner, "__len__")
    return len(inner) if is_dataset else outer


def _spread(length: int) -> list[int]:
    return np.linspace(0, length - 1, min(length, _LOOKED_AT)).astype(int).tolist()


def _bytes_of(row: Any) -> bytes:
    if isinstance(row, torch.Tensor) and row.layout == torch.strided and not row.is_complex():
        row = row.detach().flatten()[:4096].cpu().double().numpy()
    if isinstance(row, np.ndarray | np.generic) and row.dtype.kind in "biuf":
        return np.ravel(row)[:4096].astype(np.float64).tobytes()
    if isinstance(row, list | tuple | Mapping):
        return b"".join(map(_bytes_of, list(row.values() if isinstance(row, Mapping) else row)[:64]))
    if isinstance(row, str | os.PathLike) and os.path.isabs(row):  # the data may have moved
        row = os.path.basename(row)
    return ascii(row).encode() if isinstance(row, str | bytes | int | float) else b""
