"""Optimizers that the harness does not know: each is right, or is refused with a cure that works."""

import math
from functools import partial

import pytest
import timm.optim
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import CosineAnnealingLR

from harness.optim.owners import Owners
from tests import reference
from tests.optim import recipes
from tests.optim.recipes import Net, Own, assert_matches, plain, refusal_of, resumed, run
from tests.running import assert_close

RELAY = ("fsdp1-flat", "fsdp2", "ddp", "fairscale")


class Counting(Own):
    """State in a group, in an attribute, and in `state` under a key that is no parameter."""

    calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["ticks"] = self.state.get("ticks", torch.zeros(())) + 2
        for group in self.param_groups:
            group["seen"] = group.get("seen", 0) + 3
        for group, parameter in self.with_gradients():
            self.update(group, parameter, 1 / self.calls + 1 / float(self.state["ticks"]) + 1 / group["seen"])


class Projector:
    def __init__(self, gradient):
        self.first = gradient.sign()


class OddState(Own):
    """Its state has tensors of other dtypes and shapes than the parameter's, a list, and an object."""

    def update(self, group, parameter, scale=1.0):
        state = self.state[parameter]
        if not state:
            state.update(signs=torch.zeros(parameter.shape, dtype=torch.int8), history=[], nothing=None)
            state.update(half=torch.zeros(2, dtype=torch.bfloat16), projector=Projector(parameter.detach()))
        assert (state["signs"].dtype, state["half"].dtype, state["nothing"]) == (torch.int8, torch.bfloat16, None)
        state["signs"] += 1
        state["half"] += 0.5
        state["history"].append(parameter.grad.clone())
        parameter -= 0.01 * (
            sum(state["history"]) * state["signs"] + state["half"].sum() * 0.1 * state["projector"].first
        )


class ByPlace(Own):
    """Keeps copies of the initial weights in a list, and scales each update by the parameter's position."""

    def __init__(self, groups):
        super().__init__(groups)
        self.all = [param for group in self.param_groups for param in group["params"]]
        self.anchors = [param.detach().clone() for param in self.all]

    @torch.no_grad()
    def step(self):
        for place, (parameter, anchor) in enumerate(zip(self.all, self.anchors, strict=True)):
            if parameter.grad is not None:
                anchor.lerp_(parameter, 0.1)
                parameter -= 0.01 * place * (parameter.grad + parameter - anchor)


class Careless(Own):
    """It expects a gradient for every parameter, and replaces `.data`."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in group["params"]:
                parameter.data = parameter.data - 0.05 / group["count"] * parameter.grad / parameter.grad.norm()


class OwnStateDict(Own):
    def __init__(self, groups):
        super().__init__(groups)
        self.clock = iter(range(1, 99))
        self.last = 0

    def state_dict(self):
        return super().state_dict() | {"next": self.last + 1}

    def load_state_dict(self, state):
        self.clock = iter(range(state.pop("next"), 99))
        super().load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.last = next(self.clock)
        for group, parameter in self.with_gradients():
            self.update(group, parameter, 1 / self.last)


class Elementwise(Own):
    elementwise = True

    def update(self, group, parameter, scale=1.0):
        assert parameter.dim() == 1 or dist.is_initialized()
        self.state[parameter]["mean"] = 0.9 * self.state[parameter].get("mean", 0) + parameter.grad
        parameter -= group["lr"] * self.state[parameter]["mean"].tanh()


def regrouping(groups):
    """Make a group for each parameter, with a rate that depends on its name and shape."""
    named = [pair for group in groups for pair in zip(group.get("param_names", ()), group["params"], strict=False)]
    named = named or [pair for group in groups for pair in group["params"]]
    return torch.optim.AdamW(
        [
            {"params": [param], "lr": 0.1 / param.shape[-1] * (3 if name.startswith("head") else 1)}
            for name, param in named
        ]
    )


RIGHT = {
    "own": Own,
    "counting": Counting,
    "odd-state": OddState,
    "by-place": ByPlace,
    "careless": Careless,
    "own-state-dict": OwnStateDict,
    "elementwise": Elementwise,
    "regrouping": regrouping,
    "regrouping-adagrad": lambda groups: torch.optim.Adagrad(regrouping(groups).param_groups, eps=0.01),
    "wrapper": lambda groups: timm.optim.Lookahead(reference.sgd(groups), k=2),
}


class TensorClip(Own):
    """The limit is far above any norm of the run."""

    limit = 1e9

    def norm(self):
        return torch.stack([param.grad.norm() for _, param in self.with_gradients()] or [torch.zeros(())]).norm()

    @torch.no_grad()
    def step(self):
        scale = (self.limit / self.norm()).clamp(max=1)
        for group, parameter in self.with_gradients():
            self.update(group, parameter, scale)


class PythonClip(Own):
    start = 0

    @torch.no_grad()
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        pairs = self.with_gradients()
        norm = math.sqrt(sum(param.grad.square().sum().item() for _, param in pairs)) if self.calls > self.start else 0
        for group, parameter in pairs:
            self.update(group, parameter, 0.5 if norm > 0.1 else 1)


class LateClip(PythonClip):
    start = 2


class Lagged(Own):
    """It divides by the last step's total, which it adds up as it goes."""

    total = 1.0

    @torch.no_grad()
    def step(self):
        total = 0.0
        for group, parameter in self.with_gradients():
            total += parameter.grad.norm().item()
            self.update(group, parameter, 1 / self.total)
        self.total = total or 1.0


class ClippedAdamW(torch.optim.AdamW):
    def step(self):
        torch.nn.utils.clip_grad_norm_([param for group in self.param_groups for param in group["params"]], 0.1)
        super().step()


def hooked(groups):
    optimizer, parameters = reference.sgd(groups), [param for group in groups for param in group["params"]]
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(parameters, 0.1) and None)
    return optimizer


class Inherited(Elementwise):
    step = PythonClip.step
    start = 0


COUPLED = {"tensor": TensorClip, "python": PythonClip, "lagged": Lagged, "subclass": ClippedAdamW}
COUPLED |= {"hook": hooked, "inherited-declaration": Inherited}


def is_right(optimizer):
    assert_matches(resumed(RELAY, optimizer, 4), plain(optimizer, 4))


def is_refused_and_cured(optimizer):
    job = recipes.trainer("fairscale-flat", optimizer)
    text = refusal_of(lambda: recipes.train_to(job, 1))
    assert text.startswith("Refusal") and "engine=ddp" in text
    assert_close(job.state_dict(), reference.fresh(Net).state_dict(), 0)
    assert_matches(resumed(["ddp", "ddp"], optimizer, 4), plain(optimizer, 4))


def a_coupling_that_starts_late_ends_the_run_there():
    job = recipes.trainer("fsdp2", LateClip)
    assert refusal_of(lambda: recipes.train_to(job, 4)).startswith("HarnessError: LateClip uses")
    assert_matches(job.state_dict(), plain(LateClip, 2))


def a_coupling_shows_even_if_there_are_as_many_ranks_as_parameters():
    job = recipes.trainer("fsdp2", TensorClip, trainer={"freeze": ["embed", "mix", "blocks", "norm"]})
    assert "TensorClip uses head." in refusal_of(lambda: recipes.train_to(job, 1))


class Batched(Own):
    """It looks coupled, and is not."""

    @torch.no_grad()
    def step(self):
        if pairs := self.with_gradients():
            norms = torch.stack([param.grad.norm() for _, param in pairs])
            for (group, parameter), norm in zip(pairs, norms, strict=True):
                self.update(group, parameter, 1 / norm)


def a_declaration_cures_a_false_alarm():
    assert "trainer.optimizer_kind=per_parameter" in refusal_of(lambda: run("fsdp2", Batched, 1))
    assert_matches(run("fsdp2", Batched, 3, trainer={"optimizer_kind": "per_parameter"}), plain(Batched, 3))


def each_update_is_computed_once():
    made = []
    job = recipes.trainer("fsdp1-flat", lambda groups: made.append(Own(groups)) or made[0])
    recipes.train_to(job, 1)
    names = {
        id(param): name
        for group in made[0].param_groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
    }
    own = {names[id(parameter)]: state["momentum"].numel() for parameter, state in made[0].state.items()}
    dist.all_gather_object(by_rank := [None] * job.world_size, own)
    assert len(made) == 1 and sorted(name for owned in by_rank for name in owned) == sorted(Net().state_dict())
    sizes = [sum(owned.values()) for owned in by_rank]
    assert max(sizes) < 1.2 * sum(sizes) / len(sizes)


class Noisy(Own):
    def update(self, group, parameter, scale=1.0):
        parameter += torch.randn_like(parameter)


def noise_leaves_replicas_equal():
    dist.all_gather_object(weights := [None] * dist.get_world_size(), run("ddp", Noisy, 2))
    assert_close(weights[0], weights[-1], 0)
    assert_close(resumed(["ddp", "ddp"], Noisy, 2), weights[0], 0)


class Driver:
    """A callback that steps a scheduler of its own, and adds the blocks to the optimizer at step 2."""

    def build(self, groups):
        named = [pair for group in groups for pair in zip(group.get("param_names", ()), group["params"], strict=False)]
        named = named or [pair for group in groups for pair in group["params"]]
        self.late = [param for name, param in named if name.startswith("blocks")]
        self.optimizer = torch.optim.SGD(
            [param for name, param in named if not name.startswith("blocks")], lr=0.1, momentum=0.9
        )
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)
        return self.optimizer

    def on_step_end(self, trainer, stats):
        self.step(stats.step)

    def step(self, number=None):
        self.count = number or getattr(self, "count", 0) + 1
        if self.count == 2:
            self.optimizer.add_param_group({"params": self.late, "lr": 0.3})
        self.scheduler.step()


def the_users_own_code_drives_the_optimizer():
    model, outside, inside = reference.fresh(Net), Driver(), Driver()
    expected = recipes.plain_loop(model, 6, outside.build(recipes.usual_groups(model)), outside)
    assert_matches(resumed(["fsdp1-flat", "fsdp2"], inside.build, 6, callbacks=[inside]), expected)


class Unsavable(Own):
    def update(self, group, parameter, scale=1.0):
        self.state[parameter]["function"] = lambda: None


class Gathering(Own):
    def step(self):
        dist.barrier()


def mistakes_are_named():
    def fails(optimizer, **settings):
        return refusal_of(lambda: run("fsdp2", optimizer, 1, **settings))

    assert "collective calls of its own" in fails(Gathering)
    assert "cannot be saved" in fails(Unsavable, save_on_stop="unsavable")
    assert "returned a tuple" in fails(lambda groups: (built := Own(groups), CosineAnnealingLR(built, 5)))
    assert "not among the parameters" in fails(lambda groups: Own([*groups, {"params": [torch.zeros(1)]}]))
    assert "without the lr that param_groups.0 sets" in fails(regrouping, param_groups=[{"match": "head", "lr": 1}])
    assert "no learning rate to schedule" in fails(timm.optim.Adafactor, scheduler={"warmup_steps": 3})


CASES = {name: partial(is_right, optimizer) for name, optimizer in RIGHT.items()}
CASES |= {f"coupled-{name}": partial(is_refused_and_cured, optimizer) for name, optimizer in COUPLED.items()}
CASES |= {
    case.__name__: case
    for case in (
        a_coupling_that_starts_late_ends_the_run_there,
        a_coupling_shows_even_if_there_are_as_many_ranks_as_parameters,
        a_declaration_cures_a_false_alarm,
        each_update_is_computed_once,
        noise_leaves_replicas_equal,
        the_users_own_code_drives_the_optimizer,
        mistakes_are_named,
    )
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return recipes.run_cases(CASES, tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    assert not failures[name], failures[name]


@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(1, 9))
def test_no_owner_has_more_than_the_mean_and_one_parameter(costs, ranks):
    owners = Owners(ranks)
    owners.assign([{index: cost} for index, cost in enumerate(costs)])
    loads = [sum(cost for index, cost in enumerate(costs) if owners.of[index] == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(costs, default=0)
