"""Showing a unit's own code its parameters in another form than the engine stores them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.torch_names import NormBase
from harness.engines.layout import Unit


def with_param_casts(unit: Unit, forward: Callable[..., Any], mixed: bool, device: torch.device) -> Callable[..., Any]:
    """`forward`, during which two kinds of parameter look as they do in the plain model.

    0-d parameters, which torch's FSDPs reject, are stored as vectors of one element. And the kernels of normalisation
    layers want fp32 weights beside their fp32 statistics; the usual cure, an fp32 unit for each such layer, costs
    three collectives a layer and step.
    """
    norms: tuple[type, ...] = (NormBase,)
    if device.type == "cpu":  # where autocast does not do it for these
        norms += (nn.LayerNorm, nn.GroupNorm)
    sites: list[tuple[nn.Module, str, Callable[[Tensor], Tensor]]] = []
    for param in unit.params:
        for owner, name in param.sites:
            if not param.shape:
                sites.append((owner, name, Tensor.squeeze))
            elif mixed and isinstance(owner, norms):
                sites.append((owner, name, Tensor.float))

    def cast_and_run(*args: Any, **kwargs: Any) -> Any:
        # An instance attribute hides the parameter of the same name. It is also where flat engines keep their views.
        views = [owner.__dict__.get(name) for owner, name, _ in sites]
        for owner, name, convert in sites:
            owner.__dict__[name] = convert(getattr(owner, name))
        try:
            return forward(*args, **kwargs)
        finally:
            for (owner, name, _), view in zip(sites, views, strict=True):
                if view is None:
                    owner.__dict__.pop(name, None)
                else:
                    owner.__dict__[name] = view

    return cast_and_run if sites else forward
