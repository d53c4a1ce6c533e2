"""Finds a rank that is persistently slower than the rest: the other ranks wait for it, and it waits for nobody."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

from harness.distributed.watchdog.rank_status import RankStatus

_STEPS_REMEMBERED = 240
_MAX_WEIGHT = 4  # the most samples that one step counts for, so that one long pause does not look persistent
_MIN_GAP = 0.25  # the least difference between the median wait fraction of the other ranks and that of the slow rank
# That difference must also be this many standard deviations of the sampling noise. The number is high because thousands
# of ranks are compared again and again, and a lower one would give false alarms.
_SIGMAS = 5.0
_STEP_PHASES = ("data", "forward", "backward", "update")


class WaitSampler:
    """Estimates, by sampling, the fraction of its recent steps' time that a rank spent in collective calls."""

    def __init__(self) -> None:
        self._step = 0
        self._steps: deque[list[int]] = deque(maxlen=_STEPS_REMEMBERED)  # [samples, samples spent waiting] of each step

    def sample(self, step: int, phase: str, waiting: bool) -> None:
        """Record whether the rank was `waiting` when it was sampled in `phase` of `step`.

        The first step is left out because of its warm-up and compilation, and so are phases outside a training step.
        """
        if step < 2 or phase not in _STEP_PHASES:
            return
        if step != self._step:
            self._step = step
            self._steps.append([0, 0])
        self._steps[-1][0] += 1
        self._steps[-1][1] += waiting

    def estimate(self) -> tuple[int, float]:
        """Return the number of samples, and the fraction of the time that the rank spent waiting.

        In both results, a step counts for at most `_MAX_WEIGHT` samples.
        """
        weighted = [(min(samples, _MAX_WEIGHT), waits / samples) for samples, waits in self._steps]
        total = sum(weight for weight, _ in weighted)
        return total, sum(weight * fraction for weight, fraction in weighted) / max(total, 1)


def find(statuses: Mapping[int, RankStatus]) -> tuple[int, str] | None:
    """Return the rank that holds up the others, together with the text of a warning about that rank.

    `statuses` has each rank's latest heartbeat. The candidate is the rank that waits least. The result is None if the
    gap between that rank and the others is small, or could be sampling noise.
    """
    sampled = {rank: status for rank, status in statuses.items() if status.samples}
    if len(sampled) < 2:
        return None
    slowest = min(sampled, key=lambda rank: sampled[rank].wait_fraction)
    straggler = sampled.pop(slowest)
    usual = statistics.median(status.wait_fraction for status in sampled.values())
    samples = min(straggler.samples, statistics.median(status.samples for status in sampled.values()))
    # The standard deviation of the difference of two sampled fractions is at most this square root.
    chance = _SIGMAS * math.sqrt(0.5 / samples)
    if usual - straggler.wait_fraction < max(_MIN_GAP, chance):
        return None
    return slowest, (
        f"rank {slowest} on {straggler.host} is persistently slower than the rest: the other ranks spend "
        f"{usual:.0%} of a step waiting, and this rank only {straggler.wait_fraction:.0%}. Check its GPU, its loader "
        "workers, and what else runs on its machine."
    )
