"""`task=token_classification`: a tag for each word, as in named-entity recognition."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.data.loading.splits import classes_of
from harness.data.tagged_text import ENTITY_TAG
from harness.errors import Refusal
from harness.tasks.supervised import IGNORE, Supervised, unpack


class TokenClassification(Supervised):
    """Cross-entropy over the tokens that have a label. Validation scores whole entities, as CoNLL's script does.

    The dataset's `classes` name the tags. `label_smoothing` is as in torch, and applies to training alone.
    """

    monitor = "val/f1"
    metric_names = ("f1", "precision", "recall", "accuracy")
    higher_is_better = dict.fromkeys(metric_names, True)
    predicts_from_batch = True  # `predict` is given the labels too, since they mark each word's first token.
    _tags: list[str] | None = None

    def expect_evaluated_data(self, dataset: Any, _device: torch.device) -> None:
        """Take the names of the tags from `dataset`. Bare tags, such as B, I and O, mark entities of a single type."""
        self._tags = tags = classes_of(dataset)
        if tags and set("BI") & set(tags) and set(tags) <= set("BIMESLUO"):
            self._tags = [tag if tag == "O" else f"{tag.replace('M', 'I')}-entity" for tag in tags]

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return the summed loss, the counts of correctly tagged words and entities, and each sentence's tags."""
        if self._tags is None:
            raise Refusal("entities cannot be scored without the tags' names.", "Give the dataset a list `classes`.")
        logits, targets = self._forward_rows(model, batch)
        predictions, labels = _by_word(logits, unpack(batch)[1])
        names = [*self._tags, *["O"] * (logits.shape[1] - len(self._tags))]  # The head may have unused outputs.
        found, true = (
            {(number, *entity) for number, row in enumerate(rows) for entity in entities([names[tag] for tag in row])}
            for rows in (predictions, labels)
        )
        return {
            "loss": nn.functional.cross_entropy(logits, targets, reduction="none").double().sum(),
            "hits": (logits.argmax(1) == targets).sum(),
            "entities": [len(found & true), len(found), len(true)],
            "each/label": labels,
            "each/prediction": predictions,
        }

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> dict[str, Any]:
        """Return the F1, precision and recall over the entities of all types, and the accuracy over the words."""
        right, found, true = totals["entities"].tolist()
        return {
            "f1": 2 * right / max(1, found + true),
            "precision": right / max(1, found),
            "recall": right / max(1, true),
            "accuracy": totals["hits"] / count,
        }

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return the tag that `model` gives each word of each sentence in `batch`."""
        inputs, targets = unpack(batch)
        return {"prediction": _by_word(self._logits(model, inputs, targets), targets)[0]}


def _by_word(logits: Tensor, targets: Tensor) -> tuple[list[list[int]], list[list[int]]]:
    """Return each sentence's predicted and true tags, at the positions that have a target."""
    predictions, labels = logits.argmax(-1).view_as(targets).cpu(), targets.cpu()
    masks = labels != IGNORE
    return (
        [row[mask].tolist() for row, mask in zip(predictions, masks, strict=True)],
        [row[mask].tolist() for row, mask in zip(labels, masks, strict=True)],
    )


def entities(tags: list[str]) -> list[tuple[str, int, int]]:
    """Return the type, the first word and the last word of each entity in a sentence with these `tags`.

    The tags may follow IOB1, IOB2, IOBES or BILOU. An I- tag starts a new entity if there is none to continue. A
    tag that has no prefix and is not O, such as a part of speech, is an entity of one word.
    """
    found: list[tuple[str, int, int]] = []
    open_kind = None  # the type of the entity that the next word may continue
    for position, tag in enumerate(tags):
        place, kind = match.groups() if (match := ENTITY_TAG.fullmatch(tag)) else ("S", tag)
        if kind == open_kind and place in "IEL":
            found[-1] = (kind, found[-1][1], position)
        elif tag != "O":
            found.append((kind, position, position))
        open_kind = kind if place in "BI" else None
    return found
