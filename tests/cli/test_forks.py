"""Forks, repeated sweeps and resumes take the settings, the weights and the history that the user means."""

import json
import signal
from functools import partial
from pathlib import Path

from harness import Trainer
from harness.checkpoint import retention
from harness.cli.pool import Pool
from harness.reporting import sweep
from tests import toys
from tests.running import TOY, cli, latest, logged, on_ranks, refused, steps_saved, summary, train

ONE = ["launch.nproc=1", "checkpoint.every=2", "checkpoint.keep_every=2"]
CRASHING = "+callbacks.crash._target_=tests.cli.test_forks.Crashes"


class Crashes:
    def on_step_end(self, trainer, stats):
        assert not Path("crash").exists()


def config_of(run):
    return json.loads((latest(run) / "manifest.json").read_text())["config"]


def test_a_fork_that_dies_at_once_goes_on_as_itself():
    train("parent", *ONE, CRASHING, "checkpoint.mirror=mirror")
    Path("crash").touch()
    cli("train", "resume=parent/checkpoints/step-00000002", "hydra.run.dir=fork", "optimizer.lr=0.5", status=1)
    Path("crash").unlink()
    assert "resumed at step 2 " in cli("train", "resume=auto", "hydra.run.dir=fork", "trainer.max_steps=8")
    assert config_of("fork")["optimizer"]["lr"] == 0.5 and steps_saved("mirror") == [2, 4, 6]


def test_a_branch_cannot_take_its_parents_mirror():
    train("parent", *ONE, "checkpoint.mirror=mirror")
    again = ["train", "resume=parent", "checkpoint.mirror=mirror", "trainer.max_steps=8"]
    assert "is that run's mirror" in refused(*again, "hydra.run.dir=branch", "optimizer.lr=0.5")
    cli(*again, "hydra.run.dir=moved")
    assert steps_saved("mirror") == [2, 4, 6, 8]


def test_a_superseded_checkpoint_does_not_get_the_history_that_replaced_it():
    train("run", *ONE)
    cli("train", "resume=run/checkpoints/step-00000002", "hydra.run.dir=run", "optimizer.lr=0.5")
    (old,) = Path("run/checkpoints").glob("superseded-*-step-00000004")
    cli("train", f"resume={old}", "hydra.run.dir=old")
    assert [step for step, _ in logged("old", "train/loss")] == [5, 6]


def test_an_override_reaches_a_path_that_is_built_from_it():
    for folder, lines in (("old", 20), ("new", 50)):
        Path(folder).mkdir()
        for split in ("train", "val"):
            Path(folder, f"{split}.txt").write_text(f"{split} line\n" * lines)
    text = ["+experiment=gpt_bytes", "data=text", "data.seq_len=8", "trainer.batch_size=2"]
    text += ["+extra.folder=old", "data.path='${extra.folder}/'", "launch.nproc=1", "trainer.max_steps=1"]
    cli("train", *text, "hydra.run.dir=run")
    cli("eval", "checkpoint=run", "extra.folder=new", "hydra.run.dir=eval")
    cli("train", "resume=run", "extra.folder=new", "trainer.max_steps=2", "hydra.run.dir=resumed")
    old, evaluated, resumed = (summary(run)["metrics"]["val/samples"] for run in ("run", "eval", "resumed"))
    assert evaluated == resumed > 2 * old


def test_eval_takes_the_engine_that_the_run_chose_and_then_overrode():
    train("run", *ONE, "engine=fsdp2", "engine.name=ddp")
    cli("eval", "checkpoint=run", "engine=fsdp2", "hydra.run.dir=eval")
    assert summary("eval")["engine"] == "fsdp2"


def test_a_resume_follows_a_removed_group_and_not_a_file_that_the_run_does_not_use():
    files = {
        "config": "defaults: [{model: cnn_small}, {data: digits}, {optimizer: adam}, {callbacks: watch}, _self_]",
        "optimizer/adam": "{_target_: torch.optim.AdamW, lr: 0.001}",
        "optimizer/plain": "{_target_: torch.optim.SGD, lr: 0.1}",
        "callbacks/watch": "watch: {_target_: harness.callbacks.norms.Norms}",
    }
    for name, text in files.items():
        Path(f"conf/{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        Path(f"conf/{name}.yaml").write_text(text)
    again = ["train", "--config-dir", "conf", "hydra.run.dir=run", "resume=auto", "launch.nproc=1"]
    cli(*again, "optimizer=plain", "trainer.max_steps=1")
    cli(*again, "trainer.max_steps=2")
    Path("conf/optimizer/adam.yaml").write_text(files["optimizer/adam"].replace("0.001", "0.002"))
    Path("conf/config.yaml").write_text(files["config"].replace(" {callbacks: watch},", ""))
    cli(*again, "trainer.max_steps=3")
    assert config_of("run")["optimizer"]["lr"] == 0.1 and not config_of("run")["callbacks"]


def test_a_repeated_sweep_keeps_its_forks_settings_and_notices_the_environment(monkeypatch):
    train("parent", *ONE, "trainer.max_steps=2", "trainer.batch_size=3", CRASHING)
    grid = ["train", "-m", *TOY, "optimizer.lr=0.1,0.2", "optimizer.weight_decay='${oc.decode:${oc.env:DECAY}}'"]
    grid += ["trainer.max_steps=4", "launch.nproc=1", "hydra.sweep.dir=sweep"]
    monkeypatch.setenv("DECAY", "0.1")
    Path("crash").touch()
    cli(*grid, "resume=parent", status=1)
    Path("crash").unlink()
    cli(*grid, "resume=auto")
    assert [config_of(run)["trainer"]["batch_size"] for run in sweep.find_runs(Path("sweep"))] == [3, 3]
    monkeypatch.setenv("DECAY", "0.5")
    cli(*grid, "resume=auto")
    decays = [config_of(run)["optimizer"]["weight_decay"] for run in sweep.find_runs(Path("sweep"))]
    assert sorted(decays) == [0.1, 0.1, 0.5, 0.5]


def test_a_report_joins_the_seeds_of_an_extended_grid_and_ranks_each_metric_apart():
    grid = ["train", "-m", *TOY, "launch.nproc=1", "trainer.max_steps=1", "hydra.sweep.dir=sweep", "resume=auto"]
    cli(*grid, "optimizer=sgd", "seed=0,1")
    cli(*grid, "optimizer=sgd,adamw", "seed=0,1")
    assert sorted(run.settings["optimizer"] for run in sweep.rank(sweep.find_runs(Path("sweep")))) == [
        *["adamw"] * 2,
        *["sgd"] * 2,
    ]
    train("sweep/other", *ONE, "trainer.max_steps=1", "trainer.monitor=val/accuracy")
    assert sweep.rank(sweep.find_runs(Path("sweep")))[-1].folder.name == "other"


def test_a_milestone_of_an_interval_that_held_for_a_while_is_kept():
    def manifest(every):
        return {"progress": {"best_step": None}, "config": {"checkpoint": {"keep": 1, "keep_every": every}}}

    manifests = {2: manifest(None), 3: manifest(None), 8: manifest(2), 9: manifest(100)}
    assert retention.removable(manifests, 1) == [3]


def test_a_fork_in_a_loop_of_ones_own_goes_on_from_its_own_mirror():
    def run(folder, resume, **settings):
        job = Trainer(toys.Lm, "causal_lm", folder=folder, resume=resume, trainer={"batch_size": 4}, **settings)
        job.step(next(job.batches(toys.Tokens())))
        return job.save() if folder == "parent" else job.lr

    mirror = {"checkpoint": {"mirror": str(Path("mirror").absolute())}}
    on_ranks(1, partial(run, "parent", None))
    on_ranks(1, partial(run, "fork", "parent", optimizer={"_target_": "torch.optim.AdamW", "lr": 0.5}, **mirror))
    assert config_of("mirror")["optimizer"]["lr"] == 0.5
    assert on_ranks(1, partial(run, "fork", "auto", **mirror)) == [0.5]


def test_a_new_job_in_a_sweep_of_forks_starts_where_the_others_did():
    train("parent", *ONE, "trainer.max_steps=2")
    grid = ["train", "-m", *TOY, *ONE, "trainer.max_steps=4", "hydra.sweep.dir=sweep"]
    cli(*grid, "optimizer.lr=0.1,0.2", "resume=parent")
    cli("train", "resume=auto", "hydra.run.dir=parent", "trainer.max_steps=3")
    assert cli(*grid, "optimizer.lr=0.1,0.2,0.3", "resume=auto").count("resumed at step 2 ") == 1
    cli(*grid, "optimizer.lr=0.4")
    assert "new weights" in cli(*grid, "optimizer.lr=0.5", "resume=auto", status=2)
    assert "resumed at" not in cli(*grid, "optimizer.lr=0.5", "resume=null")


def test_a_change_that_no_step_is_left_for_is_refused():
    train("run", *ONE, "trainer.max_steps=2")
    before = summary("run"), sweep.config_of(Path("run"))
    for folder, change in [("run", "trainer.monitor=val/accuracy"), ("run", "seed=5"), ("fork", "optimizer.lr=0.5")]:
        assert "can have no effect" in refused("train", "resume=run", f"hydra.run.dir={folder}", change)
    assert (summary("run"), sweep.config_of(Path("run"))) == before
    assert "trains no further" in cli("train", "resume=auto", "hydra.run.dir=run", "engine=ddp")


def test_torchruns_restart_of_a_refused_job_does_not_take_the_folder(monkeypatch):
    train("run", *ONE, "trainer.max_steps=2")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    for restarts in "01":
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
        assert "another run's checkpoints" in train("run", *ONE, status=2)
    assert "resumed at step 2" in train("run", *ONE, "resume=auto", "trainer.max_steps=3")
    assert "resumed at step 3" in train("run", *ONE, "trainer.max_steps=4")


def test_a_pool_names_a_job_that_was_killed(capsys):
    pool = Pool(1, on_gpus=False)
    pool.start("folder", lambda: signal.raise_signal(signal.SIGKILL))
    pool.close()
    assert "the job in folder was killed by signal 9" in capsys.readouterr().out


def test_a_script_of_stages_can_be_repeated_and_can_fit_twice():
    def run():
        for rate, limit in ((0.1, 1), (0.01, 2)):
            settings = {"folder": "run", "resume": "auto", "trainer": {"batch_size": 4, "max_steps": limit}}
            job = Trainer(toys.Lm, "causal_lm", {"_target_": "torch.optim.SGD", "lr": rate}, **settings)
            job.fit(toys.Tokens()), job.fit(toys.Tokens()), job.close()
        return job.steps

    assert on_ranks(1, run) == on_ranks(1, run) == [2]


def test_a_new_job_does_not_take_a_parent_that_depends_on_the_job():
    train("parent0", *ONE, "trainer.max_steps=1")
    grid = ["train", "-m", *TOY, *ONE, "trainer.max_steps=2", "hydra.sweep.dir=sweep"]
    cli(*grid, "seed=0", "resume='parent${seed}'")
    assert "checkpoints of their own" in cli(*grid, "seed=1", "resume=auto", status=2)
