"""Runs one of the user's optimizers on this rank.

The optimizer never sees the model's own parameters. For each of those parameters it gets a stand-in Parameter of the
full shape, so that the user's factory can form groups as it would in a single process. Afterwards the `.data` of each
stand-in is pointed at real values, in one of three ways:

- If the model is not sharded, `.data` is the weights themselves.
- If the optimizer is elementwise, as Adam is, `.data` is this rank's flat shard.
- Otherwise, `.data` is a full copy that exists on only one rank, the parameter's *owner*. The copy is gathered before
  each step and sent back to the shards after the step. The other ranks keep a *placeholder*, which has the full shape
  but takes no memory.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from harness import seeding
from harness.compat import fused_adam
from harness.compat.torch_names import foreach_mul_, tree_leaves
from harness.engines.base import Engine
from harness.engines.layout import user_attributes
from harness.engines.shards import Shard
from harness.errors import BlockingNote, Refusal, listing
from harness.optim import closures, kinds
from harness.optim.building import OptimizerBuilder
from harness.optim.closures import Closure, Gradients
from harness.optim.common_state import CommonState
from harness.optim.groups import OptimizerPlan
from harness.optim.guard import CouplingGuard
from harness.optim.kinds import OptimizerKind
from harness.optim.norms import sum_of_squares
from harness.optim.owners import Exchange, Owners, Transfer, bundles
from harness.optim.packing import Packer
from harness.optim.tracing import Tracer


class LocalOptimizer:
    """Collective. Builds one optimizer, and connects it to this rank's shards.

    Args:
        plan: The optimizer's factory and groups.
        engine: Holds the shards.
        owners: Assigns the owners. All the run's optimizers share this object, so that their total load is balanced.
        declared: The value of `trainer.optimizer_kind`.
        seed: The run's seed, for optimizers that draw random numbers.

    Attributes:
        inner: The optimizer that the user's factory returned.
        parameters: The Parameters that `inner` was given, by name.
        direct: `(shard, parameter)` for each parameter that `inner` updates in place in this rank's shard.
        moved: `(shard, parameter)` for each parameter that is gathered on its owner for a step. The list is the same on
            all ranks, and so includes the parameters that other ranks own.
        common: The state of `inner` that belongs to no single parameter.
        is_known: Whether `inner` is an unmodified instance of a class that `kinds` lists.
        takes_closure: Whether `inner` evaluates the loss again during its step.
        is_checked: Whether each step checks that no parameter's update depends on another parameter.
        reads_weights: Whether the constructor of `inner` has read the weights, or has made state for them.
        is_extensible: Whether unfrozen parameters can be added to `inner` without building it again.
        is_fused_adam: Whether `inner` is torch's Adam or AdamW, with the fused kernel in all groups.
        chose_fused: Whether the harness, and not the user, has turned the fused kernel on.
    """

    inner: Any

    def __init__(self, plan: OptimizerPlan, engine: Engine, owners: Owners, declared: str, seed: int) -> None:
        self.plan, self._engine, self._world = plan, engine, engine.world
        self._owners, self._declared, self._seed = owners, declared, seed
        self._exchange: Exchange | None = None  # created as soon as any parameter needs an owner
        self.is_sharded = engine.group_size > 1
        self.device = engine.shards[0].values.device
        self._tracer = Tracer()
        self._has_stepped = False
        self._replaced: list[weakref.ref[Any]] = []  # the optimizers that `_rebuild` has replaced
        self._attributes: dict[str, dict[str, Any]] = {}  # the user's attributes on each parameter, as last copied
        self._build()

    @property
    def name(self) -> str:
        """The name of the optimizer's class."""
        return type(self.inner).__name__

    @property
    def has_modes(self) -> bool:
        """Whether the optimizer has `train()` and `eval()`, as a schedule-free optimizer does."""
        return all(callable(getattr(self.inner, method, None)) for method in ("train", "eval"))

    def with_local_state(self) -> Iterator[tuple[Shard, nn.Parameter, bool]]:
        """Yield `(shard, parameter, is_owner)` for each parameter that has optimizer state on this rank.

        If `is_owner` is true, the state covers the full parameter. Otherwise the state covers only this rank's shard.
        """
        yield from ((shard, parameter, False) for shard, parameter in self.direct)
        yield from ((shard, parameter, True) for shard, parameter in self.moved if self._owns(shard))

    def step(self, gradients: Gradients, number: int) -> None:
        """Collective. Update the weights.

        Args:
            gradients: The flat gradient of each of the engine's shards, or None for a parameter that has none.
            number: The number of the step, which seeds any noise that the optimizer draws.
        """
        direct_gradients = []
        for shard, parameter in self.direct:
            gradient = gradients[shard.param.index]
            if gradient is not None and (not self.is_known or gradient.numel()):
                is_flat = self.is_sharded or len(shard.param.shape) == 1
                direct_gradients.append((parameter, gradient if is_flat else gradient.view_as(parameter)))
        if self.is_fused_adam:
            by_id = {id(parameter): gradient for parameter, gradient in direct_gradients}
            if fused_adam.try_step(self.inner, by_id):
                return
        for parameter, gradient in direct_gradients:
            parameter.grad = gradient
        if self._clip:
            self._clip_globally(gradients, self._clip)
        if not self.is_known:
            self._follow_attributes()
        attributes_before: dict[Tensor, set[str]] = {}
        if not (self.is_known or self._has_stepped):
            attributes_before = {parameter: set(vars(parameter)) for parameter in self.parameters.values()}
        self._has_stepped = True
        # Ranks that update the same elements must draw the same noise, so they share a stream of random numbers.
        stream = self._world.rank if self.moved else self._world.rank % self._engine.group_size
        seeded = nullcontext() if self.is_known else self._seeded(number, stream)
        with self._gathered_on_owners(gradients) as owned, torch.no_grad(), seeded:
            if self._guard:
                self._guard.step(owned)
            else:
                self.inner.step()
        if attributes_before and (places := self.common.unsavable_places(attributes_before)):
            cause = f"{self.name} keeps state in {listing(places, 3)}, which is not saved, so a resume would differ."
            cure = "Keep that state in self.state[parameter], or in plain numbers."
            self._engine.notes.append(BlockingNote(cause, cure))
        if not self.is_known:
            self.inner.zero_grad()
        for _, parameter in self.direct:
            parameter.grad = None

    def step_with_closure(self, gradients: Gradients, number: int, closure: Closure) -> None:
        """Collective. Update the weights with an optimizer that `takes_closure`, and give it `closure`.

        `gradients` and `number` are as for `step`.
        """
        self._follow_attributes()
        evaluations = itertools.count()

        @contextmanager
        def lending(gradients: Gradients) -> Iterator[None]:
            for shard, parameter in self.direct:  # The optimizer may zero its gradients in place, so it gets copies.
                gradient = gradients[shard.param.index]
                parameter.grad = None if gradient is None else gradient.view_as(parameter).clone()
            with self._gathered_on_owners(gradients), self._seeded(number, next(evaluations)):
                yield
            for _, parameter in self.direct:
                parameter.grad = None

        weights = [shard.values for shard, _ in self.direct + self.moved]
        with torch.no_grad():
            closures.step(self.inner, closure, gradients, weights, lending, self._world, self.is_sharded)

    def set_mode(self, method: str) -> None:
        """Collective. Call the optimizer's `method`, which is `train` or `eval`. The call may change the weights."""
        switch_mode = getattr(self.inner, method)
        with self._gathered_on_owners() as owned, torch.no_grad():
            if self._guard:
                self._tracer.begin({}, checks=False)
                with self._guard.hiding_placeholders(owned), self._tracer:
                    switch_mode()
            else:
                switch_mode()

    def add_unfrozen(self) -> bool:
        """Collective. Add the newly unfrozen parameters, and return whether the optimizer had to be rebuilt."""
        new = [shard for shard in self._trainable_shards() if shard.name not in self.parameters]
        if not new:
            return False
        before = self.inner
        if not self.is_extensible:
            self._rebuild()
        else:
            self._extend(new)
        if self.has_modes:
            self.set_mode("train")  # A new group starts in `eval()` mode.
        return self.inner is not before

    def _extend(self, new: list[Shard]) -> None:
        """Collective. Add the parameters of the `new` shards to the optimizer's groups."""
        added = {shard.name: self._new_parameter(shard) for shard in new}
        self.parameters |= added  # This must be in place, since the builder and the packer share the dict.
        for spec in self.plan.groups:
            if any(param.name in added for param in spec.params) and self.builder.extend(self.inner, spec):
                self.common.record_last_group()
        self._place(new, self._kinds(new))

    def _trainable_shards(self) -> list[Shard]:
        indices = sorted(param.index for group in self.plan.groups for param in group.trainable)
        return [self._engine.shards[index] for index in indices]

    def _new_parameter(self, shard: Shard) -> nn.Parameter:
        """Return a Parameter of the full shape, with the class and the user's attributes of the model's parameter."""
        parameter, original = nn.Parameter(self._tracer.placeholder(shard.shape, self.device)), shard.param.tensor
        users_class: type = getattr(original, "plain_class", type(original))
        if issubclass(users_class, nn.Parameter):
            parameter.__class__ = users_class
        self._attributes[shard.name] = user_attributes(original)
        vars(parameter).update(self._attributes[shard.name])
        if not self.is_sharded:
            parameter.data = shard.values.view(shard.shape)
        return parameter

    def _follow_attributes(self) -> None:
        """Copy the attributes that the user's code has set on the model's parameters since the last step.

        If the optimizer has changed an attribute of its own Parameter, that value stays until the user sets a new one.
        """
        for shard, parameter in self.direct + self.moved:
            before, now = self._attributes[shard.name], user_attributes(shard.param.tensor)
            for name in before.keys() - now.keys():
                vars(parameter).pop(name, None)
            vars(parameter).update(
                {name: now[name] for name in now if name not in before or before[name] is not now[name]}
            )
            self._attributes[shard.name] = now

    def _build(self) -> None:
        """Collective. Build the optimizer over all trainable parameters, and point each parameter at its values."""
        shards = self._trainable_shards()
        self.parameters = {shard.name: self._new_parameter(shard) for shard in shards}
        self.builder = OptimizerBuilder(self.plan, self.parameters)
        self.direct: list[tuple[Shard, nn.Parameter]] = []
        self.moved: list[tuple[Shard, nn.Parameter]] = []
        # Maps a parameter's name to the tensor that its `.data` points at: the shard, or the owner's full copy. If a
        # step assigns another tensor to `.data`, the new values are copied back into the tensor here.
        self._storage: dict[str, Tensor] = {}
        self.inner = self._construct()
        initial_state = tree_leaves(list(getattr(self.inner, "state", {}).values()))
        has_state_tensors = any(isinstance(value, Tensor) and value.dim() for value in initial_state)
        reads_weights = self._tracer.has_used_parameters or has_state_tensors
        self.reads_weights = reads_weights
        self.is_extensible = not reads_weights and self.builder.can_extend(self.inner)
        self.is_known = kinds.is_known(self.inner)
        kind_of = self._kinds(shards)
        self.takes_closure = OptimizerKind.CLOSURE in kind_of.values()
        if self.is_sharded and reads_weights:
            self._build_with_values(shards, kind_of)
        else:
            self._place(shards, kind_of)
        self._clip = kinds.global_clip(self.inner) if self.is_known and self.is_sharded else None
        if self._clip:
            self.inner.defaults["max_grad_norm"] = None  # `_clip_globally` clips instead, by the norm over all ranks.
        self._prefer_fused_adam()
        self.common = CommonState(self.inner, Packer(self.inner, self.parameters, self.device), reads_weights)
        self.is_checked = self.is_sharded and OptimizerKind.UNKNOWN in kind_of.values()
        self._guard = None
        if self.moved and not (self.is_known or self.takes_closure):
            self._guard = CouplingGuard(self.common, self._tracer if self.is_checked else None, self._world)

    def _rebuild(self) -> None:
        """Collective. Build the optimizer again, and carry the state of the old one over."""
        captured, old_tables, old_parameters = self.common.capture(), self.common.tables, self.parameters
        self._replaced.append(weakref.ref(self.inner))
        self._build()
        fresh = self.common.capture()["places"]
        outgrown = [
            str(key)
            for place, changes in captured["places"].items()
            for key, (_, value) in changes.items()
            if key in fresh.get(place, {}) and len(tree_leaves(fresh[place][key][1])) > len(tree_leaves(value))
        ]
        if outgrown:
            raise Refusal(
                f"{self.name} keeps values for each parameter in {listing(outgrown, 3)}, which cannot take the "
                "parameters that are now unfrozen.",
                "Keep those values in self.state[parameter].",
            )
        self.common.restore(captured)
        # The user's code, or a scheduler of the user's, may still set the rates through an earlier optimizer.
        for reference in self._replaced:
            if "param_groups" in getattr(earlier := reference(), "__dict__", ()):
                vars(earlier)["param_groups"] = self.inner.param_groups
        for path, table in self.common.tables.items():
            for name, old_parameter in old_parameters.items():
                if old_parameter in old_tables.get(path, ()):
                    table[self.parameters[name]] = old_tables[path][old_parameter]

    def _construct(self) -> Any:
        """Call the factory under the tracer, which records whether the constructor reads the parameters' values."""
        self._tracer.begin(self.parameters, checks=False)
        with self._seeded(), self._tracer:  # The constructor draws the same random numbers on all ranks.
            optimizer = self.builder.build()
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if held & {id(shard.param.tensor) for shard in self._engine.shards}:
            raise Refusal(
                "the optimizer holds the model's own parameters, and not those that its function was given.",
                "Build the optimizer from the function's argument, whose `param_names` name the parameters.",
            )
        if self._world.size > 1 and held - set(map(id, self.parameters.values())):
            raise Refusal(
                "the optimizer holds a tensor that is not among the parameters that its function was given.",
                "That tensor's gradient would not be summed over the ranks. Make the tensor a parameter of the model.",
            )
        return optimizer

    def _build_with_values(self, shards: list[Shard], kind_of: dict[str, OptimizerKind]) -> None:
        """Collective. Build the optimizer again, this time on real weights.

        The first build was on placeholders, which is not enough for a constructor that computes state from the weights.
        """
        self._engine.writeback()
        if set(kind_of.values()) == {OptimizerKind.ELEMENTWISE}:
            groups = _describe_groups(self.inner)
            self._place(shards, kind_of)
            on_shards = None
            # Try the factory on the flat shards. It has already succeeded on the full shapes, so an error here means
            # only that it cannot take flat ones.
            with suppress(Exception):
                on_shards = self._construct()
            if all(self._world.gather(on_shards is not None and _describe_groups(on_shards) == groups)):
                self.inner = on_shards
                return
            # The factory depends on the parameters' shapes, so it must have full parameters after all.
            self.direct, self._storage = [], {}
            kind_of = dict.fromkeys(kind_of, OptimizerKind.PER_PARAMETER)
            for shard in shards:
                self.parameters[shard.name].data = self._tracer.placeholder(shard.shape, self.device)
        self._place(shards, kind_of)
        with self._gathered_on_owners():
            self.inner = self._construct()
        for shard, parameter in self.moved:  # Drop the tensors that were made from placeholders.
            state = getattr(self.inner, "state", {}).get(parameter)
            if not self._owns(shard) and isinstance(state, dict):
                for key in [key for key, value in state.items() if isinstance(value, Tensor)]:
                    del state[key]

    def _kinds(self, shards: list[Shard]) -> dict[str, OptimizerKind]:
        groups, first_group = self.builder.groups_by_name(self.inner), self.inner.param_groups[0]
        return {
            shard.name: kinds.kind_of(self.inner, groups.get(shard.name, first_group), self._declared)
            for shard in shards
        }

    def _place(self, shards: list[Shard], kind_of: dict[str, OptimizerKind]) -> None:
        """Collective. Assign an owner to each parameter that must be whole, and point the others at their shards."""
        unowned = []
        for shard in shards:
            parameter = self.parameters[shard.name]
            if self.is_sharded and kind_of[shard.name] is not OptimizerKind.ELEMENTWISE:
                self.moved.append((shard, parameter))
                if shard.param.index not in self._owners.of:
                    unowned.append(shard.param)
            else:
                values = shard.values if self.is_sharded else shard.values.view(shard.shape)
                parameter.data = self._storage[shard.name] = values
                self.direct.append((shard, parameter))
        keeps_pairs = OptimizerKind.UNKNOWN in kind_of.values()
        if self.takes_closure:
            self._owners.assign_to_main(unowned)
        else:
            self._owners.assign(bundles(unowned, self.inner, self.builder.groups_by_name(self.inner), keeps_pairs))
        if self.moved and not self._exchange:
            self._exchange = Exchange(self._engine.shards, self._world)

    def _prefer_fused_adam(self) -> None:
        """Turn on the fused kernel of torch's Adam or AdamW, unless the user has chosen an implementation."""
        self.chose_fused = self.is_fused_adam = False
        if self.is_known and isinstance(self.inner, torch.optim.Adam):
            groups = [self.inner.defaults, *self.inner.param_groups]
            self.chose_fused = all(group["fused"] is None and group["foreach"] is None for group in groups)
            if self.chose_fused:
                for group in groups:
                    group["fused"] = True
            self.is_fused_adam = all(group["fused"] for group in groups)

    def _clip_globally(self, gradients: Gradients, limit: float) -> None:
        """Collective. Clip the gradients of this optimizer's parameters to a norm of `limit` over all ranks."""
        own = [(shard, gradient) for shard, _ in self.moved if (gradient := gradients[shard.param.index]) is not None]
        squares = sum_of_squares(own).to(self._world.device)
        self._world.all_reduce_(squares)
        if own:
            foreach_mul_([gradient for _, gradient in own], (limit / squares.sqrt()).clamp(max=1).to(self.device))

    def _owns(self, shard: Shard) -> bool:
        return self._owners.of[shard.param.index] == self._world.rank

    @contextmanager
    def _gathered_on_owners(self, gradients: Gradients | None = None) -> Iterator[dict[str, nn.Parameter]]:
        """Collective. Gather each parameter in `moved`, and its gradient, on the parameter's owner.

        Yields the parameters that this rank owns, by name. After the block, the weights are sent back to the shards.
        """
        weight_transfers, gradient_transfers, owned = [], [], {}
        for shard, parameter in self.moved:
            owner = self._owners.of[shard.param.index]
            gradient = gradients[shard.param.index] if gradients else None
            if owner == self._world.rank:
                if shard.name not in self._storage:
                    parameter.data = self._storage[shard.name] = torch.empty(shard.shape, device=self.device)
                parameter.grad = None if gradient is None else torch.empty_like(parameter)
                owned[shard.name] = parameter
            weight_transfers.append(Transfer(shard, owner, shard.values, self._storage.get(shard.name)))
            if gradient is not None:
                gradient_transfers.append(Transfer(shard, owner, gradient, parameter.grad))
        if self._exchange:
            self._exchange.to_owners(weight_transfers + gradient_transfers)
        del gradient_transfers  # This lets an optimizer free a full gradient that it is done with.
        yield owned
        if not self.is_known:
            for shard, parameter, _ in self.with_local_state():
                storage = self._storage[shard.name]
                if parameter.data_ptr() != storage.data_ptr():  # The optimizer has assigned to `.data`.
                    parameter.data = storage.copy_(parameter.data)
        if self._exchange:
            self._exchange.to_shards(weight_transfers)
        for name, parameter in owned.items():
            parameter.grad = None
            # Free the full copy, but only for a known optimizer. An unknown one may hold views of the copy.
            if self.is_known:
                parameter.data = self._tracer.placeholder(self._storage.pop(name).shape, self.device)

    @contextmanager
    def _seeded(self, *parts: int) -> Iterator[None]:
        """Seed the global generators from the run's seed and `parts`, and restore their state after the block."""
        with seeding.preserved(self._world.device):
            seeding.seed_all(seeding.derive(self._seed, "optimizer", *parts), self._world.device)
            yield


def _describe_groups(optimizer: Any) -> str:
    """Return a text that is equal for two optimizers if they have the same parameters, groups and settings."""
    return repr([group | {"params": list(map(id, group["params"]))} for group in optimizer.param_groups])
