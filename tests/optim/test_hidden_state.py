"""Optimizers and schedulers that keep or read state where torch's do not."""

import itertools
from functools import partial

import pytest
import timm.optim
import torch

from harness import Refusal, Trainer
from harness.training.trainer import components_of
from tests import reference, toys
from tests.running import assert_close, on_ranks


def stepped(optimizer, count=1, **settings):
    job = Trainer(toys.Lm, "causal_lm", optimizer, trainer={"batch_size": 5, "shuffle": False}, **settings)
    for batch in itertools.islice(job.batches(toys.Tokens()), count):
        job.step(batch)
    return job


class ClipsByHistory(torch.optim.SGD):
    def __init__(self, groups):
        super().__init__(groups, lr=0.1)
        self.norms = []

    def step(self):
        gradients = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        super().step()
        self.norms.append(max(gradient.norm().item() for gradient in gradients))


class KeepsStateOnTheParameters(torch.optim.SGD):
    def step(self):
        for parameter in (param for group in self.param_groups for param in group["params"] if param.grad is not None):
            parameter.last = parameter.grad.clone()
        super().step()


class ReadsTheState(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate / (1 + len(self.optimizer.state)) for rate in self.base_lrs]


def test_what_cannot_be_kept_or_shared_is_refused_or_noted():
    def run():
        with pytest.raises(Refusal, match=r"depends on several parameters \(norms\)"):
            stepped(ClipsByHistory)
        with pytest.raises(Refusal, match="reads optimizer.state"):
            stepped(reference.adamw, scheduler=ReadsTheState)
        return components_of(stepped(KeepsStateOnTheParameters)).engine.notes

    assert any("parameter's .last, which is not saved" in note for note in on_ranks(2, run)[0])


def test_a_wrappers_imported_state_goes_to_the_optimizer_that_it_wraps():
    def lookahead(groups):
        return timm.optim.Lookahead(reference.adamw(groups), k=100)

    model = reference.fresh(toys.Lm)
    optimizer = reference.optimizer_of(model, lookahead)
    for _ in range(3):  # the file has the state before the last of these steps
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
        reference.mean_loss(model, next(reference.in_order(toys.Tokens(), 5))).backward()
        optimizer.step(), optimizer.zero_grad()
    run = partial(stepped, lookahead, init={"weights": "last.pt", "optimizer_state": "last.pt"})
    assert_close(on_ranks(2, lambda: run().state_dict())[0], model.state_dict())
