"""`task.class_weights`: a weight for each class, as given or from how often each occurs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from harness import seeding
from harness.data.loading import splits
from harness.data.loading.batches import Split
from harness.errors import Refusal, suggest
from harness.pulse import heartbeat
from harness.tasks.supervised import IGNORE, unpack

_FORMS = "Give a list with a number for each class, a mapping from class names to numbers, or balanced."


class ClassWeights:
    """`given` is a list, a mapping from names, or "balanced". The last two need `settle`."""

    def __init__(self, given: Any) -> None:
        given = given.tolist() if hasattr(given, "tolist") else given
        self._given, self._values = given, None
        numbers = list(given.values()) if isinstance(given, Mapping) else given
        if given != "balanced":
            is_list = isinstance(numbers, list | tuple)
            if not (is_list and all(type(it) in (int, float) and 0 <= it < math.inf for it in numbers) and numbers):
                raise Refusal(f"task.class_weights is {given!r}.", _FORMS)
            self._values = None if isinstance(given, Mapping) else torch.tensor(given, dtype=torch.float32)
        self._on_devices: dict[torch.device, Tensor] = {}

    @property
    def is_settled(self) -> bool:
        """Whether the numbers are known."""
        return self._values is not None

    def settle(self, split: Split, ignored: int) -> str | None:
        """Work the numbers out from the training data. Returns a note that shows them."""
        if isinstance(self._given, list | tuple):
            return None
        classes = splits.classes_of(split.dataset)
        if self._given == "balanced":
            counts = _counts(split, len(classes or ()), ignored)
            self._values = torch.where(counts > 0, counts.sum() / (counts > 0).sum() / counts, 1).float()
        else:
            known = classes or [str(it) for it in range((splits.label_range(split.dataset) or (0, -1))[1] + 1)]
            given = {str(name): weight for name, weight in self._given.items()}
            for name in given.keys() - set(known):
                raise Refusal(f"task.class_weights names {name}, which is no class.", suggest(name, known) or _FORMS)
            self._values = torch.tensor([given.get(name, 1) for name in known], dtype=torch.float32)
        self._on_devices = {}
        shown = [f"{weight:.3g}" for weight in self._values[:12].tolist()]
        return f"the class weights are {', '.join(shown)}" + (", ..." if len(self._values) > len(shown) else "")

    def of_labels(self, labels: Tensor) -> Tensor:
        """Each label's weight."""
        values = self._settled()
        if labels.numel() and not 0 <= int(labels.min()) <= int(labels.max()) < len(values):
            return torch.ones(labels.shape)  # the forward refuses such a label, and can name the head's size
        return values[labels.long().cpu()]

    def for_head(self, width: int, device: torch.device) -> Tensor:
        """The weights of a head with so many outputs. Those of classes that the training data lacks are 1."""
        values = self._settled()
        if len(values) > width or (len(values) < width and isinstance(self._given, list | tuple)):
            raise Refusal(f"task.class_weights has {len(values)} numbers, but the model's head has {width} outputs.")
        if device not in self._on_devices:
            self._on_devices[device] = torch.cat([values, values.new_ones(width - len(values))]).to(device)
        return self._on_devices[device]

    def _settled(self) -> Tensor:
        if self._values is None:
            raise Refusal("these task.class_weights come from the training data, and none was given.", "Give a list.")
        return self._values


def _counts(split: Split, classes: int, ignored: int) -> Tensor:
    """How often each label occurs. A dataset that does not list its labels is read once."""
    if split.length is None:
        raise Refusal("task.class_weights=balanced cannot count the labels of a stream.", "Give a list of weights.")
    listed = splits.listed_labels(split.dataset)
    counts = torch.zeros(classes, dtype=torch.float64)
    with seeding.preserved():
        for index in range(split.length if listed is None else 1):
            heartbeat()
            seeding.seed_all(index)
            if listed is None:
                labels = unpack(split.collate([split.dataset[index]]))[1]
            else:
                labels = torch.as_tensor(listed[: split.length])
            if labels.is_floating_point():  # probabilities
                own = labels.reshape(-1, labels.shape[-1]).sum(0)
            else:
                own = labels[(labels != ignored) & (labels != IGNORE)].long().clamp(min=0).bincount()
            counts = torch.cat([counts, counts.new_zeros(max(0, len(own) - len(counts)))])
            counts[: len(own)] += own
    return counts
