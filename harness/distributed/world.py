"""This rank's place in the job, and the collective calls that the harness itself makes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from harness.distributed import stacks
from harness.distributed.board import Board
from harness.distributed.pulse import PULSE, heartbeat

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    board: Board
    new_board: Callable[[], Board]  # for another thread
    attempt: int = 0  # how often the job was restarted

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def announce(self, action: str) -> int:
        """Record that this rank enters a collective operation, at no cost. `action` completes "rank 1 went to"."""
        number = PULSE.events[-1][0] + 1
        PULSE.events.append((number, action))
        heartbeat()
        return number

    def meet(self, action: str) -> None:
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

    def gather_to_lead(self, value: T) -> list[T]:
        """Collective. Every rank's value on rank 0; an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.leads else []
        dist.gather_object(value, values or None)
        return values

    def from_lead(self, compute: Callable[[], T]) -> T:
        """Collective. Call `compute` on rank 0 alone, and give all ranks its result."""
        box: list[Any] = [compute() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def add_up(self, values: list[float]) -> list[float]:
        """Collective. The sums over all ranks."""
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    @contextmanager
    def one_first(self, action: str) -> Iterator[None]:
        """Collective. Run the block on rank 0, then on each machine's first rank, then on the rest.

        So a download or a cache is made once, whether or not the machines share its folder.
        """
        turn = 0 if self.leads else 1 if self.local_rank == 0 else 2
        for _ in range(turn):
            self.meet(action)
        yield
        for _ in range(2 - turn):
            self.meet(action)
