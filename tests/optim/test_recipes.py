"""Groups, schedules and whole-matrix optimizers on every engine, against single-process loops."""

from functools import partial

import prodigyopt
import pytest
import schedulefree
import timm.optim
import torch
from torch.optim.lr_scheduler import OneCycleLR

from harness.optim import owners
from tests import reference, toys
from tests.optim import recipes
from tests.optim.recipes import Net, assert_matches, plain, plain_loop, resumed, run
from tests.running import ENGINES, assert_close, on_ranks

STEPS = 6
NAMES = list(ENGINES)


def grouped_adamw():
    """As in BEiT's fine-tuning, with a faster head, and a convolution that joins late."""
    model, groups = reference.fresh(Net), []
    for name, parameter in model.named_parameters():
        depth = int(name[7]) + 1 if name.startswith("blocks") else 0 if name.startswith(("embed", "mix")) else 3
        decay = 0.1 if parameter.dim() > 1 and name != "embed.weight" else 0.0
        group = {"params": [parameter], "lr": 0.01 * 0.5 ** (3 - depth), "weight_decay": decay}
        if name.startswith("head"):
            group |= {"lr": 0.03, "weight_decay": 0.3, "eps": 1e-3}
        elif ".up." in name:
            group["lr"] *= 2
        groups.append(group)
    optimizer = torch.optim.AdamW(groups)
    cycle = OneCycleLR(optimizer, [group["lr"] for group in groups], total_steps=STEPS)
    return plain_loop(
        model, STEPS, optimizer, cycle, before_step=lambda step: model.mix.requires_grad_(step >= 3), clip=0.5
    )


GROUPED = {
    "param_groups": [
        {"match": "head", "lr": 0.03, "weight_decay": 0.3, "eps": 1e-3},
        {"match": ["blocks.*.up", "head.bias"], "lr_scale": 2},
        {"match": "mix", "start_step": 3},
    ],
    "scheduler": "onecycle",
    "trainer": {"layer_decay": 0.5, "use_no_weight_decay": True, "max_steps": STEPS, "clip_norm": 0.5},
}


class PlainMuon:
    """Muon computed from its definition, by applying the iteration to each singular value."""

    def __init__(self, parameters):
        self.momenta = dict.fromkeys(parameters, 0)

    @torch.no_grad()
    def step(self):
        for parameter, momentum in self.momenta.items():
            self.momenta[parameter] = momentum = 0.95 * momentum + parameter.grad
            matrix = (parameter.grad + 0.95 * momentum).flatten(1).double()
            left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            update = 0.2 * max(matrix.shape) ** 0.5 * (left * values) @ right
            parameter -= 0.01 * (update.view_as(parameter).float() + 0.1 * parameter)


def muon_with_adamw():
    model = reference.fresh(Net)
    tables, vectors = (
        [model.embed.weight, model.head.weight],
        [param for param in model.parameters() if param.dim() < 2],
    )
    hidden = [model.mix.weight, *(layer.weight for block in model.blocks for layer in (block.up, block.down))]
    adamw = reference.adamw([{"params": tables}, {"params": vectors, "weight_decay": 0}], betas=(0.9, 0.95))
    return plain_loop(model, STEPS, PlainMuon(hidden), adamw)


MUON = {"_target_": "harness.optim.muon.Muon", "lr": 0.01, "weight_decay": 0.1}
ADAFACTOR = partial(timm.optim.Adafactor, lr=0.01, betas=(0.9, 0), weight_decay=0.1)
SCHEDULE_FREE = partial(schedulefree.AdamWScheduleFree, lr=0.01, weight_decay=0.1, warmup_steps=4)
PRODIGY = partial(prodigyopt.Prodigy, d0=1e-3)
RECIPES = {
    "grouped": (lambda groups: reference.adamw(groups), GROUPED, grouped_adamw),
    "muon": (MUON, {}, muon_with_adamw),
    "adafactor": (ADAFACTOR, {}, partial(plain, ADAFACTOR, STEPS)),
    "schedule-free": (SCHEDULE_FREE, {}, partial(plain, SCHEDULE_FREE, STEPS)),
}


def relay(steps, shift, folder):
    """Train every set-up on every engine, resuming from the engine that is `shift` places earlier in `NAMES`."""
    owners.ROUND_ELEMENTS = 2000  # so that the exchange takes several rounds
    weights = {}
    for name, (optimizer, settings, _) in RECIPES.items():
        for number, engine in enumerate(NAMES):
            job, place = (
                recipes.trainer(engine, optimizer, **settings),
                f"{folder}/{name}-{(number - shift) % len(NAMES)}",
            )
            job.load(place, missing_ok=True)
            recipes.train_to(job, steps)
            job.save(place)
            weights[name, engine] = job.state_dict()
    return weights


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("relay"))
        on_ranks(2, relay, STEPS // 2, 0, folder)
        return on_ranks(3, relay, STEPS, 2, folder)[0]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_matches_one_process_across_a_resume_on_another_engine_and_rank_count(relayed, name):
    expected = RECIPES[name][2]()
    for engine in ENGINES:
        assert_matches(relayed[name, engine], expected)


def matches(optimizer, engines=("fsdp1-flat", "fsdp2"), kind=Net, **settings):
    assert_close(resumed(engines, optimizer, 4, kind=kind, **settings), plain(optimizer, 4, kind), 2e-5)


def resumes_exactly(optimizer, engine):
    """A resumed run equals an uninterrupted one, and so does a run that validates and saves on the way."""
    job = recipes.trainer(engine, optimizer)
    recipes.train_to(job, 3)
    job.validate(toys.Tokens(4))
    path = job.save(f"exact-{optimizer.func.__name__}-{engine}")
    recipes.train_to(job, STEPS)
    again = recipes.trainer(engine, optimizer)
    again.load(path)
    recipes.train_to(again, STEPS)
    assert_close(job.state_dict(), whole := run(engine, optimizer, STEPS), 0)
    assert_close(again.state_dict(), whole, 0)
    job.load(path)  # into an optimizer that has gone further
    recipes.train_to(job, STEPS)
    assert_close(job.state_dict(), whole, 0)
    assert_matches(whole, plain(optimizer, STEPS))


def prodigy_is_refused_on_shards():
    job = recipes.trainer("fsdp2", PRODIGY)
    text = recipes.refusal_of(lambda: recipes.train_to(job, 1))
    assert text.startswith("Refusal: Prodigy uses") and "engine=ddp" in text
    assert_close(job.state_dict(), reference.fresh(Net).state_dict(), 0)


def schedule_free_is_validated_and_saved_in_eval_mode():
    job, model = recipes.trainer("fairscale-flat", SCHEDULE_FREE), Net()
    recipes.train_to(job, 4)
    model.load_state_dict(plain(SCHEDULE_FREE, 4))
    expected = reference.mean_loss(model, list(toys.Tokens())).item()
    assert job.validate(toys.Tokens())["val/loss"] == pytest.approx(expected, abs=1e-5)
    fresh = recipes.trainer("ddp", reference.sgd, init={"weights": str(job.save("averaged"))})
    assert_matches(fresh.state_dict(), model.state_dict())


def a_group_has_another_optimizer():
    model = reference.fresh(Net)
    others = [param for name, param in model.named_parameters() if not name.startswith("blocks")]
    first = torch.optim.SGD(others, lr=0.1, momentum=0.5)
    second = timm.optim.Lars(model.blocks.parameters(), lr=0.5, momentum=0.9, weight_decay=0.01)
    halving = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (first, second)]
    settings = {
        "param_groups": [{"match": "blocks", "optimizer": "lars", "lr": 0.5, "momentum": 0.9, "weight_decay": 0.01}],
        "scheduler": {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5},
    }
    actual = resumed(["fairscale", "ddp"], partial(torch.optim.SGD, lr=0.1, momentum=0.5), 4, **settings)
    assert_matches(actual, plain_loop(model, 4, first, second, *halving))


def torchs_muon_gets_adamw_for_what_it_cannot_take():
    model = reference.fresh(Net)
    muon = torch.optim.Muon([param for param in model.parameters() if param.dim() == 2])
    vectors = {"params": [param for param in model.parameters() if param.dim() == 1], "weight_decay": 0}
    adamw = torch.optim.AdamW([{"params": [model.mix.weight]}, vectors], weight_decay=0.1)
    assert_matches(run("fsdp2", torch.optim.Muon, 2), plain_loop(model, 2, muon, adamw), 1e-4)


class Unfreeze:
    def on_step_end(self, trainer, stats):
        if stats.step == 2:
            trainer.model.requires_grad_(True)


def unfreezing_keeps_the_state(optimizer, engine):
    model = reference.fresh(Net)
    built = optimizer(recipes.usual_groups(model))
    getattr(built, "train", int)()
    plain_loop(model, STEPS, built, before_step=lambda step: model.blocks.requires_grad_(step > 2))
    getattr(built, "eval", int)()
    actual = resumed([engine] * 2, optimizer, STEPS, trainer={"freeze": ["blocks"]}, callbacks=[Unfreeze()])
    assert_matches(actual, model.state_dict())


HYBRID = {"name": "fsdp2", "sharding": "hybrid", "shard_size": 2}
CASES = {
    "lamb-with-its-global-clip": partial(matches, partial(timm.optim.Lamb, lr=0.01, max_grad_norm=0.3, eps=0.01)),
    "lars": partial(matches, partial(timm.optim.Lars, momentum=0.9, weight_decay=0.01)),
    "torch-adafactor-on-scalars-and-unused": partial(matches, torch.optim.Adafactor, kind=toys.Lm),
    "adafactor-with-no-rate": partial(matches, timm.optim.Adafactor),
    "adagrad-made-in-its-constructor": partial(matches, partial(torch.optim.Adagrad, initial_accumulator_value=0.1)),
    "offloaded": partial(matches, ADAFACTOR, [ENGINES["fairscale-flat"] | {"cpu_offload": True}]),
    "torchs-muon": torchs_muon_gets_adamw_for_what_it_cannot_take,
    "another-optimizer": a_group_has_another_optimizer,
    "prodigy-resumes": partial(resumes_exactly, PRODIGY, "ddp"),
    "prodigy-refused": prodigy_is_refused_on_shards,
    "schedule-free-resumes": partial(resumes_exactly, SCHEDULE_FREE, "ddp"),
    "schedule-free-resumes-sharded": partial(resumes_exactly, SCHEDULE_FREE, "fsdp1-flat"),
    "schedule-free-modes": schedule_free_is_validated_and_saved_in_eval_mode,
    "unfreeze-adafactor": partial(unfreezing_keeps_the_state, ADAFACTOR, "fsdp1-flat"),
    "unfreeze-schedule-free": partial(unfreezing_keeps_the_state, SCHEDULE_FREE, "fsdp2"),
    "unfreeze-adagrad": partial(
        unfreezing_keeps_the_state, partial(torch.optim.Adagrad, initial_accumulator_value=0.1), "fsdp2"
    ),
    "unfreeze-prodigy": partial(
        unfreezing_keeps_the_state, lambda groups: PRODIGY([dict(group) for group in groups]), "ddp"
    ),
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return recipes.run_cases(CASES, tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    assert not failures[name], failures[name]


def test_whole_matrices_are_divided_among_replicas_too():
    assert_matches(on_ranks(4, run, HYBRID, MUON, STEPS)[3], muon_with_adamw())
