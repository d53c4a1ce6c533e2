"""The shipped image generators, validation with no loss, and a callback's metric as the monitor."""

import copy

import numpy as np
import pytest
import scipy.linalg
import torch

from harness.optim.sam import SAM
from harness.tasks.generative import ImageGenerator
from tests import reference
from tests.reporting.test_tensorboard import events
from tests.running import TOY, assert_close, cli, engine_flags, logged, refused, resume, stored, summary, train


def test_the_frechet_distance_is_the_textbooks():
    torch.manual_seed(0)
    real, generated = torch.randn(300, 1, 8, 8), torch.randn(300, 1, 8, 8).cumsum(-1) + 0.3
    task = ImageGenerator()
    task.sample = lambda model, count: generated
    first, second = (images.flatten(1).double().numpy() for images in (real, generated))
    a, b = np.cov(first.T, bias=True), np.cov(second.T, bias=True)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert float(task.summarize(task.evaluate(None, real), 300)["frechet_distance"]) == pytest.approx(expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("engine", ["fsdp2", "fairscale"])
@pytest.mark.parametrize("name", ["digit_gan", "digit_diffusion"])
def test_a_generator_resumes_exactly_and_evaluates_to_its_logged_number(name, engine, precision):
    flags = [
        f"+experiment={name}",
        *engine_flags(engine),
        f"precision={precision}",
        "model.width=8",
        "scheduler=constant",
    ]
    flags += ["trainer.max_val_samples=9", "trainer.val_every=2"]
    cli("train", *flags, "trainer.max_steps=4", "hydra.run.dir=whole")
    cli("train", *flags, "trainer.max_steps=2", "hydra.run.dir=run")
    resume("run", "trainer.max_steps=4")
    assert_close(stored("run")["model"], stored("whole")["model"], 0)
    assert [image.step for image in events("run").Images("val/generated")] == [2, 4]
    cli("eval", "checkpoint=run", "launch.nproc=1", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == pytest.approx(summary("run")["metrics"], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["digit_gan", "digit_diffusion"])
def test_a_generator_learns_the_digits(name):
    cli("train", f"+experiment={name}", "hydra.run.dir=run")
    assert summary("run")["best"]["value"] < 4  # After 250 steps the GAN still has over 10.


class TrainsOnly:
    """Its loss fails in eval mode, as a detector's does."""

    def loss(self, model, batch):
        assert model.training
        return reference.mean_loss(model, list(zip(*batch, strict=True)))

    def count(self, batch):
        return int((batch[1] >= 0).sum())

    def evaluate(self, model, batch):
        return {"hits": (model(batch[0]).argmax(-1) == batch[1]).sum()}


def test_a_task_validates_without_a_loss():
    output = train("run", f"task._target_={__name__}.TrainsOnly")
    assert "validation has no loss" in output and summary("run")["metrics"].keys() == {"val/hits", "val/samples"}
    resume("run", "trainer.max_steps=8", "trainer.monitor=hits", "trainer.monitor_mode=max")
    assert summary("run")["best"]["metric"] == "val/hits"
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("run")["metrics"]


@pytest.mark.exhaustive
def test_early_stopping_needs_a_monitor():
    assert "Set trainer.monitor" in refused("train", *TOY, f"task._target_={__name__}.TrainsOnly", "trainer.patience=2")


class Fid:
    def on_validation_end(self, trainer, metrics):
        trainer.log({"val/fid": abs(trainer.steps - 4)})


@pytest.mark.parametrize("data", [[], ["~data.val"]], ids=["with data", "without"])
def test_a_callbacks_metric_picks_the_best_checkpoint(data):
    monitor = ["trainer.monitor=fid", "trainer.monitor_mode=min", "trainer.val_every=2"]
    output = train("run", f"+callbacks.fid._target_={__name__}.Fid", *monitor, *data)
    assert ("which=best" in output) == (not data)
    assert logged("run", "val/fid") == [(2, 2), (4, 0), (6, 2)]
    assert (summary("run")["best"]["step"], summary("run")["metrics"]["val/fid"]) == (4, 2)
    if not data:
        assert "val/fid is not computed here" in cli("eval", "checkpoint=run")


def test_notes_on_a_slow_average_and_on_a_limit_that_is_reached():
    output = train("run", "trainer.ema_decay=0.999", "trainer.max_steps=2", "launch.nproc=1")
    assert "the first weights still make up 100% of the moving average" in " ".join(output.split())
    output = cli("train", "resume=run", "hydra.run.dir=run", "trainer.max_epochs=9")
    assert "has reached trainer.max_steps=2 already" in output


def test_sam_has_its_base_optimizers_weight_decay():
    output = cli("train", "+experiment=cnn_digits", "optimizer=sam", "optimizer.base=adamw", "+debug=step")
    assert "weight_decay=0.01" in output


def test_sam_resumes_from_its_state_dict_in_plain_torch():
    def step(optimizer, weight):
        def closure():
            weight.grad = weight.detach().sin()

        closure()
        optimizer.step(closure)

    weight = torch.nn.Parameter(torch.arange(3.0))
    optimizer = SAM([weight], lr=0.1, momentum=0.9)
    step(optimizer, weight)
    resumed_weight = copy.deepcopy(weight)
    resumed = SAM([resumed_weight], lr=0.5, momentum=0.9)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(optimizer, weight), step(resumed, resumed_weight)
    assert torch.equal(weight, resumed_weight)
