"""transformers' models, built from their config alone. `pretrained` names the weights for a loader to fill in."""

from typing import Any

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from .errors import UnknownName

# Buffers that older versions of transformers stored.
_STALE = [
    "*.attn.bias",
    "*.attn.masked_bias",
    "*.attention.bias",
    "*.attention.masked_bias",
    "*.inv_freq",
    "*.position_ids",
]


def causal_lm(name: str, pretrained: bool = True, **config: Any) -> nn.Module:
    model = _build(AutoModelForCausalLM, name, config)
    if pretrained:
        model.pretrained = {"source": name, "ignored": _STALE}
    return model


def classifier(name: str, num_labels: int, pretrained: bool = True, **config: Any) -> nn.Module:
    """Whatever lies outside the model's body, and its pooler, may be new or be dropped."""
    model = _build(AutoModelForSequenceClassification, name, config | {"num_labels": num_labels})
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = model.config.eos_token_id
    if pretrained:
        body = model.base_model_prefix
        head = [child for child, _ in model.named_children() if child != body]
        other_heads = ["cls", "vocab_*", "lm_head", "qa_outputs", "*_predictions", "mask_predictions"]
        pooler = [f"{body}.pooler"]
        model.pretrained = {"source": name, "new": head + pooler, "ignored": _STALE + other_heads + pooler}
    return model


def _build(kind: Any, name: str, overrides: dict[str, Any]) -> Any:
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UnknownName(f"cannot load the config of {name}: {str(error).splitlines()[0]}", name, []) from None
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise UnknownName(f"the config of {name} has no setting {key}", key, list(config.to_dict()))
        setattr(config, key, value)
    model = kind.from_config(config, dtype="float32")
    model.config.architectures = [type(model).__name__]
    if getattr(config, "use_cache", False):
        model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    return model


def _without_cache(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A key-value cache is of no use in training, and a recomputed block would append to it twice."""
    return args, {"use_cache": False} | kwargs
