"""FSDP and tensor parallelism together on one 2x2 mesh, where a rank's part of a weight is no flat range."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness import Trainer
from harness.distributed.world import current_world
from harness.engines.boxes import Box
from harness.engines.shards import gather_whole
from harness.training.trainer import parts_of
from tests import reference, toys
from tests.engines.test_native import SMALL_GPT
from tests.running import ENGINES, assert_close, on_ranks, stored

ADAMW = partial(reference.adamw, eps=1e-4)  # the keys' biases have no gradient but rounding errors
PLAN = {"blocks.*.mlp.0": ColwiseParallel(), "blocks.*.mlp.2": RowwiseParallel()}


def parallel_gpt():
    return parallelize_module(SMALL_GPT(), current_world().mesh(2).device_mesh["tp"], PLAN)


class Gradients:
    """A callback that keeps the first step's whole gradients."""

    def on_before_update(self, trainer):
        if trainer.steps == 0:
            sharded = parts_of(trainer).loop.updater.optimizer.gradients
            self.whole = {shard.name: gather_whole(shard, values, current_world()) for shard, values in sharded}


def trainer(model, engine, **settings):
    limits = {"batch_size": 7, "micro_batch_size": 2, "shuffle": False, "clip_norm": 0.5, "check_first_step": False}
    weights = {"weights": "start.safetensors"}
    return Trainer(model, "causal_lm", ADAMW, engine=ENGINES[engine], trainer=limits, init=weights, **settings)


def train_to(job, step):
    return [job.step(batch) for batch in itertools.islice(job.batches(toys.Tokens()), step - job.steps)]


def on_2x2(function):
    return on_ranks(4, lambda: dataclasses.replace(current_world(), tp_size=2).run(function))[0]


def test_gradients_and_a_resume_across_meshes_are_plain_pytorchs():
    model = reference.fresh(SMALL_GPT)
    reference.start_weights(model)
    reference.mean_loss(model, list(toys.Tokens())[:7]).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    losses, norms, _ = reference.train(model, reference.in_order(toys.Tokens(), 7), 6, ADAMW, clip=0.5)

    def first_third():
        job = trainer(parallel_gpt, "fsdp2-native", callbacks=[seen := Gradients()])
        stats, engine = train_to(job, 2), parts_of(job).engine
        job.save("run")
        boxes = {shard.name: shard.region.boxes for shard in engine.shards}
        return stats, seen.whole, boxes["blocks.0.mlp.2.weight"], engine.mesh.device_mesh.mesh_dim_names

    def goes_on(model, engine, step):
        job = trainer(model, engine)
        job.load("run")
        stats = train_to(job, step)
        job.save("run")
        return stats, job.validate(toys.Tokens(9, seed=1)), job.state_dict()

    stats, seen, boxes, names = on_2x2(first_third)
    assert names == ("dp_shard", "tp") and boxes == (Box((0, 0), (5, 20)),)
    assert_close(seen, gradients, 1e-6)
    stats += on_ranks(3, goes_on, SMALL_GPT, "fairscale-flat", 4)[0][0]
    last, metrics, state = on_2x2(partial(goes_on, parallel_gpt, "fsdp2-native", 6))
    stats += last
    assert [it.loss for it in stats] == pytest.approx(losses, abs=1e-5) and {it.samples for it in stats} == {7}
    assert [it.grad_norm for it in stats] == pytest.approx(norms, abs=1e-5)
    assert_close(state, model.state_dict())
    assert_close(stored("run/step-00000006")["model"], state, 0)
    with torch.no_grad():
        expected = reference.mean_loss(model, list(toys.Tokens(9, seed=1))).item()
    assert (metrics["val/loss"], metrics["val/samples"]) == (pytest.approx(expected, abs=1e-5), 9)
