"""Handles the signals that ask for a clean stop, and ends a process when its parent dies."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

# Under submitit, Slurm sends SIGUSR2 shortly before the job's time limit. Closing the terminal sends SIGHUP.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1

received: set[int] = set()  # the stop signals that this process has received


def handled_signals() -> list[signal.Signals]:
    """Return the stop signals to handle. Under `nohup` SIGHUP is left out, so that the job outlives the terminal."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]


@contextmanager
def listening(on_stop: Callable[[int], None], on_second_interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `on_stop` with the number of each stop signal that arrives inside the block.

    For every Ctrl-C after the first, `on_second_interrupt` is called before `on_stop`. Python allows signal handlers
    only in the main thread, so neither function is ever called if the block runs in another thread.
    """
    interrupted = False

    def handle(signum: int, _frame: object) -> None:
        nonlocal interrupted
        if signum == signal.SIGINT and interrupted:
            on_second_interrupt()
        interrupted = interrupted or signum == signal.SIGINT
        received.add(signum)
        on_stop(signum)

    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in handled_signals() if in_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def keep_from_forked_children() -> None:
    """Make the processes that this one forks from now on keep their signals to themselves.

    A child inherits the handlers and the wake-up socket. The SIGTERM with which `multiprocessing.Pool` ends a worker
    would then stop the whole job. So in a child, a SIGTERM from its parent has the default effect. Every other stop
    signal does nothing, because a scheduler signals all processes of a job, and the rank may need its children until it
    has saved. The signals are blocked during the fork, since one may arrive before the child has run any code.
    """
    forking_thread = threading.local()

    def block() -> None:
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def detach() -> None:
        signal.set_wakeup_fd(-1)
        for number in handled_signals():
            if getattr(signal.getsignal(number), "__module__", None) == __name__:  # The user's own handlers stay.
                signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else lambda *_: None)
        # Any other child, such as one of `subprocess`, may start a program, which would inherit the blocked signal.
        forker = traceback.extract_stack(limit=2)[0].filename
        is_worker = sys.platform == "linux" and Path(forker).parent.name == "multiprocessing"
        if is_worker and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            forking_thread.mask.add(signal.SIGTERM)
            threading.Thread(target=_deliver_parents_sigterm, daemon=True).start()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=detach)


def _deliver_parents_sigterm() -> None:
    """In a process whose threads all block SIGTERM, deliver that signal only if the parent process has sent it."""
    while True:
        if signal.sigwaitinfo([signal.SIGTERM]).si_pid == os.getppid():
            signal.raise_signal(signal.SIGTERM)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def die_with_parent(parent: int) -> None:
    """Make this process end when its parent, whose process id is `parent`, ends for any reason."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # the parent died before `prctl` took effect
            os._exit(1)
    else:
        threading.Thread(target=watch, daemon=True).start()
