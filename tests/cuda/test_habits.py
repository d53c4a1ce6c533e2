"""The habits of research code on two GPUs, where gathers are prefetched and reductions overlap with backward."""

from functools import partial

import pytest
import torch

from tests import habits
from tests.cuda.gpus import Gpus, one_or_two
from tests.engines import test_habits, test_model_state
from tests.running import ENGINES

pytestmark = pytest.mark.cuda


def run_cases():
    """Each habit runs on two of the engines, one of which prefetches."""
    cases = {}
    for number, name in enumerate(("fsdp2", "fsdp1", "fairscale-flat", "ddp")):
        engine, check = ENGINES[name], partial(test_habits.matches_plain_pytorch, tolerance=1e-4, validations=1)
        cases |= {f"{name} {kind.__name__}": partial(check, kind, engine) for kind in habits.ALL[number % 2 :: 2]}
        cases[f"{name} recomputed"] = partial(check, habits.Counts, engine | {"activation_checkpointing": True})
        cases[f"{name} state"] = partial(test_model_state.resumes, test_model_state.KeepsEverything, engine, name)
        for kind in (habits.Clamps, habits.Hooked, habits.DropsLayers) if name != "ddp" else ():
            cases[f"{name} {kind.__name__} offloaded"] = partial(check, kind, engine | {"cpu_offload": True})
    failures = test_habits.outcomes(cases)
    torch.cuda.synchronize()
    return failures


@pytest.mark.exhaustive
def test_they_train_as_in_plain_pytorch_with_no_race():
    failures = Gpus(one_or_two()).on_ranks(run_cases)[0]
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())
