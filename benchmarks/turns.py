"""Timing whole training jobs in turns. Each stays loaded, and waits after an update until it is its turn again."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.optim.sharded import ShardedOptimizer

ROUND_S, WARM_UP_STEPS = 0.1, 4


class Job:
    """`start` forks a job's processes. They inherit what `after_updates` has put in, so no loop needs a change."""

    def __init__(
        self,
        start: Callable[[], list[BaseProcess]],
        ranks: int,
        after_updates: Callable[[Callable[..., None]], AbstractContextManager[Any]] = register_optimizer_step_post_hook,
        steps_at_least: int = 1,
    ) -> None:
        self._lines, theirs = zip(*(Pipe() for _ in range(ranks)), strict=True)
        gate = _gate(theirs)
        with after_updates(lambda *_: next(gate)):
            self._processes = start()
        for line in theirs:
            line.close()
        self._slowest()  # of the first step
        self.seconds_a_step(WARM_UP_STEPS)
        self.steps = steps_at_least * max(1, round(ROUND_S / steps_at_least / self.seconds_a_step(1)))

    def seconds_a_step(self, steps: int | None = None) -> float:
        """Let it make one round of steps."""
        for line in self._lines:
            line.send(steps or self.steps)
        return self._slowest() / (steps or self.steps)

    def close(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()

    def _slowest(self) -> float:
        try:
            return max([line.recv() for line in self._lines])
        except EOFError:
            self.close()
            raise RuntimeError("the job has ended") from None


def after_the_harness_updates(call: Callable[..., None]) -> AbstractContextManager[Any]:
    """A hook on the optimizer would make the harness step it in another way than it usually does."""
    step = ShardedOptimizer.step
    return mock.patch.object(ShardedOptimizer, "step", lambda *arguments: call(step(*arguments)))


def stay_on_one_core() -> None:
    """For this thread. A virtual machine's cores differ in speed from moment to moment, so all take the same one."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def _gate(lines: tuple[Connection, ...]) -> Iterator[Any]:
    """Advanced by a rank after each update."""
    line, started = lines[dist.get_rank() if dist.is_initialized() else 0], time.perf_counter()
    if len(lines) == 1:
        stay_on_one_core()
    while True:
        line.send(time.perf_counter() - started)
        steps, started = line.recv(), time.perf_counter()
        yield from range(steps)
