"""The protocol that callbacks follow. docs/callbacks-and-loggers.md describes how to use them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class Callback(Protocol):
    """Your own code, which every rank calls at fixed points of training.

    A callback defines any of these methods, and needs no base class. If it also has `state_dict()` and
    `load_state_dict(state)`, its state is part of every checkpoint. A callback that never calls `trainer.request_save`
    or `trainer.request_stop` may set `makes_requests = False`. That spares the ranks one collective call in each step.
    """

    def on_train_start(self, trainer: "Trainer") -> None:
        """Run before `trainer` makes its first step. In a resumed run, the saved state has been loaded by then."""

    def on_epoch_start(self, trainer: "Trainer") -> None:
        """Run before an epoch's first batch is loaded from `trainer.train_data`.

        A run that resumes in the middle of an epoch also calls this before its first batch.
        """

    def on_before_update(self, trainer: "Trainer") -> None:
        """Run when a step's gradients are complete but not yet clipped. `trainer.steps` does not count the step yet."""

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """Run after each step of `trainer`, even a skipped one, and before the step's validation and checkpoint.

        `stats` holds the step's loss, gradient norm and other figures.
        """

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        """Run when `trainer` has finished a validation with the results `metrics`, before the step's checkpoint."""

    def on_checkpoint_saved(self, trainer: "Trainer", path: Path) -> None:
        """Run once `trainer` has a complete checkpoint at `path`. An asynchronous save may end some steps later."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Run after the last checkpoint of `trainer`, even if a signal stopped the run, but not after a failure."""
