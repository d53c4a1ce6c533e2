"""The job's TCPStore, through which the ranks and their supervising processes exchange small Python values."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from harness.liveness import waits_for_ranks

# The timeout for torch's stores and process groups. The timeout is long so that the harness's watchdog always ends a
# hung job before torch does, because the watchdog can name the cause of the hang.
FOREVER = timedelta(days=7)


@dataclass(frozen=True)
class Address:
    """The `host` and `port` at which the store listens, and the `prefix` of this job's keys."""

    host: str
    port: int
    prefix: str

    def connect(self) -> dist.Store:
        """Open a new connection. Threads may share it, but a thread that waits for a key blocks the other threads."""
        client = dist.TCPStore(self.host, self.port, is_master=False, timeout=timedelta(seconds=120))
        client.set_timeout(FOREVER)
        return dist.PrefixStore(self.prefix, client)


class StoreClient:
    """Wraps the torch `store`, and pickles the values that are kept in it."""

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store  # torch's type stubs do not say that a store takes bytes

    def close(self) -> None:
        """Drop the connection. A thread that still uses this client then sees an empty store."""
        self._store = dist.HashStore()

    @waits_for_ranks
    def post(self, key: str, value: Any) -> None:
        """Set `key` to `value`."""
        self._store.set(key, pickle.dumps(value))

    def post_many(self, values: Mapping[str, Any]) -> None:
        """Set each key of `values` in one request."""
        self._store.multi_set(list(values), [pickle.dumps(value) for value in values.values()])

    def post_first(self, key: str, value: Any) -> Any:
        """Set `key` to `value` unless the key exists, and return the value that the key then has."""
        return pickle.loads(self._store.compare_set(key, "", pickle.dumps(value)))

    def swap(self, key: str, expected: int | None, value: Any) -> Any:
        """Set `key` to `value` if it still holds `expected`, and return the value that the key then has."""
        return pickle.loads(self._store.compare_set(key, pickle.dumps(expected), pickle.dumps(value)))

    def read(self, key: str) -> Any:
        """Return the value of `key`, or None if the key does not exist."""
        return self.wait_for(key) if self._store.check([key]) else None

    @waits_for_ranks
    def wait_for(self, key: str) -> Any:
        """Wait until `key` exists, and return its value."""
        return pickle.loads(self._store.get(key))

    @waits_for_ranks
    def wait_for_many(self, keys: Iterable[str]) -> list[Any]:
        """Wait until all `keys` exist, and return their values."""
        return [pickle.loads(value) for value in self._store.multi_get(list(keys))]

    def gather(self, key: str, rank: int, size: int, value: Any) -> list[Any]:
        """Collective. Return the `value` that each of `size` ranks has passed, in rank order.

        `rank` is the caller's number among those ranks. Use each `key` only once.
        """
        self.post(f"{key}/{rank}", value)
        return self.wait_for_many(f"{key}/{other}" for other in range(size))

    def take(self, key: str) -> Any:
        """Wait until `key` exists, delete it, and return its value."""
        value = self.wait_for(key)
        self.delete(key)
        return value

    def delete(self, key: str) -> None:
        """Delete `key`."""
        self._store.delete_key(key)

    @waits_for_ranks
    def count(self, key: str, more: int = 1) -> int:
        """Add `more` to the counter `key`, which starts at 0, and return its new value."""
        return self._store.add(key, more)
