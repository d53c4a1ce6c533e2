"""Comparing small values between the ranks' hosts, so that no rank waits for its GPU.

Nearly always every rank has the usual value. The ranks of a machine find that out among themselves, through pipes, and
one delegate for each machine then meets the others at the store. Only an unusual value makes every rank go there.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from harness.compat.local_pipes import Pipes
from harness.distributed.store import StoreClient

T = TypeVar("T")


class Machine(NamedTuple):
    """The ranks that share pipes with this one. A rank that has no pipes is a machine by itself."""

    ranks: tuple[int, ...]
    pipes: Pipes | None = None


class Poller:
    """One rank's side of all the polls of a job."""

    def __init__(self, store: StoreClient, rank: int, size: int, machine: Machine) -> None:
        self._store, self._rank, self._size, self._machine = store, rank, size, machine
        self._meetings: deque[str] = deque(maxlen=2)  # the keys of the last two

    def poll(self, number: int, value: T, usual: T | None) -> list[T]:
        """Collective. The different values among those of all ranks, in one order. `number` is unique to the call."""
        if not self._is_any_unusual(f"poll/{number}", value != usual):
            return [value]
        key, ballots = f"poll/{number}/values", [f"ballot/{rank}" for rank in range(self._size)]
        self._store.post(ballots[self._rank], value)
        values = self._meet(key, 1, False, lambda _: list(dict.fromkeys(self._store.wait_for_many(ballots))))
        self._meetings.append(key)
        return values

    def _is_any_unusual(self, key: str, is_unusual: bool) -> bool:
        ranks, pipes = self._machine
        if pipes:  # a rank that has come from another poll counts as unusual too
            is_unusual = set(pipes.exchange(b"" if is_unusual else key.encode())) != {key.encode()}
        if len(ranks) == self._size:
            return is_unusual
        if self._rank == ranks[0]:
            is_unusual = self._meet(key, len(ranks), is_unusual, bool)
        self._meetings.append(key)
        return bool(pipes.exchange(b"!" if is_unusual else b"")[0]) if pipes else is_unusual

    def _meet(self, key: str, ranks: int, flag: bool, conclude: Callable[[int], Any]) -> Any:
        """Arrive for so many `ranks`. Returns what the last to arrive concludes from the number of raised flags."""
        flags, arrived = divmod(self._store.count(key, ranks + (self._size + 1) * flag), self._size + 1)
        if arrived == ranks and len(self._meetings) == 2:  # the first has time to tidy up what every rank has left
            self._store.delete(self._meetings[0])
            self._store.delete(f"{self._meetings[0]}/result")
        if arrived < self._size:
            return self._store.wait_for(f"{key}/result")
        self._store.post(f"{key}/result", result := conclude(flags))
        return result
