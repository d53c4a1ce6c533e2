"""Finding a rank that is persistently slower than the rest: the others wait for it, and it waits for nobody."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

from harness.distributed.watchdog.beat import Beat

_STEPS_REMEMBERED = 240
_MOST_SAMPLES_A_STEP = 4  # so that one long pause cannot pass for a habit
_LEAST_GAP = 0.25  # of the time, by which the others must wait more
_SIGMAS = 5.0  # high, since thousands of ranks are compared every few seconds
_STEP_PHASES = ("data", "forward", "backward", "update")


class WaitShare:
    """Estimates the share of recent steps' time that a rank spent in collective calls, by sampling."""

    def __init__(self) -> None:
        self._step = 0
        self._steps: deque[list[int]] = deque(maxlen=_STEPS_REMEMBERED)  # samples, and those that found it waiting

    def sample(self, step: int, phase: str, waiting: bool) -> None:
        """Count one look at the rank. The first step, with its warm-up and compilation, is left out."""
        if step < 2 or phase not in _STEP_PHASES:
            return
        if step != self._step:
            self._step = step
            self._steps.append([0, 0])
        self._steps[-1][0] += 1
        self._steps[-1][1] += waiting

    def estimate(self) -> tuple[int, float]:
        """The number of samples that count, and the share."""
        weighted = [(min(samples, _MOST_SAMPLES_A_STEP), waits / samples) for samples, waits in self._steps]
        total = sum(weight for weight, _ in weighted)
        return total, sum(weight * share for weight, share in weighted) / max(total, 1)


def find(beats: Mapping[int, Beat]) -> tuple[int, str] | None:
    """The rank that holds up the others, with a warning about it; None if no rank stands out beyond chance."""
    sampled = {rank: beat for rank, beat in beats.items() if beat.samples}
    if len(sampled) < 2:
        return None
    slowest = min(sampled, key=lambda rank: sampled[rank].wait_share)
    own = sampled.pop(slowest)
    usual = statistics.median(beat.wait_share for beat in sampled.values())
    samples = min(own.samples, statistics.median(beat.samples for beat in sampled.values()))
    chance = _SIGMAS * math.sqrt(
        0.5 / samples
    )  # the standard deviation of a difference of two shares is below this root
    if usual - own.wait_share < max(_LEAST_GAP, chance):
        return None
    return slowest, (
        f"rank {slowest} on {own.host} is persistently slower than the rest: they wait for {usual:.0%} of a step, "
        f"and it for {own.wait_share:.0%}. Check its GPU, its loader workers, and what else runs on its machine."
    )
