"""The engine interface, and the work that is the same for all engines."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from harness.compat.torch_names import buffer_slots
from harness.compat.torch_scaler import TorchScaler
from harness.config.schema import EngineConfig
from harness.distributed.world import World
from harness.engines import blocks, support
from harness.engines.layout import Layout, Unit
from harness.engines.precision import Precision
from harness.engines.shards import FlatBuffer, Shard
from harness.engines.usage import Usage
from harness.errors import HarnessError
from harness.pulse import heartbeat


@dataclass(frozen=True)
class Footprint:
    """What an engine holds besides its shards, in units' worth of memory. `harness plan` estimates from it."""

    gathers: bool = True  # false: full fp32 weights and gradients at all times, and nothing else
    gather_copies: float = 1.0  # extra copies of a unit's weights while it runs: prefetch and staging
    gradient_copies: float = 1.0  # extra fp32 copies of a unit's gradient while it is reduced


class Root(nn.Module):
    """The outermost unit. Its input is a function, which no engine tries to cast or move."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[nn.Module], Any]) -> Any:
        """Call the function on the model, with the root's parameters gathered."""
        return compute(self.model)


class Engine(ABC):
    """Collective. Takes over a model, whose parameters may be on the meta device, and shards it unit by unit.

    Gradients are averaged over the ranks, in fp32.
    """

    footprint: ClassVar[Footprint] = Footprint()

    def __init__(self, model: nn.Module, config: EngineConfig, precision: Precision, world: World) -> None:
        self.model, self.config, self.precision, self.world = model, config, precision, world
        self.layout = Layout(model, config.wrap)
        self.group_size = support.shard_group_size(config, world.size, world.local_size)
        self.notes = [*support.check(config), *precision.notes(), *self.layout.notes, *self._idle_options()]
        self.usage = Usage(world)
        self._adapt_model()
        self._anchored = self.layout.root.params if self.footprint.gathers else self.layout.params
        for unit in self.layout.units if self.footprint.gathers else []:
            self.usage.watch_gradients(unit.module, unit.path, unit.params)
            self._allocate(unit)
            wrapper = self._wrap(unit, unit.module)
            self.layout.install(unit, wrapper)
            self.usage.watch_order(wrapper, unit.path)
        rest = Unit("", model, self._anchored)
        self._allocate(rest)
        self.root = self._wrap(rest, Root(model))
        self._buffers = self._list_buffers()
        self._gradients: list[Tensor | None] = [None] * len(self._buffers)
        replica_index, replica_count = world.rank // self.group_size, world.size // self.group_size
        shards = [
            Shard(
                part.param,
                part.start,
                buffer.values[part.offset : part.offset + part.length],
                replica_index,
                replica_count,
            )
            for buffer in self._buffers
            for part in buffer.slices
        ]
        self.shards = sorted(shards, key=lambda shard: shard.param.index)

    @abstractmethod
    def _wrap(self, unit: Unit, module: nn.Module) -> nn.Module:
        """Shard the unit's parameters, and return the module to call in place of `module`."""

    @abstractmethod
    def _list_buffers(self) -> list[FlatBuffer]:
        """This rank's tensors. They must keep their storage for the life of the engine."""

    @abstractmethod
    def _drop_gathered(self) -> None:
        """Drop the gathered weights that a forward with no backward left behind."""

    def release(self) -> None:
        """Call before changing the shards outside an optimizer's step, so that the change is safe and takes effect."""
        self._drop_gathered()
        if self.config.cpu_offload and self.world.device.type == "cuda":
            torch.cuda.synchronize()  # the GPU may still be copying from the pinned shards

    def _postponing_reduction(self) -> AbstractContextManager[Any] | None:
        """A context in which gradients add up locally, if the engine can do that exactly and has the memory."""
        return None

    def make_scaler(self) -> torch.amp.GradScaler:
        """The gradient scaler for fp16."""
        config = self.precision.config
        return TorchScaler(self.world.device.type, config.init_scale, growth_interval=config.growth_interval)

    def describe(self) -> str:
        """The engine, its options and its units, for the start-up lines."""
        options = [self.config.name, f"sharding={self.config.sharding}"]
        if support.ENGINES[self.config.name].flattens:
            options.append(f"flatten_parameters={str(self.flattens).lower()}")
        options += [name for name in ("cpu_offload", "activation_checkpointing", "compile") if vars(self.config)[name]]
        return f"{', '.join(options)}; units: {self.layout.description}"

    @property
    def flattens(self) -> bool:
        """Whether each unit's parameters are laid end to end in one flat parameter."""
        return support.flattens(self.config)

    def run(self, compute: Callable[[nn.Module], Any]) -> Any:
        """Collective. Call `compute(model)` in the job's precision, without gradients."""
        with torch.no_grad(), self.precision.autocast(), self.usage.following():
            return self.root(compute)

    def loss(self, compute: Callable[[nn.Module], Tensor]) -> Tensor:
        """Collective. The same with gradients. Call it, and `backward` on the result, inside `accumulating`."""

        def anchored(model: nn.Module) -> Tensor:
            loss = compute(model)
            if not loss.requires_grad:
                raise HarnessError("the loss depends on no trainable parameter.", "Look for a detach() or no_grad().")
            return self.usage.complete(loss, self._anchored)

        with self.precision.autocast(), self.usage.following():
            return self.root(anchored)

    @contextmanager
    def accumulating(self, last: bool, counts: bool = True) -> Iterator[None]:
        """Around one micro-batch, which `counts` unless it is padding.

        Engines' own accumulation is not used: FSDP1's loses gradients under offload.
        """
        self.usage.counts = counts
        postponed = None if last else self._postponing_reduction()
        with postponed or nullcontext():
            yield
        for index, buffer in enumerate(self._buffers if postponed is None else []):
            new, held = buffer.take_gradient(), self._gradients[index]
            if new is not None:
                self._gradients[index] = new.reshape(-1) if held is None else held.add_(new.reshape(-1))

    def take_gradients(self) -> list[Tensor | None]:
        """The accumulated gradient of each of `shards`; None if it is frozen, or its unit did not run."""
        found: list[Tensor | None] = [None] * len(self.shards)
        for buffer, gradient in zip(self._buffers, self._gradients, strict=True):
            for part in buffer.slices if gradient is not None else []:
                if part.param.trainable:
                    found[part.param.index] = gradient[part.offset : part.offset + part.length]  # type: ignore[index]
        self._gradients = [None] * len(self._buffers)
        return found

    def _mesh(self) -> DeviceMesh:
        size, kind = self.world.size, self.world.device.type
        if self.group_size == size:
            return init_device_mesh(kind, (size,))
        return init_device_mesh(kind, (size // self.group_size, self.group_size), mesh_dim_names=("copies", "shards"))

    def _thaw_for_flattening(self, unit: Unit) -> None:
        """A flat parameter needs one `requires_grad` for all its parts, so frozen ones get gradients that go unread."""
        if self.flattens and any(param.trainable for param in unit.params):
            for param in unit.params:
                param.tensor.requires_grad_(True)

    def _adapt_model(self) -> None:
        moved: dict[int, Tensor] = {}
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):  # on CUDA this would move its weights out of the engine's storage
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]
            for name, buffer in buffer_slots(module).items():
                if buffer is not None:
                    buffer_slots(module)[name] = moved.setdefault(id(buffer), buffer.to(self.world.device))
        blocks.transform(self.layout, self.config, self.footprint.gathers, self.precision.is_mixed, self.world.device)

    def _allocate(self, unit: Unit) -> None:
        """Give the unit's parameters fp32 storage of their own on the device. Meta ones are filled in later."""
        for param in unit.params:
            shape = param.shape or ((1,) if self.footprint.gathers else ())
            values = torch.empty(shape, dtype=torch.float32, device=self.world.device)
            param.replace(values if param.tensor.is_meta else values.copy_(param.tensor.detach()), param.trainable)
        heartbeat()

    def _idle_options(self) -> list[str]:
        notes = []
        if self.config.cpu_offload and self.world.device.type == "cpu":
            notes.append("engine.cpu_offload saves no memory on CPU ranks; its code path runs all the same")
        if self.config.sharding == "hybrid" and self.group_size == self.world.size:
            notes.append("engine.sharding=hybrid has no effect with one group of ranks; set engine.shard_size")
        return notes
