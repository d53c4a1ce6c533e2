"""The registry of the objects whose state a checkpoint holds, such as the model and the optimizer.

To save or load a checkpoint, the harness loops over the registry's entries.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from harness.checkpoint.format.dcp import DcpFolder, SaveItem, SaveObject
from harness.checkpoint.format.manifest import Manifest


class State(NamedTuple):
    """What one entry of the registry saves from this rank.

    Attributes:
        items: Tensors and objects, under the keys that docs/checkpoints.md lists.
        info: A JSON value. Rank 0's value goes into the manifest, under the entry's name.
    """

    items: Iterable[SaveItem | SaveObject] = ()
    info: Any = None


class SavedState(NamedTuple):
    """A verified checkpoint, as it is passed to one entry of the registry.

    Attributes:
        tensors: Reads any of the checkpoint's tensors.
        info: What the manifest has under the entry's name, or None.
        manifest: The whole manifest.
    """

    tensors: DcpFolder
    info: Any
    manifest: Manifest


class Stateful(Protocol):
    """An object whose state a resumed run must get back, on any engine and rank count."""

    def state_dict(self) -> State:
        """Collective. Return this rank's state. Tensors may be views, as the saver copies them before the next step."""

    def load_state_dict(self, saved: SavedState) -> None:
        """Collective. Load this rank's part of the state from `saved`."""


class StateRegistry:
    """The stateful objects of a run. `entries` lists them by name, in loading order. A value of None is skipped."""

    def __init__(self, entries: Mapping[str, Stateful | None]) -> None:
        self.entries = {name: entry for name, entry in entries.items() if entry is not None}

    def collect(self) -> tuple[Iterator[SaveItem | SaveObject], Manifest]:
        """Collective. Return this rank's items to save, and the entries' part of the manifest."""
        states = {name: entry.state_dict() for name, entry in self.entries.items()}
        infos = {name: state.info for name, state in states.items() if state.info is not None}
        return itertools.chain.from_iterable(state.items for state in states.values()), infos

    def load(self, path: Path, manifest: Manifest) -> None:
        """Collective. Load every entry from the verified checkpoint at `path`, whose manifest is `manifest`."""
        tensors = DcpFolder(path)
        for name, entry in self.entries.items():
            entry.load_state_dict(SavedState(tensors, manifest.get(name), manifest))
