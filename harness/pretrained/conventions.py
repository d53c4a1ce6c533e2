"""Settings that default to a published model's own conventions, such as the size and normalisation of its images.

A setting is *open* if the config gives it as null or `auto`. A new run fills in an open setting from the model. A run
that is resumed or evaluated keeps the value that it began with, which its checkpoint records.
"""

import dataclasses
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.state_registry import SavedState, State
from harness.config import images, targets
from harness.config.schema import Config, Spec
from harness.engines.tree import model_of
from harness.errors import Refusal
from harness.pretrained import heads, hub, published_images
from harness.pretrained.description import unwrap_peft

_OPEN = (None, "auto")
# By `_target_`: the arguments of a dataset that may be left open.
_OPEN_ARGUMENTS: dict[str, list[str]] = {
    **{target: [*images.DEFAULTS, *images.DEFAULT_RESIZING, "pixel_range"] for target in images.TARGETS},
    **{target: ["mean", "std", "squash", "pixel_range"] for target in images.ANNOTATED_TARGETS},
    "harness.data.text.text": ["bos", "split_by"],
    "harness.data.text_table.text_table": ["split_by", "odd_labels"],
}
_OPEN_ARGUMENTS[images.TARGET] += ["split_by", "resize_with"]


def with_model_defaults(config: Config, stored: Manifest | None) -> Config:
    """Return `config` with its open settings filled in. `stored` is the manifest of the run's checkpoint, if any.

    This also calls `hub.pin` with the revisions of the run's hub models. So call it before building the model or the
    data.
    """
    stored = stored or {}
    revisions = dict(stored.get("revisions", {}))
    name, revision = config.model.get("name"), config.model.get("revision")
    if name and revision and str(config.model.get("_target_")).startswith("harness.models."):
        revisions[name] = str(revision)
    hub.pin(revisions)

    # This is computed only if a setting needs it, since it may download files.
    published = cache(lambda: published_images.of_spec(config.model, config.init.weights))
    stored_data = stored.get("config", {}).get("data", {})

    def fill(spec: Any, stored_spec: Any) -> Any:
        return _filled(spec, [stored_spec, stored_data.get("val"), stored_data.get("train")], stored, published)

    data = dict(config.data)
    data |= {split: fill(data[split], stored_data.get(split)) for split in ("train", "val", "test") if split in data}
    if isinstance(val_sets := data.get("val_sets"), dict):
        stored_sets = stored_data.get("val_sets") or {}
        data["val_sets"] = {key: fill(spec, stored_sets.get(key)) for key, spec in val_sets.items()}
    # The shipped configs copy some keys into the datasets' specs: for example, `data.val.size` is `${data.val_size}`.
    # Only the copies have been filled in so far. So if `data.val_size` is `auto`, give it the value of `data.val.size`.
    for split, arguments in (("val", {"val_size": "size"}), ("train", images.AUTO_KEYS)):
        for key, argument in arguments.items():
            if data.get(key) == "auto" and targets.is_spec(data.get(split)):
                data[key] = data[split].get(argument)
    return dataclasses.replace(config, data=data)


def _filled(spec: Any, stored_specs: list[Any], stored: Manifest, published: Callable[[], dict[str, Any]]) -> Any:
    """Return a dataset's spec with each open argument taken from the stored run, the model, or else the usual default.

    A *spec* is a dict with a `_target_` and its arguments. `published` returns the model's own image settings.
    The stored run's value comes from the first of the `stored_specs` that has the same `_target_` as `spec`.
    """
    if not targets.is_spec(spec) or spec["_target_"] not in _OPEN_ARGUMENTS:
        return spec
    target, filled = spec["_target_"], dict(spec)
    before: Spec = next((other for other in stored_specs if targets.is_spec(other) and other["_target_"] == target), {})
    for key in _OPEN_ARGUMENTS[target]:
        if spec.get(key) not in _OPEN:
            continue
        value = None
        if before.get(key) not in _OPEN:
            value = before[key]
        elif key == "pixel_range":  # the stored run has measured the range on its data
            value = stored.get("preparation", {}).get(key) or None
        elif target in images.TARGETS:
            value = published().get(key, images.DEFAULTS.get(key))
        elif target in images.ANNOTATED_TARGETS:
            value = published().get(key)
        if value is not None:
            filled[key] = value
    return filled


def check_preparation(
    preparation: dict[str, Any], model: nn.Module, config: Config, stored: Manifest | None
) -> list[str]:
    """Check the settings of a dataset that `with_model_defaults` could not fill in, and return notes.

    Args:
        preparation: The dataset's own description of how it prepares its samples.
        model: The built model. `with_model_defaults` sees only the config, so it misses a timm model that the user's
            code builds. For such a model, a note is returned if its published mean or std differs from the dataset's.
        config: The run's config.
        stored: The manifest of the checkpoint from which the run resumes, if any.

    Raises:
        Refusal: The dataset was passed as an object, and is split or tokenised differently than when the run began.
    """
    if stored and "data" not in stored and not targets.is_spec(config.data.get("train")):
        # The checkpoint has neither a fingerprint nor a spec of the dataset, so no other check would notice that the
        # dataset's settings have changed.
        for key in ("split_by", "bos"):
            before = stored.get("preparation", {}).get(key)
            if before is not None and preparation.get(key, before) != before:
                raise Refusal(
                    f"this run began with {key}={before!r}, but its dataset now has a different {key}.",
                    f"Build the dataset with {key}={before!r}.",
                )
    timm_config = getattr(unwrap_peft(model), "pretrained_cfg", None)
    if preparation.get("image") and isinstance(timm_config, dict) and not images.library_of(config.model):
        wanted, actual = published_images.of_timm(timm_config), preparation["image"]
        if any(key in wanted and key in actual and wanted[key] != actual[key] for key in ("mean", "std")):
            return [
                f"the model was published for images with mean {wanted['mean']} and std {wanted['std']}, but the data "
                f"has {actual['mean']} and {actual['std']}; set data.mean and data.std, or use model=timm"
            ]
    return []


def restore_pad_token(model: nn.Module, stored: Manifest) -> None:
    """Give the classifiers within `model` the padding token that they had in the run with the manifest `stored`."""
    heads.set_pad_token(model, stored.get("preparation", {}).get("pad_token"))
    heads.set_pad_token(model_of(model), (stored.get("transformers_config") or {}).get("pad_token_id"))


class Conventions:
    """An entry of a run's saved state, for the conventions of its `task` and its `model`.

    Saving records the task's settings that an export needs. Loading restores the model's padding token.
    """

    def __init__(self, task: Any, model: nn.Module) -> None:
        self._task, self._model = task, model

    def state_dict(self) -> State:
        """Return the task's `problem_type`, and its generation settings if it has any, for the manifest."""
        problem = getattr(self._task, "problem_type", None)
        info: dict[str, Any] = {"problem_type": problem if isinstance(problem, str) else None}
        if isinstance(settings := getattr(getattr(self._task, "generation", None), "settings", None), dict):
            info["generate"] = json.loads(json.dumps(settings, default=lambda _: None))
        return State(info=info)

    def load_state_dict(self, saved: SavedState) -> None:
        """Give the model the padding token of the run that wrote `saved`."""
        restore_pad_token(self._model, saved.manifest)
