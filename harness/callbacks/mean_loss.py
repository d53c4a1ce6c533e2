"""`+callbacks=mean_loss`: the training loss as a mean over steps, where `train/loss` is one step's."""

from typing import TYPE_CHECKING

from harness.callbacks.options import whole_number

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class MeanLoss:
    """Logs `train/mean_loss`, over all samples or tokens since it last did, every so many steps."""

    makes_requests = False

    def __init__(self, every: int | None = None) -> None:
        self._every = whole_number(every, "every")
        self._total = self._count = 0.0
        self._unread: list[StepStats] = []  # reading one makes the host wait for the GPU

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """Count the step, and log the mean if it is due."""
        self._unread.append(stats)
        if trainer.steps % (self._every or trainer.config.trainer.log_every) == 0:
            self._read()
            if self._count:
                trainer.log({"train/mean_loss": self._total / self._count})
            self._total = self._count = 0.0

    def state_dict(self) -> dict[str, float]:
        """The sums since the last logged mean."""
        self._read()
        return {"total": self._total, "count": self._count}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Go on from saved sums."""
        self._total, self._count, self._unread = state["total"], state["count"], []

    def _read(self) -> None:
        for stats in (stats for stats in self._unread if not stats.skipped):
            self._total += stats.loss * stats.count
            self._count += stats.count
        self._unread = []
