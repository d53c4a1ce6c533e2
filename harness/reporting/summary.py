"""Reads and writes a run's summary.json, and formats the start-up lines about the engine.

The commands import this module before they launch any rank, so it must not import torch.
"""

import json
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import harness
from harness.files import write_json
from harness.pretrained import hub

if TYPE_CHECKING:
    from harness.engines.base import Engine

NAME = "summary.json"


@cache
def versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that a run's results depend on."""
    packages = {name: metadata.version(name) for name in ("torch", "torchvision", "fairscale", "hydra-core")}
    return {"fsdp-harness": harness.__version__, "python": platform.python_version(), **packages}


def describe(
    status: str, step: int, engine: "Engine", metrics: dict[str, float], classes: list[str] | None
) -> dict[str, Any]:
    """Return the entries of summary.json that every kind of job has.

    Args:
        status: The job's state, such as "running" or "finished".
        step: The number of steps that the model has been trained for.
        engine: The job's engine, which also knows its precision and its ranks.
        metrics: The latest metrics.
        classes: The class names of the training data, if it has any.
    """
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
    """Return the descriptions of `engine` and of its ranks, precision and model, for rank 0's `Console.facts`."""
    params = engine.layout.model_params
    total = sum(param.shape.numel() for param in params)
    frozen = sum(param.shape.numel() for param in params if not param.trainable)
    local = sum(engine.shards[param.index].region.numel for param in params)
    in_task = sum(param.shape.numel() for param in engine.layout.params if not param.teacher) - total
    counts = f"{total:,} parameters" + (f" ({frozen:,} frozen)" if frozen else "") + f", {local:,} on rank 0"
    return {
        "engine": f"{engine.describe()}\nschedule={engine.schedule}, {engine.schedule_reason}",
        "ranks": f"{engine.world.size} on {engine.world.device.type}",
        "precision": engine.precision.describe(),
        "model": f"{type(engine.model).__name__}, {counts}" + (f"; the task has {in_task:,}" if in_task else ""),
    }


def read(run: Path) -> dict[str, Any]:
    """Return the summary in the folder `run`, or an empty dict if the file is missing or is not a run's summary."""
    try:
        content = json.loads((run / NAME).read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) and "status" in content else {}


def write(run: Path, content: dict[str, Any]) -> None:
    """Atomically replace the summary in the folder `run` with `content`."""
    write_json(run / NAME, content)
