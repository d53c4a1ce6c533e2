"""Exit status 0 means that all was done, and an error after the training loses none of it."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from omegaconf import OmegaConf

from harness import current_step
from harness.checkpoint.remote.remote_storage import RemoteStorage
from harness.tasks.causal_lm import CausalLM
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.running import ROOT, TOY, Command, cli, free_port, logged, steps_saved, summary, train, until


class Draws:
    def __init__(self, shape, at):
        self.shape, self.at = shape, at

    def on_validation_end(self, trainer, metrics):
        if trainer.steps == self.at and trainer.rank == 0:
            trainer.log_image("picture", np.full(self.shape, 0.5))


class Fails(CausalLM):
    def __init__(self, at, ranks, **others):
        super().__init__(**others)
        self.at, self.ranks = at, ranks

    def evaluate(self, model, batch):
        if current_step() == self.at and dist.get_rank() in self.ranks:
            raise KeyError("planted")
        return super().evaluate(model, batch)

    def summarize(self, totals, count):
        return {"score": totals["hits"] / count}


def drawing(shape, at):
    return f"+callbacks.draws={{_target_:{__name__}.Draws,shape:{shape},at:{at}}}"


def failing(at, ranks):
    return [f"task._target_={__name__}.Fails", f"+task.at={at}", f"+task.ranks={ranks}"]


def test_an_image_of_floats_is_logged():
    train("run", *QUICK, drawing([4, 4, 3], 6))
    assert b"picture" in next(Path("run/tensorboard").iterdir()).read_bytes()


@pytest.mark.parametrize(
    ("settings", "step", "status", "cause"),
    [
        ([drawing([4], 4)], 4, 2, "the image picture"),
        (failing(4, "[0,1]"), 4, 1, "planted"),
        (failing(2, "[1]"), 2, 1, "planted"),
    ],
    ids=["a callback on one rank", "on all ranks", "the first on one rank"],
)
def test_a_failed_validation_loses_no_training(settings, step, status, cause):
    output = train("run", *settings, "trainer.val_every=2", "optimizer.lr=3", status=status)
    assert cause in output and steps_saved("run")[-1] == step, output


@pytest.mark.parametrize(("settings", "cause"), [("trainer.monitor=val/scroe", "val/score"), ("task.at=0", "planted")])
def test_a_validation_is_tried_before_the_first_update(settings, cause):
    output = train("run", *failing(9, "[0,1]"), settings, status=2 if "monitor" in settings else 1)
    assert cause in output and not Path("run/metrics.jsonl").exists()


def test_a_last_upload_that_fails_is_a_failure_and_a_rerun_sends_the_rest():
    def break_late_uploads():
        upload = RemoteStorage.upload

        def failing_late(self, checkpoint, content, beside):
            if content["progress"]["step"] > 2:
                raise OSError("planted")
            upload(self, checkpoint, content, beside)

        RemoteStorage.upload = failing_late

    job = [*QUICK, "checkpoint.mirror=copy", "resume=auto"]
    assert "resume=auto uploads the rest" in train("run", *job, before=break_late_uploads, status=1)
    assert summary("run")["status"] == "failed" and steps_saved("run")[-1] == 6 and 6 not in steps_saved("copy")
    train("run", *job)
    assert summary("run")["status"] == "finished" and steps_saved("copy")[-1] == 6


def test_under_submitit_a_job_is_requeued_without_waiting_for_its_upload():
    def as_under_submitit():
        os.environ["SUBMITIT_EXECUTOR"] = "local"
        signal.signal(signal.SIGUSR2, lambda *_: Path("requeued").touch())
        RemoteStorage.upload = lambda *_: time.sleep(100)

    job = ["train", *TOY, *QUICK, "-m", "hydra.sweep.dir=sweep", "trainer.max_steps=99999", "checkpoint.mirror=copy"]
    command, started = Command(*job, before=as_under_submitit), time.monotonic()
    until(lambda: any(Path("sweep").glob("*/checkpoints/step-*")))
    os.kill(command.pid, signal.SIGUSR2)
    command.wait(128 + signal.SIGUSR2)
    run = next(Path("sweep").glob("*/summary.json")).parent
    assert (
        Path("requeued").exists() and steps_saved(run)[-1] == summary(run)["step"] and time.monotonic() < started + 90
    )


@pytest.mark.usually("SIGUSR1")
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGTERM"])
def test_the_manuals_torchrun_line_saves_on_a_signal(name):
    line = re.search(r"^torchrun (.*?)train\.py", (ROOT / "docs" / "clusters.md").read_text(), re.M | re.S)[1]
    flags = [it for it in shlex.split(line.replace("\\\n", "")) if it.startswith("--signals")]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    job = [*torchrun, *flags, ROOT / "train.py", *TOY, "trainer.max_steps=99999", "trainer.val_every=99999"]
    with subprocess.Popen([*job, "hydra.run.dir=run"], env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        until(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
        process.send_signal(getattr(signal, name))
    assert summary("run")["status"] == "stopped" and steps_saved("run") == [logged("run", "train/loss")[-1][0]]


@pytest.mark.parametrize(("direction", "monitor"), [("minimize", "val/loss"), ("maximize", "val/accuracy")])
@pytest.mark.usually("minimize-*")
def test_a_diverged_trial_costs_a_search_only_that_trial(direction, monitor):
    search = [
        "hydra/sweeper=optuna",
        "hydra/sweeper/sampler=grid",
        "hydra.sweeper.n_trials=3",
        "hydra.sweeper.n_jobs=1",
    ]
    search += [f"hydra.sweeper.direction={direction}", f"trainer.monitor={monitor}", "hydra.sweep.dir=sweep"]
    cli("train", *TOY, *QUICK, "-m", *search, "optimizer.lr=choice(1e12,0.1,2e12)", "trainer.max_bad_steps=2", status=1)
    assert len(list(Path("sweep").glob("*/summary.json"))) == 3
    assert OmegaConf.load("sweep/optimization_results.yaml").best_params["optimizer.lr"] == 0.1


class LaterUnreadable(toys.Tokens):
    def __getitem__(self, index):
        if index == 4 and current_step() == 6:
            raise KeyError("planted")
        return super().__getitem__(index)


@pytest.mark.parametrize("where", ["task", "data"])
def test_a_later_validation_that_fails_on_one_rank_loses_no_training(where):
    task = [f"task._target_={__name__}.Fails", "+task.at=6", "+task.ranks=[1]"]
    fault = task if where == "task" else [f"data.val._target_={__name__}.LaterUnreadable"]
    assert "planted" in train("run", *fault, "trainer.val_every=3", "trainer.max_steps=9", status=1)
    assert steps_saved("run")[-1] == 6
