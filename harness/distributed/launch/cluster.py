"""Which ranks this process starts, and how it reaches the others: alone, under torchrun or srun, or as a pod."""

import os
import re
import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from harness.distributed import environment, limits
from harness.distributed.environment import RankInfo
from harness.distributed.store import FOREVER, Address, StoreClient
from harness.errors import Crash, HarnessError, first_line

T = TypeVar("T")

_never_closed: list[dist.Store] = []


class Share(NamedTuple):
    """One supervisor's ranks among those of the job."""

    size: int
    ranks: range
    first_local_rank: int
    local_size: int


@dataclass
class Cluster:
    """A supervisor's view of the job, with its one connection to the store."""

    address: Address
    connection: dist.Store  # with no prefix. In the process that hosts the store, this keeps it alive.
    share: Share
    joined: bool  # another launcher started this process, and perhaps others like it
    _broadcasts: int = 0
    _clients: list[StoreClient] = field(default_factory=list)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Destroy the store now. Left to the garbage collector, it would crash a process that is forked meanwhile."""
        if kind is not None and self.joined:  # the link may be cut, and closing the store would then never end
            _never_closed.append(self.connection)
        for client in self._clients:
            client.close()
        del self.connection

    @property
    def is_main(self) -> bool:
        """Whether this process supervises rank 0."""
        return 0 in self.share.ranks

    def store(self, prefix: str | None = None) -> StoreClient:
        """The keys of this job, or those under another prefix."""
        self._clients.append(StoreClient(dist.PrefixStore(prefix or self.address.prefix, self.connection)))
        return self._clients[-1]

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Collective among supervisors. The main one's result, or its error, for all."""
        self._broadcasts += 1
        key, store = f"shared/{self._broadcasts}", self.store()
        if self.is_main:
            try:
                store.post(key, compute())
            except HarnessError as error:
                store.post(key, error)
        result = store.wait_for(key)
        if isinstance(result, HarnessError):
            self.leave(key)
            raise result
        return result

    def remembered(self, key: str, value: T) -> tuple[T, bool]:
        """The value that an earlier start left in the store, if one did, and whether one did."""
        first, start = self.store("harness").post_first(f"first/{key}", (value, self.address.prefix))
        return first, start != self.address.prefix

    def leave(self, key: str) -> None:
        """Keep the store up, briefly, until the other supervisors have read how the job ended."""
        deadline, store = time.monotonic() + 2, self.store()
        arrived = store.count(f"left/{key}", len(self.share.ranks))
        while arrived < self.share.size and self.is_main and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = store.count(f"left/{key}", 0)


def connect(nproc: int, timeout_s: float) -> Cluster:
    """Join the job that the environment describes, or prepare for one of `nproc` ranks on this machine.

    A task that has a machine to itself starts `nproc` ranks too, unless its launcher means one rank by it.
    """
    limits.raise_open_files()
    given = environment.given_rank()
    if given is not None:
        return _join(given, nproc, max(timeout_s, 60.0))
    limits.require_open_files(nproc, nproc)
    store = _host("127.0.0.1", 0)
    return Cluster(Address("127.0.0.1", store.port, "job"), store, Share(nproc, range(nproc), 0, nproc), joined=False)


def divide_ranks(tasks: list[tuple[RankInfo, str, int]]) -> list[Share]:
    """Each task's ranks, from what it was given, its machine, and how many ranks it could start there."""
    on_machine: dict[str, list[int]] = defaultdict(list)
    for given, machine, _ in tasks:
        on_machine[machine].append(given.rank)
    first_rank, places = 0, []
    for given, machine, nproc in tasks:
        local_rank = on_machine[machine].index(given.rank) if given.local_rank is None else given.local_rank
        local_size = given.local_size or len(on_machine[machine])
        count = nproc if local_size == 1 and not given.is_one_rank else 1
        places.append((range(first_rank, first_rank + count), local_rank, local_size * count))
        first_rank += count
    return [Share(first_rank, *place) for place in places]


def _host(interface: str, port: int) -> dist.TCPStore:
    # Left to itself TCPStore listens on every interface. Handing it a bound socket also avoids a race for the port.
    listener = socket.create_server((interface, port), backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), timeout=FOREVER
    )


def _join(given: RankInfo, nproc: int, timeout_s: float) -> Cluster:
    alone = given.size == (given.local_size or 1)
    hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = "127.0.0.1" if alone and not hosted else given.host
    if hosted:
        limits.raise_open_files_of_torchrun()
    elif given.rank == 0:
        limits.require_open_files(given.size * (nproc if (given.local_size or 1) == 1 else 1), nproc)
    try:
        if given.rank == 0 and not hosted:
            store = _host("127.0.0.1" if alone else "", given.port)
        else:
            store = dist.TCPStore(host, given.port, is_master=False, timeout=timedelta(seconds=timeout_s))
        store.set_timeout(FOREVER)
        prefix, share = _meet(StoreClient(dist.PrefixStore("harness", store)), given, nproc, timeout_s)
    except (RuntimeError, OSError) as error:
        cause = re.sub(r"\s+", " ", first_line(error))
        raise Crash(
            f"rank {given.rank} on {socket.gethostname()} could not meet the others at {host}:{given.port}: {cause}",
            limits.cure_for_shortage(error)
            or "Check that every rank started, and that MASTER_ADDR and MASTER_PORT are reachable and free.",
        ) from None
    return Cluster(Address(host, given.port, prefix), store, share, joined=True)


def _meet(store: StoreClient, given: RankInfo, nproc: int, timeout_s: float) -> tuple[str, Share]:
    """Wait for all tasks. Returns a key prefix that is new to this start, and this task's ranks.

    torchrun's store outlives a restart, and still holds the old keys. So each task greets with a fresh token, and
    task 0 answers that token with the prefix: an answer to an old greeting reaches nobody.
    """
    token, deadline = uuid.uuid4().hex, time.monotonic() + timeout_s
    store.post(f"hello/{given.rank}", token)
    prefix: str | None = None
    answered: dict[int, str] = {}
    while prefix is None or store.count(f"{prefix}/present", 0) < given.size:
        for task in range(given.size) if given.rank == 0 else ():
            if (theirs := store.read(f"hello/{task}")) and answered.get(task) != theirs:
                answered[task] = theirs
                store.post(f"welcome/{theirs}", token)
        if prefix is None and (prefix := store.read(f"welcome/{token}")):
            store.post(f"{prefix}/task/{given.rank}", (given, environment.machine_id(), nproc))
            store.count(f"{prefix}/present")
            continue
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {given.size} ranks arrived within {timeout_s:g} s")
        time.sleep(max(0.02, given.size / 2000))  # so that a large job's polling does not swamp the store
    if given.rank == 0:
        shares = divide_ranks(store.wait_for_many(f"{prefix}/task/{task}" for task in range(given.size)))
        store.post_many({f"{prefix}/share/{task}": share for task, share in enumerate(shares)})
    return prefix, store.wait_for(f"{prefix}/share/{given.rank}")
