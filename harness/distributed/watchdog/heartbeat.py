"""The thread in each rank that tells its supervisor whether, and where, the rank makes progress."""

import contextlib
import gc
import re
import socket
import sys
import threading
import time
from pathlib import Path

import psutil

from harness.distributed.store import Beat, StoreClient
from harness.distributed.watchdog import stacks
from harness.errors import HarnessError, Stopped
from harness.pulse import PULSE

INTERVAL_S = 0.25
_FILE_PHASES = ("setup", "load", "save")
_COMPILER = re.compile(r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile))")


class Heartbeat(threading.Thread):
    def __init__(self, board: StoreClient, rank: int, dump_file: Path, timeout_s: float) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._board, self._rank, self._dump_file, self._timeout_s = board, rank, dump_file, timeout_s
        self._idle_s = 0.0
        self._beats = -1
        self._work: float | None = None

    def run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store is gone, which the supervisor reports
            for count in range(sys.maxsize):
                self._board.post(f"beat/{self._rank}", self._beat(count))
                self._check_meeting()
                PULSE.stop_signal = PULSE.stop_signal or self._board.read("stop") or 0
                if PULSE.stop_signal and not PULSE.saves_on_stop:
                    self._board.post_first("failure", Stopped(PULSE.stop_signal))
                started = time.monotonic()
                time.sleep(INTERVAL_S)
                # Capped, so that a job that was suspended as a whole does not wake up overdue.
                self._idle_s += min(time.monotonic() - started, 1.0)

    def _beat(self, count: int) -> Beat:
        if PULSE.beats != self._beats or self._works_unseen():
            self._beats, self._idle_s = PULSE.beats, 0.0
        stack = _main_stack() if self._idle_s else []  # a rank that makes progress is left alone
        place = stacks.place(stack) if self._idle_s else "a line that it had just reached"
        if PULSE.phase == "data" and self._idle_s > self._timeout_s - 1:
            place = self._worker_place() or place
        waiting = stacks.is_waiting(stack) or (self._idle_s > 0 and PULSE.device_is_busy())
        return Beat(count, socket.gethostname(), PULSE.step, PULSE.phase, self._idle_s, waiting, place)

    def _works_unseen(self) -> bool:
        """Downloads, file copies and the compiler cannot call `heartbeat`; bytes moved or CPU time show them."""
        frames = [frame for stack in _all_stacks().values() for frame in stack]
        work = None
        with contextlib.suppress(psutil.Error, OSError):
            if any(_COMPILER.search(frame.file) for frame in frames):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                work = sum(sum(process.cpu_times()[:4]) for process in family) // 1
            elif PULSE.phase in _FILE_PHASES:
                work = _bytes_moved()
        before, self._work = self._work, work
        return work is not None and before is not None and work != before

    def _worker_place(self) -> str | None:
        for worker in psutil.Process().children():
            stack = stacks.of_process(worker.pid, self._dump_file)
            if any(frame.function == "fetch" for frame in stack):  # the others wait for work
                return f"{stacks.place(stack)} (in a loader worker)"
        return None

    def _check_meeting(self) -> None:
        meeting = self._board.read("meeting")
        if meeting is None:
            return
        number, action, rank, stack = meeting
        events = list(PULSE.events)
        own = events[number - events[0][0]][1] if events[0][0] <= number <= events[-1][0] else action
        if own != action:
            report = (
                f"the ranks went separate ways at step {PULSE.step}:\n"
                f"  rank {rank} went to {action}, at {stacks.place(stack)}\n"
                f"  rank {self._rank} went to {own}, and waits at {stacks.place(_main_stack())}\n"
                "All ranks must validate, save and run the model's units together, in the same order. "
                "For a unit that only some samples use, leave its class out of engine.wrap."
            )
            self._board.post_first("failure", HarnessError(report))


def _all_stacks() -> dict[int, list[stacks.Frame]]:
    """In Python 3.11, a collection that starts while another thread's frames are read can deadlock or crash."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return {ident: stacks.of_frame(top) for ident, top in sys._current_frames().items()}
    finally:
        if collects:
            gc.enable()


def _main_stack() -> list[stacks.Frame]:
    found = _all_stacks()
    stack = found[threading.main_thread().ident or 0]
    if stack and "/torch/autograd/" in stack[-1].file:  # on CUDA, backward runs on a thread that torch started
        ours = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
        stack += [frame for ident, other in found.items() if ident not in ours for frame in other]
    return stack


def _bytes_moved() -> int:
    """What the other Python threads and the child processes have read and written. Linux only."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    files = [f"/proc/self/task/{thread.native_id}/io" for thread in others]
    files += [f"/proc/{child.pid}/io" for child in psutil.Process().children(recursive=True)]
    return sum(int(line.split()[1]) for file in files for line in Path(file).read_text().splitlines()[:2])
