"""Running a constructor so that each random operation has a seed of its own.

Then one tensor's values can be made without making those before it, which is what `init.mode=meta` needs.
"""

from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import TorchDispatchMode

aten = torch.ops.aten
UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


def draw_seed(operation: Any, kwargs: dict[str, Any]) -> int | None:
    """Drawn from the global generator, so that a constructor's own `manual_seed` keeps its meaning."""
    if torch.Tag.nondeterministic_seeded not in operation.tags or kwargs.get("generator") is not None:
        return None
    return int(torch.randint(2**62, (), device="cpu"))


def execute(operation: Any, args: Any, kwargs: dict[str, Any], seed: int | None) -> Any:
    """Uninitialised memory is made NaN, so that a tensor that nothing initialises is found before step 1."""
    if seed is not None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return operation(*args, **kwargs)
    result = operation(*args, **kwargs)
    if operation.overloadpacket in UNINITIALISED and isinstance(result, Tensor) and not result.is_meta:
        result.fill_(torch.nan if result.is_floating_point() else 0)
    return result


class SeededInit(TorchDispatchMode):
    """While active, each random operation runs under a seed of its own."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return execute(func, args, kwargs or {}, draw_seed(func, kwargs or {}))
