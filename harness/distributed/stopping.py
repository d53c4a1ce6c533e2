"""Agreeing where all ranks stop after a signal, with no collective call and no wait for the device.

Every rank passes the same sequence of stop points: before each micro-batch and validation batch, and after each step.
When a signal comes, each rank's heartbeat thread holds its rank at the next one, and reports how many it has passed.
The largest count is the decision. A rank that is behind runs on to it, since the others are already inside collective
calls that need it. So all ranks raise at one point, and none is left waiting.
"""

import threading

from harness.errors import Stopped
from harness.pulse import waits_for_ranks


class StopPoints:
    """One rank's side of the agreement. `check` is for the main thread; `hold` and `decide` for the heartbeat's."""

    def __init__(self) -> None:
        self.can_save = False  # until there is something to save, a signal ends the job at once
        self._gate = threading.Lock()  # locked from `hold` until `decide`
        self._passed = 0
        self._signum = 0
        self._decision: int | None = None
        self._raised: Stopped | None = None

    def enable(self, can_save: bool) -> None:
        """Say whether the caller answers `Stopped` by saving, and so whether a signal should wait for a stop point."""
        self.can_save = can_save

    @waits_for_ranks
    def check(self) -> None:
        """Collective. Pass a stop point, or raise Stopped if it is the agreed one or comes after it."""
        with self._gate:
            if self._decision is not None and self._passed >= self._decision:
                self._raised = Stopped(self._signum)
                raise self._raised
            self._passed += 1

    def is_agreed(self, stop: Stopped) -> bool:
        """Whether all ranks are raising it together. One from a second Ctrl-C may come on any line."""
        return stop is self._raised

    def hold(self, signum: int) -> int:
        """Keep the rank from passing another point until `decide`. Returns how many it has passed."""
        self._gate.acquire()
        self._signum = signum
        return self._passed

    def decide(self, point: int) -> None:
        """Let the rank run on until it has passed this many points."""
        self._decision = point
        self._gate.release()
