"""The thread in each rank that tells its supervisor where the rank stands, and acts on the supervisor's messages."""

import contextlib
import itertools
import multiprocessing.connection
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from harness import pulse
from harness.distributed.link import Link, Message
from harness.distributed.signals import STOP_SIGNALS
from harness.distributed.stopping import StopPoints
from harness.distributed.watchdog import stacks
from harness.distributed.watchdog.beat import INTERVAL_S, Beat
from harness.distributed.watchdog.gpu import Gpu
from harness.distributed.watchdog.notices import Barrier
from harness.distributed.watchdog.stragglers import WaitShare
from harness.errors import HarnessError, Stopped

_FILE_PHASES = ("setup", "load", "save")
_COMPILER = {
    "torch._dynamo.convert_frame",
    *(f"torch._inductor.{it}" for it in ("compile_fx", "codecache", "async_compile")),
}


class Heartbeat(threading.Thread):
    """Make it on the main thread. `leave` ends the process, and is called when another rank has failed."""

    def __init__(
        self, link: Link, rank: int, log_file: Path, timeout_s: float, stops: StopPoints, leave: Callable[[], None]
    ) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._link, self._rank, self._log_file, self._timeout_s = link, rank, log_file, timeout_s
        self._stops, self._leave = stops, leave
        self._gpu: Gpu | None = None
        self._barrier: Barrier | None = None
        self._wait_share = WaitShare()
        self._idle_s, self._progress, self._dumped_at = 0.0, -1, -1
        self._work: float | None = None
        # Python runs signal handlers on the main thread, which may be inside one long native call. But it writes
        # each signal's number to this socket at once.
        self._signals, self._signal_sink = socket.socketpair()
        self._signal_sink.setblocking(False)
        signal.set_wakeup_fd(self._signal_sink.fileno(), warn_on_full_buffer=False)

    def watch_gpu(self, gpu: Gpu) -> None:
        """From now on, look at this GPU too."""
        self._gpu = gpu

    def notify(self, signum: int) -> None:
        """Pass on a stop signal. A signal handler may call it, in case the user's code has taken the wake-up socket."""
        with contextlib.suppress(OSError):
            self._signal_sink.send(bytes([signum]))

    def run(self) -> None:
        """Send a heartbeat a few times a second, and listen between them."""
        with contextlib.suppress(EOFError, OSError):  # the supervisor is gone, and this process goes with it
            for serial in itertools.count():
                self._link.send(Message.BEAT, self._beat(serial))
                self._check_barrier()
                started = time.monotonic()
                while (left_s := started + INTERVAL_S - time.monotonic()) > 0:
                    self._listen(left_s)
                # Capped, so that a job that was suspended as a whole does not wake up overdue.
                self._idle_s += min(time.monotonic() - started, 1.0)

    def _listen(self, timeout_s: float) -> None:
        if self._signals in multiprocessing.connection.wait([self._link.connection, self._signals], timeout_s):
            for signum in set(self._signals.recv(256)) & set(STOP_SIGNALS):
                self._link.send(Message.SIGNAL, signum)
        for message, value in self._link.receive():
            if message is Message.HOLD and self._stops.can_save:
                self._link.send(Message.HELD, self._stops.hold(value))
            elif message is Message.HOLD:
                self._link.send(Message.FAILURE, Stopped(value))
            elif message is Message.STOP_AT:
                self._stops.decide(value)
            elif message is Message.BARRIER:
                self._barrier = value
            elif message is Message.LEAVE:
                self._leave()

    def _beat(self, serial: int) -> Beat:
        now, threads = pulse.read(), stacks.of_threads()
        if now.progress != self._progress or self._works_unseen(now.phase, threads):
            self._progress, self._idle_s = now.progress, 0.0
        stack, gpu = stacks.of_main_thread(threads), self._gpu
        in_nccl = gpu.is_in_collective() if gpu and (self._idle_s or now.step > 1) else None
        self._wait_share.sample(now.step, now.phase, bool(in_nccl) or stacks.is_in_collective(stack))
        place = stacks.place(stack) if self._idle_s else "a line that it had just reached"
        if self._idle_s > self._timeout_s - 1 and self._dumped_at != now.progress and gpu:
            self._dumped_at = now.progress
            gpu.dump()
        if self._idle_s > self._timeout_s - 1 and now.phase == "data":
            place = self._worker_place() or place
        gpu_is_busy = gpu is not None and self._idle_s > 0 and gpu.is_busy()
        gpu_hangs = gpu_is_busy and in_nccl is False
        waiting = stacks.is_in_collective(stack) if gpu_hangs else gpu_is_busy or stacks.may_be_waiting(stack)
        samples, share = self._wait_share.estimate()
        host = socket.gethostname()
        marks = gpu.marks_passed() if gpu and gpu_is_busy and self._idle_s > self._timeout_s - 1 else None
        return Beat(serial, host, now.step, now.phase, self._idle_s, waiting, place, gpu_hangs, samples, share, marks)

    def _works_unseen(self, phase: str, threads: dict[int, list[stacks.Frame]]) -> bool:
        """Downloads, file copies and the compiler cannot call `heartbeat`; bytes moved or CPU time show them."""
        work = None
        with contextlib.suppress(psutil.Error, OSError):
            if any(frame.module in _COMPILER for stack in threads.values() for frame in stack):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                work = sum(sum(process.cpu_times()[:4]) for process in family) // 1
            elif phase in _FILE_PHASES:
                work = _bytes_moved()
        before, self._work = self._work, work
        return work is not None and before is not None and work != before

    def _worker_place(self) -> str | None:
        for worker in psutil.Process().children():
            stack = stacks.of_process(worker.pid, self._log_file)
            if any(frame.function == "fetch" for frame in stack):  # the others wait for work
                return f"{stacks.place(stack)} (in a loader worker)"
        return None

    def _check_barrier(self) -> None:
        theirs = self._barrier
        own = theirs and pulse.action_at(theirs.number)
        if theirs and own and own != theirs.action:
            error = HarnessError(
                f"the ranks went separate ways at step {pulse.read().step}:\n"
                f"  rank {theirs.rank} went to {theirs.action}, at {theirs.place}\n"
                f"  rank {self._rank} went to {own}, and waits at "
                f"{stacks.place(stacks.of_main_thread(stacks.of_threads()))}",
                "All ranks must validate, save and run the model's units together, in the same order. "
                "For a unit that only some samples use, leave its class out of engine.wrap.",
            )
            self._link.send(Message.FAILURE, error)


def _bytes_moved() -> int:
    """What the other threads and the child processes have read and written. Linux only.

    Native threads count too: Hugging Face's downloads run on some.
    """
    threads = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    files = [f"/proc/self/task/{thread}/io" for thread in threads]
    files += [f"/proc/{child.pid}/io" for child in psutil.Process().children(recursive=True)]
    return sum(int(line.split()[1]) for file in files for line in Path(file).read_text().splitlines()[:2])
