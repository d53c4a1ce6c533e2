"""What a task uses to hold a second model: `harness.frozen` and `harness.EMATeacher`.

Both only prepare a module. `task_modules.py` later finds that module among the task's attributes, and fills its shards.
"""

from collections.abc import Callable
from dataclasses import dataclass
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
from harness.engines.transforms.precision import DTYPES
from harness.errors import Refusal, suggest
from harness.init.construction import Construction, construct_locally
from harness.pretrained.description import meta_parameters

_MARK = "_harness_frozen"  # the attribute under which a module holds its TeacherMark


@dataclass
class TeacherMark:
    """How to fill a frozen model once it is sharded.

    Attributes:
        init: Says which weights to load.
        dtype: The dtype in which the model is kept. None keeps each parameter's own.
        construction: Computes the parameters that were deferred. It is set to None once their shards are filled.
    """

    init: InitConfig
    dtype: torch.dtype | None
    construction: Construction | None = None


def frozen(
    model: nn.Module | Callable[[], nn.Module] | Spec, weights: str | Path | None = None, dtype: Any = None
) -> nn.Module:
    """Return a frozen model for a task to keep in an attribute.

    The model is sharded, stays in eval mode, and is left out of checkpoints.

    Args:
        model: A module, a function that builds one, or a `_target_` spec. If a large model is given as a function or a
            spec, no rank ever holds all of it, provided that its constructor can be traced as for `init.mode=meta`.
        weights: The weights to load, from any source that `init.weights` takes.
        dtype: The dtype to keep the model in; "bf16" halves its memory. The forward runs in the run's precision.

    Raises:
        Refusal: `model` or `dtype` is not of a supported kind.
    """
    if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
        raise Refusal(f"a frozen model cannot be kept in {dtype}.", suggest(str(dtype), DTYPES))
    init = InitConfig(None if weights is None else str(weights))
    dtype = DTYPES.get(dtype, dtype)
    if isinstance(model, nn.Module):
        return _freeze(model, TeacherMark(init, dtype))
    factory: Any = partial(targets.build_model, model) if targets.is_spec(model) else model  # type: ignore[arg-type]
    if not callable(factory):
        raise Refusal(f"the frozen model is {model!r}.", "Give a module, a function that builds one, or a _target_.")
    return build_frozen(factory, seeding.derive("frozen"), init, dtype)


def build_frozen(factory: Callable[[], nn.Module], seed: int, init: InitConfig, dtype: torch.dtype | None) -> nn.Module:
    """Build a frozen model with `factory`, to be kept in `dtype`. The caller's random generators are not disturbed.

    Once its shards are filled, the model has the weights that a run with this `seed` and `init` begins with.
    """
    with seeding.preserved():
        construction = construct_locally(factory, seed)
    return _freeze(construction.model, TeacherMark(init, dtype, construction))


def _freeze(model: nn.Module, mark: TeacherMark) -> nn.Module:
    vars(model)[_MARK] = mark
    return model.requires_grad_(False).eval()


def mark_of(module: nn.Module) -> TeacherMark | None:
    """Return the mark of `module` if it came from `frozen` or `build_frozen`, and otherwise None."""
    return vars(module).get(_MARK)


class EMATeacher(nn.Module):
    """The model with the weights of `trainer.ema_decay`'s moving average, for a task to keep in an attribute.

    Call an EMATeacher as you would call the model, or use its `module` for the model's other methods. The teacher is
    always in eval mode, and uses the model's current buffers, which are not averaged.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pairs: list[tuple[nn.Module, nn.Module]] = []  # each module of the copy, with its original in the model

    def follow(self, model: nn.Module) -> None:
        """Make a copy of `model` with meta parameters, which the moving average fills later. The Trainer calls this.

        Raises:
            Refusal: The model cannot be copied.
        """
        try:
            self.copy = deep_copy(model, meta_parameters(model)).eval()
        except Exception as error:
            raise Refusal(f"an EMATeacher needs a copy of the model, which cannot be made: {error}") from None
        self._pairs = list(zip(self.copy.modules(), model.modules(), strict=True))
        for module in self.copy.modules():  # the buffers are taken from the model at each use, so they are not saved
            for name, buffer in list(buffer_slots(module).items()):
                module.register_buffer(name, buffer, persistent=False)

    @property
    def module(self) -> nn.Module:
        """The copy of the model, with the model's current buffers. Raises a Refusal if no Trainer has the task yet."""
        if not self._pairs:
            raise Refusal(
                "this EMATeacher belongs to no Trainer.", "Make it in the task's constructor, as an attribute."
            )
        for copied, original in self._pairs:
            slots = buffer_slots(copied)
            for name in slots:
                buffer = buffer_slots(original).get(name)
                slots[name] = None if buffer is None else buffer.detach().clone()
        return self.copy

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Return the model's output for `inputs` and `keywords`, under the averaged weights."""
        return self.module(*inputs, **keywords)

    def train(self, mode: bool = True) -> "EMATeacher":
        """Stay in eval mode, whatever `mode` is."""
        return super().train(False)
