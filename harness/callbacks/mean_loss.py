"""`+callbacks=mean_loss`: logs the training loss averaged over several steps, whereas `train/loss` is one step's."""

from typing import TYPE_CHECKING

from harness.config.parse import setting_value

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class MeanLoss:
    """Logs `train/mean_loss`, the mean loss over all samples or tokens since its last report.

    `every` is the number of steps between reports, and defaults to `trainer.log_every`.
    """

    makes_requests = False

    def __init__(self, every: int | None = None) -> None:
        self._every = setting_value(int | None, every, "callbacks.mean_loss.every", least=1)
        self._total = self._count = 0.0
        # Reading a step's loss waits for the GPU, so the losses are read only when their sum is needed.
        self._unread: list[StepStats] = []

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """Count the step, and log the mean if it is due."""
        self._unread.append(stats)
        if trainer.steps % (self._every or trainer.config.trainer.log_every) == 0:
            self._add_unread()
            if self._count:
                trainer.log({"train/mean_loss": self._total / self._count})
            self._total = self._count = 0.0

    def state_dict(self) -> dict[str, float]:
        """Return the sums that have built up since the last report."""
        self._add_unread()
        return {"total": self._total, "count": self._count}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Continue from the sums in `state`."""
        self._total, self._count, self._unread = state["total"], state["count"], []

    def _add_unread(self) -> None:
        for stats in self._unread:
            if not stats.skipped:
                self._total += stats.loss * stats.count
                self._count += stats.count
        self._unread = []
