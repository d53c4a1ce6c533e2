"""What released programs, configs and run folders rely on. Nothing may leave these lists."""

import dataclasses
import inspect
import re
import shutil
from pathlib import Path

import pytest
import torch

import harness
from harness.config.targets import locate
from harness.tasks.causal_lm import CausalLM
from tests.running import ROOT, TOY, cli, stored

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
    "harness.callbacks.histograms.Histograms",
    "harness.callbacks.sample_grid.SampleGrid",
    "harness.data.coco.coco",
    "harness.data.tagged_text.tagged_text",
    "harness.data.squad.squad",
    "harness.data.audio_table.audio_table",
    "harness.models.hf.token_classifier",
    "harness.models.hf.question_answering",
    "harness.models.hf.speech",
    "harness.tasks.token_classification.TokenClassification",
    "harness.tasks.question_answering.QuestionAnswering",
    "harness.tasks.speech.Speech",
    "harness.data.mask_folder.mask_folder",
    "harness.models.generative.Denoiser",
    "harness.models.generative.GAN",
    "harness.models.hf.detector",
    "harness.models.hf.segmenter",
    "harness.models.torchvision_zoo.detector",
    "harness.models.torchvision_zoo.segmenter",
    "harness.optim.sam.SAM",
    "harness.tasks.detection.Detection",
    "harness.tasks.generative.Diffusion",
    "harness.tasks.generative.Adversarial",
]
EXPORTS = ["launch", "Trainer", "main", "Mixture", "heartbeat", "HarnessError", "Refusal", "Stopped", "all_gather"]
EXPORTS += ["token_losses"]
EXPORTS += ["current_step", "frozen", "EMATeacher", "Task", "Callback", "Logger", "RunInfo", "StepStats"]
TRAINER_MEMBERS = ["fit", "batches", "step", "validate", "predict", "run", "evaluating", "weight_norms", "save", "load"]
TRAINER_MEMBERS += ["gradient_norms", "state_dict", "close", "log", "log_text", "log_image", "request_save", "lr"]
TRAINER_MEMBERS += [
    "request_stop",
    "tokens",
    "steps",
    "epochs",
    "metrics",
    "should_stop",
    "config",
    "task",
    "model",
    "train_data",
]
STEP_STATS = ["loss", "parts", "grad_norm", "loss_scale", "skipped", "samples", "count"]
HOOKS = ["on_train_start", "on_epoch_start", "on_before_update", "on_step_end", "on_validation_end"]
HOOKS += ["on_checkpoint_saved", "on_train_end"]
RUN_INFO = ["id", "name", "folder", "config", "sweep", "swept", "monitor", "step", "is_new"]
# Each with the arguments that it began with. More may follow them.
CALLS = {
    "launch": "function args logs options",
    "heartbeat": "",
    "Trainer": "model task optimizer folder save_on_stop",
    "Trainer.batches": "self dataset collate",
    "Trainer.step": "self batch samples loss count",
    "Trainer.validate": "self dataset collate name",
    "Trainer.save": "self folder",
    "Trainer.load": "self path missing_ok which",
    "Trainer.state_dict": "self",
    "Trainer.fit": "self train val collate val_sets test",
    "Trainer.evaluating": "self ema",
    "Trainer.run": "self function",
    "Trainer.log": "self values",
    "Trainer.log_text": "self tag text",
    "Trainer.log_image": "self tag image",
    "frozen": "model weights dtype",
    "Mixture": "sources weights",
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
    assert set(EXPORTS) <= set(harness.__all__) and all(getattr(harness, name) for name in EXPORTS)
    assert [name for name in TRAINER_MEMBERS if not hasattr(harness.Trainer, name)] == []
    assert [name for name in STEP_STATS if not hasattr(harness.StepStats, name)] == []
    assert [name for name in HOOKS if not hasattr(harness.Callback, name)] == []
    assert set(RUN_INFO) <= {field.name for field in dataclasses.fields(harness.RunInfo)}
    assert str(harness.Refusal("one sentence")) == "one sentence" and issubclass(harness.Refusal, harness.HarnessError)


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


def test_a_tasks_parameter_that_a_checkpoint_lacks_starts_anew_and_trains():
    shutil.copytree(Path(__file__).parent / "checkpoint" / "format-1", "old")
    job = ["train", *TOY, "hydra.run.dir=old", "resume=auto", f"task._target_={__name__}.WithTemperature"]
    assert "no values for task.temperature" in cli(*job, "trainer.max_steps=3")
    assert stored("old")["task"]["temperature"] == pytest.approx(2 - 0.01)  # Adam's first step is as large as its rate
