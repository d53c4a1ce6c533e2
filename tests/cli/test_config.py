import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from harness import Refusal
from harness.cli import settings
from harness.cli.hydra_values import quoted
from harness.cli.stored import _with_all_of_new_data
from harness.distributed.launch.run import backend
from tests.running import ROOT, TOY, cli, refused, summary, train


@pytest.mark.usually(
    "trainer.bach_size=3-*",
    "trainr.batch_size=3-*",
    "engine.sharding=ful-*",
    "trainer.batch_size=2.5-*",
    "optimizer.lr=-1-*",
    "+optimizer.momentun=1-*",
    "resume=nowhere-*",
    "model._target_=tests.toys.Lmm-*",
    "+model.widht=3-*",
    "+data.rooot=x-*",
    "engine.sharding=hybrid engine.shard_size=3-*",
    "trainer.monitor=val/los-*",
    "trainer.batch_size=(-*",
)
@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("trainer.bach_size=3", "trainer.bach_size is not a setting. Did you mean trainer.batch_size?"),
        ("+trainer.bach_size=3", "Did you mean trainer.batch_size?"),
        ("trainr.batch_size=3", "Did you mean trainer.batch_size?"),
        ("engine=fsdp3", "no engine called fsdp3. Did you mean fsdp"),
        ("engine.sharding=ful", "Did you mean full?"),
        ("trainer.batch_size=0", "must be at least 1"),
        ("trainer.batch_size=2.5", "must be a whole number"),
        ("trainer.shuffle=maybe", "true or false"),
        ("optimizer.lr=-1", "optimizer.lr must be a number, at least 0"),
        ("optimizer.betas=[2,2]", "beta"),
        ("+optimizer.momentun=1", "not an argument of torch.optim.AdamW"),
        ("launch.device=cuda", "no GPU"),
        ("resume=nowhere", "no checkpoint or run folder at nowhere"),
        ("init.weights=nowhere.pt", "no such file"),
        ("model._target_=tests.toys.Lmm", "tests.toys has no Lmm. Did you mean Lm?"),
        ("model._target_=nowhere.Net", "there is no module nowhere"),
        ("+model.widht=3", "Did you mean width?"),
        ("model._target_=tests.toys.Faulty", "needs the argument how"),
        ("+data.rooot=x", "data.rooot would have no effect"),
        ("engine=ddp engine.cpu_offload=true", "Use engine=fsdp2 or engine=fsdp1 or engine=fairscale"),
        ("engine.sharding=hybrid engine.shard_size=3", "engine.shard_size"),
        ("trainer.freeze=[blocs]", "Did you mean blocks?"),
        ("trainer.monitor=val/los", "Did you mean val/loss?"),
        ("engine=fsdp1,fsdp2", "--multirun"),
        ("trainer.batch_size=(", "KEY=VALUE"),
    ],
)
def test_bad_config_is_refused_once(overrides, cause):
    assert cause in refused("train", *TOY, *overrides.split())


def test_other_refusals():
    assert "Did you mean cnn_digits?" in refused("train", "+experiment=cnn_digit")
    assert "data.root is not set" in refused("train", "model=cnn", "data=image_folder")
    assert "Did you mean resnet18?" in refused(
        "train", "experiment=cnn_digits", "model=torchvision", "model.name=resnt18"
    )
    assert "checkpoint=PATH" in refused("eval")
    assert "no checkpoint" in refused("eval", "checkpoint=nowhere")
    assert "Did you mean train?" in refused("trian")
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/broken.yaml").write_text("trainer: [1\n")
    assert "broken.yaml" in refused("train", "--config-dir", "mine", "+experiment=broken")


def test_options_with_no_effect_are_reported():
    idle = [
        "engine.flatten_parameters=true",
        "engine.scaler=fairscale",
        "precision.tf32=true",
        "precision.init_scale=2",
    ]
    output = train("run", *idle, "precision=bf16", "precision.emulate=true")
    assert output.count("no effect") == 4 and "emulated" in output and "Warning" not in output


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([], 0, "cnn_digits"),
        (["--help"], 0, "resume=auto"),
        (["+experiment=gpt_bytes", "--cfg", "job"], 0, "batch_size: 16"),
        (["+experiment=gpt_bytes", "trainer.batch_size=0"], 2, "at least 1"),
    ],
)
def test_help_and_config_errors_do_not_import_torch(arguments, status, text):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train.py", *arguments], capture_output=True, text=True
    )
    assert done.returncode == status and text in done.stdout + done.stderr
    assert " torch\n" not in done.stderr and " hydra\n" in done.stderr


@given(st.text("a /=,'\"\\[]é:", min_size=1))
def test_quoting_survives_hydras_grammar(text):
    assert OverridesParser.create().parse_override(f"key={quoted(text)}").value() == text


def test_awkward_paths_need_no_quoting():
    train("my runs/lr=0.1,a")
    cli("eval", "checkpoint=my runs/lr=0.1,a", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("my runs/lr=0.1,a")["metrics"]


def test_cuda_gets_gloo_only_for_offload():
    assert [backend("cuda", offloads) for offloads in (False, True)] == ["nccl", "cuda:nccl,cpu:gloo"]


def test_eval_takes_all_of_new_data_of_every_kind_that_holds_some_out():
    for path in (ROOT / "conf/data").glob("*.yaml"):
        settings = yaml.safe_load(path.read_text())
        if "val_fraction" in settings and (key := next(filter(settings.__contains__, ["path", "root"]), None)):
            given = {"data": path.stem, f"data.{key}": "new"}
            assert _with_all_of_new_data([], given, {}) == ["data.val_fraction=1"], path.stem


def test_every_kind_of_data_can_go_without_validation():
    for path in (ROOT / "conf/data").glob("*.yaml"):
        config = {"data": yaml.safe_load(path.read_text()) | {"val": None}}
        assert settings._refuse_unused_data_keys(config) is None
        with pytest.raises(Refusal, match="data.mistyped would have no effect"):
            settings._refuse_unused_data_keys({"data": config["data"] | {"mistyped": 1}})


def test_a_resume_with_no_checkpoint_and_no_config_names_the_checkpoint():
    Path("empty").mkdir()
    assert "empty holds no checkpoint" in refused("train", "resume=empty")
