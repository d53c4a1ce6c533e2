"""The base class of the on-demand engines, in which the harness decides when to unshard and reduce.

A *pass* is one run of the model, and a *unit* is a module whose parameters are unsharded together. The *library* is
FSDP2, FSDP1, fairscale or DDP. Each parameter has a *binding*, which points the parameter at its values and tracks its
use. A parameter that the model changes in place is *replicated*: every rank keeps its full values in fp32.

During a pass each rank collects *findings*, such as a parameter that the model has changed in place or unfrozen. The
ranks exchange their findings when the pass ends, and all act on them in the same way.

Between passes, code such as a callback may read and change the full parameters. A sharded engine then *summons* each
parameter that is used: it gathers a copy of the full values. `writeback` copies any changes to the shards.
"""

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
from harness.engines import gradient_hooks
from harness.engines.base import Engine
from harness.engines.layout import ParamInfo
from harness.engines.on_demand.bindings import ParamBinding, TrackedParameter
from harness.engines.on_demand.changes import InPlaceChanges
from harness.engines.on_demand.collective_schedule import CollectiveSchedule, Operation
from harness.engines.on_demand.findings import Finding, FindingKind, ParamFindings, note_subject, of_kind
from harness.engines.on_demand.gradients import Gradients
from harness.engines.shards import FlatBuffer, Shard, list_shards
from harness.engines.transforms import blocks
from harness.engines.transforms.activation_checkpoint import ModuleSnapshot
from harness.errors import BlockingNote, Refusal, byte_size

T = TypeVar("T")

_UNSCALED_BACKWARD = BlockingNote(
    "the loss calls backward() itself, which runs without fp16's loss scale, so small gradients become zero.",
    "Return the whole loss instead, or use precision=bf16.",
)


@dataclass
class Pass:
    """One run of the model: the forward and backward of a micro-batch, or a call without gradients.

    Attributes:
        trains: Whether the pass is a training micro-batch.
        reduces: Whether the pass reduces gradients. Otherwise they accumulate on this rank, as under `no_sync`.
        counts: False if this rank has no samples, and its micro-batch is only a stand-in of weight zero.
        is_last: Whether the micro-batch is the last of its step.
        is_first: Whether no earlier pass has had the same purpose, such as validation.
        in_backward: Whether the engine's backward has begun.
        has_ended: Whether the user's code has returned.
    """

    trains: bool
    reduces: bool = False
    counts: bool = True
    is_last: bool = False
    is_first: bool = False
    in_backward: bool = False
    has_ended: bool = False


class OnDemandEngine(Engine):
    """An engine that replaces none of the model's modules or Parameter objects, and tracks how the model uses them.

    The arguments are those of `Engine`, except that `quantizes` and `is_static` must stay false.

    Attributes:
        bindings: The binding of each parameter, in the order of `layout.params`.
        gradients: The gradients of the current step.
        changes: The replicated parameters, and the merging of in-place changes.
    """

    schedule = "on_demand"
    parameter_class = TrackedParameter
    allows_gradients_in_run = True

    def __post_init__(self) -> None:
        super().__post_init__()
        layout, world = self.layout, self.world
        self._findings = ParamFindings(layout, self.precision.dtype.itemsize if self.group_size > 1 else None)
        self._collectives = CollectiveSchedule(world, self._perform)
        self._pass: Pass | None = None
        self._seen_purposes: set[Hashable] = set()
        self._changed_in_evaluation: dict[ParamBinding, None] = {}
        self._updated: list[ParamBinding] = []  # the parameters whose shards have changed since the last pass
        self._summoned: dict[ParamBinding, None] = {}  # the parameters summoned or assigned since the last pass
        self._has_arrival_hooks = False
        self.bindings = [ParamBinding(param, self, self.dtype_of(param), world.device) for param in layout.params]
        self._nonempty = [binding for binding in self.bindings if binding.info.shape.numel()]
        self._task_bindings = [binding for binding in self.bindings if layout.belongs_to_task(binding.info.name)]
        aliased_storage = self._find_aliased_storage()
        self._buffers = self._shard()
        self.shards = list_shards(layout.params, self._buffers, self.group_size, world)
        self.gradients = Gradients(self._buffers, len(self.shards), self.used)
        self.changes = InPlaceChanges(self.shards, world)
        for binding in self.bindings:
            if binding in aliased_storage:
                self.changes.replicate(binding, aliased_storage[binding])
            elif binding.info.is_renormalised:
                self._replicate_param(binding)
        self._set_arrival_hooks(True)
        blocks.transform(layout, self.config, self._checkpointer, self._unit_context, self.compiler, self.parallel)

    # What a subclass must implement.

    @abstractmethod
    def _shard(self) -> list[FlatBuffer]:
        """Move the parameters' values into the library's storage, and return this rank's buffers.

        The buffers' tensors must stay valid for the life of the engine.
        """

    @abstractmethod
    def _reset_binding(self, binding: ParamBinding) -> None:
        """Put a parameter into the state that it has between passes."""

    @abstractmethod
    def _backward(self, loss: Tensor, trainable: list[ParamBinding]) -> None:
        """Collective. Backpropagate `loss`, where `trainable` lists the parameters that require a gradient now.

        If the pass reduces, no gradient may stay pending, except those of parameters that were unfrozen in this pass.
        """

    @abstractmethod
    def _on_gradient(self, binding: ParamBinding) -> None:
        """Handle the gradient that backward has just accumulated on a parameter."""

    @abstractmethod
    def _finish_gradients(self, unfrozen: list[ParamInfo]) -> None:
        """Collective. Finish the reductions of a training pass, including those of the newly `unfrozen` parameters."""

    # What a subclass may override.

    def _replicate_param(self, binding: ParamBinding) -> None:
        """Replicate a parameter in fp32 on every rank, from the next pass on."""
        self.changes.replicate(binding)

    def _uses_no_sync(self) -> bool:
        """Return whether to reduce only in a step's last micro-batch, which takes memory for all full gradients."""
        return False

    def _pass_context(self) -> AbstractContextManager[Any]:
        """Collective. Return the context in which a pass runs."""
        return nullcontext()

    def _unit_context(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Return a context in which the `forward` of a unit's `module` can be called directly."""
        return nullcontext()

    def _unsharded(self, bindings: list[ParamBinding]) -> AbstractContextManager[Any]:
        """Return a context in which these parameters have their full values."""
        return nullcontext()

    def _perform(self, operation: Operation, prefetch: Operation | None) -> None:
        """Collective. Unshard or reduce a unit as `operation` says, and start the unshard `prefetch`, if given."""

    def _has_external_refs(self, binding: ParamBinding) -> bool:
        """Return whether the user's code holds a view of unsharded values that `_replicate_param` would replace."""
        return False

    # The `Engine` interface.

    def attach_to_task(self) -> None:
        """Make the task's sharded parameters keep this engine alive, so that a later Trainer can read their values."""
        for binding in self._task_bindings:
            if not binding.has_values:
                binding.keep_owner_alive()

    @property
    def reached(self) -> set[int]:
        """The indices of the parameters that have ever got a gradient on this rank."""
        return set(self.gradients.arrivals)

    @property
    def replicated_params(self) -> list[ParamInfo]:
        """The parameters that are replicated in fp32 on every rank."""
        return [binding.info for binding in self.changes.replicated]

    def replicate(self, names: list[str]) -> None:
        """Collective. Replicate the parameters with these `names` in fp32, from the next pass on."""
        for binding in self.bindings:
            if binding.info.name in names:
                self._replicate_param(binding)

    def on_shards_changed(self, shards: list[Shard]) -> None:
        """Make the next pass gather the full values again for those of `shards` whose parameters are replicated."""
        self.changes.invalidate([self.bindings[shard.param.index] for shard in shards])

    def plain_copy(self, values: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """Return plain deep copies of the tree and of `others`.

        The new parameters have the hooks and attributes of the originals. The model's views of parameters become views
        of the new parameters.
        """
        copies = [binding.plain_parameter(tensor) for binding, tensor in zip(self.bindings, values, strict=True)]
        for binding, copy in zip(self.bindings, copies, strict=True):
            memo[id(binding.parameter)] = copy
            for view in binding.views:
                base = copy if view.requires_grad else copy.data
                memo[id(view)] = base.as_strided(view.shape, view.stride(), view.storage_offset())
        tree, others = self._copy_tree(copies, others, memo)
        with no_torch_function():
            for binding, copy in zip(self.bindings, copies, strict=True):
                adopt_hooks(copy, deep_copy(gradient_hooks.user_hook_tables(binding.parameter), memo))
        return tree, others

    def run(self, compute: Callable[[nn.Module], Any], purpose: str = "run") -> Any:
        """Collective. Return `compute(model)`, run without gradients, and undo any changes that it makes to weights.

        Calls with the same `purpose` are expected to run the same units, and share one recorded order of collectives.
        """
        attributes = ModuleSnapshot(self.model, copies=False)
        with self._run_pass(Pass(trains=False), purpose), torch.no_grad(), self.precision.autocast():
            result = compute(self.model)
            # The changes to the weights are about to be undone. The model may have recorded them in an attribute, such
            # as an `is_initialized` flag, so restore the attributes too.
            if self._changed_params():
                attributes.restore()
            return result

    def accumulating(self, last: bool, counts: bool = True) -> AbstractContextManager[None]:
        """Collective. Return the context in which to call `loss` and `backward` for one micro-batch."""
        reduces = last or not self._uses_no_sync()
        current = Pass(trains=True, reduces=reduces, counts=counts, is_last=last)
        return self._run_pass(current, ("train", reduces, self.phase))

    def loss(self, compute: Callable[[nn.Module], Any]) -> Any:
        """Collective. Return `compute(model)`, run in the job's precision."""
        if not self.parallel:
            with self.precision.autocast():
                return compute(self.model)
        self.parallel[0].refuse_own_checkpointing()
        with self.precision.autocast(), self.parallel[0].split.refusing_backward():
            return compute(self.model)

    def backward(self, loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """Collective. Backpropagate `weigh(loss)`.

        If the task's loss function has called `backward` itself, the resulting gradients are weighed and kept too.

        Raises:
            Refusal: If a parameter of a teacher or of LoRA's base now requires a gradient.
        """
        assert self._pass is not None
        with no_torch_function():
            trainable = [binding for binding in self._nonempty if binding.parameter.requires_grad]
            hooked = [
                binding
                for binding in trainable
                if any(hook_tables(binding.parameter)) and gradient_hooks.has_hooks(binding.parameter)
            ]
            for binding in hooked:
                gradient_hooks.require_repeatable(binding.parameter, binding.info.name)
            for binding in self._nonempty:
                if binding.parameter.grad is not None:
                    binding.parameter.grad = weigh(self.gradients.record(binding).detach()).to(binding.values.dtype)
                    self.gradients.stash(binding)
                    if self.precision.name == "fp16" and _UNSCALED_BACKWARD not in self.notes:
                        self.notes.append(_UNSCALED_BACKWARD)
        for binding in trainable:
            if not binding.info.trainable:
                _require_can_train(binding.info)
                self._findings.report(FindingKind.UNFROZEN, binding.info.index)
        for binding in hooked:
            self._findings.report_once(FindingKind.HOOKED, binding.info.index)
        self._pass.in_backward = True
        with gradient_hooks.silenced(binding.parameter for binding in hooked):
            self._backward(weigh(loss), trainable)

    def take_gradients(self) -> list[Tensor | None]:
        """Return the step's gradient for each of `shards`.

        The optimizer is about to update the trainable shards, so their replicated full values are dropped here.
        """
        self.changes.invalidate([binding for binding in self.changes.replicated if binding.info.trainable])
        self._updated = [binding for binding in self._nonempty if binding.info.trainable]
        return self.gradients.take()

    def run_gradient_hooks(self, gradients: list[Tensor | None]) -> None:
        """Collective. Run the user's parameter hooks on `gradients`, in the order in which backward reached them."""
        if known := self._findings.known[FindingKind.HOOKED]:
            in_order = [index for index in self.gradients.arrivals | dict.fromkeys(known) if index in known]
            indices = self.world.broadcast(in_order, 0)
            hooked = [(self.bindings[index].parameter, self.shards[index], gradients[index]) for index in indices]
            is_finite = (gradient is None or gradient.isfinite().all() for gradient in gradients)
            if self.precision.name == "fp16" and not all(is_finite):
                hooked = []  # a hook that clamps would hide the overflow from the gradient scaler
            gradient_hooks.run_all(hooked, self.gradients.used, self.world)
            self.writeback()

    def writeback(self, thoroughly: bool = False) -> list[str]:
        """Write the changes to summoned parameters to the shards, and return the names of the changed parameters.

        With `thoroughly`, the call is collective. It then checks all parameters for changes, and also updates the
        memory that the model's own views of parameters point at.
        """
        if thoroughly:
            self._summoned |= dict.fromkeys(self._changed_params())
        changed = [binding.info.name for binding in self._summoned if binding.is_changed]
        for binding in list(self._summoned):
            self._writeback_param(binding)
        if thoroughly:
            self.changes.refresh_aliased_storage()
        return changed

    def release(self) -> None:
        """Drop all full copies of the parameters, so that the shards may be changed outside an optimizer step."""
        self.writeback()
        self.changes.invalidate(list(self.changes.replicated))
        self._updated = self._nonempty
        self._wait_for_shards()

    @contextmanager
    def forbid_param_access(self) -> Iterator[None]:
        """Collective. Make any use of a parameter's values inside the context raise an error."""
        self.writeback(thoroughly=True)
        for binding in self.bindings:
            binding.watch(True)
        try:
            with super().forbid_param_access():
                yield
        finally:
            for binding in self.bindings:
                binding.watch(False)

    # The `BindingOwner` interface.

    @property
    def in_pass(self) -> bool:
        """Whether a pass is running."""
        return self._pass is not None

    def unsharded(self, bindings: list[ParamBinding]) -> AbstractContextManager[Any]:
        """Return a context in which all `bindings` have their full values. Between passes this is collective.

        Raises:
            HarnessError: Inside `forbid_param_access`.
        """
        self.require_values(bindings[0].info)
        return self._unsharded(bindings)

    def before_change(self, binding: ParamBinding, is_assignment: bool) -> None:
        """Prepare for a change that the user's code may be about to make to the parameter of `binding`.

        Between passes, an assignment (`is_assignment`) is noted for `writeback`. During a pass, activation
        checkpointing is told of the change. In a first pass or an evaluation, the shard is also backed up, so that the
        change can be undone.
        """
        if self._pass is None:
            if is_assignment:
                self._summoned[binding] = None
            return
        self._checkpointer.before_change(binding)
        if self._pass.is_first or not self._pass.trains:
            self.changes.back_up(binding)

    # The work behind both interfaces.

    def _writeback_param(self, binding: ParamBinding) -> None:
        """Copy a summoned parameter's values to its shard if they have changed, and drop the summoned values."""
        del self._summoned[binding]
        if binding.is_changed:
            shard = self.shards[binding.info.index]
            self._wait_for_shards()
            shard.values.copy_(shard.region.take(binding.values))
            self._findings.report(FindingKind.EDITED, binding.info.index, binding.place)
        self.changes.invalidate([binding])
        self._reset_binding(binding)

    @contextmanager
    def _run_pass(self, current: Pass, purpose: Hashable) -> Iterator[None]:
        """Collective. Run the body of the context as the pass `current`. An error undoes its weight changes."""
        for binding in self._task_bindings:
            if binding.info.trainable and binding.parameter is not binding.info.tensor:
                raise Refusal("a later Trainer has taken over this task's parameters.", "Make a task for each Trainer.")
        self.writeback(thoroughly=True)
        ParamBinding.increment_versions(self._updated)
        self._updated = []
        self.changes.begin_pass()
        with no_torch_function():
            for binding in self._nonempty:
                if binding.parameter.grad is not None:  # left by a backward in validation, or between steps
                    binding.parameter.grad = None
        current.is_first = purpose not in self._seen_purposes
        self._seen_purposes.add(purpose)
        self.gradients.counts = current.counts
        watched = self._params_to_watch(current)
        for binding in watched:
            binding.is_read_whole = False
            binding.watch(True)
        self._collectives.begin(purpose)
        self._pass = current
        changed = []
        try:
            with self._pass_context(), self.compiler.running(purpose) if self.compiler else nullcontext():
                try:
                    yield
                    current.has_ended = True
                    changed = self._changed_params()
                    self._finish_pass(current, changed)
                except BaseException:
                    changed = self._changed_params()
                    for binding in changed:
                        self.changes.discard(binding)
                    raise
        finally:
            self._pass = None
            for binding in watched:
                binding.watch(False)
            for binding in [*changed, *self.changes.replicated]:
                self._reset_binding(binding)

    def _params_to_watch(self, current: Pass) -> list[ParamBinding]:
        """Return the parameters whose operations are all to be intercepted in the pass `current`.

        The first training pass of each purpose watches all parameters. Later ones watch only the parameters that are
        known to change.
        """
        if self.config.compile:  # the compiler cannot trace through the interception
            return []
        if current.trains:
            return self.bindings if current.is_first else list(self.changes.replicated)
        # In evaluation, watching serves only to back up a shard before the model changes it. The model can change a
        # shard directly only if the shard is the full parameter (`group_size == 1`), so only then does a first pass
        # watch all parameters. Otherwise, watch those that an earlier evaluation has changed.
        candidates = self.bindings if current.is_first and self.group_size == 1 else self._changed_in_evaluation
        if not candidates:
            return []
        # torch's attention layers would leave their fast path if their parameters intercepted operations.
        attention = (nn.TransformerEncoderLayer, nn.MultiheadAttention)
        layers = [module for module in self.tree.modules() if isinstance(module, attention)]
        exempt = {id(parameter) for layer in layers for parameter in layer.parameters()}
        return [binding for binding in candidates if id(binding.parameter) not in exempt]

    def _changed_params(self) -> list[ParamBinding]:
        return ParamBinding.changed_among(self.bindings)

    def _finish_pass(self, current: Pass, changed: list[ParamBinding]) -> None:
        """Collective. Exchange findings with the other ranks, finish the reductions, and act on all ranks' findings."""
        self.layout.require_unchanged(thoroughly=current.is_first)
        self._report_changes(changed)
        findings: Any = self._collectives.finish(self._findings.take_reported())
        unfrozen = [self.layout.params[index] for index in of_kind(findings, FindingKind.UNFROZEN)]
        for param in unfrozen:
            param.trainable = True
        if current.trains:
            self._finish_gradients(unfrozen)
        if findings:
            self._apply_findings(current, findings)

    def _report_changes(self, changed: list[ParamBinding]) -> None:
        """Report the parameters that the pass has `changed` on this rank, and the likely sources of their values."""
        for binding in changed:
            self._findings.report(FindingKind.CHANGED, binding.info.index, binding.place)
            if self._has_external_refs(binding):
                self._findings.report(FindingKind.ALIASED, binding.info.index)
        # A parameter's new values may be computed from another parameter of the same shape, its *source*. An example is
        # `teacher.lerp_(student.detach(), 0.01)`. The changed parameter is about to be replicated in fp32, and such an
        # operation needs one dtype, so the source must be replicated too.
        shapes = {binding.info.shape for binding in changed if binding not in self.changes.replicated}
        if shapes and self.precision.is_mixed:
            for binding in self.bindings:
                if binding.is_read_detached and binding.info.shape in shapes:
                    self._findings.report(FindingKind.SOURCE, binding.info.index)

    def _apply_findings(self, current: Pass, findings: set[Finding]) -> None:
        """Collective. Merge the weight changes of a training pass into the shards, or undo those of any other pass."""
        for index, place in of_kind(findings, FindingKind.EDITED).items():
            self.changes.require_equal_replicas(self.shards[index], place)
        changes = of_kind(findings, FindingKind.CHANGED)
        if changes:
            self._wait_for_shards()
        if not current.trains:
            for index in changes:
                binding = self.bindings[index]
                self.changes.discard(binding)
                if binding not in self.changes.replicated:
                    self._changed_in_evaluation[binding] = None
            return
        for index, place in changes.items():
            binding = self.bindings[index]
            if not binding.is_watched:
                binding.is_read_whole = index in self.gradients.used and not binding.info.is_renormalised
            # Replication gives the parameter new storage, which would cut it off from a view that the user holds.
            if Finding(FindingKind.ALIASED, index) not in findings:
                self._replicate_param(binding)
            self.changes.merge(binding, current.counts, place)
        for index in of_kind(findings, FindingKind.SOURCE):
            self._replicate_param(self.bindings[index])
        self.notes += self._findings.learn(findings)

    def _set_arrival_hooks(self, enabled: bool) -> None:
        """Register or remove the parameter hooks that call `_on_gradient` as each gradient arrives."""
        if enabled != self._has_arrival_hooks:
            self._has_arrival_hooks = enabled
            reference = weakref.ref(self)
            with no_torch_function():
                for binding in self._nonempty:
                    hook = partial(self._arrival_hook, reference, binding.info.index)
                    gradient_hooks.set_harness_hook(binding.parameter, hook if enabled else None)

    @staticmethod
    def _arrival_hook(reference: "weakref.ref[OnDemandEngine]", index: int, parameter: Tensor) -> None:
        """Call `_on_gradient`, but only in the engine's backward.

        If the user's code calls `backward` itself, it expects to find the gradient in `.grad`, so that is left alone.
        """
        engine = reference()
        if engine is not None and engine._pass is not None and engine._pass.in_backward:
            with no_torch_function():
                if parameter.grad is not None:
                    engine._on_gradient(engine.bindings[index])

    def _find_aliased_storage(self) -> dict[ParamBinding, Tensor]:
        """Find the parameters that the model keeps views of, and return each one's original values.

        A constructor makes such a view with, for example, `self.first_row = self.weight[0]`. The parameter is then
        replicated in its original storage, so that the views follow its updates. This applies to CPU ranks only. Moving
        a model to a GPU separates such views from their parameter in plain PyTorch too.
        """
        if self.world.device.type != "cpu":
            return {}
        aliased = {}
        for index, views in self.layout.views_of_parameters().items():
            binding = self.bindings[index]
            values = binding.values
            is_usable = values.is_cpu and values.dtype == torch.float32 and values.is_contiguous()
            if is_usable and not binding.info.never_trains:
                aliased[binding] = values
                binding.views = views
        if aliased:
            subject = note_subject([binding.info for binding in aliased])
            size = byte_size(sum(values.nbytes for values in aliased.values()))
            self.notes.append(
                f"{subject} kept whole, as other tensors of the model are views of the same memory: {size} more a rank"
            )
        return aliased


def _require_can_train(param: ParamInfo) -> None:
    """Refuse to unfreeze a parameter that was sharded as one that never trains."""
    if param.is_base:
        raise Refusal(
            f"{param.name} now requires a gradient, but it belongs to LoRA's frozen base.",
            "Name it in lora.train, and hold it back with trainer.freeze or a start_step.",
        )
    if param.teacher:
        raise Refusal(
            f"{param.name} now requires a gradient, but {param.teacher.path} was built frozen.",
            "Build it trainable and in training mode, and hold it back with trainer.freeze or a start_step.",
        )
