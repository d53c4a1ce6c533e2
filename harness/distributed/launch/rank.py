"""The life of one rank's process: join the group, run the job's function, report how it went, exit."""

import contextlib
import faulthandler
import itertools
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
import torch.distributed as dist

from harness import credentials, pulse
from harness.compat import cpu_collectives, interpreter, local_pipes
from harness.config.schema import LaunchConfig
from harness.distributed import environment, failure, signals
from harness.distributed.launch import devices
from harness.distributed.link import Link, Message
from harness.distributed.polling import Machine, Poller
from harness.distributed.stopping import StopPoints
from harness.distributed.store import FOREVER, Address, StoreClient
from harness.distributed.watchdog import gpu, stacks
from harness.distributed.watchdog.heartbeat import Heartbeat
from harness.distributed.world import World
from harness.errors import Crash, HarnessError, Stopped

_terminal: TextIO | None = None
_leaving = threading.Lock()  # taken for good by the first thread that ends the process


@dataclass(frozen=True)
class RankSpec:
    """What a rank is told when it starts."""

    address: Address
    rank: int
    size: int
    local_rank: int
    local_size: int
    attempt: int
    device_type: str
    backend: str
    threads: int
    config: LaunchConfig
    log_file: Path
    captures_output: bool
    supervisor_pid: int
    secrets: list[credentials.Secret] = field(default_factory=credentials.remembered, repr=False)

    @property
    def timeout_s(self) -> float:
        """How long the rank may make no progress."""
        return self.config.timeout_s


def terminal() -> TextIO:
    """The launcher's standard output, whereas `sys.stdout` in a rank goes to its log file."""
    return _terminal or sys.stdout


def join(spec: RankSpec, stop_points: StopPoints) -> World:
    """Collective. Form the process group, over this rank's one connection to the store."""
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
        device, notes = devices.claim_gpu(store, spec.rank, spec.size, spec.local_rank, spec.config.nproc)
        gpu.enable_recording(spec.size)
    dist.init_process_group(
        spec.backend,
        store=dist.PrefixStore("group", connection),
        rank=spec.rank,
        world_size=spec.size,
        timeout=FOREVER,
        device_id=device if device.type == "cuda" else None,
    )
    cpu_collectives.calm_threads()
    machine = _connect_machine(spec, store)
    world = World(
        rank=spec.rank,
        size=spec.size,
        local_rank=spec.local_rank,
        local_size=spec.local_size,
        device=device,
        store=store,
        poller=Poller(store, spec.rank, spec.size, machine),
        stop_points=stop_points,
        launch=spec.config,
        attempt=spec.attempt,
        notes=notes,
        pipes=machine.pipes if len(machine.ranks) == spec.size else None,
    )
    if device.type == "cuda":
        # NCCL allocates the buffers of each kind of call at its first use. Later, torch's cache may hold all memory.
        world.gather_to_main(world.gather(world.broadcast(world.all_reduce_sum([0]), 0)))
    return world


def _connect_machine(spec: RankSpec, store: StoreClient) -> Machine:
    """Collective. Open pipes between the ranks that run on this machine."""
    machines: list[Any] = [None] * spec.size
    if spec.size > spec.local_size:
        dist.all_gather_object(machines, environment.machine_id())
    ranks = tuple(rank for rank, machine in enumerate(machines) if machine == machines[spec.rank])
    place, keys = ranks.index(spec.rank), (f"pipes/{ranks[0]}/{number}" for number in itertools.count())
    pipes = local_pipes.connect(place, len(ranks), lambda value: store.gather(next(keys), place, len(ranks), value))
    return Machine(ranks, pipes) if pipes else Machine((spec.rank,))


def run_rank(
    spec: RankSpec, function: Callable[[], Any], pipe: Connection, mirror: Any, forked: bool, collects: bool
) -> NoReturn:
    """The whole of a rank's process. `stacks.RANK_ENTRY` has this function's name."""
    if forked:
        interpreter.after_fork(collects)
        interpreter.adopt_users_exit_handlers()
    pulse.mirror_to(mirror)
    credentials.remember(spec.secrets)
    signals.die_with_parent(spec.supervisor_pid)
    place = {"RANK": spec.rank, "WORLD_SIZE": spec.size, "LOCAL_RANK": spec.local_rank}
    os.environ.update({name: str(value) for name, value in place.items()}, LOCAL_WORLD_SIZE=str(spec.local_size))
    _direct_output(spec)
    link, stop_points = Link(pipe), StopPoints()
    link.receive_one()  # Message.START
    heartbeat = Heartbeat(link, spec.rank, spec.log_file, spec.timeout_s, stop_points, lambda: _leave(1))
    with signals.listening(heartbeat.notify, on_second_interrupt=_raise_interrupted):
        heartbeat.start()
        try:
            world = join(spec, stop_points)
            if world.device.type == "cuda":
                heartbeat.watch_gpu(gpu.Gpu(world.device, spec.log_file.with_name(f"nccl-trace-{spec.rank}")))
            link.send(Message.RESULT, pickle.dumps(world.run(function)))
        except BaseException as error:
            _report(error, spec, link)
            _leave(1)
        interpreter.finish_threads()
        _leave(0)


def _raise_interrupted() -> None:
    raise Stopped(signal.SIGINT)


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


def _report(error: BaseException, spec: RankSpec, link: Link) -> None:
    explained = failure.explain(error, f"rank {spec.rank}")
    if isinstance(explained, Crash) and spec.captures_output:
        explained = Crash(explained.cause, f"{explained.cure}\nThe full traceback is in {spec.log_file}".strip())
    try:
        pickle.loads(pickle.dumps(explained))
    except Exception:  # a subclass of the user's own, which the supervisor could not build again
        explained = HarnessError(explained.cause, explained.cure)
    with contextlib.suppress(OSError), spec.log_file.open("a", errors="replace") as log:  # the disk may be full
        log.write(credentials.hidden("".join(traceback.format_exception(error))))
    with contextlib.suppress(OSError):
        link.send(Message.ECHO if failure.is_echo(error) else Message.FAILURE, explained)


def _leave(status: int) -> NoReturn:
    """Run the exit handlers and flush files, but no destructors: gloo's threads can abort a job while those run."""
    _leaving.acquire()
    try:
        interpreter.run_exit_handlers()
    finally:
        os._exit(status)
