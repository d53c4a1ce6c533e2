"""Exporting a peft model that the user's own code has built, and not one that the harness built for `lora.rank`.

The user's adapters may be of any kind that peft has. So the whole model is built again in memory, and peft's own code
merges or extracts the adapters.
"""

import dataclasses
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import trust
from harness.checkpoint.format.manifest import Manifest
from harness.compat.torch_names import parameter_slots
from harness.config import targets
from harness.engines.layout import list_parameters
from harness.errors import Refusal, first_line, listing
from harness.export import hf_assets, model_folder
from harness.export.adapter_folder import PEFT_PREFIX
from harness.export.tensor_files import cast, write_safetensors
from harness.pretrained import adapters, description
from harness.pretrained.load_pretrained import InMemory
from harness.pretrained.stored_model import StoredModel

_PEFT_KEY = re.compile(r"\.base_layer\.|^prompt_encoder\.")
_BY_HAND = "Export to a .safetensors file, load that into your model, and call peft's own methods."


def is_in(stored: StoredModel, manifest: Manifest) -> bool:
    """Return whether the checkpoint `stored` holds a user-built peft model, going by its `manifest` or its keys."""
    has_peft = "peft" in manifest.get("published", {}) or any(map(_PEFT_KEY.search, stored.shapes))
    return has_peft and "lora" not in manifest


def write_merged(stored: StoredModel, manifest: Manifest, folder: Path, dtype: torch.dtype | None) -> list[str]:
    """Write the model `stored`, with its adapters merged in, as a model folder. Return remarks for the user.

    `manifest`, `folder` and `dtype` are as for `model_folder.write`.

    Raises:
        Refusal: The model cannot be built again, or peft cannot merge its adapters.
    """
    model = _rebuild(stored, manifest)
    described = description.describe(model)  # This must precede the merge, in which peft changes the config.
    described["published"] = described.get("published", {}) | manifest.get("published", {})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # peft warns about tied layers, but they are untied by now.
            model = model.merge_and_unload()
    except Exception as error:
        raise Refusal(f"peft cannot merge this adapter: {first_line(error)}.", "Add --adapter.") from None
    return model_folder.write(InMemory(model.state_dict()), {}, manifest | described, folder, dtype)


def write_adapter(stored: StoredModel, manifest: Manifest, folder: Path, dtype: torch.dtype | None) -> list[str]:
    """Write the active adapter of the model `stored` into `folder`, and each other adapter into a subfolder.

    `manifest` is the checkpoint's manifest. Floating-point tensors are cast to `dtype` if one is given. Returns remarks
    for the user.

    Raises:
        Refusal: The model cannot be built again, or the run has trained parameters that peft would not save.
    """
    model = _rebuild(stored, manifest)
    import peft  # Imported after `_rebuild`, which gives a helpful error if peft is not installed.

    saved = set()  # the addresses of the tensors that are written
    for name, config in model.peft_config.items():
        place = folder if name == model.active_adapter else folder / name
        state = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        saved |= {values.data_ptr() for values in state.values()}
        config.base_model_name_or_path = config.base_model_name_or_path or hf_assets.source_of(manifest)
        config.inference_mode = True
        config.save_pretrained(str(place))
        copies = {key: cast(key, values, dtype).clone() for key, values in state.items()}
        write_safetensors(copies, place / "adapter_model.safetensors")

    params = dict(model.named_parameters(remove_duplicate=False))
    trained = [name for name, param in params.items() if param.requires_grad]
    if (recorded := manifest.get("published", {}).get("peft", {}).get("trained")) is not None:
        trained = [_prefix_for(stored) + name for name in recorded]
    # peft saves a prompt encoder's output in place of its parameters.
    lost = [name for name in trained if params[name].data_ptr() not in saved and not name.startswith("prompt_encoder.")]
    if lost:
        raise Refusal(
            f"the run also trained {listing(lost, 3)}, which would not be in the adapter.",
            "Export without --adapter; or list such modules in peft's modules_to_save.",
        )
    remarks = hf_assets.write_for_adapter(manifest, folder)
    if weights := manifest.get("config", {}).get("init", {}).get("weights"):
        remarks.append(f"Load the adapter onto the model with the weights of {weights}.")
    if statistics := [
        key
        for key, values in model.state_dict().items()
        if key.endswith("running_mean") and values.data_ptr() not in saved and ".original_module." not in key
    ]:
        remarks.append(
            f"The adapter does not hold {listing(statistics, 2)}. If training changed them, leave out --adapter."
        )
    return remarks


def _prefix_for(stored: StoredModel) -> str:
    """Return the prefix that turns the checkpoint's keys into a PeftModel's, or "" if they are a PeftModel's keys."""
    return "" if any(key.startswith("base_model.") for key in stored.shapes) else PEFT_PREFIX


def _rebuild(stored: StoredModel, manifest: Manifest) -> Any:
    """Build the whole PeftModel in memory, load the checkpoint's weights into it, and return it.

    If the model inside is one of transformers' own classes, it is built from the description in the manifest. Any other
    model is built by the run's `_target_`.
    """
    peft = adapters.import_peft("the checkpoint holds a peft model.")
    published, spec = manifest.get("published", {}), manifest.get("config", {}).get("model")
    if published.get("class") and not published["has_own_forward"] and "peft" in published:
        model = _build_from_description(manifest)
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
    # Untie all parameters. The run may have trained them untied, and merging an adapter into one layer's weight must
    # not change another layer that shares the weight.
    for param in list_parameters(model):
        shared = param.tensor
        for module, attribute in param.sites[1:]:
            parameter_slots(module)[attribute] = torch.nn.Parameter(shared.detach().clone(), shared.requires_grad)
    state = {key: stored.tensor(key) for key in stored.shapes}
    state |= {alias: state[key] for alias, key in stored.aliases.items()}
    prefix = _prefix_for(stored)
    try:
        model.load_state_dict({prefix + key: values for key, values in state.items()})
    except RuntimeError as error:
        details = " ".join(str(error).split())[:300]
        raise Refusal(f"the checkpoint does not fit the peft model that it describes: {details}", _BY_HAND) from None
    return model.eval()


def _build_from_description(manifest: Manifest) -> Any:
    """Build the transformers model with uninitialised weights, and add the adapters that the manifest describes."""
    import peft

    model = description.skeletons(manifest)[0].to_empty(device="cpu")
    model.tie_weights()
    published = manifest["published"]
    configs, active = published["peft"]["configs"], published["peft"]["active"]
    for name in sorted(configs, key=lambda name: name != active):  # the active adapter comes first
        kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[configs[name]["peft_type"]]
        accepted = {field.name for field in dataclasses.fields(kind) if field.init} - {"runtime_config"}
        values = {key: value for key, value in configs[name].items() if key in accepted}
        # An initialisation such as PiSSA computes the adapter from the base weights. Those have no values yet, so the
        # default initialisation is used here. But PiSSA also changes the base weights, and peft has to repeat that
        # change when it loads the exported adapter. So `init_lora_weights` is restored below, for the saved config.
        init = values.get("init_lora_weights", True)
        is_computed = init not in (True, False, "gaussian")
        if is_computed:
            values["init_lora_weights"] = True
        config = kind(**values | {"base_model_name_or_path": None})
        if name == active:
            model = peft.get_peft_model(model, config, name)
        else:
            model.add_adapter(name, config)
        model.peft_config[name].base_model_name_or_path = published["source"]
        if is_computed:
            model.peft_config[name].init_lora_weights = init
    return model
