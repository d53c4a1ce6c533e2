"""The `lora` section: adding peft's adapters to a model as it is built, and freezing the rest.

The adapters are added inside the model's factory. So, as with any other layer, their initial values depend on the
run's seed, and computing those values can wait until the model is sharded (see `deferred.py`). The frozen parameters
are marked as the *base*, which the engines keep with no fp32 copy, gradient or optimizer state.
"""

import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from harness.config.parse import matches
from harness.config.schema import LoraConfig
from harness.config.sections import ModelSettings
from harness.engines.layout import list_parameters
from harness.engines.tree import mark_base
from harness.errors import Refusal, first_line, listing, suggest
from harness.init import weights
from harness.parallel.forwards import replace_forward, shadowing
from harness.pretrained import adapters
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import hints_of
from harness.pretrained.stored_model import without_adapter

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def with_adapters(factory: Callable[[], nn.Module], config: ModelSettings) -> Callable[[], nn.Module]:
    """Return a factory that adds adapters to the model of `factory`; or `factory` itself, if `config` asks for none.

    Raises:
        Refusal: peft is not installed, or `lora.quantize` cannot be honoured.
    """
    if config.lora.quantize and config.precision.name == "float8":
        raise Refusal("the layers of a 4-bit base (lora.quantize) cannot compute in float8.", "Use precision=bf16.")
    if config.lora.rank is None:
        return factory
    # Import peft now. Inside the factory, the import's tensor operations would be traced as part of the constructor.
    adapters.import_peft("lora.rank needs peft.")
    return partial(_build, factory, config)


def scale_of(config: LoraConfig) -> float:
    """Return the factor on an adapter's output under `config`: alpha / rank, or 1 if alpha is not set."""
    return config.alpha / config.rank if config.alpha and config.rank else 1.0


def is_transposed(layer: nn.Module) -> bool:
    """Return whether the weight of `layer` has a row for each input, as in an embedding or GPT-2's linear layers."""
    return isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"


def _build(factory: Callable[[], nn.Module], config: ModelSettings) -> nn.Module:
    """Build the model, add the adapters, and freeze the base."""
    import peft

    if not isinstance(model := factory(), nn.Module):
        return model  # `construction.py` refuses a result that is not a module, with a message that names its type
    if adapters.layers_of(model):
        raise Refusal("lora.rank is set, but the model has peft's adapters already.", "Use only one of the two.")
    trained = _fully_trained(model, config.lora.train, config.init.allow_missing)
    paths, experts = _target_paths(model, config.lora.targets, trained), fused_experts(model)
    fused = [path for path in paths if path in experts]
    if fused and (config.lora.dropout or config.engine.ep_size > 1 or config.engine.tp_size > 1):
        cure = "Leave lora.dropout at 0, and engine.tp_size and ep_size at 1; or adapt only other layers."
        raise Refusal("an adapter on fused experts is added to their whole weights.", cure)
    paths = [path for path in paths if path not in fused]
    settings = peft.LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha or config.lora.rank,
        lora_dropout=config.lora.dropout,
        target_modules=paths,
        target_parameters=fused or None,
    )
    with warnings.catch_warnings():
        # peft warns about transposed and tied layers, but the harness's export handles both.
        warnings.simplefilter("ignore", UserWarning)
        try:
            peft.inject_adapter_in_model(settings, model)
        except (ValueError, TypeError) as error:
            raise Refusal(
                f"peft cannot adapt these layers: {first_line(error)}", "Name other layers in lora.targets."
            ) from None
    layers = adapters.layers_of(model)
    for path in [path for path, layer in layers.items() if fused and hasattr(layer, "parameter_name")]:
        wrapper = layers.pop(path)
        replace_forward(wrapper, partial(_run_adapted_experts, wrapper))
    if disputed := set(paths) ^ set(layers):
        raise Refusal(f"peft and lora.targets disagree on {listing(sorted(disputed), 3)}.", "Name the layers in full.")
    # In eval mode, torch's fused encoder would read the layers' weights and skip their adapters.
    # These two flags turn that fast path off.
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and adapters.layers_of(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and adapters.layers_of(module):
            module.use_nested_tensor = False
    originals = adapters.original_names(model)
    for name, param in model.named_parameters():
        param.requires_grad_(name not in originals or without_adapter(name) in trained)
    mark_base(model, {name for name, param in model.named_parameters() if not param.requires_grad})
    return model


def _run_adapted_experts(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the fused experts inside peft's `wrapper`, with the wrapper's adapter added to the parameter that it adapts.

    This replaces the wrapper's own `forward`, which registers a parametrization in each call. A parametrization moves
    the parameter to another module, where the engine would not find it.
    """
    if wrapper.disable_adapters:
        return wrapper.base_layer(*args, **kwargs)
    adapted = wrapper.get_param() + wrapper.get_delta_weight("default")
    with shadowing(wrapper.get_base_layer(), wrapper.parameter_name, adapted):
        return wrapper.base_layer(*args, **kwargs)


def fused_experts(model: nn.Module) -> list[str]:
    """Return the names of the parameters of `model` that hold one matrix for each expert of a layer."""
    return [name for name, param in model.named_parameters() if param.dim() == 3 and ".experts." in f".{name}"]


def _fully_trained(model: Any, patterns: list[str], allow_missing: list[str]) -> set[str]:
    """Return all names of the parameters that train in full, and not through an adapter.

    These are the parameters that `lora.train` names, and those for which the base's file may have no values: a
    classifier's head, the layers that have grown for added tokens, and the parameters that `init.allow_missing` lists.
    """
    chosen = [
        param for pattern in patterns for param in weights.select_params(model, "lora.train", pattern, f"*.{pattern}")
    ]
    hints = hints_of(model)
    new = [*allow_missing, *hints.get("new", []), *hints.get("grown", [])]
    if is_transformers_model(model) and not model.can_generate() and model.get_output_embeddings() is None:
        if model.base_model is not model:  # a classifier; everything outside `base_model` is its head
            new += [name for name, child in model.named_children() if child is not model.base_model]
    elif isinstance(timm_config := getattr(model, "pretrained_cfg", None), dict):
        classifier = timm_config.get("classifier") or []
        new += [classifier] if isinstance(classifier, str) else classifier
    chosen += [param for param in list_parameters(model) if any(matches(name, new) for name in param.names)]
    return {name for param in chosen for name in param.names}


def _target_paths(model: Any, patterns: list[str] | None, trained: set[str]) -> list[str]:
    """Return the paths of the layers that get an adapter: those that `lora.targets` names, or else the default ones.

    *Fused experts* keep the matrices of all experts in one parameter, and not in layers. For them, the result has that
    parameter's name in place of a layer's path. `trained` has the names of the parameters that train in full. A layer
    whose weight is among them gets no adapter.
    """
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_DEFAULTS

    model_type = getattr(getattr(model, "config", None), "model_type", None) or ""
    layers = _adaptable_layers(model, model_type, trained)
    # The output layer, tied layers, embeddings and routers get an adapter only if a pattern names them.
    output = model.get_output_embeddings() if is_transformers_model(model) else None
    tied = {name for param in list_parameters(model) if len(param.names) > 1 for name in param.names}
    convolutions, linear = [], []
    for path, layer in layers.items():
        if layer is output or f"{path}.weight" in tied or isinstance(layer, nn.Embedding):
            continue
        if isinstance(layer, _CONVOLUTIONS):
            convolutions.append(path)
        elif "router" not in type(layer).__name__.lower():  # a router returns more than its linear layer's output
            linear.append(path)

    def numel(paths: list[str]) -> int:
        return sum(layers[path].weight.numel() for path in paths)

    chosen = []
    if patterns is None:
        chosen = [path for path in linear if any(_selects(name, path) for name in PEFT_DEFAULTS.get(model_type, []))]
        if not chosen:
            chosen = linear + convolutions if numel(convolutions) > numel(linear) else linear
    for pattern in patterns or []:
        found = linear if pattern == "all-linear" else [path for path in layers if _selects(pattern, path)]
        if not found or "experts" in pattern:
            found = found + [
                name for name in fused_experts(model) if name not in trained and _selects_fused(pattern, name)
            ]
        if not found:
            raise Refusal(
                f"lora.targets has {pattern}, which matches no linear layer, convolution or embedding of the base.",
                _cure_for_unmatched(pattern, layers, trained),
            )
        chosen += found
    if not chosen:
        raise Refusal("the model has no layer that LoRA could adapt.", "Name some in lora.targets.")
    return list(dict.fromkeys(chosen))


def _adaptable_layers(model: nn.Module, model_type: str, trained: set[str]) -> dict[str, Any]:
    """Return, by path, the layers of the base on which an adapter would work."""
    # Leave out the layers whose `forward` is never called, since an adapter on such a layer would do nothing.
    # MultiheadAttention reads the weight of `out_proj` directly, and Mamba's kernels read the weights of three layers.
    modules = {path: module for path, module in model.named_modules() if path}
    uncalled = {f"{path}.out_proj" for path, module in modules.items() if isinstance(module, nn.MultiheadAttention)}
    if "mamba" in model_type or model_type in ("falcon_h1", "nemotron_h"):
        uncalled |= {path for path in modules if path.endswith((".out_proj", ".conv1d", ".dt_proj"))}
    return {
        path: module
        for path, module in modules.items()
        if _takes_adapter(module) and path not in uncalled and f"{path}.weight" not in trained
    }


def _takes_adapter(module: Any) -> bool:
    """Return whether the module is a linear layer, an embedding, or one of torch's convolutions with `groups=1`."""
    is_plain_convolution = type(module) in _CONVOLUTIONS and module.groups == 1  # peft mishandles subclasses
    return is_plain_convolution or isinstance(module, nn.Linear) or is_transposed(module)


def _cure_for_unmatched(pattern: str, layers: dict[str, Any], trained: set[str]) -> str:
    if any(_selects(pattern, name.rpartition(".")[0]) for name in trained):
        return "The layers that it matches already train in full, as the head or through lora.train."
    return suggest(pattern, {path.rpartition(".")[2] for path in layers})


def _selects(pattern: str, path: str) -> bool:
    """Return whether the shell-style pattern matches the whole path, or its last components."""
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}")


def _selects_fused(pattern: str, name: str) -> bool:
    """Return whether the pattern matches the fused experts' parameter `name`, or the module that holds the parameter.

    `gate_up_proj` joins two projections, so the patterns `gate_proj` and `up_proj` match it too.
    """
    names = [name, name.rpartition(".")[0], name.replace("gate_up_", "gate_"), name.replace("gate_up_", "up_")]
    return any(_selects(pattern, path) for path in names)
