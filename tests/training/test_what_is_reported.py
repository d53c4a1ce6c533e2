"""What a run validates is what it reports and hands on, and changes to its data reach the loader's workers."""

import itertools
import json
from functools import cache, partial

import pytest
import timm.utils
import torch
import torch.nn.functional as F
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset, TensorDataset, default_collate

import harness
from harness.data.loading.batches import Split
from tests import toys
from tests.checkpoint.test_history import QUICK
from tests.optim.recipes import run_cases
from tests.running import ROOT, assert_close, cli, latest, logged, on_ranks, summary, train
from tests.tasks import recipes
from tests.tasks.recipes import Plain, output_has, plain_loop, points, relay, seeded, with_batchnorm

CNN = ["task=classification", "model._target_=tests.toys.Cnn", "trainer.batch_size=7"]
CNN += ["data.train._target_=tests.toys.Images", "data.val._target_=tests.toys.Images"]


def plain_loss(model, batch, _step=None):
    return Plain().loss(model, batch)


def loss_of(model, data):
    return F.cross_entropy(recipes.outputs_of(model, data), data.tensors[1]).item()


def small_batches_are_synced_by_default():
    model, data = seeded(1, with_batchnorm), points(24)
    history = plain_loop(model, plain_loss, data)
    recipes.assert_trained_alike(*relay(Plain, data=data, kind=with_batchnorm), model, history, 1e-4)
    for batch, line in ((6, "sees 6 samples, synced over 2 ranks"), (64, "sees 32 samples, those of one rank")):
        with output_has(line):
            recipes.trainer("ddp", Plain(), with_batchnorm, {"batch_size": batch, "max_steps": 1}).fit(points(64))
    job, model = recipes.trainer("ddp", Plain(), with_batchnorm, {"batch_size": 64}), seeded(1, with_batchnorm)
    own_loss = job.step([it[job.rank :: 2] for it in points(4).tensors]).loss
    assert own_loss == pytest.approx(plain_loss(model, points(4).tensors).item(), abs=1e-5)


def what_the_config_freezes_keeps_its_statistics():
    shifted = TensorDataset(points(24).tensors[0] + 3, points(24).tensors[1])
    for settings in (
        {"trainer": {"freeze": ["blocks"]}},
        {"param_groups": [{"match": "blocks", "start_step": 100}]},
        {"lora": {"rank": 2, "targets": ["stem"]}},
    ):
        job = recipes.trainer("fsdp2", Plain(), with_batchnorm, **settings)
        recipes.train_to(job, 2, shifted)
        assert not any(it.any() for name, it in job.state_dict().items() if name.endswith("running_mean")), settings


def the_average_equals_timms(warms_up):
    model, data, val = seeded(1, with_batchnorm), points(24), points(9, 1)
    average, steps = timm.utils.ModelEmaV3(model, 0.7, use_warmup=warms_up, foreach=False), itertools.count(1)
    plain_loop(model, plain_loss, data, after_step=lambda: average.update(model, next(steps) if warms_up else None))
    job, _ = relay(Plain, data=data, kind=with_batchnorm, trainer={"ema_decay": 0.7, "ema_warmup": warms_up})
    before, metrics = job.state_dict(), job.validate(val)
    assert metrics["val/loss"] == pytest.approx(loss_of(average.module, val), abs=1e-4)
    assert metrics["val_raw/loss"] == pytest.approx(loss_of(model, val), abs=1e-4)
    assert_close(job.state_dict(), before, 0)


class Grows(Dataset):
    """Each sample shows the size and the epoch that its loader worker has."""

    size, epoch, length = 0, -1, 4

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([self.size, self.epoch, 0.0, 0.0, 0.0]), 0


class GrowsByItself(Grows):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Resizes:
    def __init__(self, val):
        self.val = val

    def on_epoch_start(self, trainer):
        trainer.train_data.size = self.val.size = 8 * (trainer.epochs + 1)
        trainer.train_data.length = 4 * (trainer.epochs + 1)


class Watches(Plain):
    def loss(self, model, batch):
        return {"loss": super().loss(model, batch), "size": batch[0][:, 0].mean(), "epoch": batch[0][:, 1].mean()}


class Notes:
    def __init__(self):
        self.steps, self.validations = [], []

    def on_step_end(self, trainer, stats):
        self.steps.append((stats.parts["size"], stats.parts["epoch"]))

    def on_validation_end(self, trainer, metrics):
        self.validations.append(metrics["val/size"])


def changes_reach_the_workers():
    val, notes, limits = Grows(), Notes(), {"batch_size": 4, "max_steps": None, "max_epochs": 3}
    settings = {"callbacks": [Resizes(val), notes], "loader": {"workers": 1}}
    recipes.trainer("ddp", Watches(), trainer=limits, **settings).fit(GrowsByItself(), val)
    assert notes.steps == [(8, 0), *[(16, 1)] * 2, *[(24, 2)] * 3] and notes.validations == [8, 16, 24]
    job = recipes.trainer("ddp", Watches(), trainer={"batch_size": 4}, loader={"workers": 1})
    stats = recipes.train_to(job, 4, harness.Mixture([GrowsByItself(), GrowsByItself()]))
    assert [it.parts["epoch"] for it in stats] == [0, 0, 1, 1]


class Scores:
    def on_validation_end(self, trainer, metrics):
        if trainer.rank == 0:
            trainer.log({"fid": abs(trainer.steps - 2)})


def a_callbacks_metric_can_be_monitored():
    job = recipes.trainer("ddp", "classification", trainer={"monitor": "fid", "val_every": 1}, callbacks=[Scores()])
    assert job.fit(points(), points(5, 1))["best"] == {"metric": "val/fid", "mode": "min", "value": 0, "step": 2}


class MeanAveragePrecision(torchmetrics.MeanMetric):
    def compute(self):
        return {"map": super().compute(), "map_50": super().compute()}


def a_metrics_name_is_not_doubled():
    task = type("Task", (Plain,), {"evaluate": lambda self, model, batch: self.map.update(batch[1])})()
    task.map = MeanAveragePrecision()
    assert {"val/map", "val/map_50"} <= recipes.trainer("ddp", task).validate(points()).keys()


def a_limit_takes_samples_of_every_class():
    labels = torch.arange(3).repeat_interleave(40)
    for order in (labels, torch.arange(120) % 3):
        task = type("Task", (Plain,), {"evaluate": lambda _, model, batch: {"last": (batch[1] == 2).sum()}})()
        job = recipes.trainer("ddp", task, trainer={"max_val_samples": 20, "max_train_samples": 6})
        metrics = job.validate(data := TensorDataset(torch.zeros(120, 5), order))
        assert metrics["val/samples"] == 20 and 0.1 < metrics["val/last"] < 0.6
    data.tensors = (data.tensors[0], labels)
    seen = next(job.batches(data)).parts[0].data[1].tolist()
    assert seen == [[0, 0, 1], [1, 2, 2]][job.rank]


CASES = {
    "sync": small_batches_are_synced_by_default,
    "frozen": what_the_config_freezes_keeps_its_statistics,
    "ema": partial(the_average_equals_timms, False),
    "ema-warmup": partial(the_average_equals_timms, True),
    "workers": changes_reach_the_workers,
    "monitor": a_callbacks_metric_can_be_monitored,
    "map": a_metrics_name_is_not_doubled,
    "limit": a_limit_takes_samples_of_every_class,
}


class Denoises:
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0] + torch.randn_like(batch[0]) * torch.rand(())), batch[1])


class HasItsOwnGenerator:
    def __init__(self):
        self.generator = torch.Generator()

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0] + torch.randn(batch[0].shape, generator=self.generator)), batch[1])


class GathersNoise:
    def loss(self, model, batch):
        outputs = harness.all_gather(model(batch[0] + torch.randn_like(batch[0])))
        return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


def masking(samples):
    inputs, labels = default_collate(samples)
    return inputs * (torch.rand_like(inputs) > 0.5), labels


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(points(21, 1))


def noisy_losses():
    cases = [(Denoises, points(21, 1), None), (Denoises, Streamed(), None), (HasItsOwnGenerator, points(21, 1), None)]
    cases += [(GathersNoise, points(21, 1), None), (Plain, points(21, 1), masking)]
    jobs = [(recipes.trainer("fsdp2", task(), trainer={"batch_size": 12}), *rest) for task, *rest in cases]
    return [[job.validate(data, collate)["val/loss"] for _ in range(2)] for job, data, collate in jobs]


BY_RANKS = {2: CASES}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return cache(lambda: run_cases(CASES, tmp_path_factory.mktemp("cases")))


@pytest.mark.parametrize("name", CASES)
def test_case(failures, name):
    assert not failures()[name], failures()[name]


def test_noise_gives_one_number_at_every_validation_and_on_any_rank_count():
    alone, shared = (on_ranks(ranks, noisy_losses)[0] for ranks in (1, 3))
    assert all(first == second for first, second in (*alone, *shared))
    torch.testing.assert_close(shared, alone, rtol=0, atol=1e-5)


def test_eval_gives_the_logged_number_of_a_noisy_loss():
    job = ["model._target_=tests.tasks.recipes.Net", f"task._target_={__name__}.Denoises", "trainer.batch_size=12"]
    job += [f"data.{it}._target_=tests.tasks.recipes.points" for it in ("train", "val")]
    train("run", *job, "optimizer.lr=0", "trainer.val_every=2")
    cli("eval", "checkpoint=run", "launch.nproc=1", "hydra.run.dir=eval")
    assert [it for _, it in logged("run", "val/loss")] == [pytest.approx(summary("eval")["metrics"]["val/loss"])] * 3


def test_the_validated_average_is_what_a_run_hands_on():
    job = [*CNN, "trainer.ema_decay=0.8", "trainer.sync_batchnorm=false", "trainer.monitor=val_raw/loss"]
    train("whole", *job)
    train("run", *job, "trainer.max_steps=3"), train("run", *job, "trainer.max_steps=6", "resume=auto")
    metrics = summary("run")["metrics"]
    assert metrics == summary("whole")["metrics"] and metrics["val/loss"] != metrics["val_raw/loss"]
    assert summary("run")["best"]["metric"] == "val_raw/loss"
    cli("eval", "checkpoint=run", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == pytest.approx(metrics)
    model, data = toys.Cnn().eval(), toys.Images(9, seed=1)
    for flags, name in (([], "val/loss"), (["--no-ema"], "val_raw/loss")):
        cli("export", "run", "out.pt", *flags)
        model.load_state_dict(torch.load("out.pt"))
        assert F.cross_entropy(model(data.images), torch.tensor(data.targets)).item() == pytest.approx(metrics[name])
    frozen = [*CNN, *QUICK, "init.weights=run", "trainer.max_steps=1", "optimizer.lr=0"]
    train("tuned", *frozen, "trainer.freeze=[blocks]")
    train("plain", *frozen, "trainer.freeze=[blocks]", "init.ema=false")
    train("adapted", *frozen, "lora.rank=2")
    cli("export", "adapted", "merged.pt"), cli("export", "run", "out.pt")
    assert_close(torch.load("merged.pt"), torch.load("out.pt"))
    losses = [summary(it)["metrics"]["val/loss"] for it in ("tuned", "adapted", "plain")]
    assert losses == pytest.approx([metrics["val/loss"], metrics["val/loss"], metrics["val_raw/loss"]])


class OnOddSteps(Plain):
    def loss(self, model, batch):
        step = harness.current_step()
        return {"loss": super().loss(model, batch), "each": step} | ({"d": step} if step % 2 else {})


def test_a_part_of_some_steps_is_logged_as_its_mean_since_the_last_line():
    job = ["model._target_=tests.tasks.recipes.Net", f"task._target_={__name__}.OnOddSteps", "data.val=null"]
    train("run", *job, "data.train._target_=tests.tasks.recipes.points", "trainer.log_every=4", "trainer.max_steps=8")
    assert logged("run", "train/d") == [(4, pytest.approx(2)), (8, pytest.approx(6))]
    assert logged("run", "train/each") == [(4, pytest.approx(4)), (8, pytest.approx(8))]


def test_a_run_of_an_earlier_release_keeps_the_defaults_that_it_began_with():
    cli("train", f"resume={ROOT / 'tests/checkpoint/format-1'}", "hydra.run.dir=run", "trainer.max_steps=8")
    config = json.loads((latest("run") / "manifest.json").read_text())["config"]
    settings = [config["trainer"][it] for it in ("sync_batchnorm", "freeze_statistics", "limits_take")]
    assert settings == [False, False, "first"] and config["init"]["ema"] is False


@given(st.integers(1, 300), st.integers(1, 300))
def test_a_limit_takes_distinct_samples_in_order(length, limit):
    split = Split("val", range(length), list, min(length, limit), limit=limit, spread_limit=True)
    indices = [split.dataset_index(place) for place in range(split.length)]
    assert indices == sorted(set(indices)) and indices[0] >= 0 and indices[-1] < length
    assert all(later - earlier <= 2 * length / split.length + 1 for earlier, later in itertools.pairwise(indices))
