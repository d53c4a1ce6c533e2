"""Errors name their cause, and a cure that works."""

from pathlib import Path

import pytest
import torch
from torch import nn

from harness import Refusal, Trainer
from harness.data.augment import Pipeline
from harness.errors import did_you_mean
from harness.pretrained import load_pretrained
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.running import TOY, cli, on_ranks, refused, summary, train
from tests.tasks.recipes import Net, Plain


@pytest.mark.parametrize(
    ("word", "choices", "meant"),
    [
        ("engine.tensor_parallel", ["engine.flatten_parameters"], None),
        ("data.reprob", ["data.root"], None),
        ("data.rot", ["data.root", "data.mean"], "data.root"),
        ("engine.offload", ["engine.cpu_offload", "engine.name"], "engine.cpu_offload"),
        ("trainr.clip_norm", ["trainer.clip_norm"], "trainer.clip_norm"),
    ],
)
def test_only_a_likely_key_is_offered(word, choices, meant):
    assert did_you_mean(word, choices) == (f"Did you mean {meant}?" if meant else "")


def test_a_plus_is_advised_only_where_it_would_work():
    assert "+task" not in refused("train", *TOY, "task.colour=1")
    assert "+model.colour=VALUE" in refused("train", *TOY, "model.colour=1")


class Own(Plain, nn.Module):
    pass


class Sub(Own):
    pass


def test_a_subclass_of_an_experiments_task_inherits_nothing_from_the_default_task():
    Path("conf/experiment").mkdir(parents=True)
    lines = ["# @package _global_", f"task: {{_target_: {__name__}.Own}}", "model: {_target_: tests.tasks.recipes.Net}"]
    lines += ["data: {train: {_target_: tests.tasks.recipes.points}}", "trainer: {batch_size: 4, max_steps: 1}"]
    Path("conf/experiment/own.yaml").write_text("\n".join(lines))
    cli("train", "--config-dir", "conf", "+experiment=own", f"task._target_={__name__}.Sub", "hydra.run.dir=run")
    assert summary("run")["step"] == 1


def test_flat_shards_without_metadata_get_one_answer():
    Path("shards").mkdir()
    for rank in range(2):
        torch.save({"flat_param_0": torch.zeros(3)}, f"shards/{rank}.pt")
    for location in ("shards", "shards/0.pt"):
        with pytest.raises(Refusal, match=r"without the metadata.*a run without LoRA"):
            load_pretrained.open_weights(location)


@pytest.mark.parametrize("options", [{"augment": "none"}, {"augment": "crop", "interpolation": "lanczos"}])
def test_a_resizer_that_cannot_apply_is_refused(options):
    with pytest.raises(Refusal, match="resize_with=torch"):
        Pipeline(8, mean=[0], std=[1], resize_with="torch", **options)


class Odd(Net):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "double":
            self.head.double()
        if how == "in place":
            for block in self.blocks:
                block.register_module("linear", nn.Sequential(nn.ReLU(inplace=True), block.linear))

    def forward(self, x):
        x = self.blocks(self.stem(x))
        return self.head(x.double() if self.how == "double" else x) * nn.Parameter(self.head.bias)


@pytest.mark.parametrize(
    ("how", "expected"),
    [("double", "kept in fp32"), ("in place", "Block changes its input in place"), ("", "made in forward")],
)
def test_what_cannot_run_is_refused_with_its_cure(how, expected):
    def run():
        job = Trainer(lambda: Odd(how), engine={"activation_checkpointing": how == "in place"})
        job.step((torch.randn(4, 5), torch.zeros(4).long()))

    with pytest.raises(Refusal, match=expected):
        on_ranks(2, run)


class WithAHook(toys.Lm):
    def get_extra_state(self):
        return torch.ones(2)

    def set_extra_state(self, state):
        pass


def test_an_exports_type_holds_for_the_tensors_that_a_hook_adds():
    train("run", *QUICK, f"model._target_={__name__}.WithAHook")
    cli("export", "run", "out.pt", "--dtype", "bf16")
    assert {tensor.dtype for tensor in torch.load("out.pt").values()} == {
        torch.bfloat16
    } and "_extra_state" in torch.load("out.pt")
