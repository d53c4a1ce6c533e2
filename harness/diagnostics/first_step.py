"""Repeats a run's first step in plain PyTorch on an unsharded copy of the model, and compares the results.

Running the copy has no effect on the original. If the copy does not fit into memory easily, or cannot be made or run,
the check is skipped and the run goes on.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from harness import liveness
from harness.compat.autograd_names import copy_on_write
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import MicroBatch
from harness.diagnostics import plain_step
from harness.diagnostics.trial import Inconclusive
from harness.engines import python_state, unsharded
from harness.engines.base import Engine
from harness.errors import HarnessError, first_line
from harness.optim.norms import ShardedTensors
from harness.tasks.task import TaskAdapter

_TOLERANCE = {"fp32": 2e-3, "fp16": 3e-2, "bf16": 1.5e-1, "float8": 3e-1}  # relative, for the loss and each gradient
_INSIST = "set trainer.check_first_step=true to insist"
_BYTES_PER_ELEMENT = 12  # the copy has a weight, its gradient, and the gradients' sum over micro-batches
_MEMORY_FRACTION = 1 / 8  # the share of the free memory that the copy may take
_MAX_ELEMENTS_ON_CPU = 50_000_000  # CPU ranks shard only to save memory, so a large copy would defeat their purpose


class UnshardedStep:
    """Collective. Copies the model and the task as they are before the first step.

    Args:
        engine: The engine that will make the real step.
        config: The `trainer` section.
        parts: This rank's micro-batches.
        task: The task of the step.
        syncs_batchnorm: Whether BatchNorm is synchronised.

    Raises:
        Inconclusive: On some rank the copy would take too much memory, or cannot be made.
    """

    def __init__(
        self, engine: Engine, config: TrainerConfig, parts: list[MicroBatch], task: TaskAdapter, syncs_batchnorm: bool
    ) -> None:
        liveness.announce("a training step")
        self._engine, self._config, self._task = engine, config, task
        world = engine.world
        max_elements = _MAX_ELEMENTS_ON_CPU if world.device.type == "cpu" else float("inf")
        self._budget = unsharded.free_bytes(world) * _MEMORY_FRACTION
        elements = sum(shard.shape.numel() for shard in engine.shards)
        is_large = elements > min(self._budget / _BYTES_PER_ELEMENT, max_elements)
        self._give_up_if(is_large and not config.check_first_step, f"that takes much memory; {_INSIST}")
        values = unsharded.gather_parameters(engine)
        # `compare` may need two attempts. The two copies share their memory until either is written to.
        with self._giving_up_on_errors("the model or the task cannot be copied"):
            copies = [_copy_model_and_task(engine, values, task) for _ in range(2)]
        self._steps = [
            plain_step.PlainStep(model, task_copy, engine, parts, syncs_batchnorm) for model, task_copy in copies
        ]
        self._copied_parameters = [parameter for model, _ in copies for parameter in model.parameters()]
        self._earlier_globals = python_state.remember(task.inner, engine.tree)

    def compare(self, loss_scale: float, loss: float, gradients: ShardedTensors) -> str | None:
        """Collective. Make the step on the copy, compare it with the engine's step, and free the copy.

        The engine's step may have changed the user's global variables, so there are up to two attempts. The first keeps
        the changed values, so that the copy does not repeat a one-time action that a global flag guards. If the results
        differ, a second copy runs with the values from before the engine's step, since the loss may depend on them.

        Args:
            loss_scale: The loss scale of fp16.
            loss: The engine's loss.
            gradients: This rank's shards of the engine's unscaled gradients.

        Returns:
            A clause that describes the difference, or None if the two steps agree.

        Raises:
            Inconclusive: The copy fails on some rank, or cannot reproduce the engine's random numbers.
        """
        try:
            if not self._difference(loss_scale, loss, gradients):
                return None
            with python_state.remember(self._task.inner, self._engine.tree):
                self._earlier_globals.close()  # gives the variables their values from before the real step
                return self._difference(loss_scale, loss, gradients)
        finally:
            # Free the copies' tensors now. Reference cycles may keep them alive, and the optimizer needs the memory.
            self._steps.clear()
            for parameter in self._copied_parameters:
                parameter.grad = None
                parameter.data = parameter.new_empty(0)

    def _difference(self, loss_scale: float, loss: float, gradients: ShardedTensors) -> str | None:
        """Collective. Make one attempt for `compare`, and leave the user's global variables unchanged."""
        engine = self._engine
        restoring_globals = python_state.remember(self._task.inner, engine.tree)
        with restoring_globals, liveness.phase("check"), engine.forbid_param_access():
            expected = self._run_copy(loss_scale)
        is_inexact = engine.config.compile or engine.precision.uses_tf32
        tolerance = _TOLERANCE[engine.precision.name] * (5 if is_inexact else 1)
        if difference := plain_step.compare((loss, gradients), expected, engine, tolerance):
            return f"the {difference.quantities} differ from those of an unsharded copy: {difference.details}"
        return None

    def _run_copy(self, loss_scale: float) -> tuple[float, ShardedTensors]:
        """Collective. Make the step on an unused copy, and return its loss and this rank's shards of its gradients."""
        engine, step = self._engine, self._steps.pop()
        # The copy does no activation checkpointing. So if the real step used checkpointing, the copy's activations may
        # not fit into memory, and their size is limited. A real step without checkpointing has shown that they fit.
        is_bounded = engine.recomputes_all_units and not self._config.check_first_step
        with (
            self._giving_up_on_errors("the copy failed"),
            _saving_at_most(self._budget) if is_bounded else nullcontext(),
        ):
            step.backward(self._config.channels_last, loss_scale)
        self._give_up_if(engine.config.compile and step.drew_random_numbers, "compiled code draws other random numbers")
        self._give_up_if(engine.world.peers > 1 and step.drew_random_numbers, "split layers draw other random numbers")
        gradients = step.reduce()
        with self._giving_up_on_errors("a hook failed on the copy"):
            step.run_hooks(gradients)
        step.broadcast_hook_results(gradients)
        return step.loss, plain_step.local_shards(gradients, engine)

    def _give_up_if(self, condition: bool, reason: str) -> None:
        """Collective. Raise Inconclusive on all ranks if the condition holds on any."""
        for given_reason in self._engine.world.negotiate("check the first step", reason if condition else None):
            if given_reason:
                raise Inconclusive(given_reason)

    @contextmanager
    def _giving_up_on_errors(self, what: str) -> Iterator[None]:
        """Collective. Turn an error inside the block, on any rank, into Inconclusive on all ranks."""
        reason = ""
        try:
            yield
        except Exception as error:
            reason = f"{what}: {first_line(error)}"
        self._give_up_if(bool(reason), reason)


def _copy_model_and_task(engine: Engine, values: list[Tensor], task: TaskAdapter) -> tuple[nn.Module, TaskAdapter]:
    """Copy the model and the task, with these parameter `values`, and without checkpointing or compilation."""
    memo: dict[int, Any] = {id(buffer): copy_on_write(buffer.detach()) for buffer in engine.tree.buffers()}
    memo |= task.frozen_params_memo()
    model, task = engine.plain_copy(list(map(copy_on_write, values)), task, memo)
    for unit in engine.layout.units:
        memo.get(id(unit.module), model).register_forward_hook(lambda *_: liveness.heartbeat())
    return model, task


def _saving_at_most(budget: float) -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context that raises an error once the tensors that autograd has saved exceed `budget` bytes."""
    held = 0

    class Saved:
        def __init__(self, tensor: Tensor) -> None:
            nonlocal held
            self.tensor = tensor.detach()
            self.size = tensor.numel() * tensor.element_size()
            held += self.size
            if held > budget:
                raise HarnessError(f"its activations take much memory; {_INSIST}")

        def __del__(self) -> None:
            nonlocal held
            held -= self.size

    return torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor)
