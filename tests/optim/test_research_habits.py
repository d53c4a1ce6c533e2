"""Researchers' habits with optimizers, schedules and checkpointed blocks give plain PyTorch's result or an error."""

from functools import partial

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from harness import Refusal, Trainer
from harness.optim.sam import SAM
from tests.running import on_ranks
from tests.tasks.recipes import output_has
from tests.training.test_changed_resumes import fit, logged, points

SGD = partial(torch.optim.SGD, lr=0.1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.second(self.first(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head, self.stem = nn.Sequential(Block(), Block()), nn.Linear(4, 3), nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def plain_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def require_plain_result(optimizer=SGD, kind=Net, loss=plain_loss, before_step=lambda model, step: None, **settings):
    job, plain = Trainer(kind, optimizer=optimizer, **settings), kind()
    plain.load_state_dict(job.state_dict())
    named = list(plain.named_parameters())
    groups = [{"params": [param], "param_names": [name]} for name, param in named]
    own = optimizer(groups)
    for step in range(4):
        batch = points(4, step).tensors
        for model in (job.model, plain):
            model.step = step
            before_step(model, step)
        job.step(batch, loss=loss)
        loss(plain, batch).backward()
        own.step(), own.zero_grad()
    torch.testing.assert_close(job.state_dict(), dict(plain.state_dict()))


def unfreezing_the_stem(model, step):
    model.stem.requires_grad_(step >= 2)


def test_a_longer_run_gets_the_rate_of_its_own_lambda_at_once():
    def run(epochs):
        scheduler = {"custom": partial(LambdaLR, lr_lambda=lambda epoch: 1 - epoch / epochs), "interval": "epoch"}
        fit("run", trainer={"max_epochs": epochs, "batch_size": 64}, scheduler=scheduler)

    on_ranks(1, run, 2), on_ranks(1, run, 4)
    assert list(logged("run", "train/lr").values()) == pytest.approx([0.1, 0.05, 0.05, 0.025])


def slower_stem(groups):
    slow = []
    for group in groups:
        named = list(zip(group["param_names"], group["params"], strict=True))
        slow += [pair for pair in named if pair[0].startswith("stem")]
        group["param_names"] = [name for name, _ in named if not name.startswith("stem")]
        group["params"] = [param for name, param in named if not name.startswith("stem")]
    return torch.optim.SGD(groups + ([{"params": slow, "lr": 0.001}] if slow else []), lr=0.1, momentum=0.9)


def test_unfrozen_parameters_go_through_the_users_function():
    settings = {"trainer": {"freeze": ["stem"]}, "before_step": unfreezing_the_stem}
    on_ranks(2, partial(require_plain_result, slower_stem, **settings))


class OnSphere(nn.Parameter):
    pass


class WithSphere(Net):
    def __init__(self):
        super().__init__()
        self.head.weight = OnSphere(self.head.weight.detach())


class Projects(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for param in (param for group in self.param_groups for param in group["params"] if param.grad is not None):
            param -= 0.1 * param.grad * getattr(param, "mask", 1.0)
            if isinstance(param, OnSphere):
                param /= param.norm()


@pytest.mark.parametrize("engine", ["fsdp2", "fairscale", "ddp"])
def test_an_optimizer_sees_a_parameters_class_and_later_attributes(engine):
    def masking(model, step):
        if step == 1:
            model.stem.weight.mask = torch.eye(4)
        if step == 3:
            del model.stem.weight.mask

    on_ranks(2, partial(require_plain_result, Projects, WithSphere, before_step=masking, engine=engine))


def test_an_optimizer_on_the_models_own_parameters_is_refused_on_one_rank_too():
    def run():
        net = Net()
        Trainer(lambda: net, optimizer=lambda groups: SGD(net.parameters()))

    with pytest.raises(Refusal, match="the model's own parameters"):
        on_ranks(1, run)


class Anchored(torch.optim.SGD):
    def __init__(self, groups):
        super().__init__(groups, lr=0.1)
        self.anchors = [[param.detach().clone() for param in group["params"]] for group in self.param_groups]


def test_a_list_with_an_entry_for_each_parameter_is_not_cut_short_by_unfreezing():
    with pytest.raises(Refusal, match="in anchors"):
        on_ranks(
            1, lambda: require_plain_result(Anchored, before_step=unfreezing_the_stem, trainer={"freeze": ["stem"]})
        )


SCHEDULE_FREE = partial(schedulefree.AdamWScheduleFree, lr=0.05)


@pytest.mark.parametrize("optimizer", [SCHEDULE_FREE, lambda groups: SCHEDULE_FREE(groups)], ids=["class", "function"])
def test_a_schedule_free_optimizer_averages_an_unfrozen_group_in_the_first_validation_too(optimizer):
    def run():
        job = Trainer(Net, optimizer=optimizer, trainer={"freeze": ["stem"]}, param_groups=[{"match": "stem"}])
        for step in range(6):
            unfreezing_the_stem(job.model, step)
            job.step(points(8, step).tensors)
        first, second = (job.validate(points())["val/loss"] for _ in range(2))
        assert first == second

    on_ranks(1, run)


def with_frozen_second_forward(model, batch):
    loss = plain_loss(model, batch)
    if model.step:
        model.blocks.requires_grad_(False)
        loss = loss + plain_loss(model, (2 * batch[0], batch[1]))
        model.blocks.requires_grad_(True)
    return loss


def with_temporary_hook(model, batch):
    with model.blocks[0].first.register_forward_hook(lambda layer, inputs, output: output + model.step):
        return plain_loss(model, batch)


FEATURES = []


def with_collecting_hook(model, batch):
    with model.blocks[0].first.register_forward_hook(lambda layer, inputs, output: FEATURES.append(output)):
        loss = plain_loss(model, batch)
    loss = loss + sum(features.square().mean() for features in FEATURES)
    FEATURES.clear()
    return loss


@pytest.mark.parametrize("engine", ["fsdp2", "fairscale", "ddp"])
def test_a_recomputation_has_the_hooks_and_the_frozen_weights_of_its_forward(engine):
    def run():
        for loss in (with_frozen_second_forward, with_temporary_hook, with_collecting_hook):
            require_plain_result(loss=loss, engine={"name": engine, "activation_checkpointing": True})

    on_ranks(2, run)


def test_a_backward_that_fp16_does_not_scale_is_noted():
    def loss(model, batch):
        plain_loss(model, batch).backward()
        return plain_loss(model, batch)

    def run():
        job = Trainer(Net, precision="fp16")
        with output_has("without fp16's loss scale"):
            job.step(points(8).tensors, loss=loss)
        job = Trainer(Net, precision="fp16", folder="run")
        with pytest.raises(Refusal, match="without fp16's loss scale"):
            job.step(points(8).tensors, loss=loss)
        assert job.steps == 0

    on_ranks(1, run)


def test_a_groups_settings_are_not_dropped():
    def run():
        lbfgs = Trainer(Net, optimizer=torch.optim.LBFGS, param_groups=[{"match": "*", "lr": 0.5}])
        assert lbfgs.lr == 0.5
        Trainer(Net, optimizer=torch.optim.Muon, param_groups=[{"match": "blocks", "momentum": 0.5}])
        job = Trainer(Net, optimizer=partial(SGD, lr=0.0), param_groups=[{"match": "head", "lr_scale": 10}])
        with pytest.raises(Refusal, match="multiples of optimizer.lr"):
            job.lr = 0.01

    on_ranks(1, run)
    sam = SAM([{"params": [nn.Parameter(torch.zeros(1))], "momentum": 0.5}], base="adamw")
    assert sam.base.param_groups[0]["betas"] == (0.5, 0.999)


def test_a_scheduler_on_the_first_optimizer_still_sets_the_rate_after_unfreezing():
    def run():
        built, rates = [], []
        job = Trainer(
            Net, optimizer=lambda groups: built.append(SGD(groups)) or built[-1], trainer={"freeze": ["stem"]}
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(built[0], 0.5)
        for step in range(5):
            unfreezing_the_stem(job.model, step)
            rates.append(job.step(points(8, step).tensors).lr)
            scheduler.step()
        return rates

    assert on_ranks(1, run) == [[0.1 / 2**step for step in range(5)]]
