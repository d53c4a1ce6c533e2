"""The watchdog at the scale of a cluster, and ranks that are slow. Supervisors are real; their ranks are scripted."""

import os
import random
import re
import signal
import time
from collections import Counter

import pytest
import torch.distributed as dist

from harness import liveness
from harness.distributed.store import StoreClient
from harness.distributed.watchdog import notices, stacks, stragglers
from harness.distributed.watchdog.hang_detector import HangDetector
from harness.distributed.watchdog.rank_status import RankStatus
from tests import toys
from tests.distributed.test_launchers import as_srun_tasks
from tests.running import TOY, summary, train

TIMEOUT_S, TICK_S = 10.0, 0.25


class Counting(StoreClient):
    keys = Counter()

    def post_many(self, values):
        self.keys["moved"] += len(values)
        super().post_many(values)

    def wait_for(self, key):
        self.keys["moved"] += 1
        return super().wait_for(key)

    def wait_for_many(self, keys):
        self.keys["moved"] += len(keys := list(keys))
        return super().wait_for_many(keys)


def stall(size, stuck=(), silent_from=None, working=()):
    """Every rank has its own supervisor. Returns the first report, its time, and the keys moved a second."""
    store = Counting(dist.HashStore())
    notices.create(store, size)
    detectors = [HangDetector(store, range(rank, rank + 1), size, TIMEOUT_S, str) for rank in range(size)]
    Counting.keys.clear()
    for tick in range(1, 160):
        now = tick * TICK_S
        for rank, detector in enumerate(detectors):
            if now > (silent_from or {}).get(rank, 99):
                continue
            idle_s = 0.0 if rank in working else now
            status = RankStatus(tick, f"host{rank}", 7, "forward", idle_s, rank not in stuck, f"line {rank in stuck}")
            if report := detector.check(TICK_S, {rank: status}, [rank]):
                return str(report), now, Counting.keys["moved"] / now
    return None, now, Counting.keys["moved"] / now


def test_the_load_on_the_store_grows_linearly():
    small, large = (stall(size, working=[3]) for size in (16, 128))
    assert small[0] is large[0] is None and large[2] < 9 * small[2] and large[2] < 4 * 128


@pytest.mark.parametrize(
    ("scenario", "phrase"),
    [
        ({"stuck": [41]}, "rank 41 on host41 at step 7 (forward) is stuck at line True"),
        ({"silent_from": {41: 1}}, "rank 41 on host41 at step 7 (forward) went silent"),
        ({"silent_from": {0: 4}}, "rank 0 on host0 at step 7 (forward) went silent"),  # the leader's rank
        ({}, "All ranks wait for each other"),
    ],
)
def test_the_cause_is_named_in_time(scenario, phrase):
    report, seconds, _ = stall(64, **scenario)
    assert phrase in report and TIMEOUT_S < seconds < TIMEOUT_S + 10


def test_waiting_is_told_by_a_mark_or_a_package_and_not_by_a_path():
    @liveness.waits_for_ranks
    def marked():
        pass

    def frame(function, module):
        return [stacks.Frame(marked.__code__.co_filename, 1, function, module)]

    assert stacks.is_in_collective(frame("marked", "mine")) and stacks.is_in_collective(frame("f", "fairscale.nn"))
    assert not any(stacks.may_be_waiting(frame("f", module)) for module in ("harness.engines.base", "fairscale_mine"))


def sampled_statuses(chance, waits, steps, samples_a_step=1):
    """Return the heartbeats of ranks that are found waiting with these probabilities."""
    statuses = {}
    for rank, wait in enumerate(waits):
        sampler = stragglers.WaitSampler()
        for step in range(2, steps + 2):
            for _ in range(samples_a_step):
                sampler.sample(step, "forward", chance.random() < wait)
        statuses[rank] = RankStatus(0, "host", 0, "", 0, False, "", False, *sampler.estimate())
    return statuses


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_rank_stands_out_and_chance_or_one_pause_does_not(seed):
    chance = random.Random(seed)
    assert stragglers.find(sampled_statuses(chance, [0.6] * 500 + [0.1] + [0.6] * 11, 200))[0] == 500
    assert all(stragglers.find(sampled_statuses(chance, [0.5] * 512, steps)) is None for steps in (3, 20, 200))
    assert stragglers.find(sampled_statuses(chance, [1, 0, 1], steps=1, samples_a_step=1000)) is None


class Slow(toys.Lm):
    def forward(self, tokens):
        time.sleep(0.3 if self.training and dist.get_rank() == 2 else 0)
        return super().forward(tokens)


class StopOnceNamed:
    def on_step_end(self, trainer, stats):
        if "slower" in (trainer.folder / "logs" / "rank-0.log").read_text():
            trainer.request_stop()


@pytest.mark.exhaustive
def test_a_rank_that_is_persistently_slower_is_named_once():
    settings = [f"model._target_={__name__}.Slow", f"+callbacks.stop._target_={__name__}.StopOnceNamed"]
    output = train("run", *settings, "launch.nproc=3", "trainer.max_steps=200", "trainer.val_every=999")
    assert output.count("warning: rank 2 on") == output.count("persistently slower") == 1
    assert summary("run")["status"] == "finished"


class AbortsAsNcclDoes(toys.Lm):
    """Rank 1's machine dies in its third forward. NCCL's watchdog then ends the healthy rank 0."""

    calls = 0

    def forward(self, tokens):
        self.calls += 1
        if self.calls == 3:
            time.sleep(1.5)  # for its last heartbeat to reach the store
            if dist.get_rank() == 1:
                os.killpg(0, signal.SIGKILL)
            print("watchdog thread terminated with exception: NCCL error: remote process exited or there was a network")
            print("ncclRemoteError: A call failed possibly due to a network error", flush=True)
            os.abort()
        return super().forward(tokens)


def test_a_dead_machine_is_named_and_not_the_healthy_rank_that_nccl_aborts():
    flags = [f"model._target_={__name__}.AbortsAsNcclDoes", "trainer.check_first_step=false", "hydra.run.dir=run"]
    healthy, dead = as_srun_tasks(*[["train", *TOY, *flags]] * 2)
    dead.wait(-signal.SIGKILL)
    output = healthy.wait(1)
    assert re.search(r"rank 1 on \S+ at step 3 \(forward\) went silent", output) and "SIGABRT" not in output, output
