"""What a run's samples look like, for the loggers: the first inputs, and a classifier's confusions and mistakes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from harness import seeding
from harness.reporting import pictures

_INPUTS, _MISTAKES = 32, 16

Exhibit = tuple[str, np.ndarray | str]  # a tag, with a picture or a text


def of_inputs(batch: Any) -> Iterator[Exhibit]:
    """The first images of a training batch, if it has images."""
    items = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else [batch]
    first = next(iter(items), None)
    if isinstance(first, Tensor) and first.dim() == 4 and pictures.is_image(first[0]):
        yield "train/inputs", pictures.grid(list(first[:_INPUTS].cpu()))


def of_classifier(records: dict[str, Tensor], classes: list[str], dataset: Any) -> Iterator[Exhibit]:
    """A confusion matrix, and the wrong predictions with the highest loss, from a validation's records."""
    if not all(isinstance(it := records.get(key), Tensor) and it.dim() == 1 for key in ("label", "prediction", "loss")):
        return
    labels, predictions = records["label"], records["prediction"]
    yield "val/confusion", pictures.confusion(labels, predictions, classes)
    wrong = ((labels != predictions) & (labels >= 0)).nonzero().flatten()
    worst = wrong[records["loss"][wrong].argsort(descending=True)[:_MISTAKES]].tolist()
    if not worst or not hasattr(dataset, "__len__"):
        return
    names = dict(enumerate(classes))
    pairs = [[names.get(int(it[row]), str(int(it[row]))) for it in (labels, predictions)] for row in worst]
    indices = records["index"][worst].tolist()
    with seeding.preserved():
        samples = [dataset[index] for index in indices]
    images = [next(iter(sample.values() if isinstance(sample, dict) else sample)) for sample in samples]
    if all(map(pictures.is_image, images)):
        captions = [f"is {pictures.short(true, 14)}\nsaid {pictures.short(said, 12)}" for true, said in pairs]
        yield "val/worst_mistakes", pictures.grid(images, captions)
    else:
        name = getattr(dataset, "sample_name", lambda index: f"sample {index}")
        lines = [f"is {true}, said {said}: {name(i)[:300]}" for (true, said), i in zip(pairs, indices, strict=True)]
        yield "val/worst_mistakes", "\n".join(lines)
