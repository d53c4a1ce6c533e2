"""Several updates in a step, and optimizers that take a closure, against plain loops."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness.models.generative import GAN
from torch import nn

from harness import Refusal, Trainer
from harness.callbacks.histograms import Histograms
from harness.optim.sam import SAM
from harness.tasks import generative
from tests import reference, toys
from tests.reporting.test_tensorboard import events
from tests.running import (
    ENGINES,
    assert_close,
    cli,
    engine_flags,
    logged,
    on_ranks,
    refused,
    resume,
    stored,
    summary,
    train,
)

BATCH = 5
CLIP_NORMS = {"discriminator": 0.3, "generator": None}


def small_gan():
    return reference.fresh(GAN, in_channels=1, image_size=4, width=3, latent_size=2)


def images_and_noise():
    generator = torch.Generator().manual_seed(0)
    return [(torch.rand(1, 4, 4, generator=generator), torch.randn(2, generator=generator)) for _ in range(23)]


class GivenNoise(generative.Adversarial):
    """The built-in loss, with its noise taken from the batch, so that a plain loop can have the same."""

    def loss(self, model, batch, phase):
        self.noise = batch[1]
        return super().loss(model, batch, phase)

    def sample(self, model, count):
        return model.generator(self.noise)

    def evaluate(self, model, batch):
        self.noise = batch[1]
        return super().evaluate(model, batch)


def plain_gan(steps):
    """Returns the weights, their moving average, and each phase's losses."""
    model = small_gan()
    average = copy.deepcopy(model)
    critic = torch.optim.Adam(model.discriminator.parameters(), 0.02, eps=1e-3)
    actor = torch.optim.SGD(model.generator.parameters(), 0.1, momentum=0.9)
    losses = {"discriminator": [], "generator": []}
    for _, samples in zip(range(steps), reference.in_order(images_and_noise(), BATCH), strict=False):
        images, noise = torch.utils.data.default_collate(samples)
        real, fake = model.discriminator(images), model.discriminator(model.generator(noise).detach())
        loss = F.binary_cross_entropy_with_logits(real, torch.ones_like(real))
        loss = loss + F.binary_cross_entropy_with_logits(fake, torch.zeros_like(fake))
        critic.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.discriminator.parameters(), CLIP_NORMS["discriminator"])
        critic.step()
        losses["discriminator"].append(loss.item())
        fake = model.discriminator(model.generator(noise))
        loss = F.binary_cross_entropy_with_logits(fake, torch.ones_like(fake))
        actor.zero_grad()
        loss.backward()
        actor.step()
        losses["generator"].append(loss.item())
        for averaged, parameter in zip(average.parameters(), model.parameters(), strict=True):
            averaged.data.lerp_(parameter.data, 0.5)
    return model.state_dict(), average.state_dict(), losses


def gan_flags():
    return [
        f"model._target_={__name__}.small_gan",
        f"task._target_={__name__}.GivenNoise",
        f"data.train._target_={__name__}.images_and_noise",
        f"data.val={{_target_:{__name__}.images_and_noise}}",
        "~data.val.length",
        "~data.val.seed",
        "optimizer=sgd",
        "optimizer.lr=0.1",
        "optimizer.momentum=0.9",
        "optimizer.weight_decay=0",
        "param_groups=[{match:discriminator,optimizer:{_target_:torch.optim.Adam,lr:0.02,eps:1e-3}}]",
        "trainer.clip_norm=0.3",
        "trainer.clip_norms.generator=null",
        "trainer.shuffle=false",
        "trainer.ema_decay=0.5",
        "trainer.ema_warmup=false",
        f"init.weights={reference.start_weights(small_gan())}",
    ]


@pytest.mark.usually("fsdp2-fairscale")
@pytest.mark.parametrize(
    ("first", "second"),
    [("fsdp2", "fairscale"), ("fairscale-flat", "ddp"), ("fsdp1-flat", "fsdp2-native"), ("ddp-native", "fsdp1")],
)
def test_a_gan_equals_a_plain_loop_across_a_resume(first, second):
    train("run", *gan_flags(), *engine_flags(first), "trainer.max_steps=3")
    schedule = [] if "native" in second else ["engine.schedule=auto"]
    resume("run", *engine_flags(second), *schedule, "trainer.max_steps=6", "trainer.micro_batch_size=2")
    weights, average, losses = plain_gan(6)
    assert_close(stored("run")["model"], weights)
    assert_close(stored("run")["ema"], average)
    for phase, expected in losses.items():
        assert [loss for _, loss in logged("run", f"train/{phase}/loss")] == pytest.approx(expected, abs=1e-5)
    metrics = summary("run")["metrics"]
    assert "val/loss" not in metrics and {"val/generator/loss", "val/frechet_distance"} <= metrics.keys()


@pytest.mark.usually("fairscale")
@pytest.mark.parametrize("engine", ["fairscale", "fsdp2", "fsdp2-native"])
def test_a_gan_in_fp16_resumes_exactly_and_stays_near_the_plain_loop(engine):
    flags = [*gan_flags(), *engine_flags(engine), "precision=fp16", "precision.init_scale=256"]
    train("whole", *flags)
    train("run", *flags, "trainer.max_steps=3")
    resume("run", "trainer.max_steps=6")
    assert_close(stored("run")["model"], stored("whole")["model"], 0)
    assert_close(stored("run")["model"], plain_gan(6)[0], 0.01)


class OverflowsInTheGenerator(GivenNoise):
    overflows = False

    def loss(self, model, batch, phase):
        return super().loss(model, batch, phase) * (1e30 if self.overflows and phase == "generator" else 1)


def overflow_in_one_phase(engine):
    task = OverflowsInTheGenerator()
    precision = {"name": "fp16", "init_scale": 256}
    trainer = Trainer(small_gan, task, engine=ENGINES[engine], precision=precision, trainer={"batch_size": 4})
    batches = trainer.batches(images_and_noise())
    trainer.step(next(batches))
    before, task.overflows = trainer.state_dict(), True
    skipped = {name: stats.skipped for name, stats in trainer.step(next(batches)).phases.items()}
    after, task.overflows = trainer.state_dict(), False
    scales = {name: stats.loss_scale for name, stats in trainer.step(next(batches)).phases.items()}
    return skipped, scales, {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.usually("fsdp2")
@pytest.mark.parametrize("engine", ["fsdp2", "fairscale", "ddp-native"])
def test_each_phase_has_its_own_overflow_and_loss_scale(engine):
    skipped, scales, changed = on_ranks(2, overflow_in_one_phase, engine)[0]
    assert skipped == {"discriminator": False, "generator": True} and changed == {"discriminator"}
    assert scales == {"discriminator": 256, "generator": 128}


class SharedTrunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = nn.Linear(2, 3), nn.Linear(3, 1), nn.Linear(3, 1)


class TwoHeads:
    phases = {"first": ["trunk", "first"], "second": ["trunk", "second"]}

    def loss(self, model, batch, phase):
        return getattr(model, phase)(model.trunk(batch[1]).tanh()).square().mean()


def train_two_heads(engine):
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    settings = {"batch_size": BATCH, "shuffle": False, "max_steps": 4}
    init = {"weights": "start.safetensors"}
    trainer = Trainer(SharedTrunk, TwoHeads(), optimizer, engine=ENGINES[engine], trainer=settings, init=init)
    trainer.fit(images_and_noise())
    return trainer.state_dict()


@pytest.mark.usually("fairscale-flat")
@pytest.mark.parametrize("engine", ENGINES)
def test_a_parameter_of_two_phases_is_updated_twice_by_one_optimizer(engine):
    reference.start_weights(model := reference.fresh(SharedTrunk))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _, samples in zip(range(4), reference.in_order(images_and_noise(), BATCH), strict=False):
        for phase in TwoHeads.phases:
            TwoHeads().loss(model, torch.utils.data.default_collate(samples), phase).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(on_ranks(2, train_two_heads, engine)[0], model.state_dict())


def test_each_phase_has_its_own_histograms():
    def run():
        settings = {"folder": "run", "trainer": {"batch_size": BATCH, "max_steps": 1}, "callbacks": Histograms(1)}
        Trainer(SharedTrunk, TwoHeads(), **settings).fit(images_and_noise())

    on_ranks(1, run)
    tags = {tag for tag in events("run").Tags()["histograms"] if tag.startswith("gradients/") and "bias" in tag}
    assert tags == {f"gradients/{phase}/{name}.bias" for phase, names in TwoHeads.phases.items() for name in names}


def refusals_of_phases():
    def with_phases(phases, **settings):
        task = TwoHeads()
        task.phases = phases
        with pytest.raises(Refusal) as caught:
            Trainer(SharedTrunk, task, trainer=settings)
        return str(caught.value)

    assert "would never train" in with_phases({"first": "first", "second": "second"})
    assert "Did you mean trunk" in with_phases({"first": ["trnk", "first"], "second": "second"})
    assert "are a list" in with_phases(["first", "second"])
    assert "no phase of the task" in with_phases(TwoHeads.phases, clip_norms={"frist": 1})
    assert "phase second is frozen" in with_phases(TwoHeads.phases, freeze=["trunk", "second"])


def test_phases_that_cannot_work_are_refused():
    on_ranks(1, refusals_of_phases)


@pytest.mark.exhaustive
def test_verify_and_plan_know_phases():
    assert "ok  step 2" in cli("verify", "+experiment=digit_gan", "verify.steps=2")
    assert "peak" in cli("plan", "+experiment=digit_gan")


def plain_with_closure(kind, steps):
    """SAM is written out, without an optimizer class of its own."""
    model = reference.fresh(toys.Lm)
    if kind == "lbfgs":
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    else:
        optimizer = reference.optimizer_of(model)
    for _, samples in zip(range(steps), reference.in_order(toys.Tokens(), BATCH), strict=False):

        def closure(samples=samples):
            optimizer.zero_grad()
            loss = reference.mean_loss(model, samples)
            loss.backward()
            return loss

        if kind == "lbfgs":
            optimizer.step(closure)
            continue
        closure()
        used = [parameter for parameter in model.parameters() if parameter.grad is not None]
        start, norm = [it.detach().clone() for it in used], math.hypot(*(it.grad.norm() for it in used))
        for parameter in used:
            parameter.data += 0.2 * parameter.grad / norm
        closure()
        for parameter, values in zip(used, start, strict=True):
            parameter.data.copy_(values)
        optimizer.step()
    return model.state_dict()


class PublicSAM(SAM):
    """Declares its closure as optional and then insists on it, as the SAM that most projects copy does."""

    def step(self, closure=None):
        assert closure is not None, "Sharpness Aware Minimization requires closure, but it was not provided"
        super().step(closure)


SAM_FLAGS = ["optimizer=sam", "optimizer.lr=0.1", "optimizer.rho=0.2", "optimizer.momentum=0.9"]
CLOSURES = {
    "sam": SAM_FLAGS,
    "own_sam": [*SAM_FLAGS, f"optimizer._target_={__name__}.PublicSAM"],
    "lbfgs": [
        "optimizer._target_=torch.optim.LBFGS",
        "~optimizer.weight_decay",
        "optimizer.lr=0.1",
        "+optimizer.max_iter=3",
    ],
}


def closure_flags(kind):
    return [
        *CLOSURES[kind],
        "trainer.shuffle=false",
        f"init.weights={reference.start_weights(reference.fresh(toys.Lm))}",
    ]


@pytest.mark.usually("sam-fsdp2-fairscale")
@pytest.mark.parametrize(
    ("first", "second"), [("fsdp2", "fairscale"), ("ddp", "fsdp1-flat"), ("fairscale-flat", "ddp")]
)
@pytest.mark.parametrize("kind", CLOSURES, ids=str)
def test_an_optimizer_with_a_closure_equals_a_plain_loop_across_a_resume(kind, first, second):
    train("run", *closure_flags(kind), *engine_flags(first), "trainer.max_steps=2")
    resume("run", *engine_flags(second), "trainer.max_steps=4", "trainer.micro_batch_size=2")
    expected = plain_with_closure(kind, 4)
    assert_close(
        stored("run")["model"],
        {name: expected[name] for name in stored("run")["model"]},
        1e-4 if kind == "lbfgs" else 1e-5,
    )


@pytest.mark.usually("fsdp2")
@pytest.mark.parametrize("engine", ["fsdp2", "fairscale"])
def test_sam_in_fp16_resumes_exactly_and_skips_overflows(engine):
    flags = [*closure_flags("sam"), *engine_flags(engine), "precision=fp16"]
    train("whole", *flags, "precision.init_scale=256", "trainer.max_steps=4")
    train("run", *flags, "precision.init_scale=256", "trainer.max_steps=2")
    resume("run", "trainer.max_steps=4")
    weights, expected = stored("run")["model"], plain_with_closure("sam", 4)
    assert_close(weights, stored("whole")["model"], 0)
    assert_close(weights, {name: expected[name] for name in weights}, 0.01)


class NanAtTheSecondCall:
    calls = None

    def loss(self, model, batch):
        loss = model.first(model.trunk(batch[1])).square().mean()
        if self.calls is None:
            return loss
        self.calls += 1
        return loss * (math.nan if self.calls == 2 else 1)


def step_with_a_bad_closure():
    task = NanAtTheSecondCall()
    trainer = Trainer(
        partial(reference.fresh, SharedTrunk), task, partial(SAM, lr=0.1), engine="fsdp2", trainer={"batch_size": 4}
    )
    batches = trainer.batches(images_and_noise())
    trainer.step(next(batches))
    before, task.calls = trainer.state_dict(), 0
    assert trainer.step(next(batches)).skipped
    assert_close(trainer.state_dict(), before, 0)
    assert not trainer.step(next(batches)).skipped


def test_a_closure_that_is_not_finite_leaves_the_weights_as_they_were():
    on_ranks(2, step_with_a_bad_closure)


@pytest.mark.exhaustive
def test_a_closure_cannot_share_an_update():
    from tests.running import TOY

    assert "takes a closure" in refused("train", *TOY, "optimizer=sam", "param_groups=[{match:embed,optimizer:adamw}]")
