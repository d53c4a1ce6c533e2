"""The settings that follow the model or the data unless they are set, and stay as they were in a run that goes on."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from harness.checkpoint import hub, published_images
from harness.checkpoint.description import unwrapped
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.register import SavedState, State
from harness.config import images, targets
from harness.config.schema import Config, Spec
from harness.init import heads

_ENTRY = "conventions"  # a manifest that lacks it is of a release in which nothing followed the model
# By `_target_`: the arguments, with the values that they had in that release.
_FIRST_RELEASE: dict[str, dict[str, Any]] = {
    **dict.fromkeys(images.TARGETS, images.USUAL | images.USUAL_RESIZING | {"pixel_range": "type"}),
    "harness.data.text.text": {"bos": False, "split_by": "position", "encoding": "utf-8,cp1252"},
    "harness.data.text_table.text_table": {"split_by": "position", "encoding": "utf-8,cp1252", "odd_labels": "keep"},
}
_FIRST_RELEASE[images.TARGET] = _FIRST_RELEASE[images.TARGET] | {"split_by": "position", "resize_with": "pillow"}


def settled(config: Config, stored: Manifest | None) -> Config:
    """The config with those settings filled in. It pins the hub's revisions too, so call it before building."""
    name, revision = config.model.get("name"), config.model.get("revision")
    is_ours = str(config.model.get("_target_")).startswith("harness.models.")
    hub.pin((stored or {}).get("revisions", {}) | ({name: str(revision)} if is_ours and name and revision else {}))
    of_model = cache(lambda: published_images.of_spec(config.model, config.init.weights))
    before, data = (stored or {}).get("config", {}).get("data", {}), dict(config.data)
    for key in ("train", "val", "test"):
        if key in data:
            data[key] = _filled(data[key], [before.get(it) for it in (key, "val", "train")], stored, of_model)
    if isinstance(sets := data.get("val_sets"), dict):
        earlier = [before.get("val"), before.get("train")]
        data["val_sets"] = {
            key: _filled(it, [(before.get("val_sets") or {}).get(key), *earlier], stored, of_model)
            for key, it in sets.items()
        }
    for key, split, argument in [
        ("val_size", "val", "size"),
        *((it, "train", own) for it, own in images.AUTO_KEYS.items()),
    ]:
        if data.get(key) == "auto" and targets.is_spec(data.get(split)):
            data[key] = data[split].get(argument)
    return dataclasses.replace(config, data=data)


def _filled(spec: Any, earlier: list[Any], stored: Manifest | None, of_model: Callable[[], dict[str, Any]]) -> Any:
    """Each open argument from the first of: the stored run, its release, the model, and what is usual."""
    if not targets.is_spec(spec) or spec["_target_"] not in _FIRST_RELEASE:
        return spec
    target, values = spec["_target_"], dict(spec)
    before: Spec = next((it for it in earlier if targets.is_spec(it) and it["_target_"] == target), {})
    for key in (key for key in _FIRST_RELEASE[target] if spec.get(key) in (None, "auto")):
        if before.get(key) not in (None, "auto"):
            values[key] = before[key]
        elif stored and _ENTRY not in stored:
            values[key] = _FIRST_RELEASE[target][key]
        elif key == "pixel_range":
            values |= {key: value} if (value := (stored or {}).get("preparation", {}).get(key)) else {}
        elif target in images.TARGETS and (value := of_model().get(key, images.USUAL.get(key))) is not None:
            values[key] = value
    return values


def is_newly_stated(key: str, old: Any, new: Any, stored: Manifest) -> bool:
    """Whether a config differs from a stored one here only in that it now says what that run did."""
    last = key.rpartition(".")[2]
    if not key.startswith("data.") or old is not None:
        return False
    if last == "split_seed" or ".pixel_range." in key:  # the default of a text; and the range that the run had inferred
        return (
            new == 0 if last == "split_seed" else new == stored.get("preparation", {}).get("pixel_range", {}).get(last)
        )
    return _ENTRY not in stored and any(last in it and it[last] == new for it in _FIRST_RELEASE.values())


def notes_on(own: dict[str, Any], model: nn.Module, config: Config, stored: Manifest | None) -> list[str]:
    """Where a dataset with this `preparation` differs from the model or the stored run, beyond the config's reach."""
    notes = []
    if own.get("bos") and stored and _ENTRY not in stored and not targets.is_spec(config.data.get("train")):
        notes.append("this run began with NO BOS token before its texts, and now has one; to keep that, pass bos=False")
    if own.get("split_by") and stored and _ENTRY not in stored and not targets.is_spec(config.data.get("train")):
        notes.append(
            "this run began with ANOTHER validation split than it has now; to keep it, pass split_by='position'"
        )
    settings = getattr(unwrapped(model), "pretrained_cfg", None)
    if "image" in own and isinstance(settings, dict):
        wanted = published_images.of_timm(settings)
        if not images.library_of(config.model) and any(
            wanted.get(key, it) != it for key, it in own["image"].items() if key in ("mean", "std")
        ):
            notes.append(
                f"the model was published for images with mean {wanted['mean']} and std {wanted['std']}, but the data "
                f"has {own['image']['mean']} and {own['image']['std']}; set data.mean and data.std, or use model=timm"
            )
    return notes


def keep_padding(model: nn.Module, stored: Manifest) -> None:
    """Give a classifier the padding token that it had in the stored run."""
    heads.follow_padding(model, (stored.get("transformers_config") or {}).get("pad_token_id"))


class Conventions:
    """The entry of the register that says so. A run that began without its model's auxiliary loss goes on without."""

    def __init__(self, task: Any, model: nn.Module) -> None:
        self._task, self._model = task, model

    def state_dict(self) -> State:
        """Whether that loss is left out for that reason."""
        return State(info={"omits_aux_loss": getattr(self._task, "began_without_aux_loss", False)})

    def load_state_dict(self, saved: SavedState) -> None:
        """Tell a built-in task, and the model."""
        keep_padding(self._model, saved.manifest)
        if hasattr(self._task, "began_without_aux_loss"):
            self._task.began_without_aux_loss = saved.info is None or saved.info["omits_aux_loss"]
