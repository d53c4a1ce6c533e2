"""Prepares a model's modules for an engine: moves their buffers, and adds checkpointing and compilation.

A *unit* is a module whose parameters are unsharded together, usually one block of the model.

No module is replaced. A transformed module gets a `forward` attribute of its own, so names and classes stay the same.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.torch_names import NormBase, buffer_slots
from harness.config.schema import EngineConfig
from harness.engines.layout import Layout
from harness.engines.transforms import offload
from harness.engines.transforms.activation_checkpoint import ActivationCheckpointer
from harness.engines.transforms.compilation import Compiler, outside_units
from harness.engines.transforms.offload import HostCopy
from harness.engines.tree import model_of
from harness.parallel.forwards import replace_forward, wrap_forward
from harness.parallel.model import ParallelModel

Scope = Callable[[nn.Module], AbstractContextManager[Any]]


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """Move the buffers of `model` to `device`. A buffer that several modules share stays shared."""
    moved: dict[int, torch.Tensor] = {}
    for module in model.modules():
        # On CUDA, an RNN's `flatten_parameters` would move the RNN's weights out of the engine's storage.
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters = _do_nothing  # type: ignore[method-assign]
        for name, buffer in buffer_slots(module).items():
            if buffer is not None:
                buffer_slots(module)[name] = moved.setdefault(id(buffer), buffer.to(device))


def _do_nothing() -> None:
    """Stand in for `flatten_parameters`. Unlike a lambda, this function can be pickled with the model."""


def transform(
    layout: Layout,
    config: EngineConfig,
    checkpointer: ActivationCheckpointer,
    scope: Scope,
    compiler: Compiler | None,
    parallel: list[ParallelModel],
    to_host: Callable[[Tensor], HostCopy] = HostCopy,
) -> None:
    """Wrap the `forward` of each outermost unit. With a `compiler`, also compile the modules outside the units.

    The wrappers are, from the innermost to the outermost: compilation, the division of the tokens among the ranks,
    activation checkpointing, and the offload of activations.

    Args:
        layout: The model and its units.
        config: The `engine` section, which says which wrappers to add.
        checkpointer: Runs the checkpointed units.
        scope: Returns a context in which a module's parameters are unsharded. The context is entered inside activation
            checkpointing, because a recomputation skips the module's hooks. It is entered outside the compiled code,
            because compiled code cannot unshard.
        compiler: None if nothing is to be compiled.
        parallel: The models under tensor or context parallelism, whose blocks may run on only this rank's tokens.
        to_host: Copies an activation's storage to host memory.
    """
    model, units = model_of(layout.root.module), layout.outermost()
    others = outside_units(model, units) if compiler else []
    if compiler:
        names = {module: path or "model" for path, module in model.named_modules()}
        for module in units + others:
            replace_forward(module, compiler.forward_of(module, names[module]))
    for parallel_model in parallel:
        parallel_model.wrap_blocks()
    if compiler or config.activation_checkpointing:
        for module in units + others:
            wrap_forward(module, _in_scope, scope, module)
    if config.activation_checkpointing:
        for module in units[:: config.recompute_every]:
            wrap_forward(module, checkpointer.call, module, config.keep_matmuls)
    if config.offload_activations:
        for module in units:
            wrap_forward(module, offload.call, module, to_host)


def _in_scope(scope: Scope, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with scope(module):
        return forward(*args, **kwargs)


def running_statistics(module: nn.Module, kinds: Any = NormBase) -> list[torch.Tensor]:
    """Return the buffers of the norm layers in `module`.

    `kinds` are the classes that count as norm layers. By default they are BatchNorm and InstanceNorm.
    """
    norms = (layer for layer in module.modules() if isinstance(layer, kinds))
    return [buffer for layer in norms for buffer in layer.buffers(recurse=False)]


@contextmanager
def preserve_statistics(module: nn.Module, is_synced: bool) -> Iterator[None]:
    """Return a context that, when it ends, undoes the updates to the running statistics in `module`.

    A rank that has no samples runs a stand-in batch in this context. `is_synced` says whether BatchNorm is synchronised
    across the ranks. If so, BatchNorm's updates are kept, since they already leave out the stand-in batch.
    """
    kinds = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d) if is_synced else NormBase
    saved = [(buffer, buffer.clone()) for buffer in running_statistics(module, kinds)]
    try:
        yield
    finally:
        for buffer, values in saved:
            # `.data` hides the write from autograd, which has saved the buffer for backward but does not read it.
            buffer.data.copy_(values)
