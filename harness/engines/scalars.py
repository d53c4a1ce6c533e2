"""0-d parameters, which FSDP2 rejects, as fairscale does on one rank unless it flattens them."""

from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from harness.engines.layout import Unit


def store_scalars_as_vectors(unit: Unit) -> None:
    """Store one element, and show the module's own code a 0-d view of it."""
    for entry in (entry for entry in unit.entries if not entry.shape):
        entry.replace(entry.tensor.detach().view(1), entry.trainable)
        for module, name in entry.sites:

            def view(self: nn.Module, name: str = name) -> Any:
                stored: Any = self._parameters[name]
                return stored if isinstance(stored, DTensor) else stored.view(())

            module.__class__ = type(type(module).__name__, (type(module),), {name: property(view)})
