"""A run's optimizers as one: their groups, a step of them all, and their entry in the register of saved state."""

import hashlib
import itertools
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.dcp import SaveItem, SaveObject
from harness.checkpoint.register import SavedState, State
from harness.compat.torch_names import foreach_copy_, foreach_mul_, tree_leaves
from harness.engines.base import Engine
from harness.engines.shards import Shard
from harness.errors import Refusal, first_line, listing
from harness.optim import saving
from harness.optim.groups import Grouping, OptimizerPlan, as_tag
from harness.optim.local import LocalOptimizer
from harness.optim.norms import Sharded
from harness.optim.owners import Exchange, Owners

Settings = dict[str, Any]
_TRAINING_WEIGHTS = "optimizer.training_weights."


@dataclass(eq=False)
class LiveGroup:
    """One group of one optimizer."""

    optimizer: LocalOptimizer
    number: int
    label: str
    configured: Settings  # as it was built

    @property
    def settings(self) -> Settings:
        """The optimizer's own dict. Between steps it has none of the schedule's changes."""
        return self.optimizer.inner.param_groups[self.number]

    @property
    def names(self) -> list[str]:
        """The names of its parameters."""
        return [name for name in map(self.optimizer.common.packer.name_of, self.settings["params"]) if name]


class ShardOptimizer:
    """Collective. `declared` is `trainer.optimizer_kind`, and `saves` says that the run will write checkpoints."""

    def __init__(self, grouping: Grouping, engine: Engine, declared: str, seed: int, saves: bool) -> None:
        self.grouping, self._engine, self._saves = grouping, engine, saves
        self.owners, self.is_main = Owners(engine.world.size), engine.world.is_main
        exchange = cache(partial(Exchange, engine.shards, engine.world))
        self._make = partial(
            LocalOptimizer, engine=engine, owners=self.owners, exchange=exchange, declared=declared, seed=seed
        )
        self._optimizers: dict[OptimizerPlan, LocalOptimizer] = {}
        self._groups: dict[tuple[int, int], LiveGroup] = {}
        self._attached: list[Tensor | None] = []
        self._last_changes: dict[LiveGroup, Settings] = {}
        self._training_weights: Sharded | None = None  # inside `evaluating`
        self._has_stepped = False
        self.gradients: Sharded = []  # flat, between `attach` and `zero_grad`
        self.take_in_thawed()
        self.notes = [*grouping.notes, *self._notes(declared)]

    @property
    def optimizers(self) -> list[LocalOptimizer]:
        """Those that have anything to train, the run's own first."""
        return [self._optimizers[plan] for plan in self.grouping.plans if plan in self._optimizers]

    @property
    def groups(self) -> list[LiveGroup]:
        """All optimizers' groups, with any that the user's code has added since."""
        places = [(it, number) for it in self.optimizers for number in range(len(it.inner.param_groups))]
        if new := [(it, number) for it, number in places if (id(it), number) not in self._groups]:
            self._take_groups(new)
        return [self._groups[id(it), number] for it, number in places]

    @property
    def is_fused_adam(self) -> bool:
        """Whether every optimizer can skip a bad step by itself, on the device."""
        waiting = len(self.optimizers) < sum(any(group.params for group in it.groups) for it in self.grouping.plans)
        return not waiting and all(optimizer.is_fused_adam for optimizer in self.optimizers)

    def take_in_thawed(self) -> None:
        """Collective. Add the parameters that have begun to train."""
        for plan in self.grouping.plans:
            if plan in self._optimizers:
                if self._optimizers[plan].take_in_thawed():
                    self._groups = {key: it for key, it in self._groups.items() if it.optimizer.plan is not plan}
            elif any(group.trainable for group in plan.groups):
                self._optimizers[plan] = optimizer = self._make(plan)
                self._take_groups([(optimizer, number) for number in range(len(optimizer.inner.param_groups))])
                if optimizer.has_modes:
                    optimizer.set_mode("train")
        self._trainable = [shard for shard in self._engine.shards if shard.param.trainable and shard.values.numel()]

    def attach(self, gradients: list[Tensor | None]) -> None:
        """Take a step's flat gradients: one for each of the engine's shards, or None on all ranks if it has none."""
        self._attached = gradients
        self.gradients = [
            (it, gradient) for it in self._trainable if (gradient := gradients[it.param.index]) is not None
        ]

    def scale_gradients(self, factor: Tensor | float) -> None:
        """Multiply the attached gradients in place."""
        if self.gradients:
            factor = factor.to(self.gradients[0][1].device) if isinstance(factor, Tensor) else factor
            foreach_mul_([gradient for _, gradient in self.gradients], factor)

    def for_scaler(self) -> Any:
        """The attached gradients, in the form of an optimizer for a GradScaler to unscale."""
        carriers = [shard.values.detach() for shard, _ in self.gradients]
        for carrier, (_, gradient) in zip(carriers, self.gradients, strict=True):
            carrier.grad = gradient
        return SimpleNamespace(param_groups=[{"params": carriers}])

    def step(self, changes: dict[LiveGroup, Settings], number: int, is_bad: Tensor | None = None) -> None:
        """Collective. Update the weights, with the schedule's `changes` in force. Fused Adam skips if it `is_bad`."""
        self._last_changes = changes
        before = {group: {key: group.settings.get(key) for key in change} for group, change in changes.items()}
        for group, change in changes.items():
            group.settings.update(change)
        try:
            for optimizer in sorted(self.optimizers, key=lambda it: not it.is_checked):  # those that may refuse, first
                if is_bad is not None:
                    optimizer.inner.found_inf = is_bad
                with self._explaining_failure(optimizer):
                    optimizer.step(self._attached, number)
        finally:
            for group, change in changes.items():
                _take_back(group.settings, change, before[group])
        for optimizer in self.optimizers if self._saves and not self._has_stepped else ():
            saving.require_savable(optimizer)
        self._has_stepped = True

    def zero_grad(self) -> None:
        """Drop the attached gradients."""
        self._attached, self.gradients = [], []

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Collective. Between the optimizers' `eval()` and `train()`. Afterwards the weights are as they were."""
        optimizers = [it for it in self.optimizers if it.has_modes]
        if not optimizers or self._training_weights is not None:
            yield
            return
        self._engine.release()
        self._training_weights = held = [(shard, shard.values.clone()) for shard in self._shards_of(optimizers)]
        for optimizer in optimizers:
            optimizer.set_mode("eval")
        try:
            yield
        finally:
            self._training_weights = None
            self._engine.release()
            for optimizer in optimizers:
                optimizer.set_mode("train")
            foreach_copy_([shard.values for shard, _ in held], [it for _, it in held])  # there and back would round

    def resume_training(self) -> None:
        """Collective. Call `train()`, for state that may have been saved after `eval()`."""
        self._engine.release()
        for optimizer in (it for it in self.optimizers if it.has_modes):
            optimizer.set_mode("train")

    def state_dict(self) -> State:
        """Collective. This rank's part of the state, by parameter name."""
        items, info = saving.collect(self.optimizers, self._placement(), self._engine.world)
        weights = (
            SaveItem.of_shard(_TRAINING_WEIGHTS + it.name, it, held) for it, held in self._training_weights or ()
        )
        return State(itertools.chain(items, weights, self._plain_groups() if self.is_main else ()), info)

    def load_state_dict(self, saved: SavedState) -> None:
        """Collective. Replace all state with the checkpoint's. The model has its weights by now."""
        self.load_state(saved)
        for shard in (it for it in self._engine.shards if _TRAINING_WEIGHTS + it.name in saved.tensors.shapes):
            saved.tensors.read_region(_TRAINING_WEIGHTS + shard.name, shard.region, shard.values)

    def load_state(self, saved: SavedState) -> None:
        """Collective. The same, but without the weights that the optimizers had between `train()` and `eval()`."""
        saving.load(self.optimizers, saved, self._placement(), self._engine.world)
        self.resume_training()

    def _shards_of(self, optimizers: list[LocalOptimizer]) -> list[Shard]:
        return [shard for optimizer in optimizers for shard, _ in (*optimizer.direct, *optimizer.moved)]

    def _placement(self) -> str:
        engine = self._engine
        layout = (engine.describe(), engine.world.size, engine.group_size, sorted(self.owners.of.items()))
        return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]

    def _take_groups(self, places: list[tuple[LocalOptimizer, int]]) -> None:
        """Groups share a label only if they start with the same rate."""
        labels = {it.name: group.label for plan in self.grouping.plans for group in plan.groups for it in group.params}
        rates = {group.label: group.configured.get("lr") for group in self._groups.values()}
        for optimizer, number in places:
            self._groups[id(optimizer), number] = group = LiveGroup(optimizer, number, "", {})
            group.configured = optimizer.common.first_settings(number)
            name, common = group.settings.get("name"), Counter(labels[it] for it in group.names).most_common(1)
            group.label = (as_tag(name) if isinstance(name, str) else "") or (common[0][0] if common else "default")
            if rates.setdefault(group.label, group.configured.get("lr")) != group.configured.get("lr"):
                group.label = f"group_{len(self._groups) - 1}"

    def _notes(self, declared: str) -> Iterator[str]:
        for optimizer in self.optimizers:
            if left_out := sorted(optimizer.parameters.keys() - optimizer.builder.holders(optimizer.inner).keys()):
                yield f"the optimizer's function has left out {listing(left_out, 4)}, which it therefore does not train"
            if any("initial_lr" in group for group in optimizer.inner.param_groups):
                yield (
                    "the optimizer has a scheduler of its own, which your code must step and save. Passed as "
                    "scheduler=..., the harness does both"
                )
        if declared != "auto" and all(optimizer.is_known for optimizer in self.optimizers):
            yield f"trainer.optimizer_kind has no effect: the harness knows {self.optimizers[0].name}"

    @contextmanager
    def _explaining_failure(self, optimizer: LocalOptimizer) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError, KeyError) as error:
            if self._has_stepped or isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise Refusal(
                f"{optimizer.name} fails in its first step, at {place.filename}:{place.lineno}: {first_line(error)}",
                "If it has loaded state, use the switches that it was saved with." * isinstance(error, KeyError),
            ) from None

    def _plain_groups(self) -> Iterator[SaveObject]:
        """The groups as torch's `get_state_dict` has them, without which `dcp.load` refuses an optimizer."""
        for number, group in enumerate(self.groups):
            settings = {"initial_lr": group.configured.get("lr")} | group.settings | self._last_changes.get(group, {})
            settings |= {"params": group.names, "param_names": group.names}
            for key, value in (settings | ({"fused": None} if group.optimizer.chose_fused else {})).items():
                if all(isinstance(leaf, bool | int | float | str | None) for leaf in tree_leaves(value)):
                    yield SaveObject(f"optimizer.param_groups.{number}.{key}", value)


def _take_back(settings: Settings, change: Settings, before: Settings) -> None:
    """Undo the schedule's changes. If the optimizer has moved its rate in the step, it stays moved in proportion."""
    for key, value in change.items():
        if settings[key] is value:
            settings[key] = before[key]
        elif key == "lr":
            settings[key] = settings[key] * before[key] / value if value else before[key]
