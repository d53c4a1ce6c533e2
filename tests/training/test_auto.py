"""Choices by the estimate of memory, and selective checkpointing in that estimate."""

from functools import partial

import pytest
import torch
from harness.models.gpt import GPT
from torch.utils.flop_counter import FlopCounterMode

from harness import Refusal, Trainer
from harness.checkpoint.format import manifest
from harness.config.parse import parse
from harness.config.schema import Config
from harness.data.builtin import RandomTokens
from harness.engines.transforms.activation_checkpoint import ActivationCheckpointer
from harness.jobs.plan import estimate
from tests.running import TOY, assert_close, cli, latest, on_ranks, refused, stored, summary, train

MODEL = {"_target_": "harness.models.gpt.GPT", "vocab_size": 64, "seq_len": 16, "layers": 4, "width": 64, "heads": 2}
DATA = {"train": {"_target_": "harness.data.builtin.RandomTokens", "length": 99, "seq_len": 16, "vocab_size": 64}}


def planned(engine, **trainer):
    sections = {
        "model": MODEL,
        "data": DATA,
        "task": {"_target_": "harness.tasks.causal_lm.CausalLM"},
        "engine": engine,
    }
    sections |= {"optimizer": {"_target_": "torch.optim.AdamW"}, "launch": {"device": "cpu"}, "plan": {"world_size": 2}}
    return estimate(parse(Config, sections | {"trainer": {"batch_size": 8} | trainer}))


def chosen(peak):
    trainer = {"batch_size": 8, "micro_batch_size": "auto", "memory_gib": peak * 1.1001 / 2**30}
    data = {"train": RandomTokens(99, 16, 64)}
    try:
        config = Trainer(partial(GPT, 64, 16, 4, 64, 2), "causal_lm", engine="auto", trainer=trainer, data=data).config
    except Refusal as error:
        return error.cause
    return config.engine.name, config.engine.sharding, config.trainer.micro_batch_size


def test_the_choice_follows_the_memory():
    def peaks_and_choices():
        peaks = [planned({"name": "ddp"}, micro_batch_size=size).peak for size in (None, 2)]
        smallest = planned({"name": "fsdp2"}, micro_batch_size=1).peak
        return [chosen(peak) for peak in (*peaks, smallest, 0.9 * smallest)]

    ample, less, least, none = on_ranks(2, peaks_and_choices)[0]
    assert (ample, less, least) == (("ddp", "full", None), ("ddp", "full", 2), ("fsdp2", "full", 1))
    assert none.startswith("no choice fits")


def test_choosing_leaves_a_model_that_was_built_beforehand_as_it_is():
    def losses():
        found = []
        for engine in ("auto", "ddp"):
            torch.manual_seed(0)
            model, data = GPT(64, 16, 2, 8, 2), {"train": RandomTokens(99, 16, 64)}
            job = Trainer(lambda model=model: torch.nn.Sequential(model), "causal_lm", engine=engine, data=data)
            found.append(job.step(next(job.batches())).loss)
        return found

    chosen, named = on_ranks(2, losses)[0]
    assert chosen == named


def test_a_run_says_what_it_chose_keeps_it_and_evaluates():
    automatic = ["engine=auto", "trainer.micro_batch_size=auto", "resume=auto", "trainer.check_first_step=false"]
    assert "auto chose ddp, and 1 pass(es) of up to 3 samples" in train("run", *automatic, "trainer.max_steps=2")
    train("other", "trainer.max_steps=2", "trainer.micro_batch_size=2", "trainer.check_first_step=false")
    assert_close(stored("run")["model"], stored("other")["model"])
    assert "as the run had" in train("other", *automatic, "trainer.max_steps=3")
    config = manifest.read(latest("other"))["config"]
    assert (config["engine"]["name"], config["trainer"]["micro_batch_size"]) == ("fsdp2", 2)
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == summary("run")["metrics"]
    assert "name an engine" in refused("eval", "checkpoint=run", "trainer.micro_batch_size=auto")
    assert "8 rank(s), ddp" in cli("plan", *TOY, "engine=auto")


def test_selective_checkpointing_lies_between_none_and_full_in_the_plan():
    full = {"name": "ddp", "activation_checkpointing": True}
    engines = [full, full | {"keep_matmuls": True}, full | {"recompute_every": 2}, {"name": "ddp"}]
    least, products, half, most = on_ranks(
        1, lambda: [planned(it, batch_size=64).memory["activations"] for it in engines]
    )[0]
    assert least < products < most and least < half < most


@pytest.mark.parametrize(("in_place", "repeated"), [(False, 0), (True, 1)])
def test_kept_products_are_not_computed_again_unless_they_were_changed(in_place, repeated):
    block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(in_place), torch.nn.Linear(4, 4), torch.nn.Tanh())
    inputs, outcomes = torch.randn(3, 4, requires_grad=True), []
    for forward in (block, partial(ActivationCheckpointer(torch.device("cpu"), []).call, block, True, block)):
        block.zero_grad()
        with FlopCounterMode(display=False) as counter:
            forward(inputs).sum().backward()
        outcomes.append(([it.grad for it in block.parameters()], counter.get_total_flops()))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=0, atol=0)
    assert outcomes[1][1] - outcomes[0][1] == repeated * 2 * 3 * 4 * 4
