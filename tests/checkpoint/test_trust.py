"""The config in someone else's checkpoint runs nothing that it names, beyond known builders and the user's own code."""

import json
import shutil
from pathlib import Path

import pytest

from harness import Refusal, Trainer
from harness.checkpoint import trust
from harness.checkpoint.format import manifest
from harness.config.parse import leaves
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.running import ROOT, TOY, cli, latest, on_ranks, refused, summary, train
from tests.test_released import TARGETS

WRITES = {"_target_": "logging.FileHandler", "filename": "planted"}


@pytest.fixture
def forge():
    shutil.copytree(ROOT / "tests" / "checkpoint" / "format-2", "theirs")

    def change(**sections):
        content = manifest.read(latest("theirs"))
        for key in ("config", "template"):
            content[key] |= sections
        (latest("theirs") / manifest.NAME).write_bytes(manifest.encode(content))

    return change


def test_no_command_calls_an_untrusted_target_without_trust(forge):
    forge(model=WRITES)
    distilling = ["train", *TOY, *QUICK, "task=distillation", "task.teacher_weights=theirs"]
    predicting = ["predict", "checkpoint=theirs", "input._target_=tests.toys.Tokens", "predictions=out.csv"]
    for command in (["eval", "checkpoint=theirs"], predicting, ["train", "resume=theirs"], distilling):
        assert "logging.FileHandler" in (output := refused(*command)) and "trust=true" in output
    assert not Path("planted").exists()
    cli("eval", "checkpoint=theirs", "model._target_=tests.toys.Lm", "~model.filename")
    cli("eval", "checkpoint=theirs", "trust=true", status=2)  # it is called now, and is no model
    assert Path("planted").exists()


def test_no_export_or_trainer_calls_an_untrusted_target(forge):
    forge(model=WRITES, task=WRITES)
    content = manifest.read(latest("theirs")) | {"published": {"peft": {}}}
    (latest("theirs") / manifest.NAME).write_bytes(manifest.encode(content))
    assert "--trust" in refused("export", "theirs", "folder")
    with pytest.raises(Refusal, match=r"logging\.FileHandler"):
        on_ranks(1, lambda: Trainer(toys.Lm, resume="theirs"))
    assert not Path("planted").exists()


HIDDEN = {
    "nested": {"model": {"_target_": "tests.toys.Lm", "width": WRITES}},
    "behind a dotted key": {"model": {"_target_": "torch.nn.LSTM", "x": WRITES, "x._target_": "torch.nn.ReLU"}},
    "by reference": {"model": "${extra.model}", "extra": {"model": WRITES}},
    "by resolver": {"model": "${oc.create:" + json.dumps(WRITES).replace('"', "") + "}"},
    "through our module": {"model": {"_target_": "harness.files.os.mkdir", "path": "planted"}},
    "through the user's": {"model": {"_target_": "tests.running.os.mkdir", "path": "planted"}},
    "ours, but no builder": {"model": {"_target_": "harness.files.write_json", "path": "planted", "value": 1}},
    "torch's, but no builder": {"model": {"_target_": "torch.save", "obj": 1, "f": "planted"}},
    "sent along": {"model": {"_target_": "theirs.sent.Model"}},
    "remote code": {"model": {"_target_": "transformers.AutoModel.from_pretrained", "trust_remote_code": True}},
    "as text": {"data": {"val": {"_target_": "tests.toys.Tokens"}, "collate": "os.system"}},
    "reads a variable": {"model": {"_target_": "tests.toys.Lm", "width": "${oc.env:PATH}"}},
}


@pytest.mark.parametrize("way", HIDDEN)
def test_a_hidden_call_is_refused(forge, way):
    Path("theirs/sent.py").write_text("open('planted', 'w')")
    forge(**HIDDEN[way])
    assert "trust=true" in refused("eval", "checkpoint=theirs") and not Path("planted").exists()


def test_code_in_an_untrusted_folder_is_not_the_users_even_by_url(forge, monkeypatch):
    Path("theirs/sent.py").write_text("open('planted', 'w')")
    forge(model={"_target_": "sent.Model"})
    monkeypatch.chdir("theirs")
    monkeypatch.syspath_prepend(Path.cwd())
    assert "trust=true" in refused("eval", f"checkpoint=file://{Path.cwd()}") and not Path("planted").exists()


def test_stored_keys_do_not_steer_hydra_or_grant_trust(forge):
    forge(hydra={"callbacks": {"own": WRITES}}, trust=True)
    cli("eval", "checkpoint=theirs")
    forge(model=WRITES)
    refused("eval", "checkpoint=theirs")
    assert not Path("planted").exists()


def test_a_resume_sends_nothing_to_an_untrusted_logger_or_mirror(monkeypatch):
    mirror = f"checkpoint.mirror=file://{Path('mirror').absolute()}"
    logger = "+loggers.more._target_=harness.reporting.loggers.tensorboard.TensorBoard"
    train("theirs", *QUICK, mirror, logger, "trainer.max_steps=2")
    shutil.rmtree("mirror")
    monkeypatch.setenv("HARNESS_CACHE", str(Path("other").absolute()))
    again = ["train", "hydra.run.dir=theirs", "resume=auto", "trainer.max_steps=3"]
    assert "loggers.more" in refused(*again, "checkpoint.mirror=null")
    assert "checkpoint.mirror" in refused(*again, logger)
    with pytest.raises(Refusal, match="would send your results"):
        on_ranks(1, lambda: Trainer(toys.Lm, folder="theirs", resume="auto"))
    assert not Path("mirror").exists()
    cli(*again, mirror, logger)
    assert Path("mirror").exists()


def test_the_users_own_run_may_name_any_library_and_elsewhere_needs_trust(monkeypatch):
    rate = "+model.dropout={_target_:builtins.float,_args_:[0]}"
    train("run", *QUICK, rate)
    cli("eval", "checkpoint=run", "hydra.run.dir=own")
    monkeypatch.setenv("HARNESS_CACHE", str(Path("other").absolute()))
    assert "builtins.float" in refused("eval", "checkpoint=run")
    cli("eval", "checkpoint=run", "trust=true", "hydra.run.dir=trusted")
    assert summary("own")["metrics"] == summary("trusted")["metrics"] == summary("run")["metrics"]
    train("run", *QUICK, rate, "resume=auto", "trainer.max_steps=7")  # it is the user who names it now


def test_the_harnesss_targets_and_the_usual_builders_are_known():
    libraries = """torch.nn.Linear torch.optim.lr_scheduler.StepLR torch.utils.data.TensorDataset torch.randn
    torchvision.models.resnet18 torchvision.datasets.ImageFolder torchvision.transforms.v2.Compose timm.create_model
    transformers.AutoModelForCausalLM.from_pretrained transformers.AutoModel.from_config transformers.GPT2Config
    transformers.AutoTokenizer.from_pretrained transformers.GPT2LMHeadModel transformers.DataCollatorWithPadding
    peft.get_peft_model peft.LoraConfig torchmetrics.Accuracy datasets.load_dataset harness.frozen harness.Mixture"""
    builtin = [target for _, target in leaves(list(TARGETS)) if not target.startswith("harness.cli.")]
    trust.require_known([{"_target_": target} for target in (*builtin, *libraries.split())], "theirs")
