"""`+callbacks=sample_grid`: logs a grid of the images that a generative model makes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torchvision.utils import make_grid

from harness.config.parse import setting_value
from harness.errors import Refusal

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class SampleGrid:
    """Logs `val/generated`, from the task's `sample(model, count)`. The noise is the same each time.

    Args:
        count: The number of images.
        every: The number of steps between grids. By default there is one after each validation.
    """

    makes_requests = False

    def __init__(self, count: int = 32, every: int | None = None) -> None:
        self._count = setting_value(int, count, "callbacks.sample_grid.count", least=1)
        self._every = setting_value(int | None, every, "callbacks.sample_grid.every", least=1)

    def on_train_start(self, trainer: "Trainer") -> None:
        """Refuse a task that cannot make samples."""
        if not callable(getattr(trainer.task, "sample", None)):
            raise Refusal("callbacks=sample_grid needs a task that makes images.", "Give it sample(model, count).")

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """Collective. Log a grid if `every` is set and one is due."""
        if self._every and trainer.steps % self._every == 0:
            self._log(trainer)

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        """Collective. Log a grid, unless `every` is set."""
        if not self._every:
            self._log(trainer)

    def _log(self, trainer: "Trainer") -> None:
        # This does not affect training: the trainer restores the random generators after each callback.
        torch.manual_seed(0)
        images = trainer.run(lambda model: trainer.task.sample(model, self._count)).float()
        if (zoom := 48 // images.shape[-1]) > 1:  # Enlarge small images here, because a browser would blur them.
            images = torch.nn.functional.interpolate(images, scale_factor=zoom)
        trainer.log_image("val/generated", make_grid(images, normalize=True))
