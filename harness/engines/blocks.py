"""Activation checkpointing and compilation of the units, in place, so that no parameter changes its name."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.compat.torch_names import NormBase
from harness.config.schema import EngineConfig
from harness.engines.layout import Layout
from harness.engines.param_casts import with_param_casts


def transform(layout: Layout, config: EngineConfig, gathers: bool, mixed: bool, device: torch.device) -> None:
    """Wrap each unit's `forward` in compilation, then in the casts of its parameters, then in checkpointing.

    The order matters. The compiler cannot trace the casts, so they go outside it. A recomputation must make them
    again, so they go inside the checkpointing.
    """
    outermost = layout.outermost()
    for unit in [*layout.units, layout.root]:
        module, chosen = unit.module, unit.module in outermost
        forward: Any = (plain := module.forward)
        if config.compile and chosen:
            forward = torch.compile(forward)
        if gathers:
            forward = with_param_casts(unit, forward, mixed, device)
        if config.activation_checkpointing and chosen:
            forward = partial(checkpoint, forward, use_reentrant=False, context_fn=partial(_contexts, module))
        if forward is not plain:
            module.forward = forward  # type: ignore[method-assign]


def _contexts(module: nn.Module) -> tuple[Any, Any]:
    return nullcontext(), statistics_kept(module)


def running_statistics(module: nn.Module) -> list[torch.Tensor]:
    """The buffers of the module's BatchNorm and InstanceNorm layers."""
    norms = (layer for layer in module.modules() if isinstance(layer, NormBase))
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
