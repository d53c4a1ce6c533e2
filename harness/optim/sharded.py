"""An ordinary torch optimizer over this rank's views of the parameters, with its state kept by parameter name."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.dcp import SaveItem, SaveObject
from harness.checkpoint.register import SavedState, State
from harness.compat.torch_names import foreach_mul_, tree_leaves
from harness.engines.shards import Shard
from harness.errors import Refusal, first_line

OptimizerFactory = Callable[..., torch.optim.Optimizer]
_PREFIX = "optimizer.state."


def decay_groups(tensors: list[Any], ranks: list[int]) -> list[dict[str, Any]]:
    """Weight decay is for parameters of two or more dimensions. `ranks` are the true dimension counts."""
    pairs = list(zip(tensors, ranks, strict=True))
    return [
        {"params": [tensor for tensor, rank in pairs if rank >= 2]},
        {"params": [tensor for tensor, rank in pairs if rank < 2], "weight_decay": 0.0},
    ]


def trial(factory: OptimizerFactory, cuts: list[int] | None = None) -> tuple[Tensor, torch.optim.Optimizer]:
    """Three steps on a small matrix, whole or as flat pieces."""
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(6, 8, generator=generator)
    pieces = list(matrix.view(-1).split(cuts)) if cuts else [matrix]
    optimizer = factory([{"params": pieces}])
    for _ in range(3):
        gradient = torch.randn(6, 8, generator=generator)
        for piece, part in zip(pieces, gradient.view(-1).split(cuts) if cuts else [gradient], strict=True):
            piece.grad = part
        optimizer.step()
    return matrix, optimizer


class ShardOptimizer:
    """Made only after wrapping, over the shards, so that it never holds parameters that wrapping replaced."""

    def __init__(self, factory: OptimizerFactory, shards: list[Shard], whole: bool, is_main: bool) -> None:
        """`whole` says that every rank holds every parameter entirely, and `is_main` that this is rank 0."""
        if not any(shard.param.trainable for shard in shards):
            raise Refusal("every parameter is frozen, so there is nothing to train.", "Shorten trainer.freeze.")
        try:
            expected, probe = trial(factory)
        except (TypeError, ValueError, RuntimeError) as error:
            raise Refusal(f"the optimizer's settings do not work: {first_line(error)}") from None
        self.name = type(probe).__name__
        if not whole and not _is_elementwise(factory, expected):
            raise Refusal(f"{self.name} needs whole matrices, but a sharded rank holds only pieces.", "Use engine=ddp.")
        self._all = [(shard, shard.values.view(shard.shape or 1) if whole else shard.values) for shard in shards]
        chosen = probe.defaults.get("fused") is not None or probe.defaults.get("foreach") is not None
        options = {"fused": True} if isinstance(probe, torch.optim.Adam) and not chosen else {}
        self._factory = partial(factory, **options)
        self.inner = self._build()
        self.gradients: list[tuple[Shard, Tensor]] = []  # flat, between `attach` and `zero_grad`
        self._chosen_options, self._is_main = set(options), is_main
        self.base_lr = float(self.inner.defaults["lr"])
        self.is_fused_adam = isinstance(probe, torch.optim.Adam) and bool(self.inner.defaults["fused"])
        # What kind of thing each state is: one value an element, a tensor of its own shape, or a Python number.
        self._kinds = {
            key: "elements" if getattr(value, "shape", None) == expected.shape else type(value).__name__
            for key, value in probe.state[expected].items()
        }

    def _build(self) -> torch.optim.Optimizer:
        self._trainable = [shard for shard, _ in self._all if shard.param.trainable]
        own = [(shard, tensor) for shard, tensor in self._all if shard.param.trainable and tensor.numel()]
        self.shards, self.tensors = [shard for shard, _ in own], [tensor for _, tensor in own]
        try:
            return self._factory(decay_groups(self.tensors, [len(shard.shape) for shard in self.shards]))
        except ValueError as error:
            raise Refusal(f"{self.name} does not take this model: {first_line(error)}") from None

    def take_in_thawed(self) -> None:
        """Add the parameters that have begun to train. Some optimizers make their state only in their constructor."""
        old, self.inner = self.inner, self._build()
        self.inner.state.update(old.state)

    def attach(self, gradients: list[Tensor | None]) -> None:
        """Take a step's flat gradients, one for each of the engine's shards."""
        self.gradients = []
        for shard, tensor in zip(self.shards, self.tensors, strict=True):
            gradient = gradients[shard.param.index]
            tensor.grad = gradient if gradient is None or tensor.dim() == 1 else gradient.view_as(tensor)
            if gradient is not None:
                self.gradients.append((shard, gradient))

    def scale_gradients(self, factor: Tensor | float) -> None:
        """Multiply the attached gradients in place."""
        if self.gradients:
            factor = factor.to(self.gradients[0][1].device) if isinstance(factor, Tensor) else factor
            foreach_mul_([gradient for _, gradient in self.gradients], factor)

    def step(self, lr: float) -> None:
        """Update the weights from the attached gradients."""
        for group in self.inner.param_groups:
            group["lr"] = lr
        self.inner.step()

    def zero_grad(self) -> None:
        """Drop the attached gradients."""
        self.inner.zero_grad()
        self.gradients = []

    def state_dict(self) -> State:
        """This rank's part of the state, by parameter name."""
        return State(
            itertools.chain(self._items(), self._groups() if self._is_main else ()),
            {"class": self.name, "state": self._kinds},
        )

    def _items(self) -> Iterator[SaveItem]:
        for shard, tensor in zip(self.shards, self.tensors, strict=True):
            owns_first_element = shard.start + shard.owned_slice.start == 0 < shard.owned_slice.stop
            for key, value in self.inner.state.get(tensor, {}).items():
                name = f"{_PREFIX}{shard.name}.{key}"
                if self._kinds.get(key) == "elements":
                    yield SaveItem.of_shard(name, shard, value)
                elif value is not None and owns_first_element:
                    exact = torch.float64 if type(value) is float else None
                    yield SaveItem.whole(name, torch.as_tensor(value, dtype=exact))

    def _groups(self) -> Iterator[SaveObject]:
        """The parameter groups as torch's `get_state_dict` has them, without which `dcp.load` refuses an optimizer."""
        named = decay_groups([shard.name for shard in self._trainable], [len(shard.shape) for shard in self._trainable])
        for number, (group, names) in enumerate(zip(self.inner.param_groups, named, strict=False)):
            settings = {key: None if key in self._chosen_options else value for key, value in group.items()}
            settings |= {"params": names["params"], "param_names": names["params"], "initial_lr": self.base_lr}
            for key, value in settings.items():
                if all(isinstance(leaf, bool | int | float | str | None) for leaf in tree_leaves(value)):
                    yield SaveObject(f"optimizer.param_groups.{number}.{key}", value)

    def load_state_dict(self, saved: SavedState) -> None:
        """Replace all state with the checkpoint's."""
        stored, description = saved.tensors, saved.info
        if description["class"] != self.name:
            raise Refusal(
                f"the checkpoint holds the state of {description['class']}, but this run uses {self.name}.",
                "To take only its weights, use init.weights instead of resume.",
            )
        keys: dict[str, list[str]] = {}
        for name in stored.shapes:
            parameter, _, key = name.rpartition(".")
            keys.setdefault(parameter, []).append(key)
        self.inner.state.clear()
        for shard, tensor in zip(self.shards, self.tensors, strict=True):
            for key in keys.get(_PREFIX + shard.name, []):
                name, kind = f"{_PREFIX}{shard.name}.{key}", description["state"].get(key, "Tensor")
                if kind == "elements":
                    value: Any = torch.empty_like(tensor)
                    stored.read(name, shard.start, value.view(-1))
                elif kind != "Tensor":
                    value = stored.tensor(name).item()
                else:  # torch keeps step counts on the CPU, unless a kernel reads them
                    on_device = (
                        key != "step" or self.inner.defaults.get("fused") or self.inner.defaults.get("capturable")
                    )
                    value = stored.tensor(name).to(tensor.device if on_device else "cpu")
                self.inner.state[tensor][key] = value


def _is_elementwise(factory: OptimizerFactory, expected: Tensor) -> bool:
    """Found by trial, so that users' own optimizers need no list."""
    try:
        return torch.allclose(trial(factory, [13, 35])[0], expected, rtol=1e-6, atol=1e-7)
    except (ValueError, RuntimeError, IndexError):
        return False
