"""One training step, in three stages.

1. `_accumulate` runs the forward and backward of each micro-batch, weighted by its fraction of the global batch.
2. `_reduce` takes the gradient shards from the engine, unscales them, and sums the loss and the norm over the ranks.
3. `_apply` clips the gradients and steps the optimizer and the EMA, unless the loss or a gradient is not finite.

A task may have *phases*, which are several updates in one step, such as a GAN's discriminator and generator. Each phase
goes through the three stages. An optimizer with a closure, such as LBFGS, repeats the first two stages inside the
third.

The *engine* is the wrapper around FSDP or DDP. The *host* is the rank's CPU thread, which queues work for the GPU. A
step's *outcome* is its all-reduced loss and gradient norm, which decide whether the update is skipped.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness import liveness, seeding
from harness.compat.torch_names import foreach_copy_
from harness.config.schema import TrainerConfig
from harness.data.loading import sizes
from harness.data.loading.batches import MicroBatch, to_device
from harness.data.loading.order import Position, micro_batch_size
from harness.diagnostics.untrained import UntrainedTensors
from harness.distributed import sync_batchnorm
from harness.distributed.global_batch import MicroBatchContext
from harness.engines.base import Engine
from harness.engines.transforms import blocks
from harness.errors import HarnessError, Refusal, Stopped
from harness.init import state_dicts
from harness.init.modes import FrozenNorms
from harness.optim import phases
from harness.optim.closures import Closure, Gradients
from harness.optim.ema import EMA
from harness.optim.norms import sum_of_squares
from harness.optim.phases import Phase
from harness.optim.schedules import Schedule
from harness.optim.sharded import ShardedOptimizer
from harness.tasks import passes
from harness.tasks.passes import PassRunner
from harness.tasks.task import TaskAdapter, zero_if_empty
from harness.training.loss_parts import LossParts
from harness.training.state.buffers import RankBuffers
from harness.training.state.progress import Progress
from harness.training.stats import HostValues, PhasedStats, StepStats

_LOWEST_SCALE = 2.0**-8  # The run fails if the fp16 loss scale falls below this.
# To check that the ranks have the same learning rates, each adds a hash of its rates to the step's all-reduce. The hash
# is taken modulo this number, so that the sum over 16,000 ranks is still exact in fp32.
_LR_MARKS = 1021
BeforeUpdate = Callable[[StepStats], None]  # Runs when the gradients are complete, before they are clipped.


class _NotFinite(Exception):
    """Aborts `optimizer.step` from its closure, whose loss or gradients are not finite. `stats` has those results."""

    def __init__(self, stats: StepStats) -> None:
        self.stats = stats


class Updater:
    """Makes training steps: forward, backward, gradient clipping, and the updates of the optimizer and the EMA.

    Args:
        engine: The engine that holds the model.
        optimizer: The optimizers of this rank's shards.
        schedule: The learning rate schedule.
        buffers: This rank's copy of the model's buffers.
        progress: The run's progress, which each step advances.
        config: The config's `trainer` section.
        has_extra_state: Whether the task's modules have state that is neither a parameter nor a buffer.
        on_outcome: Is called for each step, once the host knows whether the step was skipped.

    Attributes:
        runs_ahead: Whether the host reads each step's outcome one step late, so that the GPU always has work queued.
        save_due_at: The last step at which `checkpoint.every_minutes` had passed on rank 0's clock. All ranks have the
            same value.
        scalers: In fp16, each phase's GradScaler. The attribute `scaler` is the scaler of the phase that is running, or
            that ran last.
        scheduled: The hyperparameters other than learning rates that the schedule set for the latest update, by the
            names under which they are logged.
        measures_sizes: Whether each step counts the elements of its batch's tensors, for the estimate of model FLOPs
            utilisation (MFU).
    """

    def __init__(
        self,
        engine: Engine,
        optimizer: ShardedOptimizer,
        schedule: Schedule,
        buffers: RankBuffers,
        progress: Progress,
        config: TrainerConfig,
        has_extra_state: bool,
        on_outcome: Callable[[StepStats], None],
    ) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self.engine, self._buffers, self._progress, self._config = engine, buffers, progress, config
        self._on_outcome = on_outcome

        # What each phase's update needs. A task without phases has one phase, whose name is "".
        self._phases = optimizer.grouping.phases
        self._clip_norms = phases.clip_norms(config, self._phases)
        self._loss_parts = {phase.name: LossParts(engine.world) for phase in self._phases}
        self.scalers = {phase.name: engine.make_scaler() for phase in self._phases if engine.precision.name == "fp16"}
        self.scaler = self.scalers.get(self._phases[0].name)
        self.ema = EMA(engine, config.ema_decay, config.ema_warmup, buffers.agreed) if config.ema_decay else None
        # The EMA averages each parameter once in a step, in the last phase that updates the parameter.
        # This dict has, for each phase, the indices of the parameters that the EMA leaves out in that phase.
        self._averaged_elsewhere = phases.not_finished_in(self._phases, len(engine.shards))
        # Fused Adam can skip a non-finite update on the GPU, so the host need not wait for the step's outcome.
        on_gpu = engine.world.device.type == "cuda" and not engine.config.cpu_offload
        self.runs_ahead = on_gpu and optimizer.is_fused_adam

        # The state of the present step, and of the step before it.
        self.save_due_at = 0
        self.scheduled: dict[str, float] = {}
        self.measures_sizes = self._follows_tokens = False
        self._step_tokens: Callable[[], float | None] = lambda: None  # Gives the step's tokens, after `follow_tokens`.
        self._pending: StepStats | None = None  # The step whose outcome the host has not read yet.
        self._last: StepStats | None = None  # The latest step. It is None until this job has made a step.
        self._holds_gradients = False  # This is true from a step's first backward until its update.
        self._has_graph = False  # Whether any of this rank's losses in this step requires a gradient.
        # The stand-in optimizers that were passed to `scaler.unscale_`. The scaler knows each by its `id()` until
        # `scaler.update`, so they are kept alive here, or a new one could get the same id.
        self._unscaled: list[Any] = []

        # What depends on the model's modules and parameters.
        self._has_module_state = has_extra_state or bool(state_dicts.describe(engine)[1])
        smallest_batch = min(config.batch_sizes.all)
        self.expect_micro_batches(micro_batch_size(smallest_batch, engine.world.data_size, config.micro_batch_size))
        self.frozen_norms = FrozenNorms(engine.tree, config, [param.name for param in optimizer.grouping.waiting_at(0)])
        # In the first step, record any collective calls that the user's code makes, unless the engine records them
        # itself. Later steps record such calls only if the first step had some.
        self._watches_calls = not engine.watches_collectives
        UntrainedTensors.count_as_trained(engine)
        self._trainable: list[int] = []
        self.follow_unfreezing()
        # BatchNorm's running means and variances, which `_update` restores after a loss that is not finite.
        self._statistics = [buffer for buffer in blocks.running_statistics(engine.tree) if buffer.is_floating_point()]

    @property
    def notes(self) -> list[str]:
        """The messages for the user about the model so far. Running the model may add more."""
        return [*self.engine.notes, *self._buffers.notes, *self.frozen_norms.notes]

    def expect_micro_batches(self, samples: int) -> None:
        """Decide whether BatchNorm is synced over the ranks, given that a rank's micro-batch has `samples` samples."""
        syncs_batchnorm = sync_batchnorm.should_synchronise(self._config.sync_batchnorm, self.engine.tree, samples)
        self.passes = PassRunner(self.engine.tree, self.engine.world, syncs_batchnorm)

    def follow_tokens(self, task: TaskAdapter, key: str) -> None:
        """From now on, sum each step's tokens over the ranks before the update, since the setting `key` needs the sum.

        Without this call, the count of tokens is a part of the step's outcome. That saves an all-reduce, but the host
        may learn the count one step late.

        Raises:
            Refusal: The `task` does not count tokens.
        """
        if not task.counts_tokens:
            raise Refusal(
                f"{key} is set, but the task does not count tokens.",
                "Count in steps; or give your task `counts_tokens = True`, and a `count` that returns them.",
            )
        self._follows_tokens = True

    def step(
        self,
        micro_batches: list[MicroBatch],
        task: TaskAdapter,
        after: Position | None,
        is_save_due: Callable[[], bool],
        prepare: Callable[[TaskAdapter], BeforeUpdate],
    ) -> StepStats:
        """Collective. Train on one global batch.

        Args:
            micro_batches: This rank's share of the batch. All ranks have equally many micro-batches. A rank that runs
                out of samples gets *padding* micro-batches, which have no indices and a weight of zero.
            task: The task whose loss is trained.
            after: The position in the data after this batch, or None if the user made the batch.
            is_save_due: Returns whether `checkpoint.every_minutes` have passed on this rank's clock.
            prepare: Is called before each phase's forward, with the task set to that phase. It returns the function to
                call between the phase's backward and its update.

        Raises:
            Stopped: A stop signal has arrived before a micro-batch. The run is then as it was before the step.
            Refusal: An exception has interrupted an earlier step, and the engine still holds its gradients.
        """
        liveness.announce("a training step")
        self.engine.world.stop_points.check()
        if self._holds_gradients:
            raise Refusal(
                "an earlier step ended in an exception, and left a part of its gradients inside the engine.",
                "The weights are sound: save, and go on with a new Trainer. Or catch the exception inside the loss.",
            )
        buffers_before = None if self._last else self._buffers.own()
        if self._follows_tokens:
            real = [micro_batch for micro_batch in micro_batches if micro_batch.indices]
            count = sum(task.count(data, len(indices)) for data, indices in real)
            self._step_tokens = self.engine.world.begin_sum_for_host(task.tokens([data for data, _ in real], count))
        updates = {}
        for phase in self._phases:
            with self._entering(phase):
                in_phase = task.in_phase(phase.name)
                updates[phase.name] = self._update(micro_batches, in_phase, is_save_due, prepare(in_phase))
        self._holds_gradients = False
        if buffers_before is not None:  # Only a job's first step looks for buffers that the model changes.
            self._buffers.note_changes(buffers_before, len(micro_batches))

        stats = updates.get("") or PhasedStats(updates)  # A task without phases has made one update, named "".
        self._progress.advance(after)
        if self._follows_tokens or not task.counts_tokens:
            self._progress.count_tokens(self._step_tokens())
        previous, self._last, self._pending = self._last, stats, stats
        if not self.runs_ahead:
            self.finish_pending_step()
        if known := previous if self.runs_ahead else stats:  # Act on the latest outcome that all hosts have read.
            if known.from_hosts.save_due:
                self.save_due_at = known.step
            for name, update in (known.phases or {"": known}).items():
                if update.from_hosts.late_parts:
                    self._loss_parts[name].agree_on(update.parts)
        return stats

    @contextmanager
    def freezing_until_start_step(self) -> Iterator[None]:
        """Return the context for one step, in which the parameters whose `start_step` has not come are frozen.

        `start_step` is a setting of a parameter group. Inside the context, frozen BatchNorm layers are in eval mode,
        and `harness.current_step()` and the hang watchdog report the new step's number. If the block raises `Stopped`,
        the number that they report goes back to that of the last finished step.
        """
        step, grouping = self._progress.step + 1, self.optimizer.grouping
        liveness.set_step(step)
        try:
            with grouping.freezing_until_start_step(step), self.frozen_norms.in_step():
                yield
        except Stopped:
            liveness.set_step(self._progress.step)
            raise

    def finish_pending_step(self) -> None:
        """Read the last step's outcome and record it in the run's `Progress`, unless an earlier call has done so.

        On CUDA this waits for the GPU.

        Raises:
            HarnessError: Too many steps in a row were not finite, the loss scale has collapsed, or the ranks have
                different learning rates.
        """
        stats, self._pending, progress = self._pending, None, self._progress
        if stats is None:
            return
        # In fp16, a lower loss scale may cure gradients that are not finite, so such a step does not count towards
        # `max_bad_steps`. No scale can cure a loss that is not finite.
        mendable = bool(self.scalers) and math.isfinite(stats.loss)
        progress.record_outcome(updated=not stats.skipped, bad=stats.skipped and not mendable)
        if not self._follows_tokens:
            progress.count_tokens(stats.from_hosts.tokens)
        self._on_outcome(stats)
        if stats.from_hosts.lr_mark != stats.own_lr_mark * self.engine.world.size:
            raise _different_rates(stats.step)
        if progress.bad_steps >= self._config.max_bad_steps:
            raise HarnessError(
                f"the {'gradients were' if math.isfinite(stats.loss) else 'loss was'} not finite for "
                f"{progress.bad_steps} steps in a row, up to step {progress.step}. Those updates changed no weights.",
                "Lower optimizer.lr, set trainer.clip_norm, try a wider precision, or look for NaN in the data.",
            )
        scales = [scaler.get_scale() for scaler in self.scalers.values()] if stats.skipped else []
        if scales and min(scales) < _LOWEST_SCALE:
            raise HarnessError(
                f"the fp16 loss scale collapsed to {min(scales):g} by step {progress.step}: gradients "
                "overflow at any scale.",
                "Use precision=bf16 or fp32, or lower optimizer.lr.",
            )

    @property
    def loss_scale(self) -> float:
        """The factor that the next step's loss is multiplied by. On CUDA, reading it waits for the GPU."""
        return self.scaler.get_scale() if self.scaler else 1.0

    def follow_unfreezing(self) -> None:
        """Add to the optimizer and the EMA any parameters that have been unfrozen since the last call."""
        trainable = [shard.param.index for shard in self.engine.shards if shard.param.trainable]
        if self._trainable and trainable != self._trainable:
            self.optimizer.add_unfrozen()
            if self.ema:
                self.ema.add_unfrozen()
        self._trainable = trainable

    def check_last_rate(self) -> None:
        """Collective. Raise if the ranks had different learning rates in the run's last step.

        Each step's all-reduce compares the ranks' rates, but the all-reduce runs before the callbacks'
        `on_before_update`. If a callback sets a rate in that hook, only the next step's all-reduce would notice a
        difference. The last step has no next step, and so needs this check.
        """
        if self._last and len(set(self.engine.world.gather(self._last.lr))) > 1:
            raise _different_rates(self._last.step)

    @contextmanager
    def _entering(self, phase: Phase) -> Iterator[None]:
        """Make `phase` the present one inside the block, and freeze the parameters that only other phases update."""
        self.engine.phase, self.engine.idle, self.scaler = phase.name, phase.idle, self.scalers.get(phase.name)
        try:
            with phases.freezing(phase.others):
                yield
        finally:
            self.engine.phase, self.engine.idle = "", frozenset()

    def _update(
        self,
        micro_batches: list[MicroBatch],
        task: TaskAdapter,
        is_save_due: Callable[[], bool],
        before_update: BeforeUpdate,
    ) -> StepStats:
        """Make the present phase's update: `_accumulate`, `_reduce` and `_apply`. The arguments are as for `step`."""
        statistics = torch.cat(self._statistics) if self._statistics else None
        loss, count = self._accumulate(micro_batches, task, may_stop=task.phase == self._phases[0].name)

        def evaluate_again() -> tuple[float, Gradients]:
            with torch.enable_grad():
                again = self._reduce(self._accumulate(micro_batches, task, may_stop=False)[0], host)
            if again.skipped:
                raise _NotFinite(again)
            self.engine.writeback()
            self._clip(again)
            return again.loss, self.optimizer.attached

        with liveness.phase("update"):
            samples = sum(len(micro_batch.indices) for micro_batch in micro_batches)
            work = self._work_in(micro_batches, task, count)
            host = HostValues(samples, count, is_save_due(), self.schedule.mark % _LR_MARKS, *work)
            stats = self._reduce(loss, host)
            self.finish_pending_step()
            before_update(stats)
            self.engine.writeback()
            stats = self._apply(stats, evaluate_again)
            if statistics is not None and (self.runs_ahead or not math.isfinite(stats.loss)):
                # Restore BatchNorm's statistics if the loss is not finite, since a NaN would stay in them for good.
                sound = torch.where(stats.on_device[0].isfinite(), torch.cat(self._statistics), statistics)
                foreach_copy_(self._statistics, sound.split([len(buffer) for buffer in self._statistics]))
        return stats

    def _accumulate(
        self, micro_batches: list[MicroBatch], task: TaskAdapter, may_stop: bool
    ) -> tuple[Tensor | None, float]:
        """Run the forward and backward of each micro-batch.

        A micro-batch's *count* is the denominator of its mean loss, such as its number of samples or tokens. Each loss
        is weighted by its count divided by the global batch's count. The engine sums the gradients over the ranks, and
        the result is the gradient of the whole batch's mean loss. If `may_stop` is true, a stop signal may end the step
        between two micro-batches.

        Returns:
            This rank's share of the mean loss, and the sum of its micro-batches' counts.
        """
        engine, world = self.engine, self.engine.world
        loss_parts = self._loss_parts[task.phase]
        loss_parts.begin_step(liveness.announce("a training step"))
        # A stop between micro-batches has to undo the forwards so far. But `undo` cannot restore the modules' extra
        # state, or parameters that a forward changes in place (`engine.replicated_params`). So a model that has either
        # does not stop between micro-batches.
        may_stop = may_stop and len(micro_batches) > 1 and not self._has_module_state
        undo = self._remember_start(task) if may_stop and world.stop_points.can_save else lambda: None
        counts = [task.count(data, len(indices)) if indices else 0 for data, indices in micro_batches]
        total, own_loss = world.begin_sum_over_data(sum(counts)), None  # This sum overlaps with the first forward.
        engine.used.clear()
        self._has_graph = makes_calls = False
        untrained = UntrainedTensors(engine, task.inner) if self._last is None else None
        for number, (micro_batch, count) in enumerate(zip(micro_batches, counts, strict=True)):
            if number and may_stop and not engine.replicated_params:
                try:
                    world.stop_points.check()
                except Stopped:
                    undo()
                    raise
            data = to_device(micro_batch.data, world.device, self._config.channels_last)
            if micro_batch.indices:
                self._buffers.has_seen_data = True
            context = MicroBatchContext(is_padding=not micro_batch.indices)
            with (
                engine.accumulating(last=number == len(micro_batches) - 1, counts=bool(micro_batch.indices)),
                self.passes.running(context, task, self._watches_calls),
            ):
                with liveness.phase("forward"):
                    loss, named = engine.loss(partial(task.loss_and_parts, batch=data))
                    if untrained:
                        untrained.require_none_in(loss)
                    passes.require_whole_batch(context, len(micro_batches), task)
                with liveness.phase("backward"):
                    loss, weight = zero_if_empty(loss, count), _fraction(count, total())
                    self._holds_gradients = True
                    self._has_graph |= loss.requires_grad
                    engine.backward(loss, partial(self._weigh, weight))
            term = _times(loss.detach(), weight)
            own_loss = term if own_loss is None else own_loss + term
            loss_parts.add(named if count else {}, weight)
            if not engine.is_static:
                self.passes.require_same_layers(context)
            makes_calls |= bool(context.user_collective_at)
        self._watches_calls &= makes_calls or self._last is not None
        return own_loss, sum(counts)

    def _work_in(self, micro_batches: list[MicroBatch], task: TaskAdapter, count: float) -> tuple[float, float, float]:
        """Return the size of this rank's share of the batch, as `tokens`, `elements` and `squared_elements`.

        `elements` counts the elements of the samples' tensors, and `squared_elements` is the sum of the squares of each
        sample's count. Both are 0 unless `measures_sizes` is true.
        """
        real = [micro_batch for micro_batch in micro_batches if micro_batch.indices]
        tokens = task.tokens([micro_batch.data for micro_batch in real], count) if task.counts_tokens else 0
        if not self.measures_sizes:
            return tokens, 0, 0
        totals = [(sizes.count_elements(micro_batch.data), len(micro_batch.indices)) for micro_batch in real]
        return tokens, sum(total for total, _ in totals), sum(total**2 / samples for total, samples in totals)

    def _weigh(self, weight: Tensor | float, tensor: Tensor) -> Tensor:
        """Multiply a loss or a gradient by a micro-batch's `weight`, and in fp16 by the loss scale.

        Under tensor or context parallelism, `world.peers` ranks compute the same loss, so each uses an equal part of
        `weight`.

        `weight` shrinks as data-parallel ranks are added, which could make fp16 gradients underflow. So in fp16 the
        tensor is also multiplied by the number of those ranks, and `_reduce` divides the gradients by that number
        again.
        """
        world = self.engine.world
        weighed = _times(tensor, weight if world.peers == 1 else weight / world.peers)
        return self.scaler.scale(weighed * world.data_size) if self.scaler else weighed

    def _remember_start(self, task: TaskAdapter) -> Callable[[], None]:
        """Return a function that undoes the effects of a step's micro-batches, so that the step can stop halfway.

        The function drops the gradients, and restores the random generators, the buffers and the task's state.
        """
        put_back_generators = seeding.snapshot(self.engine.world.device)
        put_back_buffers, has_seen_data = self.engine.layout.snapshot_buffers(), self._buffers.has_seen_data
        put_back_task = task.remember_state()

        def undo() -> None:
            self.engine.take_gradients()
            self.engine.release()
            put_back_generators()
            put_back_buffers()
            self._buffers.has_seen_data = has_seen_data
            put_back_task()

        return undo

    def _reduce(self, loss: Tensor | None, host: HostValues) -> StepStats:
        """Hand the unscaled gradients to the optimizer, and start the all-reduce of the step's scalars."""
        engine, world, optimizer, step = self.engine, self.engine.world, self.optimizer, self._progress.step + 1
        gradients = engine.take_gradients()
        self.follow_unfreezing()
        # Drop the gradients of the parameters that belong to other phases, or whose `start_step` has not come.
        waiting = engine.idle.union(param.index for param in optimizer.grouping.waiting_at(step))
        active = [index for index in self._trainable if index not in waiting]
        for index in waiting:
            gradients[index] = None
        for index in active:
            values = engine.shards[index].values
            if gradients[index] is None and not values.numel():
                gradients[index] = values.new_empty(0)  # Even an empty shard needs a gradient, as on the other ranks.
        optimizer.attach(gradients)
        if self.scaler:
            if world.data_size > 1:
                optimizer.scale_gradients(1 / world.data_size)
            self._unscaled.append(holder := optimizer.gradients_for_scaler())
            self.scaler.unscale_(holder)
            holder.param_groups.clear()  # The scaler needs only the holder's id from now on.
        engine.run_gradient_hooks(gradients)
        unseen = set(active) - engine.used
        used = [index not in unseen for index in range(len(gradients))]
        scale = self.scaler.scale(torch.ones((), device=world.device)) if self.scaler and world.is_main else None
        own = [loss, sum_of_squares(optimizer.gradients), scale]
        stats = StepStats(step, world, own, host, used, self._loss_parts[engine.phase])
        if unseen:  # As in plain PyTorch, a parameter that no rank used gets no weight decay and no momentum.
            optimizer.attach([gradient if stats.was_used(index) else None for index, gradient in enumerate(gradients)])
        if active and not self._has_graph and not any(map(stats.was_used, active)):
            raise HarnessError("the loss depends on no trainable parameter.", "Look for a detach() or no_grad().")
        return stats

    def _apply(self, stats: StepStats, evaluate_again: Callable[[], tuple[float, Gradients]]) -> StepStats:
        """Clip the gradients and update the weights, unless the loss or a gradient is not finite.

        If `runs_ahead` is true, the host does not know yet whether the step is finite. The fused optimizer then gets
        the flag `is_bad` as a tensor, and skips the update on the GPU.

        Returns:
            The update's `stats`, with the learning rates filled in. If the optimizer called its closure
            `evaluate_again` and got a loss or gradient that is not finite, the stats are those of that call.
        """
        changes, lrs, lr, self.scheduled = self.schedule.next_update(self._step_tokens())
        is_bad = (~stats.on_device[:2].sum().isfinite()).float() if self.runs_ahead else None
        try:
            if self.runs_ahead or not stats.skipped:
                self._clip(stats)
                self.optimizer.step(changes, stats.step, is_bad, lambda: Closure(stats.loss, evaluate_again))
                if self.ema:
                    is_last = self.engine.phase == self._phases[-1].name
                    self.ema.update(stats.step, is_bad, self._averaged_elsewhere[self.engine.phase], is_last)
        except _NotFinite as error:
            self.engine.release()
            stats = error.stats
        stats.lrs, stats.lr = lrs, lr
        if self.scaler:
            self.scaler.update()
            self._unscaled.clear()
        self.optimizer.zero_grad()
        return stats

    def _clip(self, stats: StepStats) -> None:
        limit = self._clip_norms[self.engine.phase]
        if limit and (self.runs_ahead or stats.grad_norm > limit):
            self.optimizer.scale_gradients((limit / (stats.on_device[1].sqrt() + 1e-6)).clamp(max=1))


def _different_rates(step: int) -> HarnessError:
    return HarnessError(
        f"the ranks have different learning rates at step {step}.", "Set trainer.lr on every rank, to the same value."
    )


def _times(tensor: Tensor, weight: Tensor | float) -> Tensor:
    """Multiply `tensor` by `weight`, without launching a kernel if the weight is the Python float 1."""
    return tensor if isinstance(weight, float) and weight == 1 else tensor * weight


def _fraction(count: float, total: Tensor | float) -> Tensor | float:
    """Return `count / total`, or 0 if the total is 0.

    If `total` is a tensor on the GPU, the host does not wait for it.
    """
    return count / (total + (total == 0))
