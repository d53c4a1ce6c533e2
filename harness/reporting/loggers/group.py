"""Forwards calls to all of a run's loggers, in such a way that a failing logger cannot end the run."""

import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from harness import credentials, liveness, seeding
from harness.config import targets
from harness.errors import Refusal, Stopped, first_line
from harness.reporting.loggers.base import RunInfo

_START_TIMEOUT_S, _END_TIMEOUT_S = 30.0, 120.0  # how long the run waits for its background loggers
_MAX_BACKLOG = 10_000  # the calls that may wait for one background logger; further calls are dropped


class Loggers:
    """Rank 0's loggers. An exception in a logger's method becomes a warning, once per logger and method.

    Args:
        given: The loggers by name, each as an object or as a `_target_` spec.
        warn: Shows a warning to the user.

    Raises:
        Refusal: An entry has no `log_metrics` method, or its constructor raised a Refusal.
    """

    def __init__(self, given: Mapping[str, Any], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned: set[tuple[str, str]] = set()  # pairs of a logger's name and what went wrong with it
        self._loggers: dict[str, Any] = {}
        self._queues: dict[str, queue.Queue[Callable[[], None]]] = {}  # the pending calls of each background logger
        for name, value in given.items():
            try:
                with seeding.preserved():
                    logger = targets.factory(value)() if targets.is_spec(value) else value
            except (Refusal, Stopped):
                raise
            except Exception as error:
                self._report_failure(name, "its constructor", error)
                continue
            if not callable(getattr(logger, "log_metrics", None)) or isinstance(logger, type):
                raise Refusal(
                    f"loggers.{name} is no logger: it has no method log_metrics(metrics, step).",
                    "Give an instance, or a _target_, of a class that has that method.",
                )
            self._loggers[name] = logger

    def __bool__(self) -> bool:
        return bool(self._loggers)

    def take(self, method: str) -> bool:
        """Return whether any logger has a method called `method`."""
        return any(hasattr(logger, method) for logger in self._loggers.values())

    def start(self, run: RunInfo) -> None:
        """Start the background loggers' threads, call `start_run` with `run`, and wait up to 30 s for the calls."""
        for name, logger in self._loggers.items():
            if getattr(logger, "in_background", False):
                calls = self._queues[name] = queue.Queue()
                # A daemon thread, unlike an executor's, cannot block the exit if a call never returns.
                threading.Thread(target=_run_calls, args=[calls], name=f"logger {name}", daemon=True).start()
        self.call("start_run", run)
        self._wait(_START_TIMEOUT_S, "training starts without waiting for it")

    def call(self, method: str, *args: Any) -> None:
        """Call `method` with `args` on each logger that has it. For a background logger, the call is only queued."""
        for name, logger in self._loggers.items():
            if not hasattr(logger, method):
                continue
            # Each logger gets its own copy of a dict, since it may change what it is given.
            call = partial(self._call, name, method, [dict(arg) if isinstance(arg, dict) else arg for arg in args])
            if name not in self._queues:
                call()
            elif self._queues[name].qsize() < _MAX_BACKLOG or method in ("end_run", "close"):
                self._queues[name].put(call)
            elif self._is_first_warning(name, "backlog"):
                self._warn(f"the logger {name} has fallen too far behind, and misses values")

    def close(self, status: str) -> None:
        """Call each logger's `end_run` with `status`, and then its `close`. Later calls reach no logger.

        This waits for the background loggers to finish, for up to two minutes.
        """
        self.call("end_run", status)
        self.call("close")
        self._wait(_END_TIMEOUT_S, "its last values may be missing")
        self._loggers = {}

    def _call(self, name: str, method: str, args: list[Any]) -> None:
        try:
            if (logger := self._loggers.get(name)) is not None:  # A queued call's logger may have been dropped.
                getattr(logger, method)(*args)
        except Stopped:  # A second Ctrl-C raises this on whichever line is running.
            raise
        except Exception as error:
            self._report_failure(name, method, error)
            # A logger that fails to start is dropped. Build a new dict, since `call` may be iterating over the old one.
            if method == "start_run":
                self._loggers = {other: logger for other, logger in self._loggers.items() if other != name}

    def _wait(self, timeout_s: float, consequence: str) -> None:
        """Wait until the background loggers are idle, and warn of each one that is still busy after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        for name, calls in self._queues.items():
            while calls.unfinished_tasks and time.monotonic() < deadline:
                liveness.heartbeat()
                time.sleep(0.01)
            if calls.unfinished_tasks:
                self._warn(f"the logger {name} has not answered for {timeout_s:g} s; {consequence}")

    def _report_failure(self, name: str, method: str, error: Exception) -> None:
        if self._is_first_warning(name, method):
            # The traceback goes only to the rank's log.
            print(credentials.redact_text("".join(traceback.format_exception(error))), file=sys.stderr)
            cause = f"{type(error).__name__}: {first_line(error)}"
            self._warn(f"the logger {name} failed in {method}, and training goes on: {cause}")

    def _is_first_warning(self, name: str, subject: str) -> bool:
        """Return whether this is the first warning about `subject` for the logger `name`, and remember the warning."""
        is_first = (name, subject) not in self._warned
        self._warned.add((name, subject))
        return is_first


def _run_calls(calls: queue.Queue[Callable[[], None]]) -> None:
    """Make a background logger's queued calls in order, for as long as the process lives."""
    while True:
        calls.get()()
        calls.task_done()
