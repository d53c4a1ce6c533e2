"""What a task uses to hold a second model: `harness.frozen` and `harness.EMATeacher`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness import seeding
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import buffer_slots
from harness.config import targets
from harness.config.schema import InitConfig, Spec
from harness.engines.precision import DTYPES
from harness.errors import Refusal, suggest
from harness.init.construction import Construction, construct_alone

_MARK = "_harness_frozen"  # the attribute under which a module holds its Mark


@dataclass
class Mark:
    """What `frozen` was told."""

    init: InitConfig = field(default_factory=InitConfig)
    dtype: torch.dtype | None = None
    construction: Construction | None = None  # until its parameters are filled


def frozen(
    model: nn.Module | Callable[[], nn.Module] | Spec, weights: str | Path | None = None, dtype: Any = None
) -> nn.Module:
    """A model for a task to keep in an attribute. It is sharded, stays in eval mode, and is left out of checkpoints.

    A large one that is given as a function or a spec is never whole on any rank. `weights` is any source that
    `init.weights` takes. `dtype="bf16"` halves its memory; it still computes in the run's precision.
    """
    if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
        raise Refusal(f"a frozen model cannot be kept in {dtype}.", suggest(str(dtype), DTYPES))
    mark = Mark(InitConfig(None if weights is None else str(weights)), DTYPES.get(dtype, dtype))
    if not isinstance(model, nn.Module):
        if not (callable(model) or targets.is_spec(model)):
            raise Refusal(
                f"the frozen model is {model!r}.", "Give a module, a function that builds one, or a _target_."
            )
        factory: Any = partial(targets.build_model, model) if targets.is_spec(model) else model  # type: ignore[arg-type]
        with seeding.preserved():
            mark.construction = construct_alone(factory, seeding.derive("frozen"))
        model = mark.construction.model
    vars(model)[_MARK] = mark
    return model.requires_grad_(False).eval()


def starting_model(factory: Callable[[], nn.Module], seed: int, init: InitConfig, dtype: torch.dtype) -> nn.Module:
    """A frozen model with the weights that a run with this seed and `init` section begins with."""
    with seeding.preserved():
        construction = construct_alone(factory, seed)
    vars(construction.model)[_MARK] = Mark(init, dtype, construction)
    return construction.model.requires_grad_(False).eval()


def mark_of(module: nn.Module) -> Mark | None:
    """None unless the module came from `frozen`."""
    return vars(module).get(_MARK)


class EMATeacher(nn.Module):
    """The model with the weights of `trainer.ema_decay`'s moving average, for a task to keep in an attribute.

    Call it as the model, or use `module` for other methods. It is in eval mode, and has the model's present buffers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pairs: list[tuple[nn.Module, nn.Module]] = []  # each module of the copy, with the model's

    def follow(self, model: nn.Module) -> None:
        """Become a copy of the model, whose parameters an engine has still to fill. The Trainer calls this."""
        memo = {id(it): nn.Parameter(torch.empty(it.shape, device="meta"), False) for it in model.parameters()}
        try:
            self.copy = deep_copy(model, memo).eval()
        except Exception as error:
            raise Refusal(f"an EMATeacher needs a copy of the model, which cannot be made: {error}") from None
        self._pairs = list(zip(self.copy.modules(), model.modules(), strict=True))
        for module in self.copy.modules():
            for name, buffer in list(buffer_slots(module).items()):
                module.register_buffer(name, buffer, persistent=False)

    @property
    def module(self) -> nn.Module:
        """The copy of the model."""
        if not self._pairs:
            raise Refusal(
                "this EMATeacher belongs to no Trainer.", "Make it in the task's constructor, as an attribute."
            )
        for own, original in self._pairs:
            slots = buffer_slots(own)
            for name in slots:
                slots[name] = None if (it := buffer_slots(original).get(name)) is None else it.detach().clone()
        return self.copy

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """The model's output under the averaged weights."""
        return self.module(*inputs, **keywords)

    def train(self, mode: bool = True) -> "EMATeacher":
        """It stays in eval mode."""
        return super().train(False)
