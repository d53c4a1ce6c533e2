"""`harness verify`: a few steps on the chosen engine, beside an unsharded model on rank 0."""

import contextlib
import dataclasses
import itertools
import shutil
from typing import Any

import torch
from torch import Tensor

from harness import seeding
from harness.checkpoint.dcp import SaveItem
from harness.compat.torch_names import eager_random_numbers
from harness.config import targets
from harness.data.loading.batches import MicroBatch, to_device
from harness.distributed.world import current_world
from harness.engines.layout import Layout
from harness.engines.shards import Shard, gather_whole
from harness.errors import HarnessError
from harness.init import weights
from harness.init.construction import build_whole
from harness.jobs.spec import JobSpec
from harness.pulse import heartbeat
from harness.reporting import summary
from harness.reporting.console import Console
from harness.training.assembly import Assembly
from harness.training.lifecycle import VALIDATION_KEYS
from harness.training.trainer import Trainer, parts_of

_TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}  # relative, for the loss and the gradients
_METHOD = (
    "The reference runs each rank's micro-batches in turn, from that rank's random state, so dropout masks and "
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
    arguments["data"] = arguments["data"] | {"val": None}
    arguments["trainer"] = {
        key: it for key, it in arguments["trainer"].items() if f"trainer.{key}" not in VALIDATION_KEYS
    }
    trainer = Trainer(**arguments)
    parts = parts_of(trainer)
    console.facts(summary.setup_lines(parts.engine))
    console.notes([_METHOD, *(["callbacks are not run"] if any(spec.config.callbacks.values()) else [])])
    reference = Reference(parts)
    reference.compare_weights("the initial weights", tolerance=0.0)
    console.say("ok  initial weights")
    gradients: dict[str, Tensor] = {}
    optimizer = parts.loop.updater.optimizer
    optimizer.inner.register_step_pre_hook(
        lambda *_: gradients.update(
            (shard.name, it.grad.clone())
            for shard, it in zip(optimizer.shards, optimizer.tensors, strict=True)
            if it.grad is not None
        )
    )
    for batch in itertools.islice(trainer.batches(), spec.config.verify.steps):
        gradients.clear()
        shares = world.gather_to_main((seeding.capture(world.device), batch.parts))
        stats = trainer.step(batch)
        if stats.skipped:
            console.say(f"--  step {parts.loop.progress.step} overflowed and was skipped")
            continue
        reference.compare_step(shares, stats.loss, stats.grad_norm, stats.loss_scale or 1.0, gradients)
        console.say(
            f"ok  step {parts.loop.progress.step}: loss {stats.loss:.6f}, gradient norm {stats.grad_norm:.6f}, weights"
        )
    parts.loop.updater.finish_pending_step()
    if not parts.loop.progress.updates:
        raise HarnessError(
            "every step was skipped as not finite.", "Lower precision.init_scale, or raise verify.steps."
        )
    _round_trip(trainer, spec)
    reference.compare_weights("the weights after a save and a load", tolerance=1e-5)
    console.say("ok  save and load\nPASS")
    content = summary.describe("finished", parts.loop.progress.step, parts.engine, {}, None)
    world.broadcast_from_main(lambda: summary.write(spec.run.folder, content))
    return content


class Reference:
    """Plain PyTorch on rank 0. Its methods are collective, since they gather what they compare."""

    def __init__(self, parts: Assembly) -> None:
        config, engine = parts.loop.config, parts.engine
        self._config, self._engine, self._loop, self._world = config, engine, parts.loop, engine.world
        self._tolerance = _TOLERANCE[engine.precision.name]
        pretrained = weights.open_pretrained(engine.model, engine.layout, config.init, self._world)
        if not self._world.is_main:
            return
        with seeding.preserved(self._world.device):
            self._model = build_whole(parts.build_model, config.seed).float().train()
        weights.freeze(self._model, config.trainer.freeze)
        self._model.to(self._world.device)
        layout = Layout(self._model, [])
        if pretrained:
            pretrained.load([Shard(it, 0, it.tensor.data.view(-1)) for it in layout.params], layout.buffers)
        self._parameters = dict(self._model.named_parameters())
        trainable = [it for it in self._parameters.values() if it.requires_grad]
        matrices, others = [it for it in trainable if it.dim() >= 2], [it for it in trainable if it.dim() < 2]
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        self._optimizer = targets.factory(config.optimizer)(groups)

    def compare_weights(self, what: str, tolerance: float) -> None:
        """Raise if any parameter differs by more than the relative tolerance."""
        for shard in self._engine.shards:
            actual = gather_whole(shard, shard.values, self._world).cpu()
            if self._world.is_main:
                expected = self._parameters[shard.name].detach().cpu()
                if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance / 10):
                    raise _differs(what, f"{shard.name}, by up to {(actual - expected).abs().max():.3g}")

    def compare_step(self, shares: list[Any], loss: float, norm: float, scale: float, own: dict[str, Tensor]) -> None:
        """Make the step on the reference, and raise if its loss, gradients or weights differ."""
        step, is_main = f"at step {self._loop.progress.step}", self._world.is_main
        expected_loss, expected_norm = self._backward(shares, scale) if is_main else (loss, norm)
        if not abs(loss - expected_loss) <= self._tolerance * max(abs(expected_loss), 0.01):
            raise _differs(f"the losses {step}", f"{loss:.6g} against {expected_loss:.6g}")
        floor = 0.01 * min(expected_norm, self._config.trainer.clip_norm or expected_norm)
        for shard in (shard for shard in self._engine.shards if shard.param.trainable):
            actual = gather_whole(shard, own.get(shard.name, torch.zeros_like(shard.values)), self._world).cpu()
            if is_main:
                parameter = self._parameters[shard.name]
                expected = torch.zeros_like(actual) if parameter.grad is None else parameter.grad.cpu()
                if not (gap := (actual - expected).norm()) <= self._tolerance * (expected.norm() + floor):
                    raise _differs(
                        f"the gradients {step}", f"{shard.name}, by {gap:.3g} in a norm of {expected.norm():.3g}"
                    )
                parameter.grad = None if parameter.grad is None else actual.to(parameter.device)
        if not abs(norm - expected_norm) <= 10 * self._tolerance * expected_norm:
            raise _differs(f"the gradient norms {step}", f"{norm:.6g} against {expected_norm:.6g}")
        if is_main:
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.compare_weights(f"the updated weights {step}", tolerance=1e-5)

    def _backward(self, shares: list[tuple[dict[str, Tensor], list[MicroBatch]]], scale: float) -> tuple[float, float]:
        task, device, mean = self._loop.task, self._world.device, 0.0
        total = sum(task.count(data, len(indices)) for _, parts in shares for data, indices in parts if indices)
        with seeding.preserved(device):
            for state, parts in shares:
                seeding.restore(state, device)
                for data, indices in (part for part in parts if part.indices):
                    with self._engine.precision.autocast():
                        loss = task.loss(self._model, to_device(data, device, self._config.trainer.channels_last))
                    loss = loss * task.count(data, len(indices)) / (total or 1)
                    (loss * scale).backward()
                    mean += loss.item()
                    heartbeat()
        for parameter in self._parameters.values():
            parameter.grad = None if parameter.grad is None else parameter.grad / scale
        limit = self._config.trainer.clip_norm or float("inf")
        return mean, float(torch.nn.utils.clip_grad_norm_(self._parameters.values(), limit))


def _round_trip(trainer: Trainer, spec: JobSpec) -> None:
    """Save, spoil everything that was saved, load, and compare bit for bit."""
    parts = parts_of(trainer)
    engine, progress = parts.engine, parts.loop.progress

    def state() -> dict[str, Tensor]:
        items = parts.loop.updater.optimizer.state_dict().items
        optimizer = {item.key: item.values for item in items if isinstance(item, SaveItem)}
        return {shard.name: shard.values for shard in engine.shards} | optimizer | engine.layout.buffers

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
