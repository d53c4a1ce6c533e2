"""A fairscale script's run, saved without metadata in the middle of an epoch, goes on as if it had never stopped."""

import itertools
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from harness import Refusal, Trainer
from harness.engines.on_demand import fairscale_patches
from harness.pretrained import script_progress
from tests import reference, toys
from tests.optim.recipes import Net
from tests.running import TOY, assert_close, cli, logged, on_ranks, stored

SAVED_AT, STEPS = 8, 14  # An epoch has 5 steps.
# Whether the blocks' wrappers flatten, and whether the outer one does. None means no wrapper.
WRAPPINGS = {"flat": (True, True), "unflattened": (False, False), "mixed": (False, True), "one-wrapper": (None, True)}


def data():
    tokens = torch.randint(11, (33, 6), generator=torch.Generator().manual_seed(0))
    return TensorDataset(tokens, (tokens * 3 + 1) % 11)


def factor(step):
    return (step + 1) / 3 if step < 3 else (1 + math.cos(math.pi * (step - 3) / (STEPS - 3))) / 2


def script(name):
    """Train with fairscale alone, save halfway, and return the weights at the end."""
    fairscale_patches.install("cpu")
    wrap = partial(FullyShardedDataParallel, compute_device=torch.device("cpu"))
    model, (inner, outer) = reference.fresh(Net), WRAPPINGS[name]
    if inner is not None:
        model.blocks = nn.ModuleList(wrap(block, flatten_parameters=inner) for block in model.blocks)
    model = wrap(model, flatten_parameters=outer)
    optimizer, sampler = reference.adamw(model.parameters()), DistributedSampler(data(), seed=7)
    scheduler, step = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), 0
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(data(), 2, sampler=sampler, drop_last=True):
            nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
            if (step := step + 1) == SAVED_AT:
                state = {
                    "model": model.local_state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "step": step,
                    "epoch": epoch,
                }
                scaler = torch.amp.GradScaler("cpu", init_scale=512).state_dict() | {"_growth_tracker": 5}
                Path(name).mkdir(exist_ok=True)
                torch.save(
                    state | {"scaler": scaler, "scheduler": scheduler.state_dict()}, f"{name}/rank{dist.get_rank()}.pt"
                )
            if step == STEPS:
                return {key: value.clone() for key, value in model.state_dict().items()}


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("scripts"))
        return folder, on_ranks(3, lambda: {name: script(name) for name in WRAPPINGS})[0]


def taking_over(shards, engine="fsdp2", model=Net, init=(), **settings):
    defaults = {"trainer": {"batch_size": 6, "max_steps": STEPS}, "loader": {"sampler_seed": 7}}
    defaults |= {
        "scheduler": {"name": "cosine", "warmup_steps": 3},
        "param_groups": [{"match": "*", "weight_decay": 0.1}],
    }
    init = dict.fromkeys(("weights", "optimizer_state", "progress"), str(shards)) | {"steps_per_epoch": 5} | dict(init)
    return Trainer(model, "causal_lm", reference.adamw, engine=engine, init=init, **defaults | settings)


def test_each_wrapping_ends_with_the_scripts_own_weights(scripts):
    def run():
        for (name, expected), engine in zip(scripts[1].items(), ("fsdp2", "fairscale", "ddp", "fsdp1"), strict=True):
            job = taking_over(scripts[0] / name, engine)
            assert job.steps == SAVED_AT
            job.fit(data())
            assert_close(job.state_dict(), expected)

    on_ranks(2, run)


class StopsEarly:
    def on_step_end(self, trainer, stats):
        if stats.step == SAVED_AT + 1:
            trainer.request_stop()


def test_by_command_across_a_resume_and_with_the_loss_scale(scripts):
    job = ["train", *TOY, f"model._target_={Net.__module__}.Net", f"data.train._target_={__name__}.data", "~data.val"]
    job += [f"init.{key}={scripts[0]}/flat" for key in ("weights", "optimizer_state", "progress")]
    job += ["trainer.batch_size=6", f"trainer.max_steps={STEPS}", "scheduler=cosine", "scheduler.warmup_steps=3"]
    job += ["loader.sampler_seed=7", "init.steps_per_epoch=5", "param_groups=[{match:'*',weight_decay:0.1}]"]
    output = cli(*job, f"+callbacks.stop._target_={__name__}.StopsEarly", "hydra.run.dir=run")
    rate = f"{0.01 * factor(SAVED_AT):.6g}"
    assert f"learning rate was {rate}; this run's next rate is {rate}" in " ".join(output.split())
    cli("train", "resume=run", "hydra.run.dir=run", "launch.nproc=3")
    assert_close(stored("run")["model"], scripts[1]["flat"])
    cli(*job, "precision=fp16", "precision.growth_interval=7", "hydra.run.dir=half")
    assert logged("half", "train/loss_scale")[:3] == [(9, 512), (10, 512), (11, 1024)]


def test_what_cannot_be_known_is_refused(scripts):
    shards = scripts[0] / "flat"

    def wider():
        model = Net()
        model.blocks[1].extra = nn.Linear(3, 3)
        return model

    def run():
        cases = {
            "each of the 2 file": lambda: taking_over(shards / "rank[01].pt"),
            "blocks.1.flat_param_0 .* is not a shard": lambda: taking_over(shards, model=wider),
            "Set loader.sampler_seed": lambda: taking_over(shards, loader={}).fit(data()),
            "reach epoch 4": lambda: taking_over(
                shards, init={"steps_per_epoch": 2}, trainer={"batch_size": 16, "max_steps": STEPS}
            ).fit(data()),
            "5 or 6 steps": lambda: taking_over(shards, init={"steps_per_epoch": None}).fit(data()),
            "drop_last=false": lambda: taking_over(shards, init={"steps_per_epoch": 6}).fit(data()),
            "place in a stream": lambda: taking_over(shards, loader={}).fit(toys.Stream()),
        }
        for message, case in cases.items():
            with pytest.raises(Refusal, match=message):
                case()
        job = taking_over(shards, loader={}, init={"data_position": False})
        assert job.fit(toys.Stream())["step"] == STEPS

    on_ranks(1, run)


@pytest.mark.parametrize(("length", "drop_last"), [(30, False), (30, True), (31, True)])
def test_the_next_batch_is_the_scripts_whatever_became_of_the_short_one(length, drop_last):
    samples, batches = list(range(length)), []
    samplers = [DistributedSampler(samples, 2, rank) for rank in range(2)]
    loaders = [DataLoader(samples, 4, sampler=sampler, drop_last=drop_last) for sampler in samplers]
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        batches += [sorted(torch.cat(parts).tolist()) for parts in zip(*loaders, strict=True)]
    torch.save({"step": 6}, "a.pt")

    def run():
        init, limits = {"progress": "a.pt", "steps_per_epoch": len(loaders[0])}, {"drop_last": len(loaders[0]) == 3}
        job = Trainer(Net, init=init, trainer={"batch_size": 8} | limits, loader={"sampler_seed": 0})
        return sorted(next(job.batches(TensorDataset(torch.arange(length)))).parts[0][0][0].tolist())

    assert on_ranks(1, run) == [batches[6]]


SCALER = {"scale": 8.0, "_growth_tracker": 0}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({}, (10, 10)),
        ({"iter_num": 9}, (10, 10)),
        ({"global_step": 12, "amp": SCALER, "lr": {"last_epoch": 10}}, (12, 10)),
        ({"step": 12, "amp": SCALER, "lr": {"last_epoch": 1}}, (12, 12)),
        ({"iter_num": 10, "config": {"steps": 14, "step": 12}, "amp": SCALER}, (10, 10)),
        ({"config": {"steps": 14}, "amp": SCALER}, (10, 10)),
        ({"step": 40}, "its optimizer has made 10 updates"),
    ],
)
def test_the_ways_in_which_scripts_count(content, expected):
    torch.save(content | {"opt": {"state": {0: {"step": torch.tensor(10.0)}}, "param_groups": [{"lr": 1}]}}, "a.pt")
    if isinstance(expected, str):
        with pytest.raises(Refusal, match=expected):
            script_progress.read("a.pt")
    else:
        assert script_progress.read("a.pt")[:2] == expected
