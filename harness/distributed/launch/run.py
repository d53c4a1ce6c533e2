"""Running a function on every rank, through a torch elastic agent."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from harness.config.schema import LaunchConfig
from harness.distributed import environment, signals
from harness.distributed.launch import rank
from harness.distributed.launch.cluster import Cluster
from harness.distributed.launch.rank import RankSpec
from harness.distributed.launch.supervisor import Attempt
from harness.distributed.world import World
from harness.errors import Crash, HarnessError, Refusal, Stopped


@dataclass(frozen=True)
class Placement:
    device_type: str
    nproc: int


def place(config: LaunchConfig) -> Placement:
    """Settle `auto` settings against this machine, without initialising CUDA."""
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.device == "cuda" and not gpus:
        raise Refusal("launch.device=cuda, but torch finds no GPU on this machine.", "Use launch.device=cpu or auto.")
    nproc = 1 if config.in_process else config.nproc or max(gpus, 1)
    if gpus and nproc > gpus and environment.given_rank() is None:
        raise Refusal(
            f"launch.nproc={nproc}, but this machine has {gpus} GPU(s) and each rank needs its own.",
            f"Use launch.nproc={gpus}, or launch.device=cpu.",
        )
    return Placement("cuda" if gpus else "cpu", nproc)


def backend(device_type: str, offloads: bool) -> str:
    """Offloaded gradients are CPU tensors, which NCCL cannot reduce. Saving needs no backend: it uses the store."""
    if device_type == "cpu":
        return "gloo"
    return "cuda:nccl,cpu:gloo" if offloads else "nccl"


def run(
    function: Callable[[World], Any],
    cluster: Cluster,
    config: LaunchConfig,
    log_folder: Path,
    *,
    offloads: bool = False,
    captures_output: bool = True,
    may_fork: bool = False,
) -> list[Any]:
    """Return the results of this process's ranks, or raise the job's one error.

    `may_fork` promises that this process has run no multi-threaded torch operation, whose pool would hang a fork.
    """
    device_type = place(config).device_type
    threads = os.environ.get("OMP_NUM_THREADS", "")
    first = RankSpec(
        address=cluster.address,
        rank=cluster.ranks[0],
        size=cluster.size,
        local_rank=cluster.first_local_rank,
        local_size=cluster.local_size,
        attempt=0,
        device_type=device_type,
        backend=backend(device_type, offloads),
        threads=config.threads or int(threads.isdigit() and threads) or environment.cores_per_rank(cluster.local_size),
        timeout_s=config.timeout_s,
        log_file=log_folder,
        captures_output=captures_output,
        supervisor_pid=os.getpid(),
    )
    if config.in_process:
        try:
            return [function(rank.join(first))]
        finally:
            dist.destroy_process_group()
    forks = may_fork and device_type == "cpu" and sys.platform == "linux"
    agent = _Agent(function, first, len(cluster.ranks), 0 if cluster.joined else config.max_restarts, forks)
    if cluster.is_main:
        agent.on_started = lambda: cluster.board.post("started", True)
    else:  # no new connections while the store's host forks; see Attempt
        cluster.board.wait_for("started")
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        with signals.listening(agent.request_stop, agent.abort):
            agent.run()
    finally:
        if cluster.joined:
            _leave(cluster)
    return agent.results()


def _leave(cluster: Cluster) -> None:
    def leave() -> None:
        with contextlib.suppress(RuntimeError):
            cluster.leave("job")

    farewell = threading.Thread(target=leave, daemon=True)  # it blocks if the link is cut
    farewell.start()
    farewell.join(2.5)


class _Alone(StaticTCPRendezvous):
    """This agent meets no other: the cluster is already settled, and it needs no second port."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(dist.HashStore(), 0, 1, RendezvousStoreInfo(self.master_addr, self.master_port))


class _Agent(SimpleElasticAgent):
    """Elastic's restart loop around our own processes.

    The stock local agent answers a signal or a failure with SIGTERM and a 30 s wait. Our ranks take SIGTERM as a
    request to save, and a failed job must end at once.
    """

    def __init__(self, function: Callable[[World], Any], first: RankSpec, count: int, restarts: int, forks: bool):
        host = first.address.host
        rendezvous = _Alone(host, first.address.port, rank=0, world_size=1, run_id="harness", timeout=60)
        super().__init__(
            WorkerSpec(
                role="rank",
                local_world_size=count,
                rdzv_handler=rendezvous,
                entrypoint=rank.main,
                max_restarts=restarts,
                monitor_interval=0.05,
                local_addr=host,
            )
        )
        self._function, self._first, self._count, self._restarts = function, first, count, restarts
        self._start_method = "fork" if forks else "spawn"
        self._attempts: list[Attempt] = []
        self._stop_signal = 0
        self._aborted = False
        self.on_started: Callable[[], None] = lambda: None

    def request_stop(self, signum: int) -> None:
        self._stop_signal = self._stop_signal or signum

    def abort(self) -> None:
        self._aborted = True

    def results(self) -> list[Any]:
        last = self._attempts[-1]
        if self._aborted:
            raise Stopped(signal.SIGINT)
        if isinstance(last.failure, HarnessError):
            raise last.failure
        return [result for _, result in sorted(last.results.items())]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        first, attempt = self._first, len(self._attempts)
        specs = [
            replace(
                first,
                address=replace(first.address, prefix=f"{first.address.prefix}/{attempt}"),
                rank=first.rank + index,
                local_rank=first.local_rank + index,
                attempt=attempt,
                log_file=first.log_file / f"rank-{first.rank + index}.log",
            )
            for index in range(self._count)
        ]
        self._attempts.append(Attempt(specs, self._function, self._start_method))
        self.on_started()
        return dict(enumerate(self._attempts[-1].pids.values()))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        attempt = self._attempts[-1]
        attempt.stop_signal = self._stop_signal
        if not attempt.poll() and not self._aborted:
            return RunResult(WorkerState.HEALTHY)
        if isinstance(attempt.failure, Crash) and not self._stop_signal and len(self._attempts) <= self._restarts:
            print(f"warning: {attempt.failure}\nRestart {len(self._attempts)} of {self._restarts}.", file=sys.stderr)
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(range(self._count)))  # to elastic: do not restart

    def _stop_workers(self, worker_group: WorkerGroup, *_: Any, **__: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        if self._attempts:
            self._attempts[-1].end()
