"""Decides which ranks this process starts, and connects the process to the job's TCPStore.

A *supervisor* is a process that starts ranks as its children and watches them. Without an external launcher, the job
has one supervisor, which hosts the store and starts all ranks. Under torchrun or srun, or in Kubernetes pods, each
process that the launcher started is called a *task*. Each task meets the other tasks at the store, and becomes the
supervisor of some of the ranks.
"""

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

_never_closed: list[dist.Store] = []  # see `Cluster.__exit__`


class LocalRanks(NamedTuple):
    """The ranks that one supervisor starts, and their place in the job.

    Attributes:
        size: The number of ranks in the job.
        ranks: The ranks that this supervisor starts.
        first_local_rank: The local rank of the first of `ranks`, which is its number on this machine.
        local_size: The number of ranks on this machine, including those of other supervisors.
    """

    size: int
    ranks: range
    first_local_rank: int
    local_size: int


@dataclass
class Cluster:
    """A supervisor's view of the job, with its one connection to the store. Use it as a context manager.

    Attributes:
        address: Where the ranks reach the store.
        connection: The store, with no key prefix. In the process that hosts the store, this reference keeps the store's
            server running.
        local_ranks: The ranks that this supervisor starts.
        joined: Whether an external launcher started this process, and perhaps other supervisors.
    """

    address: Address
    connection: dist.Store
    local_ranks: LocalRanks
    joined: bool
    _broadcasts: int = 0
    _clients: list[StoreClient] = field(default_factory=list)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        """Destroy the store now, and do not leave that to the garbage collector.

        Otherwise a process that is forked before the next garbage collection would inherit the store object. That
        process would crash in the store's destructor, which joins a thread that only the parent has.
        """
        # The error may mean that the network to the store's machine is down, and closing the connection would then
        # hang. Keep a reference to the connection, so that it is never closed.
        if error_type and self.joined:
            _never_closed.append(self.connection)
        for client in self._clients:
            client.close()
        del self.connection

    @property
    def is_main(self) -> bool:
        """Whether this process supervises rank 0."""
        return 0 in self.local_ranks.ranks

    def store(self, prefix: str | None = None) -> StoreClient:
        """Return a client for the keys under `prefix`, which defaults to this job's prefix."""
        self._clients.append(StoreClient(dist.PrefixStore(prefix or self.address.prefix, self.connection)))
        return self._clients[-1]

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Collective among supervisors. Call `compute` in the main supervisor, and return its result in all.

        Raises:
            HarnessError: `compute` has raised a HarnessError, which is then raised in all supervisors.
        """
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
        """Store `value` under `key` for later starts of this job, unless an earlier start has stored a value.

        torchrun's store outlives a restart, so the restarted job finds the value there.

        Returns:
            The first value that was stored, and whether it comes from an earlier start.
        """
        first, start = self.store("harness").post_first(f"first/{key}", (value, self.address.prefix))
        return first, start != self.address.prefix

    def leave(self, key: str) -> None:
        """Tell the main supervisor that this supervisor no longer needs the store.

        The main supervisor, which may be hosting the store, waits up to two seconds for the other supervisors to make
        this call with the same `key`. So the store stays up until they have read how the job ended.
        """
        deadline, store = time.monotonic() + 2, self.store()
        arrived = store.count(f"left/{key}", len(self.local_ranks.ranks))
        while arrived < self.local_ranks.size and self.is_main and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = store.count(f"left/{key}", 0)


def connect(nproc: int, timeout_s: float) -> Cluster:
    """Join the job that the environment describes, or else host the store for a job of `nproc` ranks on this machine.

    Under an external launcher, a task normally starts one rank. But a task that is alone on its machine starts `nproc`
    ranks, unless its `RankInfo.is_one_rank` is set. The time limit for all tasks to arrive is `timeout_s` seconds, or
    one minute if that is longer.

    Raises:
        Refusal: The launcher's variables are wrong, or the store would need more open files than are allowed.
        Crash: The tasks could not meet.
    """
    limits.raise_open_files()
    given = environment.launcher_rank_info()
    if given is not None:
        return _join(given, nproc, max(timeout_s, 60.0))
    limits.require_open_files(nproc, nproc)
    store = _host_store("127.0.0.1", 0)
    local_ranks = LocalRanks(nproc, range(nproc), 0, nproc)
    return Cluster(Address("127.0.0.1", store.port, "job"), store, local_ranks, joined=False)


def divide_ranks(tasks: list[tuple[RankInfo, str, int]]) -> list[LocalRanks]:
    """Number the job's ranks, and return the ranks of each task.

    `tasks` has three items for each task: its `RankInfo`, the id of its machine, and the number of ranks that the task
    would start if it had the machine to itself.
    """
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
    return [LocalRanks(first_rank, *place) for place in places]


def _host_store(interface: str, port: int) -> dist.TCPStore:
    """Start the store's server on the IP address `interface`, which is "" for all. Port 0 picks a free port."""
    # By default, TCPStore listens on every interface. Giving it a socket that is already bound restricts it to
    # `interface`, and also keeps another process from taking the port first.
    listener = socket.create_server((interface, port), backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), timeout=FOREVER
    )


def _join(given: RankInfo, nproc: int, timeout_s: float) -> Cluster:
    """Connect to the store of a job that an external launcher started. Task 0 or torchrun hosts the store."""
    is_one_machine = given.size == (given.local_size or 1)
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = "127.0.0.1" if is_one_machine and not agent_hosts else given.host
    if agent_hosts:
        limits.raise_open_files_of_torchrun()
    elif given.rank == 0:
        limits.require_open_files(given.size * (nproc if (given.local_size or 1) == 1 else 1), nproc)
    try:
        if given.rank == 0 and not agent_hosts:
            store = _host_store("127.0.0.1" if is_one_machine else "", given.port)
        else:
            store = dist.TCPStore(host, given.port, is_master=False, timeout=timedelta(seconds=timeout_s))
        store.set_timeout(FOREVER)
        prefix, local_ranks = _rendezvous(StoreClient(dist.PrefixStore("harness", store)), given, nproc, timeout_s)
    except (RuntimeError, OSError) as error:
        cause = re.sub(r"\s+", " ", first_line(error))
        raise Crash(
            f"rank {given.rank} on {socket.gethostname()} could not meet the others at {host}:{given.port}: {cause}",
            limits.cure_for_shortage(error)
            or "Check that every rank started, and that MASTER_ADDR and MASTER_PORT are reachable and free.",
        ) from None
    return Cluster(Address(host, given.port, prefix), store, local_ranks, joined=True)


def _rendezvous(store: StoreClient, given: RankInfo, nproc: int, timeout_s: float) -> tuple[str, LocalRanks]:
    """Wait for all tasks. Return a key prefix that is new to this start of the job, and this task's ranks.

    torchrun's store outlives a restart, and still holds the keys of the earlier start. So task 0 cannot post the prefix
    under a fixed key, where another task might read the old prefix first. Instead, each task posts a random token, and
    task 0 answers by posting the prefix under a key that contains the token. Task 0 may also answer a stale token of an
    earlier start, but no task reads that answer.
    """
    token, deadline = uuid.uuid4().hex, time.monotonic() + timeout_s
    store.post(f"hello/{given.rank}", token)
    prefix: str | None = None
    answered = set()
    while prefix is None or store.count(f"{prefix}/present", 0) < given.size:
        if given.rank == 0:  # task 0's token serves as the prefix
            for task in range(given.size):
                if (greeting := store.read(f"hello/{task}")) and greeting not in answered:
                    answered.add(greeting)
                    store.post(f"welcome/{greeting}", token)
        if prefix is None and (prefix := store.read(f"welcome/{token}")):
            store.post(f"{prefix}/task/{given.rank}", (given, environment.machine_id(), nproc))
            store.count(f"{prefix}/present")
            continue
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {given.size} ranks arrived within {timeout_s:g} s")
        time.sleep(max(0.02, given.size / 2000))  # so that a large job's polling does not swamp the store
    if given.rank == 0:
        divided = divide_ranks(store.wait_for_many(f"{prefix}/task/{task}" for task in range(given.size)))
        store.post_many({f"{prefix}/ranks/{task}": ranks for task, ranks in enumerate(divided)})
    return prefix, store.wait_for(f"{prefix}/ranks/{given.rank}")
