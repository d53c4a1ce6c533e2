"""The thread through which a supervisor talks to the store: it shares news with the others, and runs the watchdog."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from harness.distributed.store import StoreClient
from harness.distributed.watchdog import notices, stragglers
from harness.distributed.watchdog.beat import INTERVAL_S, Beat
from harness.distributed.watchdog.judge import Watchdog
from harness.errors import Crash, HarnessError

_ECHO_GRACE_S = 3.0  # how long "connection closed" waits for the error that caused it
_SILENCE_GRACE_S = 6.0  # how much longer, where another machine may have died: the judge needs that to find it
_COMPARE_EVERY_S = 2.0  # how often rank 0's supervisor looks for a slow rank


class Monitor(threading.Thread):
    """A thread of its own, since a call to the store blocks for good if the link is cut. None waits for a key.

    `probe` describes an own rank that no longer answers, and `warn` shows a warning to the user.
    """

    def __init__(
        self,
        store: StoreClient,
        own: range,
        size: int,
        timeout_s: float,
        probe: Callable[[int], str],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(name="monitor", daemon=True)
        self.notices = notices.Notices()  # as last read
        self.readings = 0  # how often they have been read; it stands still while the store does not answer
        self.store_is_gone = False
        self._store, self._own, self._size, self._warn = store, own, size, warn
        self._watchdog = Watchdog(store, own, size, timeout_s, probe)
        self._beats: dict[int, Beat] = {}
        self._running = list(own)
        self._errands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._echo_s = self._since_comparison_s = 0.0
        self._echoed: list[int] = []  # the own ranks that have ended only because another went away
        self._stragglers: set[int] = set()

    def hear(self, rank: int, beat: Beat) -> None:
        """Take an own rank's heartbeat."""
        self._beats[rank] = beat

    def forget(self, rank: int) -> None:
        """Stop watching an own rank, which has finished."""
        self._running = [other for other in self._running if other != rank]

    def post_first(self, key: str, value: object) -> None:
        """Set one of the notices, unless another supervisor was first."""
        self._errands.put(partial(self._store.swap, key, None, value))

    def post_echo(self, rank: int, error: HarnessError) -> None:
        """Report that an own rank has ended because another went away. It is the cause only if no other is found."""
        self._echoed.append(rank)
        self.post_first(notices.ECHO, error)

    def propose_stop_point(self, rank: int, point: int) -> None:
        """Report where a rank is held. Whoever reports the last one posts the largest, as the decision."""

        def propose() -> None:
            self._store.post(f"held/{rank}", point)
            if self._store.count("held") == self._size:
                points = self._store.wait_for_many(f"held/{other}" for other in range(self._size))
                self._store.post(notices.STOP_POINT, max(points))

        self._errands.put(propose)

    def close(self) -> None:
        """End the thread, or leave it behind if the store does not answer."""
        self._errands.put(None)
        self.join(1)

    def run(self) -> None:
        """Do the supervisor's errands as they come, and check on the ranks between them."""
        checked = time.monotonic()
        try:
            while True:
                try:
                    errand = self._errands.get(timeout=max(0.0, checked + INTERVAL_S - time.monotonic()))
                except queue.Empty:
                    # Capped, so that a job that was suspended as a whole does not wake up overdue.
                    elapsed_s, checked = min(time.monotonic() - checked, 1.0), time.monotonic()
                    errand = partial(self._check, elapsed_s)
                if errand is None:
                    return
                errand()
                self.notices = notices.read(self._store)
                self.readings += 1
        except RuntimeError:
            self.store_is_gone = True

    def _check(self, elapsed_s: float) -> None:
        if self.notices.failure is not None:
            return
        for rank in (rank for rank in self._echoed if rank in self._beats):  # their silence must not be blamed
            self._beats[rank] = replace(self._beats[rank], serial=self._beats[rank].serial + 1, waiting=True)
        found = self._watchdog.check(elapsed_s, self._beats, self._running, has_lost_peer=bool(self.notices.echo))
        self._echo_s += elapsed_s if self.notices.echo else 0.0
        grace_s = _ECHO_GRACE_S + (_SILENCE_GRACE_S if len(self._own) < self._size else 0.0)
        if self.notices.echo and self._echo_s > grace_s and not found:
            echo = self.notices.echo
            found = Crash(f"another rank or its machine went away, and so {echo.cause}", echo.cure)
        if found:
            self._store.swap(notices.FAILURE, None, found)
        self._since_comparison_s += elapsed_s
        if 0 in self._own and self._since_comparison_s >= _COMPARE_EVERY_S:
            self._since_comparison_s = 0.0
            if (slow := stragglers.find(self._watchdog.all_beats())) and slow[0] not in self._stragglers:
                self._stragglers.add(slow[0])
                self._warn(slow[1])
