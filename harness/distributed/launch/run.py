"""Running a function on every rank, and starting them all again after a crash."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from harness.compat import interpreter
from harness.config.schema import LaunchConfig
from harness.distributed import environment, signals
from harness.distributed.launch import devices, rank
from harness.distributed.launch.cluster import Cluster
from harness.distributed.launch.rank import RankSpec
from harness.distributed.launch.supervisor import Attempt
from harness.distributed.stopping import StopPoints
from harness.distributed.watchdog import notices
from harness.errors import Crash, HarnessError, Stopped


def backend(device_type: str, offloads: bool) -> str:
    """Offloaded gradients are CPU tensors, which NCCL cannot reduce. Saving needs no backend: it uses the store."""
    if device_type == "cpu":
        return "gloo"
    return "cuda:nccl,cpu:gloo" if offloads else "nccl"


def run(
    function: Callable[[], Any],
    cluster: Cluster,
    config: LaunchConfig,
    log_folder: Path,
    *,
    offloads: bool = False,
    captures_output: bool = True,
    may_fork: bool = False,
    on_failure: Callable[[HarnessError, int | None], None] = lambda _error, _step: None,
) -> list[Any]:
    """Return the results of this process's ranks, or raise the job's one error.

    `may_fork` promises that this process has not touched CUDA, and has run no multi-threaded torch operation, whose
    pool would hang a fork. `on_failure` is given the error and the step that the ranks had reached.
    """
    device_type, share = devices.place(config).device_type, cluster.share
    first = RankSpec(
        address=cluster.address,
        rank=share.ranks[0],
        size=share.size,
        local_rank=share.first_local_rank,
        local_size=share.local_size,
        attempt=0,
        device_type=device_type,
        backend=backend(device_type, offloads),
        threads=config.threads or environment.chosen_threads() or environment.cores_per_rank(share.local_size),
        config=config,
        log_file=log_folder,
        captures_output=captures_output,
        supervisor_pid=os.getpid(),
    )
    launcher = _Launcher(function, cluster, first, forks=may_fork and device_type == "cpu" and sys.platform == "linux")
    try:
        with environment.gpus_hidden(device_type == "cpu"):
            return [_in_process(function, first)] if config.in_process else launcher.run()
    except HarnessError as error:
        on_failure(error, launcher.step)
        raise


def _in_process(function: Callable[[], Any], spec: RankSpec) -> Any:
    interpreter.adopt_users_exit_handlers()
    world = rank.join(spec, StopPoints())
    try:
        return world.run(function)
    finally:
        dist.destroy_process_group()


class _Launcher:
    """The restart loop. torch elastic's agent is not used: it answers a signal or a failure with SIGTERM and a wait of
    30 s, whereas our ranks take SIGTERM as a request to save, and a failed job must end at once."""

    def __init__(self, function: Callable[[], Any], cluster: Cluster, first: RankSpec, forks: bool) -> None:
        self._function, self._cluster, self._first, self._forks = function, cluster, first, forks
        self._attempt: Attempt | None = None
        self._stop_signal = 0
        self._aborted = False

    @property
    def step(self) -> int | None:
        return self._attempt.step if self._attempt else None

    def run(self) -> list[Any]:
        restarts = 0 if self._cluster.joined else self._first.config.max_restarts
        if not self._cluster.is_main:  # no new connections while the store's host forks; see Attempt
            self._cluster.store().wait_for("started")
        with signals.listening(self._request_stop, self._abort):
            attempt = self._run_attempt(0)
            for number in range(1, restarts + 1):
                if not isinstance(attempt.failure, Crash) or self._stop_signal:
                    break
                print(f"warning: {attempt.failure}\nRestart {number} of {restarts}.", file=sys.stderr)
                attempt = self._run_attempt(number)
        if self._aborted:
            raise Stopped(signal.SIGINT)
        if attempt.failure is not None:
            raise attempt.failure
        return [result for _, result in sorted(attempt.results.items())]

    def _run_attempt(self, number: int) -> Attempt:
        first, cluster = self._first, self._cluster
        address = replace(first.address, prefix=f"{first.address.prefix}/{number}")
        specs = [
            replace(
                first,
                address=address,
                rank=own,
                local_rank=first.local_rank + index,
                attempt=number,
                log_file=first.log_file / f"rank-{own}.log",
            )
            for index, own in enumerate(cluster.share.ranks)
        ]
        store = cluster.store(address.prefix)
        if cluster.is_main:
            notices.create(store, first.size)
        self._attempt = attempt = Attempt(specs, self._function, store, self._forks)
        try:
            if cluster.is_main:
                cluster.store().post("started", True)
            if self._stop_signal:  # it came while the ranks were being started
                attempt.request_stop(self._stop_signal)
            while not (attempt.poll() or self._aborted):
                pass
        finally:
            attempt.end(at_once=self._aborted)
            if cluster.joined:
                _leave(cluster)
        return attempt

    def _request_stop(self, signum: int) -> None:
        self._stop_signal = self._stop_signal or signum
        if self._attempt is not None:
            self._attempt.request_stop(self._stop_signal)

    def _abort(self) -> None:
        self._aborted = True


def _leave(cluster: Cluster) -> None:
    def leave() -> None:
        with contextlib.suppress(RuntimeError):
            cluster.leave("job")

    farewell = threading.Thread(target=leave, daemon=True)  # it blocks if the link is cut
    farewell.start()
    farewell.join(2.5)
