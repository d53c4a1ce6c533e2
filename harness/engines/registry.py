"""Finding an engine's class by its name. Only the chosen engine's library is imported."""

from importlib import import_module

from harness.config.schema import EngineConfig
from harness.engines.base import Engine

_CLASSES = {"fsdp2": "Fsdp2", "fsdp1": "Fsdp1", "fairscale": "Fairscale", "ddp": "Ddp"}


def engine_class(config: EngineConfig) -> type[Engine]:
    """The class in `harness/engines/NAME.py`."""
    return getattr(import_module(f"harness.engines.{config.name}"), _CLASSES[config.name])
