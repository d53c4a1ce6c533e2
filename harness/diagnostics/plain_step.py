"""Computes a step's loss and gradients in plain PyTorch on an unsharded model, and compares them with an engine's.

`first_step.py` and `harness verify` both use this module. Each rank has an unsharded model, on which it runs the
micro-batches of one rank, starting from that rank's random state. So dropout masks and BatchNorm's batch statistics
equal the engine's. Ranks 0 and 1 run each other's micro-batches, which exposes code that depends on the rank. The other
ranks run their own micro-batches.
"""

import math
import pickle
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness import seeding
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import tree_map_only
from harness.data.loading.batches import MicroBatch, to_device
from harness.distributed.global_batch import MicroBatchContext
from harness.engines import gradient_hooks
from harness.engines.base import Engine
from harness.engines.python_state import generators_of
from harness.engines.tree import model_of
from harness.liveness import heartbeat
from harness.optim.norms import ShardedTensors, norms_by_name
from harness.tasks.passes import PassRunner
from harness.tasks.task import TaskAdapter, zero_if_empty


class Difference(NamedTuple):
    """Where an engine's step first differs from the plain step.

    Attributes:
        quantities: What differs: "gradients", or "losses" if the gradients agree.
        details: A phrase for the user with the numbers, and with the first parameter whose gradient differs.
    """

    quantities: str
    details: str


class PlainStep:
    """Collective. One step on an unsharded model.

    Call `backward`, `reduce`, `run_hooks` and `broadcast_hook_results` in turn.

    No method touches the engine or leaves the random generators changed.

    Args:
        model: The unsharded model, or a ModuleTree of it and the task's modules.
        task: The task that belongs to `model`.
        engine: The engine whose ranks and precision the step uses.
        parts: This rank's micro-batches.
        syncs_batchnorm: Whether BatchNorm is synchronised.

    Attributes:
        loss: This rank's part of the loss after `backward`, and the whole batch's loss after `reduce`.
        drew_random_numbers: Whether `backward` has used a global random generator on this rank.
    """

    def __init__(
        self, model: nn.Module, task: TaskAdapter, engine: Engine, parts: list[MicroBatch], syncs_batchnorm: bool
    ) -> None:
        self._model, self._task, self._precision, self._world = model, task, engine.precision, engine.world
        self._passes = PassRunner(model, self._world, syncs_batchnorm)
        self._random_state = seeding.capture(self._world.device)
        self._parts = deep_copy(parts, {})
        self._counts = [task.count(data, len(indices)) if indices else 0 for data, indices in self._parts]
        self._is_swapped = False
        # Ranks 0 and 1 do not swap their micro-batches if the user's code holds a random generator of its own. That
        # generator may be seeded by rank, and would not move with the micro-batches. Under tensor or context
        # parallelism (`peers` > 1) a swap is pointless, since both ranks have the same micro-batches.
        may_swap = self._world.size > 1 and self._world.peers == 1
        if may_swap and not (task.depends_on_split or generators_of([*model.modules(), task.inner])):
            self._swap_micro_batches()
        self._total_count = self._world.all_reduce_sum([sum(self._counts)])[0] or 1
        self._sums: dict[Tensor, Tensor] = {}  # each parameter's gradient in fp32, summed over the micro-batches
        self._arrivals: list[str] = []  # the hooked parameters' names, in the order in which their gradients arrived
        self.loss = 0.0
        self.drew_random_numbers = False

    def backward(self, channels_last: bool, scale: float) -> None:
        """Run the forward and backward of this rank's micro-batches, without the user's hooks on parameters.

        Args:
            channels_last: Whether to put image batches into that memory format.
            scale: The loss scale of fp16.
        """
        device, parameters = self._world.device, list(self._model.parameters())
        if self._precision.name == "fp16":
            scale *= self._world.data_size  # as the real step does, so that both steps round alike
        for name, parameter in self._hooked().items():
            gradient_hooks.set_harness_hook(parameter, lambda _, name=name: self._arrivals.append(name))  # type: ignore[misc]
        with seeding.preserved(device):
            seeding.restore(self._random_state, device)
            for (data, indices), count in zip(self._parts, self._counts, strict=True):
                batch = to_device(data, device, channels_last)
                context = MicroBatchContext(is_padding=not indices, is_swapped=self._is_swapped)
                weight = count / self._total_count * scale
                with self._passes.running(context, self._task, watches=True):
                    with self._precision.autocast():
                        loss = zero_if_empty(self._task.loss(model_of(self._model), batch), count)
                    self._collect(parameters, weight, context.is_padding)  # from any backward inside the loss
                    with gradient_hooks.silenced(parameters):
                        if loss.requires_grad:
                            (loss * weight).backward()
                self._collect(parameters, 1.0, context.is_padding)
                self.loss += loss.item() * count / self._total_count
                heartbeat()
            start, self._random_state = self._random_state, seeding.capture(device)
        self.drew_random_numbers = not all(map(torch.equal, start.values(), self._random_state.values()))
        self._sums = {parameter: total / scale for parameter, total in self._sums.items()}

    def reduce(self) -> dict[str, Tensor]:
        """Collective. Return the whole batch's gradients by name, before any hooks. Unused parameters have none."""
        named = dict(self._model.named_parameters())
        is_used = [parameter in self._sums for parameter in named.values()]
        self.loss, *user_counts = self._world.all_reduce_sum([self.loss, *is_used])
        gradients = {}
        for (name, parameter), user_count in zip(named.items(), user_counts, strict=True):
            if user_count:
                total = self._sums.pop(parameter, None)
                if total is None:
                    total = torch.zeros(parameter.shape, device=parameter.device)
                gradients[name] = total.contiguous()
                self._world.all_reduce_(gradients[name])
        return gradients

    def run_hooks(self, gradients: dict[str, Tensor]) -> None:
        """Replace each of `gradients` with what the user's hooks on its parameter make of it.

        The hooks are triggered by calling `parameter.backward(gradient)`.
        """
        hooked = self._hooked()
        with seeding.preserved(self._world.device):
            seeding.restore(self._random_state, self._world.device)
            for name in dict.fromkeys([*self._arrivals, *hooked]):
                if name not in gradients or name not in hooked:
                    continue
                parameter = hooked[name]
                requires_grad = parameter.requires_grad
                parameter.data = parameter.data.float()
                parameter.requires_grad_(True).backward(gradients[name])
                gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
                parameter.requires_grad_(requires_grad).grad = None

    def broadcast_hook_results(self, gradients: dict[str, Tensor]) -> None:
        """Collective. Give all ranks one rank's values of the `gradients` that went through a hook.

        The engine does the same, since a hook may draw random numbers.
        """
        source = 1 if self._is_swapped else 0  # the rank that has run rank 0's micro-batches
        for name in self._world.broadcast(list(self._hooked()), source):
            if name in gradients:
                dist.broadcast(gradients[name], source)

    def _hooked(self) -> dict[str, nn.Parameter]:
        """Return the parameters on which the user's code has put hooks so far, by name."""
        return {name: param for name, param in self._model.named_parameters() if gradient_hooks.has_hooks(param)}

    def _collect(self, parameters: list[Any], weight: float, is_padding: bool) -> None:
        """Remove the parameters' gradients, and add them to the sums with a `weight` unless they come from padding."""
        for parameter in parameters:
            if parameter.grad is not None and not is_padding:
                self._sums[parameter] = self._sums.get(parameter, 0) + parameter.grad.detach().float() * weight
            parameter.grad = None

    def _swap_micro_batches(self) -> None:
        """Collective. Exchange the micro-batches and random states of ranks 0 and 1, if both can be pickled."""
        world, pickled = self._world, None
        if world.rank < 2:
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                parts = tree_map_only(Tensor, Tensor.cpu, self._parts)
                pickled = pickle.dumps((self._random_state, parts, self._counts))
        first, second = world.broadcast(pickled, 0), world.broadcast(pickled, 1)
        if first and second:
            self._is_swapped = True
            if world.rank < 2:
                self._random_state, self._parts, self._counts = pickle.loads(first if world.rank else second)


def local_shards(gradients: dict[str, Tensor], engine: Engine) -> ShardedTensors:
    """Return copies of the regions of the whole `gradients` that this rank holds on the `engine`."""
    shards = (shard for shard in engine.shards if shard.name in gradients and shard.param.index not in engine.idle)
    return [(shard, shard.region.take(gradients[shard.name]).to(shard.values.device)) for shard in shards]


def compare(
    actual: tuple[float, ShardedTensors], expected: tuple[float, ShardedTensors], engine: Engine, tolerance: float
) -> Difference | None:
    """Collective. Return the first difference between two steps, or None if they agree.

    A value that is not finite in the plain step is not compared, and nor is a gradient that overflowed in fp16.

    Args:
        actual: The engine's loss, and this rank's shards of its gradients.
        expected: The plain step's loss, and this rank's shards of its gradients.
        engine: The engine that the shards belong to.
        tolerance: The largest relative difference that counts as rounding.
    """
    (loss, gradients), (plain_loss, plain_gradients) = actual, expected
    by_name: dict[str, Any] = {shard.name: gradient for shard, gradient in gradients}
    for shard, gradient in plain_gradients:
        by_name[shard.name] = by_name.get(shard.name, 0) - gradient
    differences = [(shard, by_name[shard.name]) for shard in engine.shards if shard.name in by_name]
    gaps = norms_by_name(differences, engine.shards, engine.world)
    norms = norms_by_name(plain_gradients, engine.shards, engine.world)
    # A gradient that is tiny beside the others may be nothing but rounding, like that of a bias before BatchNorm.
    floor = 0.01 * sum(norm**2 for norm in norms.values() if math.isfinite(norm)) ** 0.5
    for name, gap in gaps.items():
        has_overflowed = engine.precision.name == "fp16" and not math.isfinite(gap)
        is_close = gap <= tolerance * (norms[name] + floor)  # false for a NaN
        if math.isfinite(norms[name]) and not (is_close or has_overflowed):
            return Difference("gradients", f"{name}, by {gap:.3g} in a norm of {norms[name]:.3g}")
    if math.isfinite(plain_loss) and not abs(loss - plain_loss) <= tolerance * max(abs(plain_loss), 0.01):
        return Difference("losses", f"{loss:.6g} against {plain_loss:.6g}")
    return None
