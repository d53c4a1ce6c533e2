"""A resume starts from the settings that the run was given, and changes only what is given now."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from harness import Refusal, Trainer
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.running import ROOT, assert_close, cli, latest, logged, on_ranks, steps_saved, stored, summary, train


def config_of(run):
    return json.loads((latest(run) / "manifest.json").read_text())["config"]


class StopsAt4:
    def on_step_end(self, trainer, stats):
        if stats.step == 4 and not Path("stopped").exists():
            Path("stopped").touch()
            trainer.request_stop()


OWN = [*QUICK, "optimizer.lr=0.005", "trainer.max_steps=8", "checkpoint.keep=100", "checkpoint.every=1"]
OWN += ["+model.dropout=0.2", "scheduler=cosine", f"+callbacks.stop._target_={__name__}.StopsAt4"]


@pytest.mark.parametrize("how", ["with the experiment", "alone", "alone in its folder"])
def test_a_resume_without_the_overrides_gives_the_uninterrupted_run(how):
    train("run", *OWN)
    train("whole", *OWN)
    if how == "with the experiment":
        assert "optimizer.lr=0.005" in train("run", "resume=auto")
    else:
        cli(
            "train", *(["resume=run", "hydra.run.dir=next"] if how == "alone" else ["resume=auto", "hydra.run.dir=run"])
        )
    result = "next" if how == "alone" else "run"
    assert_close(stored(result)["model"], stored("whole")["model"], 0)
    assert logged(result, "train/lr") == logged("whole", "train/lr") and steps_saved("run")[:4] == [1, 2, 3, 4]


def test_what_is_given_now_changes_and_then_holds_too():
    train(
        "run", "+model.dropout=0.2", "engine.sharding=grad_op", "engine.activation_checkpointing=true", "launch.nproc=1"
    )
    again = ["train", "hydra.run.dir=run", "resume=auto"]
    cli(*again, "trainer.max_steps=7", "model.dropout=0.1", "engine=ddp", "~data.val.seed")
    cli(*again, "trainer.max_steps=8")
    config = config_of("run")
    assert config["model"]["dropout"] == 0.1 and "seed" not in config["data"]["val"]
    assert [config["engine"][key] for key in ("name", "sharding", "activation_checkpointing")] == ["ddp", "full", True]
    cli(*again, "trainer.max_steps=9", "engine=fsdp2", "task._target_=harness.tasks.causal_lm.CausalLM")
    assert summary("run")["engine"] == "fsdp2" and config_of("run")["optimizer"]["lr"] == 0.01


def test_an_edit_of_the_users_file_is_given_now_and_a_variable_is_read_again(monkeypatch):
    file = Path("conf/experiment/mine.yaml")
    file.parent.mkdir(parents=True)
    text = (ROOT / "tests/conf/experiment/toy.yaml").read_text() + "extra: {scratch: '${oc.env:SCRATCH}'}\n"
    job = ["train", "--config-dir", "conf", "+experiment=mine", "hydra.run.dir=run", "resume=auto"]
    file.write_text(text.replace("log_every: 1", "log_every: 1, clip_norm: 2"))
    monkeypatch.setenv("SCRATCH", str(Path("conf").absolute()))
    cli(*job, *QUICK, "optimizer.lr=0.005")
    file.write_text(
        text.replace("max_steps: 6", "max_steps: 8").replace("defaults:", "defaults:\n  - override /scheduler: step")
    )
    monkeypatch.setenv("SCRATCH", str(Path("run").absolute()))
    cli(*job)
    config = config_of("run")
    assert (summary("run")["step"], config["trainer"]["clip_norm"], config["scheduler"]["name"]) == (8, None, "step")
    assert config["optimizer"]["lr"] == 0.005 and config["extra"]["scratch"] == str(Path("run").absolute())
    assert summary("run")["engine"] == "ddp"


def test_a_fresh_machine_takes_the_settings_from_the_mirror_and_a_branch_leaves_the_mirror_alone():
    train("run", *QUICK, "optimizer.lr=0.005", "checkpoint.mirror=copy")
    train("fresh", "resume=auto", "checkpoint.mirror=copy", "trainer.max_steps=8")
    assert config_of("fresh")["optimizer"]["lr"] == 0.005
    cli("train", "resume=fresh", "hydra.run.dir=branch", "trainer.max_steps=12")
    assert steps_saved("copy")[-1] == 8 and steps_saved("branch")[-1] == 12


def test_the_python_api_takes_the_runs_settings_over():
    limits, optimizer = {"batch_size": 5, "clip_norm": 0.1}, {"_target_": "torch.optim.AdamW", "lr": 0.05}

    def fit(*arguments, **settings):
        job = Trainer(toys.Lm, *arguments, **settings)
        job.fit(toys.Tokens())
        job.close()
        return job.state_dict()

    def run():
        own = {"seed": 3, "scheduler": {"warmup_steps": 3}, "checkpoint": {"every": 1, "keep": 9}}
        whole = fit("causal_lm", optimizer, folder="whole", trainer=limits | {"max_steps": 5}, **own)
        fit("causal_lm", optimizer, folder="run", trainer=limits | {"max_steps": 2}, **own)
        assert_close(fit(folder="run", resume="auto", trainer={"max_steps": 5}), whole, 0)

        job = Trainer(toys.Lm, "causal_lm", optimizer, trainer={"batch_size": 5, "max_steps": 6})
        job.load("run")
        with pytest.raises(Refusal, match=r"seed=3.*trainer.clip_norm=0.1"):
            job.fit(toys.Tokens())

        fit("causal_lm", partial(torch.optim.SGD, lr=0.1), folder="own", trainer=limits)
        with pytest.raises(Refusal, match="object of your own as its optimizer"):
            fit(resume="own")

    on_ranks(1, run)
    assert steps_saved("run") == [1, 2, 3, 4, 5]


def test_a_variable_that_is_unset_now_does_not_bring_back_its_default(monkeypatch):
    job = [*QUICK, "resume=auto", "optimizer.lr='${oc.decode:${oc.env:RATE,0.1}}'"]
    monkeypatch.setenv("RATE", "0.003")
    train("run", *job, "trainer.max_steps=2")
    monkeypatch.delenv("RATE")
    train("run", *job, "trainer.max_steps=3")
    assert logged("run", "train/lr")[-1] == (3, 0.003)
