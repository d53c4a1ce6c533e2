import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.checkpoint import folder
from harness.checkpoint.format import dcp
from harness.engines.boxes import Box, cover
from tests.checkpoint.test_resume import EVERY, assert_same_run
from tests.running import TOY, cli, latest, refused, start, steps_saved, summary, train, until


@given(st.lists(st.integers(1, 5), max_size=4), st.integers(1, 30), st.data())
def test_boxes_laid_end_to_end_are_the_range(shape, limit, data):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    stop = data.draw(st.integers(start, whole.numel()))
    boxes = list(cover(shape, start, stop, limit))
    values = [whole[box.within(Box((0,) * len(shape), tuple(shape)))].flatten().tolist() for box in boxes]
    assert [value for box in values for value in box] == list(range(start, stop))
    assert all(0 < box.numel <= limit for box in boxes)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.usually("manifest.json-flip")
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__1_0.distcp", flip),
        (".metadata", flip),
        ("index.npy", flip),
        ("manifest.json", flip),
        ("__0_0.distcp", lambda path: os.truncate(path, 100)),
        ("manifest.json", Path.unlink),
    ],
)
def test_damage_is_refused_by_name_and_passed_over_by_auto(name, damage):
    train("whole", *EVERY)
    shutil.copytree("whole", "run")
    path = latest("run")
    damage(path / name)
    for command in (["inspect", path], ["export", path, "out.pt"], ["eval", f"checkpoint={path}"]):
        assert name in refused(*command)
    for key in ("resume", "init.weights"):
        assert name in refused("train", *TOY, f"{key}={path}")
    output = train("run", *EVERY, "resume=auto")
    assert output.count("warning: the checkpoint is damaged") == 1 and "resumed at step 5" in output
    assert_same_run("run", "whole")


@pytest.mark.usually("prune")
@pytest.mark.parametrize(
    "victim",
    [(dcp, "write_chunks"), (folder, "publish"), (folder, "prune"), (shutil, "rmtree")],
    ids=lambda victim: victim[1],
)
def test_a_kill_at_any_stage_of_a_save_loses_nothing(victim):
    def sabotage():
        real, calls = getattr(*victim), []

        def dying(*args, **kwargs):
            calls.append(1)
            if len(calls) == 3:
                os.killpg(0, signal.SIGKILL)
            return real(*args, **kwargs)

        setattr(*victim, dying)

    settings = ["checkpoint.every=1", "checkpoint.keep=1", "+model.dropout=0.2", "resume=auto"]
    train("run", *settings, before=sabotage, status=-9)
    assert "resumed at step" in train("run", *settings)
    train("whole", *settings)
    assert_same_run("run", "whole")
    assert sorted(os.listdir("run/checkpoints")) == sorted(os.listdir("whole/checkpoints"))


@pytest.mark.usually("True")
@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_disk_that_fills_ends_the_run_and_spares_earlier_checkpoints(asynchronous):
    settings = [f"checkpoint.asynchronous={asynchronous}", "resume=auto", "checkpoint.every=1", "checkpoint.keep=1"]
    train("run", *settings, "trainer.max_steps=2")
    before = steps_saved("run")
    output = train(
        "run",
        *settings,
        "trainer.max_steps=6",
        status=1,
        before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000)),
    )
    assert output.count("error:") == 1 and "could not write the checkpoint" in output and "Traceback" not in output
    assert summary("run")["status"] == "failed" and steps_saved("run") == before
    assert "checksums   ok" in cli("inspect", "run")


def test_an_unusable_folder_is_refused():
    Path("run").mkdir()
    Path("run/checkpoints").touch()
    assert "cannot write checkpoints" in refused("train", *TOY, "hydra.run.dir=run")
    assert "run/checkpoints" in refused("train", *TOY, "hydra.run.dir=run/checkpoints/inside")


def test_no_job_touches_anothers_folder():
    job = start("run", "model._target_=tests.toys.Faulty", "+model.how=wait")
    until(Path("waiting").exists)
    assert "another job is running" in refused("train", *TOY, "hydra.run.dir=run", "resume=auto")
    Path("go").touch()
    job.wait()
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "another run's checkpoints" in refused("train", *TOY, "hydra.run.dir=run", "seed=1")
    assert "training run's folder" in refused("eval", "checkpoint=run", "hydra.run.dir=run")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_the_latest_and_the_best_are_kept():
    train("run", "checkpoint.every=1", "checkpoint.keep=2", "trainer.val_every=1", "trainer.monitor_mode=max")
    assert steps_saved("run") == sorted({summary("run")["best"]["step"], 5, 6}) and len(steps_saved("run")) == 3
