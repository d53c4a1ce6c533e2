"""Replaces `auto` in the image settings with default values, unless a published model will supply the values."""

from omegaconf import DictConfig

from harness.cli.hydra_values import section, unresolved
from harness.config import images
from harness.config.parse import flatten


def fill(composed: DictConfig) -> None:
    """Replace `auto` in `data.train_size`, `data.mean` and `data.std` of `composed`, in place.

    A published model, such as one from timm, has its own preprocessing. With such a model, `auto` is kept, and the
    ranks later take the values from the model. But only the harness's image datasets understand `auto`. So if a setting
    outside those datasets refers to one of the three keys, as `model.size: ${data.train_size}` does, that key gets its
    default value even with a published model.
    """
    raw = unresolved(composed)
    data = section(raw, "data")
    image_datasets = [f"data.{key}." for key in data if section(data, key).get("_target_") in images.TARGETS]
    if not image_datasets and not data.keys() >= {*images.AUTO_KEYS, "crop_fraction"}:
        return  # The data config is the user's own, where `auto` may mean something else.
    others = " ".join(
        str(value) for key, value in flatten(raw).items() if not key.startswith((*image_datasets, "data.val_size"))
    )
    # By default `data.val_size` is `${data.train_size}`, so a reference to either counts for `data.train_size`.
    others = others.replace("data.val_size", "data.train_size")
    for key, argument in images.AUTO_KEYS.items():
        if data.get(key) == "auto" and (not images.library_of(section(raw, "model")) or f"data.{key}" in others):
            composed.data[key] = images.DEFAULTS[argument]
