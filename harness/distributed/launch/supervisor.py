"""One start of this process's ranks: run them, watch them, and end them all when one fails."""

import contextlib
import multiprocessing
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from harness.distributed.failure import MEMORY_ADVICE
from harness.distributed.launch import rank
from harness.distributed.launch.rank import RankSpec
from harness.distributed.store import StoreClient
from harness.distributed.watchdog import stacks
from harness.distributed.watchdog.heartbeat import INTERVAL_S
from harness.distributed.watchdog.judge import Watchdog
from harness.distributed.world import World
from harness.errors import Crash, HarnessError

_ECHO_GRACE_S = 3.0  # how long "connection closed" waits for the error that caused it


class Attempt:
    """The store is touched only by a thread of its own, since a call to it blocks for good if the link is cut."""

    def __init__(self, specs: list[RankSpec], function: Callable[[World], Any], start_method: str) -> None:
        self._specs = {spec.rank: spec for spec in specs}
        self.results: dict[int, Any] = {}
        self.failure: HarnessError | None = None
        self.stop_signal = 0
        self._ranks: dict[int, Any] = {}
        self._pipes, self._mirrors = {}, {}
        context: Any = multiprocessing.get_context(start_method)
        sys.stdout.flush()
        for spec in specs:
            spec.log_file.parent.mkdir(parents=True, exist_ok=True)
            self._pipes[spec.rank], sender = context.Pipe()
            self._mirrors[spec.rank] = context.RawArray("c", 64)
            arguments = (spec, function, sender, self._mirrors[spec.rank])
            self._ranks[spec.rank] = context.Process(target=rank.main, args=arguments)
            self._ranks[spec.rank].start()
            sender.close()
        # Only now may they connect. The store's thread looks up each caller's name, and a rank that was forked
        # meanwhile would inherit the resolver's lock, held for ever.
        for pipe in self._pipes.values():
            with contextlib.suppress(OSError):  # a rank that died already is reported below
                pipe.send_bytes(b"go")
        self._exits: dict[int, int] = {}
        self._unheard_s, self._polled = 0.0, time.monotonic()
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._watcher.start()

    @property
    def pids(self) -> dict[int, int]:
        return {number: process.pid for number, process in self._ranks.items()}

    def poll(self) -> bool:
        """Whether the attempt is over: `failure` is set, or `results` is complete."""
        for number, process in self._ranks.items():
            status = process.exitcode
            if number not in self.results and self._pipes[number].poll():
                with contextlib.suppress(EOFError, OSError):
                    self.results[number] = pickle.loads(self._pipes[number].recv_bytes())
            if status is not None:
                self._exits[number] = status
        now = time.monotonic()
        self._unheard_s += min(now - self._polled, 1.0)
        self._polled = now
        if len(self.results) == len(self._ranks):
            self.failure = None
            return len(self._exits) == len(self._ranks)
        if self.failure is None and self._unheard_s > self._first.timeout_s + 2:
            self.failure = self._lost_contact()
        return self.failure is not None

    def end(self) -> None:
        """Kill whatever still runs, loader workers included."""
        self._over.set()
        for process in self._ranks.values():
            if process.exitcode is None:
                with contextlib.suppress(psutil.Error):
                    for victim in [*psutil.Process(process.pid).children(recursive=True)]:
                        victim.kill()
                process.kill()
        for number, process in self._ranks.items():
            process.join(5)
            self._pipes[number].close()
        self._watcher.join(1)

    @property
    def _first(self) -> RankSpec:
        return next(iter(self._specs.values()))

    def _watch(self) -> None:
        own = range(min(self._specs), max(self._specs) + 1)
        try:
            board = StoreClient(self._first.address.connect())
            watchdog = Watchdog(board, own, self._first.size, self._first.timeout_s, self._probe)
            echo_s, checked = 0.0, time.monotonic()
            while not self._over.wait(INTERVAL_S):
                elapsed_s, checked = min(time.monotonic() - checked, 1.0), time.monotonic()
                if self.stop_signal:
                    board.post_first("stop", self.stop_signal)
                running = [number for number in own if number not in self.results]
                found = self._death(running) or watchdog.check(elapsed_s, running)
                if (echo := board.read("echo")) and (echo_s := echo_s + elapsed_s) > _ECHO_GRACE_S:
                    found = found or Crash(f"another rank or its machine went away, and so {echo}")
                self.failure = self.failure or (board.post_first("failure", found) if found else board.read("failure"))
                self._unheard_s = 0.0
        except RuntimeError:
            if not self._over.wait(1):  # the lead may just have finished before this rank
                self.failure = self.failure or self._lost_contact()

    def _death(self, running: list[int]) -> Crash | None:
        for number in running:
            status = self._exits.get(number, rank.REPORTED)
            if status == rank.REPORTED or number in self.results:
                continue
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            lines = [f"{self._name(number)} {how}. Its output is in {self._specs[number].log_file}"]
            if status == -signal.SIGKILL:
                lines.append(f"If nobody killed it, the machine ran out of memory. {MEMORY_ADVICE}")
            elif stack := stacks.of_fatal_error(self._specs[number].log_file):
                lines.append(f"  It stood at {stacks.place(stack)}")
            return Crash("\n".join(lines))
        return None

    def _probe(self, number: int, verb: str = "is frozen") -> str:
        name, stack = self._name(number), stacks.of_process(self._ranks[number].pid, self._specs[number].log_file)
        return f"{name} {verb} at {stacks.place(stack)}"

    def _name(self, number: int) -> str:
        return f"rank {number} on {socket.gethostname()} at {self._mirrors[number].value.decode() or 'its start'}"

    def _lost_contact(self) -> Crash:
        first = self._first
        return Crash(
            f"rank {first.rank} on {socket.gethostname()} lost contact with the job's store at "
            f"{first.address.host}:{first.address.port}: that machine or the network link is down.\n"
            f"  {self._probe(first.rank, 'stood')}"
        )
