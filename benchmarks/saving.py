"""Steps during a background save, against the steps around it: python -m benchmarks.saving"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import default_collate

import harness
from benchmarks.ratios import median_with_interval
from benchmarks.running import table
from benchmarks.workloads import WORKLOADS
from harness.cli import jobs
from harness.training.trainer import components_of
from tests.running import on_ranks

SAVES, BALLAST_MIB = 12, 128


def with_ballast(workload: str) -> nn.Module:
    """Frozen weights that no step reads, so that a save lasts for several steps."""
    model = WORKLOADS[workload].model()
    model.ballast = nn.ParameterList(nn.Parameter(torch.ones(2**20), False) for _ in range(BALLAST_MIB // 4))
    return model


def compare(workload: str, folder: str) -> list[object]:
    work = WORKLOADS[workload]
    trainer = harness.Trainer(
        partial(with_ballast, workload), work.task, engine="ddp", checkpoint={"keep": 1}, save_on_stop=folder
    )
    loop, batch = components_of(trainer).loop, default_collate([work.data()[it] for it in range(work.batch)])

    def step() -> float:
        started = time.perf_counter()
        trainer.step(batch)
        return time.perf_counter() - started

    ratios, counts, stalls = [], [], []
    before = [step() for _ in range(6)][3:]
    for _ in range(SAVES):
        started = time.perf_counter()
        loop.save(Path(folder), wait=False)
        stalls.append(time.perf_counter() - started)
        during = [step()]
        while not loop.world.broadcast(loop.checkpoints.has_published, 0):
            during.append(step())
        loop.finish_saving()
        after = [step() for _ in during]
        ratios.append(statistics.mean(during) / statistics.mean(before + after))
        counts.append(len(during))
        before = after
    milliseconds = (f"{statistics.median(it) * 1000:.0f}" for it in (before, stalls))
    return [*milliseconds, statistics.median_low(counts), median_with_interval(ratios)]


if __name__ == "__main__":
    jobs.preload()
    rows: list[list[object]] = []
    for name in ("transformer", "six_tiny_blocks"):
        for ranks in (1, 2):
            with tempfile.TemporaryDirectory() as home:
                rows.append([name, ranks, *on_ranks(ranks, compare, name, home, timeout_s=600)[0]])
    print(
        table(
            ["Workload", "Ranks", "A step, ms", "The stall, ms", "Steps in a save", "Their time, against others"], rows
        )
    )
