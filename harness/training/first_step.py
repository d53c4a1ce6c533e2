"""The check of a fresh run's first step against an unsharded copy of the model. It warns, and changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from harness import pulse
from harness.checkpoint.register import SavedState, State
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import MicroBatch
from harness.engines.base import Engine
from harness.errors import HarnessError, Refusal, first_line
from harness.optim.norms import Sharded
from harness.reporting.console import Console
from harness.tasks.task import TaskAdapter
from harness.training import model_copy, plain_step
from harness.training.step import Inspector

_TOLERANCE = {"fp32": 2e-3, "fp16": 3e-2, "bf16": 1.5e-1}  # relative, for the loss and each gradient
_INSIST = "set trainer.check_first_step=true to insist"
_BYTES_AN_ELEMENT = 12  # of the copy: a weight, its gradient, and the sum over micro-batches
_SHARE_OF_MEMORY = 1 / 8  # of what is free, that counts as fitting easily
_MOST_ON_CPU = 50_000_000  # parameters; CPU ranks shard only to save memory, of which they should then use no more


class FirstStepCheck:
    """`outcome` is for summary.json. As an entry of the register, it carries a warning over to a resumed run."""

    def __init__(
        self, engine: Engine, config: TrainerConfig, is_built_in: bool, trainer: Any, console: Console
    ) -> None:
        self._engine, self._config, self._trainer, self._console = engine, config, trainer, console
        self._is_due = not is_built_in if config.check_first_step is None else config.check_first_step
        self._step: plain_step.PlainStep | None = None
        self._copied: list[Tensor] = []
        self._budget = 0.0  # bytes
        self.outcome: dict[str, Any] = {}

    def prepare(self, parts: list[MicroBatch], task: TaskAdapter, loss_scale: float) -> Inspector | None:
        """Collective. Copy the model as it is now. Returns what makes the step on the copy, and compares.

        The copy's turn comes second, so that whatever a model does only once is done by the real one.
        """
        if not self._is_due:
            return None
        self._is_due = False
        pulse.announce("a training step")
        with self._noting_a_skip():
            engine, self._budget = self._engine, self._free_bytes() * _SHARE_OF_MEMORY
            count = sum(shard.shape.numel() for shard in engine.shards)
            is_large = _BYTES_AN_ELEMENT * count > self._budget
            is_large |= engine.world.device.type == "cpu" and count > _MOST_ON_CPU
            self._skip_if(is_large and not self._config.check_first_step and f"that takes much memory; {_INSIST}")
            values = model_copy.gather_parameters(engine)
            with self._skipping_on_errors("the model or the task cannot be copied"):
                model, twin_task = model_copy.copy_with_task(engine, values, task, self._trainer)
            self._step = plain_step.PlainStep(model, twin_task, engine, parts, self._config.sync_batchnorm)
            self._copied = list(model.parameters())
            users_globals = model_copy.Globals(*engine.tree.modules(), task.inner)
            return partial(self._inspect, users_globals, loss_scale)
        return None

    def warn(self) -> None:
        """Print the warning, if the check has found a difference."""
        if self.outcome.get("status") == "differs":
            rule = "!" * 100
            self._console.say(f"{rule}\nwarning: {self.outcome['message']}\n{rule}")

    def state_dict(self) -> State:
        """The outcome, if there is one."""
        return State(info=self.outcome or None)

    def load_state_dict(self, saved: SavedState) -> None:
        """A run that has loaded a checkpoint is not a fresh one."""
        self._is_due = False
        self.outcome.clear()
        self.outcome.update(saved.info or {})
        self.warn()

    def _inspect(self, users_globals: model_copy.Globals, loss_scale: float, loss: float, gradients: Sharded) -> None:
        with self._noting_a_skip(), pulse.phase("check"):
            with self._engine.off_limits(), users_globals.kept():
                expected = self._plain_step(loss_scale)
            self._compare(expected, loss, gradients)
        while self._copied:  # the copy may have cycles, and the optimizer is about to need the memory
            parameter = self._copied.pop()
            parameter.grad, parameter.data = None, parameter.new_empty(0)

    def _plain_step(self, loss_scale: float) -> tuple[float, Sharded]:
        engine, step, self._step = self._engine, self._step, None
        assert step is not None
        # Without checkpointing, the real step has needed as much memory for activations as the copy's will.
        is_bounded = engine.recomputes_all_units and not self._config.check_first_step
        bound = _saving_at_most(self._budget) if is_bounded else nullcontext()
        with self._skipping_on_errors("the copy failed"), bound:
            step.backward(self._config.channels_last, loss_scale)
        self._skip_if(engine.config.compile and step.drew_random_numbers and "compiled code draws other random numbers")
        gradients = step.reduce()
        with self._skipping_on_errors("a hook failed on the copy"):
            step.run_hooks(gradients)
        step.agree_on_hooks(gradients)
        return step.loss, plain_step.own_parts(gradients, engine)

    def _compare(self, expected: tuple[float, Sharded], loss: float, gradients: Sharded) -> None:
        engine = self._engine
        is_inexact = engine.config.compile or (engine.precision.config.tf32 and engine.world.device.type == "cuda")
        tolerance = _TOLERANCE[engine.precision.name] * (5 if is_inexact else 1)
        difference = plain_step.compare((loss, gradients), expected, engine, tolerance)
        if difference is None:
            self.outcome.update(status="passed")
            return
        what = "gradients" if difference.parameter else "losses"
        message = (
            f"this run may not train what plain PyTorch would. At step 1, the {what} differ from those of an "
            f"unsharded copy: {difference.details}. Look for code that depends on the rank, or on state outside "
            "the model."
        )
        if engine.cure_for_difference:
            raise Refusal(message, engine.cure_for_difference)
        self.outcome.update(status="differs", parameter=difference.parameter, message=message)
        self.warn()

    def _free_bytes(self) -> float:
        world = self._engine.world
        if world.device.type == "cuda":
            return torch.cuda.mem_get_info(world.device)[0]
        return psutil.virtual_memory().available / world.local_size

    def _skip_if(self, reason: str | bool | None) -> None:
        """Collective. All ranks give up if any has a reason."""
        if reasons := list(filter(None, self._engine.world.poll("check the first step", reason or None))):
            raise _Skipped(reasons[0])

    @contextmanager
    def _noting_a_skip(self) -> Iterator[None]:
        try:
            yield
        except _Skipped as reason:
            self.outcome.update(status="skipped", message=str(reason))
            self._console.notes([f"the first step is not checked against an unsharded copy, as {reason}"])

    @contextmanager
    def _skipping_on_errors(self, what: str) -> Iterator[None]:
        """Collective. An error in the block ends the check on all ranks, but not the run."""
        reason = None
        try:
            yield
        except Exception as error:
            reason = f"{what}: {first_line(error)}"
        self._skip_if(reason)


class _Skipped(Exception):
    pass


def _saving_at_most(budget: float) -> torch.autograd.graph.saved_tensors_hooks:
    """A context that raises once autograd holds that many bytes."""
    held = 0

    class Saved:
        def __init__(self, tensor: Tensor) -> None:
            nonlocal held
            self.tensor, self.size = tensor.detach(), tensor.numel() * tensor.element_size()
            held += self.size
            if held > budget:
                raise HarnessError(f"its activations take much memory; {_INSIST}")

        def __del__(self) -> None:
            nonlocal held
            held -= self.size

    return torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor)
