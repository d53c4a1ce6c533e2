"""The engine interface. The rest of the harness uses only this, whatever library and schedule lie behind it.

A *pass* is one run of the model: a micro-batch's forward and backward, or one call without gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import parameter_slots
from harness.compat.torch_scaler import TorchScaler
from harness.config.schema import EngineConfig
from harness.distributed.mesh import Mesh
from harness.distributed.world import World
from harness.engines import blocks, support
from harness.engines.compilation import Compiler
from harness.engines.layout import Layout, ParamInfo
from harness.engines.precision import Precision, seen_as
from harness.engines.recomputation import Recomputation
from harness.engines.shards import Shard
from harness.engines.tree import model_of

T = TypeVar("T")


class Engine(ABC):
    """Collective. Takes over a model or a Tree, perhaps on the meta device, and holds its master weights.

    Gradients are added up over the data-parallel ranks, in fp32.

    Args:
        layout: The tree's parameters and units.
        config: The `engine` section.
        precision: The number format to compute in.
        world: The job's ranks.
        mesh: How those ranks are arranged.
    """

    schedule: ClassVar[str]  # the value of engine.schedule that this class implements
    root: nn.Module  # the library's own wrapper
    shards: list[Shard]  # this rank's part of each parameter, in the order of `layout.params`

    def __init__(self, layout: Layout, config: EngineConfig, precision: Precision, world: World, mesh: Mesh) -> None:
        self.layout, self.config, self.precision, self.world, self.mesh = layout, config, precision, world, mesh
        self.tree, self.model = layout.root.module, model_of(layout.root.module)
        self.group_size = world.size // mesh.dims.dp_replicate  # how many ranks together hold one copy of the model
        self.notes = [*support.check(config), *precision.notes(), *layout.notes]
        self.notes += support.idle_options(config, world.device.type, self.group_size == world.size)
        self.compiler = Compiler(self.notes) if config.compile else None
        self.schedule_reason = ""  # why this schedule runs, for the start-up lines
        self.used: set[int] = set()  # the parameters that have got a gradient from this rank's samples in this step
        self.is_static = False  # whether all ranks are known to run the same layers, whatever their samples
        self.watches_collectives = False  # whether the engine itself looks at the collective calls of the user's code
        self.cure_for_difference = ""  # if not empty, a first step that differs from plain PyTorch's ends the run
        self._recomputation = Recomputation(world.device, self.notes)
        blocks.move_to(self.tree, world.device)

    @abstractmethod
    def run(self, compute: Callable[[nn.Module], T], purpose: str = "run") -> T:
        """Collective. Call `compute(model)` in the job's precision, without gradients. It cannot change the weights.

        Calls with the same `purpose` are expected to run the same units, if that is "validate" or "predict".
        """

    @abstractmethod
    def accumulating(self, last: bool, counts: bool = True) -> AbstractContextManager[None]:
        """Collective. Around `loss` and `backward` for one micro-batch, which `counts` unless it is padding."""

    @abstractmethod
    def loss(self, compute: Callable[[nn.Module], T]) -> T:
        """Collective. Call `compute(model)` in the job's precision."""

    @abstractmethod
    def backward(self, loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """Collective. Backpropagate `weigh(loss)`."""

    @abstractmethod
    def take_gradients(self) -> list[Tensor | None]:
        """The step's gradient for each of `shards`; None if the parameter is frozen, or its unit did not run."""

    @abstractmethod
    def settle(self, thoroughly: bool = False) -> list[str]:
        """Call before reading the shards: write to them what the user's code has changed since the last pass.

        Returns those parameters' names. Done `thoroughly` it is collective, finds those too that were changed in the
        shards themselves, and updates the model's views of parameters.
        """

    @abstractmethod
    def release(self) -> None:
        """Call before changing the shards outside an optimizer's step, so that the change is safe and takes effect."""

    @abstractmethod
    def off_limits(self) -> AbstractContextManager[None]:
        """Collective. Inside the block, any use of a parameter's values raises an error."""

    @abstractmethod
    def plain_copy(self, values: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """A deep copy of the tree, and of `others` that may refer to it, as they were before the engine took over.

        Args:
            values: The whole values for each of the copy's parameters.
            others: What to copy together with the tree.
            memo: The memo for `copy.deepcopy`, with whatever the copies are to share with the originals.
        """

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors that stand for the parameters in autograd's graph."""
        return list(self.tree.parameters())

    @property
    def reached(self) -> set[int]:
        """The parameters that a backward on this rank has given a gradient in the first step."""
        return self.used

    @property
    def kept_whole(self) -> list[ParamInfo]:
        """The parameters that every rank keeps whole and in fp32, because the model changes them as it runs."""
        return []

    def keep_whole(self, names: list[str]) -> None:  # noqa: B027
        """Collective. Keep these parameters whole, as the run that wrote a checkpoint did."""

    def shards_changed(self, shards: list[Shard]) -> None:  # noqa: B027
        """Hear that frozen shards have got new values, as those of a moving average do with each update."""

    def run_gradient_hooks(self, gradients: list[Tensor | None]) -> None:  # noqa: B027
        """Collective. Pass a step's unscaled gradients through the hooks that the user has put on parameters."""

    def lives_with_task(self) -> None:  # noqa: B027
        """Let the task's parameters keep this engine, without which they have no values, for a later Trainer."""

    def thaw(self, names: list[str]) -> None:
        """Collective. Let these parameters have gradients and optimizer state, as in the run that is resumed."""
        for param in (param for param in self.layout.params if param.name in names):
            param.trainable = True

    def dtype_of(self, param: ParamInfo) -> torch.dtype:
        """The type in which the model sees a parameter that is not kept whole."""
        in_half = seen_as(param, self.precision.dtype, self.world.device)
        if param.is_base:
            return in_half
        if param.teacher is None or param.follows:
            return in_half if support.ENGINES[self.config.name].footprint.gathers else torch.float32
        if param.teacher.dtype is None:
            return param.dtype
        return in_half if param.teacher.dtype == self.precision.dtype else torch.float32

    def make_scaler(self) -> torch.amp.GradScaler:
        """The gradient scaler for fp16."""
        config = self.precision.config
        return TorchScaler(self.world.device.type, config.init_scale, growth_interval=config.growth_interval)

    def describe(self) -> str:
        """The engine, its options and its units, for the start-up lines."""
        able = support.ENGINES[self.config.name]
        options = [self.config.name, f"sharding={self.config.sharding}" if able.footprint.gathers else "not sharded"]
        if able.flattens:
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

    def _copy_around(self, twins: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """The copies for `plain_copy`, with these parameters, to which the memo already maps the originals."""
        with torch.no_grad():
            tree, others = deep_copy((self.tree, others), memo)
        for param, twin in zip(self.layout.params, twins, strict=True):
            for path, _, attribute in (name.rpartition(".") for name in param.names):
                parameter_slots(tree.get_submodule(path))[attribute] = twin  # TorchScript makes copies of its own
            vars(twin).update(deep_copy(dict(vars(twin)), memo))
        return tree, others

    def _wait_for_shards(self) -> None:
        if self.config.cpu_offload and self.world.device.type == "cuda":
            torch.cuda.synchronize()  # the GPU may still be copying from the pinned shards
