"""One step: accumulate over micro-batches, unscale, clip, and update unless something overflowed."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from harness import pulse
from harness.compat.torch_names import foreach_copy_, foreach_norm
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import MicroBatch, to_device
from harness.engines import blocks
from harness.engines.base import Engine
from harness.errors import HarnessError, Stopped
from harness.optim.ema import EMA
from harness.optim.sharded import ShardOptimizer
from harness.pulse import phase
from harness.tasks.task import Task
from harness.training.progress import Progress
from harness.training.stats import StepStats

_LOWEST_SCALE = 2.0**-8


class Updater:
    def __init__(
        self, engine: Engine, task: Task, optimizer: ShardOptimizer, config: TrainerConfig, progress: Progress
    ) -> None:
        self._engine, self._task, self._config, self._progress = engine, task, config, progress
        self.optimizer = optimizer
        self.scaler = engine.make_scaler() if engine.precision.name == "fp16" else None
        self.ema = EMA(engine, config.ema_decay) if config.ema_decay else None
        self.schedule: Callable[[int], float] = lambda _updates: 1.0
        self.on_settled: Callable[[StepStats], None] = lambda _stats: None
        self.stop_signal = 0  # the same on all ranks
        self.has_seen_data = False  # whether this rank has had a sample that was not padding
        # Fused Adam can skip a bad step by itself, so the host need not wait for the GPU to learn whether it was one.
        on_gpu = engine.world.device.type == "cuda" and not engine.config.cpu_offload
        self.runs_ahead = on_gpu and optimizer.is_fused_adam and not (self.scaler or self.ema)
        self._unsettled: StepStats | None = None
        self._trainable = [shard.param.index for shard in engine.shards if shard.param.trainable]
        self._statistics = [it for it in blocks.running_statistics(engine.model) if it.is_floating_point()]

    def step(self, parts: list[MicroBatch]) -> StepStats:
        """Collective. Train on this rank's micro-batches of one global batch."""
        pulse.announce("a training step")
        pulse.set_step(self._progress.step + 1)
        if not self._engine.root.training:
            self._engine.root.train()
        statistics = torch.cat(self._statistics) if self._statistics else None
        loss, count = self._accumulate(parts)
        with phase("update"):
            stats = self._reduce(loss, sum(len(part.indices) for part in parts), count)
            self.finish_pending_step()
            self._apply(stats)
            if statistics is not None and (self.runs_ahead or not math.isfinite(stats.loss)):
                # A NaN in one forward would stay in BatchNorm's statistics for good.
                sound = torch.where(stats.on_device[0].isfinite(), torch.cat(self._statistics), statistics)
                foreach_copy_(self._statistics, sound.split([len(it) for it in self._statistics]))
            self._progress.step += 1
            self._unsettled = stats
            if not self.runs_ahead:
                self.finish_pending_step()
        try:
            self._engine.world.stop_points.check()
        except Stopped as stop:
            self.stop_signal = stop.signum
        return stats

    def finish_pending_step(self) -> None:
        """Count the last step's outcome into the progress. Ranks must call it at the same points."""
        stats, self._unsettled, progress = self._unsettled, None, self._progress
        if stats is None:
            return
        progress.updates += not stats.skipped
        mendable = self.scaler is not None and math.isfinite(stats.loss)  # by a lower scale
        progress.bad_steps = progress.bad_steps + 1 if stats.skipped and not mendable else 0
        self.on_settled(stats)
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

    def _accumulate(self, parts: list[MicroBatch]) -> tuple[Tensor, int]:
        """Each micro-batch weighs by its share of the global batch's samples or tokens."""
        engine, device = self._engine, self._engine.world.device
        counts = [self._task.count(part.data, len(part.indices)) if part.indices else 0 for part in parts]
        total = torch.full((), float(sum(counts)), device=device)
        counting = dist.all_reduce(total, async_op=True)  # overlaps with the first forward
        share = torch.zeros((), device=device)
        engine.usage.used.clear()
        for part, count in zip(parts, counts, strict=True):
            data = to_device(part.data, device, self._config.channels_last)
            self.has_seen_data = self.has_seen_data or bool(part.indices)
            padding = nullcontext() if part.indices else blocks.statistics_kept(engine.model)
            with padding, engine.accumulating(last=part is parts[-1], counts=bool(part.indices)):
                with phase("forward"):
                    loss = engine.loss(lambda model, data=data: self._task.loss(model, data))  # type: ignore[misc]
                with phase("backward"):
                    _wait_for(counting)
                    loss = loss * (count / total.clamp(min=1))
                    scaled = loss * engine.world.data_size  # engines average over the ranks
                    (self.scaler.scale(scaled) if self.scaler else scaled).backward()
            share += loss.detach()
        return share, sum(counts)

    def _reduce(self, loss: Tensor, samples: int, count: int) -> StepStats:
        optimizer, gradients = self.optimizer, self._engine.take_gradients()
        optimizer.attach(gradients)
        if self.scaler:
            self.scaler.unscale_(optimizer.inner)
        held = [(shard, gradients[shard.param.index]) for shard in optimizer.shards]
        own = [it if shard.replica_count == 1 else it[shard.owned_slice] for shard, it in held if it is not None]
        unseen = [index for index in self._trainable if index not in self._engine.usage.used]
        used = torch.ones(len(gradients))
        for index in unseen:  # a custom autograd function may have given it a gradient behind the graph's back
            used[index] = (gradient := gradients[index]) is not None and bool(gradient.any())
        stats = StepStats(loss, _sum_of_squares(own), samples, count, used)
        if unseen:  # as in plain PyTorch, no gradient means no decay and no momentum either
            optimizer.attach([it if stats.was_used(index) else None for index, it in enumerate(gradients)])
        return stats

    def _apply(self, stats: StepStats) -> None:
        optimizer, limit = self.optimizer, self._config.clip_norm
        stats.lr = optimizer.base_lr * self.schedule(self._progress.updates)
        if self.runs_ahead:
            optimizer.inner.found_inf = (~stats.on_device[:2].sum().isfinite()).float()  # type: ignore[attr-defined]
        if self.runs_ahead or not stats.skipped:
            if limit and (self.runs_ahead or stats.grad_norm > limit):
                optimizer.scale_gradients((limit / (stats.on_device[1].sqrt() + 1e-6)).clamp(max=1))
            optimizer.step(stats.lr)
            if self.ema:
                self.ema.update()
        if self.scaler:
            stats.loss_scale = self.scaler.get_scale()
            self.scaler.update()
        optimizer.inner.zero_grad()


@pulse.waits_for_ranks
def _wait_for(work: dist.Work) -> None:
    work.wait()


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(())
    if tensors[0].is_cpu:  # where dot is faster than norm, and loses less on long tensors
        return torch.stack([torch.dot(tensor, tensor) for tensor in tensors]).sum()
    return torch.stack(foreach_norm(tensors)).square().sum()
