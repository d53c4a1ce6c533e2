"""What the user's script, task or callback does has the effect that it has in plain PyTorch, or is refused."""

import pytest
import torch
from torch import nn

from harness import Refusal, Trainer
from tests.running import on_ranks
from tests.training.test_changed_resumes import SGD, net, points


def trainer(model=net, task="classification", engine="fsdp2", **settings):
    settings["trainer"] = {"batch_size": 8, "max_steps": 4} | settings.get("trainer", {})
    return Trainer(model, task, SGD, engine=engine, **settings)


def clips(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def cancels(model):
    model[2].weight.grad = None


@pytest.mark.parametrize("edit", [clips, cancels])
@pytest.mark.parametrize("engine", ["fsdp2", {"name": "ddp", "schedule": "native"}], ids=["on_demand", "native"])
def test_a_callback_that_edits_grad_is_refused(edit, engine):
    class Editor:
        def on_before_update(self, job):
            assert job.gradient_norms() and job.model[0].weight.norm()
            edit(job.model)

    def run():
        job = trainer(engine=engine, callbacks=Editor())
        with pytest.raises(Refusal, match="register_hook|has its gradient set"):
            job.fit(points())
        return job.steps, job.model[0].weight.grad

    assert on_ranks(1, run) == [(0, None)]


def test_each_run_draws_new_numbers_but_a_validation_draws_none():
    def run():
        job = trainer()
        torch.manual_seed(5)
        drawn = [job.run(lambda _: torch.rand(()))]
        with job.evaluating():
            job.validate(points(8))
            drawn.append(job.run(lambda _: torch.rand(())))
        return torch.stack([*drawn, torch.rand(())])

    assert torch.equal(on_ranks(1, run)[0], torch.rand(3, generator=torch.Generator().manual_seed(5)))
