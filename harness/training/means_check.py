"""Noticing an `evaluate` whose values would not add up, by running it on a few samples and on their halves."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness import seeding
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import tree_leaves
from harness.data.loading.batches import to_device
from harness.data.loading.source import DataSource
from harness.distributed import global_batch
from harness.distributed.global_batch import Share
from harness.engines.base import Engine
from harness.errors import Refusal, listing
from harness.tasks import metric_objects
from harness.tasks.tally import PER_SAMPLE
from harness.tasks.task import TaskAdapter
from harness.training.model_copy import Globals

_TRIES, _TRIES_AT_ONCE = 12, 4  # each on other samples
_CURE = "Return sums over the batch: multiply each mean by the batch's count. The harness divides by the total."


class _Result(NamedTuple):
    values: dict[str, float]
    counted: float


class MeansCheck:
    """A value that is a whole number, as the accuracy of few samples often is, is tried again on others."""

    def __init__(self, engine: Engine, channels_last: bool) -> None:
        self._engine, self._channels_last = engine, channels_last
        self._tolerance = 2e-2 if engine.precision.is_mixed else 1e-3
        self._tries_left = _TRIES
        self.notes: list[str] = []

    @property
    def is_open(self) -> bool:
        """Whether another trial could tell more."""
        return self._tries_left > 0

    def run(self, task: TaskAdapter, data: DataSource) -> None:
        """Collective, with the model in eval mode. It uses a copy of the task. Refuses a mean that would be divided."""
        engine = self._engine
        if (twin := copy_of(task, engine)) is None:
            self._tries_left = 0
            self.notes.append(
                "the task cannot be copied, so its evaluate is NOT checked. It must return sums, not means"
            )
            return
        before = _sizes(task.inner)
        with Globals(task.inner).kept(), seeding.preserved(engine.world.device), metric_objects.undone(task.metrics):
            verdicts: dict[str, str] = {}
            while self._tries_left % _TRIES_AT_ONCE or not verdicts:
                self._tries_left -= 1
                found = self._verdicts(twin, data)
                verdicts = engine.world.broadcast(found | {key: it for key, it in verdicts.items() if it != "open"}, 0)
                if "open" not in verdicts.values():
                    break
        grown = [name for name, it in _sizes(twin.inner).items() if before.get(name) != it]
        if grown and engine.world.size > 1 and hasattr(task.inner, "summarize"):
            self.notes.append(
                f"the task's evaluate collects values in {listing(grown, 3)}, where each rank has ONLY its own "
                "samples, and padding. Return them under each/NAME, and compute the metric in summarize_samples"
            )
        self._tries_left *= "open" in verdicts.values()
        is_divided = not hasattr(task.inner, "summarize")
        if means := [name for name, it in verdicts.items() if it == "mean" and (is_divided or name == "loss")]:
            raise Refusal(f"the task's evaluate returns the batch's mean for {listing(means)}.", _CURE)
        if suspects := [name for name, it in verdicts.items() if it in ("mean", "like a mean")]:
            self.notes.append(
                f"what the task's evaluate returns for {listing(suspects)} does NOT add up over samples, so its total "
                "depends on the batch size. Return sums, or each sample's values for summarize_samples"
            )

    def _verdicts(self, task: TaskAdapter, data: DataSource) -> dict[str, str]:
        samples = data.some_samples(8, (_TRIES - 1 - self._tries_left) / _TRIES)
        samples, half = (samples * 2)[: max(2, len(samples))], max(1, len(samples) // 2)
        batches = [data.split.collate(it) for it in (samples, samples[:half], samples[half:])]
        sizes = (len(samples), half, len(samples) - half)
        seeding.seed_all(0, self._engine.world.device)
        before = seeding.capture(self._engine.world.device)
        whole, first, second = (self._evaluated(task, *pair) for pair in zip(batches, sizes, strict=True))
        is_random = not all(map(torch.equal, before.values(), seeding.capture(self._engine.world.device).values()))
        verdicts = {
            name: self._verdict(name, whole, first, second, is_divided=not hasattr(task.inner, "summarize"))
            for name in whole.values
            if name in first.values and name in second.values
        }
        if is_random:  # then only its size can tell: a mean is half of what its two halves add up to
            rounds = [[self._evaluated(task, *it) for it in zip(batches, sizes, strict=True)] for _ in range(4)]
            for name in verdicts:
                total, *halves = (sum(abs(it[at].values.get(name, 0.0)) for it in rounds) for at in range(3))
                verdicts[name] = (
                    "like a mean" if total < 0.62 * sum(halves) and not float(total).is_integer() else "sum"
                )
        if "loss" in whole.values and abs(whole.counted - 1) > 0.5 and verdicts.get("loss") != "mean":
            seeding.seed_all(0, self._engine.world.device)
            mean = float(self._run(partial(task.loss, batch=self._moved(batches[0]))))
            verdicts |= {"loss": "mean"} if mean and self._is_near(whole.values["loss"], mean) else {}
        return verdicts

    def _verdict(self, name: str, whole: _Result, first: _Result, second: _Result, is_divided: bool) -> str:
        value, (low, high) = whole.values[name], sorted(it.values[name] for it in (first, second))
        if is_divided and value and value == low == high:  # as the accuracy of a model that makes no mistake
            return "like a mean"
        if is_divided and value.is_integer() and low < value < high and value != low + high:  # as a percentage
            return "like a mean"
        if value.is_integer() or not (first.counted and second.counted):
            return "sum" if value > 1 and value == low + high else "open"
        if self._is_near(value, low + high) or not low - self._tolerance * abs(
            low
        ) <= value <= high + self._tolerance * abs(high):
            return "sum"
        means = [
            (first.values[name] * share + second.values[name] * (1 - share))
            for share in (first.counted / (first.counted + second.counted), 0.5)
        ]
        is_telling = high - low > 10 * self._tolerance * abs(value)  # equal halves would fit any constant too
        return "mean" if is_telling and any(self._is_near(value, it) for it in means) else "like a mean"

    def _is_near(self, value: float, other: float) -> bool:
        return abs(value - other) <= self._tolerance * abs(other)

    def _evaluated(self, task: TaskAdapter, batch: Any, samples: int) -> _Result:
        count = task.count(batch, samples)
        values = self._run(partial(task.own_evaluation, batch=self._moved(batch)))
        scalars = {
            name: it for name, it in values.items() if not name.startswith(PER_SAMPLE) and isinstance(it, Tensor)
        }
        return _Result({name: float(it) for name, it in scalars.items() if it.numel() == 1}, count)

    def _moved(self, batch: Any) -> Any:
        return to_device(batch, self._engine.world.device, self._channels_last)

    def _run(self, compute: Any) -> Any:
        with global_batch.running(Share(alone=1)):
            return self._engine.run(compute, "check")


def copy_of(task: TaskAdapter, engine: Engine) -> TaskAdapter | None:
    """Collective. A copy on which a trial leaves no trace in the task itself. None unless every rank can make one."""
    units = (*engine.model.modules(), *(it.module for it in engine.layout.teachers))
    shared = {id(it): it for it in (*units, *engine.tree.parameters())}
    try:
        twin = deep_copy(task, task.shared_parts() | shared)
    except Exception:
        twin = None
    return None if any(engine.world.poll("check the task", twin is None, usual=False)) else twin


def _sizes(task: Any) -> dict[str, Any]:
    """What shows that an attribute has taken something in: a container's length, or a number's value."""
    attributes = getattr(task, "__dict__", {}).items()
    sizes: dict[str, Any] = {name: repr(it) for name, it in attributes if type(it) in (int, float, Counter, np.ndarray)}
    sizes |= {name: (it.shape, repr(it.sum())) for name, it in attributes if type(it) is Tensor}
    sizes |= {name: len(tree_leaves(it)) for name, it in attributes if type(it) in (list, dict, defaultdict)}
    return {name: it for name, it in sizes.items() if name not in ("_lowest", "_highest")}  # a built-in task's own
