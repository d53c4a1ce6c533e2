"""Looking at a model that has peft's adapters, whoever put them there. peft is not imported for one that has none."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from harness.checkpoint.description import unwrapped
from harness.engines.tree import base_of


def layers_of(model: nn.Module) -> dict[str, Any]:
    """peft's layers in the model, by path: those with adapters, and those with a trained copy of a module."""
    return {path: it for path, it in model.named_modules() if original_of(it) is not it}


def original_of(module: Any) -> nn.Module:
    """The module that one of peft's layers has taken the place of. Any other module is its own."""
    peft = sys.modules.get("peft")
    if peft and isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        return module.get_base_layer()
    return module.original_module if peft and isinstance(module, peft.utils.AuxiliaryTrainingWrapper) else module


def plain_names(model: nn.Module) -> dict[str, str] | None:
    """For each tensor but the adapters', the name that it had before peft came. None for a model that peft has left."""
    core = unwrapped(model)
    if not (layers := layers_of(core)) and core is model:
        return None
    prefix = next(f"{path}." if path else "" for path, it in model.named_modules() if it is core)
    names = {}
    for name, _ in [*core.named_parameters(remove_duplicate=False), *core.named_buffers(remove_duplicate=False)]:
        parts = name.split(".")
        depth = next((at for at in range(1, len(parts)) if ".".join(parts[:at]) in layers), 0)
        inner = parts[depth:]
        while depth and inner[0] in ("base_layer", "original_module", "modules_to_save"):
            inner = inner[2:] if inner[0] == "modules_to_save" else inner[1:]
        if not depth or (inner != parts[depth:] and not inner[0].startswith("lora_")):
            names[prefix + name] = ".".join(parts[:depth] + inner)
    return names


def starts_from_weights(model: nn.Module) -> bool:
    """Whether peft has computed an adapter's first values from the base's, as it does for DoRA and PiSSA."""
    configs = (getattr(model, "peft_config", None) or {}).values()
    inits = [getattr(it, "init_lora_weights", True) for it in configs]
    usual = (True, False, "gaussian", "orthogonal")
    return any(getattr(it, "use_dora", False) for it in configs) or any(it not in usual for it in inits)


def start_as_base(model: nn.Module, loads_weights: bool) -> bool:
    """Whether only adapters train, and they are known to begin with no effect. Loaded weights may give them one."""
    plain, named = plain_names(model), dict(model.named_parameters())
    if plain is None or any(it.requires_grad for name, it in named.items() if name in plain):
        return False
    outputs = [it for name, it in named.items() if ".lora_B." in name or ".lora_embedding_A." in name]
    are_zero = bool(outputs) and not starts_from_weights(model) and not any(it.is_meta or it.any() for it in outputs)
    return bool(base_of(model)) or (are_zero and not loads_weights)


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Inside the block the model is its base. Unlike peft's own switch, it leaves `requires_grad` as it found it."""
    layers = [it for it in layers_of(model).values() if not it.disable_adapters]
    flags = [(it, it.requires_grad) for layer in layers for it in layer.parameters()]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
