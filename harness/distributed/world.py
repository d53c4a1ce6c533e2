"""This rank's place in the job, and the collective calls that the harness itself makes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from harness.distributed.store import StoreClient
from harness.distributed.watchdog import stacks
from harness.pulse import PULSE, heartbeat

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    board: StoreClient
    new_board: Callable[[], StoreClient]  # for another thread
    attempt: int = 0  # how often the job was restarted

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def announce(self, action: str) -> int:
        """Record that this rank enters a collective operation, at no cost. `action` completes "rank 1 went to"."""
        number = PULSE.events[-1][0] + 1
        PULSE.events.append((number, action))
        heartbeat()
        return number

    def checked_barrier(self, action: str) -> None:
        """Collective. Wait for all ranks to announce the same action, without touching the process group.

        A rank that went elsewhere sees the notice on its next heartbeat, and ends the job with both actions named.
        """
        number = self.announce(action)
        if self.size == 1:
            return
        key = f"meet/{number}/{action}"
        if self.board.count(key) == self.size:
            self.board.post(key + "/all", True)
        else:
            self.board.post("meeting", (number, action, self.rank, stacks.of_frame(sys._getframe())))
            self.board.wait_for(key + "/all")

    def gather(self, value: T) -> list[T]:
        """Collective. Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_to_main(self, value: T) -> list[T]:
        """Collective. Every rank's value on rank 0; an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None)
        return values

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Collective. Call `compute` on rank 0 alone, and give all ranks its result."""
        box: list[Any] = [compute() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def all_reduce_sum(self, values: list[float]) -> list[float]:
        """Collective. The sums over all ranks."""
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    @contextmanager
    def main_first(self, action: str) -> Iterator[None]:
        """Collective. Run the block on rank 0, then on each machine's first rank, then on the rest.

        So a download or a cache is made once, whether or not the machines share its folder.
        """
        turn = 0 if self.is_main else 1 if self.local_rank == 0 else 2
        for _ in range(turn):
            self.checked_barrier(action)
        yield
        for _ in range(2 - turn):
            self.checked_barrier(action)
