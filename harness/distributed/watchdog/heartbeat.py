"""The thread in each rank that reports the rank's status to its supervisor, and acts on the supervisor's messages.

The supervisor is the parent process that started the rank. It uses the heartbeats to detect hangs.
"""

import contextlib
import itertools
import multiprocessing.connection
import os
import signal
import socket
import threading
import time
from pathlib import Path

import psutil

from harness import liveness
from harness.compat import interpreter
from harness.distributed.link import Link, Message
from harness.distributed.signals import STOP_SIGNALS
from harness.distributed.stopping import StopPoints
from harness.distributed.watchdog import stacks
from harness.distributed.watchdog.gpu import Gpu
from harness.distributed.watchdog.notices import Notices
from harness.distributed.watchdog.rank_status import INTERVAL_S, RankStatus
from harness.distributed.watchdog.stragglers import WaitSampler
from harness.errors import HarnessError, Stopped

_FILE_PHASES = ("setup", "load", "save")  # in these phases, reading or writing counts as progress
_COMPILER_MODULES = {
    "torch._dynamo.convert_frame",
    *(f"torch._inductor.{name}" for name in ("compile_fx", "codecache", "async_compile")),
}


class Heartbeat(threading.Thread):
    """A rank's heartbeat thread. Construct it on the main thread, since only that thread may call `set_wakeup_fd`.

    Args:
        link: The pipe to the supervisor.
        rank: This rank's number.
        log_file: The rank's log, to which its loader workers dump their stacks.
        timeout_s: How long the rank may make no progress. Shortly before this timeout, the thread also dumps NCCL's
            trace and looks at the stacks of the DataLoader workers.
        stop_points: After a stop signal, this thread pauses the rank through `stop_points` until all ranks have agreed
            where to stop; see `stopping.py`.

    Attributes:
        gpu: The GPU to watch. The rank sets this attribute once it has chosen its GPU.
    """

    def __init__(self, link: Link, rank: int, log_file: Path, timeout_s: float, stop_points: StopPoints) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._link, self._rank, self._log_file, self._timeout_s = link, rank, log_file, timeout_s
        self._stop_points = stop_points
        self.gpu: Gpu | None = None
        self._notices = Notices()  # as the supervisor last relayed them
        self._wait_sampler = WaitSampler()
        self._idle_s = 0.0
        # Both are readings of the rank's progress counter. `_progress` was read at the last heartbeat, and `_dumped_at`
        # when NCCL's trace was last dumped.
        self._progress = self._dumped_at = -1
        self._work: float | None = None  # the CPU time or byte count that `_has_background_progress` last read
        # Python runs signal handlers on the main thread, which may be inside one long native call. But Python also
        # writes each signal's number to the wake-up socket at once, and this thread reads that socket.
        self._signals, self._signal_sink = socket.socketpair()
        self._signal_sink.setblocking(False)
        signal.set_wakeup_fd(self._signal_sink.fileno(), warn_on_full_buffer=False)

    def notify(self, signum: int) -> None:
        """Pass the stop signal `signum` to this thread.

        The rank's signal handler calls this method. The signal then reaches this thread even if the user's code has
        replaced the wake-up socket through `signal.set_wakeup_fd`.
        """
        with contextlib.suppress(OSError):
            self._signal_sink.send(bytes([signum]))

    def run(self) -> None:
        """Send a heartbeat a few times a second, and handle signals and messages in between."""
        with contextlib.suppress(EOFError, OSError):  # raised once the supervisor is gone, which ends this process too
            for serial in itertools.count():
                self._link.send(Message.HEARTBEAT, self._status(serial))
                self._check_barrier()
                started = time.monotonic()
                while (left_s := started + INTERVAL_S - time.monotonic()) > 0:
                    self._listen(left_s)
                # The elapsed time is capped, so that a job that was suspended as a whole, as by Ctrl-Z, does not time
                # out when it is continued.
                self._idle_s += min(time.monotonic() - started, 1.0)

    def _listen(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for stop signals and for the supervisor's messages, and handle them."""
        if self._signals in multiprocessing.connection.wait([self._link.connection, self._signals], timeout_s):
            for signum in set(self._signals.recv(256)) & set(STOP_SIGNALS):
                self._link.send(Message.SIGNAL, signum)
        for message, value in self._link.receive():
            if message is Message.EXIT:
                interpreter.exit_process(1)
            earlier, self._notices = self._notices, value
            if value.stop_signal and not earlier.stop_signal:
                if self._stop_points.can_save:
                    self._link.send(Message.HELD, self._stop_points.hold(value.stop_signal))
                else:
                    self._link.send(Message.FAILURE, Stopped(value.stop_signal))
            if value.stop_point != earlier.stop_point:
                self._stop_points.decide(value.stop_point)

    def _status(self, serial: int) -> RankStatus:
        """Look at the rank, and return its next heartbeat. Shortly before the timeout, also dump NCCL's trace."""
        now, threads = liveness.read(), stacks.of_threads()
        if now.progress != self._progress or self._has_background_progress(now.phase, threads):
            self._progress, self._idle_s = now.progress, 0.0
        stack, gpu = stacks.of_main_thread(threads), self.gpu
        is_idle = self._idle_s > 0
        is_near_timeout = self._idle_s > self._timeout_s - 1
        in_nccl = gpu.is_in_collective() if gpu and (is_idle or now.step > 1) else None
        self._wait_sampler.sample(now.step, now.phase, bool(in_nccl) or stacks.is_in_collective(stack))
        place = stacks.place(stack) if is_idle else "a line that it had just reached"
        if is_near_timeout and gpu and self._dumped_at != now.progress:
            self._dumped_at = now.progress
            gpu.dump()
        if is_near_timeout and now.phase == "data":
            place = self._worker_place() or place
        # While the GPU is busy, any line that synchronises with the GPU may really be waiting for a collective call. So
        # the rank counts as waiting, unless NCCL says that no collective call is running on the GPU.
        gpu_is_busy = gpu is not None and is_idle and gpu.is_busy()
        gpu_hangs = gpu_is_busy and in_nccl is False
        waiting = stacks.is_in_collective(stack) if gpu_hangs else gpu_is_busy or stacks.may_be_waiting(stack)
        samples, wait_fraction = self._wait_sampler.estimate()
        host = socket.gethostname()
        marks = gpu.marks_passed() if gpu and gpu_is_busy and is_near_timeout else None
        return RankStatus(
            serial, host, now.step, now.phase, self._idle_s, waiting, place, gpu_hangs, samples, wait_fraction, marks
        )

    def _has_background_progress(self, phase: str, threads: dict[int, list[stacks.Frame]]) -> bool:
        """Return whether code that cannot call `harness.heartbeat` has done work since the last check.

        While `torch.compile` runs, a rise in CPU time counts as work. In the phases that download or copy files, a rise
        in the bytes read and written counts as work.
        """
        work = None
        with contextlib.suppress(psutil.Error, OSError):
            if any(frame.module in _COMPILER_MODULES for stack in threads.values() for frame in stack):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                work = sum(sum(process.cpu_times()[:4]) for process in family) // 1
            elif phase in _FILE_PHASES:
                work = _bytes_moved()
        before, self._work = self._work, work
        return work is not None and before is not None and work != before

    def _worker_place(self) -> str | None:
        """Return the line at which a loader worker is fetching a sample, or None if no worker is."""
        for worker in psutil.Process().children():
            stack = stacks.of_process(worker.pid, self._log_file)
            if any(frame.function == "fetch" for frame in stack):  # the other workers are waiting for work
                return f"{stacks.place(stack)} (in a loader worker)"
        return None

    def _check_barrier(self) -> None:
        """Fail the job if another rank has entered a `World.checked_barrier` while this rank did something else.

        Each rank numbers its barriers and negotiations through `liveness.announce`, which also records what each is
        for. For example, if the other rank's operation number 7 is a barrier to "save", then this rank's operation
        number 7 must be "save" too.
        """
        barrier = self._notices.barrier
        action = barrier and liveness.action_at(barrier.number)
        if barrier and action and action != barrier.action:
            error = HarnessError(
                f"the ranks went separate ways at step {liveness.read().step}:\n"
                f"  rank {barrier.rank} went to {barrier.action}, at {barrier.place}\n"
                f"  rank {self._rank} went to {action}, and waits at "
                f"{stacks.place(stacks.of_main_thread(stacks.of_threads()))}",
                "All ranks must validate, save and run the model's units together, in the same order. "
                "For a unit that only some samples use, leave its class out of engine.wrap.",
            )
            self._link.send(Message.FAILURE, error)


def _bytes_moved() -> int:
    """Return how many bytes this process's other threads and its children have read and written. Linux only.

    Native threads count too, because Hugging Face's downloads run on such threads.
    """
    threads = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    files = [f"/proc/self/task/{thread}/io" for thread in threads]
    files += [f"/proc/{child.pid}/io" for child in psutil.Process().children(recursive=True)]
    return sum(int(line.split()[1]) for file in files for line in Path(file).read_text().splitlines()[:2])
