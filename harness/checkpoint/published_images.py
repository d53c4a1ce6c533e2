"""How a published model's images were prepared: their size, resizing and normalisation."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.checkpoint import hub
from harness.config import images, targets
from harness.errors import Refusal, first_line

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}  # Pillow's numbers


def of_spec(model: Mapping[str, Any], weights: str | None) -> dict[str, Any]:
    """As arguments of `image_folder`. `weights` is init.weights. Empty if the model does not say."""
    library = images.library_of(model)
    keys = ("name", "model_name", "pretrained_model_name_or_path")
    name = str(next((model[key] for key in keys if key in model), (model.get("_args_") or [""])[0]))
    if library == "torchvision":
        return _of_torchvision(name, model["weights"])
    if library == "transformers":
        found = of_transformers(name)
    elif library == "timm":
        found = _of_timm_name(name, model.get("revision"), weights)
    else:
        return {}
    size = model.get("img_size", model.get("image_size"))
    return found | ({"size": size} if isinstance(size, int) else {})


def of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a `pretrained_cfg`."""
    found = {"size": (config.get("input_size") or [224])[-1], "crop_fraction": config.get("crop_pct") or 0.875}
    found |= {"interpolation": config.get("interpolation") or "bicubic", "squash": config.get("crop_mode") == "squash"}
    return found | {key: list(config[key]) for key in ("mean", "std") if len(config.get(key) or ()) == 3}


def _of_timm_name(name: str, revision: Any, weights: str | None) -> dict[str, Any]:
    import timm

    from harness.models import timm_zoo

    name, _ = targets.naming_choices(lambda: timm_zoo.resolve(name, False, revision and str(revision)))
    folders = [name.removeprefix("local-dir:")] if name.startswith("local-dir:") else []
    if weights and "://" not in weights:  # other weights for the same architecture come with their own settings
        folders.insert(
            0,
            hub.folder_of(weights)
            if hub.is_remote(weights)
            else str(Path(weights).parent if Path(weights).is_file() else weights),
        )
    for folder in folders:
        if "architecture" in (config := _config_in(folder)):
            return of_timm(config.get("pretrained_cfg", config))
    known = timm.get_pretrained_cfg(name)
    return of_timm(known.to_dict()) if known else {}


def _of_torchvision(name: str, weights: str) -> dict[str, Any]:
    from torchvision import models

    try:
        steps = models.get_model_weights(name)[weights].transforms()
    except (ValueError, KeyError):  # building the model says what is wrong
        return {}
    found = {"size": steps.crop_size[0], "crop_fraction": steps.crop_size[0] / steps.resize_size[0], "squash": False}
    return found | {"interpolation": steps.interpolation.value, "mean": list(steps.mean), "std": list(steps.std)}


def of_transformers(name: str) -> dict[str, Any]:
    """From a hub name's or a folder's image processor."""
    import transformers

    folder = hub.folder_of(name)
    if "pretrained_cfg" in (config := _config_in(folder)):
        return of_timm(config["pretrained_cfg"])
    if not any(Path(folder).glob("*processor_config.json")):
        return {"size": config["image_size"]} if isinstance(config.get("image_size"), int) else {}
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot load the image processor of {name}: {first_line(error)}") from None
    return of_processor(processor)


def of_processor(processor: Any) -> dict[str, Any]:
    """From one of transformers' image processors. Each class reads its settings in its own way, so it is tried out."""
    import numpy as np
    from PIL import Image

    def run(pixels: Any, **options: bool) -> Any:
        return processor(Image.fromarray(pixels.astype("uint8")), return_tensors="pt", **options)["pixel_values"][0]

    black, white = (run(np.full((64, 64, 3), level)).mean((1, 2)).double() for level in (0, 255))
    std = 1 / (white - black)
    found: dict[str, Any] = {"mean": _rounded(-black * std), "std": _rounded(std)}
    # In an image twice as wide as high, whose brightness rises across and down, the result shows what is cut off.
    ramps = np.stack(np.meshgrid(np.linspace(0, 255, 1024), np.linspace(0, 255, 512)), axis=2).round()
    seen = [(run(ramps[..., [at] * 3])[1].double() - black[1]) * std[1] for at in (0, 1)]
    size, across, down = seen[0].shape[-1], *(float(it.max() - it.min()) for it in seen)
    fraction = min(1.0, size / max(1, round(size / (down * size / (size - 1)))))
    # That is right to about a pixel. Of the values that the settings allow, the nearest is the true one.
    sides = [it for key in ("shortest_edge", "height") if (it := _side(getattr(processor, "size", None), key))]
    known = [1.0, 0.875, getattr(processor, "crop_pct", None) or 1.0, *(size / it for it in sides if it >= size)]
    nearest = min(known, key=lambda it: abs(it - fraction))
    found |= {"size": size, "crop_fraction": nearest if abs(nearest - fraction) < 0.04 else fraction}
    resample = getattr(processor, "resample", 2)
    interpolation = _INTERPOLATIONS.get(resample) or getattr(resample, "value", "bilinear")
    return found | {"interpolation": interpolation, "squash": across > 0.75 * down}


def _side(size: Any, key: str) -> int | None:
    return size.get(key) if isinstance(size, dict) else getattr(size, key, None)


def _rounded(values: Any) -> list[float]:
    return [round(it, 5) + 0.0 for it in values.tolist()]


def _config_in(folder: str) -> dict[str, Any]:
    try:
        return json.loads(Path(folder, "config.json").read_bytes())
    except (OSError, ValueError):
        return {}
