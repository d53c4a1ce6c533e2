"""Torch function modes in which `LossCheck` runs a loss, to expose faults that a few samples would hide."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONSTANTS = {torch.randn: 0.7, torch.randn_like: 0.7, torch.rand: 0.1, torch.rand_like: 0.1}


class ConstantNoise(TorchFunctionMode):
    """Makes the results of `rand`, `randn` and `randint` constant, and of `rand_like` and `randn_like` too.

    A sample then gets the same noise in a batch and in a part of it. `randint` gives its lowest value. The global
    generators do not advance.
    """

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (*_CONSTANTS, torch.randint):
            return function(*args, **kwargs)
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            noise = function(*args, **kwargs)
        has_low = function is torch.randint and len(args) + len({"low", "high", "size"} & kwargs.keys()) == 3
        lowest = (args[0] if args else kwargs["low"]) if has_low else 0
        noise.detach().fill_(_CONSTANTS.get(function, lowest))
        return noise


class ClassWeightWatch(TorchFunctionMode):
    """Notices a mean cross-entropy with unequal class weights.

    torch divides such a loss by the sum of the targets' weights and not by their number, so the result depends on how
    the batch is split. Comparing a batch with its parts can miss that: a rare class may occur in none of the tried
    samples.

    Attributes:
        has_seen: Whether the code inside the mode has computed such a loss, with a gradient.
    """

    has_seen = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (F.cross_entropy, F.nll_loss) and result.requires_grad and kwargs["reduction"] == "mean":
            weight: Tensor | None = kwargs["weight"]
            self.has_seen |= weight is not None and not args[1].is_floating_point() and len(weight.unique()) > 1
        return result
