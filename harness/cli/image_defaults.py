"""Replacing `auto` in the image settings with the usual values, where no published model will supply them."""

from omegaconf import DictConfig

from harness.cli.hydra_values import section, unresolved
from harness.config import images
from harness.config.parse import flatten


def fill(composed: DictConfig) -> None:
    """Replace `auto` in `data.train_size`, `data.mean` and `data.std` of `composed`, in place.

    With a published model, `auto` stays for the ranks to resolve, unless a setting outside the harness's own image
    datasets refers to it. Only those datasets understand `auto`.
    """
    raw = unresolved(composed)
    data = section(raw, "data")
    image_datasets = [f"data.{key}." for key in data if section(data, key).get("_target_") in images.TARGETS]
    if not image_datasets and not data.keys() >= {*images.AUTO_KEYS, "crop_fraction"}:
        return  # These keys belong to the user's own data config.
    others = " ".join(
        str(value) for key, value in flatten(raw).items() if not key.startswith((*image_datasets, "data.val_size"))
    )
    others = others.replace("data.val_size", "data.train_size")  # By default, the one refers to the other.
    for key, argument in images.AUTO_KEYS.items():
        if data.get(key) == "auto" and (not images.library_of(section(raw, "model")) or f"data.{key}" in others):
            composed.data[key] = images.DEFAULTS[argument]
