"""Signals that ask for a clean stop, and dying together with the parent process."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# SIGUSR2 is what submitit has Slurm send before a time limit, and SIGHUP what a closed terminal sends.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1

received: set[int] = set()  # the stop signals that this process has had


def heeded() -> list[signal.Signals]:
    """The stop signals, less SIGHUP under `nohup`, whose purpose is that the job outlives the terminal."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


@contextmanager
def listening(on_stop: Callable[[int], None], on_second_interrupt: Callable[[], None]) -> Iterator[None]:
    """Handle the stop signals inside the block."""
    interrupted = False

    def handle(signum: int, _frame: object) -> None:
        nonlocal interrupted
        if signum == signal.SIGINT and interrupted:
            on_second_interrupt()
        interrupted = interrupted or signum == signal.SIGINT
        received.add(signum)
        on_stop(signum)

    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in heeded() if in_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def die_with_parent(parent: int) -> None:
    """End this process when its parent ends, however it ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()
