"""What an exported model needs beside its weights: generation settings, a tokenizer, an image processor."""

import copy
import json
from pathlib import Path
from typing import Any

from harness.checkpoint import hub, published_images
from harness.checkpoint.manifest import Manifest
from harness.config.parse import differences
from harness.errors import Refusal, first_line, listing
from harness.files import write_json

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.*")
_OF_NO_EFFECT = (
    "label",
    "dtype",
    "architectures",
    "_name_or_path",
    "_version",
    "use_cache",
    "problem_type",
    "dropout",
    "pdrop",
)
_RESAMPLING = {"nearest": 0, "nearest-exact": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}


def source_of(manifest: Manifest) -> str | None:
    """The hub name or the folder that the model's config came from."""
    model = manifest.get("config", {}).get("model", {})
    named = model.get("name", model.get("pretrained_model_name_or_path"))
    return manifest.get("published", {}).get("source") or (named if isinstance(named, str) else None)


def write(manifest: Manifest, folder: Path) -> list[str]:
    """They are the source's, changed where the run prepared its data otherwise. Returns remarks."""
    preparation, remarks, own = manifest.get("preparation", {}), [], None
    if name := source_of(manifest):
        try:
            own = Path(hub.folder_of(name))
            own = own if own.is_dir() else None
        except Refusal:
            own = None
        remarks += [] if own else [f"Nothing is included from {name}, such as a tokenizer, as it cannot be found."]
    data = manifest.get("config", {}).get("data", {})
    specs = [it for it in (data, data.get("train"), data.get("val")) if isinstance(it, dict)]
    named = [preparation.get("tokenizer"), *(it.get("tokenizer") for it in specs)]
    tokenizer = next((it for it in named if isinstance(it, str)), None)
    if tokenizer is None and own and any(any(own.glob(it)) for it in _TOKENIZER_FILES):
        tokenizer = str(own)
    if tokenizer not in (None, "bytes"):
        remarks += _write_tokenizer(
            str(tokenizer), preparation.get("chat_template"), manifest["transformers_config"], folder
        )
    _write_generation_config(manifest, own, preparation.get("stop_tokens", []), folder)
    return remarks + _write_processor(own, preparation.get("image") or _image_settings_in(data), folder)


def _write_tokenizer(name: str, chat_template: str | None, config: dict[str, Any], folder: Path) -> list[str]:
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(hub.folder_of(name))
    except (ImportError, OSError, ValueError, Refusal) as error:
        return [f"The tokenizer {name} is not included: {first_line(error)}"]
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    if tokenizer.pad_token is None and config.get("pad_token_id", -1) == tokenizer.eos_token_id:
        tokenizer.pad_token = tokenizer.eos_token  # as the run padded
    tokenizer.save_pretrained(folder)
    return []


def _write_generation_config(manifest: Manifest, own: Path | None, stop_tokens: list[int], folder: Path) -> None:
    """With the tokens that the replies were trained to end with among those that stop it."""
    settings = manifest.get("published", {}).get("generation_config")
    if (settings is None or settings.get("_from_model_config")) and own and (own / "generation_config.json").exists():
        settings = json.loads((own / "generation_config.json").read_bytes()) | (settings or {})
    if settings is None:
        return
    ends = settings.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if more := [token for token in stop_tokens if token not in ends]:
        settings = settings | {"eos_token_id": [*ends, *more]}
    # With that flag, transformers would put the values of config.json in place of these.
    write_json(
        folder / "generation_config.json", {key: it for key, it in settings.items() if key != "_from_model_config"}
    )


def _image_settings_in(data: dict[str, Any]) -> dict[str, Any] | None:
    """For a checkpoint of the first release, which has only its config to say so."""
    spec = data.get("val")
    if isinstance(spec, dict) and str(spec.get("_target_")).endswith("image_folder.image_folder"):
        own = {key: spec[key] for key in ("size", "mean", "std")}
        return own | {"crop_fraction": 1.0, "interpolation": "bilinear", "squash": False}
    return None


def _write_processor(own: Path | None, image: dict[str, Any] | None, folder: Path) -> list[str]:
    """The source's own; or, where the run's images were prepared otherwise, a plain one that does as the run did."""
    files = list(own.glob("*processor_config.json")) if own else []
    if image is None or (files and image == published_images.of_transformers(str(own))):
        for file in files:
            (folder / file.name).write_bytes(file.read_bytes())
        return []
    side = int(image["size"] / image["crop_fraction"] + 1e-6)
    settings = {"image_processor_type": "BitImageProcessor", "do_convert_rgb": True}
    settings |= {"do_resize": True, "resample": _RESAMPLING[image["interpolation"]]}
    settings |= {"size": {"height": side, "width": side} if image["squash"] else {"shortest_edge": side}}
    settings |= {"do_center_crop": True, "crop_size": {"height": image["size"], "width": image["size"]}}
    settings |= {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
    write_json(folder / "preprocessor_config.json", settings | {"image_mean": image["mean"], "image_std": image["std"]})
    return []


def remarks_on_base(manifest: Manifest) -> list[str]:
    """For an adapter: where the run's model was configured otherwise than its source, which peft will load."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(hub.folder_of(source_of(manifest) or "?"))
        used = config.from_dict(copy.deepcopy(manifest["transformers_config"]))
    except (OSError, ValueError, Refusal):
        return []
    changed = differences(*(json.loads(it.to_json_string(use_diff=False)) for it in (config, used)))
    changed = {key: pair for key, pair in changed.items() if not any(word in key for word in _OF_NO_EFFECT)}
    settings = listing(f"{key}={new!r}" for key, (_, new) in changed.items())
    return [f"The run's model was NOT configured as its source is. Load the base with {settings}."] if changed else []
