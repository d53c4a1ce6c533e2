"""The defaults of the image preprocessing settings, and which published models bring defaults of their own.

If the user leaves a setting at `auto` or null, and the model's library says how to prepare the model's input, the
setting takes the library's value.
"""

from collections.abc import Mapping
from typing import Any

# The arguments of `image_folder` for a model that has no preprocessing of its own.
DEFAULTS: dict[str, Any] = {"size": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
DEFAULT_RESIZING: dict[str, Any] = {"crop_fraction": 1.0, "interpolation": "bilinear", "squash": False}
# The keys under `data` that may be `auto`, each with the argument of `image_folder` that it sets.
AUTO_KEYS = {"train_size": "size", "mean": "mean", "std": "std"}
TARGET = "harness.data.image_folder.image_folder"
TARGETS = (  # the functions that take the preprocessing arguments
    TARGET,
    "harness.data.image_shards.image_table",
    "harness.data.image_shards.webdataset",
    "harness.data.mixture.mixture",
)
ANNOTATED_TARGETS = ("harness.data.coco.coco", "harness.data.mask_folder.mask_folder")  # images with boxes or masks
_LIBRARY_OF_TARGET = {
    "harness.models.hf.detector": "transformers_dense",
    "harness.models.hf.segmenter": "transformers_dense",
    "harness.models.timm_zoo.build": "timm",
    "timm.create_model": "timm",
    "timm.models.create_model": "timm",
    "harness.models.hf.image_classifier": "transformers",
    "transformers.AutoModelForImageClassification.from_pretrained": "transformers",
    "harness.models.torchvision_zoo.build": "torchvision",
}


def library_of(model: Mapping[str, Any]) -> str | None:
    """Return the library that builds the config section `model`, if the model has its own image preprocessing.

    For any other model, return None. In torchvision the preprocessing belongs to the pretrained weights, so a
    torchvision model without `weights` has no preprocessing.
    """
    library = _LIBRARY_OF_TARGET.get(model.get("_target_", ""))
    return None if library == "torchvision" and not model.get("weights") else library
