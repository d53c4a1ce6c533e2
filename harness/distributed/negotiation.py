"""Implements `World.negotiate`, which lets the ranks compare small Python values without waiting for their GPUs.

The caller names a *usual* value, which nearly always is the value of every rank. So a negotiation first finds out
cheaply whether any rank's value is unusual. The ranks of a machine tell each other through named pipes. The first rank
of each machine, called its delegate, then combines the machine's answer with the other delegates' answers through the
job's TCPStore. The ranks post their actual values to the store only if some value is unusual.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from harness.distributed.cpu.local_pipes import Pipes
from harness.distributed.store import StoreClient

T = TypeVar("T")


class Machine(NamedTuple):
    """The `ranks` that are connected to this rank by `pipes`, including this rank.

    A rank that has no pipes counts as the only rank of its machine.
    """

    ranks: tuple[int, ...]
    pipes: Pipes | None = None


class Negotiator:
    """One rank's side of all the calls of `World.negotiate` and `World.checked_barrier` in a job.

    Args:
        store: The rank's client of the job's store.
        rank: This rank's number.
        size: The number of ranks in the job.
        machine: The ranks that this rank reaches through pipes.
    """

    def __init__(self, store: StoreClient, rank: int, size: int, machine: Machine) -> None:
        self._store, self._rank, self._size, self._machine = store, rank, size, machine
        self._recent_keys: deque[str] = deque(maxlen=2)  # the keys of the last two rendezvous

    def negotiate(self, number: int, value: T, usual: T | None) -> list[T]:
        """Collective. Return the distinct values among all ranks' `value`, in the same order on every rank.

        `number` identifies the call, and is the same on all ranks. The call is cheap if all values equal `usual`.
        """
        if not self._is_any_unusual(f"negotiation/{number}", value != usual):
            return [value]
        key = f"negotiation/{number}/values"
        value_keys = [f"negotiated_value/{rank}" for rank in range(self._size)]
        self._store.post(value_keys[self._rank], value)
        values = self._rendezvous(key, 1, False, lambda _: list(dict.fromkeys(self._store.wait_for_many(value_keys))))
        self._recent_keys.append(key)
        return values

    def barrier(self, key: str) -> None:
        """Collective. Wait until all ranks have called this method with `key`. Use each `key` only once."""
        self._rendezvous(key, 1, False, bool)
        self._recent_keys.append(key)

    def _is_any_unusual(self, key: str, is_unusual: bool) -> bool:
        """Collective. Return whether `is_unusual` is true on any rank."""
        ranks, pipes = self._machine
        # A rank sends the key if its value is usual, and an empty message otherwise. A rank that is in a different
        # negotiation sends a different key, and so it also counts as unusual.
        if pipes:
            is_unusual = set(pipes.exchange(b"" if is_unusual else key.encode())) != {key.encode()}
        if len(ranks) == self._size:
            return is_unusual
        if self._rank == ranks[0]:
            is_unusual = self._rendezvous(key, len(ranks), is_unusual, bool)
        self._recent_keys.append(key)
        return bool(pipes.exchange(b"!" if is_unusual else b"")[0]) if pipes else is_unusual

    def _rendezvous(self, key: str, ranks: int, flag: bool, conclude: Callable[[int], Any]) -> Any:
        """Add `ranks` to the store's count of arrivals under `key`, and wait until that count covers the whole job.

        `ranks` is 1, or the number of a machine's ranks if their delegate arrives for all of them.

        The last caller to arrive calls `conclude` with the number of callers whose `flag` was set. Every caller
        returns that result.
        """
        # One counter holds two numbers, so that one request updates both. Each arriving rank adds 1, and each set flag
        # adds `size + 1`.
        flags, arrived = divmod(self._store.count(key, ranks + (self._size + 1) * flag), self._size + 1)
        # The first caller has to wait anyway, so it deletes old keys. Every rank has arrived at the previous
        # rendezvous, and so has finished reading the keys of all earlier ones.
        if arrived == ranks and len(self._recent_keys) == 2:
            self._store.delete(self._recent_keys[0])
            self._store.delete(f"{self._recent_keys[0]}/result")
        if arrived < self._size:
            return self._store.wait_for(f"{key}/result")
        self._store.post(f"{key}/result", result := conclude(flags))
        return result
