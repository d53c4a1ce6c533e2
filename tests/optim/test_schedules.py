"""Schedules against torch's and transformers' own, stepped in a plain loop."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from harness.config.schema import SchedulerConfig
from harness.optim.lr_factor import LRFactor
from harness.tasks.causal_lm import CausalLM
from tests import reference, toys
from tests.optim import recipes
from tests.optim.recipes import Net, assert_matches, plain_loop, refusal_of, resumed, run
from tests.running import assert_close

STEPS = 9
RELAY = ("fsdp1-flat", "ddp", "fsdp2")


@given(st.integers(0, 9), st.integers(1, 30), st.sampled_from(["linear", "cosine", "sqrt"]))
def test_wsd_matches_transformers(stable, decay, shape):
    optimizer, kind = torch.optim.SGD([torch.zeros(1)], lr=1.0), "1-sqrt" if shape == "sqrt" else shape
    oracle = transformers.get_wsd_schedule(optimizer, 0, decay, None, stable, decay_type=kind, min_lr_ratio=0.1)
    config = SchedulerConfig("wsd", min_ratio=0.1, decay_steps=decay, decay_shape=shape)
    expected = [oracle.lr_lambdas[0](done) for done in range(stable + decay)]
    assert [LRFactor(config).at(done, stable + decay) for done in range(stable + decay)] == pytest.approx(expected)


@given(st.integers(0, 99), st.integers(1, 300))
def test_a_fraction_of_the_run_is_rounded_up_to_whole_updates(percent, total):
    steps = -(-percent * total // 100)
    by_fraction = SchedulerConfig("wsd", warmup_ratio=percent / 100, decay_ratio=percent / 100)
    by_steps = SchedulerConfig("wsd", warmup_steps=steps, decay_steps=steps)
    assert all(LRFactor(by_fraction).at(done, total) == LRFactor(by_steps).at(done, total) for done in range(total))


def sequential(optimizer):
    phases = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.8)]
    return lr_scheduler.SequentialLR(optimizer, phases, [4])


def cyclic(optimizer):
    return lr_scheduler.CyclicLR(optimizer, 0.01, [0.1, 0.2], 2, mode="triangular2", base_momentum=0.3)


def by_lambda(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda done: 1 / (1 + done))


def target(name, **arguments):
    return {"_target_": f"torch.optim.lr_scheduler.{name}", **arguments}


# What the Trainer is given, and the equivalent scheduler for a plain loop.
SCHEDULERS = {
    "sequential": (sequential, sequential),
    "cyclic-momentum": (cyclic, cyclic),
    "lambda": (by_lambda, by_lambda),
    "restarts": (
        target("CosineAnnealingWarmRestarts", T_0=2),
        partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2),
    ),
    "auto-length": (target("CosineAnnealingLR", T_max="auto"), partial(lr_scheduler.CosineAnnealingLR, T_max=STEPS)),
    "after-warm-up": (
        target("ExponentialLR", gamma=0.5, warmup_ratio=0.3),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda done: (done + 1) / 3 if done < 3 else 0.5 ** (done - 3)),
    ),
    "each-epoch": (
        target("StepLR", step_size=1, gamma=0.5, interval="epoch"),
        partial(lr_scheduler.StepLR, step_size=len(toys.Tokens()) // recipes.BATCH, gamma=0.5),
    ),
    "onecycle": (
        {"name": "onecycle", "warmup_ratio": 0.5},
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=STEPS, pct_start=0.5),
    ),
}


def matches_and_resumes_exactly(given, plain_scheduler):
    model, settings = reference.fresh(Net), {"scheduler": given, "trainer": {"max_steps": STEPS}}
    optimizer = reference.sgd(recipes.usual_groups(model))
    expected = plain_loop(model, STEPS, optimizer, plain_scheduler(optimizer))
    assert_matches(resumed(RELAY, reference.sgd, STEPS, **settings), expected)
    whole = run("ddp", reference.sgd, STEPS, **settings)
    assert_close(resumed(["ddp"] * 3, reference.sgd, STEPS, **settings), whole, 0)


class Scripted(CausalLM):
    """A task whose `score` follows a fixed list on rank 0, and differs on the other ranks."""

    scores = [5, 6, 6, 6, 7, 4, 4, 4, 4]
    metric_names = ("score",)
    step = 0

    def summarize(self, totals, count):
        return {"score": self.scores[self.step - 1] + 9 * self.step * dist.get_rank()}

    def on_step_end(self, trainer, stats):
        self.step = stats.step
        self.rates.append(stats.lr)


def plateau_is_torchs_on_the_first_ranks_metric(scheduler):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=0.1), []
    oracle = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)
    for score in Scripted.scores:
        expected.append(optimizer.param_groups[0]["lr"])
        oracle.step(score)
    task, folder = Scripted(), f"plateau-{'_target_' in scheduler}"
    task.rates = []
    for engine, steps in zip(RELAY, (3, 6, 9), strict=True):
        limits = {"max_steps": steps, "val_every": 1, "monitor": "score"}
        job = recipes.trainer(engine, reference.sgd, task=task, scheduler=scheduler, trainer=limits, callbacks=[task])
        job.load(folder, missing_ok=True)
        job.fit(toys.Tokens(), toys.Tokens(3))
        job.save(folder)
    assert task.rates == expected and len(set(expected)) == 3


class Overflowing(Net):
    calls = 0

    def forward(self, tokens):
        self.calls += 1
        return super().forward(tokens) * (torch.inf if self.calls == 3 else 1)


def a_skipped_step_does_not_move_it(scheduler):
    def rates(kind, steps):
        settings = {"precision": {"name": "fp16", "init_scale": 16}, "trainer": {"max_steps": STEPS}}
        job = recipes.trainer("fsdp2", reference.sgd, kind, scheduler=scheduler, **settings)
        return [stats.lr for stats in recipes.train_to(job, steps) if not stats.skipped]

    assert len(set(usual := rates(Net, 4))) == 4 and rates(Overflowing, 5) == usual


def a_resume_takes_the_schedule_that_the_config_now_gives():
    def job_with(gamma):
        return recipes.trainer("ddp", reference.sgd, scheduler=target("ExponentialLR", gamma=gamma))

    recipes.train_to(first := job_with(0.5), 2)
    (second := job_with(0.9)).load(first.save("changed"))
    assert [stats.lr for stats in recipes.train_to(second, 4)] == pytest.approx([0.1 * 0.9**2, 0.1 * 0.9**3])


def setting_the_rate_keeps_the_groups_in_proportion():
    groups = [{"match": "head", "lr_scale": 3}]
    job = recipes.trainer("fsdp2", reference.sgd, scheduler=target("ExponentialLR", gamma=0.5), param_groups=groups)
    recipes.train_to(job, 1)
    job.lr = 0.02
    rates = [stats.lrs for stats in recipes.train_to(job, 3)]
    assert rates == [pytest.approx({"default": 0.02 * lr_factor, "head": 0.06 * lr_factor}) for lr_factor in (1, 0.5)]


def mistakes_are_named():
    def fails(scheduler, **limits):
        return refusal_of(lambda: run("ddp", reference.sgd, 1, scheduler=scheduler, trainer=limits))

    short = target("OneCycleLR", max_lr=0.1, total_steps=4)
    assert "ends after 4 steps, but the run needs 9" in fails(short, max_steps=9)
    assert "Did you mean gamma" in fails(target("ExponentialLR", gama=0.5))
    assert "returned a NoneType" in fails(lambda optimizer: None)
    built = lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)
    assert "Pass a function from an optimizer" in fails(built)
    job = recipes.trainer("ddp", reference.sgd, scheduler="plateau")
    assert "Give fit validation data" in refusal_of(lambda: job.fit(toys.Tokens()))
    job = recipes.trainer("ddp", reference.sgd, scheduler="wsd", trainer={"max_epochs": 2})
    batch = next(itertools.islice(torch.utils.data.DataLoader(toys.Tokens(), 2), 1))
    assert "Set trainer.max_steps" in refusal_of(lambda: job.step(batch))
    by_epoch = target("CosineAnnealingLR", T_max="auto", interval="epoch")
    job = recipes.trainer("ddp", reference.sgd, scheduler=by_epoch, trainer={"max_steps": 2})
    assert "batches of your own have none" in refusal_of(lambda: job.step(batch))
    stream = torch.utils.data.datapipes.iter.IterableWrapper(list(toys.Tokens()))
    assert "a number in place of auto" in refusal_of(lambda: job.fit(stream))


CASES = {name: partial(matches_and_resumes_exactly, *pair) for name, pair in SCHEDULERS.items()}
CASES |= {
    "plateau": partial(plateau_is_torchs_on_the_first_ranks_metric, {"name": "plateau", "gamma": 0.5, "patience": 1}),
    "torchs-plateau": partial(
        plateau_is_torchs_on_the_first_ranks_metric, target("ReduceLROnPlateau", mode="max", factor=0.5, patience=1)
    ),
    "skip-onecycle": partial(a_skipped_step_does_not_move_it, "onecycle"),
    "skip-function": partial(a_skipped_step_does_not_move_it, sequential),
    "skip-wsd": partial(a_skipped_step_does_not_move_it, {"name": "wsd", "decay_ratio": 1}),
    "changed-config": a_resume_takes_the_schedule_that_the_config_now_gives,
    "set-rate": setting_the_rate_keeps_the_groups_in_proportion,
    "mistakes": mistakes_are_named,
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return recipes.run_cases(CASES, tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    assert not failures[name], failures[name]
