"""What the user's script, task or callback does has the effect that it has in plain PyTorch, or is refused."""

import copy
import functools
import itertools
import os
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

from harness import Refusal, Trainer
from harness.data.loading import splits
from tests.running import assert_close, on_ranks
from tests.training.test_changed_resumes import SGD, net, points


def trainer(model=net, task="classification", engine="fsdp2", **settings):
    settings["trainer"] = {"batch_size": 8, "max_steps": 4} | settings.get("trainer", {})
    return Trainer(model, task, SGD, engine=engine, **settings)


def clips(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def cancels(model):
    model[2].weight.grad = None


@pytest.mark.parametrize("edit", [clips, cancels])
@pytest.mark.parametrize("engine", ["fsdp2", {"name": "ddp", "schedule": "native"}], ids=["on_demand", "native"])
def test_a_callback_that_edits_grad_is_refused(edit, engine):
    class Editor:
        def on_before_update(self, job):
            assert job.gradient_norms() and job.model[0].weight.norm()
            edit(job.model)

    def run():
        job = trainer(engine=engine, callbacks=Editor())
        with pytest.raises(Refusal, match="register_hook|has its gradient set"):
            job.fit(points())
        return job.steps, job.model[0].weight.grad

    assert on_ranks(1, run) == [(0, None)]


def test_each_run_draws_new_numbers_but_a_validation_draws_none():
    def run():
        job = trainer()
        torch.manual_seed(5)
        drawn = [job.run(lambda _: torch.rand(()))]
        with job.evaluating():
            job.validate(points(8))
            drawn.append(job.run(lambda _: torch.rand(())))
        return torch.stack([*drawn, torch.rand(())])

    assert torch.equal(on_ranks(1, run)[0], torch.rand(3, generator=torch.Generator().manual_seed(5)))


class Centred:
    """Keeps a running centre of the logits, as DINO does, and counts its calls."""

    def __init__(self):
        self.centre, self.calls = torch.zeros(3), 0

    def loss(self, model, batch):
        logits = model(batch[0])
        loss = F.cross_entropy(logits - self.centre, batch[1]) / (1 + self.calls)
        self.centre.lerp_(logits.detach().mean(0), 0.5)
        self.calls += 1
        return loss


class SavesAHistory:
    def __init__(self):
        self.sizes = []

    def loss(self, model, batch):
        self.sizes.append(len(batch[0]))
        return F.cross_entropy(model(batch[0]), batch[1]) / len(self.sizes)

    def state_dict(self):
        return {"sizes": self.sizes}

    def load_state_dict(self, state):
        self.sizes = state["sizes"]


class CachesItsLabels:
    """Keeps the labels for the last batch size, as open_clip's loss does."""

    def __init__(self):
        self.size, self.cache = 0, {}

    def loss(self, model, batch):
        if self.size != len(batch[0]):
            self.size, self.cache["labels"] = len(batch[0]), torch.arange(len(batch[0])) % 3
        return F.cross_entropy(model(batch[0]), self.cache["labels"])


@pytest.mark.parametrize("task", [Centred, SavesAHistory, CachesItsLabels])
def test_validation_leaves_the_tasks_state_alone(task):
    def run():
        job = trainer(task=task(), trainer={"val_every": 1, "shuffle": False, "check_first_step": False})
        plain, plain_task, data = net(), task(), points()
        plain.load_state_dict(job.state_dict())
        optimizer = torch.optim.SGD(plain.parameters(), 0.1)
        for start in range(0, 32, 8):
            optimizer.zero_grad()
            plain_task.loss(plain, data[start : start + 8]).backward()
            optimizer.step()
        job.fit(data, points(22, 1))
        assert_close(job.state_dict(), plain.state_dict())

    on_ranks(1, run)


def test_a_tasks_counter_may_be_called_count():
    task = SimpleNamespace(count=0, loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    assert on_ranks(1, lambda: trainer(task=task).fit(points())["step"]) == [4]


class DropsInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)

    def loss(self, model, batch):
        return F.cross_entropy(model(self.dropout(batch[0])), batch[1]) + self.training


def test_a_task_without_tensors_is_in_eval_mode_in_a_validation():
    def run():
        job, plain, data = trainer(task=DropsInputs()), net(), points(16)
        job.fit(data)
        plain.load_state_dict(job.state_dict())
        assert job.validate(data)["val/loss"] == pytest.approx(F.cross_entropy(plain(data[:][0]), data[:][1]).item())
        assert job.task.training and job.task.dropout.training

    on_ranks(2, run)


@pytest.mark.parametrize("engine", ["fsdp2", "ddp"])
def test_the_moving_average_starts_from_weights_that_a_script_loads(engine):
    def run():
        torch.manual_seed(3)
        loaded, inputs = net(), points(4)[:][0]
        for steps in (0, 1):
            job = trainer(engine=engine, trainer={"ema_decay": 0.9})
            job.model.load_state_dict(loaded.state_dict())
            for batch in itertools.islice(job.batches(points()), steps):
                job.step(batch)
            average, trained = copy.deepcopy(loaded), job.state_dict()
            average.load_state_dict({key: value.lerp(trained[key], 0.1) for key, value in loaded.state_dict().items()})
            torch.testing.assert_close(job.predict(inputs), average(inputs))
            torch.testing.assert_close(job.run(lambda model: model[0].bias.detach()), average[0].bias)

    on_ranks(2, run)


@pytest.mark.parametrize("change", ["replace", "append", "register"])
def test_a_layer_that_is_added_during_the_run_is_refused_at_the_next_step(change):
    def run():
        job = trainer()
        batches = job.batches(points())
        job.step(next(batches))
        job.model[1] = nn.ReLU()  # A new module without parameters does no harm.
        job.step(next(batches))
        if change == "register":
            job.model[0].scale = nn.Parameter(torch.ones(()))
        else:
            job.model.add_module("2" if change == "replace" else "3", nn.Linear(16 if change == "replace" else 3, 3))
        job.step(next(batches))

    with pytest.raises(Refusal, match="added, replaced or removed"):
        on_ranks(1, run)


class CountsSamples(nn.Sequential):
    def __init__(self):
        super().__init__(*net())
        self.queue, self.counter, self.array = deque(), Counter(), np.zeros(1)
        self.tensor, self.holder, self.nested = torch.zeros(1), SimpleNamespace(total=torch.zeros(1)), {"sizes": []}

    def forward(self, inputs):
        for sizes in (self.queue, self.nested["sizes"]):
            sizes.append(len(inputs))
        self.counter["samples"] += len(inputs)
        self.array += len(inputs)
        self.tensor.data += len(inputs)
        self.holder.total += len(inputs)
        return super().forward(inputs)

    def counts(self):
        totals = sum(self.queue), sum(self.nested["sizes"]), self.counter["samples"]
        return [*totals, *(counts.item() for counts in (self.array, self.tensor, self.holder.total))]


def test_the_first_steps_checks_leave_no_trace_in_nested_state():
    def run():
        task = SimpleNamespace(loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
        job = trainer(CountsSamples, task, trainer={"micro_batch_size": 4, "max_steps": 1})
        assert job.fit(points())["first_step_check"] == {"status": "passed"}
        return job.model.counts()

    assert on_ranks(1, run) == [[8] * 6]


def test_the_default_collate_takes_what_torchs_takes():
    class ByAttribute(dict):
        pass

    samples = [ByAttribute(words=[["a", "b"]], views=[[torch.ones(2)]], tokens=[[1, 2]])] * 3
    batch, plain = splits.as_split("train", samples, None, None, None).collate(samples), default_collate(samples)
    assert type(batch) is ByAttribute and batch["words"] == plain["words"] and batch["tokens"].shape == (3, 1, 2)
    assert torch.equal(batch["views"][0][0], plain["views"][0][0])


def test_a_sample_with_two_possible_labels_is_not_renumbered():
    data = TensorDataset(torch.zeros(2, 4), torch.tensor([0, 1]), torch.tensor([1, 0]))
    data.classes = ["b", "c"]
    with pytest.raises(Refusal, match="could be the label"):
        splits.as_split("val", data, None, None, ["a", "b", "c"]).dataset[0]


class DoublesInBatches(TensorDataset):
    def __getitems__(self, indices):
        return [(2 * self[index][0], self[index][1]) for index in indices]


def test_a_transform_in_getitems_is_applied():
    def run():
        job = trainer(trainer={"shuffle": False})
        doubled, plain = DoublesInBatches(*points().tensors), points()
        plain.__getitems__ = None
        return [next(job.batches(data)).parts[0].data[0] for data in (doubled, Subset(doubled, range(8)), plain)]

    torch.testing.assert_close(on_ranks(1, run)[0], [factor * points()[:8][0] for factor in (2, 2, 1)])


def test_a_scheduler_that_sets_an_attribute_of_the_optimizer_is_refused():
    class SetsRho(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.rho = 0.1 * self.last_epoch
            return self.base_lrs

    with pytest.raises(Refusal, match="SetsRho sets optimizer.rho"):
        on_ranks(1, lambda: trainer(scheduler=SetsRho).fit(points()))


def adversarial_loss(model, batch):
    inputs = batch[0].clone().requires_grad_()
    F.cross_entropy(model(inputs), batch[1]).backward()
    return F.cross_entropy(model(batch[0] + 0.1 * inputs.grad.sign()), batch[1])


def test_a_hook_that_an_inner_backward_would_apply_twice_is_refused_but_a_mask_is_not():
    def run(factor):
        def model():
            layers = net()
            layers[2].bias.register_hook(lambda gradient: gradient * torch.tensor([1, 0, factor]))
            return layers

        return trainer(model, SimpleNamespace(loss=adversarial_loss)).fit(points())["step"]

    assert on_ranks(2, run, 1) == [4, 4]
    with pytest.raises(Refusal, match="hook on 2.bias would run twice"):
        on_ranks(2, run, 0.1)


class DampedSGD(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] * group.get("damping", 1.0) * parameter.grad


class Damps(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        for group in self.optimizer.param_groups if self.last_epoch else []:
            group["damping"] = 1 / (2 + self.last_epoch)
        return self.base_lrs


def test_a_key_that_the_scheduler_adds_to_a_group_reaches_the_optimizer():
    def run():
        job = Trainer(net, "classification", lambda groups: DampedSGD(groups, lr=0.5), scheduler=Damps)
        plain, (inputs, labels) = net(), points(8).tensors
        plain.load_state_dict(job.state_dict())
        scheduler = Damps(optimizer := DampedSGD(plain.parameters(), lr=0.5))
        for _ in range(3):
            job.step((inputs, labels))
            F.cross_entropy(plain(inputs), labels).backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
        torch.testing.assert_close(job.state_dict(), dict(plain.state_dict()))

    on_ranks(2, run)


def test_a_constructor_that_changes_the_default_dtype_gives_the_same_weights_on_meta():
    def build():
        torch.set_default_dtype(torch.bfloat16)
        model = net()
        model.gain = nn.Parameter(torch.ones(8) + torch.arange(8) / 3)
        torch.set_default_dtype(torch.float32)
        return model

    def run():
        eager, meta = (trainer(build, init={"mode": mode}).state_dict() for mode in ("eager", "meta"))
        torch.testing.assert_close(meta, eager, rtol=0, atol=0)

    on_ranks(1, run)


class AdaptiveInstanceNorm(nn.Module):
    def forward(self, x):
        return F.batch_norm(x.view(1, len(x), -1), None, None, training=True).view_as(x)


def test_an_instance_norm_that_calls_batch_norm_is_not_synchronised():
    def build():
        return nn.Sequential(nn.Linear(4, 8), AdaptiveInstanceNorm(), nn.BatchNorm1d(8), nn.Linear(8, 3))

    def run():
        job, plain, (inputs, labels) = trainer(build), build(), points(8).tensors
        plain.load_state_dict(job.state_dict())
        loss = job.step((inputs.chunk(2)[job.rank], labels.chunk(2)[job.rank])).loss
        assert loss == pytest.approx(F.cross_entropy(plain(inputs), labels).item(), abs=1e-6)

    on_ranks(2, run)


@functools.cache
def cached_table(size):
    return torch.arange(size).sin()


TABLES, REGISTRY = {}, {}


class WithTables(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        if not hasattr(WithTables, "table"):
            WithTables.table = torch.arange(3).exp()
        if "TABLE_USERS" not in os.environ:  # This happens once in a process, as an import does.
            REGISTRY["scale"] = os.environ["TABLE_USERS"] = "2"
        logits = logits * int(REGISTRY["scale"])
        for table in (cached_table(3), TABLES.setdefault(3, torch.arange(3).cos()), self.table):
            logits += table
        return logits


@pytest.mark.parametrize("settings", [{"log": {"peak_tflops": 1}}, {"trainer": {"micro_batch_size": "auto"}}], ids=str)
def test_an_estimate_on_fake_tensors_leaves_none_in_the_users_caches(settings):
    def run(**settings):
        job = trainer(lambda: WithTables(4, 3), data={"train": points()}, **settings)
        job.fit()
        return job.state_dict()

    assert_close(*on_ranks(1, lambda: run(folder="run", **settings)), *on_ranks(1, run))
