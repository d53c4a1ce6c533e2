"""Lets all ranks agree where to stop after a signal, with no collective call and no wait for the GPU.

A *stop point* is a place in the training loop where the job can stop and save a checkpoint. Every rank passes the same
sequence of stop points. They lie before and after each step, and before each validation batch. They also lie between
micro-batches, if the unfinished step can be undone.

When a signal comes, each rank's heartbeat thread holds its rank at the next stop point, and reports how many stop
points the rank has passed. The largest count is the agreed point. A rank that is behind runs on to that point, since
the other ranks are already inside collective calls that wait for this rank. So all ranks raise `Stopped` at one point,
and none is left waiting.
"""

import threading

from harness.errors import Stopped
from harness.liveness import waits_for_ranks


class StopPoints:
    """One rank's stop points. The main thread calls `check`, and the heartbeat thread calls `hold` and `decide`."""

    def __init__(self) -> None:
        self.can_save = False  # while this is false, a stop signal ends the job at once
        self._gate = threading.Lock()  # locked from `hold` until `decide`
        self._passed = 0
        self._signum = 0
        self._decision: int | None = None
        self._raised: Stopped | None = None

    def enable(self, can_save: bool) -> None:
        """Record whether the caller `can_save` a checkpoint when it catches `Stopped`.

        If the caller can save, a signal stops the job at a stop point. Otherwise a signal ends the job at once.
        """
        self.can_save = can_save

    @waits_for_ranks
    def check(self) -> None:
        """Collective. Pass a stop point, or raise Stopped if the rank has reached the agreed point."""
        with self._gate:
            if self._decision is not None and self._passed >= self._decision:
                self._raised = Stopped(self._signum)
                raise self._raised
            self._passed += 1

    def is_agreed(self, stop: Stopped) -> bool:
        """Return whether `stop` was raised at the agreed point, and so on all ranks together.

        The result is False after a second Ctrl-C, which raises Stopped on whatever line the rank is running.
        """
        return stop is self._raised

    def hold(self, signum: int) -> int:
        """Block the rank at its next stop point until `decide`, and return how many points it has passed.

        `signum` is the signal that `Stopped` will name.
        """
        self._gate.acquire()
        self._signum = signum
        return self._passed

    def decide(self, point: int) -> None:
        """Release the rank, and let it run on until it has passed `point` stop points in all."""
        self._decision = point
        self._gate.release()
