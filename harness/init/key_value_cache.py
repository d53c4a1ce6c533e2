"""Keeping a transformers model's key-value cache out of activation checkpointing and context parallelism.

Activation checkpointing runs a block again in the backward pass, which would append the block's keys and values to the
cache a second time. Under context parallelism, a call with a cache is not split by tokens, and so saves no memory.
"""

from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import unwrap_peft


def disable_with_gradients(model: nn.Module) -> None:
    """Turn off the cache of `model` in calls that have gradients, as transformers does under its own checkpointing.

    A call with gradients is refused if it passes `past_key_values`. A model with no cache is left as it is.

    The user's code may also call a transformers model inside `model`, such as the model without its head. Such a model
    loses its cache only in calls that say nothing about the cache.
    """
    core = unwrap_peft(model)
    if _has_cache(core):
        core.register_forward_pre_hook(_without_cache, with_kwargs=True)
    for inner in _outermost_and_headless(core):
        if inner is not core and _has_cache(inner):
            inner.register_forward_pre_hook(_WithoutDefaultCache(), with_kwargs=True)


def _has_cache(model: Any) -> bool:
    return is_transformers_model(model) and getattr(model.config.get_text_config(), "use_cache", False)


def _outermost_and_headless(module: Any) -> set[nn.Module]:
    """Return the outermost transformers models in `module`, and the `base_model` of each."""
    if is_transformers_model(module):
        return {module, module.base_model}
    return {inner for child in module.children() for inner in _outermost_and_headless(child)}


def _without_cache(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if not torch.is_grad_enabled():
        return args, kwargs
    # A value of None is refused too, since it is what a decoding loop would get from a call that had no cache.
    if "past_key_values" in kwargs and kwargs.get("use_cache") is not False:
        raise Refusal(
            "a key-value cache cannot be used with gradients under engine.activation_checkpointing or cp_size.",
            "Pass use_cache=False. Decode under torch.no_grad(), and compute the loss in one forward over the whole "
            "text.",
        )
    return args, kwargs | {"use_cache": False}


class _WithoutDefaultCache:
    """A forward pre-hook that turns off a cache which the caller has not asked for, if gradients flow through the call.

    Once the hook has done so, it treats every such call as `_without_cache` does.
    """

    def __init__(self) -> None:
        self._has_turned_off = False

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tensors = (value for values in (args, kwargs.values(), module.parameters()) for value in values)
        if not (
            torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in tensors)
        ):
            return args, kwargs
        self._has_turned_off |= "past_key_values" not in kwargs and kwargs.get("use_cache") is None
        return _without_cache(module, args, kwargs) if self._has_turned_off else (args, kwargs)
