"""`harness verify`: checks that the chosen engine trains the user's model as plain PyTorch would.

The job makes a few steps on the engine. Each rank also keeps a `Reference`: an unsharded copy of the model with
plain optimizers. After each step, the engine's loss, gradients and weights are compared with the reference's. The job
also checks that the loss does not depend on how the batch is split, and that a save and a load restore every tensor bit
for bit.
"""

import dataclasses
import itertools
import math
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness import seeding
from harness.checkpoint.format.dcp import SaveItem
from harness.compat.autograd_names import repoint
from harness.compat.torch_names import eager_random_numbers
from harness.config.param_groups import read_rules
from harness.config.sections import ModelSettings
from harness.data.loading.batches import MicroBatch
from harness.diagnostics import parallel_checks, plain_step
from harness.diagnostics.trial import Inconclusive
from harness.distributed import sync_batchnorm
from harness.distributed.world import current_world
from harness.engines.boxes import Region
from harness.engines.layout import Layout
from harness.engines.shards import Shard, gather_whole
from harness.engines.transforms import blocks
from harness.errors import HarnessError, Refusal
from harness.init import lora, modes, task_modules, ties, weights
from harness.init.construction import build_whole
from harness.jobs.spec import JobSpec
from harness.optim import phases
from harness.optim.building import OptimizerBuilder
from harness.optim.groups import Grouping
from harness.optim.muon import Muon
from harness.optim.norms import ShardedTensors, sum_of_squares
from harness.pretrained import heads
from harness.reporting import summary
from harness.reporting.console import Console
from harness.tasks.task import TaskAdapter
from harness.training import setup
from harness.training.build import TrainerComponents
from harness.training.lifecycle import VALIDATION_KEYS
from harness.training.loop import Loop
from harness.training.stats import StepStats
from harness.training.step import BeforeUpdate
from harness.training.trainer import CommandTrainer, Trainer, components_of

_TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1, "float8": 3e-1}  # relative, for the loss and the gradients
_METHOD = (
    "The reference runs each rank's micro-batches from that rank's random state, so dropout masks and "
    "BatchNorm's batch statistics are the same. After the gradients are compared, the reference steps with the "
    "engine's gradients, since Adam would amplify rounding differences in gradients near zero."
)


def verify(spec: JobSpec) -> dict[str, Any]:
    """Collective. Run the checks on the job `spec`, and return its summary.

    Raises:
        HarnessError: At the first difference between the engine and the reference, or if every step was skipped.
    """
    world = current_world()
    console = Console(world.is_main, spec.run.quiet)
    with ExitStack() as stack:
        if spec.config.engine.compile:
            # Compiled code must draw the same random numbers as the reference, which is not compiled.
            stack.enter_context(eager_random_numbers())
        trainer = _bare_trainer(spec)
        components = components_of(trainer)
        loop = components.loop
        console.facts(summary.setup_lines(components.engine))
        console.notes([_METHOD])
        if any(spec.config.callbacks.values()):
            console.notes(["callbacks are not run"])
        reference = Reference(components)
        if reference.takes_closure:
            console.notes(["the gradients are compared, but not the update of an optimizer that takes a closure"])
        if loop.world.peers > 1:
            console.notes(["dropout is off, since split layers draw other masks than whole ones"])
            for tree in (components.engine.tree, reference.model):
                stack.enter_context(parallel_checks.without_dropout(tree))
        reference.compare_weights("the initial weights", tolerance=0.0)
        console.say("ok  initial weights")
        for batch in itertools.islice(trainer.batches(), spec.config.verify.steps):
            with loop.updater.freezing_until_start_step():
                _check_split(loop, batch.parts)
                prepare = partial(reference.prepare, batch.parts)
                stats = loop.updater.step(batch.parts, loop.task, batch.after, lambda: False, prepare)
            if spec.config.verify.unsplit and stats.step == 1:
                _compare_unsplit(loop, batch.parts, console)
            reference.finish_update()
            if stats.skipped:
                console.say(f"--  step {stats.step} overflowed and was skipped")
                continue
            console.say(f"ok  step {stats.step}: loss {stats.loss:.6f}, gradient norm {stats.grad_norm:.6f}, weights")
        loop.updater.finish_pending_step()
        if not loop.progress.updates:
            raise HarnessError(
                "every step was skipped as not finite.", "Lower precision.init_scale, or raise verify.steps."
            )
        _check_save_and_load(trainer, spec.run.folder / "verify")
        reference.compare_weights("the weights after a save and a load", reference.weight_tolerance)
    console.say("ok  save and load\nPASS")
    content = summary.describe("finished", loop.progress.step, components.engine, {}, None)
    world.broadcast_from_main(lambda: summary.write(spec.run.folder, content))
    return content


def _bare_trainer(spec: JobSpec) -> Trainer:
    """Collective. Build a Trainer that only makes steps.

    Like the reference, it has a constant learning rate, no callbacks and a fresh optimizer. It never validates, logs or
    saves by itself.
    """
    arguments = spec.trainer_arguments()
    arguments |= {"scheduler": {}, "callbacks": {}, "loggers": {}, "log": {}, "checkpoint": {}, "resume": None}
    arguments["data"] |= {"val": None, "val_sets": None, "test": None}
    arguments["init"]["optimizer_state"] = None
    arguments["trainer"] = {
        key: value for key, value in arguments["trainer"].items() if f"trainer.{key}" not in VALIDATION_KEYS
    }
    return CommandTrainer(**arguments)


def _check_split(loop: Loop, micro_batches: list[MicroBatch]) -> None:
    """Collective. Check tensor and context parallelism as training does, but report a `Refusal` as a failed check."""
    try:
        loop.check.check_split(micro_batches, loop.task, is_own_batch=False)
    except Refusal as refusal:
        raise HarnessError(f"FAIL: {refusal.cause}", refusal.cure) from None


def _compare_unsplit(loop: Loop, micro_batches: list[MicroBatch], console: Console) -> None:
    """Collective. Check that the losses of a batch's parts add up to the loss of the whole batch.

    Training makes this check only for the user's own tasks. `verify` also makes it for the built-in tasks. Their losses
    are known to add up, so a failure then points to the model.
    """
    try:
        if len(micro_batches) == 1 and loop.world.data_size == 1:
            raise Inconclusive("one rank with one micro-batch splits nothing; set launch.nproc=2")
        if loop.task.depends_on_split:
            raise Inconclusive("the task declares depends_on_split")
        for phase in loop.updater.optimizer.grouping.phases:
            loop.check.require_additive_loss(micro_batches, loop.task.in_phase(phase.name), is_own_batch=False)
        console.say("ok  the unsplit batch")
    except Inconclusive as reason:
        console.notes([f"a batch is not compared with its parts, as {reason}"])
    except Refusal as refusal:
        raise HarnessError(f"FAIL: {refusal.cause}", refusal.cure) from None


def _build_unsharded(components: TrainerComponents) -> tuple[nn.Module, TaskAdapter]:
    """Collective. Build the model and the task anew and unsharded, from the same seed and weights file as the engine.

    Returns the model joined with the task's modules, and the task.
    """
    config, engine = components.loop.config, components.engine
    settings, device = ModelSettings.of(config), engine.world.device
    pretrained = weights.open_pretrained(engine, config.init)
    assert components.train is not None
    with seeding.preserved(device):
        model = build_whole(lora.with_adapters(components.build_model, settings), config.seed).float()
        task = setup.make_task(config.task)
        task_modules.show_model_to_task(task.inner, model, components.build_model, settings, engine.precision.dtype)
    heads.set_pad_token(model, getattr(getattr(engine.model, "config", None), "pad_token_id", None))
    ties.untie_as_stored(model, task.inner, config.init, None, engine.world)
    engine.precision.convert(model, config.engine.tp_size)
    task.move_metrics(device)
    task.expect_training_data(components.train.split)
    kept_in_eval = modes.frozen_eval_modules(model)
    layout = Layout(model.to(device), [])
    if pretrained:
        shards = [Shard(param, Region.whole(param.shape), param.tensor.data.view(-1)) for param in layout.params]
        pretrained.load(shards, layout, device)
        if pretrained.added:
            model.load_state_dict(model.state_dict() | pretrained.added, strict=False)
    tree = task_modules.build_module_tree(model, task.inner, [])
    sync_batchnorm.prepare(tree, config.trainer.sync_batchnorm, engine.world.size, device)
    weights.freeze(tree, config.trainer.freeze)
    modes.start_training(model, kept_in_eval)
    blocks.move_buffers(tree, device)
    return tree, task


class Reference:
    """Trains an unsharded copy of the model with plain PyTorch on each rank, for comparison with a Trainer.

    `components` are that Trainer's components. The constructor and all methods are collective. For each step, pass
    `prepare` to the engine's step, and call `finish_update` after the step.

    Attributes:
        model: The unsharded model, joined with the task's modules.
        takes_closure: Whether an optimizer takes a closure. The reference then copies the engine's updated weights.
        weight_tolerance: The relative difference that is allowed between the two models' weights after an update.
    """

    def __init__(self, components: TrainerComponents) -> None:
        self._loop = components.loop
        self._engine = engine = components.engine
        config = self._loop.config
        self._tolerance = _TOLERANCE[engine.precision.name]
        self.model, self._task = _build_unsharded(components)
        self._parameters = dict(self.model.named_parameters())
        layout = Layout(self.model, [])
        # Copy the task's own parameters from the engine. The reference's task was initialised with other random values,
        # and has not loaded the weights of its teacher models.
        self._copy_from_engine(shard for shard in engine.shards if engine.layout.belongs_to_task(shard.name))
        for shard in engine.shards:
            if shard.param.is_base:
                # The engine keeps no fp32 copy of LoRA's frozen base, so round the reference's weights to match.
                values = self._parameters[shard.name].data
                values.copy_(shard.rounded(values))
        for name, buffer in engine.layout.buffers.items():
            if engine.layout.belongs_to_task(name):
                layout.set_buffer(name, buffer, engine.world.device)
        is_fp32 = not engine.precision.is_mixed
        rules = read_rules(config.param_groups)
        self._grouping = Grouping(layout, config.optimizer, rules, config.trainer, is_fp32, self._task.phases)
        self.takes_closure = any(optimizer.takes_closure for optimizer in self._loop.updater.optimizer.optimizers)
        # The statistics and the phase of an update that the engine has made, but the reference has not yet repeated.
        self._pending: tuple[StepStats, str] | None = None
        starting_later = [param.name for param in self._grouping.waiting_at(0)]
        self._frozen_norms = modes.FrozenNorms(self.model, config.trainer, starting_later)
        self._optimizers: dict[Any, tuple[str, ...]] = {}  # maps each optimizer to the phases in which it steps
        self._has_optimizer: set[str] = set()
        self._add_optimizers()
        # Muon orthogonalises in bf16, where a change in a gradient's last bits can change the update by a percent.
        has_bf16_muon = any(
            isinstance(optimizer, torch.optim.Muon) or (isinstance(optimizer, Muon) and not is_fp32)
            for optimizer in self._optimizers
        )
        self.weight_tolerance = 1e-2 if has_bf16_muon else 1e-5
        self._difference: plain_step.Difference | None = None

    def compare_weights(self, what: str, tolerance: float) -> None:
        """Raise HarnessError if a parameter differs from the engine's by more than the relative `tolerance`.

        `what` describes the weights in the message, as in "the initial weights".
        """
        for shard in self._engine.shards:
            actual, expected = self._gather(shard).float(), self._parameters[shard.name].detach().float()
            if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance / 10):
                raise _mismatch(what, f"{shard.name}, by up to {(actual - expected).abs().max():.3g}")

    def prepare(self, micro_batches: list[MicroBatch], task: TaskAdapter) -> BeforeUpdate:
        """Compute the reference's loss and gradients on this rank's `micro_batches`, in the phase that `task` is in.

        A task with phases, such as a GAN, makes one update in each phase. Returns the function that the engine's step
        must call before its update. That function compares the engine's loss and gradients with the reference's.
        """
        self.finish_update()
        loop, own_task = self._loop, self._task.in_phase(task.phase)
        step = plain_step.PlainStep(
            self.model, own_task, self._engine, micro_batches, loop.updater.passes.syncs_batchnorm
        )
        others = next(phase.others for phase in self._grouping.phases if phase.name == task.phase)
        waiting = self._grouping.freezing_until_start_step(loop.progress.step + 1)
        with waiting, self._frozen_norms.in_step(), phases.freezing(others):
            step.backward(loop.config.trainer.channels_last, loop.updater.loss_scale)
        gradients = step.reduce()
        step.run_hooks(gradients)
        step.broadcast_hook_results(gradients)
        for param in others:
            gradients.pop(param.name, None)
        self._grad_norm = sum(float(gradient.square().sum()) for gradient in gradients.values()) ** 0.5
        inspect = partial(self._inspect, (step.loss, plain_step.local_shards(gradients, self._engine)), set(gradients))

        def before_update(stats: StepStats) -> None:
            loop.before_update(inspect, stats)
            self._pending = stats, task.phase

        return before_update

    def finish_update(self) -> None:
        """Repeat the engine's latest update on the reference, and compare the results.

        Do nothing if that update has been repeated already, or if the engine skipped it.

        Raises:
            HarnessError: The step's loss, gradients, gradient norm or updated weights differ from the engine's.
        """
        pending, self._pending = self._pending, None
        if pending is None or pending[0].skipped:
            return
        stats, phase = pending
        when = f"at step {stats.step}"
        if self._difference:
            raise _mismatch(f"the {self._difference.quantities} {when}", self._difference.details)
        if not abs(stats.grad_norm - self._grad_norm) <= 10 * self._tolerance * self._grad_norm:
            raise _mismatch(f"the gradient norms {when}", f"{stats.grad_norm:.6g} against {self._grad_norm:.6g}")
        limit = phases.clip_norms(self._loop.config.trainer, self._grouping.phases)[phase]
        nn.utils.clip_grad_norm_(self._parameters.values(), limit or math.inf)
        self._add_optimizers()
        if self.takes_closure:
            self._copy_from_engine(shard for shard in self._engine.shards if shard.param.trainable)
        else:
            for optimizer, own_phases in self._optimizers.items():
                if not phase or phase in own_phases:
                    optimizer.step()
        self.model.zero_grad()
        # The engine updates an EMATeacher's parameters, and the reference only copies them.
        self._copy_from_engine(shard for shard in self._engine.shards if shard.param.follows)
        self.compare_weights(f"the updated weights {when}", self.weight_tolerance)

    def _gather(self, shard: Shard) -> Tensor:
        """Return the engine's full values of a parameter."""
        return gather_whole(shard, shard.values, self._engine.world)

    def _copy_from_engine(self, shards: Iterable[Shard]) -> None:
        """Give the reference's parameters the engine's values."""
        for shard in shards:
            repoint(self._parameters[shard.name], self._gather(shard).to(shard.param.full_dtype))

    def _add_optimizers(self) -> None:
        """Build plain optimizers for the trainable parameters that have none yet, such as newly unfrozen ones."""
        for plan in self._grouping.plans:
            names = [param.name for group in plan.groups for param in group.params]
            waiting = {name: self._parameters[name] for name in names if name not in self._has_optimizer}
            if trainable := {name: param for name, param in waiting.items() if param.requires_grad and param.numel()}:
                optimizer = OptimizerBuilder(plan, trainable).build()
                self._optimizers[optimizer] = plan.phases
                self._has_optimizer.update(trainable)
                if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):  # as schedule-free optimizers have
                    optimizer.train()

    def _inspect(
        self, expected: tuple[float, ShardedTensors], used: set[str], loss: float, gradients: ShardedTensors
    ) -> None:
        """Compare the engine's `loss` and `gradients` with the `expected` ones, and record any difference.

        The reference's parameters then get the engine's gradients, which `finish_update` uses for its optimizer step.
        `used` names the parameters that had a gradient in the reference. The other parameters are given none.
        """
        engine = self._engine
        self._difference = plain_step.compare((loss, gradients), expected, engine, self._tolerance)
        # Copy the parameters that the forward changes in place. The engine has combined the changes of all ranks,
        # whereas this rank's reference has made only this rank's changes.
        for param in engine.replicated_params:
            self._parameters[param.name].data.copy_(self._gather(engine.shards[param.index]))
        if math.isfinite(self._grad_norm) and math.isfinite(sum(engine.world.gather(float(sum_of_squares(gradients))))):
            by_name = {shard.name: gradient for shard, gradient in gradients}
            for shard in engine.shards:
                if shard.name in used:
                    gradient = by_name.get(shard.name, torch.zeros_like(shard.values))
                    self._parameters[shard.name].grad = gather_whole(shard, gradient, engine.world)


def _check_save_and_load(trainer: Trainer, folder: Path) -> None:
    """Collective. Save to `folder`, zero every saved tensor, load, and check that all are back bit for bit."""
    components = components_of(trainer)
    engine, loop = components.engine, components.loop

    def saved_tensors() -> dict[str, Tensor]:
        # A checkpoint does not hold a teacher model's weights, unless the teacher is the model's moving average.
        teachers = tuple(f"{teacher.path}." for teacher in engine.layout.teachers if not teacher.follows_ema)
        items = loop.updater.optimizer.state_dict().items
        states = {item.key: item.values for item in items if isinstance(item, SaveItem) and ".state." in item.key}
        tensors = {shard.name: shard.values for shard in engine.shards} | engine.layout.buffers
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(teachers)} | states

    before = {name: tensor.clone() for name, tensor in saved_tensors().items()}
    progress_before = dataclasses.replace(loop.progress)
    path = trainer.save(folder)
    for tensor in saved_tensors().values():
        tensor.zero_()
    trainer.load(path)
    after = saved_tensors()
    for name, tensor in before.items():
        if name not in after or not torch.equal(tensor, after[name]):
            raise _mismatch("the states before a save and after its load", name)
    if loop.progress != progress_before:
        raise _mismatch("the states before a save and after its load", "the progress")
    engine.world.checked_barrier("remove the checkpoint")
    engine.world.broadcast_from_main(lambda: shutil.rmtree(path.parent))


def _mismatch(what: str, where: str) -> HarnessError:
    return HarnessError(f"FAIL: {what} differ between the engine and the reference: {where}")
