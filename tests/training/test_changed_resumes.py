"""A resume with other settings goes on as a run would that had reached the same point with those settings."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import harness
from harness import Trainer
from tests.running import on_ranks

SGD = {"_target_": "torch.optim.SGD", "lr": 0.1}


def net():
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))


def points(count=64, seed=0, wrong=False):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, :3].argmax(1) + wrong) % 3)


def fit(folder, train=None, val=None, test=None, resume="auto", **settings):
    """Start or resume the run in `folder`, and return its summary."""
    settings["trainer"] = {"batch_size": 16, "log_every": 1} | settings.get("trainer", {})
    job = Trainer(net, folder=folder, resume=resume, loggers={"tensorboard": None}, optimizer=SGD, **settings)
    try:
        return job.fit(train or points(), val, test=test)
    finally:
        job.close()


def logged(folder, key):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[key] for row in rows if key in row}


@pytest.mark.parametrize(
    "scheduler",
    [
        {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": "auto", "interval": "epoch"},
        {"_target_": "timm.scheduler.CosineLRScheduler", "t_initial": "auto"},
    ],
    ids=["torch", "timm"],
)
def test_a_schedule_in_epochs_survives_a_new_batch_size(scheduler):
    def run():
        fit("first", scheduler=scheduler, trainer={"max_epochs": 6}, checkpoint={"keep_every": 12})
        for size in (4, 64):
            trainer = {"max_epochs": 6, "batch_size": size}
            fit(f"by-{size}", resume="first/checkpoints/step-00000012", scheduler=scheduler, trainer=trainer)

    on_ranks(1, run)
    cosine = [0.05 * (1 + torch.cos(torch.tensor(torch.pi * epoch / 6)).item()) for epoch in (3, 4, 5)]
    for size in (4, 64):
        rates = [rate for step, rate in logged(f"by-{size}", "train/lr").items() if step > 12]
        assert rates[:: 64 // size] == pytest.approx(cosine, abs=1e-6)


class ByEpoch(Dataset):
    """Each sample's first input is the epoch that `set_epoch` was last given."""

    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 72

    def __getitem__(self, index):
        return torch.tensor([float(self.epoch), 0, 0, index]), index % 3


class LogsTheEpoch:
    def loss(self, model, batch):
        return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "seen": batch[0][:, 0].mean()}


def test_an_epoch_ends_if_its_rest_is_less_than_the_new_batch():
    def run():
        data = ByEpoch(), points(32, 1)
        short = {"max_epochs": 3, "batch_size": 8}
        fit("first", *data, task=LogsTheEpoch(), trainer=short, checkpoint={"keep_every": 1})
        for step in (7, 25):
            resume = f"first/checkpoints/step-{step:08d}"
            fit(f"at-{step}", *data, resume=resume, task=LogsTheEpoch(), trainer=short | {"batch_size": 24})

    on_ranks(1, run)
    assert [epoch for step, epoch in logged("at-7", "train/seen").items() if step > 7] == [1, 1, 1, 2, 2, 2]
    assert list(logged("at-7", "val/loss")) == [7, 10, 13]
    assert max(logged("at-25", "val/loss")) == 25


def test_the_last_validation_of_a_run_that_is_extended_uses_up_no_patience():
    def run():
        trainer, val = {"val_every": 10, "patience": 3, "monitor": "val/loss"}, points(32, 1, wrong=True)
        fit("extended", val=val, trainer=trainer | {"max_steps": 15})
        return [fit(folder, val=val, trainer=trainer | {"max_steps": 99})["step"] for folder in ("whole", "extended")]

    assert on_ranks(1, run) == [[40, 40]]


@pytest.mark.parametrize("change", [{}, {"interval": "epoch"}], ids=["longer-warm-up", "in-epochs"])
def test_a_saved_scheduler_that_is_ahead_of_the_new_schedule_is_replayed(change):
    def run():
        scheduler = {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.8, "warmup_ratio": 0.2}
        fit("extended", scheduler=scheduler, trainer={"max_steps": 10})
        for folder in ("whole", "extended"):
            fit(folder, scheduler=scheduler | change, trainer={"max_steps": 40})

    on_ranks(1, run)
    whole, extended = (list(logged(folder, "train/lr").values())[10:] for folder in ("whole", "extended"))
    assert extended == pytest.approx(whole) and len(whole) == 30


@pytest.mark.parametrize("change", [{"max_val_samples": 20}, {"monitor": "val/accuracy"}], ids=["samples", "monitor"])
def test_plateau_keeps_its_rate_when_the_scores_stop_comparing(change):
    def run():
        settings = {"val": points(32, 1, wrong=True), "scheduler": {"name": "plateau", "patience": 1}}
        fit("run", trainer={"max_epochs": 5, "monitor": "val/loss"}, **settings)
        fit("run", trainer={"max_epochs": 6, "monitor": "val/loss"} | change, **settings)

    on_ranks(1, run)
    rates = logged("run", "train/lr")
    assert [rates[step] for step in (1, 13, 21)] == pytest.approx([0.1, 0.01, 0.001])


class Contrastive:
    def loss(self, model, batch):
        rows = harness.all_gather(model(batch[0]))
        return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))


def test_scores_over_the_global_batch_do_not_compete_across_batch_sizes():
    def run():
        fit("run", val=points(64, 1), task=Contrastive(), trainer={"max_steps": 8, "batch_size": 8})
        return fit("run", val=points(64, 1), task=Contrastive(), trainer={"max_steps": 11, "batch_size": 64})

    best, losses = on_ranks(1, run)[0]["best"], logged("run", "val/loss")
    assert losses[8] < min(losses[step] for step in (9, 10, 11)) == losses[best["step"]]


def test_a_run_that_goes_on_without_validation_tests_its_last_weights():
    def run():
        settings = {"test": points(200, 2), "trainer": {"max_epochs": 9, "patience": 1, "monitor": "val/loss"}}
        assert fit("run", val=points(32, 1, wrong=True), **settings)["step"] == 8
        return fit("run", **settings), fit("plain", **settings)

    resumed, plain = on_ranks(1, run)[0]
    assert resumed["step"] == resumed["test"]["step"] == 36 and "val/loss" not in resumed["metrics"]
    assert resumed["test"]["metrics"] == pytest.approx(plain["test"]["metrics"])


def test_a_finished_run_is_tested_again_only_if_its_test_set_differs():
    def run():
        allowed = {"data": {"allow_change": True}, "trainer": {"max_epochs": 1}}
        sizes = [fit("run", test=points(size, 2), **allowed)["test"]["metrics"] for size in (32, 32, 48, 32)]
        return [metrics["test/samples"] for metrics in sizes]

    assert on_ranks(1, run) == [[32, 32, 48, 32]]
    assert Path("run/metrics.jsonl").read_text().count("test/samples") == 3


def test_plateau_keeps_its_floor_when_the_scores_stop_comparing():
    def run():
        scheduler = {"name": "plateau", "patience": 0, "min_ratio": 0.1, "warmup_ratio": 0.05}
        for epochs, samples in ((4, 32), (8, 20), (10, 20)):
            trainer = {"max_epochs": epochs, "monitor": "val/loss", "max_val_samples": samples}
            fit("run", val=points(32, 1, wrong=True), scheduler=scheduler, trainer=trainer)

    on_ranks(1, run)
    assert list(logged("run", "train/lr").values())[12:] == pytest.approx([0.01] * 28)
