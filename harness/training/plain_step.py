"""A step's loss and gradients in plain PyTorch, on an unsharded model, and how far an engine's are from them.

Each rank has such a model and runs one rank's micro-batches, from that rank's random state, so dropout masks and
BatchNorm's batch statistics are the engine's. Ranks 0 and 1 swap theirs, which shows code that depends on the rank.
"""

import pickle
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness import seeding
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import tree_map_only
from harness.data.loading.batches import MicroBatch, to_device
from harness.distributed.global_batch import Share
from harness.distributed.world import World
from harness.engines import gradient_hooks
from harness.engines.base import Engine
from harness.engines.plain_state import GENERATORS
from harness.engines.tree import model_of
from harness.optim.norms import Sharded, norms_by_name
from harness.pulse import heartbeat
from harness.tasks.task import TaskAdapter, zero_if_empty
from harness.training.passes import Passes


class Difference(NamedTuple):
    """Where an engine's step first differs from the plain one."""

    parameter: str | None  # None if only the loss does
    details: str


class PlainStep:
    """Collective. Call its methods in their order. None touches the engine or leaves the generators changed."""

    def __init__(
        self,
        model: nn.Module,
        task: TaskAdapter,
        engine: Engine,
        parts: list[MicroBatch],
        syncs: bool,
        alone: bool = False,
    ) -> None:
        """`model` may be a Tree. `syncs` is `trainer.sync_batchnorm`. Run `alone`, `parts` is the whole batch."""
        self._passes, self._is_alone = Passes(model, engine.world, syncs), alone
        self.share = Share()  # of the last micro-batch
        self._model, self._task, self._engine, self._world = model, task, engine, engine.world
        self._random_state, self._parts = seeding.capture(self._world.device), deep_copy(parts, {})
        self._runs_first_share = 0  # the rank that does
        # A generator that the user's code holds may be seeded by rank, and cannot be swapped along.
        holders = (*model.modules(), task.inner)
        values = (it for holder in holders for it in getattr(holder, "__dict__", {}).values())
        if not alone and not any(isinstance(it, GENERATORS) for it in values):
            self._swap_shares()
        counts = [task.count(data, len(indices)) if indices else 0 for data, indices in self._parts]
        self._counts = counts
        self._total = (sum(counts) if alone else self._world.all_reduce_sum([sum(counts)])[0]) or 1
        self._arrivals: dict[str, Any] = {}  # the parameters with hooks, in the order of their gradients
        self.loss = 0.0
        self.drew_random_numbers = False

    def backward(self, channels_last: bool, scale: float, autocasts: bool = True) -> None:
        """Run this rank's share. `scale` is the loss scale of fp16."""
        device, parameters = self._world.device, list(self._model.parameters())
        sums: dict[Tensor, Tensor] = {}
        scale *= (
            self._world.size if self._engine.precision.name == "fp16" and autocasts else 1
        )  # as the engine's, to round alike
        for name, parameter in self._model.named_parameters():
            if gradient_hooks.has_hooks(parameter):
                gradient_hooks.on_gradient(parameter, partial(self._arrive, name))
        with seeding.preserved(device):
            seeding.restore(self._random_state, device)
            for (data, indices), count in zip(self._parts, self._counts, strict=True):
                batch = to_device(data, device, channels_last)
                self.share = Share(not indices, int(self._is_alone), is_swapped=bool(self._runs_first_share))
                with self._passes.running(self.share, self._task, watches=True):
                    with self._engine.precision.autocast() if autocasts else nullcontext():
                        loss = zero_if_empty(self._task.loss(model_of(self._model), batch), count)
                    weight = count / self._total * scale
                    _add_gradients(sums, parameters, weight if indices else None)  # of a backward inside the loss
                    with gradient_hooks.silenced(parameters):
                        if loss.requires_grad:
                            (loss * weight).backward()
                _add_gradients(sums, parameters, 1.0 if indices else None)
                self.loss += loss.item() * count / self._total
                heartbeat()
            start, self._random_state = self._random_state, seeding.capture(device)
        self.drew_random_numbers = not all(map(torch.equal, start.values(), self._random_state.values()))
        self._sums = {parameter: total / scale for parameter, total in sums.items()}

    def reduce(self) -> dict[str, Tensor]:
        """Collective. The whole batch's gradients, before the parameters' hooks. Unused parameters have none."""
        named = dict(self._model.named_parameters())
        if self._is_alone:
            return {name: self._sums[it] for name, it in named.items() if it in self._sums}
        self.loss, *users = self._world.all_reduce_sum([self.loss, *(it in self._sums for it in named.values())])
        gradients = {}
        for name, parameter in (item for item, used in zip(named.items(), users, strict=True) if used):
            total = self._sums.pop(parameter, None)
            gradients[name] = (
                torch.zeros(parameter.shape, device=parameter.device) if total is None else total.contiguous()
            )
            self._world.all_reduce_(gradients[name])
        return gradients

    def run_hooks(self, gradients: dict[str, Tensor]) -> None:
        """Pass them through the parameters' hooks, by a backward from each parameter."""
        named = {name: it for name, it in self._model.named_parameters() if gradient_hooks.has_hooks(it)}
        with seeding.preserved(self._world.device):
            seeding.restore(self._random_state, self._world.device)
            for name in (name for name in self._arrivals | named if name in gradients and name in named):
                parameter, requires_grad = named[name], named[name].requires_grad
                parameter.data = parameter.data.float()
                parameter.requires_grad_(True).backward(gradients[name])
                gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
                parameter.requires_grad_(requires_grad).grad = None

    def agree_on_hooks(self, gradients: dict[str, Tensor]) -> None:
        """Collective. All take the results of one rank, as on the engine, since a hook may be random."""
        hooked = [name for name, it in self._model.named_parameters() if gradient_hooks.has_hooks(it)]
        for name in (name for name in self._world.broadcast(hooked, self._runs_first_share) if name in gradients):
            dist.broadcast(gradients[name], self._runs_first_share)

    def _arrive(self, name: str, _parameter: Tensor) -> None:
        self._arrivals.setdefault(name)

    def _swap_shares(self) -> None:
        world = self._world
        if world.size == 1:
            return
        try:
            own = (
                pickle.dumps((self._random_state, tree_map_only(Tensor, Tensor.cpu, self._parts)))
                if world.rank < 2
                else None
            )
        except (pickle.PicklingError, AttributeError, TypeError):
            own = None
        first, second = world.broadcast(own, 0), world.broadcast(own, 1)
        if first and second:
            self._runs_first_share = 1
            if world.rank < 2:
                self._random_state, self._parts = pickle.loads(first if world.rank else second)


def _add_gradients(sums: dict[Tensor, Tensor], parameters: list[Any], weight: float | None) -> None:
    for parameter in (parameter for parameter in parameters if parameter.grad is not None):
        if weight is not None:
            sums[parameter] = sums.get(parameter, 0) + parameter.grad.detach().float() * weight
        parameter.grad = None


def own_parts(gradients: dict[str, Tensor], engine: Engine) -> Sharded:
    """Copies of this rank's regions of whole gradients."""
    shards = (shard for shard in engine.shards if shard.name in gradients)
    return [(it, it.region.take(gradients[it.name]).to(it.values.device)) for it in shards]


def compare(
    actual: tuple[float, Sharded], expected: tuple[float, Sharded], engine: Engine, tolerance: float
) -> Difference | None:
    """Collective. Each is a loss with this rank's gradients. Those that overflowed in fp16 are not compared."""
    world: World = engine.world
    ours, plain = ({shard.name: tensor for shard, tensor in it[1]} for it in (actual, expected))
    gaps = [
        (it, ours.get(it.name, 0) - plain.get(it.name, 0))
        for it in engine.shards
        if it.name in ours or it.name in plain
    ]
    gap_norms, norms = (norms_by_name(it, engine.shards, world) for it in (gaps, expected[1]))  # type: ignore[arg-type]
    # A gradient that is tiny beside the others may be nothing but rounding, as a bias's before BatchNorm is.
    floor = 0.01 * sum(norm**2 for norm in norms.values() if np.isfinite(norm)) ** 0.5
    may_overflow = engine.precision.name == "fp16"
    for name, gap in gap_norms.items():
        if (
            np.isfinite(norms[name])
            and not gap <= tolerance * (norms[name] + floor)
            and (np.isfinite(gap) or not may_overflow)
        ):
            return Difference(name, f"{name}, by {gap:.3g} in a norm of {norms[name]:.3g}")
    if np.isfinite(expected[0]) and not abs(actual[0] - expected[0]) <= tolerance * max(abs(expected[0]), 0.01):
        return Difference(None, f"{actual[0]:.6g} against {expected[0]:.6g}")
    return None
