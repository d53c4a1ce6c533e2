"""`+callbacks=stop_at`: ends the run once a validation metric has reached a target."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from harness.errors import Refusal, suggest

if TYPE_CHECKING:
    from harness import Trainer


class StopAt:
    """Requests a stop when the validation metric named `metric` is at least `above`, or at most `below`.

    Raises:
        Refusal: Neither `above` nor `below` is given, or one of them is not a number.
    """

    def __init__(self, metric: str, above: float | None = None, below: float | None = None) -> None:
        targets = [target for target in (above, below) if target is not None]
        if not targets or not all(type(target) in (int, float) for target in targets):
            raise Refusal("the callback StopAt has no target.", "Set its `above` or its `below` to a number.")
        self._metric, self._above, self._below = metric, above, below

    def on_train_start(self, trainer: "Trainer") -> None:
        """Check the last validation of a resumed run, so that a run which has reached the target stops at once."""
        self._check(trainer, trainer.metrics)

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Compare the metric's new value with the target. Raises `Refusal` if `metrics` lacks the metric."""
        if self._metric not in metrics:
            raise Refusal(
                f"the callback StopAt watches {self._metric}, which is no metric.", suggest(self._metric, metrics)
            )
        self._check(trainer, metrics)

    def _check(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        value = metrics.get(self._metric, float("nan"))
        if (self._above is not None and value >= self._above) or (self._below is not None and value <= self._below):
            trainer.request_stop()
