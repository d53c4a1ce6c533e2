"""Describing a model from transformers, timm or peft in a checkpoint's manifest, so that an export can rebuild it.

The small functions at the top inspect any model, and are shared with the code that loads weights.
"""

import copy
import json
import os
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import trust
from harness.checkpoint.format.manifest import Manifest
from harness.config.parse import leaves
from harness.errors import Refusal, first_line
from harness.pretrained.conversions import is_transformers_model

# transformers' auto mappings, in the order in which they are tried for a checkpoint that does not record its class.
_AUTO_MAPPINGS = (
    *("FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_SEQUENCE_CLASSIFICATION_"),
    *("FOR_TOKEN_CLASSIFICATION_", "FOR_IMAGE_CLASSIFICATION_", ""),
)


def unwrap_peft(model: nn.Module) -> Any:
    """Return the model inside `model` if that is a PeftModel, and otherwise `model` itself."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def hints_of(model: nn.Module) -> dict[str, Any]:
    """Return the dict in the `pretrained` attribute of `model`, or an empty one.

    The dict holds the model's *hints*, which say how to load its published weights. All keys are optional:

    - `source` and `revision`: where the file of published weights is.
    - `new`: patterns for the model's tensors that the file may lack, such as a new head.
    - `ignored`: patterns for the file's tensors that the model may lack.
    - `strict`: if false, every tensor of the file that the model lacks is ignored.
    - `load`: a function `load(model, state_dict)` that converts the file as it loads it.
    - `grown`: the paths of the modules whose vocabulary is larger than the file's.
    - `labels`: the names of the published head's classes.
    - `classes` and `rows`: the data's classes, and the order in which to load the head's rows so that they fit those
      classes. `heads.plan_class_order` sets both.
    """
    hints = getattr(model, "pretrained", None)
    return hints if isinstance(hints, dict) else {}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `model` by name. A tied one appears under each of its names."""
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def learned_positions(model: nn.Module) -> int | None:
    """Return the length of the longest sequence that `model` takes, if it has a table of learned positions.

    Return None if the model has no such table, or if its config does not give the length.
    """
    has_table = any(re.search(r"(wpe|_positions|position_embeddings)$", name) for name, _ in model.named_modules())
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    return limit if has_table and isinstance(limit, int) else None


def meta_parameters(model: nn.Module) -> dict[int, Any]:
    """Return a `deepcopy` memo with which a copy of `model` gets frozen meta parameters instead of the values."""
    return {id(param): nn.Parameter(torch.empty(param.shape, device="meta"), False) for param in model.parameters()}


def describe(model: nn.Module) -> Manifest:
    """Return the manifest's entries that describe `model`.

    `transformers_config` is always among them. `published` is added if the model is from transformers, timm or peft.
    """
    core = unwrap_peft(model)
    published: dict[str, Any] = {}
    if is_transformers_model(core):
        # The model may be the user's subclass, which an export has to replace with the nearest class of transformers.
        stock: list[Any] = [
            kind
            for kind in type(core).__mro__
            if kind.__module__.startswith("transformers.models.") and not kind.__name__.endswith("PreTrainedModel")
        ]
        source = core.name_or_path or None
        published["class"] = stock[0].__name__ if stock else None
        published["source"] = os.path.abspath(source) if source and os.path.exists(source) else source
        published["has_own_forward"] = not stock or type(core).forward is not stock[0].forward
        if core.can_generate():
            published["generation_config"] = json.loads(core.generation_config.to_json_string(use_diff=True))
    elif isinstance(settings := getattr(core, "pretrained_cfg", None), dict) and "architecture" in settings:
        published["timm"] = _timm_config(core, settings)
    if isinstance(adapters := getattr(core, "peft_config", None) or getattr(model, "peft_config", None), dict):
        active = getattr(model, "active_adapter", None)
        configs = {name: adapter.to_dict() for name, adapter in adapters.items()}
        published["peft"] = {
            "configs": json.loads(json.dumps(configs, default=_to_json)),
            "active": active if isinstance(active, str) else next(iter(adapters)),
            "trained": [name for name, param in model.named_parameters() if param.requires_grad],
        }
    config: Any = getattr(core, "config", None)
    entries = {"transformers_config": config.to_diff_dict() if hasattr(config, "to_diff_dict") else None}
    return entries | {"published": published} if published else entries


def skeletons(manifest: Manifest) -> list[Any]:
    """Build the transformers model of the checkpoint with this `manifest`, on the meta device.

    Returns:
        A list with the model. If the manifest does not name the model's class, the list has a model of each class that
        fits the config. If transformers does not know the model, the list is empty.

    Raises:
        Refusal: transformers is missing or cannot build the model, or the config would load code that is not trusted.
    """
    try:
        import transformers
    except ImportError:
        raise Refusal("the checkpoint holds a transformers model.", "Install the hf extra.") from None
    values = copy.deepcopy(manifest["transformers_config"])
    for key, value in leaves(values):
        if trust.loads_code(key, value) and not trust.is_trusted(manifest):
            raise Refusal(
                f"the checkpoint's model would load code through {key}={value}.", "If you trust it, add --trust."
            )
    names = [manifest["published"].get("class")] if "published" in manifest else values.get("architectures") or []
    named = [getattr(transformers, name, None) for name in names if name]
    classes: list[Any] = [
        kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    ]
    model_type = values.get("model_type")
    if model_type in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(values)
    elif classes and classes[0].config_class.model_type == model_type:
        config = classes[0].config_class.from_dict(values)
    else:
        return []
    if not named:
        for mapping in _AUTO_MAPPINGS:
            found = getattr(transformers, f"MODEL_{mapping}MAPPING").get(type(config), ())
            classes += found if isinstance(found, tuple) else [found]
    try:
        with torch.device("meta"):
            return [kind(config) for kind in classes]
    except Exception as error:
        raise Refusal(f"transformers cannot build the checkpoint's model: {first_line(error)}") from None


def _timm_config(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return what the config.json of a timm model on the hub holds, without the location of the published weights."""
    import timm

    dropped = ("architecture", "url", "file", "state_dict", "source", "hf_hub_id", "hf_hub_filename")
    kept = {key: value for key, value in settings.items() if key not in dropped and not key.startswith("label_")}
    return {
        "architecture": settings["architecture"],
        "num_classes": getattr(model, "num_classes", None),
        "model_args": timm.models.get_model_args(model) if hasattr(timm.models, "get_model_args") else {},
        "pretrained_cfg": kept | {"custom_load": False},
    }


def _to_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
