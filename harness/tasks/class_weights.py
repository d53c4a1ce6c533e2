"""`task.class_weights`: a loss weight for each class, either given or derived from how often the class occurs."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from harness import seeding
from harness.data.loading import splits
from harness.data.loading.batches import Split
from harness.errors import Refusal, suggest
from harness.liveness import heartbeat
from harness.tasks.supervised import IGNORE, unpack_sample

_VALID_FORMS = "Give a list with a number for each class, a mapping from class names to numbers, or balanced."


class ClassWeights:
    """The class weights of one task.

    Args:
        given: A list with a weight per class; a mapping from class names to weights, in which a missing class has
            weight 1; or "balanced", for weights that are inversely proportional to the classes' counts. Anything else
            is refused.

    Attributes:
        values: The weights by class index. For a mapping and for "balanced", this is None until `compute` is called.
    """

    def __init__(self, given: Any) -> None:
        self._given = given = given.tolist() if hasattr(given, "tolist") else given
        self._is_list = isinstance(given, list | tuple)
        if given != "balanced" and not _are_weights(list(given.values()) if isinstance(given, Mapping) else given):
            raise Refusal(f"task.class_weights is {given!r}.", _VALID_FORMS)
        self.values: Any = torch.tensor(given, dtype=torch.float32) if self._is_list else None
        self._on_devices: dict[torch.device, Tensor] = {}

    def compute(self, split: Split, ignore_index: int) -> list[str]:
        """Derive the weights from the training data `split`, unless they were given as a list.

        Labels that equal `ignore_index` are not counted. Returns a note that shows the derived weights.

        Raises:
            Refusal: The mapping names a class that the data lacks, or "balanced" is used with a stream.
        """
        if self._is_list:
            return []
        classes = splits.classes_of(split.dataset) or []
        if self._given == "balanced":
            counts = _count_labels(split, len(classes), ignore_index)
            self.values = torch.where(counts > 0, counts.sum() / (counts > 0).sum() / counts, 1).float()
        else:
            if not classes and (labels := splits.label_range(split.dataset)):
                classes = [str(label) for label in range(labels[1] + 1)]
            by_name = {str(name): weight for name, weight in self._given.items()}
            for name in by_name:
                if name not in classes:
                    cure = suggest(name, classes) or _VALID_FORMS
                    raise Refusal(f"task.class_weights names {name}, which is no class.", cure)
            self.values = torch.tensor([by_name.get(name, 1) for name in classes], dtype=torch.float32)
        self._on_devices = {}
        shown = [f"{weight:.3g}" for weight in self.values[:12].tolist()]
        return [f"the class weights are {', '.join(shown)}" + (", ..." if len(self.values) > len(shown) else "")]

    def total(self, labels: Tensor) -> float:
        """Return the sum of the weights of `labels`. The weights must be known."""
        if labels.numel() and not 0 <= int(labels.min()) <= int(labels.max()) < len(self.values):
            # A label has no weight. Any total will do here, since the forward refuses a label that the head has no
            # output for, and its message can name the head's size.
            return labels.numel()
        return float(self.values[labels.long().cpu()].double().sum())

    def for_head(self, outputs: int, device: torch.device) -> Tensor:
        """Return the weights on `device`, for a head with `outputs` classes.

        If the weights were derived from the data, and the head has more outputs than the data has classes, the extra
        outputs get weight 1.

        Raises:
            Refusal: The weights are not known yet, or their number does not fit the head.
        """
        values = self.values
        if values is None:
            raise Refusal(
                "task.class_weights is derived from the training data, but no training data was given.",
                "Give a list of weights.",
            )
        if len(values) > outputs or (len(values) < outputs and self._is_list):
            raise Refusal(f"task.class_weights has {len(values)} numbers, but the model's head has {outputs} outputs.")
        if device not in self._on_devices:
            self._on_devices[device] = torch.cat([values, values.new_ones(outputs - len(values))]).to(device)
        return self._on_devices[device]


def _are_weights(values: Any) -> bool:
    """Return whether `values` is a non-empty list of finite numbers, none of which is negative."""
    if not (isinstance(values, list | tuple) and values):
        return False
    return all(type(value) in (int, float) and 0 <= value < math.inf for value in values)


def _count_labels(split: Split, classes: int, ignore_index: int) -> Tensor:
    """Return how often each label occurs in the split. The result is padded with zeros to `classes` entries."""
    counts = torch.zeros(classes, dtype=torch.float64)
    with seeding.preserved():
        for labels in _read_labels(split):
            if labels.is_floating_point():  # class probabilities
                found = labels.reshape(-1, labels.shape[-1]).sum(0)
            else:
                found = labels[(labels != ignore_index) & (labels != IGNORE)].long().clamp(min=0).bincount()
            counts = torch.nn.functional.pad(counts, (0, max(0, len(found) - len(counts))))
            counts[: len(found)] += found
    return counts


def _read_labels(split: Split) -> Iterator[Tensor]:
    """Yield the split's labels: all at once if the dataset lists them, and otherwise by loading every sample."""
    if split.length is None:
        raise Refusal("task.class_weights=balanced cannot count the labels of a stream.", "Give a list of weights.")
    if (listed := splits.listed_labels(split.dataset)) is not None:
        yield torch.as_tensor(listed[list(map(split.dataset_index, range(split.length)))] if split.limit else listed)
        return
    for place in range(split.length):
        heartbeat()
        seeding.seed_all(place)  # so that all ranks get the same counts, even if the labels are drawn at random
        yield unpack_sample(split, place)[1]
