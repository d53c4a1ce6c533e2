"""One step: accumulate over micro-batches, unscale, clip, and update unless something overflowed."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from harness import pulse, seeding
from harness.compat.torch_names import foreach_copy_
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import MicroBatch, to_device
from harness.data.loading.order import Position
from harness.distributed.global_batch import Share
from harness.engines import blocks
from harness.engines.base import Engine
from harness.errors import HarnessError, Refusal, Stopped
from harness.init import state_dicts
from harness.init.modes import FrozenNorms
from harness.optim.ema import EMA
from harness.optim.norms import Sharded, sum_of_squares
from harness.optim.schedules import Schedule
from harness.optim.sharded import ShardOptimizer
from harness.tasks.task import TaskAdapter, zero_if_empty
from harness.training import passes
from harness.training.buffers import RankBuffers
from harness.training.loss_parts import LossParts
from harness.training.passes import Passes
from harness.training.progress import Progress
from harness.training.stats import HostValues, StepStats, StepSums

Inspector = Callable[[float, Sharded], None]
_LOWEST_SCALE = 2.0**-8
_LR_MARKS = 1021  # few enough that their sum over 16,000 ranks is exact in fp32


class _Pending(NamedTuple):
    stats: StepStats
    sums: StepSums
    lr_mark: int


class Updater:
    """Makes steps. `before_update` is called when the gradients are ready, and `on_outcome` once a step's is known."""

    def __init__(
        self,
        engine: Engine,
        optimizer: ShardOptimizer,
        schedule: Schedule,
        buffers: RankBuffers,
        progress: Progress,
        config: TrainerConfig,
        has_extra_state: bool,
        before_update: Callable[[], None],
        on_outcome: Callable[[StepStats], None],
    ) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self._engine, self._buffers, self._progress, self._config = engine, buffers, progress, config
        self._before_update, self._on_outcome = before_update, on_outcome
        self.scaler = engine.make_scaler() if engine.precision.name == "fp16" else None
        self.ema = EMA(engine, config.ema_decay) if config.ema_decay else None
        # Fused Adam can skip a bad step by itself, so the host need not wait for the GPU to learn whether it was one.
        on_gpu = engine.world.device.type == "cuda" and not engine.config.cpu_offload
        self.runs_ahead = on_gpu and optimizer.is_fused_adam
        self.save_due_at = 0  # the last step at which rank 0's clock called for a checkpoint; the same on all ranks
        self._pending: _Pending | None = None  # a step whose outcome the host has not read
        self._last: _Pending | None = None
        self._holds_gradients = False  # from a step's first backward until its update
        self._has_graph = False  # whether any of this step's losses on this rank requires a gradient
        self._has_module_state = has_extra_state or bool(state_dicts.describe(engine)[1])
        self._passes = Passes(engine.tree, engine.world, config.sync_batchnorm)
        self._frozen_norms = FrozenNorms(engine.tree, config.freeze_statistics)
        self._watches_calls = (
            not engine.watches_collectives
        )  # at first, and for good if the user's code makes collective calls
        self._loss_parts = LossParts(engine.world)
        self.notes = self._frozen_norms.notes
        self._trainable: list[int] = []
        self._waiting: set[int] = set()  # for their start_step
        self.follow_thawing()
        self._statistics = [it for it in blocks.running_statistics(engine.tree) if it.is_floating_point()]

    def step(
        self,
        parts: list[MicroBatch],
        task: TaskAdapter,
        after: Position | None,
        is_save_due: Callable[[], bool],
        inspect: Inspector | None = None,
    ) -> StepStats:
        """Collective. Train on this rank's micro-batches of one global batch, which ends at the position `after`.

        If a stop signal comes between micro-batches, it raises Stopped and leaves the run as it was before the step.
        `inspect` is shown the loss and the gradients, before any callback and before clipping.
        """
        self._loss_parts.begin_step(pulse.announce("a training step"))
        self._engine.world.stop_points.check()
        if self._holds_gradients:
            raise Refusal(
                "an earlier step ended in an exception, and left a part of its gradients inside the engine.",
                "The weights are sound: save, and go on with a new Trainer. Or catch the exception inside the loss.",
            )
        statistics = torch.cat(self._statistics) if self._statistics else None
        buffers_before = None if self._last else self._buffers.own()
        loss, count = self._accumulate(parts, task)
        if buffers_before is not None:
            self._buffers.note_changes(buffers_before, len(parts))
        with pulse.phase("update"):
            lr_mark = self.schedule.mark % _LR_MARKS
            sums = self._reduce(
                loss, HostValues(sum(len(part.indices) for part in parts), count, is_save_due(), lr_mark)
            )
            self.finish_pending_step()
            if inspect:
                inspect(sums.loss, self.optimizer.gradients)
            self._before_update()
            self._engine.settle()
            stats = self._apply(sums)
            if statistics is not None and (self.runs_ahead or not math.isfinite(stats.loss)):
                # A NaN in one forward would stay in BatchNorm's statistics for good.
                sound = torch.where(sums.on_device[0].isfinite(), torch.cat(self._statistics), statistics)
                foreach_copy_(self._statistics, sound.split([len(it) for it in self._statistics]))
            self._progress.advance(after)
            previous, self._last = self._last, _Pending(stats, sums, lr_mark)
            self._pending = self._last
            if not self.runs_ahead:
                self.finish_pending_step()
            known = previous if self.runs_ahead else self._last  # the latest step that every rank has read
            if known and known.sums.from_hosts.save_due:
                self.save_due_at = known.stats.step
            if known and known.sums.from_hosts.late_parts:
                self._loss_parts.agree_on(known.sums.parts)
        return stats

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Around a step. Inside the block, the parameters whose `start_step` has not come are frozen."""
        step, grouping = self._progress.step + 1, self.optimizer.grouping
        pulse.set_step(step)
        self._waiting = {param.index for param in grouping.waiting_at(step)}
        try:
            with grouping.holding_back(step), self._frozen_norms.in_step():
                yield
        except Stopped:
            pulse.set_step(self._progress.step)
            raise

    def finish_pending_step(self) -> None:
        """Count the last step's outcome into the progress, if that is still to do. On CUDA it waits for the step."""
        pending, self._pending, progress = self._pending, None, self._progress
        if pending is None:
            return
        stats = pending.stats
        mendable = self.scaler is not None and math.isfinite(stats.loss)  # by a lower scale
        progress.record_outcome(updated=not stats.skipped, bad=stats.skipped and not mendable)
        self._on_outcome(stats)
        if pending.sums.from_hosts.lr_mark != pending.lr_mark * self._engine.world.size:
            raise _different_rates(stats.step)
        if progress.bad_steps >= self._config.max_bad_steps:
            raise HarnessError(
                f"the {'gradients were' if math.isfinite(stats.loss) else 'loss was'} not finite for "
                f"{progress.bad_steps} steps in a row, up to step {progress.step}. Those steps changed no weights.",
                "Lower optimizer.lr, set trainer.clip_norm, try a wider precision, or look for NaN in the data.",
            )
        if self.scaler and stats.skipped and self.scaler.get_scale() < _LOWEST_SCALE:
            raise HarnessError(
                f"the fp16 loss scale collapsed to {self.scaler.get_scale():g} by step {progress.step}: gradients "
                "overflow at any scale.",
                "Use precision=bf16 or fp32, or lower optimizer.lr.",
            )

    @property
    def loss_scale(self) -> float:
        """What the next step's loss is multiplied by. On CUDA, reading it waits for the device."""
        return self.scaler.get_scale() if self.scaler else 1.0

    def follow_thawing(self) -> None:
        """Give the optimizer and the moving average the parameters that have begun to train since they were made."""
        trainable = [shard.param.index for shard in self._engine.shards if shard.param.trainable]
        if self._trainable and trainable != self._trainable:
            self.optimizer.take_in_thawed()
            if self.ema:
                self.ema.take_in_thawed()
        self._trainable = trainable

    def check_last_rate(self) -> None:
        """Collective. A rate set just before an update shows in the next step's sums, and the last step has none."""
        if self._last and len(set(self._engine.world.gather(self._last.stats.lr))) > 1:
            raise _different_rates(self._last.stats.step)

    def _accumulate(self, parts: list[MicroBatch], task: TaskAdapter) -> tuple[Tensor | None, float]:
        """Each micro-batch weighs by its share of the global batch's samples or tokens."""
        engine, world = self._engine, self._engine.world
        undo = self._remember_start(task) if len(parts) > 1 and world.stop_points.can_save else lambda: None
        counts = [task.count(part.data, len(part.indices)) if part.indices else 0 for part in parts]
        total, own_loss = world.begin_sum_over_data(sum(counts)), None  # it overlaps with the first forward
        engine.used.clear()
        self._has_graph = makes_calls = False
        for number, (part, count) in enumerate(zip(parts, counts, strict=True)):
            try:
                if number and not (engine.kept_whole or self._has_module_state):  # those could not be undone
                    world.stop_points.check()
            except Stopped:
                undo()
                raise
            data = to_device(part.data, world.device, self._config.channels_last)
            if part.indices:
                self._buffers.record_data()
            share = Share(is_padding=not part.indices)
            with (
                engine.accumulating(last=number == len(parts) - 1, counts=bool(part.indices)),
                self._passes.running(share, task, self._watches_calls),
            ):
                with pulse.phase("forward"):
                    loss, named = engine.loss(partial(task.loss_and_parts, batch=data))
                    if self._last is None:
                        self._note(passes.strangers_in(loss, engine, task.inner))
                with pulse.phase("backward"):
                    loss, weight = zero_if_empty(loss, count), _share(count, total())
                    self._holds_gradients = True
                    self._has_graph |= loss.requires_grad
                    engine.backward(loss, partial(self._weigh, weight))
            term = _times(loss.detach(), weight)
            own_loss = term if own_loss is None else own_loss + term
            self._loss_parts.add(named if count else {}, weight)
            if not engine.is_static:
                self._passes.require_same_layers(share)
            self._note(passes.notes_on(share, len(parts), self._config.sync_batchnorm))
            makes_calls |= bool(share.own_call_at)
        self._watches_calls &= makes_calls or self._last is not None
        return own_loss, sum(counts)

    def _note(self, notes: list[str]) -> None:
        self.notes += [note for note in notes if note not in self.notes]

    def _weigh(self, weight: Tensor | float, tensor: Tensor) -> Tensor:
        """Each sample's gradients are then those of one process. In fp16 they do not shrink with the rank count."""
        weighed = _times(tensor, weight)
        return self.scaler.scale(weighed * self._engine.world.data_size) if self.scaler else weighed

    def _remember_start(self, task: TaskAdapter) -> Callable[[], None]:
        """A function that undoes what micro-batches change of the saved state, so that the step can be dropped."""
        put_back_generators = seeding.snapshot(self._engine.world.device)
        put_back_buffers, has_seen_data = self._engine.layout.remember_buffers(), self._buffers.has_seen_data
        task_state = copy.deepcopy(task.inner.state_dict()) if task.keeps_state else None

        def undo() -> None:
            self._engine.take_gradients()
            self._engine.release()
            put_back_generators()
            put_back_buffers()
            self._buffers.record_data(has_seen_data)
            if task.keeps_state:
                task.inner.load_state_dict(task_state)

        return undo

    def _reduce(self, loss: Tensor | None, host: HostValues) -> StepSums:
        engine, optimizer = self._engine, self.optimizer
        gradients = engine.take_gradients()
        self.follow_thawing()
        active = [index for index in self._trainable if index not in self._waiting]
        for index in self._waiting:
            gradients[index] = None
        for index in [
            index for index in active if gradients[index] is None and not engine.shards[index].values.numel()
        ]:
            gradients[index] = engine.shards[index].values.new_empty(0)  # all ranks must agree that there is one
        optimizer.attach(gradients)
        if self.scaler:
            if engine.world.data_size > 1:
                optimizer.scale_gradients(1 / engine.world.data_size)
            self.scaler.unscale_(optimizer.for_scaler())
        engine.run_gradient_hooks(gradients)
        unseen, used = [index for index in active if index not in engine.used], [True] * len(gradients)
        for index in unseen:
            used[index] = False
        world = engine.world
        scale = self.scaler.scale(torch.ones((), device=world.device)) if self.scaler and world.is_main else None
        sums = StepSums(world, [loss, sum_of_squares(optimizer.gradients), scale], host, used, self._loss_parts)
        if unseen:  # as in plain PyTorch, no gradient means no decay and no momentum either
            optimizer.attach([it if sums.was_used(index) else None for index, it in enumerate(gradients)])
        if not self._has_graph and not any(map(sums.was_used, active)):
            raise HarnessError("the loss depends on no trainable parameter.", "Look for a detach() or no_grad().")
        return sums

    def _apply(self, sums: StepSums) -> StepStats:
        optimizer, limit = self.optimizer, self._config.clip_norm
        changes, rates, lr = self.schedule.next_update()
        is_bad = (~sums.on_device[:2].sum().isfinite()).float() if self.runs_ahead else None
        if self.runs_ahead or sums.is_finite:
            if limit and (self.runs_ahead or sums.grad_norm > limit):
                optimizer.scale_gradients((limit / (sums.on_device[1].sqrt() + 1e-6)).clamp(max=1))
            optimizer.step(changes, self._progress.step + 1, is_bad)
            if self.ema:
                self.ema.update(is_bad)
        if self.scaler:
            self.scaler.update()
        optimizer.zero_grad()
        self._holds_gradients = False
        return StepStats(self._progress.step + 1, sums, lr, rates)


def _different_rates(step: int) -> HarnessError:
    return HarnessError(
        f"the ranks have different learning rates at step {step}.", "Set trainer.lr on every rank, to the same value."
    )


def _times(tensor: Tensor, weight: Tensor | float) -> Tensor:
    return tensor if isinstance(weight, float) and weight == 1 else tensor * weight


def _share(count: float, total: Tensor | float) -> Tensor | float:
    return count / (total + (total == 0))
