"""The register of everything that a checkpoint holds. Saving and loading loop over it, and know nothing else."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from harness.checkpoint.dcp import DcpFolder, SaveItem, SaveObject
from harness.checkpoint.manifest import Manifest


class State(NamedTuple):
    """What one entry of the register saves from this rank."""

    items: Iterable[SaveItem | SaveObject] = ()  # under keys that docs/checkpoints.md lists
    info: Any = None  # JSON values. Rank 0's go into the manifest, under the entry's name.


class SavedState(NamedTuple):
    """A verified checkpoint, as one entry of the register gets it."""

    tensors: DcpFolder
    info: Any  # None if the checkpoint has nothing under the entry's name
    manifest: Manifest


class Stateful(Protocol):
    """Something that a resumed run must get back, on any engine and rank count. Both methods are collective."""

    def state_dict(self) -> State:
        """The state as it is now. The tensors may be views: they are copied before training goes on."""

    def load_state_dict(self, saved: SavedState) -> None:
        """Take this rank's share of a saved state."""


class StateRegister:
    """Stateful things by name. They are loaded in the order given."""

    def __init__(self, entries: Mapping[str, Stateful | None]) -> None:
        self.entries = {name: entry for name, entry in entries.items() if entry is not None}

    def collect(self) -> tuple[Iterator[SaveItem | SaveObject], Manifest]:
        """Collective. This rank's items, and the entries' part of the manifest."""
        states = {name: entry.state_dict() for name, entry in self.entries.items()}
        infos = {name: state.info for name, state in states.items() if state.info is not None}
        return itertools.chain.from_iterable(state.items for state in states.values()), infos

    def load(self, path: Path, manifest: Manifest) -> None:
        """Collective. Give every entry its state from a verified checkpoint."""
        tensors = DcpFolder(path)
        for name, entry in self.entries.items():
            entry.load_state_dict(SavedState(tensors, manifest.get(name), manifest))
