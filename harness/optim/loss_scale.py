"""Saves and restores the dynamic loss scale of an fp16 run."""

import torch

from harness.checkpoint.state_registry import SavedState, State

_SAVED_KEYS = ("scale", "_growth_tracker")  # The scaler's other keys are settings, which come from the config.


class LossScaleState:
    """The entry of the state registry for the GradScaler `scaler`."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler

    def state_dict(self) -> State:
        """Return the scale, and the number of steps without overflow since it last changed."""
        state = self._scaler.state_dict()
        return State(info={key: state[key] for key in _SAVED_KEYS})

    def load_state_dict(self, saved: SavedState) -> None:
        """Restore the scale. If `saved` is from a run in another precision, it has none, and nothing changes."""
        if saved.info:
            self._scaler.load_state_dict(self._scaler.state_dict() | saved.info)
