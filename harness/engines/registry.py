"""Building the engine that a config names. Only that engine's library is imported."""

from importlib import import_module

from torch import Tensor, nn

from harness.config.schema import EngineConfig
from harness.distributed.world import World
from harness.engines import support
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.engines.native import static, watch
from harness.engines.native.ddp import NativeDdp
from harness.engines.native.engine import NativeEngine
from harness.engines.native.fsdp2 import NativeFsdp2
from harness.engines.on_demand.bindings import untrack
from harness.engines.precision import Precision

_CLASSES = {"fsdp2": "Fsdp2", "fsdp1": "Fsdp1", "fairscale": "Fairscale", "ddp": "Ddp"}
_NATIVE: dict[str, type[NativeEngine]] = {"fsdp2": NativeFsdp2, "ddp": NativeDdp}


def build(tree: nn.Module, config: EngineConfig, precision: Precision, world: World, users_code: str | None) -> Engine:
    """Collective. Put a model or a Tree on the engine, under the schedule that the config asks for.

    `users_code` says what code of the user's own, outside the model, may touch it. None if there is none.
    """
    for parameter in tree.parameters():
        take_back(parameter)
    layout = Layout(tree, config.wrap)
    mesh = world.mesh(support.shard_group_size(config, world.data_size, world.local_size))
    arguments = layout, config, precision, world, mesh
    if config.schedule == "on_demand" or config.name not in _NATIVE:
        engine = on_demand_class(config)(*arguments)
        engine.schedule_reason = "as set" if config.schedule == "on_demand" else f"as {config.name} has no other"
        return engine
    # A global hook, say, may be there on one rank only.
    obstacle = next(filter(None, world.gather(users_code or static.obstacle(layout))), None)
    if obstacle and config.schedule == "auto":
        engine = on_demand_class(config)(*arguments)
        engine.schedule_reason = f"as {obstacle}"
        return engine
    engine = _NATIVE[config.name](*arguments, is_static=not obstacle)
    if obstacle:
        engine.schedule_reason = f"as set; each use of a parameter is watched, as {obstacle}"
    else:
        engine.schedule_reason = "as the model is known to be static, and no code of your own touches it"
    return engine


def on_demand_class(config: EngineConfig) -> type[Engine]:
    """The class in `on_demand/NAME.py`. Asking for it imports the engine's library."""
    return getattr(import_module(f"harness.engines.on_demand.{config.name}"), _CLASSES[config.name])


def take_back(parameter: Tensor) -> None:
    """Make a parameter that an earlier engine took over an ordinary one again, or refuse if that cannot be done."""
    watch.require_unwatched(parameter)
    untrack(parameter)
