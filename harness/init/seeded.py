"""Running a constructor so that each random operation has a seed of its own.

One tensor's values can then be computed without drawing the random numbers of all tensors before it, which is what
`init.mode=meta` needs. An eager build seeds its operations in the same way, so both modes give the same weights.
"""

from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import TorchDispatchMode

aten = torch.ops.aten
_UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


def draw_seed(operation: Any, kwargs: dict[str, Any]) -> int | None:
    """Return a new seed for a random `operation`. Return None if it is not random, or if `kwargs` have a generator.

    The seed is drawn from the global generator, so that a constructor's own call of `manual_seed` still takes effect.
    """
    if torch.Tag.nondeterministic_seeded not in operation.tags or kwargs.get("generator") is not None:
        return None
    return int(torch.randint(2**62, (), device="cpu"))


def execute(operation: Any, args: Any, kwargs: dict[str, Any], seed: int | None) -> Any:
    """Call `operation` with `args` and `kwargs`, under `seed` if there is one, and return its result.

    Uninitialised memory is filled with NaN, so that a tensor which nothing initialises is found before the first step.
    Where the dtype has no NaN, the memory is filled with zeros.
    """
    if seed is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return operation(*args, **kwargs)
    result = operation(*args, **kwargs)
    if operation.overloadpacket in _UNINITIALISED and isinstance(result, Tensor) and not result.is_meta:
        result.fill_(torch.nan if result.is_floating_point() else 0)
    return result


class SeededInit(TorchDispatchMode):
    """A dispatch mode for eager builds, which runs each operation through `execute`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return execute(func, args, kwargs or {}, draw_seed(func, kwargs or {}))
