"""summary.json, and the few lines that say what really runs. Does not import torch."""

import json
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import harness
from harness.checkpoint import hub
from harness.files import write_json

if TYPE_CHECKING:
    from harness.engines.base import Engine

NAME = "summary.json"


@cache
def versions() -> dict[str, str]:
    """The versions of Python and of the packages that decide results."""
    packages = {name: metadata.version(name) for name in ("torch", "torchvision", "fairscale", "hydra-core")}
    return {"fsdp-harness": harness.__version__, "python": platform.python_version(), **packages}


def describe(
    status: str, step: int, engine: "Engine", metrics: dict[str, float], classes: list[str] | None
) -> dict[str, Any]:
    """What the summary of every kind of job holds."""
    return {
        "status": status,
        "step": step,
        "engine": engine.config.name,
        "schedule": engine.schedule,
        "precision": engine.precision.name,
        "world_size": engine.world.size,
        "device": engine.world.device.type,
        "metrics": metrics,
        **({"classes": classes} if classes else {}),
        **({"revisions": dict(hub.commits)} if hub.commits else {}),
        "versions": versions(),
    }


def setup_lines(engine: "Engine") -> dict[str, str]:
    """The engine, ranks, precision and model, for the start-up lines."""
    shards = [engine.shards[param.index] for param in engine.layout.model_params]
    total = sum(shard.shape.numel() for shard in shards)
    frozen = sum(shard.shape.numel() for shard in shards if not shard.param.trainable)
    own, world = sum(shard.values.numel() for shard in shards), engine.world
    of_task = sum(it.shape.numel() for it in engine.layout.params if not it.teacher) - total
    counts = f"{total:,} parameters" + (f" ({frozen:,} frozen)" if frozen else "") + f", {own:,} on rank 0"
    return {
        "engine": f"{engine.describe()}\nschedule={engine.schedule}, {engine.schedule_reason}",
        "ranks": f"{world.size} on {world.device.type}",
        "precision": engine.precision.describe(),
        "model": f"{type(engine.model).__name__}, {counts}" + (f"; the task has {of_task:,}" if of_task else ""),
    }


def read(run: Path) -> dict[str, Any]:
    """Empty if there is none, or it is not one."""
    try:
        content = json.loads((run / NAME).read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) and "status" in content else {}


def write(run: Path, content: dict[str, Any]) -> None:
    """Replace the run's summary."""
    write_json(run / NAME, content)
