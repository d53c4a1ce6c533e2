"""Building the engine that a config names. Only that engine's library is imported."""

from importlib import import_module

from torch import nn

from harness.config.schema import EngineConfig
from harness.distributed.world import World
from harness.engines import support
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.engines.on_demand.bindings import untrack
from harness.engines.precision import Precision

_CLASSES = {"fsdp2": "Fsdp2", "fsdp1": "Fsdp1", "fairscale": "Fairscale", "ddp": "Ddp"}


def build(tree: nn.Module, config: EngineConfig, precision: Precision, world: World) -> Engine:
    """Collective. Put a model or a Tree on the engine."""
    for parameter in tree.parameters():
        untrack(parameter)
    layout = Layout(tree, config.wrap)
    mesh = world.mesh(support.shard_group_size(config, world.data_size, world.local_size))
    return on_demand_class(config)(layout, config, precision, world, mesh)


def on_demand_class(config: EngineConfig) -> type[Engine]:
    """The class in `on_demand/NAME.py`. Asking for it imports the engine's library."""
    return getattr(import_module(f"harness.engines.on_demand.{config.name}"), _CLASSES[config.name])
