"""Reading the ranks' heartbeats, and naming the rank that holds up the job.

A rank that is stuck in its own code is named by its own supervisor. Only a stall in which every rank seems to wait
needs all heartbeats. One supervisor, the judge, then reads them, so that the store's load stays linear in the ranks.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from harness.distributed.store import StoreClient
from harness.distributed.watchdog import notices
from harness.distributed.watchdog.beat import Beat
from harness.errors import Crash, listing

_EXCHANGE_S = 1.0  # between a supervisor's posts of its ranks' heartbeats, and between the judge's readings
_SILENT_S = 3.0  # several missed heartbeats, or posts of them
_STARTUP_S = 120.0  # before its first heartbeat a rank imports torch, perhaps from a slow file system
_BLAME_GRACE_S = 3.0  # for the stuck rank's own supervisor, which can tell more, to report first


class Watchdog:
    """Judges one supervisor's ranks, `own`. `probe` describes one of them that no longer answers."""

    def __init__(
        self, store: StoreClient, own: range, size: int, timeout_s: float, probe: Callable[[int], str]
    ) -> None:
        self._store, self._own, self._size, self._timeout_s, self._probe = store, own, size, timeout_s, probe
        self._beats: dict[int, Beat] = {}
        self._silent_s: dict[int, float] = defaultdict(float)
        self._since_exchange_s = _EXCHANGE_S
        self._judges = False
        self._tokens = itertools.count(random.SystemRandom().getrandbits(60))
        self._judge_token: int | None = None  # the judge posts a new one at each reading
        self._judge_silent_s = 0.0

    def check(
        self, elapsed_s: float, own_beats: Mapping[int, Beat], running: list[int], has_lost_peer: bool = False
    ) -> Crash | None:
        """Take in the own ranks' latest heartbeats. `running` are those that have not finished.

        Once some rank `has_lost_peer`, a rank on another machine that falls silent is named without the timeout.
        """
        self._hear({rank: own_beats.get(rank) for rank in self._own}, elapsed_s)
        stalled = has_lost_peer or any(self._idle_s(rank) > min(2.0, self._timeout_s / 2) for rank in running)
        self._since_exchange_s += elapsed_s
        if len(self._own) < self._size and self._since_exchange_s >= _EXCHANGE_S:
            self._exchange(stalled)
        others = (rank for rank in range(self._size) if rank not in self._own) if has_lost_peer and self._judges else ()
        if silent := [rank for rank in others if self._silent_s[rank] >= _SILENT_S]:
            lines = [self._describe_stuck(rank) for rank in silent[:3]]
            return Crash("\n".join(lines), "Check that machine, or leave it out; then go on with resume=auto.")
        if stuck := [rank for rank in running if self._overdue(rank) and not self._waits(rank)]:
            self._hear_others(0.0)
            return self._report(stuck)
        sees_all = len(self._own) == self._size or self._judges
        if stalled and sees_all and all(self._overdue(rank, _BLAME_GRACE_S) for rank in range(self._size)):
            stuck = [rank for rank in range(self._size) if not self._waits(rank)]
            self._blame_the_last_gpus()
            # A host may be inside a collective call that its GPU, unlike the others', never reaches.
            behind = [rank for rank, beat in sorted(self._beats.items()) if beat.gpu_hangs]
            return self._report(stuck or (behind if len(behind) < self._size else []))
        return None

    def all_beats(self) -> dict[int, Beat]:
        """Every rank's latest heartbeat. It costs the store a reading of them all."""
        self._hear_others(0.0)
        return self._beats

    def _exchange(self, stalled: bool) -> None:
        elapsed_s, self._since_exchange_s = self._since_exchange_s, 0.0
        self._store.post_many({notices.beat_key(rank): self._beats.get(rank) for rank in self._own})
        self._judges = stalled and self._keep_or_take_judging(elapsed_s)
        if self._judges:
            self._hear_others(elapsed_s)

    def _keep_or_take_judging(self, elapsed_s: float) -> bool:
        """Stay the judge, or take over if there is none or it has fallen silent. Of several who try, one succeeds."""
        if not self._judges:
            token = self._store.wait_for(notices.JUDGE)
            self._judge_silent_s = self._judge_silent_s + elapsed_s if token == self._judge_token else 0.0
            self._judge_token = token
            if token is not None and self._judge_silent_s < _SILENT_S:
                return False
        own_token, self._judge_silent_s = next(self._tokens), 0.0
        self._judge_token = self._store.swap(notices.JUDGE, self._judge_token, own_token)
        return self._judge_token == own_token

    def _hear_others(self, elapsed_s: float) -> None:
        if others := [rank for rank in range(self._size) if rank not in self._own]:
            self._hear(
                dict(zip(others, self._store.wait_for_many(map(notices.beat_key, others)), strict=True)), elapsed_s
            )

    def _hear(self, beats: Mapping[int, Beat | None], elapsed_s: float) -> None:
        for rank, beat in beats.items():
            self._silent_s[rank] = self._silent_s[rank] + elapsed_s if beat == self._beats.get(rank) else 0.0
            if beat is not None:
                self._beats[rank] = beat

    def _blame_the_last_gpus(self) -> None:
        """Take the GPUs that have passed the fewest marks for hung, if others have passed more."""
        marks = {rank: beat.gpu_marks for rank, beat in self._beats.items() if beat.gpu_marks is not None}
        if len(set(marks.values())) > 1:
            fewest = min(marks.values())
            for rank in (rank for rank, count in marks.items() if count == fewest):
                self._beats[rank] = replace(self._beats[rank], gpu_hangs=True)

    def _last_seen(self, rank: int) -> str:
        beat = self._beats.get(rank)
        return f"rank {rank}" + (f" on {beat.host} at step {beat.step} ({beat.phase})" if beat else "")

    def _idle_s(self, rank: int) -> float:
        return self._silent_s[rank] + (self._beats[rank].idle_s if rank in self._beats else 0.0)

    def _overdue(self, rank: int, grace_s: float = 0.0) -> bool:
        limit = self._timeout_s if rank in self._beats else max(self._timeout_s, _STARTUP_S)
        return self._idle_s(rank) > limit + grace_s

    def _answers(self, rank: int) -> bool:
        return rank in self._beats and self._silent_s[rank] < (_SILENT_S / 2 if rank in self._own else _SILENT_S)

    def _waits(self, rank: int) -> bool:
        return self._answers(rank) and self._beats[rank].waiting

    def _describe_stuck(self, rank: int) -> str:
        if not self._answers(rank) and rank in self._own:
            return self._probe(rank)
        if not self._answers(rank):
            return f"{self._last_seen(rank)} went silent: its machine or the network link is down"
        if self._beats[rank].gpu_hangs:
            place = self._beats[rank].place
            return f"{self._last_seen(rank)} has a hung GPU, behind those of the other ranks; its host is at {place}"
        return f"{self._last_seen(rank)} is stuck at {self._beats[rank].place}"

    def _report(self, stuck: list[int]) -> Crash:
        lines = [f"no progress for {self._timeout_s:g} s (launch.timeout_s)."]
        lines += [f"  {self._describe_stuck(rank)}" for rank in stuck[:3]]
        groups: dict[tuple[bool, int, str, str], list[int]] = defaultdict(list)
        for rank, beat in sorted(self._beats.items()):
            if rank not in stuck[:3]:
                groups[beat.waiting, beat.step, beat.phase, beat.place].append(rank)
        for (waiting, step, phase, place), ranks in list(groups.items())[:3]:
            lines.append(f"  rank {listing(ranks)} {'waits' if waiting else 'is'} at step {step} ({phase}), at {place}")
        if not stuck:
            cure = "All ranks wait for each other: they entered different collective calls, or a link is down."
        elif any(self._answers(rank) and self._beats[rank].gpu_hangs for rank in stuck):
            cure = "Check that GPU with nvidia-smi and dmesg, or leave its machine out; then go on with resume=auto."
        else:
            cure = "If that work is only slow, raise launch.timeout_s or call harness.heartbeat() inside it."
        return Crash("\n".join(lines), cure)
