"""A fresh run of the user's own model checks its first step against an unsharded copy."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist

from harness import Refusal, Trainer
from harness.diagnostics import first_step
from harness.engines.on_demand.engine import OnDemandEngine
from harness.training.trainer import components_of
from tests import habits, toys
from tests.running import ENGINES, assert_close, on_ranks, steps_saved, summary, train

CALLS = []
GENERATOR = torch.Generator().manual_seed(0)


class DependsOnTheRank(toys.Lm):
    def forward(self, tokens):
        return super().forward(tokens) * (1 + dist.get_rank())


def test_a_difference_stops_the_run_before_its_first_update():
    flags = [f"model._target_={__name__}.DependsOnTheRank", "trainer.max_steps=2"]
    assert "unsharded copy: temperature, by" in train("run", *flags, status=2) and not steps_saved("run")
    train("off", *flags, "trainer.check_first_step=false")
    assert "first_step_check" not in summary("off")


def outcome(model, data=toys.Tokens, task="causal_lm", **settings):
    settings["trainer"] = {"batch_size": 7} | settings.get("trainer", {})
    job = Trainer(model, task, **settings)
    job.step(next(job.batches(data())))
    return components_of(job).loop.check.outcome


def test_a_fault_of_the_engine_is_found_and_its_first_parameter_named(monkeypatch):
    monkeypatch.setattr(OnDemandEngine, "run_gradient_hooks", lambda *_: None)
    with pytest.raises(Refusal, match=r"unsharded copy: embed\.weight"):
        on_ranks(2, partial(outcome, habits.Hooked, task=habits.Task()))


@pytest.mark.usually("fairscale-flat", "fsdp1")
@pytest.mark.parametrize("engine", ENGINES)
def test_it_raises_no_false_alarm(engine):
    def run():
        options = [{"precision": name} for name in ("fp32", "bf16", "fp16")]
        options += [{"precision": "bf16", "trainer": {"micro_batch_size": 2}}]
        models = [(partial(toys.Cnn, dropout=0.5), toys.Images, None), (partial(toys.Lm, dropout=0.5),)]
        return [outcome(*model, engine=ENGINES[engine], **option) for model in models for option in options]

    assert on_ranks(3, run)[0] == [{"status": "passed"}] * 8


class LeavesTraces(toys.Lm):
    """Its forward changes a global, a class attribute, its input, and itself through a hook's closure."""

    calls = 0

    def __init__(self):
        super().__init__(dropout=0.5)
        self.seen = []
        self.blocks[0].register_forward_hook(lambda _module, _inputs, output: self.seen.append(output.mean()))

    def forward(self, tokens):
        CALLS.append(1)
        LeavesTraces.calls += 1
        tokens[0, 0] = (tokens[0, 0] + 1) % 11
        logits = super().forward(tokens) + self.seen[-1]
        self.seen[-1] = self.seen[-1].detach()
        return logits * (len(self.seen) + len(CALLS) + random.random() + torch.rand((), generator=GENERATOR))


def test_it_changes_nothing_in_the_run():
    def run(checks):
        job = Trainer(LeavesTraces, "causal_lm", trainer={"batch_size": 6, "check_first_step": checks})
        losses = []

        def loss(model, batch):
            losses.append(len(losses))
            return job.task.loss(model, batch) * len(losses)

        loss.depends_on_split = True  # the model adds its batch's mean
        for batch in itertools.islice(job.batches(toys.Tokens()), 3):
            job.step(batch, loss=loss)
        assert len(CALLS) == LeavesTraces.calls == 3
        return job.state_dict(), losses, components_of(job).loop.check.outcome

    checked, unchecked = on_ranks(2, run, None)[0], on_ranks(2, run, False)[0]
    assert_close(checked[0], unchecked[0], 0)
    assert checked[1:] == ([0, 1, 2], {"status": "passed"}) and unchecked[1:] == ([0, 1, 2], {})


def test_it_is_for_the_users_own_models_that_fit_easily(monkeypatch):
    built_in = {
        "_target_": "harness.models.gpt.GPT",
        "vocab_size": 11,
        "seq_len": 6,
        "layers": 1,
        "width": 8,
        "heads": 2,
    }
    assert on_ranks(1, outcome, built_in)[0] == {}
    monkeypatch.setattr(first_step, "_MEMORY_FRACTION", 1e-9)
    assert "takes much memory; set trainer.check_first_step=true" in on_ranks(2, outcome, toys.Lm)[0]["message"]
    assert on_ranks(2, partial(outcome, toys.Lm, trainer={"check_first_step": True}))[0] == {"status": "passed"}


def test_a_model_that_cannot_be_copied_trains_unchecked():
    def locked():
        model = toys.Lm()
        model.file = open("log", "w")  # noqa: SIM115
        return model

    found = on_ranks(2, outcome, locked)[0]
    assert found["status"] == "skipped" and "cannot be copied" in found["message"]
