"""What released programs, configs and run folders rely on. Nothing may leave these lists."""

import inspect
import re
import shutil
from pathlib import Path

import pytest
import torch

import harness
from harness.config.targets import locate
from harness.tasks.causal_lm import CausalLM
from tests.running import ROOT, TOY, cli, stored, summary

TARGETS = [
    "harness.cli.sweeps.Announce",
    "harness.data.builtin.RandomTokens",
    "harness.data.builtin.digits",
    "harness.data.image_folder.image_folder",
    "harness.data.published.cifar10",
    "harness.data.published.fashion_mnist",
    "harness.data.text.python_manual",
    "harness.data.text.text",
    "harness.data.text_table.text_table",
    "harness.models.cnn.CNN",
    "harness.models.gpt.GPT",
    "harness.models.hf.causal_lm",
    "harness.models.hf.classifier",
    "harness.models.resnet.ResNet",
    "harness.models.torchvision_zoo.build",
    "harness.models.vit.ViT",
    "harness.tasks.causal_lm.CausalLM",
    "harness.tasks.classification.Classification",
    "harness.callbacks.mean_loss.MeanLoss",
    "harness.callbacks.norms.Norms",
    "harness.callbacks.stop_at.StopAt",
    "harness.optim.muon.Muon",
    "harness.models.fcn.FCN",
    "harness.models.cnn.MirroredCNN",
    "harness.data.chat.chat",
    "harness.data.text_pairs.text_pairs",
    "harness.data.image_shards.image_table",
    "harness.data.image_shards.webdataset",
    "harness.data.mixture.mixture",
    "harness.models.hf.image_classifier",
    "harness.models.hf.seq2seq",
    "harness.models.timm_zoo.build",
    "harness.tasks.dpo.DPO",
    "harness.tasks.seq2seq.Seq2Seq",
    "harness.tasks.distillation.Distillation",
    "harness.tasks.multilabel.MultiLabel",
    "harness.tasks.regression.Regression",
    "harness.tasks.segmentation.Segmentation",
    "harness.reporting.loggers.mlflow.MLflow",
    "harness.reporting.loggers.tensorboard.TensorBoard",
    "harness.reporting.loggers.wandb.WandB",
]
# Each with the arguments that it began with. More may follow them.
CALLS = {
    "launch": "function args logs options",
    "heartbeat": "",
    "Trainer": "model task optimizer",
    "Trainer.batches": "self dataset collate",
    "Trainer.step": "self batch samples",
    "Trainer.validate": "self dataset collate",
    "Trainer.save": "self folder",
    "Trainer.load": "self path missing_ok",
    "Trainer.state_dict": "self",
}


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_imports(target):
    assert locate(target, "config").__name__ == target.rpartition(".")[2]


def test_every_target_of_the_shipped_configs_is_listed():
    texts = [path.read_text() for path in (ROOT / "conf").rglob("*.yaml")]
    assert set(re.findall(r"_target_: (harness[\w.]+)", "\n".join(texts))) <= set(TARGETS)


def test_the_api_keeps_its_names_and_arguments():
    for name, arguments in CALLS.items():
        found = list(inspect.signature(locate(f"harness.{name}", "api")).parameters)
        assert found[: len(arguments.split())] == arguments.split()
    assert all(getattr(harness, name) for name in harness.__all__)
    assert str(harness.Refusal("one sentence")) == "one sentence" and issubclass(harness.Refusal, harness.HarnessError)


def test_a_sweep_of_the_first_release_keeps_its_folders():
    """The hash is the one that 46da569 gave this job."""
    cli("train", *TOY, "-m", "seed=0,1", "hydra.sweep.dir=sweep", "resume=auto")
    assert summary("sweep/seed-0_fbc3e04b2e")["status"] == "finished"


def test_a_run_of_the_first_release_takes_the_new_settings():
    shutil.copytree(Path(__file__).parent / "checkpoint" / "format-1", "old")
    output = cli("train", *TOY, "hydra.run.dir=old", "resume=auto", "+callbacks=mean_loss")
    assert "no state for callbacks.mean_loss" in output and "loggers" not in output and "every_minutes" not in output


class WithTemperature(CausalLM):
    def __init__(self, label_smoothing):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(2.0))

    def loss(self, model, batch):
        return super().loss(model, batch) * self.temperature


def test_a_tasks_parameter_stays_untrained_in_a_run_of_the_first_release():
    shutil.copytree(Path(__file__).parent / "checkpoint" / "format-1", "old")
    job = ["train", *TOY, "hydra.run.dir=old", "resume=auto", f"task._target_={__name__}.WithTemperature"]
    assert "task.temperature still do NOT" in cli(*job, "trainer.max_steps=3")
    cli(*job, "trainer.max_steps=4")
    assert stored("old")["task"]["temperature"] == 2
