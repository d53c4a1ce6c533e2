"""Builds and checks the datasets that a config names, and infers the classes and shapes that a model needs."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from harness import seeding
from harness.config import targets
from harness.config.schema import Spec
from harness.data import tokenizers
from harness.data.loading.batches import Split
from harness.distributed import limits
from harness.errors import Refusal, listing

LABEL_KEYS = ("labels", "label", "target", "targets", "y")  # where a sample that is a dict may have its label


def build(data: Spec, name: str, seed: int, limit: int | None, classes: list[str] | None) -> Split:
    """Build the dataset `name` of the config section `data`, under the run's `seed`.

    `limit` and `classes` are as for `as_split`. If the dataset's `_target_` takes `classes`, it receives them too.
    """
    spec = data[name]
    # The user's code may divide one dataset at random, once when it builds train and again when it builds val. All
    # splits are built under the same seed, so that both calls divide it in the same way and no sample is in both.
    seeding.seed_all(seeding.derive(seed, "dataset"))
    extra = {"classes": classes} if classes and targets.accepts(spec, "classes") else {}
    return as_split(name, targets.factory(spec)(**extra), data.get("collate"), limit, classes)


def as_split(name: str, dataset: Any, collate: Any, limit: int | None, classes: list[str] | None) -> Split:
    """Check a dataset, and wrap it in a `Split`.

    Args:
        name: The dataset's key under `data`.
        dataset: A map-style or an iterable dataset.
        collate: A function, its dotted name, or a spec that builds one. None uses the dataset's own `collate` method,
            or else the default.
        limit: The most samples of a map-style dataset to use.
        classes: The training data's class names. If given, the dataset's labels are renumbered to follow them.

    Raises:
        Refusal: `dataset` is no dataset, is empty, or has classes that cannot be mapped to `classes`.
    """
    if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None and collate is None:
        cure = "Pass its .dataset, and its collate_fn as collate: the harness makes the batches."
        raise Refusal(f"data.{name} is a DataLoader, each of whose batches would count as one sample.", cure)
    dataset = _relabel(dataset, classes, name)
    if isinstance(collate, str):
        collate = targets.locate(collate, "data.collate")
    elif targets.is_spec(collate):
        collate = targets.factory(collate) if collate.get("_partial_") else targets.factory(collate)()
    collate = collate or getattr(dataset, "collate", None) or _collate
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        if not hasattr(dataset, "__iter__") or hasattr(dataset, "__next__"):
            cure = "It needs __len__ and __getitem__, or an __iter__ that starts anew at each call."
            raise Refusal(f"data.{name} is a {type(dataset).__name__}, not a dataset.", cure)
        return Split(name, dataset, collate, None)
    if isinstance(dataset, Mapping):
        raise Refusal(f"data.{name} holds several splits ({listing(dataset)}).", "Choose one with its split argument.")
    if not len(dataset):
        raise Refusal(f"data.{name} is empty.", "Check its path and filters.")
    return Split(name, dataset, collate, None, collate is not _collate, limit).with_current_length()


def classes_of(dataset: Any) -> list[str] | None:
    """Return the class names of `dataset`, from its attribute `classes` or from a Hugging Face `ClassLabel`."""
    candidates = [getattr(dataset, "classes", None)]
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        candidates += [getattr(features.get(key), "names", None) for key in LABEL_KEYS]
    for names in candidates:
        if isinstance(names, list | tuple | np.ndarray):
            return list(map(str, names))
    return None


def listed_labels(dataset: Any) -> np.ndarray | None:
    """Return all samples' class numbers, if `dataset` lists them as torchvision's datasets or a TensorDataset do."""
    if getattr(dataset, "target_transform", None) is not None:
        return None
    tensors = getattr(dataset, "tensors", None)
    try:
        labels = np.asarray(tensors[-1] if isinstance(tensors, tuple) else getattr(dataset, "targets", None))
    except (ValueError, TypeError):
        return None
    return labels if labels.dtype.kind in "iu" else None


def label_range(dataset: Any) -> tuple[int, int] | None:
    """Return the lowest and the highest class number in `dataset` other than -100, if it lists its labels."""
    if isinstance(known := getattr(dataset, "label_range", None), tuple):  # An indexed dataset has stored its range.
        return known
    labels = listed_labels(dataset)
    if labels is None:
        return None
    labels = labels[labels != -100]
    return (int(labels.min()), int(labels.max())) if labels.size else None


def fill_model_arguments(model: Spec, dataset: Any, example: Any, section: str = "model") -> Spec:
    """Return a model's spec with `auto` replaced in the arguments that follow from the data, such as `num_classes`.

    Args:
        model: The model's spec.
        dataset: The training data, which gives the classes and the vocabulary.
        example: One sample, whose first tensor gives the shape of the input.
        section: The spec's key in the config, for messages.

    Raises:
        Refusal: An argument is `auto`, but the data does not determine it.
    """
    inputs = next(iter(example.values())) if isinstance(example, Mapping) else example
    if isinstance(inputs, tuple | list):
        inputs = inputs[0]
    shape: Any = getattr(inputs, "shape", ())
    classes, labels = classes_of(dataset), label_range(dataset)
    num_classes = len(classes) if classes else labels and labels[1] + 1
    inferred = {
        # A detection dataset's `first_label` is 1, since torchvision's detectors count the background as class 0.
        "num_classes": num_classes and num_classes + getattr(dataset, "first_label", 0),
        "num_labels": num_classes,
        "vocab_size": getattr(dataset, "vocab_size", None),
        "seq_len": shape[0] if len(shape) == 1 else None,
        "in_channels": shape[0] if len(shape) == 3 else None,
        "image_size": shape[-1] if len(shape) == 3 else None,
    }
    filled = {key: value for key, value in inferred.items() if model.get(key) == "auto"}
    for key, value in filled.items():
        if value is None:
            cure = f"Set {section}.{key}=N."
            raise Refusal(f"{section}.{key} is auto, but the training data does not tell it.", cure)
    return tokenizers.with_room_for_added_tokens(model | filled, dataset)


def fill_task_arguments(task: Spec, dataset: Any, example: Any) -> Spec:
    """Return the spec `task` with each model in it, such as a teacher, filled in from `dataset` and `example`."""
    return {
        key: fill_model_arguments(value, dataset, example, f"task.{key}") if targets.is_spec(value) else value
        for key, value in task.items()
    }


def require_known_classes(found: Iterable[str], classes: list[str], where: object) -> None:
    """Raise `Refusal` if any class `found` in the data at `where` is not among the training data's `classes`."""
    if unknown := sorted(set(found) - set(classes)):
        cure = f"Training has: {listing(classes)}. Rename them, remove them, or add training samples."
        raise Refusal(f"{where} has classes that the training data lacks: {listing(unknown)}.", cure)


def _collate(samples: list[Any]) -> Any:
    """Collate as torch's default does, except that lists of numbers, which Hugging Face datasets give, become rows."""

    def as_tensor(value: Any) -> Any:
        first = value
        while isinstance(first, list) and first:
            first = first[0]
        return torch.tensor(value) if first is not value and isinstance(first, int | float | list) else value

    def with_rows(sample: Any) -> Any:
        converted = copy.copy(sample) if isinstance(sample, dict) else {}  # A subclass of dict keeps its class.
        for key, value in sample.items():
            converted[key] = as_tensor(value)
        return converted

    try:
        return default_collate(list(map(with_rows, samples)) if isinstance(samples[0], Mapping) else samples)
    except (RuntimeError, TypeError, ValueError) as error:
        if limits.cure_for_shortage(error):  # Shared memory or open files have run out; the samples are not at fault.
            raise
        raise Refusal(f"the samples do not stack into a batch ({error}).", "Set data.collate to a function.") from None


def _relabel(dataset: Any, classes: list[str] | None, name: str) -> Any:
    """Return the dataset, wrapped if necessary so that each label is the position of its class in `classes`."""
    dataset_classes = classes_of(dataset)
    if not classes or dataset_classes is None or dataset_classes == classes:
        return dataset
    require_known_classes(dataset_classes, classes, f"data.{name}")
    if isinstance(dataset, IterableDataset):
        raise Refusal(f"data.{name} numbers its classes in another way than training.", "Give both the same `classes`.")
    return _Relabelled(dataset, list(map(classes.index, dataset_classes)), classes)


class _Relabelled(Dataset):
    """Wraps a dataset that numbers its classes differently, as ImageFolder does when a class folder is missing.

    The dataset's label i becomes `numbers[i]`.
    """

    def __init__(self, dataset: Any, numbers: list[int], classes: list[str]) -> None:
        self._dataset, self._numbers, self.classes = dataset, numbers, classes
        self._listed = listed_labels(dataset) if hasattr(dataset, "targets") else None

    def __getattr__(self, name: str) -> Any:
        """Pass on the dataset's optional members, such as `collate` and `sample_name`, but none that give labels."""
        if name.startswith("_") or name in ("targets", "labels"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        sample = self._dataset[index]
        if isinstance(sample, Mapping):
            key = next((key for key in LABEL_KEYS if key in sample), None)
            return sample if key is None else {**sample, key: self._renumber(sample[key])}
        # The built-in tasks take the last item as the label, but a task of the user's may take another.
        if has_other_class_number(sample) and (self._listed is None or self._listed[index] != sample[-1]):
            raise Refusal(
                "an evaluated dataset has other `classes` than training, and its samples have several numbers that "
                "could be the label.",
                "Give both the same classes, in the same order.",
            )
        return *sample[:-1], self._renumber(sample[-1])

    def _renumber(self, label: Any) -> int:
        if not _is_class_number(label):
            raise Refusal(
                "an evaluated dataset has other `classes` than training, and its targets are not single class numbers.",
                "Give both the same classes, in the same order.",
            )
        return label if label == -100 else self._numbers[label]


def has_other_class_number(sample: Any) -> bool:
    """Return whether `sample` is a sequence in which an item between the input and the last one could be the label."""
    return isinstance(sample, tuple | list) and any(map(_is_class_number, sample[1:-1]))


def _is_class_number(value: Any) -> bool:
    return (isinstance(value, int) or getattr(value, "ndim", 1) == 0) and np.asarray(value).dtype.kind in "iu"
