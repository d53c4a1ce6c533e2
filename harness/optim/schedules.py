"""Learning-rate schedules, as functions of the number of updates made."""

import math

from harness.checkpoint.register import SavedState, State
from harness.config.schema import SchedulerConfig
from harness.errors import Refusal


def needs_length(config: SchedulerConfig) -> bool:
    """Whether the schedule depends on how long the run is."""
    return config.name in ("cosine", "linear")


def factor(config: SchedulerConfig, updates: int, total: int | None) -> float:
    """The share of `optimizer.lr` for the update that follows `updates` others, in a run of `total` steps."""
    if updates < config.warmup_steps:
        return (updates + 1) / config.warmup_steps
    done = updates - config.warmup_steps
    if config.name == "step":
        return config.gamma ** (done // config.step_size)
    if not needs_length(config) or total is None:
        return 1.0
    elapsed = min(1.0, done / max(1, total - config.warmup_steps))
    left = 1 - elapsed if config.name == "linear" else (1 + math.cos(math.pi * elapsed)) / 2
    return config.min_ratio + (1 - config.min_ratio) * left


class Schedule:
    """The learning rate of each update: a base rate, at first the optimizer's, times `factor`."""

    def __init__(self, config: SchedulerConfig, configured_lr: float, total: int | None) -> None:
        self._config, self._configured_lr = config, configured_lr
        self.base_lr, self.total = configured_lr, total

    def set_length(self, total: int | None) -> None:
        """Give the run's length in steps, once the data has shown it. None if it has no end in sight."""
        self.total = total

    def require_length(self) -> None:
        """Refuse a schedule that needs a length if there is none."""
        if self.total is None and needs_length(self._config):
            raise Refusal(
                f"scheduler={self._config.name} needs a length, and a stream or a loop of your own has none.",
                "Set trainer.max_steps.",
            )

    def lr(self, updates: int) -> float:
        """The rate of the update that follows `updates` others."""
        return self.base_lr * factor(self._config, updates, self.total)

    def set_lr(self, lr: float, updates: int) -> None:
        """Give that update this rate. Later ones keep their proportion to it, as under torch's own schedulers."""
        if not (math.isfinite(lr) and lr >= 0):
            raise Refusal(f"the learning rate cannot be {lr}.", "Set a number, at least 0.")
        share = factor(self._config, updates, self.total)
        if lr and not share:
            raise Refusal("the schedule has reached a rate of 0, which no factor raises.", "Use scheduler=constant.")
        self.base_lr = lr / share if share else self.base_lr

    def state_dict(self) -> State:
        """The base rate, and the one that the config gave."""
        return State(info={"base_lr": self.base_lr, "configured_lr": self._configured_lr})

    def load_state_dict(self, saved: SavedState) -> None:
        """A rate that was set during the run stays set, unless the config now gives another than it did."""
        same_config = saved.info is not None and saved.info["configured_lr"] == self._configured_lr
        self.base_lr = saved.info["base_lr"] if same_config else self._configured_lr
