"""Validation that counts each sample once, runs on all ranks together, and leaves the run as it found it.

Usually the ranks take whole batches in turn. Two kinds of task give the same result on any number of ranks only if the
data is batched in another way:

- A task that draws random numbers ("noise") needs a batch size that does not depend on the number of ranks.
- A task that gathers the other ranks' samples needs each batch divided among all ranks.

A task does not declare either behaviour. When a validation first observes one of the two, it starts again with the
right batches.

A rank that has run out of samples runs *padding* batches, which have no indices and do not count. So all ranks make the
same collective calls.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from harness import liveness, seeding
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import MicroBatch, to_device
from harness.data.loading.source import DataSource
from harness.diagnostics import parallel_checks
from harness.diagnostics.evaluation_checks import EvaluationChecks
from harness.diagnostics.trial import Trial
from harness.distributed.global_batch import MicroBatchContext
from harness.engines import python_state
from harness.engines.base import Engine
from harness.engines.tree import outermost_modules
from harness.errors import Refusal
from harness.optim.ema import EMA
from harness.optim.sharded import ShardedOptimizer
from harness.tasks.accumulator import PER_SAMPLE, MetricAccumulator
from harness.tasks.metric_objects import MetricObjects
from harness.tasks.passes import PassRunner
from harness.tasks.task import TaskAdapter
from harness.training import generation
from harness.training.rescue import FailedElsewhere
from harness.training.state.buffers import RankBuffers


@dataclass
class Validation:
    """The result of one pass over a dataset.

    Attributes:
        metrics: The metrics, under their full names.
        totals: The sums of the values that the task's `evaluate` has returned.
        records: The samples' `index` and the task's per-sample values, in the dataset's order. Only rank 0 has records,
            and only if `validate` was called with `keeps_records`.
        by_class: The metrics that have a number for each class.
        texts: The samples' `index` and columns such as `generated`, in the dataset's order. Only rank 0 has texts, and
            only if the task generates text.
    """

    metrics: dict[str, float]
    totals: dict[str, Tensor]
    records: dict[str, Any]
    by_class: dict[str, list[float]]
    texts: dict[str, Any] = field(default_factory=dict)


class Evaluator:
    """Runs a model without training it: to validate, to predict, or to generate text.

    A Trainer passes `buffers`, `ema` and `optimizer`. `harness eval` and `harness predict` have none of these.

    Args:
        engine: The engine that holds the model.
        config: The config's `trainer` section.
        step: Returns the number of the last finished step.
        preparation: How the run's data was prepared, such as its tokenizer. This decides where generated texts end.
        buffers: This rank's buffers, which are replaced by the ranks' mean during an evaluation.
        ema: The moving average, which replaces the weights during an evaluation.
        optimizer: The optimizers. An optimizer with an `eval` method, such as a schedule-free one, is in eval mode
            during an evaluation.

    Attributes:
        checks: The checks that try the user's task in eval mode.
        notes: Messages for the user, such as why a check was skipped.
        finishes_on_error: Whether a rank *defers* an error: it makes the validation's remaining collective calls, and
            raises the error only at the end. No rank is then left waiting, and all can save a checkpoint.
        is_active: Whether an `active` block is open.
        spans_ranks: Whether a validation has seen that a batch's values depend on the other ranks' samples.
    """

    def __init__(
        self,
        engine: Engine,
        config: TrainerConfig,
        step: Callable[[], int],
        preparation: Mapping[str, Any],
        buffers: RankBuffers | None = None,
        ema: EMA | None = None,
        optimizer: ShardedOptimizer | None = None,
    ) -> None:
        self._engine, self._config, self._step, self._preparation = engine, config, step, preparation
        self._buffers, self._ema, self._optimizer = buffers, ema, optimizer
        self._passes = PassRunner(engine.tree, engine.world, config.sync_batchnorm is True)
        self._trial = Trial(engine, config.channels_last)
        self.notes: list[str] = []
        self.checks = EvaluationChecks(self._trial, self.active, self.notes)
        self.finishes_on_error = self.is_active = self._uses_ema = False
        # Each of these three flags is set when a validation first observes its behaviour, and then stays set.
        self.spans_ranks = False
        self._draws_noise = False  # The task, the model or the collate function draws random numbers.
        self._makes_own_calls = False  # The task or the model makes collective calls of its own.

    @contextmanager
    def active(self, ema: bool | None = None, rewinds_generators: bool = True) -> Iterator[None]:
        """Collective. Switch the model to evaluation inside the block, and afterwards restore the run exactly.

        The model is in eval mode, and all ranks have the same buffers. If the run has a moving average, the model uses
        the average as its weights, unless `ema` is False. Blocks may be nested. An inner block only switches between
        the average and the trained weights, as its `ema` says. With `ema=None` it keeps the outer block's choice.

        Unless `rewinds_generators` is false, the global random generators are restored too.
        """
        engine = self._engine
        generators = seeding.preserved(engine.world.device) if rewinds_generators else nullcontext()
        if self.is_active:
            with generators, self._weights(self._uses_ema if ema is None else ema):
                yield
            return
        modes = [(module, module.training) for root in outermost_modules(engine.tree) for module in root.modules()]
        if self._ema and not self._step():
            self._ema.restart(is_final=False)
        with ExitStack() as stack:
            if self._buffers:
                stack.enter_context(self._buffers.in_agreement())
            if self._optimizer:
                stack.enter_context(self._optimizer.evaluating())
            stack.enter_context(self._weights(ema is None or bool(ema)))
            stack.enter_context(generators)
            stack.callback(liveness.set_step, liveness.read().step)
            liveness.set_step(self._step())  # `harness.current_step()` returns this inside the block.
            for root in outermost_modules(engine.tree):
                root.eval()
            self.is_active = True
            try:
                yield
            finally:
                self.is_active = False
                for module, training in modes:  # The outermost modules come first.
                    if module.training != training:
                        module.train(training)  # An override of `train` may do more than set the flag.
                engine.release()
                for module, training in modes:
                    module.training = training

    @contextmanager
    def _weights(self, ema: bool) -> Iterator[None]:
        """Give the model the moving average inside the block if `ema` is true, and otherwise the trained weights."""
        outer, self._uses_ema = self._uses_ema, ema
        try:
            with self._ema.swapped() if self._ema and ema != outer else nullcontext():
                yield
        finally:
            self._uses_ema = outer

    def to_device(self, data: Any) -> Any:
        """Return the batch `data` on the device, in the memory format that the model is given."""
        return to_device(data, self._engine.world.device, self._config.channels_last)

    def try_validation(self, task: TaskAdapter, data: DataSource, name: str, wanted: str) -> list[str]:
        """Collective. Find out the names of a validation's metrics by a trial, which changes no state.

        The trial first runs one batch on each rank. If the resulting metrics lack the name `wanted`, or if the `task`
        cannot summarise so few samples, the trial validates all of `data`. `name` is the prefix of the metrics.
        """
        world, names = self._engine.world, []
        task.expect_evaluated_data(data.dataset, world.device)
        with self.active(), self._trial.sandbox(task), liveness.phase("validation"):
            with MetricObjects(task.metrics, world) as objects:
                accumulator = MetricAccumulator(keeps_rows=task.summarizes_samples)
                if self._accumulate(task, data, accumulator, objects, may_stop=False, most_batches=1):
                    with suppress(Exception):  # All ranks summarise the same values, so all fail or none does.
                        names = list(self._summarize(task, data, accumulator, objects, False, name).metrics)
            return names if wanted in names else list(self.validate(task, data, name, may_stop=False).metrics)

    def validate(
        self, task: TaskAdapter, data: DataSource, name: str = "val", keeps_records: bool = False, may_stop: bool = True
    ) -> Validation:
        """Collective. Compute the task's metrics over a whole dataset.

        Args:
            task: The task.
            data: The dataset.
            name: The prefix of the metrics' names.
            keeps_records: Whether to collect the task's per-sample values on rank 0.
            may_stop: Whether a stop signal may interrupt the validation. All ranks then raise Stopped at the same
                batch.
        """
        world = self._engine.world
        world.checked_barrier("validate")
        with liveness.phase("validation"), self.active():
            self.checks.check_task(task, data)
            self._draws_noise |= data.collate_is_random
            while True:
                with MetricObjects(task.metrics, world) as objects:
                    accumulator = MetricAccumulator(keeps_rows=keeps_records or task.summarizes_samples)
                    if self._accumulate(task, data, accumulator, objects, may_stop):
                        result = self._summarize(task, data, accumulator, objects, keeps_records, name)
                        break
            if task.generation:
                self._add_texts(result, task, data, name, may_stop)
            return result

    def each_completion(
        self, task: TaskAdapter, data: DataSource, may_stop: bool = False
    ) -> Iterator[tuple[Sequence[int], dict[str, Any]]]:
        """Collective. Yield the sample indices and the columns of generated texts for this rank's batches of `data`.

        Call this method inside `active`, for a `task` that has a `generation`. A padding batch has no indices.
        `may_stop` is as in `validate`.
        """
        assert task.generation
        world, completer = self._engine.world, generation.Completer(self._engine, task, data.dataset, self._preparation)
        errors: list[Exception] = []
        size = data.stochastic_batch_size if task.generation.is_random else data.val_batch_size
        with completer.running(self._config):
            for batch, indices in data.for_validation(size):
                if may_stop:
                    world.stop_points.check()
                self._seed(data, indices, [])
                on_engine = partial(self._run, task, MicroBatchContext(is_padding=not indices), purpose="run")
                with self._deferring_errors(errors) if completer.is_on_copy else nullcontext():
                    columns = completer.complete(batch, indices, on_engine)
                yield ((), {}) if errors else (indices, columns)
        self._raise_deferred(errors)

    def each_batch(
        self, task: TaskAdapter, data: DataSource, compute: Callable[[nn.Module, Any], Any]
    ) -> Iterator[tuple[Sequence[int], Any]]:
        """Collective. Yield the sample indices and `compute(model, batch)` for each of this rank's batches of `data`.

        Call this method inside `active`. A padding batch has no indices. `task` is the task whose code `compute` runs.
        """
        task.expect_evaluated_data(data.dataset, self._engine.world.device)
        for batch, indices in data.for_validation(data.val_batch_size):
            self._seed(data, indices, [])
            yield indices, self._run(task, MicroBatchContext(is_padding=not indices), compute, batch, "predict")

    def _accumulate(
        self,
        task: TaskAdapter,
        data: DataSource,
        accumulator: MetricAccumulator,
        objects: MetricObjects,
        may_stop: bool,
        most_batches: int | None = None,
    ) -> bool:
        """Evaluate each batch, and add its values to the `accumulator`.

        Returns:
            False if the validation must start again with other batches, because the task has just been seen to draw
            noise or to use the other ranks' samples.
        """
        generators = python_state.generators_of([task.inner, *self._engine.tree.modules()])
        self._draws_noise |= bool(generators)
        errors: list[Exception] = []  # The first of these is raised after this rank's last batch.

        def evaluate(count: float, model: nn.Module, batch: Any) -> dict[str, Any]:
            with self._deferring_errors(errors):
                return task.evaluate(model, batch, count)
            return {}

        world = self._engine.world
        for number, (batch, indices) in enumerate(itertools.islice(self._batches(data, errors), most_batches)):
            if may_stop:
                world.stop_points.check()
            # If the task both gathers samples and draws noise, each whole batch runs on a single rank, where
            # `harness.all_gather` returns only that rank's rows. The rank then draws the same numbers as a single
            # process would.
            runs_alone = self.spans_ranks and self._draws_noise
            context, count = MicroBatchContext(is_padding=not indices, simulated_ranks=int(runs_alone)), 1.0
            with self._deferring_errors(errors):
                count = task.count(batch, len(indices) or 1)
            with python_state.preserve_generators(generators), ExitStack() as stack:
                self._seed(data, indices, generators)
                looks_for_noise = number == 0 and not self._draws_noise
                has_drawn = stack.enter_context(seeding.tracking_use(world.device)) if looks_for_noise else None
                try:
                    values = self._run(task, context, partial(evaluate, count), batch, "validate")
                except Exception as error:
                    # A deferred error cuts the forward short, which may make the engine fail too. The deferred error is
                    # then the real cause, so raise that one.
                    raise (errors[0] if errors else error) from None
                if has_drawn and any(world.negotiate("validate", has_drawn(), usual=False)):
                    self._draws_noise = True
                    return False
            self._makes_own_calls |= bool(context.user_collective_at)
            if context.spans_ranks and not self.spans_ranks:
                self.spans_ranks = True
                return False
            if indices and not errors:
                accumulator.add(values, indices, count)
                objects.record_batch(indices[0])
        self._raise_deferred(errors)
        return True

    def _add_texts(self, result: Validation, task: TaskAdapter, data: DataSource, prefix: str, may_stop: bool) -> None:
        """Complete each prompt of `data` once, and add the texts and their scores to the validation's `result`."""
        world, accumulator = self._engine.world, MetricAccumulator(keeps_rows=True)
        for indices, columns in self.each_completion(task, data, may_stop):
            if indices:
                accumulator.add({PER_SAMPLE + name: texts for name, texts in columns.items()}, indices, len(indices))
        order, texts, _ = accumulator.rows(world, on_all_ranks=False)
        scores: dict[str, float] = {}
        errors: list[Exception] = []
        if world.is_main:
            with self._deferring_errors(errors):
                scores = generation.score(task, texts)
            result.texts = texts | {"index": order}
            if result.records:
                result.records |= texts
        self._raise_deferred(errors)
        result.metrics |= {f"{prefix}/{name}": value for name, value in world.broadcast(scores, 0).items()}

    def _raise_deferred(self, errors: list[Exception]) -> None:
        """Collective. Raise on all ranks if any rank has deferred an error. `errors` are this rank's own."""
        if self.finishes_on_error and any(self._engine.world.negotiate("finish validating", bool(errors), usual=False)):
            raise errors[0] if errors else FailedElsewhere("a validation has failed on another rank.")

    def _batches(self, data: DataSource, errors: list[Exception]) -> Iterator[MicroBatch]:
        """Yield this rank's batches.

        If a sample cannot be loaded and the error is deferred to `errors`, yield padding in place of the remaining
        batches.
        """
        if self.spans_ranks:
            size = data.single_process_batch_size
        else:
            size = data.stochastic_batch_size if self._draws_noise else data.val_batch_size
        batches, given = data.for_validation(size, together=self.spans_ranks and not self._draws_noise), 0
        if not isinstance(batches, Sized):  # A stream's number of batches is unknown, so it cannot be padded here.
            yield from batches
            return
        with self._deferring_errors(errors):
            for batch in batches:
                given += 1
                yield batch
        for _ in range(given, len(batches)):
            yield MicroBatch(data.split.collate([data.example()]), ())

    def _seed(self, data: DataSource, indices: Sequence[int], generators: list[Any]) -> None:
        """Seed the generators from the index of the batch's first sample.

        The batch's random draws are then the same in every validation and on any rank.
        """
        seed = seeding.derive(data.seed, "validation", *indices[:1])
        seeding.seed_all(seed, self._engine.world.device, generators)

    @contextmanager
    def _deferring_errors(self, errors: list[Exception]) -> Iterator[None]:
        """If `finishes_on_error` is true, catch an exception from the block and append it to `errors`.

        If the user's code makes collective calls, the error is still raised at once. This rank would otherwise skip the
        calls that the other ranks are waiting in.
        """
        try:
            yield
        except Exception as error:
            if not self.finishes_on_error or self.spans_ranks or self._makes_own_calls:
                raise
            errors.append(error)

    def _run(
        self, task: TaskAdapter, context: MicroBatchContext, compute: Callable[..., Any], batch: Any, purpose: str
    ) -> Any:
        if self._engine.world.peers > 1 and not self._engine.is_split_checked:
            parallel_checks.require_same_on_peers(self._engine.world, batch)
            parallel_checks.require_same_as_unsplit(self._trial, task, compute, batch)

        def in_pass(model: nn.Module) -> Any:
            with self._passes.running(context, task, watches=not self._engine.watches_collectives):
                return compute(model, self.to_device(batch))

        return self._engine.run(in_pass, purpose)

    def _summarize(
        self,
        task: TaskAdapter,
        data: DataSource,
        accumulator: MetricAccumulator,
        objects: MetricObjects,
        keeps_records: bool,
        prefix: str,
    ) -> Validation:
        """Collective. Sum the accumulated values over the ranks, and return the metrics, named `PREFIX/NAME`.

        Every rank computes the metrics, because the task's `summarize` may read a sharded parameter, which is a
        collective call. All ranks then return rank 0's metrics.
        """
        world, records = self._engine.world, {}
        values: dict[str, Any] = {}
        accumulator.merge_ranks(world)
        objects.merge_ranks()
        if not accumulator.count:
            raise Refusal(
                f"data.{data.split.name} has nothing to validate on: all of its targets are -100.",
                "Give some samples a target.",
            )
        metrics = task.summarize(accumulator.totals, accumulator.count)
        if keeps_records or task.summarizes_samples:
            indices, values, incomplete = accumulator.rows(world, on_all_ranks=task.summarizes_samples)
            if keeps_records and world.is_main:
                records = values | {"index": indices}
            if task.summarizes_samples:
                metrics |= task.summarize_samples(values, incomplete)
        unreported = objects.compute_unreported(self.notes)
        metrics |= {name: value for name, value in unreported.items() if name not in metrics}
        metrics = world.broadcast(metrics | {"samples": accumulator.samples}, 0)
        by_class = task.summarize_classes(accumulator.totals, values if task.summarizes_samples else {})
        named = {f"{prefix}/{name}": value for name, value in metrics.items()}
        return Validation(named, accumulator.totals, records, by_class)
