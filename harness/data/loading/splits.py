"""Building the datasets that a config names, and learning from them what the model needs to know."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from harness import seeding
from harness.config import targets
from harness.config.schema import Spec
from harness.data.loading.batches import Split
from harness.distributed import limits
from harness.errors import Refusal, listing

LABEL_KEYS = ("labels", "label", "target", "targets", "y")


def build(data: Spec, name: str, seed: int, limit: int | None, classes: list[str] | None) -> Split:
    """Build one of the datasets in `data`. Its labels are made to follow `classes`, if given."""
    spec = data[name]
    seeding.seed_all(seeding.derive(seed, "dataset"))  # the same for both, so that a random split agrees with itself
    extra = {"classes": classes} if classes and targets.accepts(spec, "classes") else {}
    dataset = targets.factory(spec)(**extra)
    return describe(name, dataset, data.get("collate"), limit, classes)


def describe(name: str, dataset: Any, collate: Any, limit: int | None, classes: list[str] | None) -> Split:
    """Check that `dataset` is one. `collate` is a function, its dotted name, a spec that builds one, or None."""
    if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None and collate is None:
        raise Refusal(
            f"data.{name} is a DataLoader, each of whose batches would count as one sample.",
            "Pass its .dataset, and its collate_fn as collate: the harness makes the batches.",
        )
    dataset = _relabelled(dataset, classes, name)
    if isinstance(collate, str):
        collate = targets.locate(collate, "data.collate")
    elif targets.is_spec(collate):
        collate = targets.factory(collate) if collate.get("_partial_") else targets.factory(collate)()
    collate = collate or getattr(dataset, "collate", None) or _collate
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        if not hasattr(dataset, "__iter__") or hasattr(dataset, "__next__"):
            raise Refusal(
                f"data.{name} is a {type(dataset).__name__}, not a dataset.",
                "It needs __len__ and __getitem__, or an __iter__ that starts anew at each call.",
            )
        return Split(name, dataset, collate, None)
    if isinstance(dataset, Mapping):
        raise Refusal(f"data.{name} holds several splits ({listing(dataset)}).", "Choose one with its split argument.")
    if not len(dataset):
        raise Refusal(f"data.{name} is empty.", "Check its path and filters.")
    return Split(name, dataset, collate, min(len(dataset), limit or len(dataset)), collate is not _collate)


def classes_of(dataset: Any) -> list[str] | None:
    """The class names, from `classes` or from a Hugging Face ClassLabel."""
    features = getattr(dataset, "features", None)
    found = [getattr(dataset, "classes", None)]
    if isinstance(features, Mapping):
        found += [getattr(features.get(key), "names", None) for key in LABEL_KEYS]
    names = next((it for it in found if isinstance(it, list | tuple | np.ndarray)), None)
    return None if names is None else [str(name) for name in names]


def listed_labels(dataset: Any) -> np.ndarray | None:
    """All samples' class numbers, if the dataset lists them as torchvision's or TensorDataset do."""
    tensors = getattr(dataset, "tensors", None)
    listed = tensors[-1] if isinstance(tensors, tuple) else getattr(dataset, "targets", None)
    if getattr(dataset, "target_transform", None) is not None:
        return None
    try:
        labels = np.asarray(listed)
    except (ValueError, TypeError):
        return None
    return labels if labels.dtype.kind in "iu" else None


def label_range(dataset: Any) -> tuple[int, int] | None:
    """The lowest and the highest of those."""
    if isinstance(known := getattr(dataset, "label_range", None), tuple):  # a large index has it without a pass
        return known
    if (labels := listed_labels(dataset)) is None or not (labels := labels[labels != -100]).size:
        return None
    return int(labels.min()), int(labels.max())


def fill_model_arguments(model: Spec, dataset: Any, example: Any, section: str = "model") -> Spec:
    """Replace `auto` in the arguments that follow from the data."""
    first = next(iter(example.values())) if isinstance(example, Mapping) else example
    first = first[0] if isinstance(first, tuple | list) else first
    shape: Any = getattr(first, "shape", ())
    classes, labels = classes_of(dataset), label_range(dataset)
    head = len(classes) if classes else labels and labels[1] + 1
    known = {
        "num_classes": head,
        "num_labels": head,
        "vocab_size": getattr(dataset, "vocab_size", None),
        "seq_len": shape[0] if len(shape) == 1 else None,
        "in_channels": shape[0] if len(shape) == 3 else None,
        "image_size": shape[-1] if len(shape) == 3 else None,
    }
    filled = {key: value for key, value in known.items() if model.get(key) == "auto"}
    for key, value in filled.items():
        if value is None:
            raise Refusal(
                f"{section}.{key} is auto, but the training data does not tell it.", f"Set {section}.{key}=N."
            )
    return model | filled


def fill_task_arguments(task: Spec, dataset: Any, example: Any) -> Spec:
    """The same in the models that a task's spec holds, such as a teacher."""
    models = {key: it for key, it in task.items() if targets.is_spec(it)}
    return task | {key: fill_model_arguments(it, dataset, example, f"task.{key}") for key, it in models.items()}


def unknown_classes(found: list[str], classes: list[str], where: object) -> None:
    """Refuse classes that the class map lacks."""
    if strangers := sorted(set(found) - set(classes)):
        raise Refusal(
            f"{where} has classes that the training data lacks: {listing(strangers)}.",
            f"Training has: {listing(classes)}. Rename them, remove them, or add training samples.",
        )


def _collate(samples: list[Any]) -> Any:
    """torch's default, except that lists of numbers, as Hugging Face datasets give, become rows of a tensor."""

    def tensors(value: Any) -> Any:
        numbers = isinstance(value, list) and value and isinstance(value[0], int | float | list)
        return torch.tensor(value) if numbers else value

    if isinstance(samples[0], Mapping):
        samples = [{key: tensors(value) for key, value in sample.items()} for sample in samples]
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        if limits.cure_for_shortage(error):
            raise
        raise Refusal(f"the samples do not stack into a batch ({error}).", "Set data.collate to a function.") from None


def _relabelled(dataset: Any, classes: list[str] | None, name: str) -> Any:
    own = classes_of(dataset)
    if not classes or own is None or own == classes:
        return dataset
    unknown_classes(own, classes, f"data.{name}")
    if isinstance(dataset, IterableDataset):
        raise Refusal(f"data.{name} numbers its classes in another way than training.", "Give both the same `classes`.")
    return _Relabelled(dataset, [classes.index(label) for label in own], classes)


class _Relabelled(Dataset):
    """A dataset that numbers its classes its own way, as ImageFolder does when a class folder is missing."""

    def __init__(self, dataset: Any, numbers: list[int], classes: list[str]) -> None:
        self._dataset, self._numbers, self.classes = dataset, numbers, classes
        self.collate = getattr(dataset, "collate", None)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        sample = self._dataset[index]
        if isinstance(sample, Mapping):
            key = next((key for key in LABEL_KEYS if key in sample), None)
            return sample if key is None else {**sample, key: self._renumbered(sample[key])}
        return *sample[:-1], self._renumbered(sample[-1])

    def _renumbered(self, label: Any) -> int:
        if np.ndim(label) or np.asarray(label).dtype.kind not in "iu":
            raise Refusal(
                "an evaluated dataset has other `classes` than training, and its targets are not single class numbers.",
                "Give both the same classes, in the same order.",
            )
        return label if label == -100 else self._numbers[label]
