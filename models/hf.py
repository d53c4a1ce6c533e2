"""Builds transformers' models from their config alone, without loading weights.

A builder describes the published weights in the model's `pretrained` attribute. The harness loads them later, straight
into each rank's shards. docs/fine-tuning.md describes that attribute.
"""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from . import sources
from .errors import UnknownName

# The overrides that are arguments of `from_config`, and not keys of the model's config.
_BUILD_OPTIONS = ("attn_implementation", "experts_implementation")


def causal_lm(name: str, pretrained: bool = True, revision: str | None = None, **config: Any) -> nn.Module:
    """Build a causal language model.

    Args:
        name: A model's name on the hub, or its folder.
        pretrained: Whether to start from the published weights, and not from random ones.
        revision: The branch, tag or commit on the hub.
        **config: Overrides of the model's config.

    Raises:
        UnknownName: The model's config cannot be loaded or overridden, the model is of another kind, or its weights
            are quantised.
    """
    return _build(transformers.AutoModelForCausalLM, name, revision, pretrained, config)


def seq2seq(name: str, pretrained: bool = True, revision: str | None = None, **config: Any) -> nn.Module:
    """Build an encoder-decoder model. `name`, `pretrained`, `revision` and `config` are as in `causal_lm`."""
    return _build(transformers.AutoModelForSeq2SeqLM, name, revision, pretrained, config)


def classifier(
    name: str, num_labels: int, pretrained: bool = True, revision: str | None = None, **config: Any
) -> nn.Module:
    """Build a text classifier with `num_labels` outputs. If its config has no padding token, the end token is used.

    `name`, `pretrained`, `revision` and `config` are as in `causal_lm`.
    """
    auto_class = transformers.AutoModelForSequenceClassification
    model = _with_new_head(_build(auto_class, name, revision, pretrained, config | {"num_labels": num_labels}))
    if getattr(model.config, "pad_token_id", None) is None:
        ends = getattr(model.config, "eos_token_id", None)
        model.config.pad_token_id = ends[0] if isinstance(ends, list) else ends
    return model


def token_classifier(
    name: str, num_labels: int, pretrained: bool = True, revision: str | None = None, **config: Any
) -> nn.Module:
    """Build a model that gives each token one of `num_labels` tags.

    `name`, `pretrained`, `revision` and `config` are as in `causal_lm`.
    """
    auto_class = transformers.AutoModelForTokenClassification
    return _with_new_head(_build(auto_class, name, revision, pretrained, config | {"num_labels": num_labels}))


def question_answering(name: str, pretrained: bool = True, revision: str | None = None, **config: Any) -> nn.Module:
    """Build a model that marks an answer's span.

    `name`, `pretrained`, `revision` and `config` are as in `causal_lm`.
    """
    auto_class = transformers.AutoModelForQuestionAnswering
    return _with_new_head(_build(auto_class, name, revision, pretrained, config | {"num_labels": 2}))


def speech(name: str, pretrained: bool = True, revision: str | None = None, **config: Any) -> nn.Module:
    """Build a speech recogniser. `name`, `pretrained`, `revision` and `config` are as in `causal_lm`."""
    return _build(transformers.AutoModelForSpeechSeq2Seq, name, revision, pretrained, config)


def image_classifier(
    name: str, num_labels: int, pretrained: bool = True, revision: str | None = None, **config: Any
) -> nn.Module:
    """Build an image classifier with `num_labels` outputs.

    `name`, `pretrained`, `revision` and `config` are as in `causal_lm`.
    """
    auto_class = transformers.AutoModelForImageClassification
    return _with_new_head(_build(auto_class, name, revision, pretrained, config | {"num_labels": num_labels}))


def detector(
    name: str, num_labels: int, pretrained: bool = True, revision: str | None = None, **config: Any
) -> nn.Module:
    """Build an object detector for `num_labels` classes.

    `name`, `pretrained`, `revision` and `config` are as in `causal_lm`.
    """
    model = _build(
        transformers.AutoModelForObjectDetection, name, revision, pretrained, config | {"num_labels": num_labels}
    )
    if pretrained:
        model.pretrained |= {"new": ["class_labels_classifier", "*class_embed", "*score_head"], "labels": None}
    return model


def segmenter(
    name: str, num_labels: int, pretrained: bool = True, revision: str | None = None, **config: Any
) -> nn.Module:
    """Build a model that gives each pixel one of `num_labels` classes.

    `name`, `pretrained`, `revision` and `config` are as in `causal_lm`.
    """
    auto_class = transformers.AutoModelForSemanticSegmentation
    return _with_new_head(_build(auto_class, name, revision, pretrained, config | {"num_labels": num_labels}))


def _with_new_head(model: Any) -> Any:
    """Describe in `model.pretrained` how a classifier may differ from its published weights, and return the model.

    The published weights may lack the model's head and pooler. They may also have a pooler, or heads for other tasks,
    that the model does not use.
    """
    if hasattr(model, "pretrained"):
        body = [child for child, module in model.named_children() if module is model.base_model]
        head = [child for child, _ in model.named_children() if body and child not in body] or ["classifier"]
        if hasattr(model, "timm_model"):
            head = [f"timm_model.{model.timm_model.pretrained_cfg['classifier']}"]
        pooler = [f"{child}.pooler" for child in body]
        other_heads = ["cls", "vocab_*", "lm_head", "qa_outputs", "*_predictions", "mask_predictions", "pooler"]
        model.pretrained |= {"new": head + pooler, "ignored": other_heads + pooler}
    return model


def _build(auto_class: Any, name: str, revision: str | None, pretrained: bool, overrides: dict[str, Any]) -> Any:
    """Build the model with one of transformers' `AutoModelFor...` classes. `causal_lm` describes the arguments."""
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
    labels = [label for _, label in sorted((getattr(config, "id2label", None) or {}).items())]
    published_size = getattr(config.get_text_config(), "vocab_size", None)
    options = {key: overrides.pop(key) for key in _BUILD_OPTIONS if key in overrides}
    for key, value in overrides.items():
        _override(config.get_text_config() if key == "vocab_size" else config, key, value, name)
    config.name_or_path = name
    try:
        model = auto_class.from_config(config, dtype="float32", **options)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        cause = f"{name} is a {config.model_type} model, of which transformers has no {auto_class.__name__}"
        raise UnknownName(f"{cause}; choose another with model=NAME", name, []) from None
    model.name_or_path, model.config.architectures = name, [type(model).__name__]
    if model.can_generate() and Path(folder, "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if getattr(config, "use_cache", False):
        model.register_forward_pre_hook(_without_cache_for_packed_rows, with_kwargs=True)
    if pretrained:  # As in from_pretrained, the file may have extra tensors, such as another task's head.
        model.pretrained = {"source": name, "revision": revision, "strict": False}
        model.pretrained["labels"] = labels if len(labels) == overrides.get("num_labels") else None
        if overrides.get("vocab_size", 0) > (published_size or 0):  # The new tokens' rows have to be learnt.
            tables = [model.get_input_embeddings(), model.get_output_embeddings()]
            model.pretrained["grown"] = [path for path, module in model.named_modules() if module in tables]
    return model


def vocab_size_of(name: str, revision: str | None = None) -> int | None:
    """Return the vocabulary size of the published model `name` at `revision`.

    Return None if its config does not load. That error is reported later, when the model is built.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(sources.locate(name, revision), trust_remote_code=False)
    except (OSError, ValueError):
        return None
    return getattr(config.get_text_config(), "vocab_size", None)


def _override(config: Any, key: str, value: Any, name: str) -> None:
    """Set `key` in the config of the model `name`.

    If `value` is a dict for a section, such as `text_config` or `rope_parameters`, it is merged into that section. A
    dict that names a `rope_type` replaces its section instead.
    """
    if not hasattr(config, key):
        raise UnknownName(f"the config of {name} has no setting {key}", key, list(config.to_dict()))
    old = getattr(config, key)
    if isinstance(value, dict) and isinstance(old, transformers.PretrainedConfig):
        for inner_key, inner_value in value.items():
            _override(old, inner_key, inner_value, name)
        return
    try:
        is_section = key.startswith("rope_") and isinstance(value, dict) and isinstance(old, dict)
        setattr(config, key, old | value if is_section and "rope_type" not in value else value)
    except Exception as error:
        raise UnknownName(f"model.{key} cannot be {value!r}: {' '.join(str(error).split())[:200]}", key, []) from None


def _without_cache_for_packed_rows(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Turn the key-value cache off if a row packs several documents.

    With a cache, transformers would let the documents of a row attend to each other. Such a row is recognised by its
    `position_ids`, which restart for each document, as in 0, 1, 2, 0, 1.
    """
    positions = kwargs.get("position_ids")
    if positions is None or {"use_cache", "past_key_values", "attention_mask"} & kwargs.keys():
        return args, kwargs
    return args, kwargs | ({"use_cache": False} if (positions.diff() != 1).any() else {})
