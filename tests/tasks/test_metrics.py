"""Metrics that do not add up, against scikit-learn: on 1, 2 and 3 ranks, with sample counts that do not divide."""

import math
from functools import cache, partial

import numpy as np
import pytest
import scipy.stats
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from harness import Trainer
from harness.tasks import ranking
from harness.tasks.directions import direction_of
from harness.tasks.multilabel import MultiLabel
from harness.tasks.regression import Regression
from harness.tasks.segmentation import Segmentation
from tests.optim.recipes import refusal_of, run_cases
from tests.tasks import recipes
from tests.tasks.recipes import Net, Plain, assert_trained_alike, outputs_of, plain_loop, points, seeded

DATA = points(17, 1)
LABELS = DATA.tensors[1]


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=30))
def test_ranking_metrics_are_scikit_learns_with_ties(pairs):
    scores, labels = map(torch.tensor, zip(*pairs, strict=True))
    area, precision = ranking.auroc(scores, labels), ranking.average_precision(scores, labels)
    assert area == pytest.approx(sk.roc_auc_score(labels, scores)) if len(labels.unique()) > 1 else math.isnan(area)
    assert (
        precision == pytest.approx(sk.average_precision_score(labels, scores))
        if labels.any()
        else math.isnan(precision)
    )


@pytest.mark.parametrize(
    "name",
    [
        "wer",
        "cer",
        "valFID",
        "test_nll",
        "rmse",
        "top1_error",
        "bits_per_byte",
        "fid50k_full",
        "sfid",
        "abs_rel",
        "l1",
        "mse2d",
        "rmsep",
    ],
)
def test_a_name_that_means_an_error_is_minimised(name):
    assert direction_of(name, "auto", {}).mode == "min" and direction_of(name, "auto", {name: True}).mode == "max"


@pytest.mark.parametrize(
    "name",
    [
        "accuracy",
        "f1",
        "answer_match",
        "confidence",
        "certainty",
        "bleu",
        "hits_per_query",
        "semseg_pq",
        "asd_f1",
        "mae_knn_accuracy",
    ],
)
def test_other_names_are_maximised(name):
    assert direction_of(name, "auto", {}).mode == "max" and direction_of(name, "min", {name: True}).mode == "min"


def assert_validates_to(expected, task, data=DATA, engines=recipes.RELAY, **settings):
    for engine in engines:
        job = recipes.trainer(engine, task(), **settings)
        for _ in range(2):  # the first validation must leave nothing behind
            actual = job.validate(data)
            assert {key: actual[f"val/{key}"] for key in expected} == pytest.approx(expected, abs=1e-5)
        dist.all_gather_object(ranks := [None] * job.world_size, actual)
        assert ranks == [actual] * job.world_size


def auroc(classes):
    data, kind = points(17, 1, classes), partial(Net, classes)
    scores = outputs_of(seeded(1, kind), data).softmax(1)
    expected = sk.roc_auc_score(data.tensors[1], scores if classes > 2 else scores[:, 1], multi_class="ovr")
    assert_validates_to({"auroc": expected}, lambda: "classification", data, kind=kind)


class EachSample(Plain):
    """A task whose per-sample values are numbers, texts and ragged rows, and whose metric differs by rank."""

    def evaluate(self, model, batch):
        texts, ragged = (
            [f"class {label}" for label in batch[1].tolist()],
            [torch.ones(label) for label in batch[1].tolist()],
        )
        return {"each/score": model(batch[0])[:, 0], "each/text": texts, "each/ragged": ragged}

    def summarize_samples(self, values):
        assert list(values) == ["score", "text", "ragged"] and values["text"] == [
            f"class {label}" for label in LABELS.tolist()
        ]
        assert list(map(len, values["ragged"])) == LABELS.tolist()
        return {"trend": np.corrcoef(values["score"], range(17))[0, 1] + dist.get_rank()}


class Stream(IterableDataset):
    def __iter__(self):
        return (DATA[index] for index in range(len(DATA)))


def samples_come_once_and_in_order():
    expected = {"trend": np.corrcoef(outputs_of(seeded(1), DATA)[:, 0], range(17))[0, 1], "samples": 17}
    assert_validates_to(expected, EachSample)
    assert_validates_to(expected, EachSample, Stream(), ["fsdp2"], trainer={"val_batch_size": 4})


class WithMetricObjects(nn.Module):
    """A task with torchmetrics objects whose states are summed, concatenated and stacked.

    `scores` is a collection, `order` is computed by the task itself, and `seen` is updated in training too.
    """

    def __init__(self):
        super().__init__()
        options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        self.scores = torchmetrics.MetricCollection(
            {"f1": torchmetrics.F1Score(**options), "recall": torchmetrics.Recall(**options)}
        )
        self.others = {"auroc": torchmetrics.AUROC(**options), "pearson": torchmetrics.PearsonCorrCoef()}
        self.order, self.seen = torchmetrics.CatMetric(), torchmetrics.SumMetric()

    def loss(self, model, batch):
        self.seen(len(batch[1]))
        return Plain().loss(model, batch)

    def evaluate(self, model, batch):
        logits = model(batch[0])
        self.scores.update(logits, batch[1])
        self.others["auroc"].update(logits.softmax(1), batch[1])
        self.others["pearson"].update(logits[:, 0], logits[:, 1])
        self.order.update(batch[1])
        self.seen.update(len(batch[1]))

    def summarize(self, totals, count):
        in_order = self.order.compute().tolist() == LABELS[: int(count)].tolist()
        self.order.reset()
        return {"in_order": in_order}


def metric_objects_are_exact(engines=recipes.RELAY):
    logits = outputs_of(seeded(1), DATA)
    expected = {
        "f1": sk.f1_score(LABELS, logits.argmax(1), average="macro"),
        "recall": sk.recall_score(LABELS, logits.argmax(1), average="macro"),
        "auroc": sk.roc_auc_score(LABELS, logits.softmax(1), multi_class="ovr"),
        "pearson": scipy.stats.pearsonr(logits[:, 0], logits[:, 1])[0],
    }
    for size in (4, 17):  # a batch of 17 leaves all but one rank with no samples
        limits = {"val_batch_size": size}
        assert_validates_to(expected | {"in_order": 1, "seen": 17}, WithMetricObjects, engines=engines, trainer=limits)
    job = recipes.trainer(engines[0], WithMetricObjects())
    recipes.train_to(job, 4)
    assert job.validate(DATA)["val/seen"] == 17 and job.task.seen.compute() == 19


COUNTER = torchmetrics.SumMetric()


class CountingElsewhere(Plain):
    def evaluate(self, model, batch):
        model.seen.update(torch.ones_like(batch[1])), COUNTER.update(torch.ones_like(batch[1]))


def metric_objects_of_the_model_and_the_file_are_exact():
    def counting():
        model = Net()
        model.seen = torchmetrics.SumMetric()
        return model

    metrics = Trainer(counting, CountingElsewhere(), trainer={"val_batch_size": 4}).validate(DATA)
    assert metrics["val/seen"] == metrics["val/COUNTER"] == 17


def with_targets(targets, data=DATA):
    return TensorDataset(data.tensors[0], targets(data.tensors[0]))


def trains_and_validates(task, targets, loss, expected, kind=Net):
    model, train, val = seeded(1, kind), with_targets(targets, points()), with_targets(targets)
    logged = plain_loop(model, lambda model, batch, _: loss(model(batch[0]), batch[1]), train)
    job, stats = recipes.relay(task, data=train, kind=kind)
    assert_trained_alike(job, stats, model, logged)
    expected = expected(outputs_of(model, val), val.tensors[1]) | {"samples": 17}
    assert job.validate(val) == pytest.approx({f"val/{key}": float(value) for key, value in expected.items()}, abs=1e-5)


def multilabel():
    def expected(logits, labels):
        return {
            "loss": F.binary_cross_entropy_with_logits(logits, labels),
            "map": sk.average_precision_score(labels, logits),
            "auroc": sk.roc_auc_score(labels, logits),
            "f1": sk.f1_score(labels, logits.sigmoid() > 0.4, average="macro"),
            "micro_f1": sk.f1_score(labels, logits.sigmoid() > 0.4, average="micro"),
        }

    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3]))
    trains_and_validates(partial(MultiLabel, 0.4, [1, 2, 3]), lambda x: (x[:, :3] > 0.2).float(), loss, expected)


def regression(outputs):
    def expected(predicted, targets):
        mse = sk.mean_squared_error(targets, predicted)
        scores = {"mae": sk.mean_absolute_error(targets, predicted), "r2": sk.r2_score(targets, predicted)}
        return scores | {"loss": F.huber_loss(predicted.squeeze(1), targets), "mse": mse, "rmse": mse**0.5}

    def loss(predicted, targets):
        return F.huber_loss(predicted.squeeze(1), targets)

    kind = partial(Net, outputs)
    trains_and_validates(
        partial(Regression, "huber"), lambda x: x[:, :outputs].squeeze(1) * 2 + 1, loss, expected, kind
    )


class Coarse(Net):
    """Returns logits at half the resolution of the masks, under torchvision's key."""

    def __init__(self):
        super().__init__(3 * 2 * 2)

    def forward(self, x):
        return {"out": super().forward(x).view(-1, 3, 2, 2)}


def segmentation():
    def masks(x):
        labels = (x[:, :4, None] + x[:, None, 1:]).abs().long().clamp(max=2)
        return labels.masked_fill(x[:, :4, None] > 0.7, 255).to(torch.uint8)

    def loss(output, masks):
        return F.cross_entropy(F.interpolate(output["out"], 4, mode="bilinear"), masks.long(), ignore_index=255)

    def expected(output, masks):
        pair = masks[masks != 255], F.interpolate(output["out"], 4, mode="bilinear").argmax(1)[masks != 255]
        scores = {"miou": sk.jaccard_score(*pair, average="macro"), "dice": sk.f1_score(*pair, average="macro")}
        return scores | {"loss": loss(output, masks), "pixel_accuracy": sk.accuracy_score(*pair)}

    trains_and_validates(Segmentation, masks, loss, expected, Coarse)


def evaluating(values, **members):
    def evaluate(self, model, batch):
        return values(model(batch[0]), batch[1])

    return type("Task", (Plain,), {"evaluate": evaluate, **members})()


def mistakes_are_named():
    def fails(task):
        return refusal_of(lambda: recipes.trainer("ddp", task).fit(points(), DATA))

    def losing(values):
        return type("Task", (), {"loss": lambda self, model, batch: values(Plain().loss(model, batch))})()

    assert 'Put the total under "loss"' in fails(losing(lambda loss: {"total": loss}))
    assert "a part called lr" in fails(losing(lambda loss: {"loss": loss, "lr": loss}))
    assert "the part note of the task's loss is not a number" in fails(
        losing(lambda loss: {"loss": loss, "note": "fine"})
    )
    flat = {"summarize_samples": lambda self, values: {"top": values["logits"].max()}}
    assert "each/logits does not have one row" in fails(
        evaluating(lambda logits, _: {"each/logits": logits.flatten()}, **flat)
    )
    sums = {head: {"total": torchmetrics.SumMetric()} for head in ("colour", "shape")}

    def update_both(logits, _labels):
        for metrics in sums.values():
            metrics["total"].update(logits.sum())
        return {}

    clashing = evaluating(update_both)
    clashing.sums = sums
    assert "would both be logged as total" in fails(clashing)
    assert "does not fit the targets" in fails("regression")
    twos = with_targets(lambda x: torch.full((len(x), 3), 2))
    assert "wants 0 or 1" in refusal_of(lambda: recipes.trainer("ddp", "multilabel").fit(twos))


CASES = {
    "auroc": partial(auroc, 3),
    "binary-auroc": partial(auroc, 2),
    "samples": samples_come_once_and_in_order,
    "torchmetrics": metric_objects_are_exact,
    "torchmetrics-elsewhere": metric_objects_of_the_model_and_the_file_are_exact,
    "multilabel": multilabel,
    "regression": partial(regression, 3),
    "segmentation": segmentation,
}
ON_TWO_RANKS = {"one-target": partial(regression, 1)}
BY_RANKS = {1: CASES, 2: CASES | ON_TWO_RANKS | {"mistakes": mistakes_are_named}, 3: CASES}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return cache(lambda ranks: run_cases(BY_RANKS[ranks], tmp_path_factory.mktemp("cases"), ranks))


@pytest.mark.parametrize(("ranks", "name"), [(ranks, name) for ranks, cases in BY_RANKS.items() for name in cases])
def test_case(failures, ranks, name):
    assert not failures(ranks)[name], failures(ranks)[name]
