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

from harness.distributed import environment, failure, gloo, signals, stacks
from harness.distributed.board import FOREVER, Address, Board
from harness.distributed.heartbeat import Heartbeat
from harness.distributed.pulse import PULSE
from harness.distributed.world import World
from harness.errors import Crash, Stopped

REPORTED = 86  # the exit status of a rank that has posted its own error

_terminal: TextIO | None = None


@dataclass(frozen=True)
class RankPlan:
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


def join(plan: RankPlan) -> World:
    """Collective. Form the process group."""
    torch.set_num_threads(plan.threads)
    if plan.size == plan.local_size:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    elif interface := environment.interface_towards(plan.address.host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    device = torch.device("cpu")
    if plan.device_type == "cuda":
        # With srun's --gpus-per-task, each task sees only its own card.
        device = torch.device("cuda", plan.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        PULSE.device_is_busy = lambda: not torch.cuda.default_stream(device).query()
    # For the groups that engines make themselves.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = FOREVER
    store = plan.address.connect()
    dist.init_process_group(
        plan.backend,
        store=dist.PrefixStore("group", store),
        rank=plan.rank,
        world_size=plan.size,
        timeout=FOREVER,
        device_id=device if device.type == "cuda" else None,
    )
    gloo.calm_threads()
    return World(
        plan.rank,
        plan.size,
        plan.local_rank,
        plan.local_size,
        device,
        Board(store),
        lambda: Board(plan.address.connect()),
        plan.attempt,
    )


def main(plan: RankPlan, function: Callable[[World], Any], results: Connection, mirror: Any) -> NoReturn:
    PULSE.mirror = mirror
    signals.die_with_parent(plan.supervisor_pid)
    place = {"RANK": plan.rank, "WORLD_SIZE": plan.size, "LOCAL_RANK": plan.local_rank}
    os.environ.update({name: str(value) for name, value in place.items()}, LOCAL_WORLD_SIZE=str(plan.local_size))
    _direct_output(plan)
    results.recv_bytes()  # the word that all ranks have been started
    board = Board(plan.address.connect())

    def request_stop(signum: int) -> None:
        PULSE.stop_signal = PULSE.stop_signal or signum

    with signals.listening(request_stop, lambda: board.post_first("failure", Stopped(signal.SIGINT))):
        Heartbeat(Board(plan.address.connect()), plan.rank, plan.log_file, plan.timeout_s).start()
        try:
            world = join(plan)
            result = function(world)
            world.meet("finish")
            results.send_bytes(pickle.dumps(result))
        except BaseException as error:
            _report(error, plan, board)
            _exit(REPORTED)
        _exit(0)


def _direct_output(plan: RankPlan) -> None:
    global _terminal
    log = os.open(plan.log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    faulthandler.enable(log)
    faulthandler.register(stacks.DUMP_SIGNAL, log)
    if plan.captures_output:
        _terminal = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, encoding="utf-8", errors="replace")


def _report(error: BaseException, plan: RankPlan, board: Board) -> None:
    explained = failure.explain(error, f"rank {plan.rank}")
    if isinstance(explained, Crash) and plan.captures_output:
        explained = Crash(f"{explained}\nThe full traceback is in {plan.log_file}")
    with contextlib.suppress(OSError), plan.log_file.open("a", errors="replace") as log:  # the disk may be full
        traceback.print_exception(error, file=log)
    with contextlib.suppress(RuntimeError):  # the store may be gone, which the supervisor reports
        board.post_first("echo" if failure.is_echo(error) else "failure", explained)


def _exit(status: int) -> NoReturn:
    """Leave without running destructors: gloo's threads can abort a finished job while the interpreter unwinds."""
    for stream in (sys.stdout, sys.stderr, terminal()):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
