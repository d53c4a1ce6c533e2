import pytest
import torch

from harness.engines.on_demand.engine import OnDemandEngine
from harness.init import construction
from harness.optim import sharded
from harness.training import step
from tests.running import ENGINES, TOY, cli, engine_flags
from tests.training.test_validation import CNN


@pytest.mark.usually("fairscale-flat")
@pytest.mark.parametrize("engine", ENGINES)
def test_verify_passes_with_dropout_and_batchnorm(engine):
    extra = ["trainer.clip_norm=0.1", "init.mode=meta", "trainer.micro_batch_size=2"]
    output = cli("verify", *TOY, *CNN, *engine_flags(engine), *extra)
    assert "PASS" in output and "ok  step 3" in output and "dropout masks" in output


@pytest.mark.usually("bf16")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_verify_passes_in_half_precision(precision):
    assert "PASS" in cli("verify", *TOY, f"precision={precision}", "precision.init_scale=64")


def wrong_init():
    send = construction._broadcast_into
    construction._broadcast_into = lambda shard, values, *rest: send(
        shard, values if values is None else values + 1e-3, *rest
    )


def wrong_gradient():
    take = OnDemandEngine.take_gradients

    def spoilt(engine):
        gradients = take(engine)
        names = [shard.name for shard in engine.shards]
        gradients[names.index("blocks.1.up.bias")].mul_(1.1)
        return gradients

    OnDemandEngine.take_gradients = spoilt


def local_norm():
    step.sum_of_squares = lambda tensors: torch.ones(())


def no_decay():
    step_with = sharded.ShardedOptimizer.step
    sharded.ShardedOptimizer.step = lambda self, _, *rest: step_with(
        self, {group: {"weight_decay": 0.0} for group in self.groups}, *rest
    )


def lost_state():
    sharded.ShardedOptimizer.load_state_dict = lambda *_: None


@pytest.mark.usually("wrong_gradient-*", "lost_state-before a save and after its load")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (wrong_init, "the initial weights differ between the engine and the reference: embed.weight"),
        (wrong_gradient, "the gradients at step 1 differ between the engine and the reference: blocks.1.up.bias"),
        (local_norm, "the gradient norms at step 1"),
        (no_decay, "the updated weights at step 1 differ between the engine and the reference: embed.weight"),
        (lost_state, "before a save and after its load"),
    ],
)
def test_verify_fails_on_planted_faults(fault, message):
    assert message in cli("verify", *TOY, "init.mode=meta", status=1, before=fault)


def figures(output):
    return {line.rsplit(None, 1)[0]: float(line.split()[-1]) for line in output.split("\n\n")[1].splitlines()[1:]}


def test_plan_follows_the_arithmetic_of_sharding():
    common = ["plan", "+experiment=gpt_1b", "model.layers=3", "plan.world_size=16"]
    output = cli(*common)
    count, full = int(output.split()[0].replace(",", "")), figures(output)
    assert count == (50304 + 2048 + 2) * 2048 + 3 * (12 * 2048**2 + 13 * 2048)
    assert full["parameters"] == pytest.approx(4 * count / 16 / 2**30, rel=1e-3)
    assert full["optimizer"] == pytest.approx(2 * full["parameters"], rel=1e-3)
    assert figures(cli(*common, "engine=ddp"))["parameters"] == pytest.approx(16 * full["parameters"], rel=1e-3)
    assert figures(cli(*common, "engine.activation_checkpointing=true"))["activations"] < full["activations"]
    assert "\nfits" in output and "does not fit" in cli(*common, "plan.memory_gib=8", "task.chunked_loss=false")
    assert "\nfits" in cli(*common, "plan.memory_gib=8")
