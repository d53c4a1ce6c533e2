"""A folder that transformers or timm loads as the trained model. What they would not load so is refused."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import companions, conversions, description, foreign, matching
from harness.checkpoint.lazy import Derived
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.source import Source
from harness.checkpoint.writing import converted, write_weights
from harness.errors import Refusal, first_line
from harness.files import write_json

_AS_A_FILE = "Name a file, such as model.safetensors, and load that into your own class."
_PROBLEMS = {"MultiLabel": "multi_label_classification", "Regression": "regression"}


def write(
    source: Source, aliases: Mapping[str, str], manifest: Manifest, folder: Path, dtype: torch.dtype | None
) -> list[str]:
    """`aliases` has the other keys of the source's tied tensors. Returns remarks."""
    if "timm" in manifest.get("published", {}):
        return _write_for_timm(source, aliases, manifest, folder, dtype)
    if manifest.get("transformers_config") is None:
        raise Refusal("only a transformers model or a timm model exports to a folder.", _AS_A_FILE)
    config, remarks = _labelled(manifest), []
    if models := description.skeletons(manifest | {"transformers_config": config}):
        model, fitted, unties = _fitting(models, source, aliases)
        # Other programs go by the config alone. But in T5 and its kin, this setting also scales the outputs.
        if unties and not model.config.is_encoder_decoder:
            config["tie_word_embeddings"] = False
            model, fitted, _ = _fitting(
                description.skeletons(manifest | {"transformers_config": config}), source, aliases
            )
        source = fitted
        write_weights(conversions.as_saved(source, model), folder, dtype)
        _require_same(
            conversions.as_loaded(foreign.open_weights(str(folder)), model, model.state_dict()), source, dtype
        )
        config |= {"architectures": [type(model).__name__]}
        if manifest.get("published", {}).get("has_own_forward"):
            remarks.append(f"Your class has a forward of its own, which {type(model).__name__} will not run.")
    elif manifest.get("published", {"has_own_forward": True}).get("has_own_forward"):
        write_weights(source, folder, dtype)
        remarks.append(
            "transformers has no such model of its own, so load the folder with your class's from_pretrained."
        )
    else:
        raise Refusal(f"this version of transformers has no {config.get('model_type')} model.", _AS_A_FILE)
    config["dtype"] = str(dtype or torch.float32).removeprefix("torch.")
    if models:  # transformers has a spelling of its own for infinity, which some configs hold
        models[0].config.from_dict(config).to_json_file(folder / "config.json")
    else:
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return remarks + companions.write(manifest, folder)


def _labelled(manifest: Manifest) -> dict[str, Any]:
    """The config with the classes' names, and with what a pipeline needs to read the outputs."""
    config = dict(manifest["transformers_config"])
    if classes := manifest.get("classes"):
        width = len(config.get("id2label") or classes)
        names = [*classes, *(f"LABEL_{it}" for it in range(len(classes), width))][:width]
        config |= {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
        config |= {"label_names": names} if "label_names" in config else {}
    task = manifest.get("config", {}).get("task", {})
    kind = str(task.get("_target_", task.get("_object_")))
    if kind.startswith("harness.") and (problem := _PROBLEMS.get(kind.rpartition(".")[2])):
        config["problem_type"] = problem
    return config


def _fitting(models: list[Any], source: Source, aliases: Mapping[str, str]) -> tuple[Any, Source, bool]:
    """The first of the models that has just these tensors; those to write; and whether it ties some that differ.

    `from_pretrained` unties those, if both are in the file.
    """
    refusals, keys = [], {key: key for key in source.shapes} | dict(aliases)
    for model in models:
        state, ties = model.state_dict(keep_vars=True), getattr(model, "all_tied_weights_keys", None) or {}
        first = {id(it): name for name, it in reversed(state.items()) if name not in ties}
        own = {name: first.get(id(it), name) for name, it in state.items()}
        apart = [
            name
            for name, other in own.items()
            if keys.get(name, "") != keys.get(other, "")
            and {name, other} <= keys.keys()
            and not torch.equal(source.tensor(keys[name]), source.tensor(keys[other]))
        ]
        own |= {name: name for name in apart}
        match = matching.pair(
            {name: it.shape for name, it in state.items() if own[name] == name}, own, source.shapes, keys
        )
        try:
            where = f"transformers would not load the trained model: as a {type(model).__name__}, it"
            match.require(where, [], [], _AS_A_FILE)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        return model, Derived(source, {name: found[0] for name, found in match.keys.items()}), bool(apart)
    raise refusals[0]


def _require_same(loaded: Source, source: Source, dtype: torch.dtype | None) -> None:
    """The files are read back through transformers' conversions, a tensor at a time."""
    for key in source.shapes:
        expected = converted(source, key, dtype)
        if key not in loaded.shapes or not torch.equal(
            loaded.tensor(key).to(expected.dtype).nan_to_num(), expected.nan_to_num()
        ):
            raise Refusal(f"transformers would not get {key} back from the files that it writes.", _AS_A_FILE)


def _write_for_timm(
    source: Source, aliases: Mapping[str, str], manifest: Manifest, folder: Path, dtype: torch.dtype | None
) -> list[str]:
    import timm

    config = dict(manifest["published"]["timm"])
    settings = dict(config["pretrained_cfg"], num_classes=config["num_classes"])
    if image := manifest.get("preparation", {}).get("image"):
        settings = {key: it for key, it in settings.items() if not key.startswith("test_")}
        settings |= {key: image[key] for key in ("mean", "std", "interpolation")} | {"crop_pct": image["crop_fraction"]}
        settings |= {
            "input_size": [3, image["size"], image["size"]],
            "crop_mode": "squash" if image["squash"] else "center",
        }
    labels = {"label_names": manifest["classes"]} if manifest.get("classes") else {}
    write_json(folder / "config.json", config | {"pretrained_cfg": settings} | labels)
    try:
        with torch.device("meta"):
            state = timm.create_model(f"local-dir:{folder}").state_dict()
    except Exception as error:
        raise Refusal(f"timm could not build the trained model: {first_line(error)}.", _AS_A_FILE) from None
    keys = {key: key for key in source.shapes} | dict(aliases)
    match = matching.pair({name: it.shape for name, it in state.items()}, {}, source.shapes, keys)
    match.require(f"timm would not load the trained model: as a {config['architecture']}, it", [], [], _AS_A_FILE)
    write_weights(Derived(source, keys), folder, dtype, may_split=False)
    return ['Load it with timm.create_model("local-dir:FOLDER", pretrained=True).']
