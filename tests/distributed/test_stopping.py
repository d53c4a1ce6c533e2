import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from harness import Stopped, current_step
from harness.distributed.stopping import StopPoints
from harness.tasks.classification import Classification
from tests import toys
from tests.checkpoint.test_resume import assert_same_run
from tests.running import ENGINES, engine_flags, logged, start, steps_saved, summary, train, until
from tests.training.test_validation import CNN


@pytest.mark.parametrize("seed", range(20))
def test_all_ranks_stop_at_one_point_whenever_each_hears_of_it(seed):
    """Threads stand for ranks, and a barrier for the collective call between two stop points."""
    chance, ranks = random.Random(seed), [StopPoints() for _ in range(4)]
    collective, passed = threading.Barrier(4, timeout=20), {}

    def rank(points):
        for count in range(10**6):
            try:
                points.check()
            except Stopped:
                passed[points] = count
                return
            collective.wait()

    threads = [threading.Thread(target=rank, args=(points,)) for points in ranks]
    for thread in threads:
        thread.start()
    proposals = [time.sleep(chance.uniform(0, 0.002)) or points.hold(signal.SIGTERM) for points in ranks]
    for points in ranks:
        points.decide(max(proposals))
    for thread in threads:
        thread.join()
    assert list(passed.values()) == [max(proposals)] * 4


class Interrupted(Classification):
    """Keeps a running value. Rank 1 gets SIGTERM at its `at`-th loss, or with `validating` its `at`-th evaluation."""

    def __init__(self, label_smoothing, at=0, validating=False):
        super().__init__()
        self.at, self.validating, self.calls, self.running = at, validating, 0, 1.0

    depends_on_split = True  # its loss shrinks with each micro-batch

    def maybe_signal(self, validating):
        self.calls += validating == self.validating
        if self.calls == self.at and validating == self.validating and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.6)

    def loss(self, model, batch):
        self.maybe_signal(validating=False)
        dist.barrier()  # or under ddp, whose micro-batches need no other rank, rank 0 would finish the step meanwhile
        self.running *= 0.9
        return super().loss(model, batch) * self.running

    def evaluate(self, model, batch):
        if current_step():  # before that, a copy of the task is tried out
            self.maybe_signal(validating=True)
        return super().evaluate(model, batch)

    def state_dict(self):
        return self.running

    def load_state_dict(self, running):
        self.running = running


INTERRUPTED = [*CNN, f"task._target_={__name__}.Interrupted", "trainer.batch_size=16", "trainer.micro_batch_size=2"]
INTERRUPTED += ["trainer.max_steps=3", "trainer.val_every=2", "resume=auto"]


@pytest.mark.usually("fsdp1-flat")
@pytest.mark.parametrize("engine", ENGINES)
def test_a_signal_between_micro_batches_drops_the_step_and_resumes_exactly(engine):
    """It comes in the first of step 2's four micro-batches, after BatchNorm, dropout and the task have moved."""
    settings = [*INTERRUPTED, *engine_flags(engine)]
    assert "saved at step 1" in train("run", *settings, "+task.at=5", status=143)
    assert steps_saved("run") == [1] and len(logged("run", "train/loss")) == summary("run")["step"] == 1
    train("run", *settings, "~task.at")
    train("whole", *settings)
    assert_same_run("run", "whole")


@pytest.mark.exhaustive
def test_a_signal_during_validation_leaves_it_to_the_resume():
    train("run", *INTERRUPTED, "+task.at=1", "+task.validating=true", status=143)
    assert steps_saved("run") == [2] and not logged("run", "val/loss")
    train("run", *INTERRUPTED, "~task.at", "~task.validating")
    train("whole", *INTERRUPTED)
    assert_same_run("run", "whole")


def test_under_nohup_sighup_is_ignored():
    waits = ["model._target_=tests.toys.Faulty", "+model.how=wait"]
    job = start("run", *waits, before=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    until(Path("waiting").exists)
    os.killpg(job.pid, signal.SIGHUP)
    Path("go").touch()
    job.wait()
    assert summary("run")["step"] == 6


class Dawdling(toys.Lm):
    """Its third step takes two seconds."""

    calls = 0

    def forward(self, tokens):
        self.calls += 1
        time.sleep(2 if self.calls == 3 else 0)
        return super().forward(tokens)


def test_saving_by_the_clock():
    settings = [f"model._target_={__name__}.Dawdling", "trainer.val_every=99", "checkpoint.keep=9"]
    train("run", *settings, "checkpoint.every_minutes=0.03")
    train("plain", "trainer.val_every=99")
    assert steps_saved("run")[-1] == 6 and 3 in steps_saved("run")
    assert_same_run("run", "plain")
