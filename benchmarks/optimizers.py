"""Muon on sharded ranks against ddp, on CPU: python -m benchmarks.optimizers [step] [ranks]"""

import os
import statistics
import sys
import time
from typing import Any

import torch
from torch.utils.data import default_collate

import harness
from benchmarks.ratios import median_with_interval
from benchmarks.running import table
from benchmarks.workloads import WORKLOADS
from harness.cli import jobs
from harness.compat.torch_names import tree_leaves
from harness.training.trainer import components_of
from tests.running import ON_DEMAND, on_ranks

ROUNDS = 25
NAMES = ("transformer", "resnet18")


def _warmed_up(workload: str, engine: str) -> tuple[harness.Trainer, Any]:
    work = WORKLOADS[workload]
    trainer = harness.Trainer(
        work.model, work.task, "muon", engine=ON_DEMAND[engine], trainer={"sync_batchnorm": False}
    )
    data = work.data()
    batch = default_collate([data[trainer.rank * work.batch + index] for index in range(work.batch)])
    for _ in range(2):
        trainer.step(batch)
    return trainer, batch


def _step_times(workload: str) -> dict[str, list[float]]:
    """The engines take turns at one step each, so that the machine's drift falls on all alike."""
    trainers = {engine: _warmed_up(workload, engine) for engine in ON_DEMAND}
    times: dict[str, list[float]] = {engine: [] for engine in ON_DEMAND}
    for number in range(ROUNDS):
        for engine in reversed(ON_DEMAND) if number % 2 else ON_DEMAND:
            trainer, batch = trainers[engine]
            torch.distributed.barrier()
            started = time.perf_counter()
            trainer.step(batch)
            torch.distributed.barrier()
            times[engine].append(time.perf_counter() - started)
    return times


def step() -> None:
    rows: list[list[object]] = [[engine] for engine in ON_DEMAND]
    for workload in NAMES:
        times = on_ranks(2, _step_times, workload)[0]
        for row, own in zip(rows, times.values(), strict=True):
            ratios = [it / ddp for it, ddp in zip(own, times["ddp"], strict=True)]
            row += [f"{statistics.median(own) * 1000:.0f}", median_with_interval(ratios)]
    print(table(["Engine", *(it for name in NAMES for it in (f"{name}, ms", "Against ddp"))], rows))


def _optimizers_share(workload: str, engine: str) -> tuple[float, float]:
    """The process's CPU time in the optimizer's step, which includes its exchanges; and the MiB of its state."""
    trainer, batch = _warmed_up(workload, engine)
    optimizer, seconds = components_of(trainer).loop.updater.optimizer, []
    untimed = optimizer.step

    def timed(*arguments: Any) -> None:
        started = time.process_time()
        untimed(*arguments)
        seconds.append(time.process_time() - started)

    optimizer.step = timed
    for _ in range(5):
        trainer.step(batch)
    state = tree_leaves([list(it.inner.state.values()) for it in optimizer.optimizers])
    return statistics.median(seconds), sum(it.nbytes for it in state) / 2**20


def ranks() -> None:
    rows: list[list[object]] = []
    for engine, count in [("ddp", 2), *(("fsdp1-flat", count) for count in (1, 2, 3, 4))]:
        rows.append([engine, count])
        for workload in NAMES:
            seconds, mib = map(max, zip(*on_ranks(count, _optimizers_share, workload, engine), strict=True))
            rows[-1] += [f"{seconds * 1000:.0f}", f"{mib:.1f}"]
    print(table(["Engine", "Ranks", *(it for name in NAMES for it in (f"{name}, CPU ms", "State, MiB"))], rows))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jobs.preload()
    for part in sys.argv[1:] or ("step", "ranks"):
        {"step": step, "ranks": ranks}[part]()
