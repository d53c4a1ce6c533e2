"""The engine interface, and the work that is the same for all engines: passes, and what they show about the model."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import no_torch_function
from harness.compat.torch_names import buffer_slots
from harness.compat.torch_scaler import TorchScaler
from harness.config.schema import EngineConfig
from harness.distributed.world import World
from harness.engines import blocks, findings, gradient_hooks, support
from harness.engines.bindings import Binding, sparse_refusal, untrack
from harness.engines.changes import Changes, differing_change, fingerprint
from harness.engines.findings import Finding, Kind
from harness.engines.layout import Layout, ParamInfo
from harness.engines.order import Operation, Order
from harness.engines.precision import Precision
from harness.engines.recomputation import Recomputation
from harness.engines.shards import FlatBuffer, Shard
from harness.errors import HarnessError


@dataclass(frozen=True)
class Footprint:
    """What an engine holds besides its shards, in units' worth of memory. `harness plan` estimates from it."""

    gathers: bool = True  # false: full fp32 weights and gradients at all times, and nothing else
    gather_copies: float = 1.0  # extra copies of a unit's weights while it runs: prefetch and staging
    gradient_copies: float = 1.0  # extra fp32 copies of a unit's gradient while it is reduced


@dataclass
class Pass:
    """One run of the model: a micro-batch's forward and backward, or a call without gradients."""

    trains: bool
    reduces: bool = False  # otherwise gradients add up on this rank, until a later pass reduces them
    counts: bool = True  # false for padding
    is_watched: bool = False  # whether every operation on a parameter is intercepted
    in_backward: bool = False


class Engine(ABC):
    """Collective. Takes over a model, whose parameters may be on the meta device, and holds their master values.

    The model keeps its own modules and Parameter objects. Gradients are averaged over the ranks, in fp32.
    """

    footprint: ClassVar[Footprint] = Footprint()
    root: nn.Module  # the library's own wrapper

    def __init__(self, model: nn.Module, config: EngineConfig, precision: Precision, world: World) -> None:
        self.model, self.config, self.precision, self.world = model, config, precision, world
        for parameter in model.parameters():
            untrack(parameter)
        self.layout = Layout(model, config.wrap)
        self.group_size = support.shard_group_size(config, world.size, world.local_size)
        self.notes = [*support.check(config), *precision.notes(), *self.layout.notes, *self._idle_options()]
        self.used: set[int] = set()  # the indices of the parameters that got a gradient on this rank in this step
        self._pass: Pass | None = None
        self._has_trained = self._is_off_limits = False
        self._news: set[Finding] = set()
        self._known: set[tuple[Kind, int]] = set()  # what all ranks have been told
        self._pending: dict[int, Tensor] = {}  # whole gradients that are not reduced yet
        self._lent: dict[Binding, None] = {}  # given values of their own between passes
        self._order, self._recomputation = Order(world, self._perform), Recomputation(world.device, self.notes)
        self._move_buffers()
        self.bindings = [Binding(it, self, self.dtype_of(it), world.device) for it in self.layout.params]
        self._nonempty = [binding for binding in self.bindings if binding.info.shape.numel()]
        homes = self._find_homes()
        self._buffers = self._shard()
        self._is_listening = False
        self._listen(True)
        self._gradients: list[Tensor | None] = [None] * len(self._buffers)
        self.shards = self._list_shards()
        self.changes = Changes(self.shards, world)
        for binding in (binding for binding in self.bindings if binding.info.is_renormalised):
            self.changes.keep(binding)  # known beforehand, so that a first validation cannot change it
        for binding, home in homes.items():
            self.changes.keep(binding, home)
        blocks.transform(self.layout, config, self._recomputation, self._scope)

    @abstractmethod
    def _shard(self) -> list[FlatBuffer]:
        """Move the parameters' values into the library's storage. Returns this rank's tensors, which must stay."""

    @abstractmethod
    def _rest(self, binding: Binding) -> None:
        """Put a parameter in the state that it has between passes."""

    @abstractmethod
    def _postpones(self) -> bool:
        """Whether gradients add up locally until a step's last micro-batch, which takes the memory of them all."""

    @abstractmethod
    def _running(self) -> AbstractContextManager[Any]:
        """Collective. The context of a pass."""

    @abstractmethod
    def _backward(self, loss: Tensor, trainable: list[Binding]) -> None:
        """Collective. Backpropagate. If the pass reduces, leave nothing pending of the parameters that train."""

    @abstractmethod
    def _receive(self, binding: Binding) -> None:
        """Take the gradient that backward has just given this parameter."""

    @abstractmethod
    def _complete(self, thawed: list[ParamInfo]) -> None:
        """Collective. Finish a pass's reductions, with those of the parameters that have only now begun to train."""

    @abstractmethod
    def _provide(self, bindings: list[Binding]) -> AbstractContextManager[Any]:
        """The work of `providing`."""

    def _perform(self, operation: Operation, following: Operation | None) -> None:  # noqa: B027
        """Collective. Make a call that some rank has asked `Order` for."""

    def _scope(self, module: nn.Module) -> AbstractContextManager[Any]:
        """A context in which a unit's module can run."""
        return nullcontext()

    def dtype_of(self, param: ParamInfo) -> torch.dtype:
        """The type in which the model sees a parameter that is not kept whole."""
        return torch.float32

    def make_scaler(self) -> torch.amp.GradScaler:
        """The gradient scaler for fp16."""
        config = self.precision.config
        return TorchScaler(self.world.device.type, config.init_scale, growth_interval=config.growth_interval)

    def describe(self) -> str:
        """The engine, its options and its units, for the start-up lines."""
        options = [self.config.name, f"sharding={self.config.sharding}"]
        if support.ENGINES[self.config.name].flattens:
            options.append(f"flatten_parameters={str(support.flattens(self.config)).lower()}")
        options += [name for name in ("cpu_offload", "activation_checkpointing", "compile") if vars(self.config)[name]]
        return f"{', '.join(options)}; units: {self.layout.description}"

    @property
    def in_pass(self) -> bool:
        """Whether the model is being run."""
        return self._pass is not None

    def run(self, compute: Callable[[nn.Module], Any], purpose: str = "run") -> Any:
        """Collective. Call `compute(model)` in the job's precision, without gradients. It cannot change the weights.

        Calls with the same `purpose` are expected to run the same units.
        """
        with self._passing(Pass(trains=False), purpose), torch.no_grad(), self.precision.autocast():
            return compute(self.model)

    def accumulating(self, last: bool, counts: bool = True) -> AbstractContextManager[None]:
        """Collective. Around `loss` and `backward` for one micro-batch, which `counts` unless it is padding."""
        reduces = last or not self._postpones()
        return self._passing(Pass(True, reduces, counts, is_watched=not self._has_trained), ("train", reduces))

    def loss(self, compute: Callable[[nn.Module], Tensor]) -> Tensor:
        """Call `compute(model)` in the job's precision."""
        with self.precision.autocast():
            return compute(self.model)

    def backward(self, loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """Backpropagate `weigh(loss)`. It also weighs any gradients that the loss's own code has left."""
        assert self._pass is not None
        with no_torch_function():
            trainable = [it for it in self._nonempty if it.parameter.requires_grad]
            hooked = [it for it in trainable if gradient_hooks.has_hooks(it.parameter)]
            for binding in [it for it in self._nonempty if it.parameter.grad is not None]:
                self._stash(binding, weigh(self._take(binding).float()))
        self._news.update(Finding(Kind.THAWED, it.info.index) for it in trainable if not it.info.trainable)
        for binding in hooked:
            self._report(Kind.HOOKED, binding.info.index)
        self._pass.in_backward = True
        with gradient_hooks.silenced(it.parameter for it in hooked):
            self._backward(weigh(loss), trainable)

    def take_gradients(self) -> list[Tensor | None]:
        """The accumulated gradient of each of `shards`; None if it is frozen, or its unit did not run."""
        found: list[Tensor | None] = [None] * len(self.shards)
        for buffer, gradient in zip(self._buffers, self._gradients, strict=True):
            if gradient is not None:
                for part in buffer.slices:
                    if part.param.trainable:
                        is_all = part.length == gradient.numel()
                        found[part.param.index] = gradient if is_all else gradient.narrow(0, part.offset, part.length)
        self._gradients = [None] * len(self._buffers)
        self._pending.clear()
        self.changes.outdate([binding for binding in self.changes.kept if binding.info.trainable])
        return found

    def run_gradient_hooks(self, gradients: list[Tensor | None]) -> None:
        """Collective. Pass a step's unscaled gradients through the hooks that the user has put on parameters."""
        hooked = [self.bindings[index] for index in sorted(index for kind, index in self._known if kind is Kind.HOOKED)]
        if not hooked:
            return
        with no_torch_function():
            own = [(gradient_hooks.has_hooks(it.parameter), it.info.index in self.used) for it in hooked]
        if self.precision.name == "fp16" and not all(it is None or bool(it.isfinite().all()) for it in gradients):
            own = []  # a hook that clamps would hide the overflow
        ranks = self.world.gather(own)
        for binding, states in zip(hooked, zip(*ranks, strict=False), strict=False):
            having, using = map(list, zip(*states, strict=True))
            gradient, shard = gradients[binding.info.index], self.shards[binding.info.index]
            if any(having) and any(using) and gradient is not None:
                gradient_hooks.run(binding.parameter, shard, gradient, having.index(True), self.world)
                self.settle()

    def before_change(self, binding: Binding, is_assignment: bool) -> None:
        """Hear from a parameter that the user's code may be about to change it."""
        if self._pass is None:
            if is_assignment:
                self._lent[binding] = None
            return
        self._recomputation.before_change(binding)
        if self._pass.is_watched or not self._pass.trains:
            self.changes.remember(binding)

    def settle(self, thoroughly: bool = False) -> list[str]:
        """Call before reading the shards: write to them what the user's code has changed since the last pass.

        Returns those parameters' names. Done `thoroughly` it is collective, finds those too that were changed in the
        shards themselves, and updates the model's views of parameters.
        """
        self._lent |= dict.fromkeys(self._changed() if thoroughly else ())
        changed = [binding.info.name for binding in self._lent if binding.is_changed]
        while self._lent:
            self._take_back(next(iter(self._lent)))
        if thoroughly:
            self.changes.refresh_homes()
        return changed

    @contextmanager
    def off_limits(self) -> Iterator[None]:
        """Inside the block, any use of a parameter's values raises an error."""
        self.settle(thoroughly=True)
        self._is_off_limits = True
        for binding in self.bindings:
            binding.watch(True)
        try:
            yield
        finally:
            self._is_off_limits = False
            for binding in self.bindings:
                binding.watch(False)

    def providing(self, bindings: list[Binding]) -> AbstractContextManager[Any]:
        """A context in which these parameters have their values. Between passes it is collective."""
        if self._is_off_limits:
            raise HarnessError(f"the code reaches the model's own {bindings[0].info.name} in some other way")
        return self._provide(bindings)

    def thaw(self, names: list[str]) -> None:
        """Collective. Let these parameters have gradients and optimizer state, as in the run that is resumed."""
        for param in (param for param in self.layout.params if param.name in names):
            param.trainable = True

    def release(self) -> None:
        """Call before changing the shards outside an optimizer's step, so that the change is safe and takes effect."""
        self.settle()
        self.changes.outdate(list(self.changes.kept))
        self._wait_for_shards()

    def _wait_for_shards(self) -> None:
        if self.config.cpu_offload and self.world.device.type == "cuda":
            torch.cuda.synchronize()  # the GPU may still be copying from the pinned shards

    def _take_back(self, binding: Binding) -> None:
        del self._lent[binding]
        if binding.is_changed:
            shard = self.shards[binding.info.index]
            self._wait_for_shards()
            shard.values.copy_(binding.values.reshape(-1)[shard.span])
            self._news.add(Finding(Kind.EDITED, binding.info.index, binding.place))
        self.changes.outdate([binding])
        self._rest(binding)

    @contextmanager
    def _passing(self, new: Pass, purpose: Any) -> Iterator[None]:
        self.settle(thoroughly=True)
        self.changes.begin_pass()
        with no_torch_function():
            for binding in [it for it in self._nonempty if it.parameter.grad is not None]:
                binding.parameter.grad = None  # from a backward in validation, or between steps
        # The compiler cannot look through intercepted operations.
        watched = (
            [] if self.config.compile or not new.trains else self.bindings if new.is_watched else self.changes.kept
        )
        watched = list(watched)
        for binding in watched:
            binding.is_read_whole = False
            binding.watch(True)
        self._order.begin(purpose)
        self._pass, changed = new, []
        try:
            with self._running():
                try:
                    yield
                    changed = self._changed()
                    self._conclude(new, changed)
                except BaseException:
                    changed = self._changed()
                    for binding in changed:
                        self.changes.discard(binding)
                    raise
        finally:
            self._pass = None
            self._has_trained |= new.trains
            for binding in watched:
                binding.watch(False)
            for binding in [*changed, *self.changes.kept]:
                self._rest(binding)

    def _changed(self) -> list[Binding]:
        return Binding.changed_among(self.bindings)

    def _conclude(self, ended: Pass, changed: list[Binding]) -> None:
        """Collective. Tell the other ranks what this one has found, and act on what all have."""
        self.layout.require_unchanged(thoroughly=ended.is_watched)
        own, self._news = self._news | {Finding(Kind.CHANGED, it.info.index, it.place) for it in changed}, set()
        news: Any = self._order.finish(own)
        thawed = [self.layout.params[index] for index in findings.of_kind(news, Kind.THAWED)]
        for param in thawed:
            param.trainable = True
        if ended.trains:
            self._complete(thawed)
        if not news:
            return
        for index, place in findings.of_kind(news, Kind.EDITED).items():
            self._require_equal_replicas(self.shards[index], place)
        changes = findings.of_kind(news, Kind.CHANGED)
        if changes:
            self._wait_for_shards()
        for index, place in changes.items():
            binding = self.bindings[index]
            if not ended.trains:
                self.changes.discard(binding)
                continue
            if not binding.is_watched:
                binding.is_read_whole = index in self.used and not binding.info.is_renormalised
            self.changes.keep(binding)
            self.changes.merge(binding, ended.counts, place)
        fresh = [it for it in news if (it.kind, it.param) not in self._known] if ended.trains else []
        self._known.update((it.kind, it.param) for it in fresh)
        self.notes += self._describe(fresh)

    def _describe(self, fresh: list[Finding]) -> list[str]:
        """Notes on findings that are new."""
        notes = []
        if places := findings.of_kind(fresh, Kind.CHANGED):
            params = [self.layout.params[index] for index in places]
            notes.append(
                f"{findings.subject(params, places.values())} changed while the model runs, and so kept whole and in "
                f"fp32: {findings.size(4 * sum(it.shape.numel() for it in params))} more a rank. Each micro-batch "
                "makes that change, and validation does not"
            )
        if places := findings.of_kind(fresh, Kind.THAWED):
            notes.append(f"{findings.subject([self.layout.params[index] for index in places])} no longer frozen")
        return notes

    def _require_equal_replicas(self, shard: Shard, place: str) -> None:
        if shard.replica_count > 1:
            prints = self.world.gather(fingerprint(shard.values))
            if any(own != prints[rank % self.group_size] for rank, own in enumerate(prints)):
                raise differing_change(shard.name, place)

    def _report(self, kind: Kind, index: int, place: Callable[[], str] = str) -> None:
        """Tell all ranks at the end of the pass, unless they know."""
        if (kind, index) not in self._known:
            self._news.add(Finding(kind, index, place()))

    def _listen(self, listens: bool) -> None:
        """Have `_receive` called as each gradient arrives, or not."""
        if listens != self._is_listening:
            self._is_listening, reference = listens, weakref.ref(self)
            with no_torch_function():
                for binding in self._nonempty:
                    hook = partial(self._arrive, reference, binding.info.index)
                    gradient_hooks.on_gradient(binding.parameter, hook if listens else None)

    @staticmethod
    def _arrive(reference: "weakref.ref[Engine]", index: int, parameter: Tensor) -> None:
        """A backward inside the loss's own code leaves its gradients where that code expects them."""
        self = reference()
        if self is not None and self._pass is not None and self._pass.in_backward:
            with no_torch_function():
                if parameter.grad is not None:
                    self._receive(self.bindings[index])

    def _take(self, binding: Binding) -> Tensor:
        """The gradient that the parameter has, which it then no longer has. Call it under `no_torch_function`."""
        gradient: Any = binding.parameter.grad
        binding.parameter.grad = None
        self._count_use(binding, gradient)
        return gradient.detach() if gradient.requires_grad else gradient

    def _count_use(self, binding: Binding, gradient: Tensor) -> None:
        if gradient.is_sparse:
            raise sparse_refusal(binding.info.name, "")
        if self._pass and self._pass.counts:
            self.used.add(binding.info.index)

    def _stash(self, binding: Binding, gradient: Tensor) -> None:
        held = self._pending.get(binding.info.index)
        self._pending[binding.info.index] = gradient if held is None else held.float().add_(gradient)

    def _collect(self, positions: list[int] | range) -> None:
        """Add what the library has reduced into these buffers to the step's gradients.

        The libraries' own accumulation is not used: FSDP1's loses gradients under offload.
        """
        for position in positions:
            new, held = self._buffers[position].take_gradient(), self._gradients[position]
            if new is not None:
                self._gradients[position] = new.ravel() if held is None else held.add_(new.ravel())

    def _list_shards(self) -> list[Shard]:
        replica = self.world.rank // self.group_size, self.world.size // self.group_size
        shards = {
            part.param.index: Shard(
                part.param, part.start, buffer.values[part.offset : part.offset + part.length], *replica
            )
            for buffer in self._buffers
            for part in buffer.slices
        }
        # No library takes a parameter with no elements.
        empty = torch.empty(0, device=self._buffers[0].values.device)
        return [shards.get(param.index) or Shard(param, 0, empty, *replica) for param in self.layout.params]

    def _find_homes(self) -> dict[Binding, Tensor]:
        """The memory of the parameters that the model has views of. Moving it to a GPU would untie them anyway."""
        homes = {}
        for index, views in self.layout.views_of_parameters().items() if self.world.device.type == "cpu" else ():
            binding = self.bindings[index]
            if (values := binding.values).is_cpu and values.dtype == torch.float32 and values.is_contiguous():
                homes[binding], binding.views = values, views
        if homes:
            self.notes.append(
                f"{findings.subject([it.info for it in homes])} kept whole, as other tensors of the model are views of "
                f"the same memory: {findings.size(sum(it.nbytes for it in homes.values()))} more a rank"
            )
        return homes

    def _move_buffers(self) -> None:
        moved: dict[int, Tensor] = {}
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):  # on CUDA this would move its weights out of the engine's storage
                module.flatten_parameters = _do_nothing  # type: ignore[method-assign]
            for name, buffer in buffer_slots(module).items():
                if buffer is not None:
                    buffer_slots(module)[name] = moved.setdefault(id(buffer), buffer.to(self.world.device))

    def _idle_options(self) -> list[str]:
        notes = []
        if self.config.cpu_offload and self.world.device.type == "cpu":
            notes.append("engine.cpu_offload saves no memory on CPU ranks; its code path runs all the same")
        if self.config.sharding == "hybrid" and self.group_size == self.world.size:
            notes.append("engine.sharding=hybrid has no effect with one group of ranks; set engine.shard_size")
        return notes


def _do_nothing() -> None:
    pass
