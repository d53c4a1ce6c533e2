"""Whatever trains in plain PyTorch trains the same on every engine. One start of the ranks runs all the models."""

import itertools
import traceback
from functools import cache, partial

import pytest
import torch
from torch.utils.data import default_collate

from harness import Trainer
from tests import habits, reference, toys
from tests.running import ENGINES, assert_close, on_ranks

STEPS, BATCH = 4, 5


def build(kind):
    """The same weights, whatever seeding the harness has done."""
    model = kind()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.dim() and tensor.is_floating_point() and ".parametrizations.weight.0.base" not in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.3)
        elif tensor.dim():
            tensor.copy_(torch.eye(*tensor.shape))
    return model


@cache
def plain(kind):
    """The losses, and the state after them."""
    model, losses = build(kind), []
    matrices, others = ([it for it in model.parameters() if (it.dim() >= 2) == wanted] for wanted in (True, False))
    optimizer = reference.sgd([{"params": matrices}, {"params": others, "weight_decay": 0.0}])
    for samples in itertools.islice(reference.in_order(toys.Tokens(), BATCH), STEPS):
        loss = habits.Task().loss(model, default_collate(samples))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict()


def trainer(kind, engine, precision="fp32", **settings):
    settings = {"batch_size": BATCH, "shuffle": False} | settings
    return Trainer(
        partial(build, kind), habits.Task(), reference.sgd, engine=engine, precision=precision, trainer=settings
    )


def matches_plain_pytorch(kind, engine, precision="fp32", tolerance=2e-5, **settings):
    """It validates after each step, which must change nothing."""
    job, losses = trainer(kind, engine, precision, **settings), []
    for batch in itertools.islice(job.batches(toys.Tokens()), STEPS):
        losses.append(job.step(batch).loss)
        job.validate(toys.Tokens(3, seed=1))
    state = job.state_dict()
    assert losses == pytest.approx(plain(kind)[0], abs=tolerance, rel=tolerance)
    assert_close(state, plain(kind)[1], tolerance)


def outcomes(cases):
    """On each rank. A case that fails an assertion does so on all ranks, so the others can still run."""
    found = {}
    for name, case in cases.items():
        try:
            found[name] = case()
        except AssertionError:
            found[name] = traceback.format_exc()
    return {name: failure for name, failure in found.items() if failure}


def check_all(nproc, kinds, *args, **settings):
    for kind in kinds:
        plain(kind)
    cases = {kind.__name__: partial(matches_plain_pytorch, kind, *args, **settings) for kind in kinds}
    failures = on_ranks(nproc, outcomes, cases)[0]
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())


@pytest.mark.parametrize("engine", ENGINES)
def test_default_settings(engine):
    check_all(2, habits.ALL, ENGINES[engine])
