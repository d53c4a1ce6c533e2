"""Exporting a peft model that the user has built. It may be of any kind, so it is built again for peft to work on."""

import dataclasses
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import companions, description, trust
from harness.checkpoint.foreign import Segments
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.source import Source
from harness.checkpoint.stored_model import StoredModel
from harness.checkpoint.writing import in_type, write_safetensors
from harness.compat.torch_names import parameter_slots
from harness.config import targets
from harness.engines.layout import list_parameters
from harness.errors import Refusal, first_line, listing

_PREFIX = "base_model.model."
_BY_HAND = "Export to a .safetensors file, load that into your model, and call peft's own methods."


def is_in(model: StoredModel, manifest: Manifest) -> bool:
    """Whether the checkpoint is of such a model. One of the first release shows it only in its names."""
    marks = re.compile(r"\.base_layer\.|^prompt_encoder\.")
    return "lora" not in manifest and ("peft" in manifest.get("published", {}) or any(map(marks.search, model.shapes)))


def merged(stored: StoredModel, manifest: Manifest) -> tuple[Source, dict[str, str], Manifest]:
    """The model with its adapters merged in: its tensors, their other keys where tied, and its manifest."""
    model = _rebuilt(stored, manifest)
    facts = description.describe(model)  # before the merge, in which peft changes the config
    facts["published"] = facts.get("published", {}) | manifest.get("published", {})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about tied layers, which are apart by now
            state = model.merge_and_unload().state_dict()
    except Exception as error:
        raise Refusal(f"peft cannot merge this adapter: {first_line(error)}.", "Add --adapter.") from None
    return Segments({key: (it.shape, [(0, it)]) for key, it in state.items()}, {}), {}, manifest | facts


def write_adapter(stored: StoredModel, manifest: Manifest, folder: Path, dtype: torch.dtype | None) -> list[str]:
    """Returns remarks."""
    import peft

    model = _rebuilt(stored, manifest)
    prefix = "" if any(key.startswith("base_model.") for key in stored.shapes) else _PREFIX
    own = dict(model.named_parameters(remove_duplicate=False))
    trained = manifest.get("published", {}).get("peft", {}).get("trained")
    trained = (
        [name for name, it in own.items() if it.requires_grad] if trained is None else [prefix + it for it in trained]
    )
    held = set()
    for name, config in model.peft_config.items():
        place = folder if name == model.active_adapter else folder / name
        state = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        held |= {it.data_ptr() for it in state.values()}
        config.base_model_name_or_path = config.base_model_name_or_path or companions.source_of(manifest)
        config.inference_mode = True
        config.save_pretrained(str(place))
        write_safetensors(
            {key: in_type(key, it, dtype).clone() for key, it in state.items()}, place / "adapter_model.safetensors"
        )
    if lost := [
        name for name in trained if own[name].data_ptr() not in held and not name.startswith("prompt_encoder.")
    ]:
        raise Refusal(
            f"{listing(lost, 3)} trained too, and would not be in the adapter.",
            "Export without --adapter; or list such modules in peft's modules_to_save.",
        )
    remarks = (
        companions.write(manifest, folder) + companions.remarks_on_base(manifest)
        if manifest.get("transformers_config")
        else []
    )
    if weights := manifest.get("config", {}).get("init", {}).get("weights"):
        remarks.append(f"Load the adapter onto the model with the weights of {weights}.")
    if moved := [
        key
        for key, it in model.state_dict().items()
        if key.endswith("running_mean") and it.data_ptr() not in held and ".original_module." not in key
    ]:
        remarks.append(f"The adapter does NOT hold {listing(moved, 2)}, which training moves; the merged model does.")
    return remarks


def _rebuilt(stored: StoredModel, manifest: Manifest) -> Any:
    """The PeftModel, whole and with the checkpoint's weights."""
    try:
        import peft
    except ImportError:
        raise Refusal("the checkpoint is of a peft model.", "Install the lora extra.") from None
    published, spec = manifest.get("published", {}), manifest.get("config", {}).get("model")
    if published.get("class") and not published["has_own_forward"] and "peft" in published:
        model = description.skeletons(manifest)[0].to_empty(device="cpu")
        model.tie_weights()
        configs, active = published["peft"]["configs"], published["peft"]["active"]
        for name in sorted(configs, key=lambda it: it != active):
            kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[configs[name]["peft_type"]]
            values = {
                it.name: configs[name][it.name]
                for it in dataclasses.fields(kind)
                if it.init and it.name in configs[name]
            }
            start = values.get("init_lora_weights", True)
            if start not in (True, False, "gaussian"):  # it would compute from weights that have no values yet
                values["init_lora_weights"] = True
            config = kind(
                **{key: it for key, it in values.items() if key != "runtime_config"} | {"base_model_name_or_path": None}
            )
            model = (
                peft.get_peft_model(model, config, name)
                if name == active
                else (model.add_adapter(name, config), model)[1]
            )
            model.peft_config[name].base_model_name_or_path = published["source"]
            if start not in (True, False, "gaussian"):  # loading the adapter then changes the base as training found it
                model.peft_config[name].init_lora_weights = start
    elif targets.is_spec(spec):
        sys.path.append(os.getcwd())
        if not trust.is_trusted(manifest):
            trust.require_known({"model": spec}, stored.folder)
        targets.check(spec, "model")
        model = targets.build_model(spec).float()
    else:
        raise Refusal("the checkpoint does not say how to build its peft model.", _BY_HAND)
    if not isinstance(model, peft.PeftModel):
        raise Refusal("the peft model is only a part of the checkpoint's model.", _BY_HAND)
    prefix = "" if any(key.startswith("base_model.") for key in stored.shapes) else _PREFIX
    # The run may have had apart what this model ties; and a merge into one use must not change the other.
    for param in (it for it in list_parameters(model) if len(it.sites) > 1):
        for module, attribute in param.sites[1:]:
            old = param.tensor
            parameter_slots(module)[attribute] = torch.nn.Parameter(old.detach().clone(), old.requires_grad)
    state = {prefix + key: stored.tensor(key) for key in stored.shapes}
    try:
        model.load_state_dict(state | {prefix + key: state[prefix + first] for key, first in stored.aliases.items()})
    except RuntimeError as error:
        details = " ".join(str(error).split())[:300]
        raise Refusal(f"the checkpoint does not fit the peft model that it describes: {details}", _BY_HAND) from None
    return model.eval()
