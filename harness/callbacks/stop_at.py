"""`+callbacks=stop_at`: end the run once a validation metric has reached a target."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from harness.errors import Refusal, suggest

if TYPE_CHECKING:
    from harness import Trainer


class StopAt:
    """Asks for a stop when `metric` is at least `above`, or at most `below`."""

    def __init__(self, metric: str, above: float | None = None, below: float | None = None) -> None:
        targets = [it for it in (above, below) if it is not None]
        if not targets or not all(type(it) in (int, float) for it in targets):
            raise Refusal("the callback StopAt has no target.", "Set its `above` or its `below` to a number.")
        self._metric, self._above, self._below = metric, above, below

    def on_train_start(self, trainer: "Trainer") -> None:
        """A resumed run that had reached the target makes no further step."""
        self._check(trainer, trainer.metrics)

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Compare the new value with the target."""
        if self._metric not in metrics:
            raise Refusal(
                f"the callback StopAt watches {self._metric}, which is no metric.", suggest(self._metric, metrics)
            )
        self._check(trainer, metrics)

    def _check(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        value = metrics.get(self._metric, float("nan"))
        if (self._above is not None and value >= self._above) or (self._below is not None and value <= self._below):
            trainer.request_stop()
