"""The CPU time that watching two training ranks takes: python -m benchmarks.watch. Linux only."""

import os
import threading
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS
from harness import Trainer
from harness.cli import jobs
from tests.running import on_ranks

_STEPS = 20


def _cpu_seconds(tasks: list[Path]) -> float:
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def measure() -> tuple[float, float]:
    """The shares of one core used by this rank's heartbeat thread, and by the supervisor with its store."""
    work = WORKLOADS["transformer"]
    trainer = Trainer(work.model, work.task, trainer={"batch_size": 2 * work.batch})
    heartbeat = [Path(f"/proc/self/task/{it.native_id}") for it in threading.enumerate() if it.name == "heartbeat"]
    supervisor, batches = list(Path(f"/proc/{os.getppid()}/task").iterdir()), trainer.batches(work.data())
    started, before = time.perf_counter(), (_cpu_seconds(heartbeat), _cpu_seconds(supervisor))
    for _ in range(_STEPS):
        trainer.step(next(batches))
    elapsed = time.perf_counter() - started
    return (_cpu_seconds(heartbeat) - before[0]) / elapsed, (_cpu_seconds(supervisor) - before[1]) / elapsed


if __name__ == "__main__":
    jobs.preload()
    (first, supervisor), (second, _) = on_ranks(2, measure)
    print(f"heartbeats {first:.2%} and {second:.2%} of a core, supervisor {supervisor:.2%}")
    print(f"{(first + second + supervisor) / 2:.2%} of the two ranks' time")
