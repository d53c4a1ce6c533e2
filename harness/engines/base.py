"""The engine interface, which hides from the rest of the harness whether FSDP2, FSDP1, fairscale or DDP runs the model.

A *pass* is one run of the model: the forward and backward of one micro-batch, or one call without gradients. A training
step calls `loss` and `backward` inside `accumulating` for each micro-batch, and then `take_gradients`. The optimizer
updates the values of `shards` in place.

Other terms in this file:

- A *unit* is a module whose parameters are unsharded together, usually one block of the model.
- The *task* defines the loss. It may have modules of its own, and a *teacher* is such a module that never trains.
- *LoRA's base* is the set of frozen, pretrained parameters of a model that trains with LoRA.
- *Padding* is a stand-in micro-batch of weight zero. A rank without samples runs one to join the collective calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import parameter_slots
from harness.compat.torch_scaler import TorchScaler
from harness.config.schema import EngineConfig
from harness.distributed.mesh import Mesh
from harness.distributed.world import World
from harness.engines import support
from harness.engines.layout import Layout, ParamInfo
from harness.engines.shards import Shard
from harness.engines.transforms import blocks, splitting
from harness.engines.transforms.activation_checkpoint import ActivationCheckpointer
from harness.engines.transforms.compilation import Compiler
from harness.engines.transforms.precision import Precision, compute_dtype_of
from harness.engines.tree import model_of
from harness.errors import HarnessError
from harness.parallel.groups import Groups

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Engine(ABC):
    """Collective. Takes over the parameters of a model or a `ModuleTree`, and holds their master weights.

    The parameters may be on the meta device. Gradients are summed, not averaged, over the data-parallel ranks in fp32.

    Args:
        layout: The parameters and units of the model, and of the task's modules.
        config: The `engine` section of the config.
        precision: The number format to compute in.
        world: The job's ranks.
        mesh: The arrangement of the ranks into replicas and shards.
        quantizes: Whether to keep LoRA's base in 4 bits.
        is_static: Whether all ranks are known to run the same layers, whatever their samples.

    Attributes:
        schedule: The value of `engine.schedule` that the class implements.
        allows_gradients_in_run: Whether code inside `run` may enable autograd and use it.
        root: The outermost module that FSDP or DDP has wrapped.
        shards: This rank's shard of each parameter, in the order of `layout.params`.
        tree: The model together with the task's modules.
        model: The user's model alone.
        group_size: The number of ranks that together hold one copy of the model.
        parallel: The models that tensor, context or expert parallelism divides: the user's model, and then each teacher
            of the same class and shapes. The list is empty without such parallelism.
        notes: Remarks for the user. The engine appends to the list as it learns about the model.
        schedule_reason: Why this schedule was chosen. The job prints the reason when it starts.
        used: The indices of the parameters that got a gradient from this rank's samples in this step.
        phase: The name of the task's phase that is training, such as the update of a GAN's generator. It is empty if
            the task has no phases.
        idle: The indices of the parameters that only the task's other phases update. They need no gradients.
        is_split_checked: Whether the output of the `parallel` models has been compared with their output unsplit.
        parameter_class: The class that the engine mixes into the class of each parameter that user code can reach.
        watches_collectives: Whether the engine itself checks the collective calls of the user's code.
        first_step_cure: The advice to give if the first step differs from plain PyTorch's. It may be empty.
    """

    schedule: ClassVar[str]
    parameter_class: ClassVar[type]
    allows_gradients_in_run: ClassVar[bool] = False
    watches_collectives: ClassVar[bool] = False
    first_step_cure: ClassVar[str] = ""

    layout: Layout
    config: EngineConfig
    precision: Precision
    world: World
    mesh: Mesh
    quantizes: bool = False
    is_static: bool = False
    root: nn.Module = field(init=False)
    shards: list[Shard] = field(init=False)

    def __post_init__(self) -> None:
        layout, config, world = self.layout, self.config, self.world
        self.tree, self.model = layout.root.module, model_of(layout.root.module)
        self.group_size = world.size // self.mesh.dims.dp_replicate
        self.notes = [*support.check(config), *self.precision.notes(), *layout.notes]
        self.notes += support.idle_options(config, world.device.type, self.group_size == world.size)
        self.compiler = Compiler(self.notes) if config.compile else None
        self.schedule_reason = ""
        self.used: set[int] = set()
        self.phase = ""
        self.idle: frozenset[int] = frozenset()
        self.is_split_checked = self._is_access_forbidden = False
        self._checkpointer = ActivationCheckpointer(world.device, self.notes)
        blocks.move_buffers(self.tree, world.device)
        self.parallel = splitting.split_layers(layout, config, Groups(self.mesh), self.quantizes)

    @abstractmethod
    def run(self, compute: Callable[[nn.Module], T], purpose: str = "run") -> T:
        """Collective. Return `compute(model)`, run in the job's precision and without gradients.

        The call leaves the weights as they were. `purpose` names the kind of call. The engine expects all calls with
        the purpose "validate" to run the same units, and expects the same of all calls with the purpose "predict".
        """

    @abstractmethod
    def accumulating(self, last: bool, counts: bool = True) -> AbstractContextManager[None]:
        """Collective. Return the context in which to call `loss` and `backward` for one micro-batch.

        Args:
            last: Whether the micro-batch is the last of its step.
            counts: False if this rank's micro-batch is only padding.
        """

    @abstractmethod
    def loss(self, compute: Callable[[nn.Module], T]) -> T:
        """Collective. Return `compute(model)`, run in the job's precision and with gradients."""

    @abstractmethod
    def backward(self, loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """Collective. Backpropagate `weigh(loss)`, where `weigh` scales `loss` to its part of the step's loss."""

    @abstractmethod
    def take_gradients(self) -> list[Tensor | None]:
        """Collective. Return the step's flat gradient for each of `shards`, and start a new accumulation.

        The gradient is None for a frozen parameter, and for one whose unit did not run.
        """

    @abstractmethod
    def writeback(self, thoroughly: bool = False) -> list[str]:
        """Write to the shards the changes that the user's code has made to parameters since the last pass.

        Call this before reading the shards.

        Args:
            thoroughly: Also detect changes that were made directly in the shards, and refresh the model's views of
                parameters. The call is then collective.

        Returns:
            The names of the changed parameters.
        """

    @abstractmethod
    def release(self) -> None:
        """Call this before writing to the shards outside an optimizer step. The next pass then sees the new values."""

    @abstractmethod
    def plain_copy(self, values: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """Return deep copies of `tree` and of `others`, as plain PyTorch objects that no engine manages.

        Args:
            values: The full values for each parameter of the copy, in the order of `layout.params`.
            others: Objects that may refer to the tree. Their copies refer to the tree's copy.
            memo: The memo for `copy.deepcopy`, which lists any objects that the copies share with the originals.
        """

    @property
    def leaves(self) -> list[Tensor]:
        """The leaf tensors that represent the parameters in the autograd graph."""
        return list(self.tree.parameters())

    @property
    def reached(self) -> set[int]:
        """The indices of the parameters that got a gradient on this rank. Read it during the first step."""
        return self.used

    @property
    def replicated_params(self) -> list[ParamInfo]:
        """The parameters that are replicated in fp32 on every rank, because the forward changes them in place."""
        return []

    @contextmanager
    def forbid_param_access(self) -> Iterator[None]:
        """Collective. Return a context in which the engine raises an error when it sees a parameter's values in use."""
        self._is_access_forbidden = True
        try:
            yield
        finally:
            self._is_access_forbidden = False

    def require_values(self, param: ParamInfo) -> None:
        """Raise a HarnessError if the user's code may not use the values of `param` now.

        The check of the first step forbids such use while it runs an unsharded copy of the model. Code that then uses
        `param` has reached the original model, for example through a global variable.
        """
        if self._is_access_forbidden:
            raise HarnessError(f"the code uses {param.name} of the original model, and not of the copy")

    def replicate(self, names: list[str]) -> None:  # noqa: B027
        """Collective. On a resume, restore `replicated_params` from the `names` that the checkpoint lists."""

    def on_shards_changed(self, shards: list[Shard]) -> None:  # noqa: B027
        """Tell the engine that frozen `shards` have new values, as a teacher's do after an update of the EMA."""

    def run_gradient_hooks(self, gradients: list[Tensor | None]) -> None:  # noqa: B027
        """Collective. Run the user's parameter hooks on a step's unscaled `gradients`, which change in place."""

    def attach_to_task(self) -> None:  # noqa: B027
        """Make the task's parameters keep this engine alive, since the engine holds their values.

        A script may pass the same task to a later Trainer, which then has to read those values.
        """

    def unfreeze(self, names: list[str]) -> None:
        """Collective. Mark the parameters with these `names` as trainable, as they were in the resumed run."""
        for param in self.layout.params:
            if param.name in names:
                param.trainable = True

    def dtype_of(self, param: ParamInfo) -> torch.dtype:
        """Return the dtype in which the model sees `param` during a pass, unless `param` is replicated."""
        compute_dtype = compute_dtype_of(param, self.precision.dtype, self.world.device)
        if param.is_base:
            return compute_dtype
        if param.teacher is None or param.follows:
            return compute_dtype if support.ENGINES[self.config.name].footprint.gathers else torch.float32
        if param.teacher.dtype is None:
            return param.dtype
        return compute_dtype if param.teacher.dtype == self.precision.dtype else torch.float32

    def as_the_model_sees(self, param: ParamInfo, values: Tensor) -> Tensor:
        """Return the stored `values` of `param` in the dtype, and with the rounding, that they have during a pass."""
        return values.to(self.dtype_of(param))

    def make_scaler(self) -> torch.amp.GradScaler:
        """Return a new gradient scaler for fp16."""
        config = self.precision.config
        return TorchScaler(self.world.device.type, config.init_scale, growth_interval=config.growth_interval)

    def describe(self) -> str:
        """Return the engine's name, options and units, which the job prints when it starts."""
        kinds = self.parallel[0].description if self.parallel else ""
        options = support.describe(self.config) + (f", with {kinds} parallelism" if kinds else "")
        return f"{options}; units: {self.layout.description}"

    @property
    def recomputes_all_units(self) -> bool:
        """Whether activation checkpointing recomputes the whole forward of every unit."""
        is_selective = self.config.keep_matmuls or self.config.recompute_every > 1
        return self.config.activation_checkpointing and not (is_selective or self._checkpointer.exempt)

    def _copy_tree(self, param_copies: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """Deep-copy `tree` and `others` for `plain_copy`, with `param_copies` as the new tree's parameters.

        `memo` must already map each original parameter to its copy.
        """
        with torch.no_grad():
            tree, others = deep_copy((self.tree, others), memo)
        for param, param_copy in zip(self.layout.params, param_copies, strict=True):
            for name in param.names:  # a TorchScript module ignores the memo, and makes copies of its own
                path, _, attribute = name.rpartition(".")
                parameter_slots(tree.get_submodule(path))[attribute] = param_copy
            vars(param_copy).update(deep_copy(dict(vars(param_copy)), memo))
        return tree, others

    def _wait_for_shards(self) -> None:
        """Wait until the host may write to the shards."""
        if self.config.cpu_offload and self.world.device.type == "cuda":
            torch.cuda.synchronize()  # the GPU may still be copying from the pinned shards
