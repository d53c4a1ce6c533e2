"""`harness train`: builds a Trainer from the config, and fits it."""

from typing import Any

from harness.distributed.world import current_world
from harness.errors import Stopped
from harness.jobs.spec import JobSpec
from harness.training.trainer import CommandTrainer


def train(spec: JobSpec) -> dict[str, Any]:
    """Collective. Train as `spec` says, and return the run's summary.

    If a signal stops all ranks at the same point, the summary has only the status, the step and the signal.

    Raises:
        Stopped: A signal stopped this rank at once, without agreement among the ranks, as a second Ctrl-C does.
    """
    trainer = CommandTrainer(**spec.trainer_arguments(), folder=spec.run)
    try:
        return trainer.fit()
    except Stopped as stop:
        if not current_world().stop_points.is_agreed(stop):
            raise
        return {"status": "stopped", "step": trainer.steps, "signal": stop.signum}
