"""Validation that counts each sample once, on all ranks together, and leaves the run as it found it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from harness import pulse, seeding
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import to_device
from harness.data.loading.source import DataSource
from harness.distributed.global_batch import Share
from harness.engines.base import Engine
from harness.engines.tree import outermost_modules, switched_modules
from harness.errors import Refusal
from harness.optim.ema import EMA
from harness.optim.sharded import ShardOptimizer
from harness.pulse import phase
from harness.tasks import metric_objects
from harness.tasks.metric_objects import MetricObjects
from harness.tasks.tally import Tally
from harness.tasks.task import TaskAdapter
from harness.training import passes
from harness.training.buffers import RankBuffers
from harness.training.means_check import MeansCheck, copy_of
from harness.training.model_copy import Globals
from harness.training.passes import Passes


@dataclass
class Validation:
    """The result of one pass over a dataset."""

    metrics: dict[str, float]
    totals: dict[str, Tensor]
    records: dict[str, Any]  # if asked for, on rank 0: "index" and the task's per-sample values, in dataset order


class Evaluator:
    """Runs a model without training it. Of one that is being trained, give it the `buffers`, `ema` and `optimizer`."""

    def __init__(
        self,
        engine: Engine,
        config: TrainerConfig,
        step: Callable[[], int],
        buffers: RankBuffers | None = None,
        ema: EMA | None = None,
        optimizer: ShardOptimizer | None = None,
    ) -> None:
        self._engine, self._channels_last, self._buffers, self._ema = engine, config.channels_last, buffers, ema
        self._optimizer, self._step = optimizer, step
        self._passes = Passes(engine.tree, engine.world, config.sync_batchnorm)
        self._means = MeansCheck(engine, config.channels_last)
        self._works_together = (
            False  # on each batch: the task's values have been seen to depend on other ranks' samples
        )
        self.notes = self._means.notes
        self.is_active = self._uses_ema = False

    @contextmanager
    def active(self, ema: bool | None = None) -> Iterator[None]:
        """Collective. Eval mode, agreed buffers and the moving average. Afterwards the run is as it was.

        Inside such a block, another changes only the weights, and only if its `ema` is given.
        """
        if self.is_active:
            with self._weights(self._uses_ema if ema is None else ema):
                yield
            return
        engine = self._engine
        modes = [(module, module.training) for root in outermost_modules(engine.tree) for module in root.modules()]
        with ExitStack() as stack:
            if self._buffers:
                stack.enter_context(self._buffers.in_agreement())
            if self._optimizer:
                stack.enter_context(self._optimizer.evaluating())
            stack.enter_context(self._weights(ema is None or bool(ema)))
            stack.enter_context(seeding.preserved(engine.world.device))
            stack.enter_context(self.at_step(self._step()))
            for root in switched_modules(engine.tree):
                root.eval()
            self.is_active = True
            try:
                yield
            finally:
                self.is_active = False
                for module, training in modes:  # outermost first
                    if module.training != training:
                        module.train(training)  # its own method may undo more than the flag
                engine.release()
                for module, training in modes:
                    module.training = training

    @contextmanager
    def at_step(self, step: int) -> Iterator[None]:
        """Inside the block, this is `harness.current_step()`."""
        outer = pulse.read().step
        pulse.set_step(step)
        try:
            yield
        finally:
            pulse.set_step(outer)

    @contextmanager
    def _weights(self, ema: bool) -> Iterator[None]:
        outer, self._uses_ema = self._uses_ema, ema
        try:
            with self._ema.swapped() if self._ema and ema != outer else nullcontext():
                yield
        finally:
            self._uses_ema = outer

    def to_device(self, data: Any) -> Any:
        """A batch as the model is given it."""
        return to_device(data, self._engine.world.device, self._channels_last)

    def check_task(self, task: TaskAdapter, data: DataSource) -> None:
        """Collective. Refuse an `evaluate` that returns means. Each validation does so too, until that is settled."""
        if task.has_own_evaluate and self._means.is_open:
            with phase("validation"), self.active():
                self._means.run(task, data)

    def try_validation(self, task: TaskAdapter, data: DataSource, name: str, wanted: str) -> list[str] | None:
        """Collective. Validate with a copy of the task, and return the metrics' names. None if it cannot be copied.

        One batch for each rank will do if it gives the `wanted` metric. If not, or if so few samples cannot be
        summarised, the whole set decides.
        """
        if (twin := copy_of(task, self._engine)) is None:
            return None
        world, names = self._engine.world, []
        with phase("validation"), self.active(), Globals(task.inner).kept(), metric_objects.undone(task.metrics):
            with MetricObjects(twin.metrics, world) as objects:
                tally = Tally(keeps_rows=twin.summarizes_samples)
                if self._add_up(twin, data, tally, objects, may_stop=False, most_batches=1):
                    with suppress(Exception):  # every rank summarises the same values, and so all fail alike
                        names = [f"{name}/{key}" for key in self._summarize(twin, data, tally, objects, False)[0]]
            return names if wanted in names else list(self.validate(twin, data, name, may_stop=False).metrics)

    def validate(
        self, task: TaskAdapter, data: DataSource, name: str = "val", keeps_records: bool = False, may_stop: bool = True
    ) -> Validation:
        """Collective. If it `may_stop`, a stop signal raises Stopped, on all ranks at the same batch."""
        world = self._engine.world
        world.checked_barrier("validate")
        with phase("validation"), self.active():
            self.check_task(task, data)
            while True:
                with MetricObjects(task.metrics, world) as objects:
                    tally = Tally(keeps_rows=keeps_records or task.summarizes_samples)
                    if self._add_up(task, data, tally, objects, may_stop):
                        metrics, records = self._summarize(task, data, tally, objects, keeps_records)
                        return Validation({f"{name}/{key}": it for key, it in metrics.items()}, tally.totals, records)

    def each_batch(
        self, task: TaskAdapter, data: DataSource, compute: Callable[[nn.Module, Any], Any]
    ) -> Iterator[tuple[Sequence[int], Any]]:
        """Collective, inside `active`. This rank's samples of each round, and `compute(model, batch)` for them."""
        for batch, indices in data.for_validation():
            yield indices, self._run(task, Share(is_padding=not indices), compute, batch, "predict")

    def try_out(self, task: TaskAdapter, compute: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        """Collective, inside `active`. `compute(model, batch)`, on a batch that counts for nothing."""
        return self._run(task, Share(is_padding=True, alone=1), compute, batch, "check")

    def _add_up(
        self,
        task: TaskAdapter,
        data: DataSource,
        tally: Tally,
        objects: MetricObjects,
        may_stop: bool,
        most_batches: int | None = None,
    ) -> bool:
        """False if it has to start again, with the batches of one process, as the task looks across the ranks."""
        for batch, indices in itertools.islice(data.for_validation(self._works_together), most_batches):
            if may_stop:
                self._engine.world.stop_points.check()
            share, count = Share(is_padding=not indices), task.count(batch, len(indices) or 1)
            values = self._run(task, share, partial(task.evaluate, count=count), batch, "validate")
            if share.spans_ranks and not self._works_together:
                self._works_together = True
                return False
            if indices:
                tally.add(values, indices, count)
                objects.note_batch(indices[0])
        return True

    def _run(self, task: TaskAdapter, share: Share, compute: Callable[..., Any], batch: Any, purpose: str) -> Any:
        def in_pass(model: nn.Module) -> Any:
            with self._passes.running(share, task, watches=not self._engine.watches_collectives):
                return compute(model, self.to_device(batch))

        result = self._engine.run(in_pass, purpose)
        self.notes += [note for note in passes.notes_on(share, 1, syncs=False) if note not in self.notes]
        return result

    def _summarize(
        self, task: TaskAdapter, data: DataSource, tally: Tally, objects: MetricObjects, keeps_records: bool
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """Every rank computes the metrics, so that the task's code may use its parameters. Rank 0's hold for all."""
        world, records = self._engine.world, {}
        tally.join_ranks(world)
        objects.join_ranks()
        if not tally.count:
            raise Refusal(
                f"data.{data.split.name} has nothing to validate on: all of its targets are -100.",
                "Give some samples a target.",
            )
        metrics = task.summarize(tally.totals, tally.count)
        if keeps_records or task.summarizes_samples:
            indices, values, incomplete = tally.rows(world, on_all_ranks=task.summarizes_samples)
            records = values | {"index": indices} if keeps_records and world.is_main else {}
            metrics |= task.summarize_samples(values, incomplete) if task.summarizes_samples else {}
        metrics |= {name: it for name, it in objects.unreported(self.notes).items() if name not in metrics}
        return world.broadcast(metrics | {"samples": tally.samples}, 0), records
