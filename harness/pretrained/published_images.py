"""Finding out how a published model's images were prepared: their size, resizing and normalisation.

Each public function returns a dict of arguments for the `image_folder` dataset: `size`, `crop_fraction`,
`interpolation`, `squash`, `mean` and `std`. An argument that the publisher does not state is left out.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.config import images, targets
from harness.errors import Refusal, first_line
from harness.pretrained import hub


def of_spec(model: Mapping[str, Any], weights: str | None) -> dict[str, Any]:
    """Return the settings of the model that the config section `model` builds. `weights` is `init.weights`."""
    library = images.library_of(model)
    keys = ("name", "model_name", "pretrained_model_name_or_path")
    name = str(next((model[key] for key in keys if key in model), (model.get("_args_") or [""])[0]))
    if library == "torchvision":
        return _of_torchvision(name, model["weights"])
    if library == "transformers_dense":
        return _of_dense_model(name)
    if library == "transformers":
        settings = of_transformers(name)
    elif library == "timm":
        settings = _of_timm_name(name, model.get("revision"), weights)
    else:
        return {}
    if isinstance(size := model.get("img_size", model.get("image_size")), int):
        settings["size"] = size
    return settings


def of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in `config`, which is a `pretrained_cfg` of timm."""
    return {
        "size": (config.get("input_size") or [224])[-1],
        "crop_fraction": config.get("crop_pct") or 0.875,
        "interpolation": config.get("interpolation") or "bicubic",
        "squash": config.get("crop_mode") == "squash",
        **{key: list(config[key]) for key in ("mean", "std") if len(config.get(key) or ()) == 3},
    }


def _of_timm_name(name: str, revision: Any, weights: str | None) -> dict[str, Any]:
    import timm

    from harness.models import timm_zoo

    name, _ = targets.call_with_name_hints(lambda: timm_zoo.resolve(name, False, revision and str(revision)))
    folders: list[str | Path] = []
    # A config.json beside `init.weights` takes precedence over the settings that timm lists for the architecture.
    if weights and "://" not in weights:
        path = Path(hub.folder_of(weights) if hub.is_remote(weights) else weights)
        folders.append(path.parent if path.is_file() else path)
    if name.startswith("local-dir:"):
        folders.append(name.removeprefix("local-dir:"))
    for folder in folders:
        if "architecture" in (config := hub.config_in(folder)):
            return of_timm(config.get("pretrained_cfg", config))
    registered = timm.get_pretrained_cfg(name)
    return of_timm(registered.to_dict()) if registered else {}


def _of_torchvision(name: str, weights: str) -> dict[str, Any]:
    from torchvision import models

    try:
        transform = models.get_model_weights(name)[weights].transforms()
    except (ValueError, KeyError):  # building the model will say what is wrong
        return {}
    return {
        "size": transform.crop_size[0],
        "crop_fraction": transform.crop_size[0] / transform.resize_size[0],
        "squash": False,
        "interpolation": transform.interpolation.value,
        "mean": list(transform.mean),
        "std": list(transform.std),
    }


def _of_dense_model(name: str) -> dict[str, Any]:
    """Return the settings for transformers' detector or segmenter `name`.

    Such a model's outputs have to cover the whole image, so the image is squashed to size and not cropped.
    """
    file = Path(hub.folder_of(name), "preprocessor_config.json")
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if not config.get("do_normalize", True):
        return {"squash": True, "mean": [0.0] * 3, "std": [1.0] * 3}
    return {"squash": True} | {key: config.get(f"image_{key}") or images.DEFAULTS[key] for key in ("mean", "std")}


def of_transformers(name: str) -> dict[str, Any]:
    """Return the settings of the transformers model `name`, which is a hub name or a folder.

    Raises:
        Refusal: The model cannot be downloaded, or its image processor cannot be loaded.
    """
    import transformers

    folder = hub.folder_of(name)
    if "pretrained_cfg" in (config := hub.config_in(folder)):  # a timm model in transformers' wrapper
        return of_timm(config["pretrained_cfg"])
    if not any(Path(folder).glob("*processor_config.json")):
        return {"size": config["image_size"]} if isinstance(config.get("image_size"), int) else {}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot load the image processor of {name}: {first_line(error)}") from None
    return of_processor(processor)


def of_processor(processor: Any) -> dict[str, Any]:
    """Return the settings of `processor`, which is an image processor of transformers.

    Each class of processor interprets its config in its own way, so the settings are measured on test images.
    """
    import numpy as np
    from PIL import Image

    def process(pixels: Any) -> Any:
        return processor(Image.fromarray(pixels.astype("uint8")), return_tensors="pt")["pixel_values"][0]

    # A black and a white image show the normalisation.
    black, white = (process(np.full((64, 64, 3), level)).mean((1, 2)).double() for level in (0, 255))
    std = 1 / (white - black)

    # Two more images, twice as wide as high, show the crop. One goes from black to white horizontally, and the other
    # vertically. The range of brightness that is left after processing is the fraction of the width, or of the height,
    # that the processor has kept.
    ramps = np.meshgrid(np.linspace(0, 255, 1024), np.linspace(0, 255, 512))
    results = [(process(np.dstack([ramp.round()] * 3))[1].double() - black[1]) * std[1] for ramp in ramps]
    across, down = (float(result.max() - result.min()) for result in results)
    size = results[0].shape[-1]
    measured = min(1.0, size / max(1, round(size / (down * size / (size - 1)))))

    # The measurement is right to about a pixel, so prefer a nearby fraction that follows from the processor's config.
    candidates = [1.0, 0.875, getattr(processor, "crop_pct", None) or 1.0]
    sizes = getattr(processor, "size", None)
    for key in ("shortest_edge", "height"):
        side = sizes.get(key) if isinstance(sizes, dict) else getattr(sizes, key, None)
        if side and side >= size:
            candidates.append(size / side)
    nearest = min(candidates, key=lambda fraction: abs(fraction - measured))

    resample = getattr(processor, "resample", None)  # one of Pillow's numbers, or of torchvision's InterpolationModes
    interpolation = getattr(resample, "value", "bilinear")
    if isinstance(resample, int):
        interpolation = Image.Resampling(resample).name.lower()
    return {
        "mean": _rounded(-black * std),
        "std": _rounded(std),
        "size": size,
        "crop_fraction": nearest if abs(nearest - measured) < 0.04 else measured,
        "interpolation": interpolation,
        "squash": across > 0.75 * down,
    }


def _rounded(values: Any) -> list[float]:
    return [round(value, 5) + 0.0 for value in values.tolist()]  # the addition turns -0.0 into 0.0
