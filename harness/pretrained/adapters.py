"""Inspecting a model that has peft's adapters, whether `lora.rank` or the user's code has added them.

These functions do not import peft to inspect a model. If nothing else has imported peft, the model cannot have
adapters.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from harness.engines.tree import base_of
from harness.errors import Refusal
from harness.pretrained.description import named_tensors, unwrap_peft


def import_peft(cause: str) -> Any:
    """Return the peft package. If it is not installed, raise a Refusal with this `cause`."""
    try:
        import peft
    except ImportError:
        raise Refusal(cause, "Install the lora extra.") from None
    return peft


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Return peft's layers in `model`, by path: the layers with adapters, and the wrappers of `modules_to_save`."""
    return {path: module for path, module in model.named_modules() if original_of(module) is not module}


def original_of(module: Any) -> nn.Module:
    """Return the module that `module` has replaced, if it is one of peft's layers; and otherwise `module` itself."""
    peft = sys.modules.get("peft")
    if peft and isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        return module.get_base_layer()
    if peft and isinstance(module, peft.utils.AuxiliaryTrainingWrapper):
        return module.original_module
    return module


def original_names(model: nn.Module) -> dict[str, str]:
    """Map the name of each parameter and buffer of `model` to the name that it had before peft changed the model.

    The adapters' own tensors are left out. The result is empty for a model that peft has not changed.
    """
    core = unwrap_peft(model)
    layers = layers_of(core)
    if not layers and core is model:
        return {}
    prefix = next(f"{path}." if path else "" for path, module in model.named_modules() if module is core)
    originals = {}
    for name in named_tensors(core):
        # Split the name into the path of the peft layer that it lies in, if any, and the rest.
        parts = name.split(".")
        depth = next((end for end in range(1, len(parts)) if ".".join(parts[:end]) in layers), 0)
        rest = parts[depth:]
        while depth and rest[0] in ("base_layer", "original_module", "modules_to_save"):
            rest = rest[2:] if rest[0] == "modules_to_save" else rest[1:]  # skip the adapter's name too
        is_adapter = depth and (rest == parts[depth:] or rest[0].startswith("lora_"))
        if not is_adapter:
            originals[prefix + name] = ".".join(parts[:depth] + rest)
    return originals


def starts_from_weights(model: nn.Module) -> bool:
    """Return whether peft has initialised an adapter of `model` from the frozen weights, as for DoRA and PiSSA."""
    return any(
        getattr(config, "use_dora", False)
        or getattr(config, "init_lora_weights", True) not in (True, False, "gaussian", "orthogonal")
        for config in (getattr(model, "peft_config", None) or {}).values()
    )


def starts_as_base(model: nn.Module, loads_weights: bool) -> bool:
    """Return whether `model` with its adapters disabled always computes what the model computed when the run began.

    That holds if only the adapters train, and if they are known to start with no effect on the output. The adapters
    that `lora.rank` adds always start so. Adapters that the user's code has added start so if one of LoRA's two
    matrices is zero and `loads_weights` is false. `loads_weights` says whether `init.weights` will be loaded, which
    could overwrite the zeros.
    """
    originals, params = original_names(model), dict(model.named_parameters())
    if not originals or any(param.requires_grad for name, param in params.items() if name in originals):
        return False
    if base_of(model):
        return True
    factors = [param for name, param in params.items() if ".lora_B." in name or ".lora_embedding_A." in name]
    if loads_weights or not factors or starts_from_weights(model):
        return False
    return not any(factor.is_meta or factor.any() for factor in factors)


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Disable the adapters of `model` inside the block. Unlike peft's own switch, this restores `requires_grad`."""
    layers = [layer for layer in layers_of(model).values() if not layer.disable_adapters]
    before = [(param, param.requires_grad) for layer in layers for param in layer.parameters()]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for param, requires_grad in before:
            param.requires_grad_(requires_grad)
