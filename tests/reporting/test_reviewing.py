"""What a user reads after a run is what the run did: in the report, in TensorBoard and in the choice of the best."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.plugins.hparams import metadata
from torch import nn

from harness import Refusal, Trainer
from harness.reporting import history, pictures, samples, sweep
from harness.tasks.classification import Classification
from harness.tasks.segmentation import Segmentation
from harness.training import argument_checks
from tests.reporting.test_tensorboard import events
from tests.running import TOY, cli, on_ranks, train
from tests.training.test_changed_resumes import SGD, fit, logged, net, points


def test_a_report_pools_neither_two_environments_nor_a_repeated_seed(monkeypatch):
    grid = ["train", "-m", *TOY, "launch.nproc=1", "trainer.max_steps=1", "optimizer.lr='${oc.decode:${oc.env:LR}}'"]
    for rate, seeds in (("0.1", "0,1"), ("0.2", "2,3")):
        monkeypatch.setenv("LR", rate)
        cli(*grid, f"seed={seeds}", "hydra.sweep.dir=all/first")
    means = sweep._means_over_seeds(sweep.rank(sweep.find_runs(Path("all"))))
    assert [row["seeds"] for row in means] == [2, 2]
    cli(*grid, "seed=2,3", "hydra.sweep.dir=all/second")
    assert [row["seeds"] for row in sweep._means_over_seeds(sweep.rank(sweep.find_runs(Path("all"))))] == [2]
    assert "4 runs are in no mean" in cli("report", "all")


def test_a_table_keeps_the_part_of_a_long_value_that_differs():
    rows = [{"root": "x" * 70 + name, "note": "y" * 70} for name in ("clean", "noisy")]
    table = sweep._table(rows, ["root", "note"])
    assert "clean" in table and "noisy" in table and "y..." in table


def test_runs_whose_folders_have_one_name_are_different_trials():
    def trial(run):
        train(run, "launch.nproc=1", "trainer.max_steps=1")
        content = events(run).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        return metadata.parse_session_start_info_plugin_data(content).group_name

    assert trial("baseline/seed0") != trial("ours/seed0")


def test_the_ignored_label_is_no_class_even_if_it_is_predicted():
    task, truth, predicted = (
        Segmentation(ignore_index=0),
        torch.tensor([[[0, 1, 1, 2]]]),
        torch.tensor([[[1, 0, 1, 2]]]),
    )
    totals = task.evaluate(nn.Identity(), (nn.functional.one_hot(predicted).movedim(-1, 1).float(), truth))
    assert task.summarize(totals, 1)["miou"] == (1 / 2 + 1) / 2
    assert task.summarize_classes(totals, {})["iou"].isnan().tolist() == [True, False, False]


def test_a_class_with_no_validation_sample_has_no_recall():
    task = Classification()
    totals = task.evaluate(nn.Identity(), (torch.eye(3)[:2], torch.tensor([0, 0])))
    scores = {name: values.nan_to_num(-1).tolist() for name, values in task.summarize_classes(totals, {}).items()}
    assert scores["recall"] == [0.5, -1, -1] and scores["precision"] == [1, 0, -1]


class Logs:
    """Logs the step's negative as `name`, and a picture, in every `every`th step. It fails once, in step `fails_at`."""

    def __init__(self, name, every, fails_at=None):
        self.name, self.every, self.fails_at = name, every, fails_at

    def on_step_end(self, trainer, stats):
        if trainer.steps == self.fails_at:
            raise InterruptedError
        if trainer.steps % self.every == 0:
            trainer.log({self.name: -trainer.steps})
            trainer.log_image("val/picture", torch.zeros(3, 2, 2))


def test_a_callbacks_monitor_may_resemble_a_metric_and_miss_a_validation():
    def run(name):
        trainer = {"max_steps": 8, "val_every": 3, "monitor": name, "monitor_mode": "min", "patience": 1}
        return fit(name, val=points(8), trainer=trainer, callbacks=Logs(name, 3), scheduler="plateau")

    (summary,) = on_ranks(1, run, "val/accuracy2")
    assert (summary["step"], summary["best"]["step"]) == (8, 6)
    with pytest.raises(Refusal, match="Did you mean val/accuracy"):
        on_ranks(1, run, "val/acuracy")


def test_what_a_callback_has_logged_before_a_checkpoint_survives_the_resume():
    def run(fails_at):
        settings = {"batch_size": 16, "max_steps": 6, "val_every": 6, "monitor": "val/fid"}
        settings = {"trainer": settings, "checkpoint": {"every": 4, "asynchronous": False}, "resume": "auto"}
        job = Trainer(net, optimizer=SGD, folder="run", callbacks=Logs("val/fid", 4, fails_at), **settings)
        return job.fit(points(), points(8))

    with pytest.raises(Exception, match="InterruptedError"):
        on_ranks(2, run, 5)
    assert on_ranks(2, run, None)[0]["best"]["value"] == -4
    assert 4 in logged("run", "val/fid") and [event.step for event in events("run").Images("val/picture")] == [4]


def test_a_validation_in_a_loop_of_ones_own_survives_the_resume():
    def run():
        job = Trainer(net, optimizer=SGD, folder="run", resume="auto")
        if job.steps < 2:
            job.step(points(8).tensors)
        job.validate(points(8))
        job.save()

    for _ in range(3):
        on_ranks(1, run)
    assert [row["step"] for row in history.read_metrics(Path("run")) if "val/loss" in row] == [1, 2]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_weights_that_were_monitored_are_tested(mode):
    trainer = {"max_steps": 4, "val_every": 2, "ema_decay": 0.9, "monitor": "val_raw/loss", "monitor_mode": mode}
    (summary,) = on_ranks(1, lambda: fit("run", val=points(), test=points(), trainer=trainer))
    assert summary["best"]["step"] == {"min": 4, "max": 2}[mode]
    assert summary["metrics"]["test_raw/loss"] == summary["best"]["value"] != summary["metrics"]["test/loss"]


def test_pictures_show_ignored_pixels_further_tags_and_palettes():
    ignored = np.asarray(pictures.with_mask(torch.zeros(3, 2, 2), torch.zeros(2, 2), ignore_index=0))
    assert ignored.min() == ignored.max() > 0
    assert samples._caption(torch.ones(3), ["a", "b", "c"]).endswith(" +1")
    red = Image.new("RGB", (2, 2), "red").quantize()
    assert argument_checks.image("red", red)[0, 0].tolist() == [255, 0, 0]


def test_a_subclass_of_segmentation_has_its_predictions_drawn():
    data = torch.utils.data.TensorDataset(torch.rand(4, 3, 4, 4), torch.randint(2, (4, 4, 4)))
    task, settings = type("Own", (Segmentation,), {})(), {"batch_size": 4, "max_steps": 1}
    on_ranks(1, lambda: Trainer(lambda: nn.Conv2d(3, 2, 1), task, folder="run", trainer=settings).fit(data, data))
    assert "val/predictions" in events("run").Tags()["images"]
