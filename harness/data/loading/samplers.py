"""`loader.sampler`: epochs in which samples are drawn by weight, or several times in a row.

An epoch still has as many draws as the dataset has samples. Its draws follow from the seed and the epoch alone, so they
are the same on any number of ranks, and after a resume.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from harness import seeding
from harness.config.schema import LoaderConfig
from harness.data.loading import splits
from harness.data.loading.batches import Split
from harness.data.loading.order import Sampler, shuffled
from harness.errors import Refusal, suggest
from harness.liveness import heartbeat

_NAMES = ("balanced", "repeated", "weights")


class Samplers:
    """Builds the sampler that `config` names. A dataset's labels are read only once, unless its length changes."""

    def __init__(self, config: LoaderConfig) -> None:
        self._config = config
        self._labels = np.zeros(0, np.int64)

    def __call__(self, split: Split) -> Sampler | None:
        """Return the sampler for `split`, or None if `loader.sampler` is not set.

        Raises:
            Refusal: The setting is invalid, or does not fit the dataset.
        """
        setting, length = self._config.sampler, split.length or 0
        if setting is None:
            return None
        if isinstance(setting, str) and setting not in _NAMES:
            raise Refusal(f"loader.sampler cannot be {setting!r}.", suggest(setting, _NAMES))
        if setting == "repeated":
            return partial(_repeated, length, self._config.repeats)
        used = list(map(split.dataset_index, range(length))) if split.limit else slice(None)
        if setting == "balanced":
            labels = self._labels_of(split.dataset)[used]
            return partial(_weighted, 1 / np.bincount(labels)[labels], labels)
        if isinstance(setting, Mapping):
            labels = self._labels_of(split.dataset)[used]
            names = splits.classes_of(split.dataset) or list(map(str, range(labels.max() + 1)))
            by_name = {str(name): weight for name, weight in setting.items()}
            if unknown := sorted(by_name.keys() - set(names)):
                raise Refusal(f"loader.sampler names {unknown[0]}, which is no class.", suggest(unknown[0], names))
            by_class = _checked([by_name.get(name, 1) for name in names], len(names))
            return partial(_weighted, _checked(by_class[labels], length), labels)
        if setting == "weights" and not hasattr(split.dataset, "weights"):
            raise Refusal("loader.sampler=weights, but data.train has no attribute `weights`.", "Give each sample one.")
        weights = _checked(split.dataset.weights if setting == "weights" else setting, len(split.dataset))
        return partial(_weighted, _checked(weights[used], length), np.zeros(length))

    def _labels_of(self, dataset: Any) -> np.ndarray:
        """Return each sample's class number. If the dataset has no list of its labels, every sample is loaded."""
        labels = splits.listed_labels(dataset)
        if labels is None:
            if len(self._labels) != len(dataset):
                self._labels = np.array(list(_read_labels(dataset)))
            labels = self._labels
        if labels.shape != (len(dataset),) or labels.dtype.kind not in "iub" or labels.min() < 0:
            cure = "Give the dataset an attribute `weights`, and set loader.sampler=weights."
            raise Refusal("loader.sampler weights samples by class, but not every sample has one class number.", cure)
        with seeding.preserved():
            may_be_indices = len(np.unique(labels)) == len(labels) > 1 and not hasattr(dataset, "targets")
            are_indices = may_be_indices and splits.has_other_class_number(dataset[0])
        if are_indices:
            raise Refusal(
                "loader.sampler weights samples by class, but each sample's last item is a different number.",
                "Put the label last in each sample, or give the dataset an attribute `targets`.",
            )
        return labels.astype(np.int64)


def _read_labels(dataset: Any) -> Iterator[Any]:
    """Yield the label of each sample, and stop at the first that is not one number."""
    with seeding.preserved():
        for index in range(len(dataset)):
            heartbeat()
            seeding.seed_all(index)
            sample = dataset[index]
            if isinstance(sample, Mapping):
                label = next((sample[key] for key in splits.LABEL_KEYS if key in sample), None)
            else:
                label = sample[-1] if isinstance(sample, tuple | list) else None
            if not isinstance(label, int | np.integer | torch.Tensor) or np.ndim(label):
                return
            yield np.asarray(label)


def _checked(given: Any, count: int) -> np.ndarray:
    try:
        values = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != (count,) or not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise Refusal(
            f"loader.sampler needs {count} weights that are at least 0 and not all 0, but has {str(given)[:60]}.",
            "Give a list with one for each sample, or a mapping from class names.",
        )
    return values


def _repeated(length: int, repeats: int, key: int) -> np.ndarray:
    """Draw the first samples of a random order, each `repeats` times in a row, as DeiT's sampler does."""
    return shuffled(np.arange(-(-length // repeats)), length, key).repeat(repeats)[:length]


def _weighted(sample_weights: np.ndarray, labels: np.ndarray, key: int) -> np.ndarray:
    """Draw each sample as often as its weight says, to within one draw, and return the draws in a random order.

    This is systematic sampling. The samples are laid end to end on a line, each as a segment as long as its weight.
    Evenly spaced points with one random offset are put on the line, and each point draws the sample that it falls on.
    Samples with equal `labels` lie side by side in a random order, so a class also gets its share to within one draw.
    """
    length = len(sample_weights)
    positions = np.arange(length)
    order = shuffled(positions, length, key)
    order = order[labels[order].argsort(kind="stable")]
    ends = sample_weights[order].cumsum()
    points = (shuffled(positions, length, key + 1) + seeding.derive(key) / 2**64) * (ends[-1] / length)
    return order[np.searchsorted(ends, np.minimum(points, np.nextafter(ends[-1], 0)), side="right")]
