"""Whatever trains in plain PyTorch trains the same on every engine. One start of the ranks runs all the models."""

import copy
import itertools
import traceback
from functools import cache, partial

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import default_collate

from harness import HarnessError, Refusal, Trainer
from harness.engines.on_demand.collective_schedule import Operation, merge
from harness.training.trainer import components_of
from tests import habits, reference, toys
from tests.running import ENGINES, ON_DEMAND, SHARDED, assert_close, on_ranks, train

STEPS, BATCH = 4, 5


def build(kind):
    """Return a model of this class with fixed weights, whatever seeding the harness has done."""
    model = kind()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in [*model.named_parameters(), *model.named_buffers()]:
        tensor = parameter.detach()
        if tensor.dim() and tensor.is_floating_point() and ".parametrizations.weight.0.base" not in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.3)
        elif tensor.dim():
            tensor.copy_(torch.eye(*tensor.shape))
    return model


@cache
def plain(kind, between_steps=lambda model, step: None):
    """Train in plain PyTorch, and return the losses and the final state dict."""
    model, losses = build(kind), []
    matrices, others = (
        [parameter for parameter in model.parameters() if (parameter.dim() >= 2) == wanted] for wanted in (True, False)
    )
    optimizer = reference.sgd([{"params": matrices}, {"params": others, "weight_decay": 0.0}])
    for samples in itertools.islice(reference.in_order(toys.Tokens(), BATCH), STEPS):
        loss = habits.Task().loss(model, default_collate(samples))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        between_steps(model, len(losses))
        losses.append(loss.item())
    return losses, model.state_dict()


def trainer(kind, engine, precision="fp32", **settings):
    settings = {"batch_size": BATCH, "shuffle": False} | settings
    return Trainer(
        partial(build, kind), habits.Task(), reference.sgd, engine=engine, precision=precision, trainer=settings
    )


def matches_plain_pytorch(kind, engine, precision="fp32", tolerance=2e-5, validations=2, **settings):
    """Compare a run with plain PyTorch. Its validations must change nothing, and its first-step check must pass."""
    job, losses = trainer(kind, engine, precision, **settings), []
    for batch in itertools.islice(job.batches(toys.Tokens()), STEPS):
        losses.append(job.step(batch).loss)
        if len(losses) <= validations:
            job.validate(toys.Tokens(3, seed=1))
    state = job.state_dict()
    assert losses == pytest.approx(plain(kind)[0], abs=tolerance, rel=tolerance)
    assert_close(state, plain(kind)[1], tolerance)
    assert components_of(job).loop.check.outcome["status"] == "passed"


def outcomes(cases):
    """Return the failures of `cases` on this rank. An assertion fails on all ranks, so later cases can still run."""
    found = {}
    for name, case in cases.items():
        try:
            found[name] = case()
        except AssertionError:
            found[name] = traceback.format_exc()
    return {name: failure for name, failure in found.items() if failure}


def check_all(nproc, kinds, *args, **settings):
    for kind in kinds:
        plain(kind)
    cases = {kind.__name__: partial(matches_plain_pytorch, kind, *args, **settings) for kind in kinds}
    failures = on_ranks(nproc, outcomes, cases)[0]
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())


@pytest.mark.usually("fsdp2")
@pytest.mark.parametrize("engine", ON_DEMAND)
def test_default_settings(engine):
    check_all(2, habits.ALL + habits.ON_CPU_ONLY, ENGINES[engine])


@pytest.mark.usually("fsdp2-2-1")
@pytest.mark.parametrize(
    ("engine", "nproc", "half"),
    [("fsdp2", 2, 1), ("fsdp2", 3, 0), ("fairscale", 3, 1), ("ddp", 3, 0), ("ddp", 3, 1), ("fsdp1-flat", 1, 0)],
)
def test_micro_batches_padding_and_recomputation(engine, nproc, half):
    config = ENGINES[engine] | {"activation_checkpointing": True}
    check_all(
        nproc, habits.SAME_FOR_ANY_MICRO_BATCHES[half::2], config, micro_batch_size=1 if nproc > 1 else 3, validations=0
    )


@pytest.mark.usually("fsdp2")
@pytest.mark.parametrize("engine", ON_DEMAND)
def test_recomputation_changes_no_state_and_sees_what_the_first_run_saw(engine):
    check_all(2, [habits.Counts, habits.MomentumTeacher], ENGINES[engine] | {"activation_checkpointing": True})


@pytest.mark.usually("fsdp2-keep_matmuls")
@pytest.mark.parametrize("selection", [{"keep_matmuls": True}, {"recompute_every": 2}], ids=",".join)
@pytest.mark.parametrize("engine", ["fsdp2", "fairscale-flat", "fsdp1", "ddp"])
def test_selective_recomputation(engine, selection):
    kinds = [*HARDEST, habits.Counts, habits.Penalised]
    check_all(2, kinds, ENGINES[engine] | {"activation_checkpointing": True} | selection)


HARDEST = [habits.Hooked, habits.ReturnsAView, habits.Clamps, habits.DropsLayers, habits.Adversarial, habits.Thaws]


@pytest.mark.usually("fairscale-grad_op")
@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("fsdp2", {"sharding": "hybrid", "shard_size": 2}),
        ("fsdp1", {"sharding": "hybrid", "shard_size": 2}),
        ("fairscale-flat", {"sharding": "grad_op", "cpu_offload": True}),
        ("fsdp1-flat", {"wrap": ["Linear", "Embedding"], "cpu_offload": True}),
        ("fairscale", {"wrap": ["Linear", "LayerNorm"]}),
    ],
    ids=["fsdp2-hybrid", "fsdp1-hybrid", "fairscale-grad_op", "fsdp1-layers", "fairscale-layers"],
)
def test_other_ways_to_shard(engine, options):
    check_all(4 if "shard_size" in options else 2, HARDEST, ENGINES[engine] | options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["fsdp2", "fsdp1", "fairscale-flat", "ddp"])
def test_half_precision(engine):
    """Hooks see unscaled gradients, and a teacher that moves in small steps is kept in fp32."""
    kinds = [*HARDEST, habits.MovesItsTeacherInOneCall, habits.LimitsRows, habits.Penalised, habits.OddParameters]
    check_all(2, kinds, ENGINES[engine], {"name": "fp16", "init_scale": 256}, 1e-2)


@pytest.mark.usually("fairscale-flat")
@pytest.mark.parametrize("engine", [name for name in SHARDED if name in ON_DEMAND])
def test_units_are_resharded_however_they_are_used(engine):
    def most_unsharded(kind):
        job = trainer(kind, ENGINES[engine], check_first_step=False)
        unsharder, counts = components_of(job).engine._unsharder, []
        finish = unsharder._finish_unshard
        unsharder._finish_unshard = lambda state: (finish(state), counts.append(len(unsharder.unsharded)))
        for batch in itertools.islice(job.batches(toys.Tokens()), 2):
            job.step(batch)
        return max(counts), len(unsharder.unsharded)

    kinds = [habits.Net, habits.Penalised, habits.CallsForward, habits.DropsLayers, habits.ReturnsObjects]
    kinds += [habits.GradientPenalty, habits.CheckpointsReentrantly, habits.OffloadsActivations]
    assert on_ranks(2, lambda: [most_unsharded(kind) for kind in kinds])[0] == [(2, 0)] * len(
        kinds
    )  # the root and one block


@pytest.mark.exhaustive
def test_the_notes_say_what_was_done_and_what_it_costs():
    def notes(kind, *flags):
        output = train(kind, f"model._target_=tests.habits.{kind}", *flags)
        return [line for line in output.split("step 1")[0].splitlines() if line.startswith("note:")]

    [outside] = notes("UsesABlocksWeight", "engine.wrap=[Block]")
    assert "blocks.0.down.weight, blocks.1.up.weight, blocks.2.up.weight (at " in outside and "habits.py:" in outside
    assert outside.endswith("gathered on demand there: up to 1.9 KiB more a rank")
    changed, held = notes("Clamps")[0], notes("ReturnsAView")[1]
    assert "self.scale.data.clamp_(0, 0.75)" in changed and "kept whole and in fp32: 1.4 KiB more a rank" in changed
    assert "blocks.0, blocks.1, blocks.2 cannot be freed" in held
    assert any(
        "each of a step's 3 micro-batches changes" in note for note in notes("Counts", "trainer.micro_batch_size=1")
    )
    assert notes("Net") == []


class Sparse(habits.Net):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, habits.WIDTH, sparse=True)


class FollowsItsSamples(habits.Net):
    def body(self, x):
        self.blocks[1].norm.bias.data.lerp_(x.detach().mean((0, 1)), 0.1)
        return super().body(x)


class LimitsTiedRows(habits.Net):
    """The tied head reads every row, but each rank has renormalised different rows."""

    def __init__(self):
        super().__init__()
        self.embed.max_norm, self.head.weight = 0.1, self.embed.weight

    def forward(self, tokens):
        return super().forward(tokens[:, :1]).expand(-1, tokens.shape[1], -1)


class Grows(habits.Net):
    def body(self, x):
        self.head.bias.data = torch.zeros(12)


class Replaces(habits.Net):
    def body(self, x):
        self.head.bias = nn.Parameter(torch.zeros(11))
        return super().body(x)


@pytest.mark.parametrize("engine", ["fsdp2", "fairscale-flat", "ddp"])
def test_what_has_no_right_answer_is_refused_before_the_first_update(engine):
    expected = {
        Sparse: r"embed.weight gets sparse gradients.*habits.py:\d+ in forward.*sparse=False",
        FollowsItsSamples: r"blocks.1.norm.bias is changed in place, and differently.*lerp_.*All-reduce",
        LimitsTiedRows: r"embed.weight is changed in place, and differently.*self.embed\(tokens\)",
        Grows: r"head.bias is given the shape \[12\].*torch.zeros\(12\)",
        Replaces: "replaced or removed during the run: head.bias",
    }

    def run():
        for kind, message in expected.items():
            job = trainer(kind, ENGINES[engine])
            with pytest.raises(Refusal, match=f"(?s){message}"):
                job.step(next(job.batches(toys.Tokens())))
            assert job.steps == 0

    on_ranks(2, run)


class ChangesItsResult(habits.Net):
    def body(self, x):
        return super().body(x).tanh().mul_(2)


def test_autograd_still_notices_a_saved_tensor_that_was_changed():
    with pytest.raises(HarnessError, match="modified by an inplace operation"):
        on_ranks(2, matches_plain_pytorch, ChangesItsResult, ENGINES["fsdp2"])


class CallsOnOneRank(habits.Net):
    def body(self, x):
        if torch.distributed.get_rank():
            torch.distributed.all_reduce(torch.ones(1))
        return super().body(x)


class CallsFunctionallyOnOneRank(habits.Net):
    def body(self, x):
        if torch.distributed.get_rank():
            funcol.all_reduce(torch.ones(1), "sum", torch.distributed.group.WORLD)
        return super().body(x)


@pytest.mark.parametrize("model", [CallsOnOneRank, CallsFunctionallyOnOneRank])
def test_a_collective_call_that_a_rank_skips_is_named_at_once(model):
    def run():
        job = trainer(model, "fsdp2", check_first_step=False)
        job.step(next(job.batches(toys.Tokens())))

    with pytest.raises(HarnessError, match=r"others make a collective call at .*all_reduce\(torch.ones\(1\)[,)]"):
        on_ranks(2, run, timeout_s=10**6)


def test_a_copy_of_the_model_is_independent_and_a_kept_state_dict_is_noted():
    def run():
        job = trainer(habits.Net, {"name": "fsdp2", "activation_checkpointing": True})
        clone, state, tokens = copy.deepcopy(job.model), job.model.state_dict(), toys.Tokens().inputs
        before = clone(tokens)
        job.step(next(job.batches(toys.Tokens())))
        assert torch.equal(clone(tokens), before) and type(clone.head.weight) is nn.Parameter
        return components_of(job).engine.notes, len(state)

    assert "They are copies" in on_ranks(2, run)[0][0][-1]


def between_steps(model, step):
    """Read, clamp, reload and unfreeze parameters, as a callback might."""
    model.blocks[1].up.weight.data.clamp_(-0.2, 0.2)
    with torch.no_grad():
        model.head.bias.mul_(model.blocks[0].down.weight.norm() / 3)
    model.blocks[2].load_state_dict(model.blocks[0].state_dict())
    model.embed.weight.data = model.embed.weight.data.roll(1, 0)
    model.blocks[0].requires_grad_(step == 1)
    return [tuple(parameter.shape) for parameter in model.parameters()], copy.deepcopy(model.blocks[1])(
        torch.ones(7)
    ).tolist()


@pytest.mark.usually("fairscale-flat", "fsdp1")
@pytest.mark.parametrize("engine", ON_DEMAND)
def test_code_between_steps_sees_and_changes_whole_parameters(engine):
    def run():
        job = trainer(habits.Net, ENGINES[engine])
        for step, batch in enumerate(itertools.islice(job.batches(toys.Tokens()), STEPS)):
            job.step(batch)
            seen = between_steps(job.model, step)
        return seen, job.state_dict()

    expected = []
    state = plain(habits.Net, lambda *args: expected.append(between_steps(*args)))[1]
    (shapes, output), actual = on_ranks(2, run)[1]
    assert shapes == expected[-1][0] and output == pytest.approx(expected[-1][1], abs=1e-5)
    assert_close(actual, state)


@pytest.mark.parametrize(
    ("engine", "message"), [("fsdp2", "rank 0 went to read the sharded parameter head.bias"), ("ddp", "differently")]
)
def test_a_change_between_steps_on_one_rank_alone_ends_the_job(engine, message):
    def run():
        job = trainer(habits.Net, ENGINES[engine])
        for batch in itertools.islice(job.batches(toys.Tokens()), 2):
            job.step(batch)
            if job.rank == 0:
                job.model.head.bias.data.zero_()

    with pytest.raises(HarnessError, match=message):
        on_ranks(2, run)


@pytest.mark.usually("meta")
@pytest.mark.parametrize("mode", ["meta", "eager"])
def test_hooks_and_references_survive_any_way_of_building(mode):
    def run(kind):
        job = Trainer(kind, habits.Task(), reference.sgd, init={"mode": mode}, trainer={"batch_size": BATCH})
        before = job.state_dict()
        job.step(next(job.batches(toys.Tokens())))
        return before, job.state_dict()

    before, after = on_ranks(2, run, habits.Hooked)[0]
    decayed = before["blocks.0.up.weight"] * (1 - 0.1 * 0.1)
    assert not torch.allclose(after["blocks.0.up.weight"], decayed)
    torch.testing.assert_close(after["blocks.0.up.weight"][:, ::2], decayed[:, ::2])
    for kind in (habits.KeepsAList, habits.OddParameters):
        eager = on_ranks(1, lambda kind=kind: Trainer(kind, habits.Task()).state_dict())[0]
        assert_close(on_ranks(2, run, kind)[0][0], eager, 0)


operations = st.builds(Operation, st.integers(0, 3), st.booleans(), st.booleans())


@given(st.lists(st.lists(operations, max_size=8), max_size=4))
def test_a_merged_trace_holds_every_order_and_repeats_no_shared_one(orders):
    trace = merge(orders)
    for order in orders:
        remaining = iter(trace)
        assert all(operation in remaining for operation in order)
    assert len(trace) <= sum(map(len, orders)) and merge([trace, trace]) == trace
