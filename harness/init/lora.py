"""The `lora` section: adding peft's adapters to a model as it is built, and freezing the rest."""

import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from harness.checkpoint.conversions import is_transformers_model
from harness.checkpoint.stored_model import without_adapter
from harness.config.parse import matches
from harness.config.schema import Config, LoraConfig
from harness.engines.layout import list_parameters
from harness.engines.tree import mark_base
from harness.errors import Refusal, first_line, listing, suggest
from harness.init import adapters

_ALL = "all-linear"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def applied(factory: Callable[[], nn.Module], config: Config) -> Callable[[], nn.Module]:
    """A function that builds the model with its adapters, if the config asks for any."""
    if config.lora.rank is None:
        return factory
    try:
        import peft  # noqa: F401  here, as an import must not be recorded as part of a constructor
    except ImportError:
        raise Refusal("lora.rank needs peft.", "Install the lora extra.") from None
    return partial(_build, factory, config.lora, config.init.allow_missing)


def scale_of(config: LoraConfig) -> float:
    """What an adapter's output is multiplied by."""
    return (config.alpha or config.rank or 1) / (config.rank or 1)


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weight has the inputs in its rows, as an embedding and GPT-2's linear layers have."""
    return isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"


def _build(factory: Callable[[], nn.Module], config: LoraConfig, new: list[str]) -> nn.Module:
    import peft

    if not isinstance(model := factory(), nn.Module):
        return model  # which is refused with its type
    if adapters.layers_of(model):
        raise Refusal("lora.rank is set, but the model has peft's adapters already.", "Leave one of the two out.")
    whole = _trained_whole(model, config.train, new)
    paths = _targets(model, config.targets, whole)
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha or config.rank, lora_dropout=config.dropout, target_modules=paths
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about transposed and tied layers, which the export handles
        try:
            peft.inject_adapter_in_model(settings, model)
        except (ValueError, TypeError) as error:
            raise Refusal(
                f"peft cannot adapt these layers: {first_line(error)}", "Name others in lora.targets."
            ) from None
    if odd := set(paths) ^ set(adapters.layers_of(model)):
        raise Refusal(f"peft and lora.targets disagree on {listing(sorted(odd), 3)}.", "Name the layers in full.")
    plain, base = adapters.plain_names(model) or {}, set()
    for param in list_parameters(model):
        param.tensor.requires_grad_(param.name not in plain or without_adapter(param.name) in whole)
        base |= set() if param.tensor.requires_grad else {param.name}
    mark_base(model, base)
    return model


def _trained_whole(model: Any, patterns: list[str], new: list[str]) -> set[str]:
    """The names of the parameters of `lora.train`, and of the head, which the base's weights may lack."""
    names = [param.names for param in list_parameters(model)]
    for pattern in patterns:
        if not any(matches(name, [pattern, f"*.{pattern}"]) for own in names for name in own):
            hint = suggest(pattern, (name for name, _ in model.named_modules() if name))
            raise Refusal(f"lora.train has {pattern}, which matches no parameter.", hint)
    hints = getattr(model, "pretrained", None)
    head = hints.get("new", []) if isinstance(hints, dict) else []
    if is_transformers_model(model) and not model.can_generate() and model.get_output_embeddings() is None:
        body = model.base_model
        head = [*head, *(name for name, it in model.named_children() if it is not body and body is not model)]
    elif isinstance(settings := getattr(model, "pretrained_cfg", None), dict):
        classifier = settings.get("classifier") or []
        head = [*head, *([classifier] if isinstance(classifier, str) else classifier)]
    wanted = [*patterns, *(f"*.{it}" for it in patterns), *head, *new]
    return {name for own in names if any(matches(it, wanted) for it in own) for name in own}


def _targets(model: Any, patterns: list[str] | None, whole: set[str]) -> list[str]:
    """The paths of the layers that get an adapter."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL

    modules = {path: it for path, it in model.named_modules() if path}
    # MultiheadAttention reads its last layer's weight and never calls the layer, so an adapter there would do nothing.
    uncalled = {f"{path}.out_proj" for path, it in modules.items() if isinstance(it, nn.MultiheadAttention)}
    layers = {
        path: it
        for path, it in modules.items()
        if _takes_adapter(it) and path not in uncalled and f"{path}.weight" not in whole
    }
    kind = getattr(getattr(model, "config", None), "model_type", None) or ""
    if "mamba" in kind or kind in ("falcon_h1", "nemotron_h"):  # their kernels take these weights themselves
        layers = {path: it for path, it in layers.items() if not path.endswith((".out_proj", ".conv1d", ".dt_proj"))}
    output = model.get_output_embeddings() if is_transformers_model(model) else None
    tied = {name for param in list_parameters(model) if len(param.names) > 1 for name in param.names}
    inner = {path: it for path, it in layers.items() if it is not output and f"{path}.weight" not in tied}
    convolutions = [path for path, it in inner.items() if isinstance(it, _CONVOLUTIONS)]
    linear = [path for path, it in inner.items() if not isinstance(it, (nn.Embedding, *_CONVOLUTIONS))]
    linear = [path for path in linear if "router" not in type(inner[path]).__name__.lower()]  # it returns more
    if patterns is None:
        usual = USUAL.get(kind, [])
        sizes = [sum(inner[path].weight.numel() for path in paths) for paths in (convolutions, linear)]
        chosen = [path for path in linear if any(_names(it, path) for it in usual)]
        chosen = chosen or linear + (convolutions if sizes[0] > sizes[1] else [])
    else:
        chosen = []
        for pattern in patterns:
            if not (found := linear if pattern == _ALL else [path for path in layers if _names(pattern, path)]):
                raise Refusal(
                    f"lora.targets has {pattern}, which matches no linear layer, convolution or embedding of the base.",
                    _hint(pattern, model, whole) or suggest(pattern, {path.rpartition(".")[2] for path in layers}),
                )
            chosen += found
    if not chosen:
        raise Refusal("the model has no layer that LoRA could adapt.", "Name some in lora.targets.")
    return list(dict.fromkeys(chosen))


def _hint(pattern: str, model: nn.Module, whole: set[str]) -> str | None:
    if any(_names(pattern, name.rpartition(".")[0]) for name in whole):
        return "Those layers train in full, as the head or through lora.train."
    if any(it.dim() == 3 and ".experts." in name and pattern.endswith("proj") for name, it in model.named_parameters()):
        return "The experts are fused into tensors, not layers. For those, build a peft model with target_parameters."
    return None


def _takes_adapter(module: nn.Module) -> bool:
    is_dense = type(module) in _CONVOLUTIONS and vars(module)["groups"] == 1  # peft builds a subclass wrongly
    return is_dense or isinstance(module, nn.Linear) or is_transposed(module)


def _names(pattern: str, path: str) -> bool:
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}")
