"""Starts this process's ranks, relays their messages, and ends all of them when any rank of the job fails.

This module runs in the *supervisor*, the parent process of the ranks. A job may have several supervisors. They share
*notices*, such as the first error or a stop signal, through the job's TCPStore; see `watchdog/notices.py`.
"""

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

from harness import liveness
from harness.compat import interpreter
from harness.distributed import open_files
from harness.distributed.failure import log_shows_lost_peer, memory_advice
from harness.distributed.launch.rank import RankSpec, run_rank
from harness.distributed.link import Link, Message
from harness.distributed.store import StoreClient
from harness.distributed.watchdog import notices, stacks
from harness.distributed.watchdog.monitor import StoreMonitor
from harness.errors import Crash, HarnessError

_SIGNAL_NAMES = {member.value: member.name for member in signal.Signals}  # Most real-time signals have no name.
_POLL_S = 0.05
_EXIT_GRACE_S = 5.0  # how long the ranks of a failed job may run their exit handlers


class _Child:
    """A rank's process, as its supervisor sees it. The constructor starts the process."""

    def __init__(self, spec: RankSpec, function: Callable[[], Any], forks: bool) -> None:
        spec.log_folder.mkdir(parents=True, exist_ok=True)
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        parent_end, child_end = context.Pipe()
        self.spec, self.link = spec, Link(parent_end)
        self.mirror = context.RawArray("c", 96)  # the rank's step and phase; see `liveness.mirror_to`
        self.last_message_at = time.monotonic()
        self.has_reported = False  # whether the rank's result, error or death has been handled
        self.relayed = notices.Notices()  # the notices that the rank was last sent
        arguments = (spec, function, child_end, self.mirror, forks, gc.isenabled())
        self.process = context.Process(target=run_rank, args=arguments)
        with interpreter.collection_paused():
            self.process.start()
        child_end.close()

    @property
    def name(self) -> str:
        """The rank's description for a message, such as "rank 1 on node3 at step 7 (forward)"."""
        step, phase = liveness.read_mirror(self.mirror)
        return f"rank {self.spec.rank} on {socket.gethostname()} at step {step} ({phase})"

    @property
    def is_responsive(self) -> bool:
        """Whether the process is alive, and its heartbeats still arrive."""
        return self.process.is_alive() and time.monotonic() - self.last_message_at < 1.5

    def send(self, message: Message, value: Any = None) -> None:
        with contextlib.suppress(OSError):  # a rank that has died is reported by its exit status
            self.link.send(message, value)

    def relay(self, current: notices.Notices) -> None:
        """Send the rank the `current` notices, without their errors, if they have changed since the last call."""
        current = current._replace(failure=None, secondary_failure=None)
        # An unresponsive rank does not read from the pipe. Sending to that rank would fill the pipe, and then block the
        # supervisor.
        if current != self.relayed and self.is_responsive:
            self.send(Message.NOTICES, current)
            self.relayed = current

    def explain_death(self, status: int) -> Crash:
        """Return the error for a rank that exited with `status` without having sent a result or an error."""
        killer = _SIGNAL_NAMES.get(-status, f"signal {-status}")
        how = f"was killed by {killer}" if status < 0 else f"exited with status {status}"
        cause = f"{self.name} {how}. Its output is in {self.spec.log_file}"
        if status == -signal.SIGKILL:
            return Crash(cause, f"If nobody killed it, the machine ran out of memory. {memory_advice()}")
        stack = stacks.of_fatal_error(self.spec.log_file)
        return Crash(f"{cause}\n  It was at {stacks.place(stack)}" if stack else cause)

    def probe(self, verb: str = "is frozen") -> str:
        """Make the process dump its stack, and return a clause that says where the rank is.

        An example is "rank 1 on node3 at step 7 (forward) is frozen at FILE:LINE", in which "is frozen" is the `verb`.
        """
        # Read the step and phase first, because the request for the dump sends SIGCONT, after which a stopped process
        # runs on.
        name = self.name
        return f"{name} {verb} at {stacks.place(stacks.of_process(self.process.pid, self.spec.log_file))}"

    def kill(self) -> None:
        """If the process is still alive, kill it and its descendants, such as DataLoader workers."""
        if self.process.is_alive():
            with contextlib.suppress(psutil.Error):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    descendant.kill()
            self.process.kill()


class Attempt:
    """One start of this process's ranks. The constructor starts the ranks.

    Call `poll` until it returns True, and then call `end`.

    Args:
        specs: One spec for each rank, with consecutive rank numbers.
        function: What each rank runs.
        store: The supervisor's client of the job's store, under a key prefix that only this attempt uses.
        forks: Whether the ranks are forked. Otherwise they are spawned.

    Attributes:
        results: What `function` returned, by rank.
        failure: The error that ended the job, or None.
    """

    def __init__(self, specs: list[RankSpec], function: Callable[[], Any], store: StoreClient, forks: bool) -> None:
        self.results: dict[int, Any] = {}
        self.failure: HarnessError | None = None
        self._first = first = specs[0]
        if forks:
            interpreter.flush_before_fork()
            open_files.record_offsets()
        self._children: list[_Child] = []
        try:
            for spec in specs:
                self._children.append(_Child(spec, function, forks))
        except BaseException:
            for child in self._children:
                child.kill()
            raise
        # The ranks may connect to the store only after all of them have been forked. The store's server thread looks up
        # each client's host name, and holds the DNS resolver's lock meanwhile. A rank that was forked during a lookup
        # would inherit that lock in its locked state, and nothing would ever release the lock.
        for child in self._children:
            child.send(Message.START)
        ranks = range(first.rank, first.rank + len(specs))
        self._monitor = StoreMonitor(store, ranks, first.size, first.config.timeout_s, self._probe, self._warn)
        self._monitor.start()
        # The first error of this supervisor's own ranks, which is shown if the store can no longer be reached.
        self._local_failure: HarnessError | None = None
        self._readings = 0  # the monitor's `readings` at the last poll
        self._store_silent_s = self._exiting_s = 0.0
        self._polled_at = time.monotonic()

    @property
    def step(self) -> int:
        """The step that this supervisor's first rank is making, or has last made."""
        return liveness.read_mirror(self._children[0].mirror)[0]

    def request_stop(self, signum: int) -> None:
        """Ask all ranks of the job to save and stop, because of the signal `signum`. A signal handler may call this."""
        self._monitor.post_first(notices.STOP_SIGNAL, signum)

    def poll(self) -> bool:
        """Wait a moment, and relay messages. Return True once `failure` is set or all ranks have exited."""
        running = [child for child in self._children if child.process.is_alive()]
        multiprocessing.connection.wait([child.process.sentinel for child in running], _POLL_S)
        # The elapsed time is capped, so that a job that was suspended as a whole, as by Ctrl-Z, does not time out when
        # it is continued.
        elapsed_s = min(time.monotonic() - self._polled_at, 1.0)
        self._polled_at = time.monotonic()
        for child in self._children:
            self._receive(child)
            child.relay(self._monitor.notices)
        if len(self.results) == len(self._children):
            return not running or self._cut_short_slow_exit(running[0], elapsed_s)
        self.failure = self._monitor.notices.failure or self._check_store_contact(elapsed_s)
        return self.failure is not None

    def end(self, at_once: bool = False) -> None:
        """End all ranks that still run. Unless `at_once`, responsive ranks first get to run their exit handlers."""
        exiting = [child for child in self._children if child.is_responsive and not at_once]
        for child in exiting:
            child.send(Message.EXIT)
        deadline = time.monotonic() + _EXIT_GRACE_S
        while time.monotonic() < deadline and any(child.process.is_alive() for child in exiting):
            time.sleep(_POLL_S)
        for child in self._children:
            child.kill()
        for child in self._children:
            child.process.join(5)
            child.link.connection.close()
        self._monitor.close()

    def _receive(self, child: _Child) -> None:
        """Handle a rank's messages, and report its death if it has exited with neither a result nor an error."""
        rank = child.spec.rank
        # Read the exit status before the pipe. If the rank has exited by now, all its messages are already in the pipe,
        # so a rank that has sent its result is never reported as dead.
        status = child.process.exitcode
        with contextlib.suppress(EOFError, OSError):
            for message, value in child.link.receive():
                child.last_message_at = time.monotonic()
                if message is Message.HEARTBEAT:
                    self._monitor.record_heartbeat(rank, value)
                elif message is Message.SIGNAL:
                    self.request_stop(value)
                elif message is Message.HELD:
                    self._monitor.propose_stop_point(rank, value)
                elif message is Message.RESULT:
                    self.results[rank] = pickle.loads(value)
                    self._monitor.mark_finished(rank)
                elif message is Message.SECONDARY_FAILURE:
                    self._monitor.post_secondary_failure(rank, value)
                else:
                    self._post_failure(value)
                child.has_reported |= message in (Message.RESULT, Message.FAILURE, Message.SECONDARY_FAILURE)
        if status is not None and not child.has_reported:
            child.has_reported = True
            if status == -signal.SIGABRT and log_shows_lost_peer(child.spec.log_file):
                self._monitor.post_secondary_failure(rank, child.explain_death(status))
            else:
                self._post_failure(child.explain_death(status))

    def _post_failure(self, error: HarnessError) -> None:
        self._local_failure = self._local_failure or error
        self._monitor.post_first(notices.FAILURE, error)

    def _probe(self, rank: int) -> str:
        return self._children[rank - self._first.rank].probe()

    def _check_store_contact(self, elapsed_s: float) -> HarnessError | None:
        """Return the error to end with if the store has not answered for too long, and otherwise None."""
        first, monitor = self._first, self._monitor
        self._store_silent_s = self._store_silent_s + elapsed_s if monitor.readings == self._readings else 0.0
        self._readings = monitor.readings
        # Wait a moment even if the store is gone. The process that hosts the store may simply have finished a little
        # earlier than this supervisor's ranks.
        if self._store_silent_s < (1.5 if monitor.store_is_gone else first.config.timeout_s + 2):
            return None
        return self._local_failure or Crash(
            f"rank {first.rank} on {socket.gethostname()} lost contact with the job's store at "
            f"{first.address.host}:{first.address.port}: that machine or the network link is down.\n"
            f"  {self._children[0].probe('was')}"
        )

    def _cut_short_slow_exit(self, child: _Child, elapsed_s: float) -> bool:
        """Kill a finished rank whose exit handlers have outlasted the timeout, and return whether it was killed."""
        self._exiting_s += elapsed_s
        if self._exiting_s <= self._first.config.timeout_s + _EXIT_GRACE_S:
            return False
        self._warn(f"the job is done, but an exit handler does not end, and is cut short: {child.probe('is')}")
        child.kill()
        return True

    def _warn(self, text: str) -> None:
        """Write a warning to the first rank's log and to the terminal."""
        with contextlib.suppress(OSError):
            with self._first.log_file.open("a", errors="replace") as log:
                print(f"warning: {text}", file=log)
            print(f"warning: {text}", file=sys.stderr, flush=True)
