"""Published architectures on every engine, against plain PyTorch: python -m benchmarks.architectures [PATTERN ...]

Each trains three steps on 2 ranks, twice. In eval mode the yardstick is one process on the whole batch. In training
mode, with dropout, LayerDrop and BatchNorm, it is one process that takes each rank's half in turn, from the same seed.

Those that `engine.schedule=auto` runs natively also train on that schedule, once under its strict guards too.
"""

import argparse
import contextlib
import copy
import fnmatch
import io
import json
import math
import random
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from benchmarks.running import table
from benchmarks.zoo import Architecture, architectures
from harness import Refusal, Trainer
from harness.cli import jobs
from harness.engines import registry
from harness.engines.layout import Layout
from harness.engines.native import static
from harness.errors import Crash, first_line
from harness.training.trainer import components_of
from tests.running import ENGINES, on_ranks

STEPS, RANKS, TOLERANCE = 3, 2, 2e-3
# Each engine runs in both modes, and those that can flatten do so in one.
RUNS = [(name, False) for name in ("fsdp2", "fsdp1", "fairscale", "ddp")]
RUNS += [(name, True) for name in ("fsdp2", "fsdp1-flat", "fairscale-flat", "ddp")]
NATIVE_RUNS = [("fsdp2-auto", False), ("fsdp2-auto", True), ("fsdp2-native", True), ("ddp-auto", True)]
Result = tuple[list[float], dict[str, Tensor]]  # the losses, and the parameters after them


def sgd(lr: float, parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=lr, momentum=0.5)


def rate_for(gradient_norm: float) -> float:
    """For a first step of about 0.02. A power of 2 adds no rounding, which BatchNorm on 2 images would blow up."""
    return 2.0 ** round(math.log2(0.02 / gradient_norm))


def seeded_loss(architecture: Architecture, model: nn.Module, batch: tuple[Tensor, int]) -> Tensor:
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(batch[1])
    return architecture.loss(model, batch[0])


def share(architecture: Architecture, step: int, rank: int, ranks: int) -> tuple[Tensor, int]:
    return architecture.inputs(step).chunk(ranks)[rank], step * RANKS + rank


def plain(architecture: Architecture, start: nn.Module, training: bool) -> tuple[float, Result]:
    """In training mode each half has its own copy of the model, whose buffers and first-call work are then its own."""
    models = [copy.deepcopy(start).train(training) for _ in range(RANKS if training else 1)]
    first, losses = models[0], []
    for other in models[1:]:
        for name, parameter in first.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            setattr(other.get_submodule(path), attribute, parameter)
    optimizer = sgd(1.0, first.parameters())
    for step in range(STEPS):
        losses.append(0.0)
        for rank, model in enumerate(models):
            loss = seeded_loss(architecture, model, share(architecture, step, rank, len(models))) / len(models)
            loss.backward()
            losses[-1] += loss.item()
        gradients = [it.grad for it in first.parameters() if it.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients, error_if_nonfinite=True))
        if step == 0:
            optimizer.param_groups[0]["lr"] = lr = rate_for(norm)
        optimizer.step()
        optimizer.zero_grad()
    return lr, (losses, {name: it.detach() for name, it in first.named_parameters()})


def harness(
    architecture: Architecture, start: nn.Module, engine: str, training: bool, lr: float, **options: object
) -> Trainer:
    task = SimpleNamespace(loss=partial(seeded_loss, architecture))
    settings = {"check_first_step": bool(options), "sync_batchnorm": False}  # the reference runs each half by itself
    name, is_auto = engine.removesuffix("-auto"), engine.endswith("-auto")
    build = registry.build
    # The loss only calls the model, as a built-in task does, so `auto` is left to go by the model alone.
    with mock.patch.object(registry, "build", lambda *given: build(*given[:4], None if is_auto else given[4], False)):
        trainer = Trainer(
            partial(copy.deepcopy, start), task, partial(sgd, lr), engine=ENGINES[name], trainer=settings, **options
        )
    trainer.model.train(training)
    return trainer


def difference(start: nn.Module, actual: Result, expected: Result) -> str | None:
    """Compares what the steps have changed, since the weights themselves would agree with no training at all."""
    if not np.allclose(actual[0], expected[0], rtol=TOLERANCE / 10, atol=1e-6):
        return f"losses {actual[0]} against {expected[0]}"
    moves = {name: (expected[1][name] - it.detach()).norm() for name, it in start.named_parameters()}
    floor = 0.01 * torch.stack(list(moves.values())).norm()
    for name, move in moves.items():
        if not (gap := (actual[1][name] - expected[1][name]).norm()) <= TOLERANCE * (move + floor):
            return f"{name} is off by {gap:.3g} in a move of {move:.3g}"
    return None


def is_too_sensitive(architecture: Architecture, start: nn.Module, training: bool, expected: Result) -> bool:
    """Whether plain PyTorch fails the same comparison once its first weights are changed in their last bit."""
    for seed in range(3):
        nudged, generator = copy.deepcopy(start), torch.Generator().manual_seed(seed)
        for parameter in nudged.parameters():
            parameter.data.mul_(1 + 2**-23 * torch.randint(-1, 2, parameter.shape, generator=generator))
        if difference(start, plain(architecture, nudged, training)[1], expected):
            return True
    return False


def judge(architecture: Architecture) -> str:
    """Collective. "right", perhaps "natively too"; or "not built", "too sensitive" or "WRONG", with details."""
    rank, yardsticks = dist.get_rank(), [None] * RANKS
    try:
        torch.manual_seed(0)
        start = architecture.build()
        own: object = plain(architecture, start, training=bool(rank))
    except Exception as error:
        own = first_line(error)
    dist.all_gather_object(yardsticks, own)
    if failures := [it for it in yardsticks if isinstance(it, str)]:
        return f"not built: {failures[0]}"
    is_static = static.why_not_static(Layout(start, None)) is None
    for engine, training in RUNS + NATIVE_RUNS * is_static:
        lr, expected = yardsticks[training]
        trainer = harness(architecture, start, engine, training, lr)
        assert (components_of(trainer).engine.schedule == "native") == ((engine, training) in NATIVE_RUNS)
        losses = [trainer.step(share(architecture, step, rank, RANKS)).loss for step in range(STEPS)]
        if found := difference(start, (losses, trainer.state_dict()), expected):
            verdict = "too sensitive" if is_too_sensitive(architecture, start, training, expected) else "WRONG"
            return f"{verdict}: {engine}, {'training' if training else 'eval'} mode: {found}"
    return "right, and natively too" if is_static else "right"


def judge_check(architecture: Architecture) -> str:
    """Collective. What the check of the first step says in bf16 and training mode, where it could most easily err."""
    try:
        torch.manual_seed(0)
        start = architecture.build()
        with torch.autocast("cpu", torch.bfloat16):
            architecture.loss(copy.deepcopy(start).train(), architecture.inputs(0)[:2])
    except Exception as error:
        return f"not built: {first_line(error)}"
    trainer = harness(architecture, start, "fsdp2", True, 0.01, precision="bf16")
    trainer.step(share(architecture, 0, dist.get_rank(), RANKS))
    outcome = components_of(trainer).loop.check.outcome
    return "passed" if outcome["status"] == "passed" else f"{outcome['status']}: {outcome['message']}"


def judge_all(function: object, chosen: list[Architecture]) -> dict[str, str]:
    """The ranks are started again after an architecture that ends them."""
    verdicts: dict[str, str] = {}

    def work(file: Path, remaining: list[Architecture]) -> None:
        warnings.simplefilter("ignore")
        for architecture in remaining:
            with contextlib.redirect_stdout(io.StringIO()):
                verdicts[architecture.name] = verdict = function(architecture)  # type: ignore[operator]
            if dist.get_rank() == 0:
                file.write_text(json.dumps(verdicts))
                print(f"{architecture.name}: {verdict}", flush=True)

    with TemporaryDirectory() as folder:
        (file := Path(folder, "verdicts.json")).write_text("{}")
        while remaining := [it for it in chosen if it.name not in verdicts]:
            try:
                on_ranks(RANKS, work, file, remaining[:20], timeout_s=120)
                verdicts |= json.loads(file.read_text())
            except (Crash, Refusal) as error:
                verdicts |= json.loads(file.read_text())
                culprit = next(it.name for it in remaining if it.name not in verdicts)
                verdicts[culprit] = f"FAILED: {error}"
                print(f"{culprit}: {verdicts[culprit]}", flush=True)
    return verdicts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm/*'")
    parser.add_argument("--check", action="store_true", help="try the check of the first step instead, in bf16")
    options = parser.parse_args()
    jobs.preload()
    transformers.logging.set_verbosity_error()
    chosen = [it for it in architectures() if any(fnmatch.fnmatch(it.name, pattern) for pattern in options.patterns)]
    verdicts = judge_all(judge_check if options.check else judge, chosen)
    counts = Counter((name.split("/")[0], verdict.split(":")[0]) for name, verdict in verdicts.items())
    print(table(["library", "verdict", "architectures"], [[*key, count] for key, count in sorted(counts.items())]))
    raise SystemExit(any(verdict.startswith(("WRONG", "FAILED", "differs")) for verdict in verdicts.values()))
