"""The engine interface, and the work that is the same for all engines: passes, and what they show about the model."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import hook_tables, no_torch_function
from harness.compat.torch_scaler import TorchScaler
from harness.config.schema import EngineConfig
from harness.distributed.world import World
from harness.engines import blocks, findings, gradient_hooks, support
from harness.engines.bindings import Binding, untrack
from harness.engines.changes import Changes
from harness.engines.compilation import Compiler
from harness.engines.findings import Finding, Findings, Kind
from harness.engines.gradients import Gradients
from harness.engines.layout import Layout, ParamInfo
from harness.engines.order import Operation, Order
from harness.engines.precision import Precision, seen_as
from harness.engines.recomputation import ModuleSnapshot, Recomputation
from harness.engines.shards import FlatBuffer, list_shards
from harness.engines.tree import model_of
from harness.errors import HarnessError, Refusal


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
    is_first: bool = False  # of its kind
    in_backward: bool = False
    has_ended: bool = False  # whether the user's code is done


class Engine(ABC):
    """Collective. Takes over a model or a Tree, perhaps on the meta device, and holds its master weights.

    The model keeps its own modules and Parameter objects. Gradients are added up over the ranks, in fp32.
    """

    footprint: ClassVar[Footprint] = Footprint()
    root: nn.Module  # the library's own wrapper

    def __init__(self, tree: nn.Module, config: EngineConfig, precision: Precision, world: World) -> None:
        self.tree, self.model, self.config, self.precision, self.world = tree, model_of(tree), config, precision, world
        for parameter in tree.parameters():
            untrack(parameter)
        self.layout = Layout(tree, config.wrap)
        self.group_size = support.shard_group_size(config, world.size, world.local_size)
        self.notes = [*support.check(config), *precision.notes(), *self.layout.notes]
        self.notes += support.idle_options(config, world.device.type, self.group_size == world.size)
        self._findings = Findings(self.layout, precision.dtype.itemsize if self.group_size > 1 else None)
        self._order, self._recomputation = Order(world, self._perform), Recomputation(world.device, self.notes)
        self._pass: Pass | None = None
        self._purposes: set[Hashable] = set()  # of the passes so far
        self._changed_in_evaluation: dict[Binding, None] = {}
        self._updated: list[Binding] = []  # whose shards have changed since the last pass
        self._lent: dict[Binding, None] = {}  # given values of their own between passes
        self._is_listening = self._is_off_limits = False
        blocks.move_to(tree, world.device)
        self.bindings = [Binding(it, self, self.dtype_of(it), world.device) for it in self.layout.params]
        self._nonempty = [binding for binding in self.bindings if binding.info.shape.numel()]
        self._tasks_bindings = [it for it in self.bindings if self.layout.is_tasks(it.info.name)]
        homes = self._find_homes()
        self._buffers = self._shard()
        self.shards = list_shards(self.layout.params, self._buffers, self.group_size, world)
        self.gradients = Gradients(self._buffers, len(self.shards))
        self.changes = Changes(self.shards, world)
        for binding in self.bindings:
            if binding in homes:
                self.changes.keep(binding, homes[binding])
            elif binding.info.is_renormalised:
                self._keep(binding)
        self._listen(True)
        self.compiler = Compiler(self.notes) if config.compile else None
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

    def _perform(self, operation: Operation, following: Operation | None) -> None:  # noqa: B027
        """Collective. Make a call that some rank has asked `Order` for."""

    def _is_aliased(self, binding: Binding) -> bool:
        """Whether the user's code holds a view of values that `_keep` would replace."""
        return False

    def _scope(self, module: nn.Module) -> AbstractContextManager[Any]:
        """A context in which a unit's module can run."""
        return nullcontext()

    def dtype_of(self, param: ParamInfo) -> torch.dtype:
        """The type in which the model sees a parameter that is not kept whole."""
        if param.is_base:
            return seen_as(param, self.precision.dtype, self.world.device)
        if param.teacher is None or param.follows:
            return self._usual_dtype(param)
        if param.teacher.dtype is None:
            return param.dtype
        is_computed_in = param.teacher.dtype == self.precision.dtype
        return seen_as(param, self.precision.dtype, self.world.device) if is_computed_in else torch.float32

    def _usual_dtype(self, param: ParamInfo) -> torch.dtype:
        return torch.float32

    def lives_with_task(self) -> None:
        """Let the task's parameters keep this engine, without which they have no values, for a later Trainer."""
        for binding in (it for it in self._tasks_bindings if not it.has_values):
            binding.hold_owner()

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
        if self.config.activation_checkpointing:
            options += [f"recompute_every={self.config.recompute_every}"] if self.config.recompute_every > 1 else []
            options += ["keep_matmuls"] if self.config.keep_matmuls else []
        return f"{', '.join(options)}; units: {self.layout.description}"

    @property
    def recomputes_all_units(self) -> bool:
        """Whether activation checkpointing is on in full, and no unit has had to do without it."""
        is_selective = self.config.keep_matmuls or self.config.recompute_every > 1
        return self.config.activation_checkpointing and not (is_selective or self._recomputation.exempt)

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
        return self._passing(Pass(True, reduces, counts), ("train", reduces))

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

    def thaw(self, names: list[str]) -> None:
        """Collective. Let these parameters have gradients and optimizer state, as in the run that is resumed."""
        for param in (param for param in self.layout.params if param.name in names):
            param.trainable = True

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

    def _wait_for_shards(self) -> None:
        if self.config.cpu_offload and self.world.device.type == "cuda":
            torch.cuda.synchronize()  # the GPU may still be copying from the pinned shards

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
            with self._running(), self.compiler.running(new.is_first) if self.compiler else nullcontext():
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
    def _arrive(reference: "weakref.ref[Engine]", index: int, parameter: Tensor) -> None:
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
                f"the same memory: {findings.size(sum(it.nbytes for it in homes.values()))} more a rank"
            )
        return homes
