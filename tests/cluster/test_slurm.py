"""A real Slurm. Run with: tests/cluster/slurm.sh .venv/bin/pytest -m slurm"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoint.test_resume import assert_same_run
from tests.running import ROOT, TOY, summary, train, until

pytestmark = pytest.mark.slurm
JOB = [sys.executable, ROOT / "train.py", *TOY]
SUBMIT = [*JOB, "hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep", "hydra.launcher.tasks_per_node=2"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_srun_and_a_sweep():
    subprocess.run(["srun", "--ntasks=2", *JOB, "hydra.run.dir=run"], check=True, timeout=200)
    output = subprocess.run(
        [*SUBMIT, "-m", "seed=0,1"], check=True, timeout=400, stdout=subprocess.PIPE, text=True
    ).stdout
    train("alone")
    assert_same_run("run", "alone")
    assert_same_run(next(Path("sweep").glob("seed-0_*")), "alone")
    assert output.partition("Ranked by")[2].count("finished") == 2


@pytest.mark.parametrize("warning", ["USR2", "TERM"])
def test_a_preempted_job_saves_and_is_requeued(warning):
    waits = ["model._target_=tests.toys.Faulty", "+model.how=wait", "hydra.launcher.max_num_timeout=1"]
    submitter = subprocess.Popen([*SUBMIT, *waits])
    until(Path("waiting").exists)
    job = slurm("squeue", "--noheader", "--format=%i")
    slurm("scancel", f"--signal={warning}", job)  # what Slurm sends before a time limit, or to preempt
    Path("go").touch()
    until(lambda: slurm("squeue", "--noheader", "--format=%t") == "PD")
    (run,) = (path.parent for path in Path("sweep").glob("*/summary.json"))
    assert summary(run)["status"] == "stopped"

    def released():
        subprocess.run(["scontrol", "update", f"jobid={job}", "StartTime=now"], check=False)  # else it waits 2 minutes
        return summary(run)["status"] == "finished"

    until(released)
    assert submitter.wait(200) == 0
    train("alone")
    assert_same_run(run, "alone")
