import csv
import json
import os
import signal
import statistics
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tests.running import ROOT, TOY, Command, assert_close, cli, logged, stored, summary, train, until

SWEEP = ["train", *TOY, "-m", "hydra.sweep.dir=sweep"]


def runs():
    return sorted(path.parent for path in Path("sweep").glob("*/summary.json"))


def stamps():
    return {run: (run / "metrics.jsonl").stat().st_mtime_ns for run in runs() if summary(run)["status"] == "finished"}


@pytest.mark.exhaustive
def test_a_killed_sweep_with_a_broken_job_finishes_on_the_second_call():
    grid = [*SWEEP, "optimizer.lr=0.001,0.03,-1", "seed=0,1", "resume=auto", "checkpoint.every=1", "+model.dropout=0.1"]
    first = Command(*grid)
    until(lambda: len(list(Path("sweep").glob("lr-0.03_seed-0*/checkpoints/step-*"))) > 0)
    os.killpg(first.pid, signal.SIGKILL)
    first.wait(-9)
    done = stamps()
    output = cli(*grid, status=1)
    assert len(runs()) == 6 and done.items() <= stamps().items() and len(stamps()) == 4
    assert output.count("finished already") == len(done) >= 2
    assert "optimizer.lr must be" in output.partition("Ranked by")[2]

    report = cli("report", "sweep", "--csv", "out.csv", "--json", "out.json")
    content = json.loads(Path("out.json").read_text())
    best = {run: summary(run)["best"]["value"] for run in stamps()}
    assert [row["best"] for row in content["runs"]] == [*sorted(best.values()), None, None]
    values = [value for run, value in best.items() if "lr-0.03" in run.name]
    losses = [logged(run, "val/loss")[-1][1] for run in stamps() if "lr-0.03" in run.name]
    spread = {"seeds": 2, "mean": statistics.fmean(losses), "std": statistics.stdev(losses)}
    assert content["over_seeds"][0].pop("metrics")["val/loss"] == pytest.approx(spread)
    assert content["over_seeds"][0] == {
        "optimizer.lr": 0.03,
        "seeds": 2,
        "mean": statistics.fmean(values),
        "std": statistics.stdev(values),
    }
    with open("out.csv", encoding="utf-8-sig") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 4 + ["failed"] * 2
    cli("eval", *report.partition(" eval ")[2].splitlines()[0].split(), "hydra.run.dir=eval")
    assert summary("eval")["metrics"]["val/loss"] == min(best.values())

    train("alone", "optimizer.lr=0.03", "+model.dropout=0.1")
    assert_close(stored(next(Path("sweep").glob("lr-0.03_seed-0*")))["model"], stored("alone")["model"], 0)


def test_a_sweep_with_no_validation_ends_well_and_can_be_reported():
    cli(*SWEEP, "seed=0,1", "data.val=null")
    assert len(runs()) == 2 and cli("report", "sweep").count("finished") == 2


@pytest.mark.exhaustive
def test_a_changed_grid_matches_jobs_by_their_config():
    cli(*SWEEP, "optimizer.lr=0.01,0.02", "resume=auto")
    before = stamps()
    output = cli(*SWEEP, "seed=1,0", "optimizer.lr=0.02", "resume=auto")
    assert len(runs()) == 3 and before.items() <= stamps().items() and "seed=0 is finished already" in output
    assert "another run's checkpoints" in cli(*SWEEP, "optimizer.lr=0.01,0.02", status=2)
    numbered = [*SWEEP, "hydra.sweep.subdir=${hydra.job.num}", "resume=auto"]
    cli(*numbered, "seed=5")
    assert "another config" in cli(*numbered, "seed=6", status=2)


def test_a_crashed_job_costs_only_itself_and_is_retried():
    grid = [
        *SWEEP,
        "model._target_=tests.toys.Faulty",
        "+model.how=raise",
        "+model.once=true",
        "engine=fsdp1,ddp",
        "resume=auto",
    ]
    assert "the planted fault" in cli(*grid, status=1).partition("Ranked by")[2]
    assert [summary(run)["status"] for run in runs()] == ["finished", "failed"]
    cli(*grid)
    assert [summary(run)["status"] for run in runs()] == ["finished", "finished"]


@pytest.mark.exhaustive
def test_jobs_at_once_overlap_and_give_the_same_results():
    waiting = ["model._target_=tests.toys.Faulty", "+model.how=wait", "+model.rank=0", "launch.nproc=1"]
    sweep = Command(*SWEEP, *waiting, "seed=0,1,2", "launch.jobs=2")
    until(lambda: len(runs()) == 2)  # neither can finish yet
    Path("go").touch()
    sweep.wait()
    train("alone", "seed=2", "launch.nproc=1")
    assert logged(runs()[2], "train/loss") == logged("alone", "train/loss")


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_signal_ends_the_whole_sweep(jobs):
    sweep = Command(*SWEEP, "trainer.max_steps=100000", "seed=0,1,2", f"launch.jobs={jobs}", "launch.nproc=1")
    until(lambda: len(runs()) == jobs)
    os.kill(sweep.pid, signal.SIGTERM)
    sweep.wait(143)
    assert [summary(run)["status"] for run in runs()] == ["stopped"] * jobs


@pytest.mark.usually("1")
@pytest.mark.parametrize("jobs", [1, 2])
def test_the_optuna_example(jobs):
    arguments = ["--config-dir", ROOT / "examples" / "optuna", "+experiment=cnn_digits", "+search=lr", "+debug=step"]
    cli(
        "train",
        "-m",
        *arguments,
        "hydra.sweeper.n_trials=3",
        f"hydra.sweeper.n_jobs={jobs}",
        f"launch.jobs={jobs}",
        "hydra.sweep.dir=sweep",
    )
    result = OmegaConf.load("sweep/optimization_results.yaml")
    assert len(runs()) == 3 and result.best_value == min(summary(run)["best"]["value"] for run in runs())
