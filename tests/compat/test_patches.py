"""No patch of a library takes effect at import, or changes what the user's own code sees."""

import csv
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness import Trainer
from harness.compat.deterministic_kernels import adaptive_avg_pool_backward
from tests import toys
from tests.data.test_images import make, read
from tests.data.test_text import read_labelled
from tests.running import ROOT, on_ranks

IMPORT_EVERYTHING = """
import csv, gc, importlib, os, pkgutil, sys, warnings
import fairscale.nn, hydra, torch, torch._dynamo, torch.distributed.checkpoint, torch.utils.tensorboard, torchvision
from PIL import Image

def state():
    libraries = [it for name, it in sys.modules.items() if name in before]
    owners = [*libraries, torch.Tensor, torch.cpu.Stream]
    names = {(id(owner), key): id(it) for owner in owners for key, it in vars(owner).items() if callable(it)}
    return names, csv.field_size_limit(), Image.MAX_IMAGE_PIXELS, gc.get_freeze_count(), dict(os.environ)

before = {name for name in sys.modules if name.split(".")[0] in ("torch", "fairscale", "PIL", "hydra", "csv", "gc")}
(names, *first), filters = state(), len(warnings.filters)
import harness
for module in pkgutil.walk_packages(harness.__path__, "harness."):
    importlib.import_module(module.name)
now, *second = state()
assert names.items() <= now.items() and first == second
assert not any("fairscale" in str(it) for it in warnings.filters)
if os.fork() == 0:
    os._exit(gc.get_freeze_count() > 0)
assert os.wait()[1] == 0
"""


@pytest.mark.exhaustive
def test_importing_everything_changes_nothing():
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], check=True, cwd=ROOT)


def test_the_limits_of_pillow_and_csv_are_lifted_only_for_our_own_reading(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    make("pets")
    assert read("pets", "train", augment="crop")[0][0].shape == (3, 8, 8)
    with pytest.raises(Image.DecompressionBombError):
        Image.open("pets/red/0.PNG")
    limit = csv.field_size_limit()
    Path("a.csv").write_text(f"text,label\n{'a' * (limit + 1)},b\n")
    assert len(read_labelled(Path("a.csv"), "text", "label")[0][0][0]) > limit == csv.field_size_limit()


@pytest.mark.parametrize("engine", ["fairscale", "fsdp1"])
def test_an_engines_patches_stay_with_the_engine(engine):
    def run():
        timeout = torch.distributed.distributed_c10d.default_pg_timeout
        job = Trainer(toys.Lm, "causal_lm", engine={"name": engine, "cpu_offload": True}, trainer={"batch_size": 4})
        job.step(next(job.batches(toys.Tokens())))
        with pytest.raises((TypeError, RuntimeError)):
            torch.ones(1).record_stream("no stream")
        assert not hasattr(torch.cpu.Stream, "synchronize") and "pin_memory" not in vars(torch.Tensor)
        assert torch.distributed.distributed_c10d.default_pg_timeout == timeout and gc.isenabled()
        frozen = gc.get_freeze_count()
        if (child := os.fork()) == 0:
            os._exit(gc.get_freeze_count() > frozen)
        return os.waitpid(child, 0)[1]

    assert on_ranks(2, run) == [0, 0]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=2, max_size=3))
def test_the_deterministic_pooling_backward_is_torchs(sizes):
    inputs, outputs = zip(*sizes, strict=True)
    pool = torch.nn.AdaptiveAvgPool2d if len(sizes) == 2 else torch.nn.AdaptiveAvgPool3d
    generator = torch.Generator().manual_seed(0)
    x, gradient = torch.zeros(2, 3, *inputs, requires_grad=True), torch.randn(2, 3, *outputs, generator=generator)
    (expected,) = torch.autograd.grad(pool(outputs)(x), x, gradient)
    torch.testing.assert_close(adaptive_avg_pool_backward(gradient, x.detach()), expected)
