"""No command destroys a run's history, starts over an existing run, or substitutes an earlier checkpoint."""

import json
import shutil
from pathlib import Path

import pytest

from tests.running import TOY, cli, latest, logged, refused, steps_saved, summary, train

QUICK = ["launch.nproc=1", "engine=ddp", "trainer.check_first_step=false", "checkpoint.every=2"]


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and "logs" not in path.parts}


def damage(checkpoint, name="*.distcp"):
    path = next(Path(checkpoint).glob(name))
    content = path.read_bytes()
    path.unlink()  # it may be linked elsewhere
    path.write_bytes(content[:-9] + bytes(byte ^ 255 for byte in content[-9:]))


@pytest.mark.parametrize("harm", ["damaged", "unreadable", "moved away"])
def test_a_run_without_an_intact_checkpoint_is_not_started_again(harm):
    train("run", *QUICK)
    for checkpoint in Path("run/checkpoints").glob("step-*"):
        if harm == "unreadable":
            (checkpoint / "manifest.json").rename(checkpoint / "elsewhere")
        elif harm == "damaged":
            damage(checkpoint)
        else:
            shutil.rmtree(checkpoint)
    before = files_of("run")
    for resume in ("resume=auto", "resume=null"):
        assert "checkpoint" in refused("train", *TOY, *QUICK, "hydra.run.dir=run", resume)
    assert files_of("run") == before


def test_a_run_that_failed_before_its_first_checkpoint_starts_again_and_keeps_its_rows():
    faulty = ["model._target_=tests.toys.Faulty", "+model.how=raise", "+model.rank=0", "checkpoint.every=9"]
    train("run", *QUICK, *faulty, status=1)
    first = Path("run/metrics.jsonl").read_text()
    train("run", *QUICK, "optimizer.lr=0.5")
    assert first.count("train/loss") == 2 and Path("run/superseded-metrics.jsonl").read_text() == first
    assert [step for step, _ in logged("run", "train/loss")] == [1, 2, 3, 4, 5, 6]


def test_going_back_to_an_earlier_checkpoint_keeps_what_came_after_it():
    train("run", *QUICK, "checkpoint.keep=9")
    before = logged("run", "train/loss")
    train("run", "resume=run/checkpoints/step-00000002", *QUICK, "optimizer.lr=0.5")
    rows = map(json.loads, Path("run/superseded-metrics.jsonl").read_text().splitlines())
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == before[2:]
    assert Path("run/superseded-events").read_bytes().count(b"train/loss") >= 4
    assert logged("run", "train/loss")[:2] == before[:2] and logged("run", "train/loss")[3:] != before[3:]


@pytest.mark.parametrize("file", ["*.distcp", "manifest.json"])
def test_only_a_resume_falls_back_to_an_earlier_checkpoint(file):
    train("run", *QUICK, "checkpoint.mirror=copy")
    copy = f"file://{Path('copy').absolute()}"
    damage(latest("run"), file), damage(latest("copy"), file)
    commands = [["export", "run", "out.pt"], ["eval", "checkpoint=run"], ["train", *TOY, *QUICK, "init.weights=run"]]
    for command in [*commands, ["export", copy, "out.pt"]]:
        output = refused(*command)
        assert "step-00000006" in output and "step-00000004 is intact" in output, output
    assert not Path("out.pt").exists()
    cli("train", *TOY, *QUICK, "resume=run", "hydra.run.dir=next")
    assert summary("next")["status"] == "finished" and steps_saved("next")[-1] == 6


def test_a_mirror_keeps_its_history_and_ends_with_all_of_it():
    mirror = f"checkpoint.mirror=file://{Path('copy').absolute()}"
    train("run", *QUICK, mirror, "+data.test={seed:5}", "checkpoint.asynchronous=false")
    assert logged("copy", "test/loss") == logged("run", "test/loss") != []
    shutil.rmtree("copy/checkpoints")
    before = files_of("copy")
    assert "none of its checkpoints" in train("fresh", *QUICK, mirror, "resume=auto", status=2)
    assert files_of("copy") == before


def test_a_resume_takes_the_settings_of_its_mirrors_newer_checkpoint():
    mirror = f"checkpoint.mirror=file://{Path('copy').absolute()}"
    train("first", *QUICK, mirror, "trainer.max_steps=2")
    train("second", *QUICK, mirror, "resume=auto", "trainer.max_steps=4", "optimizer.lr=0.001")
    cli("train", "hydra.run.dir=first", "resume=auto", "trainer.max_steps=5")
    assert logged("first", "train/lr")[-1] == (5, 0.001)
