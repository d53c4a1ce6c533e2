"""`+callbacks=histograms`: logs a histogram of each trainable parameter's values and of its gradient."""

from typing import TYPE_CHECKING

from harness.config.parse import setting_value

if TYPE_CHECKING:
    from harness import Trainer


class Histograms:
    """Logs `weights/NAME` and `gradients/NAME` before the update of every step that is a multiple of `every`."""

    makes_requests = False

    def __init__(self, every: int = 100) -> None:
        self._every = setting_value(int, every, "callbacks.histograms.every", least=1)

    def on_before_update(self, trainer: "Trainer") -> None:
        """Collective. Log the histograms if they are due at this step."""
        if (trainer.steps + 1) % self._every == 0:
            trainer.log_histograms()
