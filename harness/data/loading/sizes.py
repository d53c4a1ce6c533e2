"""Finds samples of different sizes in a dataset, so that estimates of memory and FLOPs do not rest on one sample."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from harness import seeding
from harness.compat.torch_names import tree_leaves
from harness.data.loading.batches import Split
from harness.data.loading.mixing import Mixture
from harness.data.loading.order import shuffled
from harness.liveness import heartbeat

_QUICK_SAMPLES = 32  # About this many samples are always read.
_THOROUGH_SAMPLES = 20_000  # Up to this many are read if their sizes may differ.


def count_elements(batch: Any) -> int:
    """Return the number of values in the tensors of `batch`, padding included."""
    return sum(tensor.numel() for tensor in _tensors(batch))


def by_size(split: Split, first_samples: list[Any] | None = None, thoroughly: bool = True) -> list[Any]:
    """Return a small sample, a medium one and the largest one found, in that order. No two have the same size.

    Args:
        split: The data. A dataset may provide its largest sample itself, through a method `largest_sample()`.
        first_samples: The samples to search in place of the dataset. A run passes the first samples of its stream,
            which it has read already.
        thoroughly: Whether to search up to 20,000 samples, and not only about 32, if their sizes may differ.
    """
    datasets = split.dataset.sources.values() if isinstance(split.dataset, Mixture) else [split.dataset]
    sample_by_size: dict[int, Any] = {}
    with seeding.preserved():
        for dataset in datasets:
            largest = [dataset.largest_sample()] if hasattr(dataset, "largest_sample") else []
            samples = _random_samples(dataset, split) if first_samples is None else first_samples
            sizes = set()
            for number, sample in enumerate(itertools.chain(largest, itertools.islice(samples, _THOROUGH_SAMPLES))):
                heartbeat()
                batch = split.collate([sample])
                size = count_elements(batch)
                sizes.add(size)
                if number <= _QUICK_SAMPLES or size > max(sample_by_size):
                    sample_by_size[size] = sample
                # A batch with no floats is taken to be text. The search goes on even if all texts so far had one size,
                # since texts are quick to read and a rare one may be very long.
                is_text = not any(tensor.is_floating_point() for tensor in _tensors(batch))
                may_differ = len(sizes) > 1 or (is_text and not hasattr(dataset, "tokens_per_sample"))
                if number >= _QUICK_SAMPLES and (largest or not thoroughly or not may_differ):
                    break
    ordered = sorted(sample_by_size)
    return [sample_by_size[size] for size in sorted({ordered[0], ordered[len(ordered) // 2], ordered[-1]})]


def _tensors(batch: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


def _random_samples(dataset: Any, split: Split) -> Iterable[Any]:
    """Return a map-style dataset's samples in a fixed shuffled order, or an iterable dataset as it is."""
    if split.length is None:
        return dataset
    indices = shuffled(np.arange(min(len(dataset), _THOROUGH_SAMPLES)), len(dataset), 0)
    return (dataset[index] for index in indices.tolist())
