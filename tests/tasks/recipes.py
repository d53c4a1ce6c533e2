"""Tasks as researchers write them, and a plain single-process loop that runs any of them."""

import contextlib
import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import harness
from harness import Trainer
from tests import reference
from tests.running import ENGINES, assert_close

BATCH, STEPS = 6, 4  # 19 samples end in a batch of one, which leaves the other ranks with none
RELAY = ("fairscale-flat", "fsdp2")


def points(length=19, seed=0, classes=3):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(length, 5, generator=generator)
    labels = (inputs[:, 0] + torch.randn(length, generator=generator)).mul(1.2).abs().long().clamp(max=classes - 1)
    return TensorDataset(inputs, labels)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(7, 7), norm(7)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


class Net(nn.Module):
    def __init__(self, outputs=3, norm=nn.LayerNorm):
        super().__init__()
        self.stem, self.blocks = nn.Linear(5, 7), nn.Sequential(Block(norm), Block(norm))
        self.head = nn.Linear(7, outputs)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def seeded(seed, kind=Net, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return kind(**options)


def shared_file(model, name):
    """Have rank 0 write the model's weights to a file, and return the file's name."""
    if dist.get_rank() == 0:
        os.replace(reference.start_weights(model, "unfinished"), f"{name}.safetensors")
    dist.barrier()
    return f"{name}.safetensors"


def trainer(engine, task, kind=Net, trainer=None, optimizer=reference.sgd, **settings):
    limits = {"batch_size": BATCH, "shuffle": False, "drop_last": False, "max_steps": STEPS} | (trainer or {})
    settings = {"precision": "fp32", "init": {"weights": shared_file(seeded(1, kind), "start")}} | settings
    return Trainer(kind, task, optimizer, engine=ENGINES.get(str(engine), engine), trainer=limits, **settings)


def train_to(job, step, data=None):
    batches = job.batches(data or points())
    return [job.step(next(batches)) for _ in range(step - job.steps)]


_folders = itertools.count()


def relay(make_task, engines=RELAY, data=None, **settings):
    """Train on each engine in turn, with a new task, resuming from the previous engine's checkpoint.

    Each engine makes an equal share of the steps. Returns the last trainer, and the statistics of all steps.
    """
    folder, stats = f"relay-{dist.get_world_size()}-{next(_folders)}", []
    for number, engine in enumerate(engines, start=1):
        job = trainer(engine, make_task(), **settings)
        job.load(folder, missing_ok=True)
        stats += train_to(job, STEPS * number // len(engines), data)
        job.path = job.save(folder)
        assert harness.training.trainer.components_of(job).loop.check.outcome.get("status", "passed") == "passed"
    return job, stats


def plain_loop(model, loss, data=None, also=(), after_step=lambda: None, batch=BATCH):
    """Train in plain PyTorch, and return each step's values. `loss(model, batch, step)` gives a scalar or a dict."""
    trainable = [param for param in (*model.parameters(), *also) if param.requires_grad]
    groups = [{"params": [param for param in trainable if param.dim() > 1]}]
    optimizer = reference.sgd(
        [*groups, {"params": [param for param in trainable if param.dim() < 2], "weight_decay": 0}]
    )
    logged = []
    for step, samples in zip(range(1, STEPS + 1), reference.in_order(data or points(), batch, False), strict=False):
        values = loss(model, default_collate(samples), step)
        values = values if isinstance(values, dict) else {"loss": values}
        values["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
        logged.append({name: value.item() for name, value in values.items()})
    return logged


def assert_trained_alike(job, stats, model, logged, tolerance=2e-5):
    torch.testing.assert_close(
        [{"loss": outcome.loss} | outcome.parts for outcome in stats], logged, rtol=0, atol=tolerance
    )
    assert_close(job.state_dict(), model.state_dict(), tolerance)


def outputs_of(model, data):
    with torch.no_grad():
        return model.eval()(data.tensors[0])


@contextlib.contextmanager
def output_has(*phrases, lacks=()):
    """Assert that, inside the block, rank 0 prints all `phrases` and nothing of `lacks`."""
    with open(f"printed-{dist.get_rank()}", "w+") as file, contextlib.redirect_stdout(file):
        yield
        file.seek(0)
        printed = [file.read()]
    dist.broadcast_object_list(printed, 0)
    assert all(phrase in printed[0] for phrase in phrases) and not any(phrase in printed[0] for phrase in lacks), (
        printed[0]
    )


class Plain:
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


def contrastive(outputs, others, scale):
    logits = scale * F.normalize(outputs) @ F.normalize(others).T
    weights = torch.arange(1.0, len(logits) + 1, device=logits.device)  # so that the order of the rows matters
    losses = F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="none")
    return (losses * weights).mean()


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def loss(self, model, batch):
        views = [harness.all_gather(model(view)) for view in (batch[0], batch[0].roll(1, 1))]
        return contrastive(*views, self.scale)


class LocalNegatives:
    def loss(self, model, batch):
        return contrastive(model(batch[0]), model(batch[0].roll(1, 1)), 2.0)


class OwnGather:
    def loss(self, model, batch):
        own = model(batch[0])
        dist.all_gather(everyone := [torch.empty_like(own) for _ in range(dist.get_world_size())], own.detach())
        return (own @ torch.cat(everyone).T).square().mean()


class FunctionalGather:
    def loss(self, model, batch):
        own = model(batch[0])
        gather = getattr(funcol, "all_gather_single", funcol.all_gather_tensor)
        return (own @ gather(own.detach(), 0, dist.group.WORLD).T).square().mean()


class Miscounted:
    """A task whose loss is a weighted mean, but which lacks the matching `count`."""

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], torch.tensor([0.1, 3.0, 1.0]))


def with_batchnorm(outputs=3):
    return Net(outputs, nn.BatchNorm1d)
