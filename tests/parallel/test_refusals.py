"""A mesh or a plan that cannot give the right result is refused, with the cause."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import HarnessError, Refusal
from harness.engines.layout import ParamInfo
from harness.parallel.tensor import Cut
from harness.planning.simulated import SimulatedGroup
from tests.parallel import cases
from tests.parallel.cases import MODELS, Texts, UsersModel, published
from tests.running import TOY, on_ranks, refused


def refusal_of(model, engine, ranks=2, steps=1, **settings):
    with pytest.raises(Refusal) as caught:
        on_ranks(ranks, lambda: cases.train_to(cases.trainer(model, engine, **settings), steps) and None)
    return str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (
            "engine=fairscale engine.tp_size=2",
            "engine=fairscale cannot do tensor parallelism (engine.tp_size). Use engine=fsdp2.",
        ),
        ("engine=fsdp1 engine.ep_size=2", "engine=fsdp1 cannot do expert parallelism"),
        ("engine.schedule=on_demand engine.tp_size=2", "engine.schedule=on_demand cannot do tensor parallelism"),
        ("engine=fairscale lora.rank=2 lora.quantize=nf4", "Use engine=fsdp2 or engine=ddp."),
        (
            "engine.tp_size=4 launch.nproc=6",
            "engine.tp_size=4 does not divide the job's 6 rank(s). These sizes would: 1, 2, 3, 6.",
        ),
        ("engine.tp_size=2 engine.cp_size=2 launch.nproc=6", "engine.cp_size=2 does not divide"),
    ],
)
def test_before_any_rank_starts(overrides, cause):
    assert cause in refused("train", *TOY, *overrides.split())


SIX_HEADS = partial(published, "llama", hidden_size=24, num_attention_heads=6, num_key_value_heads=3)
MISFITS = {
    "key-value-heads": (
        SIX_HEADS,
        {"tp_size": 2},
        "3 heads of model.layers.0.self_attn.k_proj. These sizes would: 1, 3, 6.",
    ),
    "heads": (partial(SIX_HEADS, num_attention_heads=3), {"cp_size": 2}, "These sizes would: 1, 3."),
    "experts": (partial(MODELS["qwen3_moe"], num_experts=3), {"ep_size": 2}, "3 experts. These sizes would: 1, 3."),
    "no-experts": (MODELS["llama"], {"ep_size": 2}, "has no experts"),
    "no-plan": (UsersModel, {"tp_size": 2}, "has no plan for tensor parallelism"),
    "own-blocks": (UsersModel, {"cp_size": 2}, "neither the built-in ones nor transformers' own"),
    "recurrent": (partial(published, "mamba"), {"cp_size": 2}, "mixes tokens outside attention"),
    "layerdrop": (partial(published, "opt", layerdrop=0.1), {"cp_size": 2}, "skips layers at random"),
    "typo": (UsersModel, {"tp_size": 2, "tp_plan": {"blocks.0.upp": "colwise"}}, "Did you mean up?"),
    "style": (UsersModel, {"tp_size": 2, "tp_plan": {"up": "columnwise"}}, "Did you mean colwise?"),
    "not-linear": (UsersModel, {"tp_size": 2, "tp_plan": {"embed": "colwise"}}, "no plain nn.Linear"),
}


@pytest.mark.usually("key-value-heads", "recurrent", "typo")
@pytest.mark.parametrize("misfit", MISFITS)
def test_before_any_weight_is_loaded(misfit):
    model, engine, cause = MISFITS[misfit]
    assert cause in refusal_of(model, engine, init={"weights": "no-such-file.safetensors"})


def zero_initialised():
    model = UsersModel(dropout=0.1)
    for block in model.blocks:  # No mistake before these layers then shows in the first loss.
        nn.init.zeros_(block.out.weight)
    return model


WRONG_PLANS = {
    "fused-qkv": (UsersModel.PLAN | {"qkv": "colwise"}, "the input of blocks.0.out differs"),
    "fused-gate": (UsersModel.PLAN | {"blocks.*.up": "colwise"}, "the input of blocks.0.down differs"),
    "no-partner": ({"qkv": "qkv_colwise"}, "cannot be multiplied"),
    "part-of-the-logits": ({"head": "colwise"}, "does not divide"),
}


@pytest.mark.usually("fused-qkv-bf16")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("plan", WRONG_PLANS)
def test_a_wrong_plan_stops_even_if_its_loss_is_right_and_no_copy_is_checked(plan, precision):
    engine, settings = {"tp_size": 2, "tp_plan": WRONG_PLANS[plan][0]}, {"check_first_step": False}
    assert WRONG_PLANS[plan][1] in refusal_of(zero_initialised, engine, trainer=settings, precision=precision)


def test_the_first_step_compares_gradients():
    def run():
        from harness.engines.native.fsdp2 import NativeFsdp2

        NativeFsdp2._sum_over_tp = lambda *_: None  # The loss is still exactly right.
        cases.train_to(cases.trainer(MODELS["qwen3"], {"tp_size": 2}), 1)

    with pytest.raises(Refusal, match="the gradients differ from those of an unsharded copy: .*q_norm"):
        on_ranks(2, run)


class WithCache:
    def loss(self, model, batch):
        return model(batch[0]).logits.square().mean()


@pytest.mark.exhaustive
def test_the_check_divides_the_tokens_even_if_the_task_leaves_the_cache_on():
    def mixing():
        model = MODELS["llama"]()
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
        return model

    settings = {"task": WithCache(), "trainer": {"check_first_step": False}}
    assert "adds to its input differs" in refusal_of(mixing, {"cp_size": 2}, **settings)


class Penalised:
    def loss(self, model, batch):
        return model(batch[0]).square().mean() + model.tokens.weight.square().sum()


@pytest.mark.exhaustive
def test_a_slice_of_a_weight_is_never_taken_for_the_whole():
    assert "tokens.weight is used outside its layer" in refusal_of(MODELS["gpt"], {"tp_size": 2}, task=Penalised())


def test_a_negative_token_fails_as_it_does_in_one_process():
    def run():
        job = cases.trainer(MODELS["gpt"], {"tp_size": 2}, in_script=True)
        job.predict(torch.tensor([[1, -1, 2, 3]]))

    with pytest.raises(HarnessError, match="index out of range"):
        on_ranks(2, run)


def test_peers_must_be_given_the_same_batch():
    def run():
        job, data = cases.trainer(MODELS["gpt"], {"cp_size": 2}, in_script=True), Texts()
        job.step(data[job.data_rank : job.data_rank + 2])
        job.step(data[job.rank : job.rank + 2])

    with pytest.raises(Refusal, match="different batches. Divide data by the trainer's data_rank"):
        on_ranks(2, run)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(4, 9), st.integers(1, 3), st.booleans())
def test_the_ranks_slices_cover_a_parameter_once(size, parts, rows, columns, is_colwise):
    shape = torch.Size([parts * rows, columns] if is_colwise else [columns, rows])
    whole, seen = torch.arange(shape.numel()).view(shape), []
    for rank in range(size):
        group = SimulatedGroup(size)
        group.rank = rank
        param = ParamInfo(0, shape, True, cut=Cut(group, 0, parts) if is_colwise else Cut(group, 1))
        local = param.local_region.take(whole).view(param.local_shape)
        pieces = [group.chunk(part, 0) for part in whole.chunk(parts)] if is_colwise else [group.chunk(whole, 1)]
        assert torch.equal(local, torch.cat(pieces))
        seen += local.flatten().tolist()
    assert sorted(seen) == list(range(shape.numel()))
