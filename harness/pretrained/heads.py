"""Making a published classifier agree with the data, on the order of the classes and on the padding token."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from harness.config.parse import matches
from harness.errors import listing
from harness.pretrained import hub
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import hints_of
from harness.pretrained.lazy_tensors import DerivedSource


def plan_class_order(model: nn.Module, classes: list[str] | None) -> None:
    """Plan to reorder the head of `model`, if the published head has the data's `classes` in another order.

    The plan is stored as `rows` in the model's hints (see `description.hints_of`), and `with_rows_reordered` applies it
    while the weights are loaded. So call this function before loading.
    """
    hints = hints_of(model)
    hints["classes"] = classes
    hints["rows"] = row_order(model, hints.get("labels"))


def row_order(model: nn.Module, labels: list[str] | None) -> dict[str, list[int]]:
    """Return `{path of the head: order of its rows}` for loading a head that was trained on `labels` into `model`.

    The result is empty unless `labels` are the classes that `plan_class_order` was given, in another order.
    """
    hints, rows = hints_of(model), {}
    published, wanted = _normalised(labels), _normalised(hints.get("classes"))
    if published != wanted and sorted(published) == sorted(wanted) and len(set(wanted)) == len(wanted):
        for path, layer in model.named_modules():  # the last layer that fits is the head
            is_new_layer = isinstance(layer, nn.Linear | nn.Conv2d) and matches(path, hints.get("new", []))
            if is_new_layer and layer.weight.shape[0] == len(wanted):
                rows = {path: [published.index(label) for label in wanted]}
    return rows


def labels_beside(path: Path) -> list[str] | None:
    """Return the class names in the config.json of transformers or timm that belongs to the weights at `path`."""
    config = hub.config_in(path if path.is_dir() else path.parent)
    with suppress(AttributeError, KeyError, TypeError):  # The file may be the user's own, with any content.
        by_number = config.get("id2label") or {}
        return [by_number[str(number)] for number in range(len(by_number))] or list(config["label_names"])
    return None


def with_rows_reordered(source: DerivedSource, hints: dict[str, Any]) -> DerivedSource:
    """Return the tensors of `source`, with the rows of the head in the order that the model's `hints` ask for."""
    rows = {f"{path}.{last}": order for path, order in hints.get("rows", {}).items() for last in ("weight", "bias")}
    return source.updated({name: source.tensor(name)[order] for name, order in rows.items() if name in source.shapes})


def notes_on_classes(model: nn.Module, classes: list[str] | None) -> list[str]:
    """Return a note if `model` reuses its published head, whose labels differ in name or order from `classes`.

    Call this only for a run that starts from the model's own published weights.
    """
    hints = hints_of(model)
    published = hints.get("labels") or []
    start = f"the published head is for {listing(published, 4)}"
    if hints.get("rows"):
        return [f"{start}; its outputs are put in the order of the data's classes"]
    # transformers calls a class LABEL_0 if the publisher has not named it.
    is_reused = classes and len(published) == len(classes) and published[0] != "LABEL_0"
    if is_reused and _normalised(published) != _normalised(classes):
        return [f"{start}; its outputs now stand for {listing(classes or [], 4)}, in that order"]
    return []


def set_pad_token(model: nn.Module, pad_token: int | None) -> None:
    """Write the data's `pad_token` into the config of each decoder with a classification head within `model`.

    Such a model classifies a text at its last token that is not padding, and reads the padding token from its config.
    """
    cores: Any = model.modules() if pad_token is not None else ()
    for core in cores:
        if is_transformers_model(core) and hasattr(core, "score"):
            core.config.pad_token_id = core.config.get_text_config().pad_token_id = pad_token


def _normalised(labels: list[str] | None) -> list[str]:
    return [str(label).strip().casefold() for label in labels or ()]
