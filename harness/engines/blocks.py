"""Activation checkpointing and compilation of one unit, in place, so that no parameter changes its name."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def transform(module: nn.Module, checkpoints: bool, compiles: bool) -> None:
    forward: Any = module.forward
    if checkpoints:
        options: dict[str, Any] = {"use_reentrant": False}
        if running_statistics(module) and not compiles:  # the compiler does not repeat side effects
            options["context_fn"] = lambda: (nullcontext(), statistics_kept(module))
        forward = partial(checkpoint, forward, **options)
    if compiles:
        forward = torch.compile(forward)
    if checkpoints or compiles:
        module.forward = forward  # type: ignore[method-assign]


def running_statistics(module: nn.Module) -> list[torch.Tensor]:
    norms = (layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._NormBase))
    return [buffer for layer in norms for buffer in layer.buffers(recurse=False)]


@contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """Undo the block's updates to BatchNorm statistics: a recomputed or padding batch must not count."""
    saved = [(buffer, buffer.clone()) for buffer in running_statistics(module)]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)  # .data: backward has saved the buffer, though it does not read it
