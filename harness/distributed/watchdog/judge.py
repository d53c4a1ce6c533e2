"""Reading the ranks' heartbeats, and naming the rank that holds up the job."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from harness.distributed.store import Beat, StoreClient
from harness.errors import Crash, listing

_SILENT_S = 1.5  # several missed heartbeats
_STARTUP_S = 120.0  # before its first heartbeat a rank imports torch, perhaps from a slow file system
_BLAME_GRACE_S = 3.0  # for the stuck rank's own supervisor, which can tell more, to report first


class Watchdog:
    """Judges the ranks of one supervisor. It reads the others' heartbeats only once one of its own has stalled."""

    def __init__(
        self, board: StoreClient, own: range, size: int, timeout_s: float, probe: Callable[[int], str]
    ) -> None:
        self._board, self._own, self._size, self._timeout_s, self._probe = board, own, size, timeout_s, probe
        self._beats: dict[int, Beat] = {}
        self._silent_s: dict[int, float] = defaultdict(float)

    def check(self, elapsed_s: float, running: list[int]) -> Crash | None:
        """`running` are the own ranks that have not finished."""
        stalled = any(self._idle_s(rank) > min(2.0, self._timeout_s / 2) for rank in running)
        for rank in range(self._size) if stalled else self._own:
            beat = self._board.read(f"beat/{rank}")
            self._silent_s[rank] = self._silent_s[rank] + elapsed_s if beat == self._beats.get(rank) else 0.0
            if beat is not None:
                self._beats[rank] = beat
        stuck = [rank for rank in running if self._overdue(rank) and not self._waits(rank)]
        if stuck:
            return self._report(stuck)
        if stalled and all(self._overdue(rank, _BLAME_GRACE_S) for rank in range(self._size)):
            return self._report([rank for rank in range(self._size) if not self._waits(rank)])
        return None

    def _last_seen(self, rank: int) -> str:
        beat = self._beats.get(rank)
        return f"rank {rank}" + (f" on {beat.host} at step {beat.step} ({beat.phase})" if beat else "")

    def _idle_s(self, rank: int) -> float:
        return self._silent_s[rank] + (self._beats[rank].idle_s if rank in self._beats else 0.0)

    def _overdue(self, rank: int, grace_s: float = 0.0) -> bool:
        limit = self._timeout_s if rank in self._beats else max(self._timeout_s, _STARTUP_S)
        return self._idle_s(rank) > limit + grace_s

    def _waits(self, rank: int) -> bool:
        return rank in self._beats and self._beats[rank].waiting and self._silent_s[rank] < _SILENT_S

    def _report(self, stuck: list[int]) -> Crash:
        lines = [f"no progress for {self._timeout_s:g} s (launch.timeout_s)."]
        for rank in stuck[:3]:
            if self._silent_s[rank] < _SILENT_S:
                lines.append(f"  {self._last_seen(rank)} is stuck at {self._beats[rank].place}")
            elif rank in self._own:
                lines.append(f"  {self._probe(rank)}")
            else:
                lines.append(f"  {self._last_seen(rank)} went silent: its machine or the network link is down")
        groups: dict[Beat, list[int]] = defaultdict(list)
        for rank, beat in sorted(self._beats.items()):
            if rank not in stuck[:3]:
                groups[replace(beat, count=0, host="", idle_s=0.0)].append(rank)
        for beat, ranks in list(groups.items())[:3]:
            verb = "waits" if beat.waiting else "is"
            lines.append(f"  rank {listing(ranks)} {verb} at step {beat.step} ({beat.phase}), at {beat.place}")
        if stuck:
            lines.append("If that work is only slow, raise launch.timeout_s or call harness.heartbeat() inside it.")
        else:
            lines.append("All ranks wait for each other: they entered different collective calls, or a link is down.")
        return Crash("\n".join(lines))
