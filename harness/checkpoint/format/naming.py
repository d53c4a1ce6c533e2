"""The information that is needed to rebuild a model's own `state_dict()` from a checkpoint.

A checkpoint stores tensors under the names of `named_parameters()` and `named_buffers()`. A model's state dict may
rename or omit some of those tensors, and may have other entries, such as a module's extra state.
"""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.checkpoint.format import objects
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.format.manifest import Manifest
from harness.errors import Refusal

ENTRY = "module_state"  # The name under which the `StateRegistry` saves a state dict's other entries.


@dataclass(frozen=True)
class Naming:
    """How the keys of a model's state dict differ from the names of its parameters and buffers.

    Attributes:
        renamed: Maps a key of the state dict to the name of its tensor, if key and name differ.
        hidden: The names of tensors that are not keys of the state dict.
    """

    renamed: dict[str, str] = field(default_factory=dict)
    hidden: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, manifest: Manifest) -> "Naming":
        """Return the naming of the model whose checkpoint has this `manifest`."""
        info = manifest.get("model") or {}
        return cls(info.get("renamed", {}), info.get("hidden", []))

    def keys(self, names: Iterable[str]) -> dict[str, str]:
        """Return the state dict's keys, each mapped to its tensor's name, given the `names` of the model's tensors."""
        hidden = set(self.hidden)
        return {name: name for name in names if name not in hidden} | self.renamed


def read_extra_state(stored: DcpFolder, device: torch.device) -> dict[str, Any]:
    """Return the entries of rank 0's state dict in `stored` that are neither parameters nor buffers.

    Tensors that were saved from a GPU are put on `device`.

    Raises:
        Refusal: The entries hold anything other than plain data.
    """
    if f"state.{ENTRY}" not in stored.shapes:
        return {}
    try:
        return objects.decode(stored.read_bytes(f"state.{ENTRY}"), device)
    except pickle.UnpicklingError as error:
        raise Refusal(f"the modules' own state in {stored.folder} is not plain data: {error}.") from None
