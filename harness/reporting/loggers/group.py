"""Calling all of a run's loggers, so that none of them can end the run."""

import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from harness import credentials, pulse, seeding
from harness.config import targets
from harness.errors import Refusal, first_line
from harness.reporting.loggers.base import RunInfo

_START_PATIENCE_S, _END_PATIENCE_S = 30.0, 120.0
_LONGEST_BACKLOG = 10_000  # calls


class Loggers:
    """Rank 0's loggers, by name. Each is given as the logger itself or as a spec. One that raises costs a warning."""

    def __init__(self, given: Mapping[str, Any], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned: set[tuple[str, str]] = set()
        self._loggers: dict[str, Any] = {}
        self._threads: dict[str, _CallThread] = {}
        for name, value in given.items():
            try:
                with seeding.preserved():
                    logger = targets.factory(value)() if targets.is_spec(value) else value
            except Refusal:
                raise
            except Exception as error:
                self._failed(name, "its constructor", error)
                continue
            if not callable(getattr(logger, "log_metrics", None)) or isinstance(logger, type):
                raise Refusal(
                    f"loggers.{name} is no logger: it has no method log_metrics(metrics, step).",
                    "Give an instance, or a _target_, of a class that has one.",
                )
            self._loggers[name] = logger

    def __bool__(self) -> bool:
        return bool(self._loggers)

    def take(self, method: str) -> bool:
        """Whether any of them has the method."""
        return any(hasattr(logger, method) for logger in self._loggers.values())

    def start(self, run: RunInfo) -> None:
        """Tell them about the run."""
        in_background = (name for name, logger in self._loggers.items() if getattr(logger, "in_background", False))
        self._threads = {name: _CallThread(name) for name in in_background}
        self.call("start_run", run)
        self._wait(_START_PATIENCE_S, "training starts without waiting for it")

    def call(self, method: str, *args: Any) -> None:
        """Call the method of each logger that has it."""
        for name in [name for name, logger in self._loggers.items() if hasattr(logger, method)]:
            own_args = [dict(it) if isinstance(it, dict) else it for it in args]  # one may change what it is given
            if name not in self._threads:
                self._call(name, method, own_args)
            elif not self._threads[name].submit(partial(self._call, name, method, own_args)):
                self._warn_once(name, "backlog", f"the logger {name} has fallen too far behind, and misses values")

    def close(self, status: str) -> None:
        """End their run. Later calls reach none of them."""
        self.call("end_run", status)
        self.call("close")
        self._wait(_END_PATIENCE_S, "its last values may be missing")
        self._loggers = {}

    def _call(self, name: str, method: str, args: list[Any]) -> None:
        try:
            if (logger := self._loggers.get(name)) is not None:
                getattr(logger, method)(*args)
        except Exception as error:
            self._failed(name, method, error)
            if method == "start_run":
                self._loggers = {other: logger for other, logger in self._loggers.items() if other != name}

    def _wait(self, patience_s: float, consequence: str) -> None:
        deadline = time.monotonic() + patience_s
        for name, thread in self._threads.items():
            while thread.is_busy and time.monotonic() < deadline:
                pulse.heartbeat()
                time.sleep(0.01)
            if thread.is_busy:
                self._warn(f"the logger {name} has not answered for {patience_s:g} s; {consequence}")

    def _failed(self, name: str, method: str, error: Exception) -> None:
        if (name, method) not in self._warned:
            print(credentials.hidden("".join(traceback.format_exception(error))), file=sys.stderr)  # to the rank's log
        cause = f"{type(error).__name__}: {first_line(error)}"
        self._warn_once(name, method, f"the logger {name} failed in {method}, and training goes on: {cause}")

    def _warn_once(self, name: str, kind: str, text: str) -> None:
        if (name, kind) not in self._warned:
            self._warned.add((name, kind))
            self._warn(text)


class _CallThread:
    """Makes calls in order. A daemon, unlike an executor's thread, so that one that never returns cannot block exit."""

    def __init__(self, name: str) -> None:
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()
        threading.Thread(target=self._work, name=f"logger {name}", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._calls.unfinished_tasks > 0

    def submit(self, call: Callable[[], None]) -> bool:
        if has_room := self._calls.qsize() < _LONGEST_BACKLOG:
            self._calls.put(call)
        return has_room

    def _work(self) -> None:
        while True:
            self._calls.get()()
            self._calls.task_done()
