"""The Python API does what the commands do, and honours or refuses what it is given."""

import itertools
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from harness import HarnessError, Refusal, Stopped, Trainer
from tests import reference, toys
from tests.checkpoint.test_resume import assert_same_run
from tests.reporting.test_tensorboard import events
from tests.running import ENGINES, assert_close, cli, logged, on_ranks, steps_saved, stored, summary, train

ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
TOY_SETTINGS = {"batch_size": 5, "max_steps": 6, "log_every": 1}


def toy(trainer=None, **settings):
    return Trainer(toys.Lm, "causal_lm", ADAMW, trainer=TOY_SETTINGS | (trainer or {}), **settings)


def test_fit_is_the_train_command():
    train("command", "scheduler=cosine", "+model.dropout=0.2", "trainer.max_steps=null", "trainer.max_epochs=2")

    def fit(**more):
        settings = {"trainer": TOY_SETTINGS | {"max_steps": None, "max_epochs": 2}, "scheduler": "cosine"}
        job = Trainer(partial(toys.Lm, dropout=0.2), "causal_lm", ADAMW, **settings, **more)
        return job.fit(toys.Tokens(), toys.Tokens(9, 1))

    results = on_ranks(2, lambda: fit(folder="api", checkpoint={"every": 3, "keep": 9}))
    assert_same_run("api", "command")
    assert results[0]["metrics"] == results[1]["metrics"] == summary("command")["metrics"]
    assert summary("api")["status"] == "finished" and list(Path("api/tensorboard").iterdir())
    on_ranks(2, lambda: fit(folder="resumed", resume=Path("api/checkpoints/step-00000003")))
    assert_same_run("resumed", "command")
    with pytest.raises(Refusal, match="holds another run's checkpoints"):
        on_ranks(2, lambda: fit(folder="api"))
    assert on_ranks(2, fit)[1]["metrics"] == results[0]["metrics"]


def test_a_trainer_made_of_specs_can_be_evaluated_by_the_command():
    data = {split: {"_target_": "tests.toys.Images", "seed": seed} for seed, split in enumerate(("train", "val"))}
    model = {"_target_": "tests.toys.Cnn", "num_classes": "auto"}
    on_ranks(2, lambda: Trainer(model, data=data, trainer={"batch_size": 8}, folder="run").fit())
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("run")["metrics"] and summary("eval")["classes"] == toys.Images.classes


class Witness:
    def __init__(self):
        self.rows, self.hooks = [], []

    def log_metrics(self, metrics, step):
        self.rows.append((step, dict(metrics)))

    def on_train_start(self, trainer):
        self.hooks.append("start")

    def on_step_end(self, trainer, stats):
        if trainer.steps == 4 and trainer.rank == 1:
            trainer.request_save()
            trainer.request_stop()

    def on_validation_end(self, trainer, metrics):
        self.hooks.append("validation")

    def on_train_end(self, trainer):
        Path(f"hooks-{trainer.rank}").write_text(" ".join(self.hooks))


def test_a_loop_of_ones_own_has_callbacks_loggers_and_a_folder():
    def run():
        witness = Witness()
        job = toy({"log_every": 2}, callbacks=[witness], loggers={"mine": witness}, folder="run")
        job.log({"mine/early": torch.tensor(7)})
        batches, losses = job.batches(toys.Tokens()), []
        while not job.should_stop:
            losses.append(job.step(next(batches)).loss)
        return losses, job.validate(toys.Tokens(9, 1)), witness.rows

    (losses, metrics, rows), (_, _, others) = on_ranks(2, run)
    assert logged("run", "train/loss") == [(2, losses[1]), (4, losses[3])] and logged("run", "mine/early") == [(0, 7)]
    assert (4, metrics) in rows and not others and steps_saved("run") == [4]
    assert (summary("run")["status"], summary("run")["metrics"]) == ("finished", metrics)
    assert Path("hooks-0").read_text() == Path("hooks-1").read_text() == "start validation"


@pytest.mark.parametrize("engine", ENGINES)
def test_an_inline_loss_on_ones_own_micro_batched_batch(engine):
    """The ranks have 5 and 1 samples, and the loss calls the model twice."""
    model, inputs = reference.fresh(toys.Lm), toys.Tokens(6).inputs
    settings = {"engine": ENGINES[engine], "init": {"weights": reference.start_weights(model)}}
    sizes = []

    def loss(model, batch):
        sizes.append(len(batch["x"]))
        return F.mse_loss(model(batch["x"]), model(batch["x"].flip(1)))

    def run():
        job = Trainer(toys.Lm, optimizer=partial(torch.optim.SGD, lr=0.1), trainer={"micro_batch_size": 2}, **settings)
        stats = job.step({"x": inputs[:5] if job.rank == 0 else inputs[5:]}, loss=loss)
        return stats, job.state_dict(), job.predict(inputs), sizes

    stats, state, logits, seen = on_ranks(2, run)[0]
    (expected := loss(model, {"x": inputs})).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert (stats.loss, stats.samples, seen) == (pytest.approx(expected.item()), 6, [2, 2, 1])
    assert_close(state, model.state_dict())
    torch.testing.assert_close(logits, model(inputs).detach())


def test_an_inline_loss_is_weighed_by_what_the_task_counts():
    def run(inline):
        job = toy({"micro_batch_size": 1})
        loss = (lambda model, batch: job.task.loss(model, batch)) if inline else None
        return [job.step(batch, loss=loss).loss for batch in itertools.islice(job.batches(toys.Tokens()), 3)]

    inline, usual = on_ranks(2, lambda: (run(True), run(False)))[0]
    assert inline == usual


def test_sample_limits_resume_and_the_best_are_honoured():
    def run():
        limits = {"max_train_samples": 5, "max_val_samples": 3, "val_every": 1, "monitor_mode": "max"}
        job = toy(limits, folder="run")
        best = job.fit(toys.Tokens(), toys.Tokens(9, 1))["best"]
        job.load("run", which="best")
        return job.epochs, job.validate(toys.Tokens(9, 1)), best, toy(resume="run").steps

    epochs, metrics, best, steps = on_ranks(2, run)[0]
    assert epochs == best["step"] < 6 == steps and (metrics["val/samples"], metrics["val/loss"]) == (3, best["value"])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: toy(resume="auto"), "resume=auto needs a run's folder"),
        (lambda: toy(resume="nowhere"), "no checkpoint or run folder at nowhere"),
        (lambda: toy(log={"profile_steps": 1}), "log.profile_steps needs a run's folder"),
        (lambda: toy(loggers="tensorboard"), "TensorBoard logger needs a run's folder"),
        (lambda: toy(loggers="wanb"), "Did you mean wandb"),
        (lambda: toy(launch={"nproc": 3}), "not with launch.nproc=3"),
        (lambda: toy(verify={"steps": 1}), "no use for verify.steps"),
        (lambda: toy(data={"valid": toys.Tokens()}), "Did you mean val"),
        (lambda: toy(callbacks=[Witness]), "Pass an instance"),
        (lambda: toy(checkpoint={"every": 2}).fit(toys.Tokens()), "nowhere to save"),
        (lambda: toy().fit(), "no data to train on"),
        (lambda: toy().log({"a": torch.ones(2)}), "not one number"),
        (lambda: toy().log("a"), "Pass a dict"),
        (lambda: toy().log_image("a", torch.zeros(2, 3, 4, 4)), "make_grid joins a batch"),
        (lambda: toy().load(None), "Pass a path"),
        (lambda: toy().load(".", which="Best"), "Use latest or best"),
        (lambda: setattr(toy(), "lr", None), "learning rate is not one number"),
        (lambda: toy().step(toys.Tokens()[:2], F.mse_loss), "A loss is passed as loss="),
        (lambda: toy().step(toys.Tokens()[:2], -1), "samples is -1"),
        (lambda: toy().step(toys.Tokens()[:2], count=4), "Pass a function of .batch"),
        (lambda: toy().step(toys.Tokens()[:2], count=lambda _: -1), "count of a batch is -1"),
        (lambda: toy().step(toys.Tokens()[:2], loss=torch.nn.MSELoss()), "takes outputs and targets"),
        (lambda: toy().batches(torch.utils.data.DataLoader(toys.Tokens(), 2)), "Pass its .dataset"),
        (lambda: toy().gradient_norms(), "on_before_update"),
        (lambda: toy({"max_steps": None}, scheduler="cosine"), "needs the run's length"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, cause):
    with pytest.raises(Refusal, match=cause):
        on_ranks(1, make)


def test_settings_that_only_fit_reads_are_reported(capfd):
    def run():
        job = toy({"patience": 1, "shuffle": False}, checkpoint={"every": 1}, launch={"nproc": 1, "device": "cpu"})
        job.step(toys.Tokens()[:2])

    on_ranks(1, run)
    output = capfd.readouterr().out
    assert "trainer.patience, checkpoint.every have no effect in a loop of your own" in output
    assert "trainer.shuffle has no effect on batches of your own" in output


def test_batches_follow_a_load():
    def run():
        job = toy()
        batches = job.batches(toys.Tokens())
        job.step(next(batches))
        saved, losses = job.save("saved"), []
        for _ in range(2):
            losses.append([job.step(next(batches)).loss for _ in range(3)])
            job.load(saved)
        return losses

    first, again = on_ranks(2, run)[0]
    assert first == again and len(set(first)) == 3


def test_counts_may_be_fractions_or_zero():
    """Rank 0's rows weigh 0.1 each and rank 1's 0.2, and rank 2 has none."""
    model, inputs = reference.fresh(toys.Lm), toys.Tokens(3).inputs
    weights = reference.start_weights(model)

    def loss(model, batch):
        return model(inputs)[batch].square().mean()

    def run():
        job = Trainer(toys.Lm, optimizer=partial(torch.optim.SGD, lr=0.1), init={"weights": weights})
        rows = torch.arange(3)[[slice(2), slice(2, 3), slice(0)][job.rank]]
        return job.step(rows, loss=loss, count=lambda batch: len(batch) * (job.rank + 1) / 10), job.state_dict()

    stats, state = on_ranks(3, run)[0]
    (expected := (loss(model, [0, 1]) + loss(model, [2])) / 2).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert (stats.loss, stats.count) == pytest.approx((expected.item(), 0.4))
    assert_close(state, model.state_dict())


def test_no_step_builds_on_the_gradients_of_one_that_failed():
    def run():
        job, calls = toy({"micro_batch_size": 1}), itertools.count(-1)
        before = job.state_dict()
        with pytest.raises(ZeroDivisionError):
            job.step(toys.Tokens()[:2], loss=lambda model, batch: 1 / next(calls) * model(batch[0]).mean())
        with pytest.raises(Refusal, match="left a part of its gradients"):
            job.step(toys.Tokens()[:2])
        Path("file").touch()
        with pytest.raises(Refusal, match="cannot write checkpoints"):  # on every rank
            job.save("file")
        return before, job.save("saved")

    before, saved = on_ranks(2, run)[0]
    assert_close(stored(saved)["model"], before, 0)


def test_an_inner_evaluating_block_chooses_its_own_weights():
    def run():
        job, inputs = toy({"ema_decay": 0.5}), toys.Tokens(2).inputs
        job.step(toys.Tokens()[:2])
        averaged = job.predict(inputs)
        with job.evaluating(ema=False):
            plain = job.predict(inputs)
        with job.evaluating():
            with job.evaluating(ema=False):
                inner = job.predict(inputs)
            return averaged, plain, inner, job.predict(inputs)

    averaged, plain, inner, outer = on_ranks(2, run)[0]
    assert torch.equal(inner, plain) and torch.equal(outer, averaged) and not torch.equal(plain, averaged)


def test_a_rate_that_one_rank_sets_for_the_last_update_fails_the_run():
    class Lopsided:
        def on_before_update(self, trainer):
            if trainer.rank == 1:
                trainer.lr = 0.5

    with pytest.raises(HarnessError, match="different learning rates at step 1"):
        on_ranks(2, lambda: toy({"max_steps": 1}, callbacks=Lopsided()).fit(toys.Tokens()))


def test_a_stop_that_is_requested_after_a_save_is_validated():
    class Once:
        def on_checkpoint_saved(self, trainer, path):
            trainer.request_stop()

    settings = {"checkpoint": {"every": 2, "asynchronous": False}, "callbacks": Once(), "folder": "run"}
    result = on_ranks(2, lambda: toy(**settings).fit(toys.Tokens(), toys.Tokens(9, 1)))[0]
    assert result["step"] == result["best"]["step"] == 2 and steps_saved("run") == [2]


def test_save_on_stop():
    def run():
        job = toy(save_on_stop="saved")
        for batch in job.batches(toys.Tokens()):
            if job.steps == 2 and job.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                toys.misbehave("wait")
            torch.distributed.barrier()
            job.step(batch)

    Path("go").touch()
    with pytest.raises(Stopped, match="SIGTERM"):
        on_ranks(2, run)
    assert stored("saved/step-00000002")["optimizer"]["state.embed.weight.step"] == 2


def test_validation_data_is_never_reported_as_test_data():
    with pytest.raises(Refusal, match="there is no test data"):
        on_ranks(1, lambda: toy(data={"train": toys.Tokens(), "val": toys.Tokens()}).validate(name="test"))


def test_histograms_from_before_the_first_step_are_kept():
    def run():
        job = toy(folder="run", trainer={"max_steps": 1})
        job.log_histograms()
        job.fit(toys.Tokens())

    on_ranks(2, run)
    assert [event.step for event in events("run").Histograms("weights/embed.weight")] == [0]
