"""`harness train`."""

from typing import Any

from harness.distributed.world import current_world
from harness.errors import Stopped
from harness.jobs.spec import JobSpec
from harness.training.trainer import CommandTrainer


def train(spec: JobSpec) -> dict[str, Any]:
    """Collective. Returns the summary; of a run that a signal stopped, only how and where."""
    trainer = CommandTrainer(**spec.trainer_arguments(), folder=spec.run)
    try:
        return trainer.fit()
    except Stopped as stop:
        if not current_world().stop_points.is_agreed(stop):
            raise
        return {"status": "stopped", "step": trainer.steps, "signal": stop.signum}
