"""Computes the factor that the warm-up and the schedules `cosine`, `linear`, `wsd` and `step` put on every rate.

`wsd` stands for warm-up, stable, decay: the rate stays at its peak, and falls only at the end of the run.

A run's length is a number of steps, a budget of tokens, or both. With both, the run ends at whichever limit it reaches
first. The factor is then computed in both units, and the unit in which the run has advanced further decides.
"""

import math
from collections.abc import Callable

from harness.config.schema import SchedulerConfig

# Each function falls from 1 to 0 as the elapsed fraction of the decay rises from 0 to 1.
DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda elapsed: 1 - elapsed,
    "cosine": lambda elapsed: (1 + math.cos(math.pi * elapsed)) / 2,
    "sqrt": lambda elapsed: 1 - math.sqrt(elapsed),
}


class LRFactor:
    """The factor of the warm-up and the built-in schedule, as a function of the run's progress.

    Args:
        config: The `scheduler` section.
        budget: `trainer.max_tokens`, or None if the run has no limit in tokens.

    Attributes:
        warmup_tokens: The length of the warm-up if it is counted in tokens, and otherwise 0.
        warmed_at: Where the warm-up ended, as (updates, tokens), or how far it has come if it is still going on.
            Batches differ in their numbers of tokens, so a warm-up's length in one unit does not give its length in the
            other. The method `at` therefore records both numbers, and checkpoints store them.
    """

    def __init__(self, config: SchedulerConfig, budget: int | None = None) -> None:
        self._config, self._budget = config, budget
        self.warmup_tokens = config.warmup_tokens or _fraction_of(config.warmup_ratio or 0, budget or 0)
        self.warmed_at = (0, 0)

    def warmup_steps(self, total: int | None) -> int:
        """Return the length of the warm-up in updates, for a run of `total` steps. `total` is None if it is unknown."""
        config = self._config
        return config.warmup_steps if config.warmup_ratio is None else _fraction_of(config.warmup_ratio, total or 0)

    def at(self, updates: int, total: int | None, tokens: int = 0, batch_tokens: float = 0) -> float:
        """Return the factor for the next update.

        Args:
            updates: The number of updates that the run has made.
            total: The number of steps in the run, if known.
            tokens: The number of tokens that the run has trained on.
            batch_tokens: The number of tokens in the next update's batch.
        """
        config, warmup_steps, warmup_tokens = self._config, self.warmup_steps(total), self.warmup_tokens
        tokens_after = tokens + max(1, round(batch_tokens))
        # If the run has both limits, `warmup_ratio` gives a warm-up in each unit. The warm-up that ends first counts.
        warmups = [(tokens, tokens_after, warmup_tokens)] if warmup_tokens else []
        if warmup_steps and not config.warmup_tokens:
            warmups.append((updates, updates + 1, warmup_steps))
        if warmups and all(before < length for before, _, length in warmups):
            self.warmed_at = updates + 1, tokens_after
            return min(1.0, max(after / length for _, after, length in warmups))
        if len(warmups) > 1:
            warmup_tokens = min(warmup_tokens, self.warmed_at[1])
        by_steps = self._decay(updates, self.warmed_at[0] if warmup_tokens else warmup_steps, total, config.decay_steps)
        if not self._budget or config.name == "step":
            return by_steps
        return min(by_steps, self._decay(tokens, warmup_tokens or self.warmed_at[1], self._budget, config.decay_tokens))

    def _decay(self, done: int, start: int, total: int | None, length: int | None) -> float:
        """Return the factor after the warm-up. All arguments count updates, or all count tokens.

        Args:
            done: How far the run has come.
            start: Where the warm-up has ended.
            total: Where the run ends, if known.
            length: The length of the decay of `wsd`. If it is None, `decay_ratio` gives the length.
        """
        config = self._config
        if config.name == "step":
            return config.gamma ** ((done - start) // config.step_size)
        if config.name not in ("cosine", "linear", "wsd") or total is None:
            return 1.0
        if config.name == "wsd":
            start = max(start, total - (_fraction_of(config.decay_ratio, total) if length is None else length))
        if done < start:
            return 1.0
        shape = DECAY_SHAPES[config.decay_shape if config.name == "wsd" else config.name]
        elapsed = min(1.0, (done - start) / max(1, total - start))
        return config.min_ratio + (1 - config.min_ratio) * shape(elapsed)


def _fraction_of(ratio: float, total: int) -> int:
    """Return `ratio * total` rounded up, ignoring floating-point error such as that of `0.07 * 100`."""
    return math.ceil(round(ratio * total, 6))
