"""Optimizers, parameter groups and schedules from the command line."""

import re
from pathlib import Path

import pytest
import schedulefree
import torch
from safetensors.torch import load_file

from tests import reference, toys
from tests.running import TOY, assert_close, cli, logged, on_ranks, refused, stored, summary, train

GROUPS = "param_groups=[{match:blocks.1,lr_scale:0.5},{match:temperature,optimizer:sgd,lr:0.2,start_step:3}]"


def plain_weights(optimizer, steps):
    def loop():
        model = reference.fresh(toys.Lm)
        _, _, built = reference.train(model, reference.in_order(toys.Tokens(), 5), steps, optimizer)
        getattr(built, "eval", int)()
        return model.state_dict()

    return on_ranks(1, loop)[0]


def from_the_references_start():
    return [f"init.weights={reference.start_weights(reference.fresh(toys.Lm))}", "trainer.shuffle=false"]


def test_groups_are_shown_and_their_rates_are_logged():
    output = train("run", "optimizer=muon", "scheduler=wsd", "scheduler.decay_ratio=0.5", GROUPS)
    assert re.search(r"blocks.1/muon: 182 parameters in 2 tensor\(s\); lr=0.005 weight_decay=0.1", output)
    assert re.search(r"SGD, on flat pieces\n +temperature: 1 parameters .* lr=0.2 .*from step 3", output)
    factors = [1, 1, 1, 1, 2 / 3, 1 / 3]
    for tag, rate in {"lr": 0.01, "lr/adamw": 0.01, "lr/blocks.1/muon": 0.005, "lr/temperature": 0.2}.items():
        assert [value for _, value in logged("run", f"train/{tag}")] == pytest.approx(
            [rate * factor for factor in factors]
        )
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"]["val/loss"] == pytest.approx(summary("run")["metrics"]["val/loss"])


@pytest.mark.usually("muon")
@pytest.mark.parametrize("name", ["muon", "lamb", "adafactor", "lars"])
def test_verify_passes(name):
    assert "PASS" in cli("verify", *TOY, f"optimizer={name}", "scheduler=onecycle", "trainer.layer_decay=0.7", GROUPS)


def test_another_target_keeps_what_the_user_set_and_drops_adamws_defaults():
    scheduler = ["scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "+scheduler.gamma=1.0"]
    output = train("run", "optimizer._target_=torch.optim.SGD", *scheduler, *from_the_references_start())
    assert "does not inherit" in output and "optimizer.betas" in output and "ExponentialLR" in output
    assert_close(
        stored("run")["model"], plain_weights(lambda groups: torch.optim.SGD(groups, 0.01, weight_decay=0.1), 6)
    )
    assert "betas" in refused("train", *TOY, "optimizer._target_=torch.optim.SGD", "optimizer.betas=[0.5,0.5]")


def test_a_stored_run_keeps_the_arguments_that_it_inherited():
    """The first release passed AdamW's eps on to timm's LAMB as if it had been typed."""
    flags = ["optimizer._target_=timm.optim.Lamb"]
    train("whole", *flags, "optimizer.eps=1e-8", "checkpoint.every=3")
    train("resumed", *flags, "resume=whole/checkpoints/step-00000003")
    assert_close(stored("resumed")["model"], stored("whole")["model"], 0)


def test_a_schedule_free_run_exports_and_evaluates_its_averaged_weights():
    train("run", "optimizer._target_=schedulefree.AdamWScheduleFree", *from_the_references_start())
    cli("export", "run", "out.safetensors")
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")

    def optimizer(groups):
        (built := schedulefree.AdamWScheduleFree(groups, 0.01, weight_decay=0.1)).train()
        return built

    assert_close(load_file("out.safetensors"), plain_weights(optimizer, 6))
    assert summary("eval")["metrics"]["val/loss"] == pytest.approx(summary("run")["metrics"]["val/loss"])


def test_a_sweep_over_a_groups_rate():
    flags = ["param_groups=[{match:blocks,lr:1e-3}]", "trainer.max_steps=1", "hydra.sweep.dir=sweep"]
    cli("train", *TOY, "-m", *flags, "param_groups.0.lr=0.1,0.2")
    runs = [path.parent for path in Path("sweep").glob("*/metrics.jsonl")]
    assert sorted(logged(run, "train/lr/blocks") for run in runs) == [[(1, 0.1)], [(1, 0.2)]]


def test_a_misspelt_setting_of_a_group_is_refused():
    output = refused("train", *TOY, "param_groups=[{match:blocks,weight_decy:0.1}]")
    assert "param_groups.0.weight_decy is not a setting of AdamW" in output and "weight_decay" in output
