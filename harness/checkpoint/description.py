"""What a manifest says about a model from transformers, timm or peft, so that an export can make it again."""

import copy
import json
import os
import sys
from typing import Any

import torch
from torch import nn

from harness.checkpoint import trust
from harness.checkpoint.conversions import is_transformers_model
from harness.checkpoint.manifest import Manifest
from harness.config.parse import leaves
from harness.errors import Refusal, first_line


def unwrapped(model: nn.Module) -> Any:
    """The model inside peft's wrapper; or the model itself."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def describe(model: nn.Module) -> Manifest:
    """The manifest's `transformers_config` and `published`."""
    core = unwrapped(model)
    facts: dict[str, Any] = {}
    config = getattr(core, "config", None)
    if is_transformers_model(core):
        stock: list[Any] = [it for it in type(core).__mro__ if it.__module__.startswith("transformers.models.")]
        stock = [it for it in stock if not it.__name__.endswith("PreTrainedModel")]
        facts |= {"class": stock[0].__name__ if stock else None, "source": _located(core.name_or_path)}
        facts["has_own_forward"] = not stock or type(core).forward is not stock[0].forward
        if core.can_generate():
            facts["generation_config"] = json.loads(core.generation_config.to_json_string(use_diff=True))
    elif isinstance(settings := getattr(core, "pretrained_cfg", None), dict) and "architecture" in settings:
        facts["timm"] = _timm_config(core, settings)
    if isinstance(adapters := getattr(core, "peft_config", None) or getattr(model, "peft_config", None), dict):
        active = getattr(model, "active_adapter", None)
        facts["peft"] = {
            "configs": json.loads(json.dumps({name: it.to_dict() for name, it in adapters.items()}, default=_plain)),
            "active": active if isinstance(active, str) else next(iter(adapters)),
            "trained": [name for name, it in model.named_parameters() if it.requires_grad],
        }
    return {
        "transformers_config": config.to_diff_dict() if hasattr(config, "to_diff_dict") else None,  # type: ignore[union-attr]
        **({"published": facts} if facts else {}),
    }


def skeletons(manifest: Manifest) -> list[Any]:
    """The transformers model of a checkpoint, on the meta device; or several, if its class is not on record."""
    try:
        import transformers
    except ImportError:
        raise Refusal("the checkpoint is of a transformers model.", "Install the hf extra.") from None
    values = copy.deepcopy(manifest["transformers_config"])
    for key, value in leaves(values):
        if trust.loads_code(key, value) and not trust.is_trusted(manifest):
            raise Refusal(
                f"the checkpoint's model would load code through {key}={value}.", "If you trust it, add --trust."
            )
    names = [manifest["published"].get("class")] if "published" in manifest else values.get("architectures") or []
    classes = [getattr(transformers, name) for name in names if name and hasattr(transformers, name)]
    classes = [it for it in classes if isinstance(it, type) and issubclass(it, transformers.PreTrainedModel)]
    if values.get("model_type") in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    elif classes and classes[0].config_class.model_type == values.get("model_type"):
        config = classes[0].config_class.from_dict(values)
    else:
        return []
    kinds = ("FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_SEQUENCE_CLASSIFICATION_")
    for kind in (*kinds, "FOR_TOKEN_CLASSIFICATION_", "FOR_IMAGE_CLASSIFICATION_", "") if not any(names) else ():
        found = getattr(transformers, f"MODEL_{kind}MAPPING").get(type(config), ())
        classes += found if isinstance(found, tuple) else [found]
    try:
        with torch.device("meta"):
            return [kind(config) for kind in classes]
    except Exception as error:
        raise Refusal(f"transformers cannot build the checkpoint's model: {first_line(error)}") from None


def _timm_config(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """As in the config.json of timm's models on the hub."""
    import timm

    places = ("architecture", "url", "file", "state_dict", "source", "hf_hub_id", "hf_hub_filename")
    kept = {key: it for key, it in settings.items() if key not in places and not key.startswith("label_")}
    arguments = timm.models.get_model_args(model) if hasattr(timm.models, "get_model_args") else {}
    config = {"architecture": settings["architecture"], "num_classes": getattr(model, "num_classes", None)}
    return config | {"model_args": arguments, "pretrained_cfg": kept | {"custom_load": False}}


def _located(name: str) -> str | None:
    return os.path.abspath(name) if name and os.path.exists(name) else name or None


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
