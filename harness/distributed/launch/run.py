"""Runs a function on every rank, and starts the ranks again after a crash.

This module runs in the *supervisor*, the process that starts the ranks as its children and watches them. Each start of
the ranks is one `Attempt`.
"""

import contextlib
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
    """Return the process group's backend for ranks on `device_type`.

    `offloads` says whether the job uses CPU offload. Such a job needs gloo as well as NCCL, because its gradients are
    CPU tensors, which NCCL cannot reduce. Saving a checkpoint does not need gloo, since the ranks then communicate
    through the store.
    """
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
    """Run `function` on each rank that this process supervises, and return the results in rank order.

    Args:
        function: What each rank runs.
        cluster: This supervisor's connection to the job.
        config: The config's `launch` section.
        log_folder: The folder for the ranks' logs.
        offloads: Whether ranks on GPUs may have to reduce CPU tensors.
        captures_output: Whether each rank's output goes to its log, and not to the terminal.
        may_fork: Allows CPU ranks to be forked. The caller promises that this process has not touched CUDA, and has run
            no multi-threaded torch operation. Such an operation starts a thread pool, which would hang a forked child.
        on_failure: Called before an error is raised, with the error and the step that the ranks had reached. The step
            is None if no rank's process was started.

    Raises:
        HarnessError: The first error of any rank in the job.
    """
    device_type = devices.resolve_placement(config).device_type
    local = cluster.local_ranks
    first = RankSpec(
        address=cluster.address,
        rank=local.ranks[0],
        size=local.size,
        local_rank=local.first_local_rank,
        local_size=local.local_size,
        device_type=device_type,
        backend=backend(device_type, offloads),
        threads=config.threads or environment.user_thread_count() or environment.cores_per_rank(local.local_size),
        config=config,
        log_folder=log_folder,
        captures_output=captures_output,
    )
    launcher = _Launcher(function, cluster, first, forks=may_fork and device_type == "cpu" and sys.platform == "linux")
    try:
        with environment.gpus_hidden(device_type == "cpu"):
            return [_in_process(function, first)] if config.in_process else launcher.run()
    except HarnessError as error:
        on_failure(error, launcher.attempt.step if launcher.attempt else None)
        raise


def _in_process(function: Callable[[], Any], spec: RankSpec) -> Any:
    """Run the job's only rank in this process, with no supervisor and no watchdog, so that debuggers work."""
    interpreter.adopt_users_exit_handlers()
    world = rank.join(spec, StopPoints())
    try:
        return world.run(function)
    finally:
        dist.destroy_process_group()


class _Launcher:
    """The restart loop, which also passes stop signals on to the ranks. `first` is the first local rank's spec.

    torch elastic's agent cannot do this work. After a signal or a failure, that agent sends SIGTERM to the ranks and
    waits for 30 s. But the harness's ranks take SIGTERM as a request to save a checkpoint, and a failed job must end at
    once.
    """

    def __init__(self, function: Callable[[], Any], cluster: Cluster, first: RankSpec, forks: bool) -> None:
        self._function, self._cluster, self._first, self._forks = function, cluster, first, forks
        self.attempt: Attempt | None = None
        self._stop_signal = 0
        self._aborted = False  # whether a second Ctrl-C has come

    def run(self) -> list[Any]:
        """Run the ranks, and restart them after a crash as often as allowed.

        The last attempt decides the outcome: its results are returned, or its error is raised.
        """
        restarts = 0 if self._cluster.joined else self._first.config.max_restarts
        # The main supervisor may be hosting the store, and no rank may connect to the store while its host forks; see
        # `Attempt.__init__`. So every other supervisor waits until the main one has started its ranks.
        if not self._cluster.is_main:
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
        """Start the ranks under a key prefix of their own, and supervise them until they have ended."""
        first, cluster = self._first, self._cluster
        address = replace(first.address, prefix=f"{first.address.prefix}/{number}")
        specs = [
            replace(first, address=address, rank=global_rank, local_rank=local_rank, attempt=number)
            for local_rank, global_rank in enumerate(cluster.local_ranks.ranks, first.local_rank)
        ]
        store = cluster.store(address.prefix)
        if cluster.is_main:
            notices.create(store, first.size)
        self.attempt = attempt = Attempt(specs, self._function, store, self._forks)
        try:
            if cluster.is_main:
                cluster.store().post("started", True)
            if self._stop_signal:  # the signal came while the ranks were being started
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
        if self.attempt is not None:
            self.attempt.request_stop(self._stop_signal)

    def _abort(self) -> None:
        self._aborted = True


def _leave(cluster: Cluster) -> None:
    """Call `Cluster.leave` with a time limit, since it blocks forever if the network link is cut."""

    def leave() -> None:
        with contextlib.suppress(RuntimeError):
            cluster.leave("job")

    thread = threading.Thread(target=leave, daemon=True)
    thread.start()
    thread.join(2.5)
