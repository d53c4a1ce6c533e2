"""Making a published classifier's head agree with the data: in the order of its classes, and in what is padding."""

from typing import Any

from torch import nn

from harness.checkpoint.conversions import is_transformers_model
from harness.checkpoint.description import unwrapped
from harness.checkpoint.lazy import Derived
from harness.config.parse import matches
from harness.errors import listing


def follow_classes(model: nn.Module, classes: list[str] | None) -> None:
    """Call before loading. If the file's head is for the same classes in another order, `reordered` will mend that."""
    hints = _hints(model)
    known, wanted = _plain(hints.get("labels")), _plain(classes)
    if known != wanted and sorted(known) == sorted(wanted) and len(set(known)) == len(known):
        layers = [(path, it) for path, it in model.named_modules() if isinstance(it, nn.Linear | nn.Conv2d)]
        heads = [path for path, it in layers if matches(path, hints.get("new", [])) and len(it.weight) == len(known)]
        hints["rows"] = {path: [known.index(it) for it in wanted] for path in heads[-1:]}


def reordered(source: Derived, hints: dict[str, Any]) -> Derived:
    """The weights, with the head's rows in the data's order."""
    rows = {f"{path}.{it}": order for path, order in hints.get("rows", {}).items() for it in ("weight", "bias")}
    moved = {name: source.tensor(name)[order] for name, order in rows.items() if name in source.shapes}
    return Derived(source.source, source.entries | moved) if moved else source


def notes_on_classes(model: nn.Module, classes: list[str] | None) -> list[str]:
    """For a run that starts from the model's own file, if that has a head of the right size for named classes."""
    hints = _hints(model)
    known = hints.get("labels") or []
    if hints.get("rows"):
        return [
            f"the published head is for {listing(known, 4)}; its outputs are put in the order of the data's classes"
        ]
    if classes and len(known) == len(classes) and _plain(known) != _plain(classes) and known[0] != "LABEL_0":
        return [
            f"the published head is for {listing(known, 4)}, and now stands for {listing(classes, 4)}, in that order"
        ]
    return []


def follow_padding(model: nn.Module, pad_token: int | None) -> None:
    """A decoder classifies a text at its last token that is not the config's padding, which must be the data's."""
    core = unwrapped(model)
    if pad_token is not None and is_transformers_model(core) and hasattr(core, "score"):
        core.config.pad_token_id = core.config.get_text_config().pad_token_id = pad_token


def _hints(model: nn.Module) -> dict[str, Any]:
    hints = getattr(model, "pretrained", None)
    return hints if isinstance(hints, dict) else {}


def _plain(names: list[str] | None) -> list[str]:
    return [str(name).strip().casefold() for name in names or ()]
