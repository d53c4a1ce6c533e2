"""`auto` in the image settings, where no published model is there to give the value."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from harness.config import images
from harness.config.parse import flatten

# The keys of the shipped data configs that the first release lacked.
_ADDED = (*images.USUAL_RESIZING, "bos", "split_by", "pixel_range", "odd_labels")


def fill(composed: DictConfig) -> None:
    """Put the usual values in its place; also where a key of the user's own refers to it, and so needs a number."""
    raw: Any = OmegaConf.to_container(composed)
    data: dict[str, Any] = raw["data"] if isinstance(raw.get("data"), dict) else {}
    model: dict[str, Any] = raw["model"] if isinstance(raw.get("model"), dict) else {}
    ours = [f"data.{key}." for key, it in data.items() if isinstance(it, dict) and it.get("_target_") in images.TARGETS]
    others = " ".join(str(it) for key, it in flatten(raw).items() if not key.startswith((*ours, "data.val_size")))
    others = others.replace("data.val_size", "data.train_size")
    is_shipped = ours or all(key in data for key in (*images.AUTO_KEYS, "crop_fraction"))
    for key, argument in images.AUTO_KEYS.items() if is_shipped else ():
        if data.get(key) == "auto" and (not images.library_of(model) or f"data.{key}" in others):
            composed.data[key] = images.USUAL[argument]


def as_first_released(flat: dict[str, Any]) -> dict[str, Any]:
    """A config's dotted keys as that release composed them, so that a sweep still recognises its jobs."""
    kept = {}
    for key, value in flat.items():
        section, last = key.partition(".")[0], key.rpartition(".")[2]
        if value == "auto" and key.removeprefix("data.") in images.AUTO_KEYS and "data.crop_fraction" in flat:
            value = images.USUAL[images.AUTO_KEYS[last]]
        is_shipped = str(flat.get(f"{'data.train' if section == 'data' else section}._target_")).startswith("harness.")
        is_added = (section == "data" and last in _ADDED) or key == "model.revision"
        if last == "split_seed" and flat.get("data.train._target_") == "harness.data.text.text":
            is_added, value = True, value or None
        if not (is_shipped and is_added and value in (None, f"${{data.{last}}}")):
            kept[key] = value
    return kept
