"""What the check of the first step costs, in ordinary steps, on 2 CPU ranks: python -m benchmarks.first_step"""

import statistics
import time

from torch.utils.data import default_collate

from benchmarks.running import table
from benchmarks.workloads import WORKLOADS
from harness import Trainer
from harness.cli import jobs
from tests.running import on_ranks

ROUNDS = 5


def step_seconds(workload: str, engine: str, checks: bool) -> list[float]:
    work, seconds = WORKLOADS[workload], []
    trainer = Trainer(
        work.model, work.task, engine=engine, trainer={"check_first_step": checks, "sync_batchnorm": False}
    )
    data = work.data()
    batch = default_collate([data[index] for index in range(work.batch)])
    for _ in range(3):
        started = time.perf_counter()
        trainer.step(batch)
        seconds.append(time.perf_counter() - started)
    return seconds


def cost(workload: str, engine: str) -> float:
    """On each rank. The median, over rounds, of how much longer a checked first step is."""
    rounds = [[step_seconds(workload, engine, checks) for checks in (True, False)] for _ in range(ROUNDS)]
    return statistics.median(
        (checked[0] - plain[0]) / statistics.median(checked[1:] + plain[1:]) for checked, plain in rounds
    )


if __name__ == "__main__":
    jobs.preload()
    engines = ["fsdp2", "ddp"]
    rows: list[list[object]] = [
        [name, *(f"{on_ranks(2, cost, name, engine)[0]:.1f}" for engine in engines)]
        for name in ("transformer", "resnet18")
    ]
    print(table(["workload", *engines], rows))
