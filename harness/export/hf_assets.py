"""What an exported transformers model needs beside its weights: a tokenizer, generation settings, an image processor.

These *assets* are taken from the *source*, which is the published model that the run started from. The manifest's
`preparation` records how the run prepared its data. Where that differs from the source's way, the asset is changed to
match the run.
"""

import copy
import json
from pathlib import Path
from typing import Any

from harness.checkpoint.format.manifest import Manifest
from harness.config.parse import differences
from harness.errors import Refusal, first_line, listing
from harness.files import write_json
from harness.pretrained import generation, hub, published_images

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.*")
# `write_for_adapter` tells the user which keys of the model's config differ from the source's. It leaves out the keys
# that contain one of these words.
_IRRELEVANT_WORDS = (
    *("label", "problem_type", "architectures", "_name_or_path", "_version"),
    *("dtype", "use_cache", "dropout", "pdrop"),
)


def source_of(manifest: Manifest) -> str | None:
    """Return the source's hub name or folder, as the run's `manifest` records it, or None if it is unknown."""
    spec = manifest.get("config", {}).get("model", {})
    name = spec.get("name", spec.get("pretrained_model_name_or_path"))
    return manifest.get("published", {}).get("source") or (name if isinstance(name, str) else None)


def source_folder(manifest: Manifest) -> Path | None:
    """Return the local folder of the source that the run's `manifest` names, or None if it cannot be found."""
    return generation.folder_of(source_of(manifest))


def write(manifest: Manifest, folder: Path) -> list[str]:
    """Write the assets of the run with this `manifest` into `folder`. Return remarks on any that are left out."""
    remarks = []
    source = source_folder(manifest)
    if not source and (name := source_of(manifest)):
        remarks.append(f"{name} cannot be found, so its tokenizer and its other files are not included.")
    tokenizer = _tokenizer_name(manifest, source)
    if tokenizer is not None and tokenizer != "bytes":
        remarks += _write_tokenizer(tokenizer, manifest, folder)
    _write_generation_config(manifest, source, folder)
    image = manifest.get("preparation", {}).get("image")
    _write_image_processor(image, source, folder)
    if image and image.get("is_annotated") and not any(folder.glob("*processor_config.json")):
        remarks.append(
            f"There is NO image processor, since the model's source has none. The run resized its images to "
            f"{image['size']} pixels, and normalised them with mean {image['mean']} and std {image['std']}."
        )
    if image and image.get("is_annotated") and not image["squash"]:
        remarks.append("The run padded its images to a square. The image processor does NOT: pad them before it.")
    if manifest.get("config", {}).get("data", {}).get("val_transform"):
        remarks.append("The image processor does NOT include data.val_transform: apply that yourself.")
    return remarks


def write_for_adapter(manifest: Manifest, folder: Path) -> list[str]:
    """Write the assets into an adapter's `folder`, if the `manifest` is of a transformers model. Return remarks.

    peft will load the base model with the source's config, and not with the run's. So if the two configs differ, a
    remark lists the settings that the user has to pass.
    """
    if not manifest.get("transformers_config"):
        return []
    import transformers

    remarks = write(manifest, folder)
    try:
        published = transformers.AutoConfig.from_pretrained(hub.folder_of(source_of(manifest) or "?"))
        used = published.from_dict(copy.deepcopy(manifest["transformers_config"]))
    except (OSError, ValueError, Refusal):
        return remarks
    changed = differences(*(json.loads(config.to_json_string(use_diff=False)) for config in (published, used)))
    settings = [
        f"{key}={new!r}" for key, (_, new) in changed.items() if not any(word in key for word in _IRRELEVANT_WORDS)
    ]
    if settings:
        remarks.append(f"The run's model was NOT configured as its source is. Load the base with {listing(settings)}.")
    return remarks


def _tokenizer_name(manifest: Manifest, source: Path | None) -> str | None:
    """Return the name of the tokenizer that the run's data used.

    If the data used none, return the source's folder, provided that the folder holds a tokenizer's files.
    """
    data = manifest.get("config", {}).get("data", {})
    for section in (manifest.get("preparation"), data, data.get("train"), data.get("val")):
        if isinstance(section, dict) and isinstance(section.get("tokenizer"), str):
            return section["tokenizer"]
    return str(source) if source and any(any(source.glob(pattern)) for pattern in _TOKENIZER_FILES) else None


def _write_tokenizer(name: str, manifest: Manifest, folder: Path) -> list[str]:
    """Write the tokenizer, with the run's chat template and padding. Return a remark if it cannot be loaded."""
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(hub.folder_of(name))
    except (ImportError, OSError, ValueError, Refusal) as error:
        return [f"The tokenizer {name} is not included: {first_line(error)}"]
    preparation = manifest.get("preparation", {})
    tokenizer.chat_template = preparation.get("chat_template") or tokenizer.chat_template
    if side := preparation.get("padding_side"):
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
    if (
        tokenizer.pad_token is None
        and manifest["transformers_config"].get("pad_token_id", -1) == tokenizer.eos_token_id
    ):
        tokenizer.pad_token = tokenizer.eos_token  # The run padded with the end token.
    tokenizer.save_pretrained(folder)
    return []


def _write_generation_config(manifest: Manifest, source: Path | None, folder: Path) -> None:
    """Write the generation settings that the run has used, or would have used if it had generated text."""
    settings = manifest.get("published", {}).get("generation_config")
    is_default = settings is None or settings.get("_from_model_config")
    if is_default and source and (source / "generation_config.json").exists():
        settings = json.loads((source / "generation_config.json").read_bytes()) | (settings or {})
    if settings is None:
        return
    given = (manifest.get("conventions") or {}).get("generate")
    changes = generation.overrides(settings, source, manifest.get("preparation", {}), given)
    # If `_from_model_config` stayed, transformers would replace these settings with those of config.json.
    settings = settings | changes | {"_from_model_config": None}
    write_json(folder / "generation_config.json", {key: value for key, value in settings.items() if value is not None})


def _write_image_processor(image: dict[str, Any] | None, source: Path | None, folder: Path) -> None:
    """Write the source's image processor, or a generic one if the run's `image` settings differ from the source's."""
    files = list(source.glob("*processor_config.json")) if source else []
    # MobileViT's processor turns RGB into BGR, but the run has trained on RGB.
    is_bgr = any(json.loads(file.read_bytes()).get("do_flip_channel_order") for file in files)
    # The outputs of a detector or segmenter can be decoded only by the source's own class of processor. So keep that
    # class, and change its settings.
    if image and image.get("is_annotated"):
        changes = {"size": {"height": image["size"], "width": image["size"]}, "do_pad": False, "do_normalize": True}
        changes |= {"image_mean": image["mean"], "image_std": image["std"], "do_center_crop": False}
        changes |= {"do_flip_channel_order": False} if is_bgr else {}
        for file in files:
            write_json(folder / file.name, json.loads(file.read_bytes()) | changes)
        return
    if image is None or (files and not is_bgr and image == published_images.of_transformers(str(source))):
        for file in files:
            (folder / file.name).write_bytes(file.read_bytes())
        return
    from PIL import Image

    side = int(image["size"] / image["crop_fraction"] + 1e-6)
    settings = {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "resample": Image.Resampling[image["interpolation"].removesuffix("-exact").upper()].value,
        "size": {"height": side, "width": side} if image["squash"] else {"shortest_edge": side},
        "do_center_crop": True,
        "crop_size": {"height": image["size"], "width": image["size"]},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": image["mean"],
        "image_std": image["std"],
    }
    write_json(folder / "preprocessor_config.json", settings)
