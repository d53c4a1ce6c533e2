"""Estimates one rank's tensor memory and communication, for `harness plan` and for the `auto` choices.

One micro-batch is run through an unsharded model on fake tensors, which have shapes but no memory. A dispatch mode
counts the bytes of the tensors that are alive, and hooks add what the engine would hold at each moment. Shards,
optimizer state and traffic follow by arithmetic. Master weights and gradients are fp32, and so take 4 bytes per
element.

A *unit* is a set of parameters that the engine unshards together, usually those of one block. The *root unit* has the
path "", and holds the parameters outside all blocks.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.compat.torch_names import GROUPED_MM, TorchDispatchMode, storage_id, tree_leaves
from harness.config.param_groups import ParamGroupRule
from harness.config.schema import Config, EngineConfig
from harness.config.sections import ModelSettings
from harness.data.loading.batches import Split
from harness.data.loading.order import micro_batch_count
from harness.distributed import global_batch
from harness.distributed.failure import memory_advice
from harness.distributed.mesh import ParallelDims
from harness.engines import python_state, registry, support
from harness.engines.layout import Layout, ParamInfo, Unit
from harness.engines.native import static
from harness.engines.transforms import blocks, quantization, splitting
from harness.engines.transforms.activation_checkpoint import ActivationCheckpointer
from harness.engines.transforms.precision import DTYPES, compute_dtype_of
from harness.errors import Refusal, first_line
from harness.init import lora, task_modules, weights
from harness.optim.groups import Grouping
from harness.optim.phases import Phase
from harness.planning import costs
from harness.planning.optimizer_memory import optimizer_footprint
from harness.planning.simulated import SimulatedGroups, SimulatedHostCopy, without_needless_masks
from harness.tasks.task import TaskAdapter

RANKS_PER_MACHINE = 8  # the assumed size of a hybrid shard group, unless `engine.shard_size` is set
_UNSHARDED = "gathered weights and buffers"  # the name of a row in the output of `harness plan`


@dataclass(frozen=True)
class Workload:
    """What is to be trained, and on how many ranks.

    Attributes:
        build_model: Builds a new model. Each estimate needs its own model, since an estimate replaces the model's
            tensors with fake ones.
        build_task: Builds a new task.
        optimizer: The main optimizer, as a `_target_` spec or a factory.
        rules: The items of `param_groups`.
        split: The training data, for its collate function.
        example: The largest sample. It is the worst case, since a batch is padded to its largest sample.
        precision: The name of the precision, which must not be `auto`.
        ranks: The number of ranks in the job.
    """

    build_model: Callable[[], nn.Module]
    build_task: Callable[[], TaskAdapter]
    optimizer: Any
    rules: list[ParamGroupRule]
    split: Split
    example: Any
    precision: str
    ranks: int


@dataclass(frozen=True)
class MemoryEstimate:
    """What one rank holds and sends.

    Attributes:
        engine: The engine settings that were assumed.
        parameters: The number of parameters in the model and the task, not counting teacher models.
        precision: The name of the precision that was assumed.
        micro_batch: The number of samples in one micro-batch.
        accumulation: The number of micro-batches in one step.
        memory: The bytes on the device at the peak, by category, such as "gradients" or "activations".
        host_memory: The bytes on the host, for offloading and for saving in the background.
        traffic: The bytes that the rank sends in one step.
    """

    engine: EngineConfig
    parameters: int
    precision: str
    micro_batch: int
    accumulation: int
    memory: dict[str, float]
    host_memory: dict[str, float]
    traffic: float

    @property
    def peak(self) -> float:
        """The most bytes that tensors take on the device at any moment."""
        return sum(self.memory.values())

    @property
    def advice(self) -> str:
        """A sentence that tells the user how this job could use less memory."""
        return memory_advice(
            micro_batch=self.micro_batch == 1,
            checkpointing=self.engine.activation_checkpointing,
            half=self.precision != "fp32",
            offload=self.engine.cpu_offload,
        )


def usable_memory(memory: float, on_gpu: bool) -> float:
    """Return how many of a device's `memory` bytes tensors may take.

    A margin of 10% is left for fragmentation. If the device is a GPU (`on_gpu`), 2 GiB are also left for CUDA's context
    and workspaces.
    """
    return (memory - (2**31 if on_gpu else 0)) / 1.1


def estimate(config: Config, work: Workload) -> MemoryEstimate:
    """Estimate what one rank holds and sends when `work` is trained under `config`.

    Raises:
        Refusal: The model cannot run on fake tensors.
    """
    ranks, trainer, offloads = work.ranks, config.trainer, config.engine.cpu_offload
    support.check(config.engine, bool(config.lora.quantize))
    dims = registry.parallel_dims(config.engine, ranks, min(ranks, RANKS_PER_MACHINE))
    group_size, data_ranks = ranks // dims.dp_replicate, ranks // (dims.tp * dims.cp)
    local_batch = -(-max(trainer.batch_sizes.all) // data_ranks)
    accumulation = micro_batch_count(local_batch, trainer.micro_batch_size)
    micro_batch = -(-local_batch // accumulation)
    with python_state.remember_caches():
        steps = [_SimulatedStep(config, work, dims, accumulation)]
        steps += [_SimulatedStep(config, work, dims, accumulation) for _ in steps[0].grouping.phases[1:]]
        # A task's phases run one after the other, so each phase is simulated separately and the largest peak counts.
        for number, step in enumerate(steps):
            step.task.expect_training_data(work.split)
            step.run(work.split.collate([work.example] * micro_batch), step.grouping.phases[number])
    step = max(steps, key=lambda step: sum(step.at_peak.values()))
    optimizer = optimizer_footprint(step.grouping, trainer.optimizer_kind, group_size, ranks, step.share_of)

    # First count the shards, which a rank holds all the time.
    params = step.layout.params

    def in_shards(chosen: Iterable[ParamInfo], itemsize: Callable[[ParamInfo], float] = lambda _: 4) -> float:
        return sum(param.shape.numel() * step.share_of(param) * itemsize(param) for param in chosen)

    gradient_bytes = in_shards(param for param in params if param.trainable)
    resident = {
        "parameters": in_shards(param for param in params if not param.never_trains),
        "gradients": gradient_bytes,
        "optimizer": optimizer.state + (gradient_bytes if trainer.ema_decay else 0),
    }
    if base_bytes := in_shards((param for param in params if param.is_base), step.itemsize_of):
        resident["frozen base"] = base_bytes
    if teacher_bytes := in_shards((param for param in params if param.teacher and not param.follows), step.itemsize_of):
        resident["teacher"] = teacher_bytes
    host = {"host memory": sum(resident.values()) + optimizer.in_step} if offloads else {}
    if step.offloaded:
        host["host memory for activations"] = sum(step.offloaded)
    if config.checkpoint.asynchronous:  # Replicas share the work of a save, so all ranks copy equal parts.
        host["host memory while saving"] = (resident["parameters"] + resident["optimizer"]) * group_size / ranks

    # The peak lies either in the forward and backward, or in the optimizer's update. During backward, gradients grow
    # while activations shrink. `at_peak` has the size of each at the moment when their sum is largest.
    memory = (dict.fromkeys(resident, 0.0) if offloads else resident) | step.at_peak
    in_update = resident | {"activations": 0.0, _UNSHARDED: optimizer.in_step}
    if not offloads and sum(in_update.values()) > sum(memory.values()):
        memory = in_update

    # Each micro-batch gathers weights and reduces gradients inside the shard group. Replicas all-reduce once a step.
    in_group = step.groups.sent_bytes
    for unit in step.units:
        is_regathered = unit.path and config.engine.sharding != "grad_op" and not unit.belongs_to_teacher
        for param in unit.params:
            moved = (2 if is_regathered else 1) * step.itemsize_of(param) + 4 * param.trainable
            in_group += moved * (param.local_shape.numel() - param.shape.numel() * step.share_of(param))
    whole_on_tp_ranks = in_shards(param for param in params if param.trainable and not param.cut)
    between_replicas = 2 * ((1 - 1 / dims.dp_replicate) * gradient_bytes + (1 - 1 / dims.tp) * whole_on_tp_ranks)
    traffic = len(steps) * accumulation * in_group + between_replicas + optimizer.traffic
    total = sum(param.shape.numel() for param in params if not param.teacher)
    return MemoryEstimate(config.engine, total, work.precision, micro_batch, accumulation, memory, host, traffic)


class _UnitSizes(NamedTuple):
    """The bytes that one unit takes on a rank."""

    unsharded: float
    full_gradient: float  # in fp32
    gradient_shard: float


class _SimulatedStep(TorchDispatchMode):
    """Follows the live tensors of an unsharded forward and backward, and adds what the engine holds at each moment.

    Attributes:
        at_peak: The bytes of gradient shards, activations and unsharded tensors, when their sum was largest.
        offloaded: The size of each storage that `engine.offload_activations` has moved to the host.
    """

    def __init__(self, config: Config, work: Workload, dims: ParallelDims, accumulation: int) -> None:
        super().__init__()
        self._engine, self._dims, self._data_ranks = config.engine, dims, work.ranks // (dims.tp * dims.cp)
        self.dtype = DTYPES[work.precision]
        self._is_mixed = self.dtype != torch.float32
        settings = ModelSettings.of(config)
        self._model = costs.skeleton(lora.with_adapters(work.build_model, settings), config.seed).train()
        self.task = work.build_task()
        task_modules.show_model_to_task(self.task.inner, self._model, work.build_model, settings, self.dtype)
        self._tree = task_modules.build_module_tree(self._model, self.task.inner, [])
        weights.freeze(self._tree, config.trainer.freeze)
        self.layout = Layout(self._tree, config.engine.wrap)
        in_fp32 = not self._is_mixed
        self.grouping = Grouping(self.layout, work.optimizer, work.rules, config.trainer, in_fp32, self.task.phases)
        self.groups = SimulatedGroups(dims)
        quantizes = bool(config.lora.quantize)
        self._footprint = registry.footprint(config.engine, quantizes, static.why_not_static(self.layout))
        self._parallel = splitting.split_layers(self.layout, config.engine, self.groups, quantizes, draws=False)
        self.units = [*self.layout.units, self.layout.base_root, self.layout.root]
        self._sizes = {unit: self._sizes_of(unit) for unit in self.units}
        self.offloaded: list[int] = []
        self.at_peak = {"gradients": 0.0, "activations": 0.0, _UNSHARDED: 0.0}
        self._live: dict[int, int] = {}  # the bytes of each live storage, by its id
        self._live_bytes = 0
        # The bytes of the full gradients that cannot be reduced until their unit has all its gradients.
        self._unreduced_bytes = 0
        # These are the units that are unsharded at the moment, by path. Under LoRA, the frozen base weights outside the
        # blocks form the unit `base_root`. Its path is "", like the root unit's, so it gets the made-up key "the base".
        self._unsharded = {"": self.layout.root, "the base": self.layout.base_root}
        # These are the units whose reduced gradients take memory, by path. From the second micro-batch on, and always
        # under DDP, all units have such gradients before the forward begins.
        self._reduced = {unit.path: unit for unit in self.units if accumulation > 1 or not self._footprint.gathers}
        self._missing_gradients = {unit.path: sum(param.trainable for param in unit.params) for unit in self.units}

    def share_of(self, param: ParamInfo) -> float:
        """Return the fraction of `param` that lies in this rank's shard."""
        is_expert = param.cut is not None and param.cut.group is self.groups.ep
        ranks = self._dims.expert_shard if is_expert else self._dims.dp_shard
        return param.local_shape.numel() / max(1, param.shape.numel()) / ranks

    def itemsize_of(self, param: ParamInfo) -> float:
        """Return the bytes that an element of `param` takes while the parameter is unsharded."""
        if param.is_quantized:
            return quantization.packed_shape(quantization.BLOCK, torch.uint8).numel() / quantization.BLOCK
        is_kept_as_given = param.teacher and not param.follows
        return ((param.teacher and param.teacher.dtype) or param.dtype if is_kept_as_given else self.dtype).itemsize

    def _sizes_of(self, unit: Unit) -> _UnitSizes:
        trainable = [param for param in unit.params if param.trainable]
        return _UnitSizes(
            sum(param.local_shape.numel() * self.itemsize_of(param) for param in unit.params),
            4 * sum(param.local_shape.numel() for param in unit.params),
            4 * sum(param.shape.numel() * self.share_of(param) for param in trainable),
        )

    def run(self, batch: Any, phase: Phase) -> None:
        """Run the forward and backward of the micro-batch `batch` in the task's `phase`, and record the peak.

        Raises:
            Refusal: The model cannot run on fake tensors.
        """
        cpu = torch.device("cpu")
        self.task.count(batch, 1)
        mode, batch = costs.make_fake(self._tree, batch)
        with mode:
            for param in self.layout.params:
                if self._footprint.gathers or param.is_base:
                    dtype, shape = compute_dtype_of(param, self.dtype, cpu), param.local_shape
                    shape = quantization.packed_shape(shape.numel(), dtype) if param.is_quantized else shape
                    param.replace(torch.empty(shape, dtype=dtype))
        for unit in self.units:
            for param in unit.params:
                if param.trainable and param.index in phase.idle:
                    param.tensor.requires_grad_(False)
                    self._missing_gradients[unit.path] -= 1
                elif param.trainable:
                    param.tensor.register_post_accumulate_grad_hook(partial(self._on_gradient, unit))
        for unit in self.layout.units:
            unit.module.register_forward_pre_hook(lambda *_, unit=unit: self._unsharded.update({unit.path: unit}))
            unit.module.register_forward_hook(partial(self._after_forward, unit))
        checkpointer, to_host = ActivationCheckpointer(cpu, []), partial(SimulatedHostCopy, self.offloaded)
        blocks.transform(self.layout, self._engine, checkpointer, nullcontext, None, self._parallel, to_host)
        # Parameters are counted separately, so they and their views must not count as activations.
        self._live = {storage_id(param.tensor.untyped_storage()): 0 for param in self.layout.params}
        try:
            with (
                global_batch.micro_batch_context(global_batch.MicroBatchContext(simulated_ranks=self._data_ranks)),
                without_needless_masks(batch),
                mode,
                self,
            ):
                with torch.autocast("cpu", self.dtype if self._is_mixed else None, enabled=self._is_mixed):
                    loss = self.task.in_phase(phase.name).loss(self._model, batch)
                loss.backward()
        except (RuntimeError, TypeError) as error:
            raise Refusal(f"the model cannot run on tensors with no values: {first_line(error)}") from None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _grouped_product(*args[:3]) if func is GROUPED_MM else func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if (key := storage_id(storage)) not in self._live:
                self._live[key] = storage.nbytes()
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._on_free, key)
                self._measure()
        return result

    def _on_free(self, key: int) -> None:
        self._live_bytes -= self._live.pop(key)

    def _after_forward(self, unit: Unit, _module: Any, _inputs: Any, output: Any) -> None:
        """Reshard the unit, and have it unsharded again when backward reaches its output."""
        if self._engine.sharding == "grad_op":
            return
        self._unsharded.pop(unit.path, None)
        if self._missing_gradients[unit.path] or unit.never_trains:
            for leaf in tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.requires_grad:
                    leaf.register_hook(lambda _: self._unshard_for_backward(unit))

    def _unshard_for_backward(self, unit: Unit) -> None:
        """Unshard the unit, and reshard all frozen units.

        A frozen unit gets no gradient, so `_on_gradient` never reshards it.
        """
        self._unsharded = {
            key: other for key, other in self._unsharded.items() if not (other.path and other.never_trains)
        }
        self._unsharded[unit.path] = unit

    def _on_gradient(self, unit: Unit, parameter: Tensor) -> None:
        """Count a new gradient. Once the unit has all its gradients, reshard it and reduce them."""
        if not self._footprint.gathers:
            parameter.grad = None  # DDP copies the gradient into a bucket, which `_reduced` counts.
            return
        self._unreduced_bytes += parameter.nbytes
        self._missing_gradients[unit.path] -= 1
        if not self._missing_gradients[unit.path]:
            self._unsharded.pop(unit.path, None)
            self._measure(reduce_buffers=self._sizes[unit].full_gradient * self._footprint.gradient_copies)
            self._reduced[unit.path] = unit
            for param in unit.params:
                if param.tensor.grad is not None:
                    self._unreduced_bytes -= param.tensor.nbytes
                    param.tensor.grad = None

    def _measure(self, reduce_buffers: float = 0.0) -> None:
        """Add up the memory at this moment, and keep it in `at_peak` if it is the most so far."""
        unsharded_bytes = 0.0
        # If a single rank holds the whole fp32 shard and computes in fp32, the engine makes no unsharded copy.
        if self._footprint.gathers and (self._dims.dp_shard > 1 or self._is_mixed):
            held = [(unit.path, self._sizes[unit].unsharded) for unit in self._unsharded.values()]
            largest = max((size for path, size in held if path), default=0)
            unsharded_bytes = sum(size for _, size in held) + self._footprint.gather_copies * largest
        reduced: Iterable[Unit] = () if self._engine.cpu_offload else self._reduced.values()
        now = {
            "gradients": sum(self._sizes[unit].gradient_shard for unit in reduced),
            "activations": self._live_bytes - self._unreduced_bytes,
            _UNSHARDED: unsharded_bytes + reduce_buffers + self._unreduced_bytes,
        }
        if sum(now.values()) > sum(self.at_peak.values()):
            self.at_peak = now


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Return a tensor shaped like the result of `grouped_mm`. torch's own shape rule for that operator refuses fp32."""
    groups = left.shape[:1] if offsets is None else offsets.shape
    return left.new_empty(*(groups if left.dim() == right.dim() else ()), left.shape[-2], right.shape[-1])
