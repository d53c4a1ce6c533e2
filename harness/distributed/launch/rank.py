"""One rank's process: it joins the process group, runs the job's function, reports the outcome and exits.

The rank reports to its *supervisor*, which is the parent process that started the rank; see `supervisor.py`.
"""

import contextlib
import faulthandler
import itertools
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
import torch.distributed as dist

from harness import credentials, liveness
from harness.compat import interpreter
from harness.config.schema import LaunchConfig
from harness.distributed import environment, failure, open_files, signals
from harness.distributed.cpu import local_pipes, shared_memory
from harness.distributed.launch import devices
from harness.distributed.link import Link, Message
from harness.distributed.negotiation import Machine, Negotiator
from harness.distributed.stopping import StopPoints
from harness.distributed.store import FOREVER, Address, StoreClient
from harness.distributed.watchdog import gpu, stacks
from harness.distributed.watchdog.heartbeat import Heartbeat
from harness.distributed.world import World
from harness.errors import Crash, HarnessError, Stopped

_terminal: TextIO | None = None


@dataclass(frozen=True)
class RankSpec:
    """What a rank is told when it starts.

    Attributes:
        address: Where the job's TCPStore listens. The key prefix is new after each restart.
        rank: The rank's number in the job.
        size: The number of ranks in the job.
        local_rank: The rank's number on its machine.
        local_size: The number of ranks on the machine.
        device_type: "cpu" or "cuda".
        backend: The backend of the process group.
        threads: The number of threads for torch's CPU operations.
        config: The config's `launch` section.
        log_folder: The folder of all ranks' logs.
        captures_output: Whether the rank's standard output and error go to its log.
        attempt: How often the job has been restarted.
        supervisor_pid: The process that the rank must not outlive.
        secrets: The credentials that the rank must keep out of its output and files.
    """

    address: Address
    rank: int
    size: int
    local_rank: int
    local_size: int
    device_type: str
    backend: str
    threads: int
    config: LaunchConfig
    log_folder: Path
    captures_output: bool
    attempt: int = 0
    supervisor_pid: int = field(default_factory=os.getpid)
    secrets: list[credentials.Secret] = field(default_factory=credentials.remembered_secrets, repr=False)

    @property
    def log_file(self) -> Path:
        """The rank's log, which gets its tracebacks and stack dumps even if its output is not captured."""
        return self.log_folder / f"rank-{self.rank}.log"


def terminal() -> TextIO:
    """Return the launcher's standard output, even if the rank's `sys.stdout` has been redirected to its log."""
    return _terminal or sys.stdout


def join(spec: RankSpec, stop_points: StopPoints) -> World:
    """Collective. Form the process group that `spec` describes, and return the rank's World, with its `stop_points`.

    The process group and the harness share the rank's one connection to the store.
    """
    torch.set_num_threads(spec.threads)
    if spec.size == spec.local_size:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    elif interface := environment.interface_towards(spec.address.host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    connection = spec.address.connect()
    store, device = StoreClient(connection), torch.device("cpu")
    notes: list[str] = []
    if spec.device_type == "cuda":
        device, notes = devices.choose_gpu(store, spec.rank, spec.size, spec.local_rank, spec.config.nproc)
        gpu.enable_recording(spec.size)
    dist.init_process_group(
        spec.backend,
        store=dist.PrefixStore("group", connection),
        rank=spec.rank,
        world_size=spec.size,
        timeout=FOREVER,
        device_id=device if device.type == "cuda" else None,
    )
    shared_memory.deprioritise_gloo_threads()
    machine = _connect_machine(spec, store)
    world = World(
        rank=spec.rank,
        size=spec.size,
        local_rank=spec.local_rank,
        local_size=spec.local_size,
        device=device,
        store=store,
        negotiator=Negotiator(store, spec.rank, spec.size, machine),
        stop_points=stop_points,
        launch=spec.config,
        attempt=spec.attempt,
        notes=notes,
        pipes=machine.pipes if len(machine.ranks) == spec.size else None,
    )
    if device.type == "cuda":
        # NCCL allocates GPU memory the first time that each kind of collective call is made. Make each kind now, before
        # torch's caching allocator has taken all free memory.
        world.gather_to_main(world.gather(world.broadcast(world.all_reduce_sum([0]), 0)))
    return world


def _connect_machine(spec: RankSpec, store: StoreClient) -> Machine:
    """Collective. Open pipes between the ranks that run on this machine."""
    machines: list[Any] = [None] * spec.size
    if spec.size > spec.local_size:
        dist.all_gather_object(machines, environment.machine_id())
    ranks = tuple(rank for rank, machine in enumerate(machines) if machine == machines[spec.rank])
    index = ranks.index(spec.rank)
    keys = (f"pipes/{ranks[0]}/{number}" for number in itertools.count())
    pipes = local_pipes.connect(index, len(ranks), lambda value: store.gather(next(keys), index, len(ranks), value))
    return Machine(ranks, pipes) if pipes else Machine((spec.rank,))


def run_rank(
    spec: RankSpec, function: Callable[[], Any], pipe: Connection, mirror: Any, forked: bool, gc_enabled: bool
) -> NoReturn:
    """Run a rank's process from start to exit.

    The watchdog finds this function in stack dumps by its name. If you rename it, change `stacks.RANK_ENTRY` too.

    Args:
        spec: The rank's place and settings.
        function: The job's function. Its result or its error is sent to the supervisor.
        pipe: The rank's end of the pipe to its supervisor.
        mirror: Shared memory in which the rank keeps its step and phase; see `liveness.mirror_to`.
        forked: Whether the process was forked, and not spawned.
        gc_enabled: Whether a forked rank must turn garbage collection on again. The supervisor pauses garbage
            collection while it forks.
    """
    if forked:
        interpreter.after_fork(gc_enabled)
        open_files.reopen()
        interpreter.adopt_users_exit_handlers()
    liveness.mirror_to(mirror)
    credentials.remember(spec.secrets)
    signals.die_with_parent(spec.supervisor_pid)
    place = {"RANK": spec.rank, "WORLD_SIZE": spec.size, "LOCAL_RANK": spec.local_rank}
    os.environ.update({name: str(value) for name, value in place.items()}, LOCAL_WORLD_SIZE=str(spec.local_size))
    _redirect_output(spec)
    link, stop_points = Link(pipe), StopPoints()
    pipe.recv()  # wait for Message.START
    heartbeat = Heartbeat(link, spec.rank, spec.log_file, spec.config.timeout_s, stop_points)
    signals.keep_from_forked_children()
    with signals.listening(heartbeat.notify, on_second_interrupt=_raise_interrupted):
        heartbeat.start()
        try:
            world = join(spec, stop_points)
            if world.device.type == "cuda":
                heartbeat.gpu = gpu.Gpu(world.device, spec.log_folder / f"nccl-trace-{spec.rank}")
            link.send(Message.RESULT, pickle.dumps(world.run(function)))
        except BaseException as error:
            _report(error, spec, link)
            interpreter.exit_process(1)
        interpreter.finish_threads()
        interpreter.exit_process(0)


def _raise_interrupted() -> None:
    raise Stopped(signal.SIGINT)


def _redirect_output(spec: RankSpec) -> None:
    """Send faulthandler's stack dumps to the rank's log, and with `captures_output` all other output too."""
    global _terminal
    log = os.open(spec.log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    faulthandler.enable(log)
    faulthandler.register(stacks.DUMP_SIGNAL, log)
    if spec.captures_output:
        _terminal = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, encoding="utf-8", errors="replace")


def _report(error: BaseException, spec: RankSpec, link: Link) -> None:
    """Write the traceback to the rank's log, and send the explained error to the supervisor."""
    explained = failure.explain(error, f"rank {spec.rank}")
    if isinstance(explained, Crash) and spec.captures_output:
        explained = Crash(explained.cause, f"{explained.cure}\nThe full traceback is in {spec.log_file}".strip())
    try:
        pickle.loads(pickle.dumps(explained))
    except Exception:  # the error is of the user's own subclass, which the supervisor could not unpickle
        explained = HarnessError(explained.cause, explained.cure)
    with contextlib.suppress(OSError), spec.log_file.open("a", errors="replace") as log:  # the disk may be full
        log.write(credentials.redact_text("".join(traceback.format_exception(error))))
    with contextlib.suppress(OSError):
        link.send(Message.SECONDARY_FAILURE if failure.is_secondary(error) else Message.FAILURE, explained)
