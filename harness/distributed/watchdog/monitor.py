"""The thread through which a supervisor, the parent process of some ranks, uses the job's TCPStore.

The thread runs the hang detector. It also posts and reads the *notices*, such as the job's first error, that all
supervisors share; see `notices.py`.
"""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from harness.distributed.store import StoreClient
from harness.distributed.watchdog import notices, stragglers
from harness.distributed.watchdog.hang_detector import HangDetector
from harness.distributed.watchdog.rank_status import INTERVAL_S, RankStatus
from harness.errors import Crash, HarnessError

# A secondary failure, such as "connection closed", says only that another rank went away. Such a failure is held back
# for this long, so that the original failure can arrive and be reported instead.
_SECONDARY_GRACE_S = 3.0
# If the job has several supervisors, a secondary failure is held back for this much longer. The hang detector then has
# time to notice that a machine has gone silent.
_SILENCE_GRACE_S = 6.0
_STRAGGLER_INTERVAL_S = 2.0  # how often rank 0's supervisor looks for a slow rank


class StoreMonitor(threading.Thread):
    """Makes a supervisor's calls to the store, and checks on its ranks.

    The calls run in a thread of their own because a call to the store blocks forever if the network link is cut. None
    of the calls waits for a key to appear.

    Args:
        store: The supervisor's client of the job's store.
        local_ranks: The ranks that this supervisor has started.
        size: The number of ranks in the job.
        timeout_s: How long a rank may make no progress.
        probe: Returns a description, with the line of code, of a local rank that no longer sends heartbeats.
        warn: Shows a warning to the user.

    Attributes:
        notices: The notices as last read.
        readings: How often the notices have been read. The count stops rising while the store does not answer.
        store_is_gone: Whether the connection to the store has failed.
    """

    def __init__(
        self,
        store: StoreClient,
        local_ranks: range,
        size: int,
        timeout_s: float,
        probe: Callable[[int], str],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(name="monitor", daemon=True)
        self.notices = notices.Notices()
        self.readings = 0
        self.store_is_gone = False
        self._store, self._local_ranks, self._size, self._warn = store, local_ranks, size, warn
        self._detector = HangDetector(store, local_ranks, size, timeout_s, probe)
        self._statuses: dict[int, RankStatus] = {}
        self._running = list(local_ranks)
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()  # None ends the thread
        self._since_secondary_s = self._since_straggler_check_s = 0.0
        self._lost_a_peer: list[int] = []  # the local ranks that have ended only because another rank went away
        self._stragglers: set[int] = set()  # the ranks that the user has been warned about

    def record_heartbeat(self, rank: int, status: RankStatus) -> None:
        """Record `status` as the latest heartbeat of the local `rank`."""
        self._statuses[rank] = status

    def mark_finished(self, rank: int) -> None:
        """Stop watching the local `rank`, which has returned its result."""
        self._running = [other for other in self._running if other != rank]

    def post_first(self, key: str, value: object) -> None:
        """Set the notice `key` to `value` in the background, unless the notice is already set."""
        self._requests.put(partial(self._store.swap, key, None, value))

    def post_secondary_failure(self, rank: int, error: HarnessError) -> None:
        """Report that the local `rank` ended with `error` because another rank went away.

        The user sees `error` only if the original failure is never reported.
        """
        self._lost_a_peer.append(rank)
        self.post_first(notices.SECONDARY_FAILURE, error)

    def propose_stop_point(self, rank: int, point: int) -> None:
        """Report that `rank` has paused for a stop signal after passing `point` stop points; see `stopping.py`.

        Once all ranks of the job have been reported, the supervisor that made the last report posts the largest of the
        points. Every rank then stops at that point.
        """

        def propose() -> None:
            self._store.post(f"held/{rank}", point)
            if self._store.count("held") == self._size:
                points = self._store.wait_for_many(f"held/{other}" for other in range(self._size))
                self._store.post(notices.STOP_POINT, max(points))

        self._requests.put(propose)

    def close(self) -> None:
        """End the thread, or abandon it if the store does not answer."""
        self._requests.put(None)
        self.join(1)

    def run(self) -> None:
        """Carry out the supervisor's requests as they come, and check on the ranks at regular intervals."""
        checked_at = time.monotonic()
        try:
            while True:
                try:
                    request = self._requests.get(timeout=max(0.0, checked_at + INTERVAL_S - time.monotonic()))
                except queue.Empty:
                    # The elapsed time is capped, so that a job that was suspended as a whole, as by Ctrl-Z, does not
                    # time out when it is continued.
                    request = partial(self._check, min(time.monotonic() - checked_at, 1.0))
                    checked_at = time.monotonic()
                if request is None:
                    return
                request()
                self.notices = notices.read(self._store)
                self.readings += 1
        except RuntimeError:
            self.store_is_gone = True

    def _check(self, elapsed_s: float) -> None:
        """Check on the ranks: post a failure if the job must end, and warn about a rank that is persistently slow.

        The job must end if a rank hangs, or if a secondary failure has been held back for its full time.
        """
        if self.notices.failure is not None:
            return
        # These ranks have exited through no fault of their own. Make up heartbeats for them, so that the hang detector
        # does not blame them for being silent.
        for rank in self._lost_a_peer:
            if status := self._statuses.get(rank):
                self._statuses[rank] = replace(status, serial=status.serial + 1, waiting=True)
        secondary = self.notices.secondary_failure
        failure = self._detector.check(elapsed_s, self._statuses, self._running, has_lost_peer=bool(secondary))
        if secondary and not failure:
            self._since_secondary_s += elapsed_s
            silence_grace_s = _SILENCE_GRACE_S if len(self._local_ranks) < self._size else 0.0
            if self._since_secondary_s > _SECONDARY_GRACE_S + silence_grace_s:
                failure = Crash(f"another rank or its machine went away, and so {secondary.cause}", secondary.cure)
        if failure:
            self._store.swap(notices.FAILURE, None, failure)
        self._since_straggler_check_s += elapsed_s
        if 0 in self._local_ranks and self._since_straggler_check_s >= _STRAGGLER_INTERVAL_S:
            self._since_straggler_check_s = 0.0
            if (slow := stragglers.find(self._detector.read_all_statuses())) and slow[0] not in self._stragglers:
                self._stragglers.add(slow[0])
                self._warn(slow[1])
