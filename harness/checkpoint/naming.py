"""How a model's own `state_dict()` names its parameters and buffers, and where a checkpoint has its other entries."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.checkpoint import objects
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.manifest import Manifest
from harness.errors import Refusal

ENTRY = "module_state"  # in the register of saved state


@dataclass(frozen=True)
class Naming:
    """With both fields empty, each tensor is under its own name."""

    renamed: dict[str, str] = field(default_factory=dict)  # keys of the state dict, each with its tensor's own name
    hidden: list[str] = field(default_factory=list)  # own names under which the state dict does not have the tensor

    @classmethod
    def of(cls, manifest: Manifest) -> "Naming":
        """That of the model that wrote a checkpoint."""
        info = manifest.get("model") or {}
        return cls(info.get("renamed", {}), info.get("hidden", []))

    def keys(self, names: Iterable[str]) -> dict[str, str]:
        """The keys under which the state dict has these tensors, each with the tensor's own name."""
        hidden = set(self.hidden)
        return {name: name for name in names if name not in hidden} | self.renamed


def added_entries(stored: DcpFolder, device: torch.device) -> dict[str, Any]:
    """Rank 0's entries of the state dict that are neither parameters nor buffers."""
    if f"state.{ENTRY}" not in stored.shapes:
        return {}
    try:
        return objects.decode(stored.tensor(f"state.{ENTRY}").numpy().tobytes(), device)
    except pickle.UnpicklingError as error:
        raise Refusal(f"the modules' own state in {stored.folder} is not plain data: {error}.") from None
