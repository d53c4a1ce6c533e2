"""The job's key-value store, through which ranks and supervisors exchange small Python values."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from harness.pulse import waits_for_ranks

# The watchdog decides when waiting has gone on too long, since it can say why. torch's own limits must not fire first.
FOREVER = timedelta(days=7)


@dataclass(frozen=True)
class Address:
    """Where the store listens, and the prefix of this job's keys."""

    host: str
    port: int
    prefix: str

    def connect(self) -> dist.Store:
        """A new connection. Threads may share it, but one that waits for a key holds up the others meanwhile."""
        client = dist.TCPStore(self.host, self.port, is_master=False, timeout=timedelta(seconds=120))
        client.set_timeout(FOREVER)
        return dist.PrefixStore(self.prefix, client)


class StoreClient:
    """Pickled values in a torch store. Each method takes one round trip, or two."""

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store  # its stubs do not know that it takes bytes

    def close(self) -> None:
        """Let go of the connection. A thread that still uses this client gets a store with nothing in it."""
        self._store = dist.HashStore()

    @waits_for_ranks
    def post(self, key: str, value: Any) -> None:
        """Set the key."""
        self._store.set(key, pickle.dumps(value))

    def post_many(self, values: Mapping[str, Any]) -> None:
        """Set several keys."""
        self._store.multi_set(list(values), [pickle.dumps(value) for value in values.values()])

    def post_first(self, key: str, value: Any) -> Any:
        """Set the key unless it exists, and return the value that stands."""
        return pickle.loads(self._store.compare_set(key, "", pickle.dumps(value)))

    def swap(self, key: str, expected: int | None, value: Any) -> Any:
        """Set the key if it still holds `expected`, and return the value that stands."""
        return pickle.loads(self._store.compare_set(key, pickle.dumps(expected), pickle.dumps(value)))

    def read(self, key: str) -> Any:
        """The key's value, or None if it does not exist."""
        return self.wait_for(key) if self._store.check([key]) else None

    @waits_for_ranks
    def wait_for(self, key: str) -> Any:
        """The key's value, once it exists."""
        return pickle.loads(self._store.get(key))

    @waits_for_ranks
    def wait_for_many(self, keys: Iterable[str]) -> list[Any]:
        """The keys' values, once they all exist."""
        return [pickle.loads(value) for value in self._store.multi_get(list(keys))]

    def gather(self, key: str, rank: int, size: int, value: Any) -> list[Any]:
        """Collective. Every rank's value, on every rank. A key serves once."""
        self.post(f"{key}/{rank}", value)
        return self.wait_for_many(f"{key}/{other}" for other in range(size))

    def take(self, key: str) -> Any:
        """Wait for a value, and remove it."""
        value = self.wait_for(key)
        self.delete(key)
        return value

    def delete(self, key: str) -> None:
        """Remove the key."""
        self._store.delete_key(key)

    @waits_for_ranks
    def count(self, key: str, more: int = 1) -> int:
        """Add to a counter that starts at 0, and return its new value."""
        return self._store.add(key, more)
