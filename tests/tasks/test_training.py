"""Losses with parts and parameters, second models, and losses across the batch: on 1, 2 and 3 ranks."""

import copy
import gc
import itertools
from functools import cache, partial

import numpy as np
import pytest
import timm.layers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.utils.data import default_collate

import harness
from harness import Refusal
from harness.checkpoint.format.dcp import DcpFolder
from harness.diagnostics.probes import ConstantNoise
from harness.tasks.classification import Classification
from harness.tasks.distillation import Distillation
from harness.training.trainer import components_of
from tests import reference
from tests.optim.recipes import refusal_of, run_cases
from tests.running import ENGINES, NATIVE
from tests.tasks import recipes
from tests.tasks.recipes import Clip, Net, Plain, assert_trained_alike, output_has, plain_loop, points, relay, seeded

WEIGHTS = [0.3, 1.7, 0.05]


class Composite:
    """A task with a fractional count, a part that only some steps have, a parameter, a module and a buffer."""

    def __init__(self):
        self.balance = nn.Parameter(torch.tensor(0.2))
        self.heads = {"probe": seeded(2, partial(nn.Linear, 3, 3))}
        self.heads["probe"].register_buffer("calls", torch.zeros(()))

    def count(self, batch):
        return torch.tensor(WEIGHTS)[batch[1]].sum()

    def loss(self, model, batch, step=None):
        logits, weights = model(batch[0]), torch.tensor(WEIGHTS, device=batch[0].device)
        main, probe = (F.cross_entropy(scores, batch[1], weights) for scores in (logits, self.heads["probe"](logits)))
        step = step or harness.current_step()
        self.heads["probe"].calls.fill_(step)
        total = main * (-self.balance).exp() + self.balance + probe / step
        return {"loss": total, "main": main, "probe": probe} | ({"late": main * 2} if step > 2 else {})


def parts_and_parameters(engines=recipes.RELAY, tolerance=2e-5, **settings):
    model, task = seeded(1), Composite()
    logged = plain_loop(model, task.loss, also=[task.balance, *task.heads["probe"].parameters()])
    job, stats = relay(Composite, engines, **settings)
    assert_trained_alike(job, stats, model, logged, tolerance)
    saved = DcpFolder(job.path)
    assert saved.tensor("task.balance").item() == pytest.approx(task.balance.item(), abs=tolerance)
    assert saved.tensor("task.heads.probe.calls") == recipes.STEPS


class RareClass(Plain):
    def loss(self, model, batch):
        return {"loss": super().loss(model, batch)} | ({"rare": 7} if (batch[1] == 2).any() else {})


def a_part_that_only_some_ranks_have():
    _, stats = relay(RareClass, ["fsdp2"])
    expected = [{"rare": 7.0} if (labels == 2).any() else {} for labels in points().tensors[1].split(recipes.BATCH)]
    torch.testing.assert_close([outcome.parts for outcome in stats], expected)


class LatePart(Plain):
    """From step 2 on, each rank returns a part under its own name. On even steps, all ranks return one more part."""

    def loss(self, model, batch):
        step, parts = harness.current_step(), {}
        parts |= {f"rank_{dist.get_rank()}": step} if step > 1 else {}
        return {"loss": super().loss(model, batch)} | parts | ({} if step % 2 else {"even": -step})


def a_part_that_first_shows_in_a_later_step(engine):
    limits = {"batch_size": 6, "drop_last": True, "max_steps": 6, "check_first_step": False}
    job = recipes.trainer(engine, LatePart(), trainer=limits, optimizer=reference.adamw)  # on CUDA it runs ahead
    stats, ranks = recipes.train_to(job, 6), range(dist.get_world_size())
    expected = [
        {f"rank_{rank}": step for rank in ranks if step > 1} | ({} if step % 2 else {"even": -step})
        for step in range(1, 7)
    ]
    assert [outcome.parts for outcome in stats] == [pytest.approx(parts) for parts in expected]


def contrastive_equals_one_process(engines=recipes.RELAY, tolerance=2e-5):
    model, scale = seeded(1), nn.Parameter(torch.tensor(2.0))

    def loss(model, batch, _step=None):
        return recipes.contrastive(model(batch[0]), model(batch[0].roll(1, 1)), scale)

    logged = plain_loop(model, loss, also=[scale], batch=5, data=points(17))
    job, stats = relay(Clip, engines, points(17), trainer={"batch_size": 5})
    assert_trained_alike(job, stats, model, logged, tolerance)
    batches = list(itertools.islice(reference.in_order(points(11, 1), 5, False), 3))
    expected = sum(loss(model, default_collate(samples)).item() * len(samples) for samples in batches) / 11
    assert job.validate(points(11, 1)) == pytest.approx({"val/loss": expected, "val/samples": 11}, abs=tolerance)


def an_own_all_gather_of_uneven_rows_or_of_padding_stops():
    for task in (recipes.OwnGather, recipes.FunctionalGather):
        job = recipes.trainer("fsdp2", task())
        recipes.train_to(job, 1)
        assert "needs equally many rows" in refusal_of(partial(job.validate, points(5)))
        job = recipes.trainer("fsdp2", task(), trainer={"val_batch_size": 1})
        assert "would take in the padding" in refusal_of(partial(job.validate, points(5)))


class Taught:
    def __init__(self, teacher):
        self.teacher = teacher

    def loss(self, model, batch, _step=None):
        return F.mse_loss(model(batch[0]), self.teacher(batch[0]))


def trained_teacher():
    teacher = seeded(3, recipes.with_batchnorm)
    teacher(points(9, 5).tensors[0] + 1)
    return teacher.eval().requires_grad_(False)


def a_teacher_is_sharded_and_not_saved(engines=recipes.RELAY, tolerance=2e-5):
    model = seeded(1)
    logged = plain_loop(model, Taught(trained_teacher()).loss)
    job, stats = relay(lambda: Taught(trained_teacher()), engines)
    job.validate(points(4))
    assert_trained_alike(job, stats, model, logged, tolerance)
    assert not any(module.training for module in job.task.teacher.modules())
    assert not [key for key in DcpFolder(job.path).shapes if "teacher" in key]
    held = sum(shard.values.numel() for shard in components_of(job).engine.shards if shard.param.teacher)
    ranks, weights = components_of(job).engine.group_size, list(trained_teacher().parameters())
    if components_of(job).engine.schedule == "native":  # FSDP2 gives a rank whole rows
        assert held <= sum(weight.chunk(ranks)[0].numel() for weight in weights)
    else:
        assert held <= sum(param.numel() for param in model.parameters()) / ranks + 3
    with pytest.raises(Refusal, match=r"task\.teacher does NOT have the weights"):
        recipes.trainer("ddp", Taught(seeded(4, recipes.with_batchnorm).eval())).load(job.path)


def distillation_from_a_file_in_bf16(engines=(*recipes.RELAY, "ddp", "fsdp1"), tolerance=2e-5):
    model, teacher = seeded(1), trained_teacher()
    weights = recipes.shared_file(teacher, "teacher")
    for parameter in teacher.parameters():
        parameter.copy_(parameter.bfloat16())

    def loss(model, batch, _step):
        logits, hard = model(batch[0]), F.cross_entropy(model(batch[0]), batch[1])
        soft = 9 * F.kl_div((logits / 3).log_softmax(1), (teacher(batch[0]) / 3).softmax(1), reduction="batchmean")
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        return {"loss": 0.3 * hard + 0.7 * soft, "hard": hard, "soft": soft, "accuracy": accuracy}

    logged = plain_loop(model, loss)
    job, stats = relay(partial(Distillation, recipes.with_batchnorm, weights, "bf16", 3, 0.7), engines)
    assert_trained_alike(job, stats, model, logged, tolerance)
    assert {shard.values.dtype for shard in components_of(job).engine.shards if shard.param.teacher} == {torch.bfloat16}


class Perceptual(Taught):
    def loss(self, model, batch, _step=None):
        return self.teacher(model(batch[0])).square().mean()


def gradients_flow_through_a_teacher_that_is_only_in_eval_mode():
    model = seeded(1, outputs=5)
    logged = plain_loop(model, Perceptual(seeded(3).eval()).loss)
    assert_trained_alike(*relay(lambda: Perceptual(seeded(3).eval()), kind=partial(Net, 5)), model, logged)


def a_large_teacher_is_never_whole():
    weights = recipes.shared_file(teacher := trained_teacher(), "teacher")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness.init.construction, "LARGE", 1)
        task = Taught(harness.frozen(recipes.with_batchnorm, weights))
    assert task.teacher.head.weight.is_meta
    job = recipes.trainer("fsdp1-flat", task)
    torch.testing.assert_close(job.run(lambda _: task.teacher(points().tensors[0])), teacher(points().tensors[0]))


def one_task_serves_several_trainers():
    task, model = Taught(trained_teacher()), seeded(1)
    logged = plain_loop(model, Taught(trained_teacher()).loss)
    recipes.train_to(recipes.trainer("fsdp2", task), 1)
    gc.collect()
    jobs = [recipes.trainer(engine, task) for engine in ("fairscale", "fsdp2")]
    for job in jobs:
        assert_trained_alike(job, recipes.train_to(job, recipes.STEPS), model, logged)


class Follower:
    """Moves the task's teacher towards the model between steps."""

    def on_step_end(self, trainer, stats):
        self.move(trainer.task.teacher, trainer.model)

    @staticmethod
    @torch.no_grad()
    def move(teacher, model):
        teacher.head.weight.lerp_(model.head.weight, 0.5)


def a_teacher_that_changes_is_saved():
    model, task = seeded(1), Taught(trained_teacher())
    logged = plain_loop(model, task.loss, after_step=lambda: Follower.move(task.teacher, model))
    job, stats = relay(lambda: Taught(trained_teacher()), callbacks=[Follower()])
    assert_trained_alike(job, stats, model, logged)
    assert [key for key in DcpFolder(job.path).shapes if "teacher" in key] == ["task.teacher.head.weight"]


class MeanTeacher:
    def __init__(self, teacher=None):
        self.teacher = teacher or harness.EMATeacher()

    def loss(self, model, batch, _step=None):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, self.teacher(batch[0] * 0.9))


def the_moving_average_teaches(engines=(*recipes.RELAY, "ddp", "fsdp1-flat"), tolerance=2e-5):
    model = seeded(1)
    model.stem.requires_grad_(False)
    task = MeanTeacher(copy.deepcopy(model).requires_grad_(False))

    def average():
        for averaged, newest in zip(task.teacher.parameters(), model.parameters(), strict=True):
            averaged.lerp_(newest.detach(), 0.4)

    logged = plain_loop(model, task.loss, after_step=average)
    job, stats = relay(MeanTeacher, engines, trainer={"ema_decay": 0.6, "freeze": ["stem"]})
    expected = task.loss(task.teacher, points(7, 1).tensors).item()
    assert job.validate(points(7, 1))["val/loss"] == pytest.approx(expected, abs=tolerance)
    assert_trained_alike(job, stats, model, logged, tolerance)
    assert "Set trainer.ema_decay" in refusal_of(lambda: recipes.trainer("ddp", MeanTeacher()))


class Native(nn.BatchNorm2d):
    def forward(self, x):
        tensors = self.weight, self.bias, self.running_mean, self.running_var
        return torch.batch_norm(x, *tensors, self.training, 0.1, 1e-5, False)


class Norms(nn.Module):
    """BatchNorm layers: torch's own, one with no weights and a cumulative average, and some with a custom forward."""

    def __init__(self, sync=nn.SyncBatchNorm):
        super().__init__()
        self.stem = nn.Linear(5, 12)
        norms = (
            nn.BatchNorm2d(3),
            Native(3),
            timm.layers.BatchNormAct2d(3),
            nn.BatchNorm2d(3, affine=False, momentum=None),
            sync(3),
            timm.layers.BatchNormAct2d(3),
        )
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), norm, nn.Tanh()) for norm in norms))
        if sync is nn.SyncBatchNorm:  # This gives a subclass of SyncBatchNorm whose forward adds an activation.
            self.blocks[-1] = timm.layers.convert_sync_batchnorm(self.blocks[-1])
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).view(-1, 3, 2, 2)).flatten(1))


class Penalised(Plain):
    """A gradient penalty, which differentiates BatchNorm twice."""

    def loss(self, model, batch, _step=None):
        inputs = batch[0].clone().requires_grad_()
        logits = model(inputs)
        (slope,) = torch.autograd.grad(harness.all_gather(logits).square().sum(), inputs, create_graph=True)
        return super().loss(lambda _: logits, batch) + 0.01 * (slope / dist.get_world_size()).square().sum(1).mean()


def synced_batchnorm_equals_one_process(engines=(*recipes.RELAY, "ddp", "fsdp1"), tolerance=1e-4):
    model = seeded(1, Norms, sync=nn.BatchNorm2d)
    logged = plain_loop(model, lambda model, batch, _: Plain().loss(model, batch))
    job, stats = relay(Plain, engines, kind=Norms, trainer={"sync_batchnorm": True})
    assert_trained_alike(job, stats, model, logged, tolerance)


def synced_batchnorm_has_second_derivatives():
    def loss(model, batch, _step):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad((logits := model(inputs)).square().sum(), inputs, create_graph=True)
        return F.cross_entropy(logits, batch[1]) + 0.01 * slope.square().sum(1).mean()

    model, data = seeded(1, recipes.with_batchnorm), points(23)
    logged = plain_loop(model, loss, data)
    job, stats = relay(Penalised, data=data, kind=recipes.with_batchnorm, trainer={"sync_batchnorm": True})
    assert_trained_alike(job, stats, model, logged, 2e-4)


class WithTeacherInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = recipes.with_batchnorm(), recipes.with_batchnorm().eval().requires_grad_(False)

    def forward(self, x):
        return self.student(x) + self.teacher(x)


def frozen_statistics_stay_or_are_said_to_move():
    def statistics(**limits):
        job = recipes.trainer("fsdp2", Plain(), WithTeacherInside, {"freeze": ["student.blocks.0"], **limits})
        recipes.train_to(job, 1)
        job.validate(points(3))
        recipes.train_to(job, 2)
        return [
            name[:16] for name, values in job.state_dict().items() if name.endswith("running_mean") and values.any()
        ]

    with output_has("teacher: built frozen and in eval mode", lacks=["move as"]):
        assert statistics() == statistics(freeze_statistics=True) == ["student.blocks.1"]
    assert statistics(freeze_statistics=False) == ["student.blocks.0", "student.blocks.1"]
    with output_has("blocks.0.norm, which your code has frozen, move as in plain PyTorch"):
        recipes.train_to(job := recipes.trainer("ddp", Plain(), frozen_by_its_constructor), 1)
    assert job.state_dict()["blocks.0.norm.running_mean"].any()


def frozen_by_its_constructor():
    model = recipes.with_batchnorm()
    model.blocks[0].requires_grad_(False)
    return model


def class_weights_are_torchs(given, weights):
    model, criterion = seeded(1), nn.CrossEntropyLoss(torch.tensor(weights).float(), label_smoothing=0.1)

    def loss(model, batch, _step):
        logits, shares = model(batch[0]), criterion.weight[batch[1]]
        accuracy = shares[logits.argmax(1) == batch[1]].sum() / shares.sum()
        return {"loss": criterion(logits, batch[1]), "accuracy": accuracy}

    logged = plain_loop(model, loss)
    job, stats = relay(partial(Classification, 0.1, given), trainer={"micro_batch_size": 2})
    assert_trained_alike(job, stats, model, logged)
    logits, labels = recipes.outputs_of(model, points()), points().tensors[1]
    metrics = job.validate(points())
    assert metrics["val/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-5)
    assert metrics["val/accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())


class Stateful(nn.Module):
    """A task that is a module, and keeps a counter as its extra state."""

    seen = 0

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen

    def loss(self, model, batch, _step=None):
        self.seen += 1
        return Plain().loss(model, batch) / self.seen


def a_module_tasks_extra_state_resumes():
    logged = plain_loop(model := seeded(1), Stateful().loss)
    assert_trained_alike(*relay(Stateful), model, logged)


BALANCED = compute_class_weight("balanced", classes=np.arange(3), y=points().tensors[1].numpy())
CASES = {
    "parts": parts_and_parameters,
    "parts-accumulated": partial(parts_and_parameters, ["ddp", "fsdp1-flat"], trainer={"micro_batch_size": 2}),
    "rare-part": a_part_that_only_some_ranks_have,
    "contrastive": partial(contrastive_equals_one_process, (*recipes.RELAY, "ddp", "fsdp1-flat")),
    "teacher": a_teacher_is_sharded_and_not_saved,
    "distillation": distillation_from_a_file_in_bf16,
    "ema-teacher": the_moving_average_teaches,
    "sync-batchnorm": synced_batchnorm_equals_one_process,
    "late-part": partial(a_part_that_first_shows_in_a_later_step, "ddp-native"),
    "native-parts": partial(parts_and_parameters, list(NATIVE), trainer={"micro_batch_size": 2}),
    "native-contrastive": partial(contrastive_equals_one_process, list(NATIVE)),
    "native-teacher": partial(a_teacher_is_sharded_and_not_saved, list(NATIVE)[::-1]),
    "native-distillation": partial(distillation_from_a_file_in_bf16, list(NATIVE)[::-1]),
    "native-ema-teacher": partial(the_moving_average_teaches, list(NATIVE)),
    "native-sync-batchnorm": partial(synced_batchnorm_equals_one_process, list(NATIVE)),
    "balanced": partial(class_weights_are_torchs, "balanced", BALANCED),
}
ON_TWO_RANKS = {
    "own-gather": an_own_all_gather_of_uneven_rows_or_of_padding_stops,
    "large-teacher": a_large_teacher_is_never_whole,
    "perceptual": gradients_flow_through_a_teacher_that_is_only_in_eval_mode,
    "shared-task": one_task_serves_several_trainers,
    "moving-teacher": a_teacher_that_changes_is_saved,
    "recomputed": partial(synced_batchnorm_equals_one_process, [ENGINES["fsdp2"] | {"activation_checkpointing": True}]),
    "second-derivatives": synced_batchnorm_has_second_derivatives,
    "frozen-statistics": frozen_statistics_stay_or_are_said_to_move,
    "given-weights": partial(class_weights_are_torchs, WEIGHTS, WEIGHTS),
    "named-weights": partial(class_weights_are_torchs, {1: 4}, [1, 4, 1]),
    "extra-state": a_module_tasks_extra_state_resumes,
    "bf16": partial(parts_and_parameters, tolerance=0.1, precision="bf16"),
}
BY_RANKS = {1: CASES, 2: CASES | ON_TWO_RANKS, 3: CASES}
BY_RANKS[4] = {
    "hybrid": partial(the_moving_average_teaches, [{"name": "fsdp2", "sharding": "hybrid", "shard_size": 2}])
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return cache(lambda ranks: run_cases(BY_RANKS[ranks], tmp_path_factory.mktemp("cases"), ranks))


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in BY_RANKS.items() for name in cases])
def test_case(failures, ranks, name):
    assert not failures(ranks)[name], failures(ranks)[name]


def test_the_loss_checks_constant_integers_lie_in_the_range_that_was_asked_for():
    with ConstantNoise():
        drawn = [torch.randint(3, np.int64(9), (2,)), torch.randint(3, high=9, size=(2,)), torch.randint(9, (2,))]
        drawn += [torch.randint(low=3, high=9, size=(2,)), torch.randint(9, size=(2,))]
    assert [values.tolist() for values in drawn] == [[3, 3], [3, 3], [0, 0], [3, 3], [0, 0]]
