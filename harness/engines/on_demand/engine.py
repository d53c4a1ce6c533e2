"""The work that is the same for all on-demand engines: passes, and what they show about the model."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import adopt_hooks, hook_tables, no_torch_function
from harness.compat.deep_copies import deep_copy
from harness.config.schema import EngineConfig
from harness.distributed.mesh import Mesh
from harness.distributed.world import World
from harness.engines import blocks, gradient_hooks
from harness.engines.base import Engine
from harness.engines.layout import Layout, ParamInfo
from harness.engines.on_demand import findings
from harness.engines.on_demand.bindings import Binding
from harness.engines.on_demand.changes import Changes
from harness.engines.on_demand.findings import Finding, Findings, Kind
from harness.engines.on_demand.gradients import Gradients
from harness.engines.on_demand.order import Operation, Order
from harness.engines.precision import Precision
from harness.engines.recomputation import ModuleSnapshot
from harness.engines.shards import FlatBuffer, Shard, list_shards
from harness.errors import HarnessError, Refusal, byte_size

T = TypeVar("T")


@dataclass
class Pass:
    """One run of the model: a micro-batch's forward and backward, or a call without gradients."""

    trains: bool
    reduces: bool = False  # otherwise gradients add up on this rank, until a later pass reduces them
    counts: bool = True  # false for padding
    is_last: bool = False  # of a step's micro-batches
    is_first: bool = False  # of its kind
    in_backward: bool = False
    has_ended: bool = False  # whether the user's code is done


class OnDemandEngine(Engine):
    """An engine that leaves the model its own modules and Parameter objects, and follows what it does with them."""

    schedule = "on_demand"

    def __init__(self, layout: Layout, config: EngineConfig, precision: Precision, world: World, mesh: Mesh) -> None:
        super().__init__(layout, config, precision, world, mesh)
        self._findings = Findings(self.layout, precision.dtype.itemsize if self.group_size > 1 else None)
        self._order = Order(world, self._perform)
        self._pass: Pass | None = None
        self._purposes: set[Hashable] = set()  # of the passes so far
        self._changed_in_evaluation: dict[Binding, None] = {}
        self._updated: list[Binding] = []  # whose shards have changed since the last pass
        self._lent: dict[Binding, None] = {}  # given values of their own between passes
        self._is_listening = self._is_off_limits = False
        self.bindings = [Binding(it, self, self.dtype_of(it), world.device) for it in self.layout.params]
        self._nonempty = [binding for binding in self.bindings if binding.info.shape.numel()]
        self._tasks_bindings = [it for it in self.bindings if self.layout.is_tasks(it.info.name)]
        homes = self._find_homes()
        self._buffers = self._shard()
        self.shards = list_shards(self.layout.params, self._buffers, self.group_size, world)
        self.gradients = Gradients(self._buffers, len(self.shards), self.used)
        self.changes = Changes(self.shards, world)
        for binding in self.bindings:
            if binding in homes:
                self.changes.keep(binding, homes[binding])
            elif binding.info.is_renormalised:
                self._keep(binding)
        self._listen(True)
        blocks.transform(self.layout, config, self._recomputation, self._scope, self.compiler)

    @abstractmethod
    def _shard(self) -> list[FlatBuffer]:
        """Move the parameters' values into the library's storage. Returns this rank's tensors, which must stay."""

    @abstractmethod
    def _rest(self, binding: Binding) -> None:
        """Put a parameter in the state that it has between passes."""

    @abstractmethod
    def _keep(self, binding: Binding) -> None:
        """Have a parameter kept whole and in fp32 from the next pass on."""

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

    def _perform(self, operation: Operation, following: Operation | None) -> None:
        """Collective. Make a call that some rank has asked `Order` for."""

    def _is_aliased(self, binding: Binding) -> bool:
        """Whether the user's code holds a view of values that `_keep` would replace."""
        return False

    def _scope(self, module: nn.Module) -> AbstractContextManager[Any]:
        """A context in which a unit's module can run."""
        return nullcontext()

    def lives_with_task(self) -> None:
        """Let the task's parameters keep this engine, without which they have no values, for a later Trainer."""
        for binding in (it for it in self._tasks_bindings if not it.has_values):
            binding.hold_owner()

    @property
    def reached(self) -> set[int]:
        """The parameters that a backward on this rank has ever given a gradient."""
        return set(self.gradients.arrivals)

    @property
    def kept_whole(self) -> list[ParamInfo]:
        """The parameters that every rank keeps whole and in fp32."""
        return [binding.info for binding in self.changes.kept]

    def shards_changed(self, shards: list[Shard]) -> None:
        """Have the whole copies of these shards, if there are any, gathered anew."""
        self.changes.outdate([self.bindings[shard.param.index] for shard in shards])

    def plain_copy(self, values: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """The copy's parameters have the hooks and attributes of the originals, and its views lie on their memory."""
        twins = [binding.plain_parameter(tensor) for binding, tensor in zip(self.bindings, values, strict=True)]
        for binding, twin in zip(self.bindings, twins, strict=True):
            memo[id(binding.parameter)] = twin
            for view in binding.views:
                base, start = twin if view.requires_grad else twin.data, view.storage_offset()
                memo[id(view)] = base.as_strided(view.shape, view.stride(), start)
        tree, others = self._copy_around(twins, others, memo)
        with no_torch_function():
            for binding, twin in zip(self.bindings, twins, strict=True):
                adopt_hooks(twin, deep_copy(gradient_hooks.users_tables(binding.parameter), memo))
        return tree, others

    @property
    def in_pass(self) -> bool:
        """Whether the model is being run."""
        return self._pass is not None

    def run(self, compute: Callable[[nn.Module], Any], purpose: str = "run") -> Any:
        """Collective. Call `compute(model)` in the job's precision, without gradients. It cannot change the weights.

        Calls with the same `purpose` are expected to run the same units.
        """
        attributes = ModuleSnapshot(self.model, copies=False)
        with self._passing(Pass(trains=False), purpose), torch.no_grad(), self.precision.autocast():
            result = compute(self.model)
            if self._changed():  # an attribute may record that change, which is about to be undone
                attributes.restore()
            return result

    def accumulating(self, last: bool, counts: bool = True) -> AbstractContextManager[None]:
        """Collective. Around `loss` and `backward` for one micro-batch, which `counts` unless it is padding."""
        reduces = last or not self._postpones()
        return self._passing(Pass(True, reduces, counts, last), ("train", reduces))

    def loss(self, compute: Callable[[nn.Module], Any]) -> Any:
        """Call `compute(model)` in the job's precision."""
        with self.precision.autocast():
            return compute(self.model)

    def backward(self, loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """Backpropagate `weigh(loss)`. It also weighs any gradients that the loss's own code has left."""
        assert self._pass is not None
        with no_torch_function():
            trainable = [it for it in self._nonempty if it.parameter.requires_grad]
            hooked = [
                it for it in trainable if any(hook_tables(it.parameter)) and gradient_hooks.has_hooks(it.parameter)
            ]
            for binding in [it for it in self._nonempty if it.parameter.grad is not None]:
                binding.parameter.grad = weigh(self.gradients.note(binding).detach()).to(binding.values.dtype)
                self.gradients.stash(binding)
        for binding in [it for it in trainable if not it.info.trainable]:
            if binding.info.is_base:
                raise Refusal(
                    f"{binding.info.name} now requires a gradient, but it belongs to LoRA's frozen base.",
                    "Name it in lora.train, and hold it back with trainer.freeze or a start_step.",
                )
            if binding.info.teacher:
                raise Refusal(
                    f"{binding.info.name} now requires a gradient, but {binding.info.teacher.path} was built frozen.",
                    "Build it trainable and in training mode, and hold it back with trainer.freeze or a start_step.",
                )
            self._findings.report(Kind.THAWED, binding.info.index)
        for binding in hooked:
            self._findings.report_once(Kind.HOOKED, binding.info.index)
        self._pass.in_backward = True
        with gradient_hooks.silenced(it.parameter for it in hooked):
            self._backward(weigh(loss), trainable)

    def take_gradients(self) -> list[Tensor | None]:
        """The accumulated gradient of each of `shards`; None if it is frozen, or its unit did not run."""
        self.changes.outdate([binding for binding in self.changes.kept if binding.info.trainable])
        self._updated = [binding for binding in self._nonempty if binding.info.trainable]
        return self.gradients.take()

    def run_gradient_hooks(self, gradients: list[Tensor | None]) -> None:
        """Collective. Pass a step's unscaled gradients through the hooks that the user has put on parameters."""
        if known := self._findings.known[Kind.HOOKED]:
            in_order = [index for index in self.gradients.arrivals | dict.fromkeys(known) if index in known]
            indices = self.world.broadcast(in_order, 0)
            # A hook that clamps would hide an overflow.
            overflows = self.precision.name == "fp16" and not all(it is None or it.isfinite().all() for it in gradients)
            hooked = [(self.bindings[index].parameter, self.shards[index], gradients[index]) for index in indices]
            gradient_hooks.run_all([] if overflows else hooked, self.gradients.used, self.world)
            self.settle()

    def before_change(self, binding: Binding, is_assignment: bool) -> None:
        """Hear from a parameter that the user's code may be about to change it."""
        if self._pass is None:
            if is_assignment:
                self._lent[binding] = None
            return
        self._recomputation.before_change(binding)
        if self._pass.is_first or not self._pass.trains:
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

    def keep_whole(self, names: list[str]) -> None:
        """Collective. Keep these parameters whole and in fp32, as the run that wrote a checkpoint did."""
        for binding in (binding for binding in self.bindings if binding.info.name in names):
            self._keep(binding)

    def release(self) -> None:
        """Call before changing the shards outside an optimizer's step, so that the change is safe and takes effect."""
        self.settle()
        self.changes.outdate(list(self.changes.kept))
        self._updated = self._nonempty
        self._wait_for_shards()

    def _take_back(self, binding: Binding) -> None:
        del self._lent[binding]
        if binding.is_changed:
            shard = self.shards[binding.info.index]
            self._wait_for_shards()
            shard.values.copy_(shard.region.take(binding.values))
            self._findings.report(Kind.EDITED, binding.info.index, binding.place)
        self.changes.outdate([binding])
        self._rest(binding)

    @contextmanager
    def _passing(self, new: Pass, purpose: Hashable) -> Iterator[None]:
        if any(it.info.trainable and it.parameter is not it.info.tensor for it in self._tasks_bindings):
            raise Refusal("a later Trainer has taken over this task's parameters.", "Make a task for each Trainer.")
        self.settle(thoroughly=True)
        Binding.count_update(self._updated)
        self._updated = []
        self.changes.begin_pass()
        with no_torch_function():
            for binding in [it for it in self._nonempty if it.parameter.grad is not None]:
                binding.parameter.grad = None  # from a backward in validation, or between steps
        new.is_first = purpose not in self._purposes
        self._purposes.add(purpose)
        self.gradients.counts, watched = new.counts, self._to_watch(new)
        for binding in watched:
            binding.is_read_whole = False
            binding.watch(True)
        self._order.begin(purpose)
        self._pass, changed = new, []
        try:
            with self._running(), self.compiler.running(purpose) if self.compiler else nullcontext():
                try:
                    yield
                    new.has_ended = True
                    changed = self._changed()
                    self._conclude(new, changed)
                except BaseException:
                    changed = self._changed()
                    for binding in changed:
                        self.changes.discard(binding)
                    raise
        finally:
            self._pass = None
            for binding in watched:
                binding.watch(False)
            for binding in [*changed, *self.changes.kept]:
                self._rest(binding)

    def _to_watch(self, new: Pass) -> list[Binding]:
        """The parameters whose every use is intercepted: at first all, and then those that are known to change."""
        if self.config.compile:  # the compiler cannot look through that
            return []
        if new.trains:
            return self.bindings if new.is_first else list(self.changes.kept)
        # Here it only serves to undo a change to the shards themselves. torch's attention would take another path.
        candidates = self.bindings if new.is_first and self.group_size == 1 else self._changed_in_evaluation
        attention = (nn.TransformerEncoderLayer, nn.MultiheadAttention)
        layers = (it for it in self.tree.modules() if isinstance(it, attention)) if candidates else ()
        exempt = {id(parameter) for layer in layers for parameter in layer.parameters()}
        return [binding for binding in candidates if id(binding.parameter) not in exempt]

    def _changed(self) -> list[Binding]:
        return Binding.changed_among(self.bindings)

    def _conclude(self, ended: Pass, changed: list[Binding]) -> None:
        """Collective. Tell the other ranks what this one has found, and act on what all have."""
        self.layout.require_unchanged(thoroughly=ended.is_first)
        for binding in filter(self._is_aliased, changed):
            self._findings.report(Kind.ALIASED, binding.info.index)
        if self.precision.is_mixed and (shapes := {it.info.shape for it in changed if it not in self.changes.kept}):
            for binding in (it for it in self.bindings if it.is_read_detached and it.info.shape in shapes):
                self._findings.report(Kind.SOURCE, binding.info.index)
        for binding in changed:
            self._findings.report(Kind.CHANGED, binding.info.index, binding.place)
        news: Any = self._order.finish(self._findings.take_news())
        thawed = [self.layout.params[index] for index in findings.of_kind(news, Kind.THAWED)]
        for param in thawed:
            param.trainable = True
        if ended.trains:
            self._complete(thawed)
        if not news:
            return
        for index, place in findings.of_kind(news, Kind.EDITED).items():
            self.changes.require_equal_replicas(self.shards[index], place)
        changes = findings.of_kind(news, Kind.CHANGED)
        if changes:
            self._wait_for_shards()
        for index, place in changes.items():
            binding = self.bindings[index]
            if not ended.trains:
                self.changes.discard(binding)
                if binding not in self.changes.kept:
                    self._changed_in_evaluation[binding] = None
                continue
            if not binding.is_watched:
                binding.is_read_whole = index in self.gradients.used and not binding.info.is_renormalised
            if Finding(Kind.ALIASED, index) not in news:  # other values would cut it off from the user's view of it
                self._keep(binding)
            self.changes.merge(binding, ended.counts, place)
        if ended.trains:
            for index in findings.of_kind(news, Kind.SOURCE):
                self._keep(self.bindings[index])
            self.notes += self._findings.learn(news)

    def _listen(self, listens: bool) -> None:
        """Have `_receive` called as each gradient arrives, or not."""
        if listens != self._is_listening:
            self._is_listening, reference = listens, weakref.ref(self)
            with no_torch_function():
                for binding in self._nonempty:
                    hook = partial(self._arrive, reference, binding.info.index)
                    gradient_hooks.on_gradient(binding.parameter, hook if listens else None)

    @staticmethod
    def _arrive(reference: "weakref.ref[OnDemandEngine]", index: int, parameter: Tensor) -> None:
        """A backward inside the loss's own code leaves its gradients where that code expects them."""
        self = reference()
        if self is not None and self._pass is not None and self._pass.in_backward:
            with no_torch_function():
                if parameter.grad is not None:
                    self._receive(self.bindings[index])

    def _find_homes(self) -> dict[Binding, Tensor]:
        """The memory of the parameters that the model has views of. Moving it to a GPU would untie them anyway."""
        homes = {}
        for index, views in self.layout.views_of_parameters().items() if self.world.device.type == "cpu" else ():
            binding = self.bindings[index]
            if binding.info.never_trains:
                continue
            if (values := binding.values).is_cpu and values.dtype == torch.float32 and values.is_contiguous():
                homes[binding], binding.views = values, views
        if homes:
            self.notes.append(
                f"{findings.subject([it.info for it in homes])} kept whole, as other tensors of the model are views of "
                f"the same memory: {byte_size(sum(it.nbytes for it in homes.values()))} more a rank"
            )
        return homes
