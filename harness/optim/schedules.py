"""Learning-rate schedules, as pure functions of the number of updates made."""

import math

from harness.config.schema import SchedulerConfig


def needs_length(config: SchedulerConfig) -> bool:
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
