"""One start of this process's ranks: run them, relay their messages, and end them all when one fails."""

import contextlib
import gc
import multiprocessing.connection
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from harness import pulse
from harness.compat import interpreter
from harness.distributed.failure import MEMORY_ADVICE, aborted_for_a_peer
from harness.distributed.launch import rank
from harness.distributed.launch.rank import RankSpec
from harness.distributed.link import Link, Message
from harness.distributed.store import StoreClient
from harness.distributed.watchdog import notices, stacks
from harness.distributed.watchdog.monitor import Monitor
from harness.errors import Crash, HarnessError

_POLL_S = 0.05
_EXIT_GRACE_S = 5.0  # for the exit handlers of a failed job's ranks
_REPORTED_AS = {Message.FAILURE: notices.FAILURE, Message.SIGNAL: notices.STOP_SIGNAL}


class _Child:
    """A rank's process, as its supervisor sees it."""

    def __init__(self, spec: RankSpec, function: Callable[[], Any], context: Any) -> None:
        spec.log_file.parent.mkdir(parents=True, exist_ok=True)
        own_end, other_end = context.Pipe()
        self.spec, self.link, self.mirror = spec, Link(own_end), context.RawArray("c", 96)
        self.heard_at = time.monotonic()
        self.has_reported = False  # its result or its error
        arguments = (spec, function, other_end, self.mirror, context.get_start_method() == "fork", gc.isenabled())
        self.process = context.Process(target=rank.run_rank, args=arguments)
        with interpreter.collection_paused():
            self.process.start()
        other_end.close()

    @property
    def name(self) -> str:
        step, phase = pulse.read_mirror(self.mirror)
        return f"rank {self.spec.rank} on {socket.gethostname()} at step {step} ({phase})"

    @property
    def answers(self) -> bool:
        return self.process.exitcode is None and time.monotonic() - self.heard_at < 1.5

    def tell(self, message: Message, value: Any = None) -> None:
        with contextlib.suppress(OSError):  # a rank that has died is reported by its exit status
            self.link.send(message, value)

    def death(self, status: int) -> Crash:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        cause = f"{self.name} {how}. Its output is in {self.spec.log_file}"
        if status == -signal.SIGKILL:
            return Crash(cause, f"If nobody killed it, the machine ran out of memory. {MEMORY_ADVICE}")
        stack = stacks.of_fatal_error(self.spec.log_file)
        return Crash(f"{cause}\n  It stood at {stacks.place(stack)}" if stack else cause)

    def probe(self, verb: str = "is frozen") -> str:
        name = self.name  # before the probe lets a stopped process run on
        return f"{name} {verb} at {stacks.place(stacks.of_process(self.process.pid, self.spec.log_file))}"

    def kill(self) -> None:
        """Kill it if it still runs, loader workers included."""
        if self.process.exitcode is None:
            with contextlib.suppress(psutil.Error):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    descendant.kill()
            self.process.kill()


class Attempt:
    """Starts the ranks. Call `poll` until it returns true, and then `end`."""

    def __init__(self, specs: list[RankSpec], function: Callable[[], Any], store: StoreClient, forks: bool) -> None:
        self.results: dict[int, Any] = {}
        self.failure: HarnessError | None = None
        self._first, own = specs[0], range(specs[0].rank, specs[-1].rank + 1)
        if forks:
            interpreter.flush_before_fork()
        context = multiprocessing.get_context("fork" if forks else "spawn")
        self._children: dict[int, _Child] = {}
        try:
            for spec in specs:
                self._children[spec.rank] = _Child(spec, function, context)
        except BaseException:
            for child in self._children.values():
                child.kill()
            raise
        # Only now may they connect. The store's thread looks up each caller's name, and a rank that was forked
        # meanwhile would inherit the resolver's lock, held for ever.
        for child in self._children.values():
            child.tell(Message.START)
        self._monitor = Monitor(
            store, own, self._first.size, self._first.timeout_s, lambda it: self._children[it].probe(), self._warn
        )
        self._monitor.start()
        self._relayed = {number: notices.Notices() for number in own}
        self._own_failure: HarnessError | None = None
        self._readings, self._unheard_s, self._exiting_s, self._polled = 0, 0.0, 0.0, time.monotonic()

    @property
    def step(self) -> int:
        """The step that the first of these ranks was making, or had last made."""
        return pulse.read_mirror(self._children[self._first.rank].mirror)[0]

    def request_stop(self, signum: int) -> None:
        """Ask all ranks of the job to save and stop. A signal handler may call it."""
        self._monitor.post_first(notices.STOP_SIGNAL, signum)

    def poll(self) -> bool:
        """Wait a moment. Returns whether the attempt is over: `failure` is set, or `results` is complete."""
        running = [child for child in self._children.values() if child.process.exitcode is None]
        multiprocessing.connection.wait([child.process.sentinel for child in running], _POLL_S)
        # Capped, so that a job that was suspended as a whole does not wake up overdue.
        elapsed_s, self._polled = min(time.monotonic() - self._polled, 1.0), time.monotonic()
        for child in self._children.values():
            self._hear(child)
            self._relay(child)
        if len(self.results) == len(self._children):
            return not running or self._exit_is_overdue(running, elapsed_s)
        self.failure = self._monitor.notices.failure or self._check_contact(elapsed_s)
        return self.failure is not None

    def end(self, at_once: bool = False) -> None:
        """End whatever still runs. Unless `at_once`, ranks that still answer first get to run their exit handlers."""
        leaving = [] if at_once else [child for child in self._children.values() if child.answers]
        for child in leaving:
            child.tell(Message.LEAVE)
        deadline = time.monotonic() + _EXIT_GRACE_S
        while time.monotonic() < deadline and any(child.process.exitcode is None for child in leaving):
            time.sleep(_POLL_S)
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.process.join(5)
            child.link.connection.close()
        self._monitor.close()

    def _hear(self, child: _Child) -> None:
        number, status = child.spec.rank, child.process.exitcode  # read first: its last words come before its exit
        with contextlib.suppress(EOFError, OSError):
            for message, value in child.link.receive():
                child.heard_at = time.monotonic()
                if message is Message.BEAT:
                    self._monitor.hear(number, value)
                elif message is Message.HELD:
                    self._monitor.propose_stop_point(number, value)
                elif message is Message.RESULT:
                    self.results[number] = pickle.loads(value)
                    self._monitor.forget(number)
                elif message is Message.ECHO:
                    self._monitor.post_echo(number, value)
                else:
                    self._post(_REPORTED_AS[message], value)
                child.has_reported |= message in (Message.RESULT, Message.FAILURE, Message.ECHO)
        if status is not None and not child.has_reported:
            child.has_reported = True
            if status == -signal.SIGABRT and aborted_for_a_peer(child.spec.log_file):
                self._monitor.post_echo(number, child.death(status))
            else:
                self._post(notices.FAILURE, child.death(status))

    def _post(self, key: str, value: Any) -> None:
        if key == notices.FAILURE:
            self._own_failure = self._own_failure or value
        self._monitor.post_first(key, value)

    def _relay(self, child: _Child) -> None:
        """Pass on what is new among the notices. A rank that does not read would let the pipe fill, and block us."""
        old, new = self._relayed[child.spec.rank], self._monitor.notices
        if not child.answers:
            return
        if new.stop_signal and not old.stop_signal:
            child.tell(Message.HOLD, new.stop_signal)
        if new.stop_point != old.stop_point:
            child.tell(Message.STOP_AT, new.stop_point)
        if new.barrier != old.barrier:
            child.tell(Message.BARRIER, new.barrier)
        self._relayed[child.spec.rank] = new

    def _check_contact(self, elapsed_s: float) -> HarnessError | None:
        first, monitor = self._first, self._monitor
        self._unheard_s = self._unheard_s + elapsed_s if monitor.readings == self._readings else 0.0
        self._readings = monitor.readings
        # Even when the store is gone, allow a moment: its host may just have finished before these ranks.
        if self._unheard_s < (1.5 if monitor.store_is_gone else first.timeout_s + 2):
            return None
        return self._own_failure or Crash(
            f"rank {first.rank} on {socket.gethostname()} lost contact with the job's store at "
            f"{first.address.host}:{first.address.port}: that machine or the network link is down.\n"
            f"  {self._children[first.rank].probe('stood')}"
        )

    def _exit_is_overdue(self, running: list[_Child], elapsed_s: float) -> bool:
        self._exiting_s += elapsed_s
        if self._exiting_s <= self._first.timeout_s + _EXIT_GRACE_S:
            return False
        self._warn(f"the job is done, but an exit handler does not end, and is cut short: {running[0].probe('stands')}")
        running[0].kill()
        return True

    def _warn(self, text: str) -> None:
        with contextlib.suppress(OSError):
            with self._first.log_file.open("a", errors="replace") as log:
                print(f"warning: {text}", file=log)
            print(f"warning: {text}", file=sys.stderr, flush=True)
