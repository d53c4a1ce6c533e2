"""The notices that ranks and supervisors leave for each other in the job's key-value store."""

import pickle
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# The watchdog decides when waiting has gone on too long, since it can say why. torch's own limits must not fire first.
FOREVER = timedelta(days=7)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    prefix: str

    def connect(self) -> dist.Store:
        """A connection of its own, as a blocking call on one holds up every thread that shares it."""
        client = dist.TCPStore(self.host, self.port, is_master=False, timeout=timedelta(seconds=120))
        client.set_timeout(FOREVER)
        return dist.PrefixStore(self.prefix, client)


@dataclass(frozen=True)
class Beat:
    """A rank's latest word."""

    count: int
    host: str
    step: int
    phase: str
    idle_s: float
    waiting: bool
    place: str


class StoreClient:
    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store  # its stubs do not know that it takes bytes
        self._seen: set[str] = set()

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, pickle.dumps(value))

    def post_first(self, key: str, value: Any) -> Any:
        """Post unless somebody has; return the value that stands."""
        return pickle.loads(self._store.compare_set(key, "", pickle.dumps(value)))

    def read(self, key: str) -> Any:
        """The posted value, or None."""
        if key not in self._seen and not self._store.check([key]):
            return None
        self._seen.add(key)  # which spares a round trip from now on
        return self.wait_for(key)

    def wait_for(self, key: str) -> Any:
        return pickle.loads(self._store.get(key))

    def take(self, key: str) -> Any:
        """Wait for a value, and remove it."""
        value = self.wait_for(key)
        self._store.delete_key(key)
        return value

    def count(self, key: str, more: int = 1) -> int:
        return self._store.add(key, more)
