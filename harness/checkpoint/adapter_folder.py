"""The adapters of a run with `lora.rank`, as the folder that `peft.PeftModel.from_pretrained` loads."""

import re
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import companions, hub
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.stored_model import StoredModel
from harness.checkpoint.writing import in_type, write_safetensors
from harness.errors import Refusal, listing
from harness.files import write_json

_PREFIX = "base_model.model."
_TASKS = {"CausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}


def write(
    model: StoredModel, manifest: Manifest, folder: Path, dtype: torch.dtype | None, moved: str | None
) -> list[str]:
    """`moved` is where the base now is. Returns remarks."""
    try:
        import peft
    except ImportError:
        raise Refusal("an adapter's folder needs peft.", "Install the lora extra.") from None
    lora, adapters = manifest["lora"], model.adapter_tensors()
    targets = list(dict.fromkeys(name.partition(".lora_")[0] for name in adapters))
    whole = _saved_whole(model, lora, targets)
    state = {name.replace(".default", ""): it for name, it in adapters.items()}
    keys = [key for key in [*model.shapes, *model.aliases] if key.startswith(tuple(f"{it}." for it in whole))]
    state |= {key: model.unmerged(key) for key in keys}
    write_safetensors(
        {_PREFIX + key: in_type(key, it, dtype) for key, it in state.items()}, folder / "adapter_model.safetensors"
    )
    base, published, config = (
        lora["base"] or {},
        manifest.get("published", {}),
        manifest.get("transformers_config") or {},
    )
    name, kind = moved or base.get("source"), published.get("class") or ""
    task = next((it for ending, it in _TASKS.items() if kind.endswith(ending)), None)
    task = "SEQ_2_SEQ_LM" if config.get("is_encoder_decoder") and "generation_config" in published else task
    alpha = lora["scale"] * lora["rank"]
    settings = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=round(alpha) if abs(alpha - round(alpha)) < 1e-9 else alpha,
        lora_dropout=lora["dropout"],
        target_modules=_target_modules(model, targets),
        modules_to_save=whole or None,
        fan_in_fan_out=any(it in lora["transposed"] and f"{it}.lora_A.default.weight" in adapters for it in targets),
        task_type=task,
        base_model_name_or_path=name,
        revision=None if moved else base.get("revision"),
        inference_mode=True,
    )
    settings.save_pretrained(
        str(folder),
        auto_mapping_dict={"base_model_class": kind, "parent_library": "transformers"} if kind and not task else None,
    )
    remarks = companions.write(manifest, folder) + companions.remarks_on_base(manifest) if config else []
    if classes := manifest.get("classes"):
        write_json(folder / "labels.json", classes)
        remarks.append(
            f"Give the base a head of {len(classes)} classes before you load the adapter; labels.json names them."
        )
    if not name:
        remarks.append("No file holds the adapter's base. It is in the checkpoint, and in an export without --adapter.")
    elif Path(name, "manifest.json").exists():
        remarks.append(f"The adapter's base is the checkpoint {name}. Export that, and load the adapter onto it.")
    elif not hub.is_remote(name) and not Path(name, "config.json").exists():
        remarks.append(f"Load the adapter onto the model with the weights of {name}.")
    return remarks


def _target_modules(model: StoredModel, targets: list[str]) -> list[str] | str:
    """The shortest form that selects just these layers. peft takes every path that ends in a name of a list."""
    for names in (sorted({it.rpartition(".")[2] for it in targets}), targets):
        endings = tuple(f".{name}" for name in names)
        if {path for path in _modules(model) if f".{path}".endswith(endings)} == set(targets):
            return names
    return "|".join(map(re.escape, targets))


def _modules(model: StoredModel) -> set[str]:
    """The paths of those that hold tensors, at any depth."""
    return {key.rsplit(".", cut)[0] for key in [*model.shapes, *model.aliases] for cut in range(1, key.count(".") + 1)}


def _saved_whole(model: StoredModel, lora: dict[str, Any], targets: list[str]) -> list[str]:
    """peft's `modules_to_save`: the outermost modules that hold only what differs from the base."""
    keys = [*model.shapes, *model.aliases]
    differing = set(lora["differing"])

    def inside(path: str) -> list[str]:
        return [key for key in keys if key.startswith(f"{path}.")]

    def is_free(path: str) -> bool:
        return not any(f"{it}.".startswith(f"{path}.") for it in targets)

    modules: dict[str, None] = {}
    for key in sorted(differing):
        paths = [key.rsplit(".", cut)[0] for cut in range(key.count("."), 0, -1)]
        # peft cannot wrap a list of modules, whose children have numbers for names.
        fitting = [it for it in paths if is_free(it) and not inside(it)[0].removeprefix(f"{it}.")[0].isdigit()]
        path = next((it for it in fitting if set(inside(it)) <= differing), fitting[-1] if fitting else None)
        if path is None:
            raise Refusal(
                f"{key} differs from the base's, and peft's adapters have no place for it.", "Export without --adapter."
            )
        modules[path] = None
    # peft takes every module whose path ends in a listed name.
    matched = sorted(path for path in _modules(model) if path.endswith(tuple(modules)))
    if clashes := [path for path in matched if not is_free(path) or any(path.startswith(f"{it}.") for it in matched)]:
        raise Refusal(
            f"peft would take {listing(clashes, 3)} for a module that is saved whole.", "Export without --adapter."
        )
    return matched
