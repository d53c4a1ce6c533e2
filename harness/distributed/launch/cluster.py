"""Which ranks this process answers for, and how it reaches the others: alone, under torchrun, or under srun."""

import gc
import os
import re
import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from harness.distributed.environment import RankInfo, given_rank
from harness.distributed.store import FOREVER, Address, StoreClient
from harness.errors import Crash, HarnessError, first_line

T = TypeVar("T")


def _keep_stores_from_forks() -> None:
    """A forked child must never collect an earlier job's store: its destructor joins a thread that only we have."""
    collecting = []

    def pause() -> None:
        collecting.append(gc.isenabled())
        gc.disable()

    def go_on() -> None:
        if collecting.pop():
            gc.enable()

    os.register_at_fork(after_in_child=gc.freeze)
    os.register_at_fork(before=pause, after_in_parent=go_on, after_in_child=go_on)


_keep_stores_from_forks()


@dataclass
class Cluster:
    address: Address
    store: dist.Store  # with no prefix. In the process that hosts the store, this keeps it alive.
    size: int
    ranks: range
    first_local_rank: int
    local_size: int
    joined: bool  # the ranks were given by torchrun or srun
    _shared: int = 0

    @property
    def is_main(self) -> bool:
        return 0 in self.ranks

    @property
    def board(self) -> StoreClient:
        return StoreClient(dist.PrefixStore(self.address.prefix, self.store))

    def broadcast_from_main(self, compute: Callable[[], T]) -> T:
        """Collective among supervisors. The lead's result, or its error, for all."""
        self._shared += 1
        key = f"shared/{self._shared}"
        if self.is_main:
            try:
                self.board.post(key, compute())
            except HarnessError as error:
                self.board.post(key, error)
        result = self.board.wait_for(key)
        if isinstance(result, HarnessError):
            self.leave(key)
            raise result
        return result

    def remembered(self, key: str, value: T) -> tuple[T, bool]:
        """The value that an earlier start left in the store, if one did, and whether one did."""
        first, start = StoreClient(self.store).post_first(f"harness/first/{key}", (value, self.address.prefix))
        return first, start != self.address.prefix

    def leave(self, key: str) -> None:
        """Keep the store up, briefly, until the other supervisors have read how the job ended."""
        deadline = time.monotonic() + 2
        arrived = self.board.count(f"left/{key}", len(self.ranks))
        while arrived < self.size and self.is_main and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = self.board.count(f"left/{key}", 0)


def connect(nproc: int, timeout_s: float) -> Cluster:
    """Join the ranks that the environment describes, or prepare for `nproc` ranks on this machine."""
    given = given_rank()
    if given is not None:
        return _join(given, max(timeout_s, 60.0))
    store = _host("127.0.0.1", 0)
    return Cluster(Address("127.0.0.1", store.port, "job"), store, nproc, range(nproc), 0, nproc, joined=False)


def _host(interface: str, port: int) -> dist.TCPStore:
    # Left to itself TCPStore listens on every interface. Handing it a bound socket also avoids a race for the port.
    listener = socket.create_server((interface, port), backlog=4096)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), timeout=FOREVER
    )


def _join(given: RankInfo, timeout_s: float) -> Cluster:
    alone = given.size == given.local_size
    hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = "127.0.0.1" if alone and not hosted else given.host
    try:
        if given.rank == 0 and not hosted:
            store = _host("127.0.0.1" if alone else "", given.port)
        else:
            store = dist.TCPStore(host, given.port, is_master=False, timeout=timedelta(seconds=timeout_s))
        store.set_timeout(FOREVER)
        prefix = _agree_on_prefix(store, given, timeout_s)
    except (RuntimeError, OSError) as error:
        cause = re.sub(r"\s+", " ", first_line(error))
        raise Crash(
            f"rank {given.rank} on {socket.gethostname()} could not meet the others at {host}:{given.port}: {cause}",
            "Check that every rank started, and that MASTER_ADDR and MASTER_PORT are reachable and free.",
        ) from None
    own = range(given.rank, given.rank + 1)
    return Cluster(Address(host, given.port, prefix), store, given.size, own, given.local_rank, given.local_size, True)


def _agree_on_prefix(store: dist.Store, given: RankInfo, timeout_s: float) -> str:
    """A key prefix new to this start. torchrun's store outlives a restart, and still holds the old keys."""
    board = StoreClient(dist.PrefixStore("harness", store))
    token = uuid.uuid4().hex
    board.post(f"hello/{given.rank}", token)
    deadline, prefix = time.monotonic() + timeout_s, None
    while prefix is None or board.count(f"{prefix}/present", 0) < given.size:
        if given.rank == 0:
            for rank in range(given.size):
                board.post(f"welcome/{board.read(f'hello/{rank}')}", token)
        if prefix is None and (prefix := board.read(f"welcome/{token}")):
            board.count(f"{prefix}/present")
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all {given.size} ranks arrived within {timeout_s:g} s")
        time.sleep(0.02)
    return prefix
