"""One of the user's optimizers, as this rank runs it.

The optimizer is given a Parameter of the true shape for each of the model's, so that the user's function can group
them as it would in one process. Only then is each pointed at its values, in one of three ways:

- Where every rank holds the whole model, at the weights themselves.
- For an elementwise optimizer, at this rank's flat piece.
- For any other, on one rank only, at a whole copy that is gathered for the step and sent back after it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from harness import seeding
from harness.compat import fused_adam
from harness.compat.torch_names import foreach_mul_, tree_leaves
from harness.engines.base import Engine
from harness.engines.layout import users_attributes
from harness.engines.shards import Shard
from harness.errors import Refusal, listing
from harness.optim import kinds
from harness.optim.building import Builder
from harness.optim.common_state import CommonState
from harness.optim.groups import OptimizerPlan
from harness.optim.guard import Guard
from harness.optim.kinds import Kind
from harness.optim.norms import sum_of_squares
from harness.optim.owners import Exchange, Owners, Transfer, bundles
from harness.optim.packing import Packer
from harness.optim.tracing import Tracer


class LocalOptimizer:
    """Collective, like its methods that change anything. `declared` is `trainer.optimizer_kind`."""

    inner: Any

    def __init__(
        self,
        plan: OptimizerPlan,
        engine: Engine,
        owners: Owners,
        exchange: Callable[[], Exchange],
        declared: str,
        seed: int,
    ) -> None:
        self.plan, self._engine, self._world = plan, engine, engine.world
        self._owners, self._exchange, self._declared, self._seed = owners, exchange, declared, seed
        self.is_sharded, self.device = engine.group_size > 1, engine.shards[0].values.device
        self._tracer, self._has_stepped = Tracer(), False
        self._build()

    @property
    def name(self) -> str:
        """The name of the optimizer's class."""
        return type(self.inner).__name__

    @property
    def has_modes(self) -> bool:
        """Whether it has `train()` and `eval()`, as a schedule-free optimizer does."""
        return all(callable(getattr(self.inner, method, None)) for method in ("train", "eval"))

    def held(self) -> Iterator[tuple[Shard, nn.Parameter, bool]]:
        """The parameters whose state is on this rank, each with whether the rank is its owner."""
        yield from ((shard, parameter, False) for shard, parameter in self.direct)
        yield from ((shard, parameter, True) for shard, parameter in self.moved if self._owns(shard))

    def step(self, gradients: list[Tensor | None], number: int) -> None:
        """Update the weights. `gradients` has a flat piece for each of the engine's shards that got one."""
        given = [
            (parameter, it if self.is_sharded or len(shard.param.shape) == 1 else it.view_as(parameter))
            for shard, parameter in self.direct
            if (it := gradients[shard.param.index]) is not None and (not self.is_known or it.numel())
        ]
        if self.is_fused_adam and fused_adam.try_step(self.inner, {id(parameter): it for parameter, it in given}):
            return
        for parameter, gradient in given:
            parameter.grad = gradient
        if self._clip:
            self._clip_globally(gradients, self._clip)
        watched: list[Tensor] = [] if self.is_known or self._has_stepped else list(self.parameters.values())
        attributes, self._has_stepped = [set(vars(it)) for it in watched], True
        with self._gathered(gradients) as owned, torch.no_grad(), self._seeded(number):
            self._guard.step(owned) if self._guard else self.inner.step()
        if watched and (places := self.common.unsaved(watched, attributes)):
            self._engine.notes.append(
                f"{self.name} keeps state in {listing(places, 3)}, which is NOT saved, so a resume would differ. Keep "
                "it in self.state[parameter], or as plain numbers"
            )
        if not self.is_known:
            self.inner.zero_grad()
        for _, parameter in self.direct:
            parameter.grad = None

    def set_mode(self, method: str) -> None:
        """Call `train` or `eval`, which may change the weights."""
        with self._gathered([None] * len(self._engine.shards)) as owned, torch.no_grad():
            self._tracer.begin({}, checks=False)
            with (
                self._guard.showing(owned) if self._guard else nullcontext(),
                self._tracer if self._guard else nullcontext(),
            ):
                getattr(self.inner, method)()

    def take_in_thawed(self) -> bool:
        """Add the parameters that have begun to train. Returns whether the optimizer had to be built anew for that."""
        new = [it for it in self._trainable() if it.name not in self.parameters]
        if new and self.is_extensible:
            self.parameters |= {shard.name: self._parameter_for(shard) for shard in new}
            names = {shard.name for shard in new}
            for group in (it for it in self.plan.groups if any(param.name in names for param in it.params)):
                if self.builder.extend(self.inner, group):
                    self.common.note_last_group()
            self._place(new, self._kinds(new))
        elif new:
            captured, old = self.common.capture(), self.parameters
            tables = {
                path: {name: table[it] for name, it in old.items() if it in table}
                for path, table in self.common.tables.items()
            }
            self._build()
            self.common.restore(captured)
            for path, table in self.common.tables.items():
                table.update({self.parameters[name]: state for name, state in tables.get(path, {}).items()})
        return bool(new) and not self.is_extensible

    def _trainable(self) -> list[Shard]:
        indices = sorted(param.index for group in self.plan.groups for param in group.trainable)
        return [self._engine.shards[index] for index in indices]

    def _parameter_for(self, shard: Shard) -> nn.Parameter:
        parameter = nn.Parameter(self._tracer.placeholder(shard.shape, self.device))
        vars(parameter).update(users_attributes(shard.param.tensor))
        if not self.is_sharded:
            parameter.data = shard.values.view(shard.shape)
        return parameter

    def _build(self) -> None:
        shards = self._trainable()
        self.parameters = {shard.name: self._parameter_for(shard) for shard in shards}
        self.builder = Builder(self.plan, self.parameters)
        self.direct: list[tuple[Shard, nn.Parameter]] = []  # pointed at this rank's shard
        self.moved: list[tuple[Shard, nn.Parameter]] = []  # sent to an owner for each step
        self._homes: dict[str, Tensor] = {}  # where each one's values must be after a step
        self.inner = self._construct()
        reads_weights = self._tracer.has_used_parameters or any(
            isinstance(it, Tensor) and it.dim() for it in tree_leaves(list(getattr(self.inner, "state", {}).values()))
        )
        self.is_extensible = not reads_weights and self.builder.kept_the_groups(self.inner)
        self.is_known = kinds.is_known(self.inner)
        found = self._kinds(shards)
        if self.is_sharded and reads_weights:
            self._build_with_values(shards, found)
        else:
            self._place(shards, found)
        self._tune()
        self.common = CommonState(self.inner, Packer(self.inner, self.parameters, self.device), reads_weights)
        self.is_checked = self.is_sharded and Kind.UNKNOWN in found.values()
        self._guard = None
        if self.moved and not self.is_known:
            self._guard = Guard(self.common, self._tracer if self.is_checked else None, self._world)

    def _construct(self) -> Any:
        self._tracer.begin(dict(self.parameters), checks=False)
        with seeding.preserved(self._world.device), self._tracer:
            seeding.seed_all(seeding.derive(self._seed, "optimizer"), self._world.device)  # the same on all ranks
            optimizer = self.builder.build()
        own = {id(parameter) for parameter in self.parameters.values()}
        if self._world.size > 1 and any(
            id(it) not in own for group in optimizer.param_groups for it in group["params"]
        ):
            raise Refusal(
                "the optimizer holds a tensor that is not among the parameters that its function was given.",
                "Its gradient would not be added up over the ranks. Make it a parameter of the model.",
            )
        return optimizer

    def _build_with_values(self, shards: list[Shard], found: dict[str, Kind]) -> None:
        """For a constructor that makes state from the parameters: build it again, once they have their values."""
        self._engine.settle()
        if set(found.values()) == {Kind.ELEMENTWISE}:
            groups = self._described(self.inner)
            self._place(shards, found)
            on_pieces = None
            with suppress(Exception):  # it has just worked on the true shapes, so a failure is due to the flat ones
                on_pieces = self._construct()
            if all(self._world.gather(on_pieces is not None and self._described(on_pieces) == groups)):
                self.inner = on_pieces
                return
            # Its function goes by the shapes, which flat pieces do not have.
            self.direct, self._homes, found = [], {}, dict.fromkeys(found, Kind.PER_PARAMETER)
            for shard in shards:
                self.parameters[shard.name].data = self._tracer.placeholder(shard.shape, self.device)
        self._place(shards, found)
        with self._gathered([None] * len(self._engine.shards)):
            self.inner = self._construct()
        for parameter in (it for shard, it in self.moved if not self._owns(shard)):
            if isinstance(state := getattr(self.inner, "state", {}).get(parameter), dict):
                for key in [key for key, value in state.items() if isinstance(value, Tensor)]:
                    del state[key]

    def _described(self, optimizer: Any) -> str:
        return repr([group | {"params": list(map(id, group["params"]))} for group in optimizer.param_groups])

    def _kinds(self, shards: list[Shard]) -> dict[str, Kind]:
        holders, first = self.builder.holders(self.inner), self.inner.param_groups[0]
        return {it.name: kinds.kind_of(self.inner, holders.get(it.name, first), self._declared) for it in shards}

    def _place(self, shards: list[Shard], found: dict[str, Kind]) -> None:
        moved = [it for it in shards if self.is_sharded and found[it.name] is not Kind.ELEMENTWISE]
        unowned = [it.param for it in moved if it.param.index not in self._owners.of]
        pairs_up = Kind.UNKNOWN in found.values()
        self._owners.assign(bundles(unowned, self.inner, self.builder.holders(self.inner), pairs_up))
        self.moved += [(shard, self.parameters[shard.name]) for shard in moved]
        if moved:
            self._exchange()  # it warms up the all-to-all
        for shard in (it for it in shards if not self.is_sharded or found[it.name] is Kind.ELEMENTWISE):
            parameter = self.parameters[shard.name]
            parameter.data = self._homes[shard.name] = (
                shard.values if self.is_sharded else shard.values.view(shard.shape)
            )
            self.direct.append((shard, parameter))

    def _tune(self) -> None:
        inner = self.inner
        self._clip = kinds.global_clip(inner) if self.is_known and self.is_sharded else None
        if self._clip:
            inner.defaults["max_grad_norm"] = None
        is_adam = self.is_known and isinstance(inner, torch.optim.Adam)
        settings = [inner.defaults, *inner.param_groups] if is_adam else []
        self.chose_fused = is_adam and all(it["fused"] is None and it["foreach"] is None for it in settings)
        for holder in settings if self.chose_fused else ():
            holder["fused"] = True
        self.is_fused_adam = is_adam and all(it["fused"] for it in settings)

    def _clip_globally(self, gradients: list[Tensor | None], limit: float) -> None:
        own = [(shard, it) for shard, _ in self.moved if (it := gradients[shard.param.index]) is not None]
        squares = sum_of_squares(own).to(self._world.device)
        self._world.all_reduce_(squares)
        if own:
            foreach_mul_([it for _, it in own], (limit / squares.sqrt()).clamp(max=1).to(self.device))

    def _owns(self, shard: Shard) -> bool:
        return self._owners.of[shard.param.index] == self._world.rank

    @contextmanager
    def _gathered(self, gradients: list[Tensor | None]) -> Iterator[dict[str, nn.Parameter]]:
        """Inside the block, this rank's own parameters are whole. The shards then get their new values."""
        weights, incoming, owned = [], [], {}
        for shard, parameter in self.moved:
            owner, gradient = self._owners.of[shard.param.index], gradients[shard.param.index]
            if self._owns(shard):
                if shard.name not in self._homes:
                    parameter.data = self._homes[shard.name] = torch.empty(shard.shape, device=self.device)
                owned[shard.name], parameter.grad = parameter, None if gradient is None else torch.empty_like(parameter)
            weights.append(Transfer(shard, owner, shard.values, self._homes.get(shard.name)))
            incoming += [] if gradient is None else [Transfer(shard, owner, gradient, parameter.grad)]
        if weights:
            self._exchange().to_owners(weights + incoming)
        del incoming
        yield owned
        for shard, parameter, _ in () if self.is_known else self.held():
            if parameter.data_ptr() != (home := self._homes[shard.name]).data_ptr():  # it has assigned to `.data`
                parameter.data = home.copy_(parameter.data)
        if weights:
            self._exchange().to_holders(weights)
        for name, parameter in owned.items():
            parameter.grad = None
            if self.is_known:  # any other may have kept a view of the copy
                parameter.data = self._tracer.placeholder(self._homes.pop(name).shape, self.device)

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Ranks that update the same elements must draw the same noise."""
        with nullcontext() if self.is_known else seeding.preserved(self._world.device):
            if not self.is_known:
                share = self._world.rank if self.moved else self._world.rank % self._engine.group_size
                seeding.seed_all(seeding.derive(self._seed, "optimizer", step, share), self._world.device)
            yield
