"""Faults that are planted on purpose, to prove that the CUDA tests can fail."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from harness.engines.base import Engine
from harness.engines.on_demand.fsdp2 import Fsdp2
from tests.cuda import simulator
from tests.cuda import test_training as training
from tests.cuda.gpus import Gpus
from tests.running import ENGINES

pytestmark = pytest.mark.cuda


def races_in(action):
    before = simulator.counter("races")
    with contextlib.suppress(AssertionError):  # a race may spoil the result too
        action()
    torch.cuda.synchronize()
    return simulator.counter("races") - before


def with_patch(owner, name, replacement, action):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, replacement)
        return races_in(action)


def two_streams(waits):
    values, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.add_(1)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    values.sum()


def error_of(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)


def plant_faults():
    """Run the planted faults on this rank."""
    training.enter_own_folder()
    early = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    found = {"early read": early.tolist()}
    torch.cuda.synchronize()
    found["later read"] = early.tolist()
    found["CPU tensor to NCCL"] = error_of(lambda: dist.all_reduce(torch.ones(1), group=dist.new_group(backend="nccl")))
    found["mixed devices"] = error_of(lambda: torch.ones(2, device="cuda") + torch.ones(2))
    found["with wait_stream"] = races_in(lambda: two_streams(waits=True))
    found["without wait_stream"] = races_in(lambda: two_streams(waits=False))
    found["engine without wait_stream"] = with_patch(
        torch.cuda.Stream, "wait_stream", lambda *_: None, lambda: training.matches_plain_pytorch(ENGINES["fairscale"])
    )
    found["gradients read before their reduction"] = with_patch(
        Fsdp2, "_finish_reductions", lambda _: None, dict(training.cases())["fsdp2-frozen"]
    )
    found["pinned shards overwritten"] = with_patch(
        Engine, "_wait_for_shards", lambda _: None, dict(training.cases())["fsdp2-ema"]
    )
    return found


def test_planted_faults_are_caught():
    gpus = Gpus(2, must_simulate=True)
    found = gpus.on_ranks(plant_faults, allow_faults=True)[0]
    assert str(found.pop("early read")) == "[nan, nan]" and found.pop("later read") == [1, 1]
    assert "cpu" in found.pop("CPU tensor to NCCL") and "same device" in found.pop("mixed devices")
    assert found.pop("with wait_stream") == 0 and all(found.values()), found
    assert any("test_simulator.py" in fault and "races with a write by add_" in fault for fault in gpus.faults)
    with pytest.raises(AssertionError, match="races with"):
        gpus.python("-c", "")
