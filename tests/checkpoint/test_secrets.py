"""Secrets stay out of checkpoints, logs, loggers and mirrors, whatever the variable is called."""

import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from harness import Trainer
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.running import TOY, cli, latest, on_ranks, refused, summary, train

VARIABLES = {"OPENAI_KEY": "sk-planted-one", "DB": "pl4nt", "WHERE": "planted-in-a-url", "PIN_PASS": "908172"}
TYPED = ["planted-typed-key", "pl5nt"]


class Guarded(toys.Tokens):
    def __init__(self, login, length=9, seed=1, fails=False):
        if fails or login != "pl4nt":
            raise ConnectionError(f"no entry for {login}")
        super().__init__(length, seed)


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in (VARIABLES | {"STEPS": "4", "PLACE": str(Path.cwd())}).items():
        monkeypatch.setenv(name, value)


def leaks(*outputs):
    contents = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    contents |= {f"output {at}": output.encode() for at, output in enumerate(outputs)}
    return [
        (name, secret)
        for name, content in contents.items()
        for secret in (*VARIABLES.values(), *TYPED)
        if secret.encode() in content
    ]


SETTINGS = [
    "extra.one=${oc.env:OPENAI_KEY}",
    "extra.url=https://host/${oc.env:WHERE}/file",
    "extra.list=[${oc.env:OPENAI_KEY},${extra.url}]",
    "extra.pin='${oc.decode:${oc.env:PIN_PASS}}'",
    "extra.place=${oc.env:PLACE}",
    "extra.api_key=planted-typed-key",
    "extra.database={user:me,password:pl5nt}",
    "extra.header=Bearer ${extra.api_key}",
    "trainer.max_steps='${oc.decode:${oc.env:STEPS}}'",
    f"data.val._target_={__name__}.Guarded",
    "+data.val.login=${oc.env:DB}",
    "data.test.seed=3",
]


def test_no_file_of_a_run_has_a_secret_and_the_run_still_opens(monkeypatch):
    train("run", *QUICK, *SETTINGS, "checkpoint.mirror=copy")
    config = json.loads((latest("run") / "manifest.json").read_text())["config"]
    assert config["extra"]["url"] == "https://host/${oc.env:WHERE}/file" and config["extra"]["api_key"] == "***"
    assert config["extra"]["place"] == str(Path.cwd()) and config["trainer"]["max_steps"] == 4
    monkeypatch.delenv("OPENAI_KEY")  # no dataset, model or task has a use for it
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"]["val/loss"] == summary("run")["metrics"]["val/loss"]
    cli("train", "resume=run", "trainer.max_steps=6", "hydra.run.dir=next")
    assert leaks() == []
    monkeypatch.delenv("DB")
    assert "DB, which is not set" in refused("eval", "checkpoint=run")


def test_a_sweep_and_an_error_show_no_secret():
    cli("train", *TOY, *QUICK, *SETTINGS, "-m", "seed=0,1", "hydra.sweep.dir=sweep")
    failing = ["data.val.login=${oc.env:OPENAI_KEY}"]
    assert "no entry for" in train("run", *QUICK, *SETTINGS, *failing, status=1)
    assert leaks() == []


def test_a_masked_setting_is_asked_for_again():
    train("run", *QUICK, f"data.val._target_={__name__}.WithPassword", "+data.val.password=pl5nt")
    assert "data.val.password is a secret" in refused("train", "resume=run", "trainer.max_steps=7")
    cli("train", "resume=run", "trainer.max_steps=7", "data.val.password=pl5nt")
    assert leaks() == []


class WithPassword(toys.Tokens):
    def __init__(self, password, **others):
        assert password == "pl" + "5nt"
        super().__init__(**others)


def test_the_python_api_stores_no_secret():
    def run():
        config = OmegaConf.create({"key": "${oc.env:OPENAI_KEY}", "extra": {"one": "${key}", "secret": "pl5nt"}})
        limits = {"batch_size": 4, "max_steps": 1}
        Trainer(toys.Lm, "causal_lm", folder="run", trainer=limits, extra=config.extra).fit(toys.Tokens())

    on_ranks(1, run)
    assert latest("run").exists() and leaks() == []


def test_a_secret_stays_out_under_any_usual_key_and_inside_other_text():
    keys = ["wandb_token", "hf_key", "accessToken", "clientSecret", "secrets.openai", "credentials.key", "acme_key"]
    typed = [f"+extra.{key}=pl4nted{number}-0123456789" for number, key in enumerate(keys)]
    typed += ["+extra.api_keys=[pl4nted-in-a-list]", "+extra.url=https://x.invalid/${extra.hf_key}/a"]
    typed += [r"+extra.password='pl4nted\'quoted'", "+extra.secret=${oc.env:NOPE,pl4nted-default}"]
    output = train("run", *QUICK, "checkpoint.mirror=copy", *typed, "+extra.label_key=input_ids", "+extra.eos_token=x")
    assert not leaks(output)
    extra = json.loads((latest("run") / "manifest.json").read_text())["config"]["extra"]
    assert (extra["label_key"], extra["eos_token"]) == ("input_ids", "x")
