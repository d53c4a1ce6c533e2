"""The life of one rank's process: join the group, run the job's function, report how it went, exit."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
import torch.distributed as dist

from harness.compat import cpu_collectives
from harness.distributed import environment, failure, signals
from harness.distributed.store import FOREVER, Address, StoreClient
from harness.distributed.watchdog import stacks
from harness.distributed.watchdog.heartbeat import Heartbeat
from harness.distributed.world import World
from harness.errors import Crash, Stopped
from harness.pulse import PULSE

REPORTED = 86  # the exit status of a rank that has posted its own error

_terminal: TextIO | None = None


@dataclass(frozen=True)
class RankSpec:
    address: Address
    rank: int
    size: int
    local_rank: int
    local_size: int
    attempt: int
    device_type: str
    backend: str
    threads: int
    timeout_s: float
    log_file: Path
    captures_output: bool
    supervisor_pid: int


def terminal() -> TextIO:
    """The launcher's standard output, whereas `sys.stdout` in a rank goes to its log file."""
    return _terminal or sys.stdout


def join(spec: RankSpec) -> World:
    """Collective. Form the process group."""
    torch.set_num_threads(spec.threads)
    if spec.size == spec.local_size:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    elif interface := environment.interface_towards(spec.address.host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    device = torch.device("cpu")
    if spec.device_type == "cuda":
        # With srun's --gpus-per-task, each task sees only its own card.
        device = torch.device("cuda", spec.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        PULSE.device_is_busy = lambda: not torch.cuda.default_stream(device).query()
    # For the groups that engines make themselves.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = FOREVER
    store = spec.address.connect()
    dist.init_process_group(
        spec.backend,
        store=dist.PrefixStore("group", store),
        rank=spec.rank,
        world_size=spec.size,
        timeout=FOREVER,
        device_id=device if device.type == "cuda" else None,
    )
    cpu_collectives.calm_threads()
    return World(
        spec.rank,
        spec.size,
        spec.local_rank,
        spec.local_size,
        device,
        StoreClient(store),
        lambda: StoreClient(spec.address.connect()),
        spec.attempt,
    )


def main(spec: RankSpec, function: Callable[[World], Any], results: Connection, mirror: Any) -> NoReturn:
    PULSE.mirror = mirror
    signals.die_with_parent(spec.supervisor_pid)
    place = {"RANK": spec.rank, "WORLD_SIZE": spec.size, "LOCAL_RANK": spec.local_rank}
    os.environ.update({name: str(value) for name, value in place.items()}, LOCAL_WORLD_SIZE=str(spec.local_size))
    _direct_output(spec)
    results.recv_bytes()  # the word that all ranks have been started
    board = StoreClient(spec.address.connect())

    def request_stop(signum: int) -> None:
        PULSE.stop_signal = PULSE.stop_signal or signum

    with signals.listening(request_stop, lambda: board.post_first("failure", Stopped(signal.SIGINT))):
        Heartbeat(StoreClient(spec.address.connect()), spec.rank, spec.log_file, spec.timeout_s).start()
        try:
            world = join(spec)
            result = function(world)
            world.checked_barrier("finish")
            results.send_bytes(pickle.dumps(result))
        except BaseException as error:
            _report(error, spec, board)
            _exit(REPORTED)
        _exit(0)


def _direct_output(spec: RankSpec) -> None:
    global _terminal
    log = os.open(spec.log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    faulthandler.enable(log)
    faulthandler.register(stacks.DUMP_SIGNAL, log)
    if spec.captures_output:
        _terminal = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, encoding="utf-8", errors="replace")


def _report(error: BaseException, spec: RankSpec, board: StoreClient) -> None:
    explained = failure.explain(error, f"rank {spec.rank}")
    if isinstance(explained, Crash) and spec.captures_output:
        explained = Crash(explained.cause, f"{explained.cure}\nThe full traceback is in {spec.log_file}".strip())
    with contextlib.suppress(OSError), spec.log_file.open("a", errors="replace") as log:  # the disk may be full
        traceback.print_exception(error, file=log)
    with contextlib.suppress(RuntimeError):  # the store may be gone, which the supervisor reports
        board.post_first("echo" if failure.is_echo(error) else "failure", explained)


def _exit(status: int) -> NoReturn:
    """Leave without running destructors: gloo's threads can abort a finished job while the interpreter unwinds."""
    for stream in (sys.stdout, sys.stderr, terminal()):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
