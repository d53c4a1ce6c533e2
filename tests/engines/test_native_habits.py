"""With the native schedule forced on it, each habit gives plain PyTorch's result, or stops before a wrong update."""

import contextlib
import itertools
import re
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.utils.data import default_collate

from harness import Refusal, Trainer
from harness.errors import Crash
from tests import habits, reference, toys
from tests.engines import test_habits
from tests.engines.test_habits import BATCH, build, trainer
from tests.running import NATIVE, assert_close, on_ranks


class SkipsItsLastBlock(habits.Net):
    """Only the second of two ranks has a batch of two samples, and so only that rank departs from a plain Net.

    In a single process, this class and the next four behave as a plain Net.
    """

    def body(self, x):
        for block in self.blocks[: 2 if len(x) == 2 and dist.is_initialized() else 3]:
            x = block(x)
        return x


class SwapsItsBlocks(habits.Net):
    def body(self, x):
        for block in reversed(self.blocks) if len(x) == 2 and dist.is_initialized() else self.blocks:
            x = block(x)
        return x


class DropsAResult(habits.Net):
    def body(self, x):
        x, middle = self.blocks[0](x), self.blocks[1](x)
        return self.blocks[2](x if len(x) == 2 and dist.is_initialized() else x + middle)


class DetachesInsideABlock(habits.Net):
    class block(habits.Block):
        def forward(self, x):
            return super().forward(x.detach() if len(x) == 2 and dist.is_initialized() else x)

    def body(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


class CallsOnOneRank(habits.Net):
    def body(self, x):
        if len(x) == 2 and dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        return super().body(x)


class UsesALayerForSomeSamples(habits.Net):
    """Ranks use different parameters of one unit, and in some steps no rank uses one of them."""

    class block(habits.Block):
        def __init__(self):
            super().__init__()
            self.rare = nn.Linear(habits.WIDTH, habits.WIDTH)

        def forward(self, x):
            rows = [self.rare(row) if row[0, 0] > 0.3 else row for row in x]
            return super().forward(torch.stack(rows))


class HooksAParameterAsItRuns(habits.Net):
    def body(self, x):
        if self.training and not hasattr(self, "handle"):
            self.handle = self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return super().body(x)


class CachesByVersionInABlock(habits.Net):
    class block(habits.Block):
        version = None

        def forward(self, x):
            if self.version != self.norm.weight._version:
                self.version, self.cached = self.norm.weight._version, self.norm.weight.detach().clone()
            return super().forward(x * self.cached)


class CheckpointsWholeBlocks(habits.Net):
    def body(self, x):
        for block in self.blocks:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return x


class ClampsItsDataInABlock(habits.Net):
    class block(habits.Block):
        def forward(self, x):
            self.up.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x)


class AssignsItsDataInABlock(habits.Net):
    class block(habits.Block):
        def forward(self, x):
            self.up.weight.data = self.up.weight.data.clamp(-0.2, 0.2)
            return super().forward(x)


class CatchesErrors(habits.Net):
    def body(self, x):
        with contextlib.suppress(Exception):
            self.blocks[0].up.weight.data = self.blocks[0].up.weight.data * 0.9
        return super().body(x)


DIVERGING = [SkipsItsLastBlock, SwapsItsBlocks, DropsAResult, DetachesInsideABlock, CallsOnOneRank]
MORE = [UsesALayerForSomeSamples, HooksAParameterAsItRuns, CachesByVersionInABlock, CheckpointsWholeBlocks]
MORE += [ClampsItsDataInABlock, AssignsItsDataInABlock, CatchesErrors]
EVERY_HABIT = [*habits.ALL, *habits.ON_CPU_ONLY, habits.MomentumTeacher, *MORE]
# Whatever is not listed for an engine must be refused.
WORK_ON_BOTH = {"AsksForTheClass", "OddParameters", "Reparametrised", "OffloadsActivations"}
WORK_ON_BOTH |= {"UsesALayerForSomeSamples", "CachesByVersionInABlock", "CheckpointsWholeBlocks"}
WORK = {
    "fsdp2-native": WORK_ON_BOTH,
    "ddp-native": WORK_ON_BOTH
    | {"Penalised", "KeepsAList", "UsesABlocksWeight", "CallsForward", "ReturnsAView", "CachesByVersion"}
    | {"Experts", "DropsLayers", "TrainsOnlyExperts", "CountsItsExperts", "Checkpoints", "FrozenInsideACheckpoint"}
    | {"ReturnsObjects", "GradientPenalty", "Adversarial", "LearnsToLearn", "UsesTorchFunc", "Scripted"},
}


@cache
def starting_late(kind, first_step):
    """The same model, which runs as a plain Net until that step. What its constructor does is done from the start."""

    class Late(kind):
        steps = 0

        class block(kind.block):
            is_plain = True

            def forward(self, x):
                return (habits.Block if self.is_plain else kind.block).forward(self, x)

        def body(self, x):
            self.steps += self.training
            for block in self.blocks:
                block.is_plain = self.steps < first_step
            return (habits.Net if self.steps < first_step else kind).body(self, x)

    Late.__name__, Late.block.__name__ = kind.__name__, kind.block.__name__
    return Late


def sgd(parameters, steps):
    """A long run takes small steps, so that rounding errors do not grow."""
    return torch.optim.SGD(parameters, lr=0.4 / steps, momentum=0.9)


def plain_states(kind, steps):
    """The state after each number of steps."""
    model = build(kind)
    optimizer = sgd(model.parameters(), steps)
    states = []
    for samples in itertools.islice(reference.in_order(toys.Tokens(), BATCH), steps):
        habits.Task().loss(model, default_collate(samples)).backward()
        optimizer.step()
        optimizer.zero_grad()
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    return states


def outcome(kind, engine, steps, first_step=1, **options):
    """Return None if the model trains, or else the refusal. Every update that is made must be plain PyTorch's."""
    expected = plain_states(kind, steps)

    def run():
        if options.get("compile"):
            torch.compile = partial(torch.compile, backend="aot_eager")  # all of the compiler but its code generation
        settings = {"batch_size": BATCH, "shuffle": False, "check_first_step": False}
        optimizer = partial(sgd, steps=steps)
        job = Trainer(partial(build, kind), habits.Task(), optimizer, engine=NATIVE[engine] | options, trainer=settings)
        for step, batch in enumerate(itertools.islice(job.batches(toys.Tokens()), steps)):
            job.step(batch)
            if step + 1 >= first_step:
                assert_close(job.state_dict(), expected[step], 1e-4)
            if step + 1 in (1, first_step):
                job.validate(toys.Tokens(3, seed=1))

    try:
        on_ranks(2, run, timeout_s=30)
    except Refusal as refusal:
        assert re.search(r"habits\.py:\d+", str(refusal)) and "engine.schedule=on_demand" in str(refusal), refusal
        return str(refusal)
    return None


def by_name(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


@pytest.mark.usually(
    "fsdp2-native-*",
    "ddp-native-Hooked",
    "ddp-native-Clamps",
    "ddp-native-Thaws",
    "ddp-native-Experts",
    "ddp-native-TrainsOnlyExperts",
    "ddp-native-CheckpointsReentrantly",
    "ddp-native-CallsBackward",
    "ddp-native-GradientPenalty",
)
@by_name(EVERY_HABIT)
@pytest.mark.parametrize("engine", NATIVE)
def test_a_habit_works_or_is_refused(engine, kind):
    refusal = outcome(kind, engine, steps=4)
    assert (refusal is None) == (kind.__name__ in WORK[engine]), refusal


@pytest.mark.usually(
    *(f"fsdp2-native-{habit}" for habit in ("Clamps", "Experts", "Penalised")), "ddp-native-SwapsItsWeights"
)
@by_name(EVERY_HABIT)
@pytest.mark.parametrize("engine", NATIVE)
def test_a_habit_that_first_shows_at_step_50(engine, kind):
    """A habit that changes the order of the collective calls is refused, though it would work from the start."""
    assert outcome(starting_late(kind, 50), engine, steps=53, first_step=50) or kind.__name__ in WORK[engine]


@pytest.mark.usually("fsdp2-native-ClampsItsDataInABlock", "ddp-native-AssignsItsDataInABlock")
@by_name([habit for habit in EVERY_HABIT if habit is not habits.Scripted])
@pytest.mark.parametrize("engine", NATIVE)
def test_the_guards_hold_in_compiled_code(engine, kind):
    if engine == "ddp-native" and kind in (habits.GradientPenalty, habits.LearnsToLearn):
        # torch cannot differentiate a compiled backward, so the job must end with the error that plain PyTorch gives.
        model = build(kind)
        for block in model.blocks:
            block.compile(backend="aot_eager")
        with pytest.raises(RuntimeError, match="double backward|donated buffers") as plain:
            habits.Task().loss(model, default_collate([toys.Tokens()[0]])).backward()
        with pytest.raises(Crash, match=re.escape(str(plain.value)[:60])):
            outcome(kind, engine, steps=4, compile=True)
        return
    works_compiled = kind in (habits.LogsWithNumpy, habits.SwapsItsWeights, habits.ReturnsObjects)
    assert outcome(kind, engine, steps=4, compile=True) or kind.__name__ in WORK[engine] or works_compiled


@by_name(DIVERGING)
@pytest.mark.parametrize("first_step", [1, 3])
def test_ranks_that_go_separate_ways_are_named_at_once(kind, first_step):
    late = starting_late(kind, first_step)
    assert re.search("(one rank|rank 1) .* where ", outcome(late, "fsdp2-native", first_step + 1, first_step))


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        (habits.Clamps, "self.head.weight.data = self.head.weight.data.renorm"),
        (habits.LimitsRows, "self.pairs(pairs)"),
        (habits.KeepsItsStateDicts, "self.teacher.state_dict(), self.blocks[0].state_dict()"),
        (habits.Thaws, "self.blocks[:2].requires_grad_(True)"),
        (habits.Hooked, "self.embed.weight.register_post_accumulate_grad_hook|def step_at_once|@staticmethod"),
        (habits.ReturnsObjects, "self.balance = self.up(x)"),
        (habits.GradientPenalty, "torch.autograd.grad(out.sum(), x"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_refusal_names_the_line_that_did_it(kind, line):
    refusal = outcome(kind, "fsdp2-native", steps=4)
    assert any(fragment in refusal for fragment in line.split("|")), refusal


@pytest.mark.parametrize("engine", NATIVE)
def test_code_between_steps_cannot_change_a_weight_unnoticed(engine):
    def run():
        job = trainer(habits.Net, NATIVE[engine])
        job.step(next(job.batches(toys.Tokens())))
        with pytest.raises(
            Refusal, match=r"(?s)blocks.1.up.weight is .*test_habits.py:\d+ in between_steps.*on_demand"
        ):
            test_habits.between_steps(job.model, 0)

    on_ranks(2, run)


class AsksForTheExactClass(habits.Net):
    def body(self, x):
        return super().body(x if type(self.blocks[0]) is habits.Block else -x)


def test_a_difference_that_only_the_check_of_the_first_step_sees_ends_the_run():
    def run():
        job = trainer(AsksForTheExactClass, NATIVE["fsdp2-native"])
        with pytest.raises(Refusal, match=r"(?s)gradients differ.*on_demand"):
            job.step(next(job.batches(toys.Tokens())))
        assert job.steps == 0

    on_ranks(2, run)


class GathersFunctionally(habits.Net):
    def body(self, x):
        funcol.all_gather_tensor(x.detach(), 0, dist.group.WORLD)
        return super().body(x)


def test_a_functional_all_gather_is_refused():
    def run():
        job = trainer(GathersFunctionally, {"name": "fsdp2", "schedule": "native"}, check_first_step=False)
        job.step(next(job.batches(toys.Tokens())))

    with pytest.raises(Refusal, match="would take in the padding"):
        on_ranks(2, run)
