"""`harness verify`: a few steps on the chosen engine, beside an unsharded model."""

import contextlib
import dataclasses
import itertools
import math
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness import seeding
from harness.checkpoint.dcp import SaveItem
from harness.compat.autograd_names import repoint
from harness.compat.torch_names import eager_random_numbers
from harness.config.param_groups import read_rules
from harness.data.loading.batches import MicroBatch
from harness.distributed import sync_batchnorm
from harness.distributed.world import current_world
from harness.engines import blocks
from harness.engines.boxes import Region
from harness.engines.layout import Layout
from harness.engines.shards import Shard, gather_whole
from harness.errors import HarnessError
from harness.init import heads, lora, modes, task_modules, ties, weights
from harness.init.construction import build_whole
from harness.init.modes import FrozenNorms
from harness.jobs import unsplit
from harness.jobs.spec import JobSpec
from harness.optim.building import Builder
from harness.optim.groups import Grouping
from harness.optim.muon import Muon
from harness.optim.norms import Sharded, sum_of_squares
from harness.reporting import summary
from harness.reporting.console import Console
from harness.training import plain_step, setup
from harness.training.assembly import Assembly
from harness.training.lifecycle import VALIDATION_KEYS
from harness.training.stats import StepStats
from harness.training.step import Inspector
from harness.training.trainer import CommandTrainer, Trainer, parts_of

_TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}  # relative, for the loss and the gradients
_METHOD = (
    "The reference runs each rank's micro-batches from that rank's random state, so dropout masks and "
    "BatchNorm's batch statistics are the same. After the gradients are compared it steps with the engine's, "
    "since Adam would blow up rounding differences in gradients near zero."
)


def verify(spec: JobSpec) -> dict[str, Any]:
    """Collective. Raises at the first difference."""
    with eager_random_numbers() if spec.config.engine.compile else contextlib.nullcontext():
        return _verify(spec)


def _verify(spec: JobSpec) -> dict[str, Any]:
    world, console = current_world(), Console(current_world().is_main, spec.run.quiet)
    arguments = spec.trainer_arguments()
    # The reference has a constant rate and no callbacks, and nothing here validates, logs or saves by itself.
    arguments |= {"scheduler": {}, "callbacks": {}, "loggers": {}, "log": {}, "checkpoint": {}, "resume": None}
    arguments["data"] = arguments["data"] | {"val": None, "val_sets": None, "test": None}
    arguments["trainer"] = {
        key: it for key, it in arguments["trainer"].items() if f"trainer.{key}" not in VALIDATION_KEYS
    }
    arguments["init"] = arguments["init"] | {"optimizer_state": None}
    trainer = CommandTrainer(**arguments)
    parts = parts_of(trainer)
    console.facts(summary.setup_lines(parts.engine))
    console.notes([_METHOD, *(["callbacks are not run"] if any(spec.config.callbacks.values()) else [])])
    reference = Reference(parts)
    reference.compare_weights("the initial weights", tolerance=0.0)
    console.say("ok  initial weights")
    loop, compares_unsplit = parts.loop, spec.config.verify.unsplit
    for batch in itertools.islice(trainer.batches(), spec.config.verify.steps):
        with loop.updater.holding_back():
            compares_unsplit = compares_unsplit and reference.compare_unsplit(batch.parts, console)
            inspect = reference.prepare(batch.parts)
            stats = loop.updater.step(batch.parts, loop.task, batch.after, lambda: False, inspect)
        console.notes(loop.updater.notes)
        if stats.skipped:
            console.say(f"--  step {stats.step} overflowed and was skipped")
            continue
        reference.update(stats)
        console.say(
            f"ok  step {stats.step}: loss {stats.loss:.6f}, gradient norm {stats.grad_norm:.6f}, weights"
            + (", the unsplit batch" if compares_unsplit else "")
        )
    parts.loop.updater.finish_pending_step()
    if not parts.loop.progress.updates:
        raise HarnessError(
            "every step was skipped as not finite.", "Lower precision.init_scale, or raise verify.steps."
        )
    _round_trip(trainer, spec)
    reference.compare_weights("the weights after a save and a load", reference.weight_tolerance)
    console.say("ok  save and load\nPASS")
    content = summary.describe("finished", parts.loop.progress.step, parts.engine, {}, None)
    world.broadcast_from_main(lambda: summary.write(spec.run.folder, content))
    return content


class Reference:
    """Plain PyTorch, on a model that each rank builds anew. Its methods are collective."""

    def __init__(self, parts: Assembly) -> None:
        config, engine = parts.loop.config, parts.engine
        self._config, self._engine, self._loop, self._world = config, engine, parts.loop, engine.world
        self._tolerance, device = _TOLERANCE[engine.precision.name], engine.world.device
        pretrained = weights.open_pretrained(engine, config.init)
        assert parts.train is not None
        self._data = parts.train
        with seeding.preserved(device):
            model = build_whole(lora.applied(parts.build_model, config), config.seed).float()
            self._task = setup.make_task(config.task)
            task_modules.introduce(self._task.inner, model, parts.build_model, config, engine.precision.dtype)
        heads.follow_padding(model, getattr(getattr(engine.model, "config", None), "pad_token_id", None))
        ties.follow_weights(model, self._task.inner, config.init, None, engine.world)
        self._task.move_metrics(device)
        self._task.expect_training_data(self._data.split)
        kept_in_eval, own = modes.built_frozen(model), Layout(model.to(device), [])
        if pretrained:
            pretrained.load(
                [Shard(it, Region.whole(it.shape), it.tensor.data.view(-1)) for it in own.params], own, device
            )
            if pretrained.added:
                model.load_state_dict(model.state_dict() | pretrained.added, strict=False)
        self._model = task_modules.join(model, self._task.inner, [])
        sync_batchnorm.prepare(self._model, config.trainer.sync_batchnorm, engine.world.size, device)
        weights.freeze(self._model, config.trainer.freeze)
        modes.start_training(model, kept_in_eval)
        blocks.move_to(self._model, device)
        layout, self._parameters = Layout(self._model, []), dict(self._model.named_parameters())
        self._take_over([it for it in engine.shards if engine.layout.is_tasks(it.name)])
        for shard in (it for it in engine.shards if it.param.is_base):  # it has no fp32 copy
            self._parameters[shard.name].data.copy_(self._parameters[shard.name].data.to(shard.values.dtype))
        for name in (name for name in engine.layout.buffers if engine.layout.is_tasks(name)):
            layout.set_buffer(name, engine.layout.buffers[name], device)
        self._frozen_norms = FrozenNorms(self._model, config.trainer.freeze_statistics)
        rules, exact = read_rules(config.param_groups), not engine.precision.is_mixed
        self._grouping = Grouping(layout, config.optimizer, rules, config.trainer, exact)
        self._optimizers: list[Any] = []
        self._optimized: set[str] = set()
        self._take_in_thawed()
        # Orthogonalising in bf16 turns the last bits of a gradient into a percent of the update.
        is_rough = any(
            isinstance(it, torch.optim.Muon) or (isinstance(it, Muon) and not exact) for it in self._optimizers
        )
        self.weight_tolerance = 1e-2 if is_rough else 1e-5
        self._difference: plain_step.Difference | None = None
        self._norm = 0.0

    def compare_weights(self, what: str, tolerance: float) -> None:
        """Raise if any parameter differs by more than the relative tolerance."""
        for shard in self._engine.shards:
            actual, expected = (
                gather_whole(shard, shard.values, self._world).float(),
                self._parameters[shard.name].detach().float(),
            )
            if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance / 10):
                raise _differs(what, f"{shard.name}, by up to {(actual - expected).abs().max():.3g}")

    def compare_unsplit(self, parts: list[MicroBatch], console: Console) -> bool:
        """Raise if the next step depends on how its batch is split. Returns whether that could be told."""
        try:
            with self._holding_back():
                epoch = self._loop.progress.epoch
                unsplit.compare(self._model, self._task, self._engine, parts, self._data, epoch, self._config)
        except unsplit.NotComparable as reason:
            console.notes([f"the unsplit batch is not compared, as {reason}"])
            return False
        return True

    def prepare(self, parts: list[MicroBatch]) -> Inspector:
        """Compute a step's gradients. Returns what compares the engine's with them."""
        trainer = self._config.trainer
        step = plain_step.PlainStep(self._model, self._task, self._engine, parts, trainer.sync_batchnorm)
        with self._holding_back():
            step.backward(trainer.channels_last, self._loop.updater.loss_scale)
        gradients = step.reduce()
        step.run_hooks(gradients)
        step.agree_on_hooks(gradients)
        self._norm = sum(float(it.square().sum()) for it in gradients.values()) ** 0.5
        return partial(self._inspect, (step.loss, plain_step.own_parts(gradients, self._engine)), set(gradients))

    def update(self, stats: StepStats) -> None:
        """Raise if the step's loss or gradients differed. Otherwise update the weights, and compare those."""
        step = f"at step {stats.step}"
        if self._difference:
            raise _differs(
                f"the {'gradients' if self._difference.parameter else 'losses'} {step}", self._difference.details
            )
        if not abs(stats.grad_norm - self._norm) <= 10 * self._tolerance * self._norm:
            raise _differs(f"the gradient norms {step}", f"{stats.grad_norm:.6g} against {self._norm:.6g}")
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._config.trainer.clip_norm or float("inf"))
        self._take_in_thawed()
        for optimizer in self._optimizers:
            optimizer.step()
        self._model.zero_grad()
        self._take_over([it for it in self._engine.shards if it.param.follows])
        self.compare_weights(f"the updated weights {step}", self.weight_tolerance)

    @contextlib.contextmanager
    def _holding_back(self) -> Iterator[None]:
        with self._grouping.holding_back(self._loop.progress.step + 1), self._frozen_norms.in_step():
            yield

    def _take_over(self, shards: list[Shard]) -> None:
        """A task draws its parameters anew each time, and a teacher's come from a file or the moving average."""
        for shard in shards:
            values = gather_whole(shard, shard.values, self._world).to(shard.param.full_dtype)
            repoint(self._parameters[shard.name], values)

    def _take_in_thawed(self) -> None:
        """Plain optimizers over whole parameters, for those that train and have none yet."""
        for plan in self._grouping.plans:
            names = [param.name for group in plan.groups for param in group.params if param.name not in self._optimized]
            if new := {name: it for name in names if (it := self._parameters[name]).requires_grad and it.numel()}:
                self._optimizers.append(optimizer := Builder(plan, new).build())
                self._optimized |= new.keys()
                if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
                    optimizer.train()

    def _inspect(self, expected: tuple[float, Sharded], used: set[str], loss: float, gradients: Sharded) -> None:
        engine, own = self._engine, {shard.name: tensor for shard, tensor in gradients}
        self._difference = plain_step.compare((loss, gradients), expected, engine, self._tolerance)
        # Each reference has made only one rank's in-place changes, and goes on with those of all.
        for shard in (engine.shards[param.index] for param in engine.kept_whole):
            self._parameters[shard.name].data.copy_(gather_whole(shard, shard.values, self._world))
        if math.isfinite(self._norm) and math.isfinite(sum(self._world.gather(float(sum_of_squares(gradients))))):
            for shard in (shard for shard in engine.shards if shard.name in used):
                values = own.get(shard.name, torch.zeros_like(shard.values))
                self._parameters[shard.name].grad = gather_whole(shard, values, self._world)


def _round_trip(trainer: Trainer, spec: JobSpec) -> None:
    """Save, spoil everything that was saved, load, and compare bit for bit."""
    parts = parts_of(trainer)
    engine, progress = parts.engine, parts.loop.progress

    def state() -> dict[str, Tensor]:
        items = parts.loop.updater.optimizer.state_dict().items
        optimizer = {item.key: item.values for item in items if isinstance(item, SaveItem)}
        optimizer = {key: it for key, it in optimizer.items() if ".state." in key}
        teachers = tuple(f"{it.path}." for it in engine.layout.teachers if not it.follows_ema)  # they are not saved
        tensors = {shard.name: shard.values for shard in engine.shards} | engine.layout.buffers
        return {name: it for name, it in tensors.items() if not name.startswith(teachers)} | optimizer

    before, progress_before = {name: it.clone() for name, it in state().items()}, dataclasses.replace(progress)
    path = trainer.save(spec.run.folder / "verify")
    for tensor in state().values():
        tensor.zero_()
    trainer.load(path)
    after = state()
    for name, tensor in before.items():
        if name not in after or not torch.equal(tensor, after[name]):
            raise _differs("the states before a save and after its load", name)
    if progress != progress_before:
        raise _differs("the states before a save and after its load", "the progress")
    engine.world.checked_barrier("remove the checkpoint")
    engine.world.broadcast_from_main(lambda: shutil.rmtree(path.parent))


def _differs(what: str, where: str) -> HarnessError:
    return HarnessError(f"FAIL: {what} differ between the engine and the reference: {where}")
