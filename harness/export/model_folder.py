"""Exporting a model as a folder for transformers or timm.

The tensors are first compared with those of the library's own model class, which is built on the meta device. The
export is refused if the library would not load the folder as the model that was trained.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.format.source import TensorSource
from harness.errors import Refusal, first_line
from harness.export import hf_assets
from harness.export.tensor_files import cast, write_weights
from harness.files import write_json
from harness.pretrained import conversions, description, load_pretrained, matching
from harness.pretrained.lazy_tensors import DerivedSource

_AS_A_FILE = "Name a file, such as model.safetensors, and load that into your own class."
# The `problem_type` of each built-in task, for a manifest that does not record one.
_PROBLEM_TYPES = {"MultiLabel": "multi_label_classification", "Regression": "regression"}


def write(
    source: TensorSource, aliases: Mapping[str, str], manifest: Manifest, folder: Path, dtype: torch.dtype | None
) -> list[str]:
    """Write the weights, the config and the assets of a model. Return remarks for the user.

    Args:
        source: The model's state dict, with each tied tensor under one key.
        aliases: Maps each further key of a tied tensor to that tensor's key in `source`.
        manifest: The checkpoint's manifest.
        folder: The folder to write to.
        dtype: The dtype of the floating-point tensors. None keeps the stored one.

    Raises:
        Refusal: The model is from neither library, or its library would not load it as it was trained.
    """
    # Maps every key of the state dict to the key under which `source` holds that tensor. The two differ only for a tied
    # tensor, as in {"lm_head.weight": "embed.weight"}.
    keys = {key: key for key in source.shapes} | dict(aliases)
    published = manifest.get("published", {})
    if "timm" in published:
        return _write_for_timm(source, keys, manifest, folder, dtype)
    if manifest.get("transformers_config") is None:
        raise Refusal("only a transformers model or a timm model exports to a folder.", _AS_A_FILE)
    config, remarks = _config_for_pipelines(manifest), []
    manifest_with_config = manifest | {"transformers_config": config}
    dtype_name = str(dtype or torch.float32).removeprefix("torch.")
    if candidates := description.skeletons(manifest_with_config):
        model, tensors, is_untied = _first_that_fits(candidates, source, keys)
        # `is_untied` means that the config ties two weights which have different values in the checkpoint. Other
        # programs would tie them again, since they go by the config alone, so the config is corrected. That of an
        # encoder-decoder such as T5 is left alone, since its `tie_word_embeddings` also scales the decoder's output.
        if is_untied and not model.config.is_encoder_decoder:
            config["tie_word_embeddings"] = False
            model, tensors, _ = _first_that_fits(description.skeletons(manifest_with_config), source, keys)
        write_weights(conversions.as_saved(tensors, model), folder, dtype)
        _require_round_trip(folder, model, tensors, dtype)
        # Let transformers write the config. Some configs hold an infinity, which transformers encodes in its own way.
        config |= {"architectures": [type(model).__name__], "dtype": dtype_name}
        model.config.from_dict(config).to_json_file(folder / "config.json")
        if published.get("has_own_forward"):
            remarks.append(f"Your class has a forward of its own, which {type(model).__name__} will not run.")
    elif "published" not in manifest or published.get("has_own_forward"):
        write_weights(source, folder, dtype)
        (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype_name}, indent=2), encoding="utf-8")
        remarks.append(
            "transformers has no such model of its own, so load the folder with your class's from_pretrained."
        )
    else:
        raise Refusal(f"this version of transformers has no {config.get('model_type')} model.", _AS_A_FILE)
    return remarks + hf_assets.write(manifest, folder)


def _config_for_pipelines(manifest: Manifest) -> dict[str, Any]:
    """Return the model's config with the classes' names and the problem type, which transformers' pipelines need."""
    config = dict(manifest["transformers_config"])
    if classes := manifest.get("classes"):
        width = len(config.get("id2label") or classes)
        names = [*classes[:width], *(f"LABEL_{index}" for index in range(len(classes), width))]
        config["id2label"] = dict(enumerate(names))
        config["label2id"] = {name: index for index, name in enumerate(names)}
        if "label_names" in config:
            config["label_names"] = names
    problem = (manifest.get("conventions") or {}).get("problem_type")
    task = manifest.get("config", {}).get("task", {})
    task_class = str(task.get("_target_", task.get("_object_")))
    if not problem and task_class.startswith("harness."):
        problem = _PROBLEM_TYPES.get(task_class.rpartition(".")[2])
    # A pipeline assumes single-label classification if the config has no `problem_type`. So
    # "single_label_classification" is written only to overwrite a `problem_type` that the config already has.
    if problem and (problem != "single_label_classification" or config.get("problem_type")):
        config["problem_type"] = problem
    # `task_specific_params` has the prompt prefix and the output lengths for the tasks of the pretrained model, such as
    # T5's "summarize: ". It is dropped, or a pipeline would apply those settings to the fine-tuned model.
    config.pop("task_specific_params", None)
    return config


def _first_that_fits(
    models: list[Any], source: TensorSource, keys: Mapping[str, str]
) -> tuple[Any, TensorSource, bool]:
    """Choose the first of the `models` that has exactly the tensors of `source`.

    A model may tie two tensors whose values differ in `source`. Both tensors are then written, and `from_pretrained`
    unties them when it loads the folder.

    Returns:
        The model, the tensors to write, and whether `source` has different values for tensors that the model ties.
    """
    refusals = []
    for model in models:
        state = model.state_dict(keep_vars=True)
        copies = getattr(model, "all_tied_weights_keys", None) or {}  # the names that transformers does not save
        main_names = {id(tensor): name for name, tensor in reversed(state.items()) if name not in copies}
        saved_as = {name: main_names.get(id(tensor), name) for name, tensor in state.items()}
        untied = [
            name
            for name, main in saved_as.items()
            if name in keys
            and main in keys
            and keys[name] != keys[main]
            and not torch.equal(source.tensor(keys[name]), source.tensor(keys[main]))
        ]
        saved_as |= {name: name for name in untied}
        shapes = {name: tensor.shape for name, tensor in state.items() if saved_as[name] == name}
        match = matching.pair(shapes, saved_as, source.shapes, keys)
        try:
            match.require(f"transformers would build a {type(model).__name__}, and the checkpoint", _AS_A_FILE)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        return model, DerivedSource(source, {name: found[0] for name, found in match.keys.items()}), bool(untied)
    raise refusals[0]


def _require_round_trip(folder: Path, model: Any, source: TensorSource, dtype: torch.dtype | None) -> None:
    """Load the written files as transformers would, and refuse them unless the tensors equal those of `source`."""
    loaded = conversions.as_loaded(load_pretrained.open_weights(str(folder)), model, model.state_dict())
    for key in source.shapes:
        expected = cast(key, source.tensor(key), dtype).nan_to_num()
        if key not in loaded.shapes or not torch.equal(loaded.tensor(key).to(expected.dtype).nan_to_num(), expected):
            raise Refusal(f"transformers would not load {key} unchanged from the exported files.", _AS_A_FILE)


def _write_for_timm(
    source: TensorSource, keys: Mapping[str, str], manifest: Manifest, folder: Path, dtype: torch.dtype | None
) -> list[str]:
    """Write a folder in the layout of timm's hub models, with the run's image settings in its `pretrained_cfg`."""
    import timm

    config = dict(manifest["published"]["timm"])
    settings = dict(config["pretrained_cfg"], num_classes=config["num_classes"])
    if image := manifest.get("preparation", {}).get("image"):
        settings = {key: value for key, value in settings.items() if not key.startswith("test_")}
        settings |= {key: image[key] for key in ("mean", "std", "interpolation")}
        settings["crop_pct"] = image["crop_fraction"]
        settings["input_size"] = [3, image["size"], image["size"]]
        settings["crop_mode"] = "squash" if image["squash"] else "center"
    config["pretrained_cfg"] = settings
    if classes := manifest.get("classes"):
        config["label_names"] = classes
    write_json(folder / "config.json", config)
    try:
        with torch.device("meta"):
            state = timm.create_model(f"local-dir:{folder}").state_dict()
    except Exception as error:
        raise Refusal(f"timm could not build the trained model: {first_line(error)}.", _AS_A_FILE) from None
    match = matching.pair({name: tensor.shape for name, tensor in state.items()}, {}, source.shapes, keys)
    match.require(f"timm would build a {config['architecture']}, and the checkpoint", _AS_A_FILE)
    write_weights(DerivedSource(source, keys), folder, dtype, may_split=False)
    return ['Load it with timm.create_model("local-dir:FOLDER", pretrained=True).']
