"""Torch function modes in which `LossCheck` runs a loss, to expose faults that a few samples would hide."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CONSTANTS = {torch.randn: 0.7, torch.randn_like: 0.7, torch.rand: 0.1, torch.rand_like: 0.1}


class ConstantNoise(TorchFunctionMode):
    """Makes torch's random tensors constant, so that a sample gets the same noise in a batch and in a part of it.

    `torch.randint` gives its lowest value. The global generators do not advance.
    """

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in (*_CONSTANTS, torch.randint):
            return function(*args, **kwargs)
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            noise = function(*args, **kwargs)
        has_both_bounds = len(args) > 1 and isinstance(args[1], int)  # as in `randint(low, high, size)`
        lowest = kwargs.get("low", args[0] if has_both_bounds else 0)
        noise.detach().fill_(_CONSTANTS.get(function, lowest))
        return noise


class ClassWeightWatch(TorchFunctionMode):
    """Notices a mean cross-entropy with unequal class weights, which torch divides by the sum of the targets' weights.

    Comparing a batch with its parts can miss such a loss: a rare class may occur in none of the tried samples.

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
