import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from harness import Refusal, Trainer
from harness.config.schema import SchedulerConfig
from harness.optim.lr_factor import LRFactor
from tests import reference, toys
from tests.running import assert_close, logged, on_ranks, stored, train


@given(st.sampled_from(["cosine", "linear", "step"]), st.integers(0, 5), st.integers(1, 12))
def test_schedules_match_torchs(name, warmup, length):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    oracle = {
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, length, 0.1),
        "linear": lambda: lr_scheduler.LinearLR(optimizer, 1.0, 0.1, length),
        "step": lambda: lr_scheduler.StepLR(optimizer, 3, 0.5),
    }[name]()
    config = SchedulerConfig(name, warmup, min_ratio=0.1, step_size=3, gamma=0.5)
    factor = LRFactor(config)
    assert [factor.at(n, warmup + length) for n in range(warmup)] == [(n + 1) / warmup for n in range(warmup)]
    for done in range(length):
        assert factor.at(warmup + done, warmup + length) == pytest.approx(oracle.get_last_lr()[0])
        optimizer.step()
        oracle.step()


def test_the_command_line_run_matches_plain_pytorch_with_its_schedule():
    model = reference.fresh(toys.Lm)
    limits = ["trainer.max_steps=100", "trainer.max_epochs=2", "trainer.drop_last=false", "trainer.shuffle=false"]
    train(
        "run", f"init.weights={reference.start_weights(model)}", "scheduler=cosine", "scheduler.warmup_steps=2", *limits
    )

    def cosine(n):
        return (n + 1) / 2 if n < 2 else (1 + math.cos(math.pi * (n - 2) / 8)) / 2

    batches = reference.in_order(toys.Tokens(), 5, drop_last=False)
    losses, _, _ = reference.train(model, batches, 10, reference.adamw, factor=cosine)
    assert [loss for _, loss in logged("run", "train/loss")] == pytest.approx(losses, abs=1e-5)
    assert_close(stored("run")["model"], model.state_dict())


class Lion(torch.optim.Optimizer):
    """Elementwise, unknown to the harness, and with a plain number in its state."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (param for param in group["params"] if param.grad is not None):
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["mean"] = state.get("mean", 0) * 0.9 + parameter.grad
                parameter -= group["lr"] * state["mean"].tanh() / state["count"]


@pytest.mark.parametrize(
    ("kind", "engine"), [(torch.optim.Adafactor, "ddp"), (Lion, "fsdp1"), (torch.optim.RMSprop, "fsdp2")]
)
def test_other_optimizers_run_and_resume_where_they_are_right(kind, engine):
    model = reference.fresh(toys.Lm)
    settings = {"init": {"weights": reference.start_weights(model)}, "trainer": {"batch_size": 5, "shuffle": False}}
    reference.train(model, reference.in_order(toys.Tokens(), 5), 4, kind)

    def two_steps():
        job = Trainer(toys.Lm, "causal_lm", kind, engine=engine, **settings)
        job.load("saved", missing_ok=True)
        for batch in itertools.islice(job.batches(toys.Tokens()), 2):
            job.step(batch)
        job.save("saved")
        return job.state_dict()

    on_ranks(2, two_steps)
    assert_close(on_ranks(3, two_steps)[0], model.state_dict(), 1e-4)


def test_an_optimizer_cannot_be_built_before_wrapping():
    with pytest.raises(Refusal, match="pass functions"):
        on_ranks(1, lambda: Trainer(toys.Lm, optimizer=torch.optim.SGD(toys.Lm().parameters())))
