"""Makes the pictures and texts that show a run's samples: its inputs, a classifier's mistakes, generated texts.

The functions are generators, so that nothing is drawn unless a logger takes the result.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from harness import seeding
from harness.data.loading.order import evenly_spaced
from harness.data.loading.splits import LABEL_KEYS
from harness.reporting import pictures
from harness.reporting.tables import format_number

_MAX_INPUTS, _MAX_ANNOTATED, _MAX_MISTAKES, _MAX_TEXTS = 32, 8, 16, 8

MediaItem = tuple[str, np.ndarray | str]  # a tag, and the picture or text to log under it


def input_media(batch: Any, classes: list[str], ignore_index: int) -> Iterator[MediaItem]:
    """Yield the first images of a training `batch` with their labels, masks or boxes, or nothing if it has no images.

    `classes` are the class names, and `ignore_index` is the label of a mask's ignored pixels.
    """
    inputs, targets = _first_item(batch), _targets(batch)
    if not (isinstance(inputs, Tensor | list | tuple) and getattr(inputs, "ndim", 4) == 4 and len(inputs)):
        return
    if not pictures.is_image(inputs[0]):
        return
    has_rows = isinstance(targets, Tensor) and targets.shape[:1] == (len(inputs),)
    has_masks = has_rows and not targets.is_floating_point() and targets.dim() in (3, 4)
    if isinstance(targets, list | tuple) and all(map(_has_boxes, targets)):
        tiles = [pictures.with_boxes(*pair, classes) for pair in zip(inputs[:_MAX_ANNOTATED], targets, strict=False)]
        yield "train/inputs", pictures.sheet(tiles)
    elif has_masks and targets[0].numel() == inputs[0][0].numel():
        pairs = zip(inputs[:_MAX_ANNOTATED], targets, strict=False)
        yield "train/inputs", pictures.sheet([pictures.with_mask(*pair, ignore_index) for pair in pairs])
    else:
        has_labels = has_rows and targets.dim() <= 2
        captions = [_caption(target, classes) for target in targets[:_MAX_INPUTS].cpu()] if has_labels else None
        yield "train/inputs", pictures.grid(list(inputs[:_MAX_INPUTS]), captions)


def _has_boxes(target: Any) -> bool:
    return isinstance(target, Mapping) and {"boxes", "labels"} <= target.keys()


def _targets(batch: Any) -> Any:
    if isinstance(batch, dict):
        return next((batch[key] for key in LABEL_KEYS if key in batch), None)
    return batch[-1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def _caption(target: Tensor, classes: list[str]) -> str:
    """Describe one sample's target: its class, the two main classes of a soft label, or its first numbers."""
    if target.dim() and len(target) == len(classes):
        shares, labels = target.float().topk(min(2, len(classes)))
        pairs = zip(shares.tolist(), labels.tolist(), strict=True)
        caption = "\n".join(f"{pictures.shorten(classes[label], 11)} {share:.2g}" for share, label in pairs if share)
        more_tags = int((target == 1).sum()) - 2
        return f"{caption} +{more_tags}" if more_tags > 0 else caption
    values = target.flatten()[:2].tolist()
    is_class = len(values) == 1 and type(values[0]) is int and 0 <= values[0] < len(classes)
    return pictures.shorten(classes[values[0]], 16) if is_class else "\n".join(map(format_number, values))


def classifier_media(records: dict[str, Tensor], classes: list[str], dataset: Any) -> Iterator[MediaItem]:
    """Yield a confusion matrix, and the wrong predictions with the highest loss, as a picture or else as text.

    Args:
        records: A validation's per-sample values. Nothing is yielded unless every sample has one label, prediction
            and loss.
        classes: The class names.
        dataset: The validation dataset, from which the mistaken samples are loaded again.
    """
    columns: list[Any] = [records.get(key) for key in ("label", "prediction", "loss")]
    if not all(isinstance(column, Tensor) and column.dim() == 1 for column in columns):
        return
    labels, predictions, losses = columns
    yield "val/confusion", pictures.confusion_matrix(labels, predictions, classes)
    wrong = ((labels != predictions) & (labels >= 0)).nonzero().flatten()
    worst = wrong[losses[wrong].argsort(descending=True)[:_MAX_MISTAKES]].tolist()
    if not worst or not hasattr(dataset, "__len__"):
        return

    def class_name(label: int) -> str:
        return classes[label] if 0 <= label < len(classes) else str(label)

    pairs = [(class_name(int(labels[row])), class_name(int(predictions[row]))) for row in worst]
    indices = records["index"][worst].tolist()
    with seeding.preserved():
        inputs = [_first_item(dataset[index]) for index in indices]
    if all(map(pictures.is_image, inputs)):
        captions = [f"is {pictures.shorten(true, 14)}\nsaid {pictures.shorten(said, 12)}" for true, said in pairs]
        yield "val/worst_mistakes", pictures.grid(inputs, captions)
    else:
        names = map(getattr(dataset, "sample_name", "sample {}".format), indices)
        lines = [f"is {true}, said {said}: {name[:300]}" for (true, said), name in zip(pairs, names, strict=True)]
        yield "val/worst_mistakes", "\n".join(lines)


def generated_media(prefix: str, texts: dict[str, Any], dataset: Any) -> Iterator[MediaItem]:
    """Yield a few of a validation's generated `texts`, each with its prompt and its reference.

    Every validation shows the same samples of `dataset`. `prefix` is the prefix of the validation set's metrics, such
    as "val".
    """
    entries = []
    for row in evenly_spaced(len(texts["index"]), _MAX_TEXTS):
        name = getattr(dataset, "sample_name", "sample {}".format)(int(texts["index"][row]))
        prompt = texts["prompt"][row] if "prompt" in texts else name
        reference, generated = texts["reference"][row], texts["generated"][row]
        entries.append(f"prompt:    {prompt[-1000:]}\nreference: {reference}\ngenerated: {generated}")
    yield f"{prefix}/generated", "\n\n".join(entries)


def _first_item(data: Any) -> Any:
    """Return the first value of a sample or a batch, which is taken to be the model's input."""
    if isinstance(data, dict):
        data = list(data.values())
    return data[0] if isinstance(data, list | tuple) and data else data
