"""The image settings that follow the model unless they are set. Does not import torch."""

from collections.abc import Mapping
from typing import Any

# By argument of `image_folder`: what holds for a model that says nothing, and held for all in the first release.
USUAL: dict[str, Any] = {"size": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
USUAL_RESIZING: dict[str, Any] = {"crop_fraction": 1.0, "interpolation": "bilinear", "squash": False}
AUTO_KEYS = {"train_size": "size", "mean": "mean", "std": "std"}  # under `data`, each with its argument
TARGET = "harness.data.image_folder.image_folder"
TARGETS = (  # all that take those arguments
    TARGET,
    "harness.data.image_shards.image_table",
    "harness.data.image_shards.webdataset",
    "harness.data.mixture.mixture",
)
_LIBRARIES = {
    "harness.models.timm_zoo.build": "timm",
    "timm.create_model": "timm",
    "timm.models.create_model": "timm",
    "harness.models.hf.image_classifier": "transformers",
    "transformers.AutoModelForImageClassification.from_pretrained": "transformers",
    "harness.models.torchvision_zoo.build": "torchvision",
}


def library_of(model: Mapping[str, Any]) -> str | None:
    """Who has published the model of this spec, if it is an image model that says how to prepare its input."""
    library = _LIBRARIES.get(model.get("_target_", ""))
    return None if library == "torchvision" and not model.get("weights") else library
