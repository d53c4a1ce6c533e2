"""A fresh run of the user's own model checks its first step against an unsharded copy."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist

from harness import Trainer
from harness.engines.on_demand.engine import OnDemandEngine
from harness.training import first_step
from harness.training.trainer import parts_of
from tests import habits, toys
from tests.running import ENGINES, assert_close, cli, on_ranks, summary, train

CALLS = []
GENERATOR = torch.Generator().manual_seed(0)


class DependsOnTheRank(toys.Lm):
    def forward(self, tokens):
        return super().forward(tokens) * (1 + dist.get_rank())


def test_a_difference_is_told_at_the_start_at_the_end_in_the_summary_and_after_a_resume():
    flags = [f"model._target_={__name__}.DependsOnTheRank", "trainer.max_steps=2"]
    output = train("run", *flags)
    first, last = output.index("warning: this run may not"), output.rindex("warning: this run may not")
    assert first < output.index("step 2") < last and "unsharded copy: temperature, by" in output
    found = summary("run")["first_step_check"]
    assert (found["status"], found["parameter"]) == ("differs", "temperature") and found["message"] in output
    assert found["message"] in train("run", flags[0], "trainer.max_steps=3", "resume=auto")
    assert summary("run")["first_step_check"] == found
    assert f"#1 warning: {found['message']}" in cli("report", ".")
    assert "warning" not in train("off", *flags, "trainer.check_first_step=false")
    assert "first_step_check" not in summary("off")


def outcome(model, data=toys.Tokens, task="causal_lm", **settings):
    settings["trainer"] = {"batch_size": 7} | settings.get("trainer", {})
    job = Trainer(model, task, **settings)
    job.step(next(job.batches(data())))
    return parts_of(job).loop.check.outcome


def test_a_fault_of_the_engine_is_found_and_its_first_parameter_named(monkeypatch):
    monkeypatch.setattr(OnDemandEngine, "run_gradient_hooks", lambda *_: None)
    assert on_ranks(2, partial(outcome, habits.Hooked, task=habits.Task()))[0]["parameter"] == "embed.weight"


@pytest.mark.usually("fairscale-flat", "fsdp1")
@pytest.mark.parametrize("engine", ENGINES)
def test_it_does_not_cry_wolf(engine):
    def run():
        options = [{"precision": it} for it in ("fp32", "bf16", "fp16")]
        options += [{"precision": "bf16", "trainer": {"micro_batch_size": 2}}]
        models = [(partial(toys.Cnn, dropout=0.5), toys.Images, None), (partial(toys.Lm, dropout=0.5),)]
        return [outcome(*model, engine=ENGINES[engine], **it) for model in models for it in options]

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
        return logits * (len(self.seen) + random.random() + torch.rand((), generator=GENERATOR))


def test_it_changes_nothing_in_the_run():
    def run(checks):
        job = Trainer(LeavesTraces, "causal_lm", trainer={"batch_size": 6, "check_first_step": checks})
        losses = []

        def loss(model, batch):
            losses.append(len(losses))
            return job.task.loss(model, batch) * len(losses)

        for batch in itertools.islice(job.batches(toys.Tokens()), 3):
            job.step(batch, loss=loss)
        assert len(CALLS) == LeavesTraces.calls == 3
        return job.state_dict(), losses, parts_of(job).loop.check.outcome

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
    monkeypatch.setattr(first_step, "_SHARE_OF_MEMORY", 1e-9)
    assert "takes much memory; set trainer.check_first_step=true" in on_ranks(2, outcome, toys.Lm)[0]["message"]
    assert on_ranks(2, partial(outcome, toys.Lm, trainer={"check_first_step": True}))[0] == {"status": "passed"}


def test_a_model_that_cannot_be_copied_trains_unchecked():
    def locked():
        model = toys.Lm()
        model.file = open("log", "w")  # noqa: SIM115
        return model

    found = on_ranks(2, outcome, locked)[0]
    assert found["status"] == "skipped" and "cannot be copied" in found["message"]
