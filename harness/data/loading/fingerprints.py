"""Fingerprints of datasets, which a checkpoint records so that a resume can tell whether the data has changed.

A dataset may state its own fingerprint, as a string in the attribute `fingerprint`. The attributes of any other dataset
are searched for arrays, lists and tables with one row for each sample, and those are hashed. No sample is loaded, since
loading may have side effects.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from harness.data.loading.batches import Split
from harness.data.loading.mixing import Mixture
from harness.data.loading.order import evenly_spaced

_SAMPLED_ROWS = 256  # A fingerprint's `digest` covers this many rows of each array or list.
_DEEP_MAX_ROWS = 20_000  # Its `deep_digest` covers this many rows of each list or pandas table.
_DEEP_MAX_BYTES = 2**28  # A larger array is left out of the deep digest, since it would be read at every start.


def of_split(split: Split) -> dict[str, dict[str, Any]]:
    """Return the fingerprint of `split`, or of each source if the split is a mixture.

    The result's keys are the datasets' keys in the config's `data` section, such as "train" or "sources.web".

    A fingerprint is a dict with the number of `samples` and a `digest` of some rows. A dataset that states no
    fingerprint of its own also gets a `deep_digest`, which covers many more rows. Older checkpoints have no
    `deep_digest`.
    """
    datasets = {split.name: split.dataset}
    if isinstance(split.dataset, Mixture):
        datasets = {f"sources.{name}": source for name, source in split.dataset.sources.items()}
    fingerprints = {}
    for name, dataset in datasets.items():
        length = None if split.length is None else len(dataset)
        fingerprints[name] = {"samples": length, "digest": _digest(dataset, length, is_deep=False)}
        if not states_fingerprint(dataset):
            fingerprints[name]["deep_digest"] = _digest(dataset, length, is_deep=True)
    return fingerprints


def states_fingerprint(dataset: Any) -> bool:
    """Return whether `dataset` has a text attribute `fingerprint`."""
    return isinstance(getattr(dataset, "fingerprint", None), str)


def _digest(dataset: Any, length: int | None, is_deep: bool) -> str:
    digest = hashlib.sha256()
    for content in _contents(dataset, length, 0, is_deep):
        digest.update(content)
    return digest.hexdigest()[:16]


def _contents(value: Any, length: int | None, depth: int, is_deep: bool) -> Iterator[bytes]:
    """Yield the bytes to hash for `value`, which lies `depth` levels inside a dataset of `length` samples."""
    if isinstance(stated := getattr(value, "fingerprint", None), str):
        yield stated.encode(errors="replace")
        return
    if length is None or depth > 3:
        return
    children: Any = ()
    is_sequence = isinstance(value, torch.Tensor | np.ndarray | list | tuple) and getattr(value, "ndim", None) != 0
    if is_sequence and len(value) == length:
        yield from _deep_rows(value) if is_deep else _sampled_rows(value, _SAMPLED_ROWS)
    elif isinstance(value, list | tuple | Mapping):  # TensorDataset's tensors, or ConcatDataset's datasets
        children = _first_items(value, _SAMPLED_ROWS)
    elif hasattr(value, "slice") and hasattr(value, "num_rows"):  # the Arrow table of a Hugging Face dataset
        for index in evenly_spaced(value.num_rows, _SAMPLED_ROWS):
            yield ascii(value.slice(index, 1).to_pydict()).encode()
    elif is_deep and hasattr(value, "iloc") and len(value) == length:  # a pandas table
        yield value.iloc[evenly_spaced(length, _DEEP_MAX_ROWS)].select_dtypes("number").to_csv().encode()
    elif hasattr(value, "__getitem__") and hasattr(value, "__dict__"):
        children = vars(value).values()
    for child in children:
        # The arrays of a nested dataset, such as that of a Subset, have the nested dataset's length.
        is_dataset = isinstance(child, torch.utils.data.Dataset) and hasattr(child, "__len__")
        yield from _contents(child, len(child) if is_dataset else length, depth + 1, is_deep)


def _sampled_rows(rows: Any, count: int) -> Iterator[bytes]:
    return (_row_bytes(rows[index]) for index in evenly_spaced(len(rows), count))


def _deep_rows(rows: Any) -> Iterator[bytes]:
    """Yield many rows of a list, or all of a numeric array unless it is too large."""
    if isinstance(rows, list | tuple):
        yield from _sampled_rows(rows, _DEEP_MAX_ROWS)
    elif isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf" and rows.nbytes <= _DEEP_MAX_BYTES:
        yield rows.tobytes()
    elif isinstance(rows, torch.Tensor) and rows.layout == torch.strided and rows.nbytes <= _DEEP_MAX_BYTES:
        yield tensor_bytes(rows)


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    """Return the values of `tensor` as bytes, also for a dtype that NumPy lacks."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _first_items(container: Any, count: int) -> list[Any]:
    return list(container.values() if isinstance(container, Mapping) else container)[:count]


def _row_bytes(row: Any) -> bytes:
    """Return bytes for the first values of one row. A value of an unknown type gives none."""
    if isinstance(row, torch.Tensor) and row.layout == torch.strided and not row.is_complex():
        row = row.detach().flatten()[:4096].cpu().double().numpy()
    if isinstance(row, np.ndarray | np.generic) and row.dtype.kind in "biuf":
        return np.ravel(row)[:4096].astype(np.float64).tobytes()
    if isinstance(row, list | tuple | Mapping):
        return b"".join(map(_row_bytes, _first_items(row, 64)))
    if isinstance(row, str | os.PathLike) and os.path.isabs(row):  # Moving the data must not change its fingerprint.
        row = os.path.basename(row)
    return ascii(row).encode() if isinstance(row, str | bytes | int | float) else b""
