"""Reads the ranks' heartbeats, and names the rank that holds up the job.

Each supervisor, which is the parent process of some of the job's ranks, has one `HangDetector`. If a rank is stuck in
its own code, the rank's own supervisor sees that and reports the rank. But if every rank seems to wait for the others,
the cause can be found only by comparing the heartbeats of all ranks. The supervisors then elect one *leader* to read
all heartbeats from the job's TCPStore. With only one reader, the store's load stays linear in the number of ranks.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from harness.distributed.store import StoreClient
from harness.distributed.watchdog import notices
from harness.distributed.watchdog.rank_status import RankStatus
from harness.errors import Crash, listing

_EXCHANGE_S = 1.0  # how often a supervisor posts its ranks' heartbeats, and the leader reads all heartbeats
_SILENT_S = 3.0  # a rank or a leader counts as silent after this long, which is several missed posts
_STARTUP_S = 120.0  # the least time allowed until a rank's first heartbeat, since importing torch may be slow
# The leader reports a hang this long after the timeout, so that a stuck rank's own supervisor can report it first.
# That supervisor's report is the better one.
_BLAME_GRACE_S = 3.0


class HangDetector:
    """One supervisor's hang detector.

    Args:
        store: The supervisor's client of the job's store.
        local_ranks: The ranks that this supervisor has started. All other ranks are called remote.
        size: The number of ranks in the job.
        timeout_s: How long a rank may make no progress.
        probe: Returns a description, with the line of code, of a local rank that no longer sends heartbeats.
    """

    def __init__(
        self, store: StoreClient, local_ranks: range, size: int, timeout_s: float, probe: Callable[[int], str]
    ) -> None:
        self._store, self._size, self._timeout_s, self._probe = store, size, timeout_s, probe
        self._local_ranks = local_ranks
        self._remote_ranks = [rank for rank in range(size) if rank not in local_ranks]
        self._statuses: dict[int, RankStatus] = {}  # each rank's latest known heartbeat
        self._silent_s: dict[int, float] = defaultdict(float)  # the time since each rank's heartbeat changed
        self._since_exchange_s = _EXCHANGE_S
        self._is_leader = False
        self._leader_token: int | None = None  # the leader posts a new token at each read, to show that it is alive
        self._leader_silent_s = 0.0

    def check(
        self, elapsed_s: float, statuses: Mapping[int, RankStatus], running: list[int], has_lost_peer: bool = False
    ) -> Crash | None:
        """Take in the latest heartbeats, and return the error to end the job with, or None if nothing hangs.

        Args:
            elapsed_s: The time since the last call.
            statuses: The latest heartbeat of each local rank that has sent one.
            running: The local ranks that have not finished.
            has_lost_peer: Whether some rank has reported that another went away. A silent remote rank is then named
                without waiting for the timeout.
        """
        self._record({rank: statuses.get(rank) for rank in self._local_ranks}, elapsed_s)
        stalled = has_lost_peer or any(self._idle_s(rank) > min(2.0, self._timeout_s / 2) for rank in running)
        self._since_exchange_s += elapsed_s
        if self._remote_ranks and self._since_exchange_s >= _EXCHANGE_S:
            self._exchange(stalled)
        if has_lost_peer and self._is_leader:
            lines = [self._describe_stuck(rank) for rank in self._remote_ranks if self._silent_s[rank] >= _SILENT_S]
            if lines:
                return Crash("\n".join(lines[:3]), "Check that machine, or leave it out; then go on with resume=auto.")
        if stuck := [rank for rank in running if self._is_overdue(rank) and not self._is_waiting(rank)]:
            self.read_all_statuses()
            return self._report(stuck)
        sees_all = self._is_leader or not self._remote_ranks
        if stalled and sees_all and all(self._is_overdue(rank, _BLAME_GRACE_S) for rank in range(self._size)):
            stuck = [rank for rank in range(self._size) if not self._is_waiting(rank)]
            self._flag_lagging_gpus()
            # A rank whose GPU hangs also seems to wait, because its host has run ahead into a collective call. So if no
            # rank is stuck, blame the hung GPUs. But if all GPUs seem to hang, none of them can be singled out.
            hung_gpus = [rank for rank, status in sorted(self._statuses.items()) if status.gpu_hangs]
            return self._report(stuck or (hung_gpus if len(hung_gpus) < self._size else []))
        return None

    def read_all_statuses(self, elapsed_s: float = 0.0) -> dict[int, RankStatus]:
        """Read the remote ranks' heartbeats from the store, and return every rank's latest.

        A remote rank whose heartbeat has not changed counts as having been silent for another `elapsed_s` seconds.
        """
        if self._remote_ranks:
            statuses = self._store.wait_for_many(map(notices.heartbeat_key, self._remote_ranks))
            self._record(dict(zip(self._remote_ranks, statuses, strict=True)), elapsed_s)
        return self._statuses

    def _exchange(self, stalled: bool) -> None:
        """Post the local ranks' heartbeats. If `stalled`, also try to become the leader and read the remote heartbeats.

        `stalled` means that a local rank has been idle for a short while, or that some rank has lost its connection to
        another rank.
        """
        elapsed_s, self._since_exchange_s = self._since_exchange_s, 0.0
        self._store.post_many({notices.heartbeat_key(rank): self._statuses.get(rank) for rank in self._local_ranks})
        self._is_leader = stalled and self._try_to_lead(elapsed_s)
        if self._is_leader:
            self.read_all_statuses(elapsed_s)

    def _try_to_lead(self, elapsed_s: float) -> bool:
        """Stay the leader, or take over from a missing or silent leader. Return whether this supervisor now leads.

        If several supervisors try to take over at once, exactly one succeeds.
        """
        if not self._is_leader:
            token = self._store.wait_for(notices.LEADER)
            self._leader_silent_s = self._leader_silent_s + elapsed_s if token == self._leader_token else 0.0
            self._leader_token = token
            if token is not None and self._leader_silent_s < _SILENT_S:
                return False
        self._leader_silent_s = 0.0
        new_token = random.SystemRandom().getrandbits(60)
        self._leader_token = self._store.swap(notices.LEADER, self._leader_token, new_token)
        return self._leader_token == new_token

    def _record(self, statuses: Mapping[int, RankStatus | None], elapsed_s: float) -> None:
        """Store these heartbeats, and add `elapsed_s` to the silence of each rank whose heartbeat is not new."""
        for rank, status in statuses.items():
            self._silent_s[rank] = self._silent_s[rank] + elapsed_s if status == self._statuses.get(rank) else 0.0
            if status is not None:
                self._statuses[rank] = status

    def _flag_lagging_gpus(self) -> None:
        """Set `gpu_hangs` for the GPUs that have passed the fewest marks, if other GPUs have passed more.

        A mark is a numbered CUDA event that all ranks record before the same collective calls; see `gpu.py`.
        """
        marks = {rank: status.gpu_marks for rank, status in self._statuses.items() if status.gpu_marks is not None}
        if len(set(marks.values())) > 1:
            fewest = min(marks.values())
            for rank, count in marks.items():
                if count == fewest:
                    self._statuses[rank] = replace(self._statuses[rank], gpu_hangs=True)

    def _idle_s(self, rank: int) -> float:
        """Return the time since the rank last made progress, as far as is known."""
        return self._silent_s[rank] + (self._statuses[rank].idle_s if rank in self._statuses else 0.0)

    def _is_overdue(self, rank: int, grace_s: float = 0.0) -> bool:
        limit = self._timeout_s if rank in self._statuses else max(self._timeout_s, _STARTUP_S)
        return self._idle_s(rank) > limit + grace_s

    def _is_responsive(self, rank: int) -> bool:
        """Return whether the rank's heartbeats still arrive.

        A local rank has a shorter limit, because its heartbeats arrive more often than those of a remote rank.
        """
        limit = _SILENT_S / 2 if rank in self._local_ranks else _SILENT_S
        return rank in self._statuses and self._silent_s[rank] < limit

    def _is_waiting(self, rank: int) -> bool:
        return self._is_responsive(rank) and self._statuses[rank].waiting

    def _describe_stuck(self, rank: int) -> str:
        status = self._statuses.get(rank)
        who = f"rank {rank}" + (f" on {status.host} at step {status.step} ({status.phase})" if status else "")
        if status and self._is_responsive(rank):
            if status.gpu_hangs:
                return f"{who} has a hung GPU, behind those of the other ranks; its host is at {status.place}"
            return f"{who} is stuck at {status.place}"
        if rank in self._local_ranks:
            return self._probe(rank)
        return f"{who} went silent: its machine or the network link is down"

    def _report(self, stuck: list[int]) -> Crash:
        """Return the error that describes the first few `stuck` ranks, and groups the others by their line of code."""
        lines = [f"no progress for {self._timeout_s:g} s (launch.timeout_s)."]
        lines += [f"  {self._describe_stuck(rank)}" for rank in stuck[:3]]
        groups: dict[tuple[bool, int, str, str], list[int]] = defaultdict(list)
        for rank, status in sorted(self._statuses.items()):
            if rank not in stuck[:3]:
                groups[status.waiting, status.step, status.phase, status.place].append(rank)
        for (waiting, step, phase, place), ranks in list(groups.items())[:3]:
            lines.append(f"  rank {listing(ranks)} {'waits' if waiting else 'is'} at step {step} ({phase}), at {place}")
        if not stuck:
            cure = "All ranks wait for each other: they entered different collective calls, or a link is down."
        elif any(self._is_responsive(rank) and self._statuses[rank].gpu_hangs for rank in stuck):
            cure = "Check that GPU with nvidia-smi and dmesg, or leave its machine out; then go on with resume=auto."
        else:
            cure = "If that work is only slow, raise launch.timeout_s or call harness.heartbeat() inside it."
        return Crash("\n".join(lines), cure)
