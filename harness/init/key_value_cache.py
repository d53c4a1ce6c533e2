"""Keeping a transformers model's key-value cache out of activation checkpointing and context parallelism.

Activation checkpointing runs a block again in the backward pass, which would append the block's keys and values to the
cache a second time. Under context parallelism, a call with a cache is not split by tokens, and so saves no memory.
"""

from typing import Any

import torch
from torch import nn

from harness.errors import Refusal
from harness.pretrained.conversions import is_transformers_model


def disable_with_gradients(model: nn.Module) -> None:
    """Turn off the cache of `model` in calls that have gradients, as transformers does under its own checkpointing.

    `model` may be a wrapper around transformers models. A call with gradients is refused if it passes
    `past_key_values`. A model with no cache is left as it is.
    """
    if not is_transformers_model(model):
        for child in model.children():
            disable_with_gradients(child)
        return
    published: Any = model
    for core in dict.fromkeys([published, published.base_model]):  # A loss may call the model without its head.
        if is_transformers_model(core) and getattr(core.config.get_text_config(), "use_cache", False):
            core.register_forward_pre_hook(_without_cache, with_kwargs=True)


def _without_cache(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if not torch.is_grad_enabled():
        return args, kwargs
    if kwargs.get("past_key_values") is not None and kwargs.get("use_cache") is not False:
        raise Refusal(
            "a key-value cache cannot be used with gradients under engine.activation_checkpointing or cp_size.",
            "Decode under torch.no_grad(), and compute the loss in one forward over the whole text.",
        )
    return args, kwargs | {"use_cache": False}
