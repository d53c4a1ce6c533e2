import collections
import json
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import HarnessError, Refusal, Trainer
from harness.checkpoint.format import manifest, objects
from tests import reference, toys
from tests.checkpoint.test_resume import EVERY, assert_same_run
from tests.running import (
    ENGINES,
    TOY,
    assert_close,
    engine_flags,
    logged,
    on_ranks,
    refused,
    steps_saved,
    stored,
    summary,
    train,
)
from tests.training.test_validation import CNN


def flag(kind, **arguments):
    values = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"+callbacks.mine={{_target_:{__name__}.{kind.__name__}{values}}}"


class Diary:
    """Writes down every call, on every rank."""

    def __init__(self):
        self.calls = []

    def on_train_start(self, trainer):
        assert isinstance(trainer, harness.Trainer)
        self.calls.append(["start", trainer.steps])

    def on_step_end(self, trainer, stats):
        assert stats.step == trainer.steps
        self.calls.append(["step", trainer.steps, stats.loss])

    def on_validation_end(self, trainer, metrics):
        assert metrics.items() <= trainer.metrics.items()
        self.calls.append(["validation", trainer.steps, metrics["val/loss"]])

    def on_checkpoint_saved(self, trainer, path):
        self.calls.append(["saved", manifest.verify(path)["progress"]["step"]])

    def on_train_end(self, trainer):
        Path(f"diary-{trainer.rank}").write_text(json.dumps([*self.calls, ["end", trainer.steps]]))


@pytest.mark.parametrize("asynchronous", [True, False])
def test_every_hook_is_called_on_every_rank(asynchronous):
    train("run", flag(Diary), "checkpoint.every=3", f"checkpoint.asynchronous={asynchronous}")
    calls, others = (json.loads(Path(f"diary-{rank}").read_text()) for rank in range(2))
    assert calls == others and calls[0] == ["start", 0] and calls[-2:] == [["saved", 6], ["end", 6]]
    for kind, tag in (("step", "train/loss"), ("validation", "val/loss")):
        assert [tuple(call[1:]) for call in calls if call[0] == kind] == logged("run", tag)
    assert [call[1] for call in calls if call[0] == "saved"] == [3, 4, 6]


class Total:
    """State of several kinds, and a draw from the global generator."""

    def __init__(self):
        self.state = {"samples": 0, "loss": torch.zeros(()), "draws": collections.deque(maxlen=3), "steps": {0: None}}

    def on_step_end(self, trainer, stats):
        self.state["samples"] += stats.samples
        self.state["loss"] += stats.loss
        self.state["draws"].append(np.float32(torch.rand(())))
        self.state["steps"][trainer.steps] = (1, "a")
        values = {"samples": self.state["samples"], "loss": self.state["loss"], "draws": sum(self.state["draws"])}
        trainer.log({f"total/{name}": value for name, value in values.items()} | {"steps": len(self.state["steps"])})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_state_resumes_on_another_engine_and_rank_count():
    settings = [flag(Total), "+callbacks=mean_loss", "callbacks.mean_loss.every=4", "trainer.max_steps=8"]
    train("whole", *settings)
    for steps, engine, nproc in ((3, "fairscale-flat", 2), (6, "ddp", 3), (8, "fsdp1", 1)):
        legs = [f"trainer.max_steps={steps}", f"launch.nproc={nproc}", "resume=auto"]
        assert "warning" not in train("legs", *settings, *engine_flags(engine), *legs)
    for tag in ("total/samples", "total/draws", "steps"):
        assert logged("legs", tag) == logged("whole", tag)
    losses = [loss for _, loss in logged("whole", "train/loss")]
    assert (
        logged("legs", "total/samples")[-1] == (8, 40) and len(set(dict(logged("legs", "total/draws")).values())) == 8
    )
    assert logged("legs", "total/loss")[-1][1] == pytest.approx(sum(losses), abs=1e-4)
    assert dict(logged("legs", "train/mean_loss")) == pytest.approx(dict(logged("whole", "train/mean_loss")), abs=1e-5)


class PerRank:
    def __init__(self):
        self.total = 0

    def on_step_end(self, trainer, stats):
        self.total += trainer.rank + 1

    def state_dict(self):
        return self.total

    def load_state_dict(self, total):
        self.total = total


def test_state_that_differs_between_ranks(capfd):
    def two_steps():
        job = Trainer(toys.Lm, "causal_lm", callbacks=[mine := PerRank()], trainer={"batch_size": 6})
        job.load("saved", missing_ok=True)
        batches = job.batches(toys.Tokens())
        job.step(next(batches)), job.step(next(batches)), job.save("saved")
        return mine.total

    assert on_ranks(2, two_steps) == [2, 4] and on_ranks(2, two_steps) == [4, 8]
    assert "warning" not in capfd.readouterr().out
    assert on_ranks(3, two_steps) == [6, 8, 10] and "all take rank 0's" in capfd.readouterr().out


plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=3)
    | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.sets(st.text(max_size=2), max_size=3)
        | st.dictionaries(st.integers() | st.text(max_size=2), inner, max_size=3)
    ),
)


@given(plain)
def test_plain_state_comes_back_as_it_was(state):
    assert objects.decode(objects.encode(state), torch.device("cpu")) == state


def test_arrays_keep_their_types_and_nothing_else_is_built():
    state = [torch.ones(2, 3).bfloat16().T, np.arange(3, dtype=np.int8), np.float64(0.1), collections.defaultdict(list)]
    again = objects.decode(objects.encode(state), torch.device("cpu"))
    assert list(map(repr, again)) == list(map(repr, state))
    with pytest.raises(pickle.UnpicklingError, match="builtins.print"):
        objects.decode(pickle.dumps(print), torch.device("cpu"))


class Asker:
    """Asks on one rank alone."""

    def __init__(self, save=None, stop=None):
        self.save, self.stop = save, stop

    def on_step_end(self, trainer, stats):
        if trainer.rank == 1 and trainer.steps == self.save:
            trainer.request_save()
        if trainer.rank == 1 and trainer.steps == self.stop:
            trainer.request_stop()


def test_one_ranks_requests_hold_for_all():
    output = train("run", flag(Asker, save=1, stop=3), "launch.nproc=3", "trainer.log_every=100")
    assert "a callback asked for it at step 3" in output and steps_saved("run") == [1, 3]
    assert (summary("run")["status"], summary("run")["step"]) == ("finished", 3)
    assert [step for tag in ("train/loss", "val/loss") for step, _ in logged("run", tag)] == [3, 3]


@pytest.mark.exhaustive
def test_stop_at_a_target_also_after_a_resume():
    settings = ["+callbacks=stop_at", "callbacks.stop_at.metric=val/loss", "trainer.val_every=1", "resume=auto"]
    train("whole", "trainer.val_every=1")
    step, target = logged("whole", "val/loss")[2]
    for _ in range(2):
        train("run", *settings, f"callbacks.stop_at.below={target + 1e-6}")
        assert summary("run")["step"] == step == steps_saved("run")[-1]


class Looker:
    """Runs the model, validates and draws numbers in every hook."""

    def look(self, trainer, *_):
        data = toys.Images(4)
        logits = trainer.predict(data.images)
        assert not logits.requires_grad and trainer.model.training and torch.rand(()) < 1
        assert torch.equal(logits, trainer.run(lambda model: model(data.images)))
        loss = torch.nn.functional.cross_entropy(logits.float(), torch.tensor(data.targets))
        assert trainer.validate(data, name="probe")["probe/loss"] == pytest.approx(loss.item(), abs=1e-2)

    on_train_start = on_before_update = on_step_end = on_validation_end = on_train_end = look


@pytest.mark.usually("fsdp1-flat")
@pytest.mark.parametrize("engine", ENGINES)
def test_running_the_model_in_a_callback_does_not_change_the_run(engine):
    settings = [*CNN, *engine_flags(engine), "trainer.ema_decay=0.5", "trainer.max_steps=3", "precision=fp16"]
    train("looked", *settings, flag(Looker))
    train("plain", *settings)
    assert_same_run("looked", "plain")


@pytest.mark.usually("fairscale-flat", "fsdp2")
@pytest.mark.parametrize("engine", ENGINES)
def test_norms_are_plain_pytorchs(engine):
    model = reference.fresh(toys.Lm)
    settings = [f"init.weights={reference.start_weights(model)}", "trainer.shuffle=false", "trainer.clip_norm=0.1"]
    settings += ["+callbacks=norms", "callbacks.norms.depth=2", "trainer.max_steps=1", "launch.nproc=3"]
    train("run", *settings, *engine_flags(engine))
    reference.mean_loss(model, list(toys.Tokens())[:5]).backward()
    gradients = {name: param.grad.clone() for name, param in model.named_parameters() if param.grad is not None}
    model.zero_grad()
    reference.train(model, reference.in_order(toys.Tokens(), 5), 1, reference.adamw, clip=0.1)
    for kind, tensors in (("grad_norm", gradients), ("weight_norm", dict(model.named_parameters()))):
        for layer in ("embed", "blocks.1", "temperature"):
            expected = torch.cat([value.flatten() for name, value in tensors.items() if name.startswith(layer)]).norm()
            assert logged("run", f"{kind}/{layer}") == [(1, pytest.approx(expected.item(), rel=1e-4))]
    assert logged("run", "grad_norm/unused") == [(1, 0)]


class Halver:
    def on_step_end(self, trainer, stats):
        if trainer.steps == 2:
            trainer.lr /= 2


@pytest.mark.exhaustive
def test_a_rate_that_was_set_follows_the_schedule_and_resumes():
    model = reference.fresh(toys.Lm)
    settings = [f"init.weights={reference.start_weights(model)}", "trainer.shuffle=false", "scheduler=linear", *EVERY]
    train("whole", *settings, flag(Halver))
    batches = reference.in_order(toys.Tokens(), 5)
    reference.train(model, batches, 6, reference.adamw, factor=lambda n: (1 - n / 6) / (2 if n >= 2 else 1))
    assert_close(stored("whole")["model"], model.state_dict())
    train("again", *settings, flag(Halver), "resume=whole/checkpoints/step-00000003")
    assert_same_run("whole", "again")
    train("other", *settings, "resume=whole/checkpoints/step-00000003", "optimizer.lr=0.6")
    assert dict(logged("other", "train/lr"))[4] == pytest.approx(0.3)


def test_a_rate_that_only_one_rank_sets_ends_the_job():
    def run():
        job = Trainer(toys.Lm, "causal_lm", trainer={"batch_size": 4})
        if job.rank == 0:
            job.lr = 0.5
        job.step(next(job.batches(toys.Tokens())))

    with pytest.raises(HarnessError, match="different learning rates at step 1"):
        on_ranks(2, run)


class Faulty:
    def __init__(self, how):
        self.how = how

    def on_step_end(self, trainer, stats):
        if trainer.steps == 2 and trainer.rank == 1:
            if self.how == "alone":
                trainer.predict(toys.Tokens().inputs)
            else:
                toys.misbehave(self.how)


@pytest.mark.usually("raise-*", "alone-*")
@pytest.mark.parametrize(
    ("how", "phrases"),
    [
        ("raise", ["rank 1 on", "at step 2 (callback mine)", "in on_step_end", "ValueError: the planted fault"]),
        ("hang", ["rank 1 on", "(callback mine) is stuck at", "time.sleep(1000)"]),
        ("alone", ["rank 1 went to run the model", "rank 0 went to the end of the callbacks"]),
    ],
)
def test_a_fault_in_a_callback_is_reported_like_any_other(how, phrases):
    output = train("run", flag(Faulty, how=how), "launch.timeout_s=3", status=1)
    assert all(phrase in output for phrase in phrases) and "Traceback" not in output, output
    assert (summary("run")["status"], summary("run")["step"]) == ("failed", 2)


class Misspelt:
    def on_train_batch_end(self, trainer, stats):
        pass


class WrongArguments:
    def on_step_end(self, trainer):
        pass


class HalfState(Halver):
    def state_dict(self):
        return {}


class OddState(Total):
    def state_dict(self):
        return {"signal": signal.SIGINT}


class Saver:
    def on_step_end(self, trainer, stats):
        trainer.save()


@pytest.mark.usually(
    "+callbacks.mine={_target_:tests.callbacks.test_callbacks.Misspelt}-*",
    "+callbacks.mine={_target_:tests.callbacks.test_callbacks.OddState}-*",
    "+callbacks.mine={_target_:tests.callbacks.test_callbacks.Asker,stopp:1}-*",
    "+callbacks.mine.every=1-*",
)
@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (flag(Misspelt), "no method that would ever be called. Did you mean on_train_end?"),
        (flag(WrongArguments), "Define it with (self, trainer, stats)"),
        (flag(HalfState), "has only state_dict"),
        (flag(OddState), "callbacks.mine cannot be saved: it holds a signal.Signals"),
        (flag(Saver), "call trainer.request_save()"),
        (flag(Asker, stopp=1), "Did you mean stop?"),
        ("+callbacks.mine.every=1", "callbacks.mine has no _target_"),
        ("+callbacks=nroms", "Did you mean norms?"),
    ],
)
def test_callbacks_that_could_not_work_are_refused(override, cause):
    assert cause in refused("train", *TOY, override)


def test_a_subclass_of_the_protocol_has_only_the_hooks_that_it_defines():
    class Empty(harness.Callback):
        pass

    with pytest.raises(Refusal, match="no method that would ever be called"):
        on_ranks(1, lambda: Trainer(toys.Lm, callbacks=[Empty()]))
