import gc
import sys

import torch

from harness.distributed.watchdog import heartbeat
from tests.running import on_ranks


def test_reading_the_stack_of_a_busy_rank_does_not_crash_it(monkeypatch):
    """Freeing a tensor lets go of the GIL, so a collection on the heartbeat thread lets frames vanish under it."""

    def litter(depth):
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        return depth and litter(depth - 1) + 1

    def run():
        gc.set_threshold(3)
        sys.setswitchinterval(1e-5)
        return sum(litter(30) for _ in range(5000))

    monkeypatch.setattr(heartbeat, "INTERVAL_S", 1e-4)
    assert on_ranks(1, run) == [150_000]
