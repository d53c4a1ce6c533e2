"""What a callback is."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class Callback(Protocol):
    """Code of your own that runs at points of training, on every rank. It has any of these methods, and needs no base.

    It may also have `state_dict()` and `load_state_dict(state)`; its state is then part of every checkpoint. And it may
    set `makes_requests = False` if it never asks for a save or a stop, which spares the ranks a wait at each step.
    """

    def on_train_start(self, trainer: "Trainer") -> None:
        """Before the first step, and again before the first step of a resumed run, with its state loaded."""

    def on_before_update(self, trainer: "Trainer") -> None:
        """When a step's gradients are complete, and not yet clipped. `trainer.steps` does not count that step yet."""

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """After each step, skipped ones too, and before its validation and checkpoint."""

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        """After each validation, and before its checkpoint."""

    def on_checkpoint_saved(self, trainer: "Trainer", path: Path) -> None:
        """Once a checkpoint is whole on disk. After an asynchronous save, that may be some steps later."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """After the last checkpoint, also when a signal stopped the run, but not after a failure."""
