"""A change of settings deletes nothing that the earlier ones kept, and changed data stops a run unless it is named."""

import json
from pathlib import Path

import pytest

from harness.tasks.causal_lm import CausalLM
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.running import TOY, cli, latest, logged, refused, steps_saved, summary, train

EACH_STEP = [*QUICK, "checkpoint.every=1", "trainer.val_every=1", "resume=auto"]


class Seeded(toys.Tokens):
    def __init__(self, path, length=23, seed=0):
        super().__init__(length, int(Path(path).read_text()))


def from_file(split):
    Path(split).write_text("1")
    return [f"data.{split}._target_={__name__}.Seeded", f"+data.{split}.path={split}"]


def test_a_lower_keep_deletes_nothing_that_the_higher_one_kept():
    job = [*EACH_STEP, "checkpoint.mirror=copy"]
    train("run", *job, "checkpoint.keep=100")
    in_mirror = steps_saved("copy")
    train("run", *job, "checkpoint.keep=1", "trainer.max_steps=10")
    best = summary("run")["best"]["step"]
    assert steps_saved("run")[:6] == [1, 2, 3, 4, 5, 6] and len({*steps_saved("run")[6:]} - {best}) == 1
    assert {*in_mirror, 10} <= {*steps_saved("copy")}


@pytest.mark.usually("trainer.monitor=val/accuracy", "data.val.seed=2")
@pytest.mark.parametrize(
    "change", ["trainer.monitor=val/accuracy", "data.val.seed=2", "trainer.max_val_samples=3", "trainer.ema_decay=0.5"]
)
def test_scores_by_other_measures_do_not_compete_and_the_old_best_stays(change):
    job = [*EACH_STEP, "checkpoint.keep=1", "optimizer.lr=0.3"]
    train("run", *job)
    old = summary("run")["best"]["step"]
    train("run", *job, change, "trainer.max_steps=10")
    best = summary("run")["best"]
    later = [(value * (1 if best["mode"] == "min" else -1), step) for step, value in logged("run", best["metric"])[6:]]
    assert best["step"] == min(later)[1] and {old, best["step"], 10} <= {*steps_saved("run")}
    assert len(steps_saved("run")) <= 3


def test_a_mixtures_new_weights_reset_the_best_score():
    source = "{{train:{{_target_:tests.toys.Tokens,seed:{0}}},val:{{_target_:tests.toys.Tokens,seed:{0}}},weight:{1}}}"

    def job(*weights):
        sources = [f"data.sources.{name}={source.format(at, weights[at])}" for at, name in enumerate("ab")]
        base = ["data=mixture", "task=causal_lm", "+model._target_=tests.toys.Lm", "trainer.batch_size=5"]
        return ["train", *base, *sources, *EACH_STEP, "loader.workers=0", "hydra.run.dir=run", "checkpoint.keep=1"]

    cli(*job(7, 3), "trainer.max_steps=3")
    old = summary("run")["best"]["step"]
    assert "no longer compare" in cli(*job(19, 1), "trainer.max_steps=6", "optimizer.lr=5")
    cli("eval", "checkpoint=run", "which=best", "hydra.run.dir=eval")
    assert summary("eval")["step"] > 3 and old in steps_saved("run")


@pytest.mark.parametrize("split", ["train", "val"])
def test_changed_data_stops_a_resume_unless_the_change_is_named(split):
    job = [*EACH_STEP, *from_file(split), "checkpoint.keep=1"]
    train("run", *job, "trainer.max_steps=3")
    old, saved = summary("run")["best"]["step"], steps_saved("run")
    Path(split).write_text("2")
    output = refused("train", *TOY, *job, "hydra.run.dir=run", "trainer.max_steps=5")
    assert f"data.{split} has changed" in output and "data.allow_change=true" in output and steps_saved("run") == saved
    train("run", *job, "trainer.max_steps=5", "data.allow_change=true")
    former = json.loads((latest("run") / "manifest.json").read_text())["progress"]["former_bests"]
    assert former == ([old] if split == "val" else []) and {*former} <= {*steps_saved("run")}
    Path(split).write_text("3")
    refused("train", *TOY, *job, "hydra.run.dir=run", "trainer.max_steps=7")
    train("run", *job, "trainer.max_steps=7", f"++data.{split}.length=20")


class Labelled(toys.Tokens):
    def __init__(self):
        super().__init__(2000)
        self.labels[1001, 0] = int(Path("label").read_text())


class Weighted(CausalLM):
    def __init__(self, loss_weights, **others):
        super().__init__(**others)


def test_one_edited_label_stops_a_resume_whatever_else_is_set():
    Path("label").write_text("1")
    train("run", *QUICK, f"data.train._target_={__name__}.Labelled")
    Path("label").write_text("2")
    again = ["resume=auto", "trainer.max_steps=7", "trainer.max_val_samples=3"]
    assert "data.train has changed" in train("run", *QUICK, *again, status=2)


def test_a_tasks_loss_weights_are_not_taken_for_a_path():
    train("run", *QUICK, f"task._target_={__name__}.Weighted", "+task.loss_weights=[1]")
    again = ["train", "hydra.run.dir=run", "resume=auto", "trainer.max_steps=7", "task.loss_weights=[0.1]"]
    assert "scores no longer compare" in cli(*again)
