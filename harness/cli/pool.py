"""Runs several jobs of a sweep at once, each on its own GPUs and cores. `launch.jobs` sets how many."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from harness.cli.exits import show
from harness.compat import interpreter
from harness.distributed import signals
from harness.errors import Refusal, Stopped


class Pool:
    """A fixed number of slots, each of which runs one job at a time as a forked process.

    The pool forwards stop signals to its jobs. After such a signal, `start`, `wait_for` and `close` wait until all jobs
    have ended, and then raise SystemExit.

    Args:
        size: The number of slots.
        on_gpus: Whether to divide the machine's GPUs among the slots, if it has any.

    Raises:
        Refusal: There are GPUs, but fewer than slots.
    """

    def __init__(self, size: int, on_gpus: bool) -> None:
        import torch

        count = torch.cuda.device_count() if on_gpus else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = (visible.split(",") if visible else [str(gpu) for gpu in range(count)])[:count]
        if 0 < count < size:
            raise Refusal(
                f"launch.jobs={size}, but there are {count} GPU(s) and each job needs its own.", "Lower launch.jobs."
            )
        self._slots: list[tuple[object, Any] | None] = [None] * size  # Each running job's key and process.
        self._stop_signal = 0
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(signals.listening(self._forward, lambda: None))

    def start(self, key: object, job: Callable[[], None]) -> None:
        """Start `job` in a free slot. First wait until a slot is free, and no job with the same `key` is running."""
        self.wait_for(key)
        self._wait(lambda: None in self._slots)
        slot = self._slots.index(None)
        sys.stdout.flush()
        process = multiprocessing.get_context("fork").Process(target=self._run, args=(slot, job, os.getpid()))
        with interpreter.collection_paused():
            process.start()
        self._slots[slot] = (key, process)
        if self._stop_signal:  # The signal came while the job was being started, and so was not forwarded to it.
            process.terminate()

    def wait_for(self, key: object) -> None:
        """Wait until no job with this `key` is running."""
        self._wait(lambda: all(slot is None or slot[0] != key for slot in self._slots))

    def close(self) -> None:
        """Wait for all jobs, and stop forwarding signals."""
        with self._listening:
            self._wait(lambda: not any(self._slots))

    def _wait(self, ready: Callable[[], bool]) -> None:
        while True:
            for number, slot in enumerate(self._slots):
                if slot and not slot[1].is_alive():
                    self._slots[number] = None
                    if slot[1].exitcode < 0 and not self._stop_signal:
                        print(f"the job in {slot[0]} was killed by signal {-slot[1].exitcode}", flush=True)
            if self._stop_signal and not any(self._slots):
                raise SystemExit(show(Stopped(self._stop_signal)))
            if not self._stop_signal and ready():
                return
            time.sleep(0.02)

    def _forward(self, signum: int) -> None:
        self._stop_signal = self._stop_signal or signum
        for _, process in filter(None, self._slots):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signum)

    def _run(self, slot: int, job: Callable[[], None], parent: int) -> None:
        """Restrict this process to the slot's GPUs and cores, and run the job. This runs in the forked process."""
        interpreter.after_fork()
        signals.die_with_parent(parent)
        os.setpgid(0, 0)  # Otherwise a Ctrl-C would arrive twice: from the terminal, and forwarded by the pool.
        for number in signals.handled_signals():
            signal.signal(number, signal.SIG_DFL)

        def slots_part(items: list[Any]) -> list[Any]:
            each = max(1, len(items) // len(self._slots))
            # If there are fewer items than slots, several slots share an item.
            return (items * len(self._slots))[slot * each : (slot + 1) * each]

        if self._gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slots_part(self._gpus))
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, slots_part(sorted(os.sched_getaffinity(0))))
        job()
