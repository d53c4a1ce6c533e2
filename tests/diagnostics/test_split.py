"""A user's loss and metrics give the whole batch's result, or the job stops before its first update."""

import random
import threading
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import harness
from harness.diagnostics import first_step
from tests import toys
from tests.optim.recipes import refusal_of, run_cases
from tests.running import ROOT, refused
from tests.tasks import recipes
from tests.tasks.recipes import Net, Plain, output_has, points

WEIGHTS = torch.tensor([0.2, 3.0, 1.0])


def task_of(loss=None, **members):
    members |= {"loss": lambda self, model, batch: loss(model(batch[0]), batch[1])} if loss else {}
    return type("Task", (Plain,), members)()


def job_of(task, kind=Net, precision="fp32", engine="fsdp2", **limits):
    return recipes.trainer(engine, task, kind, {"batch_size": 16, "max_steps": 1} | limits, precision=precision)


def stops(job, val=None):
    message = refusal_of(lambda: job.fit(points(64), val))
    assert job.steps == 0
    return message


def ignoring(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=1)


def dice(logits, labels):
    chance, wanted = logits[:, 0].sigmoid(), (labels == 0).float()
    return 1 - 2 * (chance * wanted).sum() / (chance.sum() + wanted.sum())


def noisy(logits, labels, reduction="mean"):
    return F.cross_entropy(logits + torch.randn_like(logits) * torch.rand(len(logits), 1), labels, reduction=reduction)


WRONG = {
    "sum": partial(F.cross_entropy, reduction="sum"),
    "class-weights": partial(F.cross_entropy, weight=WEIGHTS),
    "ignore-index": ignoring,
    "dice": dice,
    "rmse": lambda logits, labels: F.mse_loss(logits[:, 0], labels.float()).sqrt(),
    "noisy-sum": partial(noisy, reduction="sum"),
    "local-negatives": lambda logits, _: F.cross_entropy(logits @ logits.T, torch.arange(len(logits))),
}


class ZeroHead(Net):
    """Every sample has the same loss, so only the gradients can show how the samples are weighed."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)


class ComputesItsLoss(Net):
    """Computes its own loss, and only in training mode, as a detector does."""

    def forward(self, x, labels):
        assert self.training
        return ignoring(super().forward(x), labels)


def wrong_losses_stop(precision):
    for name, loss in WRONG.items():
        assert "depends on how the batch is split" in stops(job_of(task_of(loss), precision=precision)), name
    for name in ("class-weights", "ignore-index"):
        assert "count(batch)" in stops(job_of(task_of(WRONG[name]), ZeroHead, precision)), name
    inside = type("Task", (), {"loss": lambda self, model, batch: model(*batch)})()
    assert "count(batch)" in stops(job_of(inside, ComputesItsLoss, precision))


def what_a_few_samples_would_hide_stops():
    def weighted_by_hand(logits, labels):
        losses = F.cross_entropy(logits + 1e-3 * torch.randn_like(logits), labels, reduction="none")
        return (losses * WEIGHTS[labels]).sum() / WEIGHTS[labels].sum()

    def rare_class(logits, labels):
        return F.cross_entropy(F.pad(logits, (0, 1)), labels, weight=torch.tensor([1.0, 1, 1, 50]))

    def later_sum(logits, labels):
        return F.cross_entropy(logits, labels) + (harness.current_step() > 100) * logits.square().sum()

    def confident(logits, labels):
        is_sure = logits.softmax(1).amax(1) > 0.45
        return (F.cross_entropy(logits, labels, reduction="none") * is_sure).sum() / is_sure.sum().clamp(min=1)

    for loss in (weighted_by_hand, rare_class, later_sum, confident):
        assert "depends on how" in stops(job_of(task_of(loss), ZeroHead if loss is weighted_by_hand else Net)), loss
    declared = evaluating(lambda *pair: {"score": accuracy(*pair)}, depends_on_split=True)
    assert "batch's mean for score" in stops(job_of(declared), points(40, 1))
    centred = {"summarize_samples": lambda self, values: {"score": values["score"].std()}}
    task = evaluating(lambda logits, _: {"each/score": logits[:, 0] - logits[:, 0].mean()}, **centred)
    assert "each/score depends on the other samples" in stops(job_of(task), points(40, 1))


def one_rank_stops_only_with_micro_batches():
    assert job_of(task_of(WRONG["sum"])).fit(points(64))["step"] == 1
    assert "depends on how" in stops(job_of(task_of(WRONG["sum"]), micro_batch_size=1))

    def warming_up(self, model, batch):
        self.calls += 1
        return Plain.loss(self, model, batch) * self.calls

    counting = type("Task", (), {"calls": 0, "loss": warming_up})
    assert "harness.current_step()" in stops(job_of(counting(), micro_batch_size=8))


def any_engine_any_size_and_any_loop():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(first_step, "_MAX_ELEMENTS_ON_CPU", 1)
        for engine in ("fairscale-flat", "fsdp1", "ddp", "fsdp2-native"):
            assert "depends on how" in stops(job_of(task_of(WRONG["sum"]), engine=engine)), engine
        by_rank = task_of(lambda *pair: F.cross_entropy(*pair) * (1 + torch.distributed.get_rank()))
        assert "another loss on rank 1" in stops(job_of(by_rank))
    job, batch = job_of(None), points(8, torch.distributed.get_rank()).tensors
    job.step(batch, loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    summed = partial(job.step, batch, loss=lambda model, batch: WRONG["sum"](model(batch[0]), batch[1]))
    assert "depends on how" in refusal_of(summed) and job.steps == 1


def a_gathered_loss_is_checked_across_the_ranks():
    def gathered(local_term, logits, labels):
        return WRONG["local-negatives"](harness.all_gather(logits), None) + local_term(logits, labels)

    assert job_of(task_of(partial(gathered, F.cross_entropy))).fit(points(64))["step"] == 1
    assert "depends on how" in stops(job_of(task_of(partial(gathered, WRONG["sum"]))))
    assert "one of a step's 2 micro-batches" in stops(job_of(recipes.Clip(), micro_batch_size=4))


class WithoutStatistics(Net):
    def __init__(self):
        super().__init__(norm=partial(nn.BatchNorm1d, track_running_stats=False))

    def forward(self, x):
        return super().forward(F.dropout(x, 0.3, self.training))


def right_losses_train(precision):
    def mixed_up(logits, labels):
        return F.cross_entropy(0.7 * logits + 0.3 * logits.roll(1, 0), labels)

    def own_noise(self, model, batch):
        return F.cross_entropy(model(batch[0] + torch.randn(batch[0].shape, generator=self.generator)), batch[1])

    tasks = [
        task_of(WRONG["class-weights"], count=lambda self, batch: WEIGHTS[batch[1]].sum()),
        task_of(ignoring, count=lambda self, batch: (batch[1] != 1).sum()),
        task_of(WRONG["local-negatives"], depends_on_split=True),
        task_of(lambda *pair: F.cross_entropy(*pair) * torch.rand(())),
        task_of(lambda *pair: F.cross_entropy(*pair) * (torch.Generator().seed() / 2**64)),
        *map(task_of, (noisy, mixed_up, lambda logits, _: logits[:, 0].mean() - logits[:, 1].mean())),
        type(
            "Task", (), {"loss": own_noise, "__init__": lambda self: vars(self).update(generator=torch.Generator())}
        )(),
    ]
    jobs = [job_of(task, precision=precision) for task in tasks]
    jobs += [
        job_of(Plain(), build, precision, sync_batchnorm=False) for build in (recipes.with_batchnorm, WithoutStatistics)
    ]
    with output_has(lacks=["is not tried"]):
        assert [job.fit(points(64))["step"] for job in jobs] == [1] * len(jobs)


def a_coin_that_no_seed_decides_is_not_refused():
    """Two tosses agree half of the time, so two runs of the loss cannot show that it is deterministic."""
    for seed in range(6):
        coin = random.Random(2 * seed + torch.distributed.get_rank())
        task = task_of(lambda *pair, coin=coin: F.cross_entropy(*pair) * coin.choice((1, 2)))
        assert job_of(task).fit(points(64))["step"] == 1


def evaluating(values, **members):
    return task_of(evaluate=lambda self, model, batch: values(model(batch[0]), batch[1]), **members)


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


class Collecting(Plain):
    def __init__(self, metric):
        self.hits, self.metric, self.lock = [], metric, threading.Lock()

    def evaluate(self, model, batch):
        self.hits += model(batch[0])[:, 0].tolist()

    def summarize(self, totals, count):
        hits, self.hits = self.hits, []
        return {"score": self.metric(hits)}


def wrong_metrics_stop(precision):
    by_count = {"summarize": lambda self, totals, count: {"score": totals["score"] / count}}
    by_batches = {"summarize": lambda self, totals, count: {"score": totals["score"] / totals["batches"]}}
    for name, task in {
        "mean": evaluating(lambda *pair: {"score": accuracy(*pair)}, **by_count),
        "percent": evaluating(lambda *pair: {"score": round(100 * accuracy(*pair).item())}),
        "rmse": evaluating(lambda *pair: {"score": WRONG["rmse"](*pair)}, **by_count),
        "mean of means": evaluating(lambda output, _: {"score": output.square().mean(), "batches": 1}, **by_batches),
        "constant": evaluating(lambda *_: {"score": 1.0}),
        "noisy mean": evaluating(lambda *pair: {"score": noisy(*pair)}),
    }.items():
        assert "for score" in stops(job_of(task, precision=precision), points(40, 1)), name
    for declared in (False, True):
        task = evaluating(lambda *pair: {"loss": F.cross_entropy(*pair)}, depends_on_split=declared)
        assert "for loss" in stops(job_of(task, precision=precision), points(40, 1))
    for metric in (len, max, lambda hits: sum(hits) / len(hits)):
        assert "score from values that its evaluate keeps" in stops(job_of(Collecting(metric)), points(40, 1))


def a_weighted_rmse_stops():
    task = evaluating(lambda logits, labels: {"score": WRONG["rmse"](logits, labels) * len(labels)})
    assert "for score" in stops(job_of(task), points(40, 1))


def right_metrics_pass(precision):
    def sums(logits, labels):
        values = {"hits": accuracy(logits, labels) * len(labels), "noisy": noisy(logits, labels, "sum")}
        return values | {"loss": F.cross_entropy(logits, labels, reduction="sum"), "signed": logits.sum()}

    with output_has(lacks=["is not tried"]):
        assert job_of(evaluating(sums), precision=precision).fit(points(64), points(40, 1))["step"] == 1


def a_list_on_the_task_is_right_on_one_rank():
    assert job_of(Collecting(len)).fit(points(64), points(40, 1))["metrics"]["val/score"] == 40


class Scaler:
    def __init__(self, scale):
        self.scale = scale


def a_tensor_that_would_not_be_trained_stops():
    def scaled(self, model, batch):
        return F.cross_entropy(model(batch[0].requires_grad_()) * self.helpers[0].scale, batch[1])

    for scale in (torch.ones((), requires_grad=True), nn.Parameter(torch.ones(()))):
        task = type("Task", (), {"loss": scaled})()
        task.helpers = [Scaler(scale)]
        assert "task.helpers.0.scale, which would not be trained" in stops(job_of(task))
    task.helpers = [SimpleNamespace(scale=torch.ones(()))]
    assert job_of(task).fit(TensorDataset(*points(64).tensors))["step"] == 1


def another_trainers_model_is_no_stranger():
    critic, job = job_of(Plain(), engine="ddp"), job_of(None, partial(Net, 5), engine="ddp")
    with output_has(lacks=["trained", "pickle"]):
        job.step(points(8).tensors, loss=lambda model, batch: critic.model(model(batch[0])).mean())
    assert job.steps == 1


BY_RANKS = {
    1: {"micro-batches": one_rank_stops_only_with_micro_batches, "list": a_list_on_the_task_is_right_on_one_rank},
    2: {
        f"{function.__name__}-{precision}": partial(function, precision)
        for function in (wrong_losses_stop, right_losses_train, wrong_metrics_stop, right_metrics_pass)
        for precision in ("fp32", "bf16")
    }
    | {
        "fp16": partial(right_losses_train, "fp16"),
        "anywhere": any_engine_any_size_and_any_loop,
        "gathered": a_gathered_loss_is_checked_across_the_ranks,
        "hidden": what_a_few_samples_would_hide_stops,
        "coin": a_coin_that_no_seed_decides_is_not_refused,
        "weighted-rmse": a_weighted_rmse_stops,
        "untrained": a_tensor_that_would_not_be_trained_stops,
        "two-trainers": another_trainers_model_is_no_stranger,
    },
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return cache(lambda ranks: run_cases(BY_RANKS[ranks], tmp_path_factory.mktemp("cases"), ranks))


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in BY_RANKS.items() for name in cases])
def test_case(failures, ranks, name):
    assert not failures(ranks)[name], failures(ranks)[name]


class TokenMean:
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def test_the_command_stops_for_a_users_task_on_a_built_in_model():
    model = ["model=gpt_tiny", "model.width=16", "model.vocab_size=11", "model.seq_len=6"]
    data = [f"+data.train._target_={toys.__name__}.Tokens", "trainer.batch_size=8", "launch.nproc=2"]
    assert "count(batch)" in refused("train", *model, *data, f"task._target_={__name__}.TokenMean")


def test_the_contrastive_example_stops_with_micro_batches(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "own_task")
    job = ["--config-dir", ROOT / "examples" / "own_task" / "conf", "+experiment=pairs", "trainer.micro_batch_size=5"]
    assert "Leave out trainer.micro_batch_size" in refused("train", *job)
