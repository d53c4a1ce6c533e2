"""The dynamic loss scale of fp16, as an entry of the register of saved state."""

import torch

from harness.checkpoint.register import SavedState, State

_SAVED_KEYS = ("scale", "_growth_tracker")  # the rest are settings, which the config gives


class LossScaleState:
    """Saves and loads a GradScaler."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler

    def state_dict(self) -> State:
        """The scale, and the good steps since it last changed."""
        state = self._scaler.state_dict()
        return State(info={key: state[key] for key in _SAVED_KEYS})

    def load_state_dict(self, saved: SavedState) -> None:
        """A checkpoint of another precision leaves the scale as it is."""
        if saved.info:
            self._scaler.load_state_dict(self._scaler.state_dict() | saved.info)
