"""The user's own config folder."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from harness import Refusal
from harness.checkpoint.format import manifest
from harness.cli import yaml_files
from tests import toys
from tests.running import ROOT, TOY, cli, latest, refused, summary, train

QUICK = ["launch.nproc=1", "engine=ddp", "trainer.max_steps=1", "trainer.check_first_step=false"]
EXPERIMENT = "# @package _global_\ndefaults:\n  - override /optimizer: sgd\nextra:\n  name: Crème brûlée\n"


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def composed(*arguments):
    return yaml.safe_load(cli("train", *arguments, "--cfg", "job"))


def config_of(run):
    return manifest.read(latest(run))["config"]


def test_the_manuals_project_runs():
    page = (ROOT / "docs" / "hydra-project.md").read_text()
    shutil.copytree(ROOT / "examples" / "hydra_project", ".", dirs_exist_ok=True)
    assert Path("conf/config.yaml").read_text() in page
    first, *_ = (cli(*shlex.split(line)[1:]) for line in re.search(r"```sh\n(.*?)```", page, re.S)[1].splitlines())
    assert "conf/config.yaml is the primary config" in first and "same names: conf/optimizer/adamw.yaml" in first
    config = config_of("runs/mlp-64")
    assert config["optimizer"] == {"_target_": "torch.optim.AdamW", "_partial_": True, "lr": 0.02, "weight_decay": 0}
    assert (config["model"]["width"], config["engine"]["name"], config["trainer"]["max_epochs"]) == (64, "fsdp2", 20)
    assert summary("runs/mlp-64")["best"]["value"] > 0.95 and summary("runs/mlp-32")["step"] == 100


@pytest.mark.parametrize(
    "flags",
    [["--config-dir=own"], ["--config-path", "own", "-cn", "config.yaml"], ["hydra.searchpath=[file://own]"]],
)
def test_the_users_files_win_however_the_folder_is_named(flags):
    write("own/model/cnn.yaml", "_target_: my.Net\n")
    write("own/config.yaml", "defaults:\n  - model: cnn\n  - override optimizer: sgd\nseed: 7\n")
    config = composed(*flags, "optimizer.lr=3")
    assert (config["model"], config["seed"], config["engine"]["name"]) == ({"_target_": "my.Net"}, 7, "fsdp2")
    assert (config["optimizer"]["_target_"], config["optimizer"]["lr"]) == ("torch.optim.SGD", 3)


def test_a_primary_config_may_build_on_the_shipped_one_or_be_a_copy_of_it():
    write("own/mine.yaml", "defaults:\n  - config\n  - _self_\nseed: 7\n")
    assert composed("--config-dir", "own", "--config-name", "mine")["seed"] == 7
    shutil.copytree(ROOT / "conf", "copy")
    assert composed("--config-path", Path("copy").resolve(), "engine=ddp") == composed("engine=ddp")


@pytest.mark.parametrize(
    "content",
    [
        EXPERIMENT.encode("utf-8-sig"),
        EXPERIMENT.replace("\n", "\r\n").encode("utf-16"),
        EXPERIMENT.replace("\n", "\r").encode(),
        f"---\n{EXPERIMENT}---\n".encode(),
        f"%YAML 1.1\n# {'long ' * 200}\n# @author A. N. Other\n\n--- {EXPERIMENT}...\n\x1a".encode(),
    ],
)
def test_yaml_as_editors_save_it(content):
    write("a.yaml", content)
    file = yaml_files.read(Path("a.yaml"))
    assert (file.content, file.package) == (yaml.safe_load(EXPERIMENT), "_global_")
    write("a.yaml", "a: 1\nb: Crème".encode("cp1252"))
    with pytest.raises(Refusal, match=r"a\.yaml, line 2: not valid utf-8"):
        yaml_files.read(Path("a.yaml"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a:\n\tb: 1\n", "line 2.*Use spaces"),
        ("a:\n\xa0 b: 1\n", "line 2: an invisible character or a no-break space"),
        ("a: 1\na: 2\n", "line 2.*duplicate key"),
        ("a: 1\n---\nb: 2\n", "line 2.*single document"),
        ("seed:1\n", "a space after the colon"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested more than"),
        ("a: &a [*a]\n", "a.yaml"),
        ("a: \x00\x01", "a.yaml"),
    ],
    ids=range(8),
)
def test_broken_yaml_is_refused_with_its_line(content, cause):
    write("a.yaml", content)
    with pytest.raises(Refusal, match=cause):
        yaml_files.read(Path("a.yaml"))


def test_an_experiment_needs_no_header_and_a_forgotten_folder_is_named():
    write("conf/experiment/mine.yml", EXPERIMENT.partition("\n")[2])
    config = composed("--config-dir", "conf", "+experiment=mine", "extra.other=1")
    assert config["extra"] == {"name": "Crème brûlée", "other": 1} and "momentum" in config["optimizer"]
    assert "add --config-dir conf" in refused("train", "+experiment=mine")
    write("conf/optimizer/adamw.yaml", "_target_: torch.optim.SGD\n")
    assert "and not conf/optimizer/adamw.yaml" in cli("plan", "+experiment=cnn_digits")


@pytest.mark.parametrize(
    ("override", "cure"),
    [
        ("lr=0.1", "Use optimizer.lr."),
        ("max_steps=3", "Use trainer.max_steps."),
        ("trainer.accumulate_grad_batches=2", "trainer.micro_batch_size"),
        ("+trainer.max_grad_norm=1", "Use trainer.clip_norm."),
        ("engine.reshard_after_forward=false", "Use engine.sharding"),
        ("+data.num_workers=2", "Use loader.workers."),
        ("+paths.runs=here", "go under extra, as extra.paths"),
    ],
)
def test_a_key_from_elsewhere_gets_a_pointer(override, cure):
    assert cure in refused("train", *TOY, override)


class Wrapper(torch.nn.Module):
    def __init__(self, inner, dropout=0.0):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens)


class Other(Wrapper):
    def __init__(self, inner, dropout=0.0, depth=1):
        super().__init__(inner)


def inner(width=1):
    return toys.Lm()


def other_inner(width=2):
    return toys.Lm()


def test_another_target_does_not_inherit_arguments_unless_the_run_began_so():
    model = f"{{_target_: {__name__}.Wrapper, dropout: 0.5, inner: {{_target_: {__name__}.inner, width: 9}}}}"
    write("own/experiment/mine.yaml", f"defaults: [toy]\nmodel: {model}\n")
    mine = ["train", *TOY[:2], "--config-dir", "own", "+experiment=mine", *QUICK]
    swapped = [f"model._target_={__name__}.Other", f"model.inner._target_={__name__}.other_inner", "model.depth=3"]
    output = cli(*mine, *swapped, "hydra.run.dir=new")
    expected = {"_target_": f"{__name__}.Other", "inner": {"_target_": f"{__name__}.other_inner"}, "depth": 3}
    assert config_of("new")["model"] == expected and "another choice: model.dropout" in output

    cli(*mine, *swapped, "model.dropout=0.5", "hydra.run.dir=old")  # what inheriting it had given
    cli(*mine, *swapped, "hydra.run.dir=old", "resume=auto", "trainer.max_steps=2")
    assert config_of("old")["model"] == expected | {"dropout": 0.5}


class OwnTask:
    def __init__(self, label_smoothing=0.25):
        Path("smoothing").write_text(str(label_smoothing))

    def loss(self, model, batch):
        return model(batch[0]).square().mean()


def test_a_task_keeps_its_own_defaults():
    train("run", *QUICK, f"task._target_={__name__}.OwnTask")
    assert Path("smoothing").read_text() == "0.25"
