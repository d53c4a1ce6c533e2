"""One rank's tensor memory and traffic, from a step on fake tensors."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.torch_names import TorchDispatchMode, storage_id, tree_leaves
from harness.config.param_groups import Rule
from harness.config.schema import Config, EngineConfig
from harness.data.loading.batches import Split
from harness.data.loading.order import micro_batch_count
from harness.distributed import global_batch
from harness.engines import blocks, support
from harness.engines.layout import Layout, ParamInfo, Unit
from harness.engines.precision import DTYPES, seen_as
from harness.engines.recomputation import Recomputation
from harness.errors import Refusal, first_line
from harness.init import lora, task_modules, weights
from harness.optim.footprint import optimizer_footprint
from harness.optim.groups import Grouping
from harness.reporting import costs
from harness.tasks.task import TaskAdapter

_RANKS_A_MACHINE = 8  # the hybrid group, unless engine.shard_size says otherwise


@dataclass(frozen=True)
class Workload:
    """What is to be trained, and on how many ranks. Each estimate builds a model and a task of its own."""

    build_model: Callable[[], nn.Module]
    build_task: Callable[[], TaskAdapter]
    optimizer: Any
    rules: list[Rule]
    split: Split
    example: Any
    precision: str
    ranks: int


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank."""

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
        """The device memory in use at the fullest moment."""
        return sum(self.memory.values())


def room_in(memory: float, on_gpu: bool) -> float:
    """The bytes of it that tensors may take. The rest is for fragmentation, and for CUDA's context and workspaces."""
    return (memory - (2**31 if on_gpu else 0)) / 1.1


def estimate(config: Config, work: Workload) -> Estimate:
    """Run one step on fake tensors, and work out what one rank holds and sends."""
    ranks, trainer, precision = work.ranks, config.trainer, work.precision
    share = -(-trainer.batch_size // ranks)
    accumulation = micro_batch_count(share, trainer.micro_batch_size)
    micro_batch = -(-share // accumulation)
    group = support.shard_group_size(config.engine, ranks, min(ranks, _RANKS_A_MACHINE))
    step = _Step(config, work, group, accumulation)
    step.task.expect_training_data(work.split)
    step.run(work.split.collate([work.example] * micro_batch))

    optimizer = optimizer_footprint(step.grouping, trainer.optimizer_kind, group, ranks)
    total = sum(it.numel for it in step.units if not it.is_teachers)
    trainable = sum(it.trainable_numel for it in step.units)
    base = sum(it.shape.numel() for it in step.layout.params if it.is_base)
    teachers = [it for it in step.layout.params if it.teacher]
    resident = {
        "parameters": 4 * (total - base) / group,
        "gradients": 4 * trainable / group,
        "optimizer": optimizer.state + 4 * trainable / group * bool(trainer.ema_decay),
    }
    if base:
        resident["frozen base"] = step.dtype.itemsize * base / group
    if own_weights := sum(it.shape.numel() * _kept_as(it).itemsize for it in teachers if not it.follows):
        resident["teacher"] = own_weights / group
    host = {"host memory": sum(resident.values())} if config.engine.cpu_offload else {}
    if config.checkpoint.asynchronous:  # replicas share the work of saving, so all ranks have equal parts
        host["host memory while saving"] = (resident["parameters"] + resident["optimizer"]) * group / ranks
    memory = {name: size * (not config.engine.cpu_offload) for name, size in resident.items()}
    # Gradients grow while activations shrink, so what counts is each one's size at the peak.
    memory["gradients"] = step.at_peak["gradients"]
    memory |= {"activations": step.at_peak["activations"], "gathered weights and buffers": step.at_peak["engine"]}
    in_update = resident | {"activations": 0.0, "gathered weights and buffers": optimizer.in_step}
    if config.engine.cpu_offload:
        host["host memory"] += optimizer.in_step
    elif sum(in_update.values()) > sum(memory.values()):
        memory = in_update

    inside, across = (group - 1) / group, 1 - group / ranks
    regathered = 0 if config.engine.sharding == "grad_op" else total - sum(it.numel for it in step.roots)
    each_pass = inside * ((total + regathered) * step.dtype.itemsize + 4 * trainable)
    each_pass += inside * sum(
        it.shape.numel() * (step.dtype if it.follows else _kept_as(it)).itemsize for it in teachers
    )
    traffic = accumulation * each_pass + 2 * across * 4 * trainable / group + optimizer.traffic
    return Estimate(config.engine, total, precision, micro_batch, accumulation, memory, host, traffic)


def _kept_as(param: ParamInfo) -> torch.dtype:
    return (param.teacher and param.teacher.dtype) or param.dtype


class _Step(TorchDispatchMode):
    """Follows the live tensors of an unsharded forward and backward, and adds what the engine holds at each moment."""

    def __init__(self, config: Config, work: Workload, group: int, accumulation: int) -> None:
        super().__init__()
        dtype, factory = DTYPES[work.precision], work.build_model
        self._config, self.dtype, self._group, self._ranks = config, dtype, group, work.ranks
        self.footprint = support.ENGINES[config.engine.name].footprint
        self._model = costs.skeleton(lora.applied(factory, config), config.seed).train()
        self.task = work.build_task()
        task_modules.introduce(self.task.inner, self._model, factory, config, dtype)
        self._tree = task_modules.join(self._model, self.task.inner, [])
        weights.freeze(self._tree, config.trainer.freeze)
        self.layout = Layout(self._tree, config.engine.wrap)
        self.grouping = Grouping(self.layout, work.optimizer, work.rules, config.trainer, dtype == torch.float32)
        self.roots = [self.layout.base_root, self.layout.root]
        self.units = [*self.layout.units, *self.roots]
        self.at_peak = {"activations": 0.0, "gradients": 0.0, "engine": 0.0}
        self._live: dict[int, int] = {}
        self._live_bytes = self._full_gradients = 0
        self._gathered = {"": self.layout.root, "the base": self.layout.base_root}
        # From the second micro-batch on, and always under DDP, the whole reduced gradient is there from the start.
        self._reduced = {unit.path: unit for unit in self.units if accumulation > 1 or not self.footprint.gathers}
        self._waiting = {unit.path: sum(param.trainable for param in unit.params) for unit in self.units}

    def run(self, batch: Any) -> None:
        config, mixed, cpu = self._config, self.dtype != torch.float32, torch.device("cpu")
        task = self.task
        task.count(batch, 1)
        mode, batch = costs.make_fake(self._tree, batch, torch.float32)
        with mode:
            for param in (it for it in self.layout.params if self.footprint.gathers or it.is_base):
                param.replace(torch.empty(param.shape, dtype=seen_as(param, self.dtype, cpu)))
        for unit in self.units:
            for param in (param for param in unit.params if param.trainable):
                param.tensor.register_post_accumulate_grad_hook(partial(self._got_gradient, unit))
        for unit in self.layout.units:
            unit.module.register_forward_pre_hook(lambda *_, unit=unit: self._gathered.update({unit.path: unit}))
            unit.module.register_forward_hook(partial(self._after_forward, unit))
        blocks.transform(self.layout, config.engine, Recomputation(cpu, []), lambda _: nullcontext(), None)
        self._live = {storage_id(param.tensor.untyped_storage()): 0 for param in self.layout.params}
        try:
            with global_batch.running(global_batch.Share(alone=self._ranks)), mode, self:
                with torch.autocast("cpu", self.dtype if mixed else None, enabled=mixed):
                    loss = task.loss(self._model, batch)
                loss.backward()
        except (RuntimeError, TypeError) as error:
            raise Refusal(f"the model cannot run on tensors with no values: {first_line(error)}") from None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if storage_id(storage) not in self._live:
                self._live[storage_id(storage)] = storage.nbytes()
                self._live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, storage_id(storage))
                self._measure()
        return result

    def _freed(self, storage: int) -> None:
        self._live_bytes -= self._live.pop(storage)

    def _after_forward(self, unit: Unit, _module: Any, _inputs: Any, output: Any) -> None:
        if self._config.engine.sharding != "grad_op":
            self._gathered.pop(unit.path, None)
            for leaf in tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.requires_grad and (self._waiting[unit.path] or unit.never_trains):
                    leaf.register_hook(lambda _: self._regather(unit))

    def _regather(self, unit: Unit) -> None:
        """No gradient of its own says when backward has left a frozen unit, so the next gather frees it."""
        self._gathered = {key: it for key, it in self._gathered.items() if not (it.path and it.never_trains)}
        self._gathered[unit.path] = unit

    def _got_gradient(self, unit: Unit, parameter: Tensor) -> None:
        if not self.footprint.gathers:
            parameter.grad = None  # copied into DDP's bucket
            return
        self._full_gradients += parameter.nbytes
        self._waiting[unit.path] -= 1
        if not self._waiting[unit.path]:
            self._gathered.pop(unit.path, None)
            self._measure(reducing=4 * unit.numel * self.footprint.gradient_copies)
            self._reduced[unit.path] = unit
            for param in (param for param in unit.params if param.trainable):
                self._full_gradients -= param.tensor.nbytes
                param.tensor.grad = None

    def _measure(self, reducing: float = 0.0) -> None:
        gathered = 0.0
        if self.footprint.gathers and (self._group > 1 or self.dtype != torch.float32):
            largest = max((unit.numel for unit in self._gathered.values() if unit.path), default=0)
            held = sum(unit.numel for unit in self._gathered.values())
            gathered = (held + self.footprint.gather_copies * largest) * self.dtype.itemsize
        reduced = sum(unit.trainable_numel for unit in self._reduced.values()) * (not self._config.engine.cpu_offload)
        now = {
            "activations": self._live_bytes - self._full_gradients,
            "gradients": 4 * reduced / self._group,
            "engine": gathered + reducing + self._full_gradients,
        }
        if sum(now.values()) > sum(self.at_peak.values()):
            self.at_peak = now
