"""Choosing the schedule, and building the engine that a config names. fairscale is imported only if it is used.

The *schedule* says who decides when to unshard and reduce. On the native schedule the hooks of FSDP2 or DDP decide, and
that is safe only for a *static* model, as native/static.py defines it. On the on-demand schedule the harness decides.
"""

from dataclasses import replace
from importlib import import_module

from torch import Tensor, nn

from harness.config.schema import EngineConfig
from harness.distributed.mesh import ParallelDims
from harness.distributed.world import World
from harness.engines import support
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.engines.native import static, watch
from harness.engines.native.ddp import NativeDdp
from harness.engines.native.engine import NativeEngine
from harness.engines.native.fsdp2 import NativeFsdp2
from harness.engines.on_demand.bindings import untrack
from harness.engines.transforms.precision import Precision

_CLASSES = {"fsdp2": "Fsdp2", "fsdp1": "Fsdp1", "fairscale": "Fairscale", "ddp": "Ddp"}
_NATIVE: dict[str, type[NativeEngine]] = {"fsdp2": NativeFsdp2, "ddp": NativeDdp}


def build(
    tree: nn.Module, config: EngineConfig, precision: Precision, world: World, users_code: str | None, quantizes: bool
) -> Engine:
    """Collective. Build the engine, under the schedule that the config asks for or that suits the model.

    Args:
        tree: The model, or the tree of the model and the task's modules.
        config: The `engine` section of the config.
        precision: The number format to compute in.
        world: The job's ranks.
        users_code: The user's code outside the model, such as a callback, may touch the model. This is a phrase for
            messages that names such code, or None if the job has none. With such code, `schedule=auto` chooses the
            on-demand schedule, unless an option needs the native one.
        quantizes: Whether to keep LoRA's base in 4 bits.
    """
    support.check(config, quantizes)
    for parameter in tree.parameters():
        restore_plain_parameter(parameter)
    layout = Layout(tree, config.wrap)
    mesh = world.mesh(parallel_dims(config, world.size, world.local_size))
    arguments = layout, config, precision, world, mesh
    if config.schedule == "on_demand" or config.name not in _NATIVE:
        engine = on_demand_class(config)(*arguments)
        engine.schedule_reason = "as set" if config.schedule == "on_demand" else f"as {config.name} has no other"
        return engine
    # An obstacle is a reason not to run natively, such as a global hook. It may exist on one rank only, but all ranks
    # must choose the same schedule.
    obstacle = next(filter(None, world.gather(users_code or static.why_not_static(layout))), None)
    if not runs_natively(config, quantizes, obstacle):
        engine = on_demand_class(config)(*arguments)
        engine.schedule_reason = f"as {obstacle}"
        return engine
    engine = _NATIVE[config.name](*arguments, quantizes, is_static=not obstacle)
    if obstacle:
        needs_native = support.native_only_options(config, quantizes)
        why = f"for {needs_native[0]}" if needs_native else "as set"
        engine.schedule_reason = f"{why}; each use of a parameter is watched, as {obstacle}"
    else:
        engine.schedule_reason = "as the model is known to be static, and no code of your own touches it"
    return engine


def runs_natively(config: EngineConfig, quantizes: bool, obstacle: str | None) -> bool:
    """Return whether an engine that has both schedules takes the native one under `config`.

    `quantizes` says whether LoRA's base is kept in 4 bits. `obstacle` says why the model is not known to be static, and
    is None for a static model.
    """
    if config.schedule != "auto":
        return config.schedule == "native"
    return not obstacle or bool(support.native_only_options(config, quantizes))


def footprint(config: EngineConfig, quantizes: bool, obstacle: str | None) -> support.EngineFootprint:
    """Return the engine's use of memory under `config`. `quantizes` and `obstacle` are as in `runs_natively`."""
    engine = support.ENGINES[config.name]
    if engine.runs_natively and runs_natively(config, quantizes, obstacle):
        # FSDP2's own hooks keep a unit's all-gather buffer until the next unit has been gathered.
        return replace(engine.footprint, gather_copies=2)
    return engine.footprint


def parallel_dims(config: EngineConfig, world_size: int, local_size: int) -> ParallelDims:
    """Return the mesh that `config` asks for, for `world_size` ranks with `local_size` on each machine."""
    group_size = support.shard_group_size(config, world_size, local_size)
    sizes = config.tp_size, config.cp_size, config.ep_size
    return ParallelDims(world_size // group_size, group_size // config.tp_size, *sizes)


def on_demand_class(config: EngineConfig) -> type[Engine]:
    """Return the on-demand class of the engine that `config` names. This imports the engine's library."""
    return getattr(import_module(f"harness.engines.on_demand.{config.name}"), _CLASSES[config.name])


def restore_plain_parameter(parameter: Tensor) -> None:
    """Turn `parameter` back into an ordinary Parameter, if an earlier engine has taken it over.

    Raises:
        Refusal: The earlier engine ran on the native schedule, which cannot give a parameter back.
    """
    watch.require_unwatched(parameter)
    untrack(parameter)
