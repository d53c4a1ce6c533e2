"""transformers' models, built from their config alone. `pretrained` names the weights for a loader to fill in."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from . import sources
from .errors import UnknownName

_NOT_OF_THE_CONFIG = ("attn_implementation", "experts_implementation")


def causal_lm(name: str, pretrained: bool = True, revision: str | None = None, **config: Any) -> nn.Module:
    return _build(transformers.AutoModelForCausalLM, name, revision, pretrained, config)


def seq2seq(name: str, pretrained: bool = True, revision: str | None = None, **config: Any) -> nn.Module:
    return _build(transformers.AutoModelForSeq2SeqLM, name, revision, pretrained, config)


def classifier(
    name: str, num_labels: int, pretrained: bool = True, revision: str | None = None, **config: Any
) -> nn.Module:
    kind = transformers.AutoModelForSequenceClassification
    model = _with_new_head(_build(kind, name, revision, pretrained, config | {"num_labels": num_labels}))
    if getattr(model.config, "pad_token_id", None) is None:
        ends = getattr(model.config, "eos_token_id", None)
        model.config.pad_token_id = ends[0] if isinstance(ends, list) else ends
    return model


def image_classifier(
    name: str, num_labels: int, pretrained: bool = True, revision: str | None = None, **config: Any
) -> nn.Module:
    kind = transformers.AutoModelForImageClassification
    return _with_new_head(_build(kind, name, revision, pretrained, config | {"num_labels": num_labels}))


def _with_new_head(model: Any) -> Any:
    """Whatever lies outside the model's body, and its pooler, may be new or be dropped."""
    if hasattr(model, "pretrained"):
        body = [child for child, module in model.named_children() if module is model.base_model]
        head = [child for child, _ in model.named_children() if body and child not in body] or ["classifier"]
        if hasattr(model, "timm_model"):
            head = [f"timm_model.{model.timm_model.pretrained_cfg['classifier']}"]
        pooler = [f"{it}.pooler" for it in body]
        other_heads = ["cls", "vocab_*", "lm_head", "qa_outputs", "*_predictions", "mask_predictions", "pooler"]
        model.pretrained |= {"new": head + pooler, "ignored": other_heads + pooler}
    return model


def _build(kind: Any, name: str, revision: str | None, pretrained: bool, overrides: dict[str, Any]) -> Any:
    revision = revision and str(revision)
    try:
        folder = sources.locate(name, revision)
        if Path(folder, "adapter_config.json").exists() and not Path(folder, "config.json").exists():
            raise ValueError("it is a peft adapter; name a model with the adapter merged in")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UnknownName(f"cannot load the config of {name}: {str(error).splitlines()[0]}", name, []) from None
    if pretrained and getattr(config, "quantization_config", None):
        raise UnknownName(f"the weights of {name} are quantised; name the model that they were made from", name, [])
    labels = [it for _, it in sorted((getattr(config, "id2label", None) or {}).items())]
    options = {key: it for key, it in overrides.items() if key in _NOT_OF_THE_CONFIG}
    for key, value in (item for item in overrides.items() if item[0] not in options):
        _change(config, key, value, name)
    config.name_or_path = name
    try:
        model = kind.from_config(config, dtype="float32", **options)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        cause = f"{name} is a {config.model_type} model, of which transformers has no {kind.__name__}"
        raise UnknownName(f"{cause}; choose another with model=NAME", name, []) from None
    model.name_or_path, model.config.architectures = name, [type(model).__name__]
    if model.can_generate() and Path(folder, "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if getattr(config, "use_cache", False):
        model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    if pretrained:  # as in from_pretrained, the file may hold more, such as another task's head
        model.pretrained = {"source": name, "revision": revision, "strict": False}
        model.pretrained["labels"] = labels if len(labels) == overrides.get("num_labels") else None
    return model


def _change(config: Any, key: str, value: Any, name: str) -> None:
    """A section, such as `text_config` or `rope_parameters`, keeps the keys that are not given."""
    if not hasattr(config, key):
        raise UnknownName(f"the config of {name} has no setting {key}", key, list(config.to_dict()))
    old = getattr(config, key)
    if isinstance(value, dict) and isinstance(old, transformers.PretrainedConfig):
        for inner, it in value.items():
            _change(old, inner, it, name)
        return
    try:
        is_section = key.startswith("rope_") and isinstance(value, dict) and isinstance(old, dict)
        setattr(config, key, old | value if is_section and "rope_type" not in value else value)
    except Exception as error:
        raise UnknownName(f"model.{key} cannot be {value!r}: {' '.join(str(error).split())[:200]}", key, []) from None


def _without_cache(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A key-value cache is of no use in training, and a recomputed block would append to it twice."""
    return args, {"use_cache": False} | kwargs
