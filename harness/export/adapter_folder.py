"""Exporting the adapters of a run with `lora.rank`, as the folder that `peft.PeftModel.from_pretrained` loads."""

import re
from pathlib import Path

import torch

from harness.checkpoint.format.manifest import Manifest
from harness.errors import Refusal, listing
from harness.export import hf_assets
from harness.export.tensor_files import cast, write_safetensors
from harness.files import write_json
from harness.pretrained import adapters, hub
from harness.pretrained.stored_model import StoredModel

PEFT_PREFIX = "base_model.model."  # a PeftModel puts this before the keys of the model that it wraps
# peft's `task_type`, by the ending of the model's class name.
_TASK_TYPES = {"CausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}
_TASK_TYPES |= {"TokenClassification": "TOKEN_CLS", "QuestionAnswering": "QUESTION_ANS"}


def write(
    model: StoredModel, manifest: Manifest, folder: Path, dtype: torch.dtype | None, moved_base: str | None
) -> list[str]:
    """Write the adapters, the modules that were trained in full, and peft's config. Return remarks for the user.

    Args:
        model: The checkpoint's model.
        manifest: The checkpoint's manifest.
        folder: The folder to write to.
        dtype: The dtype of the floating-point tensors. None keeps the stored one.
        moved_base: Where the base model's weights are now, if they have moved since the run.

    Raises:
        Refusal: peft is not installed, or its format cannot hold all that the run has changed.
    """
    peft = adapters.import_peft("an adapter's folder needs peft.")
    lora, factors = manifest["lora"], model.adapter_tensors()
    keys = [*model.shapes, *model.aliases]
    fused = {path: key for path, (key, _) in lora.get("fused", {}).items()}
    layers = list(dict.fromkeys(name.partition(".lora_")[0] for name in factors))
    targets = [path for path in layers if path not in fused]
    modules_to_save = _modules_to_save(keys, set(lora["differing"]), layers)
    state = {name.replace(".default", ""): values for name, values in factors.items()}
    state |= {key: model.unmerged(key) for key in keys if any(_is_inside(key, path) for path in modules_to_save)}
    state = {PEFT_PREFIX + key: cast(key, values, dtype) for key, values in state.items()}
    write_safetensors(state, folder / "adapter_model.safetensors")

    base, published = lora["base"] or {}, manifest.get("published", {})
    source = moved_base or base.get("source")
    class_name = published.get("class") or ""
    task_type = next((task for ending, task in _TASK_TYPES.items() if class_name.endswith(ending)), None)
    # With the task type SEQ_2_SEQ_LM, peft passes `input_ids` to the model, which Whisper does not take.
    is_text = not class_name.startswith("Whisper")
    if is_text and "generation_config" in published and manifest["transformers_config"].get("is_encoder_decoder"):
        task_type = "SEQ_2_SEQ_LM"
    alpha = lora["scale"] * lora["rank"]
    config = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=round(alpha) if abs(alpha - round(alpha)) < 1e-9 else alpha,
        lora_dropout=lora["dropout"],
        target_modules=_target_modules(keys, targets),
        target_parameters=sorted(fused.values()) or None,
        modules_to_save=modules_to_save or None,
        # peft needs this flag for linear layers that store their weight transposed, as GPT-2's do. `lora["transposed"]`
        # lists those layers, but also embeddings, which need no flag. The test for `lora_A` leaves the embeddings out.
        fan_in_fan_out=any(f"{path}.lora_A.default.weight" in factors for path in lora["transposed"]),
        task_type=task_type,
        base_model_name_or_path=source,
        revision=None if moved_base else base.get("revision"),
        inference_mode=True,
    )
    auto_mapping = {"base_model_class": class_name, "parent_library": "transformers"}
    config.save_pretrained(str(folder), auto_mapping_dict=auto_mapping if class_name and not task_type else None)

    remarks = hf_assets.write_for_adapter(manifest, folder)
    if classes := manifest.get("classes"):
        write_json(folder / "labels.json", classes)
        remarks.append(
            f"Give the base a head of {len(classes)} classes before you load the adapter; labels.json names them."
        )
    if not source:
        remarks.append("No file holds the adapter's base. It is in the checkpoint, and in an export without --adapter.")
    elif Path(source, "manifest.json").exists():
        remarks.append(
            f"The adapter's base is the checkpoint {source}. Export it, and load the adapter onto the export."
        )
    elif not hub.is_remote(source) and not Path(source, "config.json").exists():
        remarks.append(f"Load the adapter onto the model with the weights of {source}.")
    return remarks


def _target_modules(keys: list[str], targets: list[str]) -> list[str] | str:
    """Return the shortest form of peft's `target_modules` that selects exactly the layers at the paths `targets`.

    Given a list, peft selects every module whose path ends in a listed name. So this function first tries the last
    component of each path, such as `q_proj`, and then the whole paths. If both select too much, it returns a regular
    expression.
    """
    for names in (sorted({path.rpartition(".")[2] for path in targets}), targets):
        endings = tuple(f".{name}" for name in names)
        if {path for path in _module_paths(keys) if f".{path}".endswith(endings)} == set(targets):
            return names
    return "|".join(map(re.escape, targets))


def _modules_to_save(keys: list[str], differing: set[str], targets: list[str]) -> list[str]:
    """Return peft's `modules_to_save`: modules that have no adapter, and together hold all the `differing` keys.

    The `differing` keys are those whose values differ from the base model's. For each such key, the outermost module
    that holds only differing keys is chosen. If there is none, the innermost module that holds the key is chosen.
    """

    def keys_in(path: str) -> list[str]:
        return [key for key in keys if _is_inside(key, path)]

    def has_adapter(path: str) -> bool:
        return any(target == path or _is_inside(target, path) for target in targets)

    def is_list(path: str) -> bool:  # peft cannot wrap a list of modules, whose children have numbers for names
        return keys_in(path)[0].removeprefix(f"{path}.")[0].isdigit()

    chosen = set()
    for key in sorted(differing):
        paths = [path for path in _ancestors(key) if not has_adapter(path) and not is_list(path)]
        if not paths:
            raise Refusal(
                f"{key} differs from its value in the base model, and a peft adapter cannot store it.",
                "Export without --adapter.",
            )
        chosen.add(next((path for path in paths if differing.issuperset(keys_in(path))), paths[-1]))
    # peft expects weights for every module whose path ends in a listed name, so all of those modules have to be saved.
    taken = sorted(path for path in _module_paths(keys) if path.endswith(tuple(chosen)))
    if clashes := [path for path in taken if has_adapter(path) or any(_is_inside(path, outer) for outer in taken)]:
        raise Refusal(
            f"peft would mistake {listing(clashes, 3)} for a module that is saved whole.", "Export without --adapter."
        )
    return taken


def _is_inside(name: str, path: str) -> bool:
    return name.startswith(f"{path}.")


def _ancestors(key: str) -> list[str]:
    """Return the paths of the modules that contain the tensor `key`, outermost first."""
    return [key.rsplit(".", cut)[0] for cut in range(key.count("."), 0, -1)]


def _module_paths(keys: list[str]) -> set[str]:
    return {path for key in keys for path in _ancestors(key)}
