"""Saves and restores the dynamic loss scale of an fp16 run."""

from collections.abc import Mapping
from typing import Any

import torch

from harness.checkpoint.state_registry import SavedState, State

_SAVED_KEYS = ("scale", "_growth_tracker")  # The scaler's other keys are settings, which come from the config.


class LossScaleState:
    """Makes the state of the GradScaler `scaler` part of a checkpoint, as an entry of the `StateRegistry`."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler

    def state_dict(self) -> State:
        """Return the scale, and the number of steps without overflow since the scale last changed."""
        state = self._scaler.state_dict()
        return State(info={key: state[key] for key in _SAVED_KEYS})

    def load_state_dict(self, saved: SavedState) -> None:
        """Restore the scale. If `saved` is from a run in another precision and so has no scale, nothing changes."""
        if saved.info:
            restore_scale(self._scaler, saved.info)


def restore_scale(scaler: torch.amp.GradScaler, saved: Mapping[str, Any]) -> None:
    """Give `scaler` the scale and the count of steps without overflow from the `saved` state dict of a GradScaler."""
    # A scaler grows only when its count equals the interval. So a count beyond a shortened interval must be lowered.
    good_steps = min(int(saved["_growth_tracker"]), scaler.get_growth_interval() - 1)
    scaler.load_state_dict(scaler.state_dict() | {"scale": float(saved["scale"]), "_growth_tracker": good_steps})
