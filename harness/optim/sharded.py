"""Presents all of a run's optimizers as one object, which the training step calls and the state registry saves.

A run has several optimizers if items of `param_groups` name their own, if AdamW assists `torch.optim.Muon`, or if the
task has phases. Each optimizer is run by a `LocalOptimizer`. In one update the training step calls `attach`, perhaps
`scale_gradients`, then `step` and `zero_grad`.
"""

import hashlib
import itertools
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.format.dcp import SaveItem, SaveObject
from harness.checkpoint.state_registry import SavedState, State
from harness.compat.torch_names import foreach_copy_, foreach_mul_, tree_leaves
from harness.engines.base import Engine
from harness.errors import Refusal, first_line, listing
from harness.optim import saving
from harness.optim.closures import Closure
from harness.optim.groups import Grouping, OptimizerPlan, as_tag
from harness.optim.local import LocalOptimizer
from harness.optim.norms import ShardedTensors
from harness.optim.owners import Owners

Settings = dict[str, Any]  # entries of a parameter group, such as `lr`
_TRAINING_WEIGHTS = "optimizer.training_weights."


@dataclass(eq=False)
class LiveGroup:
    """A handle on one parameter group of a built optimizer.

    Attributes:
        optimizer: The optimizer that has the group.
        number: The group's position in that optimizer's `param_groups`.
        label: The name under which the group's learning rate is logged.
        configured: The settings that the group was built with.
    """

    optimizer: LocalOptimizer
    number: int
    label: str
    configured: Settings

    @property
    def settings(self) -> Settings:
        """The group's dict in the optimizer. The schedule's changes are in the dict only during a step."""
        return self.optimizer.inner.param_groups[self.number]

    @property
    def names(self) -> list[str]:
        """The names of the group's parameters."""
        return self.optimizer.common.packer.names_in(self.settings)


class ShardedOptimizer:
    """Collective. Builds and runs all the optimizers of a run.

    Args:
        grouping: Says which parameters go to which optimizer and group.
        engine: Holds the shards.
        declared: The value of `trainer.optimizer_kind`.
        seed: The run's seed, for optimizers that draw random numbers.
        saves: Whether the run will write checkpoints. If so, state that cannot be saved is refused after one step.

    Attributes:
        attached: The list that `attach` was given, until `zero_grad`.
        gradients: The gradients of this rank's non-empty trainable shards, each paired with its shard, between `attach`
            and `zero_grad`.
        notes: Messages for the user about the groups and the optimizers.
    """

    def __init__(self, grouping: Grouping, engine: Engine, declared: str, seed: int, saves: bool) -> None:
        self.grouping, self._engine, self._declared, self._seed, self._saves = grouping, engine, declared, seed, saves
        self.is_main = engine.world.is_main
        self._owners = Owners(engine.world.size)
        self._optimizers: dict[OptimizerPlan, LocalOptimizer] = {}
        self._groups: dict[tuple[LocalOptimizer, int], LiveGroup] = {}
        self._last_changes: dict[LiveGroup, Settings] = {}
        self._training_weights: ShardedTensors | None = None  # set inside `evaluating`
        self._stepped: set[LocalOptimizer] = set()
        self.attached: list[Tensor | None] = []
        self.gradients: ShardedTensors = []
        self.add_unfrozen()
        self.notes = [*grouping.notes, *self._notes()]

    @property
    def optimizers(self) -> list[LocalOptimizer]:
        """The optimizers that have something to train, with the main one first."""
        return [self._optimizers[plan] for plan in self.grouping.plans if plan in self._optimizers]

    @property
    def groups(self) -> list[LiveGroup]:
        """The parameter groups of all optimizers, including any that the user's code has added."""
        return [group for optimizer in self.optimizers for group in self._groups_of(optimizer)]

    @property
    def is_fused_adam(self) -> bool:
        """Whether all planned optimizers are built and are fused Adam, which can skip a bad step on the device."""
        planned = sum(any(group.params for group in plan.groups) for plan in self.grouping.plans)
        return len(self.optimizers) >= planned and all(optimizer.is_fused_adam for optimizer in self.optimizers)

    def add_unfrozen(self) -> None:
        """Collective. Add the newly trainable parameters, and build any optimizer that now has something to train."""
        for plan in self.grouping.plans:
            if optimizer := self._optimizers.get(plan):
                was_rebuilt = optimizer.add_unfrozen()
                if was_rebuilt:
                    self._groups = {key: group for key, group in self._groups.items() if key[0] is not optimizer}
            elif any(group.trainable for group in plan.groups):
                optimizer = LocalOptimizer(plan, self._engine, self._owners, self._declared, self._seed)
                self._optimizers[plan] = optimizer
                # Label the groups now, because a group's label depends on which other groups exist at that time.
                self._groups_of(optimizer)
                if optimizer.has_modes:
                    optimizer.set_mode("train")
        self.grouping.require_phases_cover_all()
        self._require_closure_alone()
        self._trainable = [shard for shard in self._engine.shards if shard.param.trainable and shard.values.numel()]

    def attach(self, gradients: list[Tensor | None]) -> None:
        """Take the `gradients` for the next step: a flat tensor for each of the engine's shards.

        A parameter that has no gradient must have None on all ranks.
        """
        self.attached = gradients
        self.gradients = [
            (shard, gradient) for shard in self._trainable if (gradient := gradients[shard.param.index]) is not None
        ]

    def scale_gradients(self, factor: Tensor | float) -> None:
        """Multiply the attached gradients by `factor`, in place."""
        if self.gradients:
            factor = factor.to(self.gradients[0][1].device) if isinstance(factor, Tensor) else factor
            foreach_mul_([gradient for _, gradient in self.gradients], factor)

    def gradients_for_scaler(self) -> Any:
        """Return a stand-in optimizer that holds the attached gradients, to be passed to `GradScaler.unscale_`."""
        parameters = [shard.values.detach() for shard, _ in self.gradients]
        for parameter, (_, gradient) in zip(parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return SimpleNamespace(param_groups=[{"params": parameters}])

    def step(
        self, changes: dict[LiveGroup, Settings], number: int, is_bad: Tensor | None, closure: Callable[[], Closure]
    ) -> None:
        """Collective. Update the weights of the engine's present phase from the attached gradients.

        Args:
            changes: The schedule's settings for each group, which are in force during this step only.
            number: The number of the step.
            is_bad: A scalar on the device that makes fused Adam's kernel skip the step if the scalar is 1. It must be
                None for any other optimizer.
            closure: Returns the closure for an optimizer that needs one.

        Raises:
            Refusal: In its first step, an optimizer fails or makes state that cannot be saved.
            HarnessError: An optimizer makes one parameter's update depend on another parameter.
        """
        self._last_changes = changes
        before = {group: dict(group.settings) for group, change in changes.items()}
        for group, change in changes.items():
            group.settings.update(change)
        optimizers = self._of_phase(self._engine.phase)
        try:
            # `CouplingGuard` ends the run if a checked optimizer makes one parameter's update depend on another.
            # Checked optimizers therefore go first, so that the others have not yet changed any weights by then.
            for optimizer in sorted(optimizers, key=lambda optimizer: not optimizer.is_checked):
                if is_bad is not None:
                    optimizer.inner.found_inf = is_bad
                self._step_one(optimizer, number, closure)
        finally:
            for group, change in changes.items():
                _undo_changes(group.settings, change, before[group])
        for optimizer in optimizers:
            if self._saves and optimizer not in self._stepped:
                saving.require_savable(optimizer)
        self._stepped.update(optimizers)

    def zero_grad(self) -> None:
        """Drop the attached gradients."""
        self.attached, self.gradients = [], []

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Collective. Keep schedule-free optimizers in `eval()` mode inside the `with` block.

        Their `eval()` changes the weights to those that should be evaluated. Afterwards the weights are restored from a
        copy, since `train()` would bring them back only up to rounding errors.
        """
        optimizers = [optimizer for optimizer in self.optimizers if optimizer.has_modes]
        if not optimizers or self._training_weights is not None:
            yield
            return
        self._engine.release()
        shards = [shard for optimizer in optimizers for shard, _ in optimizer.direct + optimizer.moved]
        backups = [shard.values.clone() for shard in shards]
        self._training_weights = list(zip(shards, backups, strict=True))
        for optimizer in optimizers:
            optimizer.set_mode("eval")
        try:
            yield
        finally:
            self._training_weights = None
            self.resume_training()
            foreach_copy_([shard.values for shard in shards], backups)

    def resume_training(self) -> None:
        """Collective. Put schedule-free optimizers in `train()` mode. Loaded state may be in `eval()` mode."""
        self._engine.release()
        for optimizer in self.optimizers:
            if optimizer.has_modes:
                optimizer.set_mode("train")

    def state_dict(self) -> State:
        """Collective. Return this rank's part of the state.

        Inside `evaluating`, the state includes the *training weights*, which are the weights from before `eval()`.
        """
        items, info = saving.collect(self.optimizers, self._placement(), self._engine.world)
        weights = (
            SaveItem.of_shard(_TRAINING_WEIGHTS + shard.name, shard, values)
            for shard, values in self._training_weights or ()
        )
        return State(itertools.chain(items, weights, self._groups_for_dcp() if self.is_main else ()), info)

    def load_state_dict(self, saved: SavedState) -> None:
        """Collective. Load the state in `saved`, and any training weights. The model's weights must be loaded first."""
        self.load_state(saved)
        for shard in self._engine.shards:
            if (key := _TRAINING_WEIGHTS + shard.name) in saved.tensors.shapes:
                saved.tensors.read_region(key, shard.region, shard.values)

    def load_state(self, saved: SavedState) -> None:
        """Collective. Replace the optimizers' state with that in `saved`, without reading any training weights."""
        saving.load(self.optimizers, saved, self._placement(), self._engine.world)
        self.resume_training()

    def _of_phase(self, name: str) -> list[LocalOptimizer]:
        return [optimizer for optimizer in self.optimizers if not name or name in optimizer.plan.phases]

    def _require_closure_alone(self) -> None:
        """Refuse an optimizer that takes a closure if another optimizer steps in the same phase.

        The closure computes several sets of gradients, and it would be unclear which set the other optimizer should
        use.
        """
        for phase in self.grouping.phases:
            optimizers = self._of_phase(phase.name)
            if len(optimizers) > 1 and (names := [local.name for local in optimizers if local.takes_closure]):
                raise Refusal(
                    f"{names[0]} takes a closure, and so cannot share an update with another optimizer.",
                    "Name no other optimizer in param_groups, and put each parameter into only one phase.",
                )

    def _placement(self) -> str:
        """Return a fingerprint of how the state is divided among the ranks."""
        engine = self._engine
        layout = (engine.describe(), engine.world.size, engine.group_size, sorted(self._owners.of.items()))
        return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]

    def _groups_of(self, optimizer: LocalOptimizer) -> list[LiveGroup]:
        """Return a handle on each of the optimizer's groups, and create the handles that do not exist yet."""
        numbers = range(len(optimizer.inner.param_groups))
        return [self._groups.get((optimizer, number)) or self._add_group(optimizer, number) for number in numbers]

    def _add_group(self, optimizer: LocalOptimizer, number: int) -> LiveGroup:
        """Create the handle of the optimizer's group at position `number`.

        The label is the group's `name` entry if the group has one. Otherwise it is the label that `Grouping` planned
        for most of the group's parameters. Only one rate is logged for each label. So if a group with a different
        initial rate has that label already, the new group gets a numbered label instead, such as "group_3".
        """
        group = LiveGroup(optimizer, number, "default", optimizer.common.initial_settings(number))
        own_name, lr = group.settings.get("name"), group.configured.get("lr")
        if isinstance(own_name, str) and as_tag(own_name):
            group.label = as_tag(own_name)
        elif group.names:
            group.label = Counter(self.grouping.labels[name] for name in group.names).most_common(1)[0][0]
        if any(other.label == group.label and other.configured.get("lr") != lr for other in self._groups.values()):
            group.label = f"group_{len(self._groups)}"
        self._groups[optimizer, number] = group
        return group

    def _notes(self) -> Iterator[str]:
        for optimizer in self.optimizers:
            if left_out := sorted(optimizer.parameters.keys() - optimizer.builder.groups_by_name(optimizer.inner)):
                yield f"the optimizer's function has left out {listing(left_out, 4)}, which it therefore does not train"
            if any("initial_lr" in group for group in optimizer.inner.param_groups):
                yield (
                    "the optimizer has a scheduler of its own, which your code must step and save. If you pass the "
                    "scheduler as scheduler=..., the harness does both"
                )
        if self._declared != "auto" and all(optimizer.is_known for optimizer in self.optimizers):
            yield f"trainer.optimizer_kind has no effect: the harness knows {self.optimizers[0].name}"

    def _step_one(self, optimizer: LocalOptimizer, number: int, closure: Callable[[], Closure]) -> None:
        """Step one optimizer. An error in its first step is blamed on its code or settings, and becomes a `Refusal`."""
        try:
            if optimizer.takes_closure:
                optimizer.step_with_closure(self.attached, number, closure())
            else:
                optimizer.step(self.attached, number)
        except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError, KeyError) as error:
            if optimizer in self._stepped or isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cure = ""
            if isinstance(error, KeyError):
                cure = "If the optimizer has loaded saved state, use the settings with which that state was saved."
            elif "closure" in str(error) or "not callable" in str(error):
                cure = "If the optimizer needs a closure, set trainer.optimizer_kind=closure."
            cause = f"{optimizer.name} fails in its first step, at {frame.filename}:{frame.lineno}: {first_line(error)}"
            raise Refusal(cause, cure) from None

    def _groups_for_dcp(self) -> Iterator[SaveObject]:
        """Yield the parameter groups in the layout of torch's `get_state_dict`.

        The harness does not read these entries. They let a user's own script load the checkpoint into an optimizer with
        `dcp.load`.
        """
        for number, group in enumerate(self.groups):
            settings = {"initial_lr": group.configured.get("lr")} | group.settings | self._last_changes.get(group, {})
            settings |= {"params": group.names, "param_names": group.names}
            if group.optimizer.chose_fused:
                settings["fused"] = None
            for key, value in settings.items():
                if all(isinstance(leaf, bool | int | float | str | None) for leaf in tree_leaves(value)):
                    yield SaveObject(f"optimizer.param_groups.{number}.{key}", value)


def _undo_changes(settings: Settings, change: Settings, before: Settings) -> None:
    """Undo the schedule's `change` to a group's `settings`, whose earlier values are in `before`.

    If the optimizer has multiplied its own rate by some factor during the step, the restored rate keeps that factor.
    """
    for key, value in change.items():
        if key not in before:
            settings.pop(key, None)
        elif settings[key] is value:
            settings[key] = before[key]
        elif key == "lr":
            settings[key] = settings[key] * before[key] / value if value else before[key]
