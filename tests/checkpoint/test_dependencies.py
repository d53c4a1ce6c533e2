"""A run's LoRA base and its teachers survive whatever happens to the run that they came from."""

import shutil
from pathlib import Path

import pytest
import torch

import harness
from harness.tasks.causal_lm import CausalLM
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.running import TOY, assert_close, cli, refused, stored, summary, train

LORA = ["lora.rank=2", "lora.targets=all-linear"]


class Imitates(CausalLM):
    def __init__(self, weights, **others):
        super().__init__(**others)
        self.teacher = harness.frozen(toys.Lm, weights)

    def loss(self, model, batch):
        return (model(batch[0]) - self.teacher(batch[0])).square().mean() + super().loss(model, batch)

    def evaluate(self, model, batch):
        return super().evaluate(model, batch) | {"loss": (model(batch[0]) - self.teacher(batch[0])).square().sum()}


DEPENDENT = {
    "base": [*LORA, "init.weights=first"],
    "teacher": [f"task._target_={__name__}.Imitates", "+task.weights=first"],
    "distillation": ["task=distillation", "task.teacher_weights=first", "trainer.monitor=val/loss"],
}


@pytest.mark.usually("base-removed", "teacher-goes on", "distillation-removed")
@pytest.mark.parametrize("fate", ["goes on", "removed"])
@pytest.mark.parametrize("kind", DEPENDENT)
def test_a_run_keeps_what_it_depends_on(kind, fate):
    job = [*QUICK, *DEPENDENT[kind], "resume=auto"]
    train("first", *QUICK, "checkpoint.keep=1", "trainer.max_steps=2")
    train("whole", *job)
    train("run", *job, "trainer.max_steps=3", "checkpoint.mirror=copy")
    cli("export", "run", "before.pt")
    if fate == "removed":
        shutil.rmtree("first")
    else:
        train("first", *QUICK, "checkpoint.keep=1", "trainer.max_steps=12", "optimizer.lr=0.05", "resume=auto")
    logged = summary("run")["metrics"]
    shutil.rmtree("run")
    mirror = f"file://{Path('copy').absolute()}"
    cli("eval", f"checkpoint={mirror}", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == logged
    cli("export", mirror, "after.pt")
    assert_close(torch.load("after.pt"), torch.load("before.pt"), 0)
    train("run", *job, "trainer.max_steps=6", "checkpoint.mirror=copy")
    assert_close(stored("run")["model"], stored("whole")["model"], 0)


def test_a_base_that_is_an_adapter_brings_its_own_base():
    train("first", *QUICK)
    train("second", *QUICK, *LORA, "init.weights=first")
    train("third", *QUICK, *LORA, "init.weights=second")
    cli("export", "third", "before.pt")
    shutil.rmtree("first"), shutil.rmtree("second")
    train("moved", *QUICK, *LORA, "resume=third")
    shutil.rmtree("third")
    cli("export", "moved", "after.pt")
    assert_close(torch.load("after.pt"), torch.load("before.pt"), 0)


def test_a_teacher_whose_file_has_changed_stops_the_run_and_its_evaluation():
    job = [*QUICK, f"task._target_={__name__}.Imitates", "+task.weights=teacher.pt", "resume=auto"]
    torch.save(toys.Lm().state_dict(), "teacher.pt")
    train("run", *job)
    torch.save(toys.Lm().state_dict(), "teacher.pt")
    assert "does NOT have the weights" in refused("eval", "checkpoint=run")
    assert "data.allow_change" in refused("train", *TOY, *job, "hydra.run.dir=run", "trainer.max_steps=7")
    train("run", *job, "trainer.max_steps=7", "data.allow_change=true")
