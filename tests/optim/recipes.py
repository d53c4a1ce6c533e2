"""A model, optimizers as users write them, and both sides of a comparison: the harness, and a plain loop."""

import itertools
import math
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn

from harness import HarnessError, Trainer
from tests import reference, toys
from tests.running import ENGINES, assert_close, on_ranks

BATCH = 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(19)
        self.up = nn.Linear(19, 37)
        self.down = nn.Linear(37, 19)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its matrices are large enough for timm's Adafactor to factor them, and no rank count divides them."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 19)
        self.mix = nn.Conv1d(19, 19, 3, padding=1)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm = nn.LayerNorm(19)
        self.head = nn.Linear(19, 11)

    def no_weight_decay(self):
        return {"embed"}

    def forward(self, tokens):
        x = self.mix(self.embed(tokens).mT).mT
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def usual_groups(model):
    """Return two parameter groups, of which only the matrices have weight decay."""
    named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    matrices, others = ([pair for pair in named if (pair[1].dim() > 1) == wanted] for wanted in (True, False))
    return [{"params": matrices}, {"params": others, "weight_decay": 0.0}] if matrices else []


def plain_loop(model, steps, *stepped, before_step=lambda step: None, start=0, clip=math.inf):
    """Train in one process and return the weights. `stepped` has the optimizers, followed by their schedulers."""
    for step, samples in enumerate(itertools.islice(reference.in_order(toys.Tokens(), BATCH), start, steps), start + 1):
        before_step(step)
        reference.mean_loss(model, samples).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        for stepper in stepped:
            stepper.step()
        model.zero_grad()
    return model.state_dict()


def plain(optimizer, steps, kind=Net):
    """Return the weights after a single-process run. `optimizer` is a function from groups to an optimizer."""
    model = reference.fresh(kind)
    built = optimizer(usual_groups(model))
    getattr(built, "train", int)()
    plain_loop(model, steps, built)
    getattr(built, "eval", int)()
    return model.state_dict()


def trainer(engine, optimizer, kind=Net, trainer=None, init=None, task="causal_lm", **settings):
    weights = reference.start_weights(reference.fresh(kind), f"start-{os.getpid()}.safetensors")
    limits = {"batch_size": BATCH, "shuffle": False, "check_first_step": False} | (trainer or {})
    settings = {"precision": "fp32", "init": {"weights": weights} | (init or {})} | settings
    # Each rank has written its own copy of the weights, so the ranks' configs must not name it.
    if dist.get_rank() == 0:
        os.replace(weights, "start.safetensors")
    dist.barrier()
    settings["init"]["weights"] = (init or {}).get("weights", "start.safetensors")
    return Trainer(kind, task, optimizer, engine=ENGINES.get(str(engine), engine), trainer=limits, **settings)


def train_to(job, step):
    batches = job.batches(toys.Tokens())
    return [job.step(next(batches)) for _ in range(step - job.steps)]


def run(engine, optimizer, steps, **settings):
    job = trainer(engine, optimizer, **settings)
    train_to(job, steps)
    return job.state_dict()


_folders = itertools.count()


def resumed(engines, optimizer, steps, **settings):
    """Return the weights of a run that each of the engines trains for an equal part of the steps."""
    folder = f"relay-{dist.get_world_size()}-{next(_folders)}"
    for number, engine in enumerate(engines, start=1):
        job = trainer(engine, optimizer, **settings)
        job.load(folder, missing_ok=True)
        train_to(job, steps * number // len(engines))
        job.save(folder)
    return job.state_dict()


def assert_matches(actual, expected, tolerance=2e-5):
    assert_close(actual, expected, tolerance)
    assert not torch.equal(expected["head.weight"], reference.fresh(Net).head.weight)


def refusal_of(function):
    """Return the text of the error that `function` raises on all ranks."""
    try:
        function()
    except HarnessError as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("nothing was refused")


def run_cases(cases, folder, ranks=2):
    """Run all cases in one start of the ranks, and return each case's failure, or None."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        try:
            by_rank = on_ranks(ranks, outcomes_of, cases)
        except HarnessError as error:
            return dict.fromkeys(cases, f"the ranks did not finish: {error}")
    return {name: next(filter(None, (rank[name] for rank in by_rank)), None) for name in cases}


def outcomes_of(cases):
    """Return this rank's failure of each case, or None. A case fails on all ranks alike, so later ones can run."""
    outcomes = {}
    for name, case in cases.items():
        try:
            outcomes[name] = case() and None
        except (AssertionError, HarnessError):
            outcomes[name] = traceback.format_exc()
    return outcomes


class Own(torch.optim.Optimizer):
    """SGD with momentum and a trust ratio, which needs each whole parameter. Subclasses add one habit each."""

    def __init__(self, groups, lr=0.05):
        super().__init__(groups, {"lr": lr})

    def with_gradients(self):
        return [(group, param) for group in self.param_groups for param in group["params"] if param.grad is not None]

    def update(self, group, parameter, scale=1.0):
        state = self.state[parameter]
        state["momentum"] = 0.9 * state.get("momentum", 0) + parameter.grad * scale
        trust = min(1.0, (parameter.norm().item() + 0.1) / (state["momentum"].norm().item() + 0.1) / 9)
        parameter.sub_(state["momentum"], alpha=group["lr"] * trust)

    @torch.no_grad()
    def step(self):
        for group, parameter in self.with_gradients():
            self.update(group, parameter)
