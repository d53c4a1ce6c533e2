"""The same scripts under other launchers."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.distributed.environment import RankInfo, first_host, tasks_per_node
from harness.distributed.launch.cluster import divide_ranks
from tests.checkpoint.test_resume import assert_same_run
from tests.running import ROOT, TOY, Command, free_port, summary, train

ENVIRONMENT = {"PYTHONPATH": str(ROOT)}


def as_srun_tasks(*per_rank):
    """One process for each list of arguments, in the environment that srun gives its tasks."""
    step = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_NODEID": 0, "SLURM_STEP_NODELIST": "localhost"}
    step |= {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "MASTER_PORT": free_port()}

    def set_environment(rank):
        os.environ.update(
            {name: str(value) for name, value in (step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}).items()}
        )

    return [Command(*arguments, before=partial(set_environment, rank)) for rank, arguments in enumerate(per_rank)]


def test_srun_tasks_agree_on_one_folder_and_evaluate_together():
    outputs = [task.wait() for task in as_srun_tasks(["train", *TOY], ["train", *TOY])]
    (run,) = Path("outputs").glob("*/*")
    assert "finished" in outputs[0] and outputs[1] == ""
    train("alone")
    assert_same_run(run, "alone")
    for task in as_srun_tasks(*[["eval", f"checkpoint={run}", "hydra.run.dir=eval"]] * 2):
        task.wait()
    assert summary("eval")["metrics"] == summary(run)["metrics"]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [([], ["optimizer.lr=0.5"], "different configs: optimizer.lr (0.01 against 0.5)"), (["-m"], ["-m"], "every rank")],
)
def test_ranks_that_were_started_wrongly_are_refused(first, second, cause):
    outputs = [task.wait(2) for task in as_srun_tasks(["train", *TOY, *first], ["train", *TOY, *second])]
    assert cause in outputs[0] and "error" not in outputs[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "rendezvous",
    [["--master-port={}"], ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:{}"]],
    ids=["static", "elastic"],
)
def test_torchrun_restarts_go_on_in_the_same_folder(rendezvous):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--local-addr=127.0.0.1",
    ]
    fault = ["model._target_=tests.toys.Faulty", "+model.how=raise", "+model.at=4", "+model.once=true"]
    saves = ["checkpoint.every=2", "checkpoint.asynchronous=false"]
    command = [*launcher, *(flag.format(free_port()) for flag in rendezvous), ROOT / "train.py", *TOY, *fault, *saves]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT, timeout=240)
    assert done.returncode == 0 and "resumed at step 2" in done.stdout and "planted fault" in done.stderr, done.stderr
    (run,) = Path("outputs").glob("*/*")
    train("alone", *saves)
    assert_same_run(run, "alone")


@pytest.mark.exhaustive
def test_submitits_local_executor_runs_a_job():
    command = [sys.executable, ROOT / "train.py", *TOY, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT, timeout=240)
    assert done.returncode == 0 and "Ranked by" in done.stdout, done.stderr
    train("alone")
    assert_same_run(next(Path("sweep").glob("*/summary.json")).parent, "alone")


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b", "a"), ("gpu[03-07,11],x", "gpu03"), ("r[1,2]n[08-09]", "r1n08")]
)
def test_slurm_host_lists(hosts, first):
    assert first_host(hosts) == first


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 12)), min_size=1))
def test_slurm_task_counts(groups):
    text = ",".join(f"{tasks}(x{times})" if times > 1 else str(tasks) for tasks, times in groups)
    assert tasks_per_node(text) == [tasks for tasks, times in groups for _ in range(times)]


def test_pods_that_set_only_rank_and_world_size():
    pod = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = ["train", *TOY, "hydra.run.dir=run"]
    for task in [Command(*job, before=partial(os.environ.update, pod, RANK=str(rank))) for rank in range(2)]:
        task.wait()
    train("alone")
    assert_same_run("run", "alone")


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 8)), min_size=1, max_size=4), st.booleans())
def test_a_task_with_a_machine_to_itself_takes_all_its_gpus(machines, told_local_ranks):
    tasks, expected = [], []
    for machine, (count, gpus) in enumerate(machines):
        for local_rank in range(count):
            local = (local_rank, count) if told_local_ranks else (None, None)
            tasks.append((RankInfo(len(tasks), 0, *local, "", 0), f"host{machine}", gpus))
        ranks = gpus if count == 1 else count
        expected += [(local_rank, ranks) for local_rank in range(ranks)]
    divided = divide_ranks(tasks)
    assert [rank for local in divided for rank in local.ranks] == list(range(divided[0].size))
    places = [(local.first_local_rank + n, local.local_size) for local in divided for n in range(len(local.ranks))]
    assert places == expected


def test_torchruns_one_rank_stays_one_rank():
    assert divide_ranks([(RankInfo(0, 1, 0, 1, "", 0, is_one_rank=True), "host", 8)])[0].size == 1


@pytest.mark.parametrize(("users", "chosen"), [({}, "None"), ({"OMP_NUM_THREADS": "1"}, "1")], ids=["unset", "set"])
def test_torchruns_own_thread_count_is_not_taken_for_the_users(users, chosen):
    Path("threads.py").write_text(
        "import os\nfrom harness.distributed.environment import user_thread_count\n"
        "open('threads-' + os.environ['RANK'], 'w').write(f'{os.environ[\"OMP_NUM_THREADS\"]} {user_thread_count()}')"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | users
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, "threads.py"], env=environment | {"PYTHONPATH": str(ROOT)}, check=True)
    assert [Path(f"threads-{rank}").read_text() for rank in "01"] == [f"1 {chosen}"] * 2
