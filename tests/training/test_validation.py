import itertools

import pytest
import torch
import torch.nn.functional as F

from harness import Trainer
from harness.config.schema import TrainerConfig
from harness.training.state.progress import Progress
from tests import reference, toys
from tests.running import ENGINES, SHARDED, assert_close, cli, engine_flags, logged, on_ranks, stored, summary, train

CNN = ["task=classification", "model._target_=tests.toys.Cnn", "+model.dropout=0.3", "trainer.batch_size=7"]
CNN += ["data.train._target_=tests.toys.Images", "+data.train.noise=0.1", "data.val._target_=tests.toys.Images"]


@pytest.mark.parametrize("engine", ENGINES)
def test_each_sample_counts_once_however_they_fall(engine):
    """3 ranks get 3, 2 and 2 batches; then 1, 1 and 0; then 3, 2 and 0 from their own streams."""
    model = reference.fresh(toys.Lm)
    reference.start_weights(model)
    datasets = [toys.Tokens(13), toys.Tokens(3), toys.Stream(9, counts=[5, 4, 0]), toys.Stream(7)]

    def run():
        settings = {"engine": ENGINES[engine], "init": {"weights": "start.safetensors"}}
        job = Trainer(toys.Lm, "causal_lm", trainer={"val_batch_size": 2}, **settings)
        return [job.validate(dataset) for dataset in datasets]

    results = on_ranks(3, run)
    assert results[0] == results[1] == results[2]
    for metrics, length in zip(results[0], (13, 3, 9, 7), strict=True):
        data = toys.Tokens(length)
        loss = reference.mean_loss(model, list(data))
        assert metrics["val/samples"] == length and metrics["val/tokens"] == (data.labels != -100).sum()
        assert (metrics["val/loss"], metrics["val/perplexity"]) == pytest.approx((loss.item(), loss.exp().item()))


@pytest.mark.usually("fairscale-flat")
@pytest.mark.parametrize("engine", ENGINES)
def test_eval_and_plain_pytorch_give_the_logged_number(engine):
    """With BatchNorm statistics that differ by rank, and at another resolution than training's."""
    train("run", *CNN, *engine_flags(engine), "+data.val.size=9", "+model.num_classes=8")
    metrics = summary("run")["metrics"]
    cli("eval", "checkpoint=run", "hydra.run.dir=again")
    cli("eval", "checkpoint=run", "hydra.run.dir=elsewhere", "engine=ddp", "launch.nproc=3")
    assert summary("again")["metrics"] == metrics
    assert summary("elsewhere")["metrics"] == pytest.approx(metrics, abs=1e-6)

    model, data = toys.Cnn(8).eval(), toys.Images(9, size=9, seed=1)
    model.load_state_dict(stored("run")["model"])
    logits, labels = model(data.images), torch.tensor(data.targets)
    assert metrics["val/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-6)
    assert metrics["val/accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())
    assert metrics["val/top5_accuracy"] == pytest.approx((logits.topk(5).indices == labels[:, None]).sum().item() / 9)


@pytest.mark.usually("fsdp2")
@pytest.mark.parametrize("engine", ENGINES)
def test_validating_and_saving_do_not_change_the_run(engine):
    settings = [*CNN, *engine_flags(engine), "trainer.ema_decay=0.5", "precision=bf16"]
    train("seldom", *settings, "trainer.val_every=100", "log.pictures=false")
    train("often", *settings, "trainer.val_every=1", "checkpoint.every=1")
    assert logged("often", "train/loss") == logged("seldom", "train/loss")
    for part in ("model", "optimizer", "ema"):
        assert_close(stored("often")[part], stored("seldom")[part], 0)


@pytest.mark.usually("fairscale-flat-full", "fsdp1-flat-grad_op", "fsdp2-full")
@pytest.mark.parametrize("sharding", ["full", "grad_op"])
@pytest.mark.parametrize("engine", SHARDED)
def test_a_save_or_load_after_a_forward_with_no_backward(engine, sharding):
    def run():
        job = Trainer(toys.Lm, "causal_lm", engine=ENGINES[engine] | {"sharding": sharding}, trainer={"batch_size": 4})
        batches = job.batches(toys.Tokens())
        job.step(next(batches))
        first, weights = job.validate(toys.Tokens(5)), job.state_dict()
        path = job.save("saved")
        for batch in itertools.islice(batches, 2):
            job.step(batch)
        moved = job.validate(toys.Tokens(5))
        job.load(path)
        return first, moved, job.validate(toys.Tokens(5)), weights, path

    first, moved, loaded, weights, path = on_ranks(2, run)[0]
    assert first == loaded != moved
    assert_close(stored(path)["model"], weights, 0)


def test_the_best_is_kept_and_early_stopping_ends_the_run():
    worse = ["trainer.monitor=val/loss", "trainer.monitor_mode=max", "trainer.val_every=2", "trainer.max_steps=50"]
    output = train("run", *worse, "trainer.patience=3", "checkpoint.every=1", "checkpoint.keep=1", "launch.nproc=3")
    assert "stopped early" in output and (summary("run")["status"], summary("run")["step"]) == ("finished", 8)
    cli("eval", "checkpoint=run", "which=best", "hydra.run.dir=best")
    assert (2, pytest.approx(summary("best")["metrics"]["val/loss"])) == logged("run", "val/loss")[0]
    assert "step-00000002" in summary("best")["checkpoint"]


def test_the_moving_average_matches_a_plain_one():
    model = reference.fresh(toys.Lm)
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def update():
        average.update({name: 0.8 * average[name] + 0.2 * tensor for name, tensor in model.state_dict().items()})

    train("run", f"init.weights={reference.start_weights(model)}", "trainer.shuffle=false", "trainer.ema_decay=0.8")
    reference.train(model, reference.in_order(toys.Tokens(), 5), 6, reference.adamw, after_step=update)
    cli("export", "run", "average.pt", "--ema")
    assert_close(torch.load("average.pt"), average)
    cli("eval", "checkpoint=run", "hydra.run.dir=again")
    model.load_state_dict(average)
    expected = reference.mean_loss(model, list(toys.Tokens(9, 1))).item()
    assert summary("run")["metrics"]["val/loss"] == pytest.approx(expected) == summary("again")["metrics"]["val/loss"]


def test_a_validation_whose_loss_is_nan_is_never_the_best():
    progress = Progress(monitor="val/accuracy", mode="max")
    for loss, accuracy in ((2.0, 0.2), (float("nan"), 0.4)):
        progress.step += 1
        progress.record_validation({"val/loss": loss, "val/accuracy": accuracy}, TrainerConfig(), is_extra=False)
    assert (progress.best_step, progress.best_value) == (1, 0.2)
