"""What a checkpoint keeps about the data: a stream's or a mixture's place."""

import pickle
from collections.abc import Callable, Iterable

import torch

from harness.checkpoint import objects
from harness.checkpoint.dcp import SaveItem
from harness.checkpoint.register import SavedState, State
from harness.data.loading.order import Bookmark
from harness.distributed.world import World
from harness.errors import Refusal
from harness.training.progress import Progress


class BookmarkState:
    """The register's entry for `Progress.bookmark`. It is rank 0's, unless each rank reads a stream of its own."""

    def __init__(self, progress: Progress, world: World, notes: Callable[[Iterable[str]], None]) -> None:
        self._progress, self._world, self._notes = progress, world, notes

    def state_dict(self) -> State:
        """As one tensor of bytes."""
        bookmark = self._progress.bookmark
        if bookmark is None or not (bookmark.state.get("ranks") or self._world.is_main):
            return State()
        try:
            content = torch.frombuffer(bytearray(objects.encode(bookmark.state)), dtype=torch.uint8)
        except pickle.PickleError as error:
            self._notes([f"the state_dict of data.train cannot be saved, so a resume will read it again: {error}"])
            return State()
        return State([SaveItem.whole(self._own_key if bookmark.state.get("ranks") else "state.data", content)])

    def load_state_dict(self, saved: SavedState) -> None:
        """After the progress, whose position it belongs to."""
        progress, progress.bookmark = self._progress, None
        keys = ["state.data", *([self._own_key] if saved.manifest["world_size"] == self._world.size else [])]
        for key in (key for key in keys if key in saved.tensors.shapes):
            try:
                state = objects.decode(saved.tensors.tensor(key).numpy().tobytes(), self._world.device)
            except pickle.UnpicklingError as error:
                raise Refusal(f"the saved state of the data is not plain data: {error}.", "Use init.weights.") from None
            progress.bookmark = Bookmark.at(progress.position, state)

    @property
    def _own_key(self) -> str:
        return f"state.rank.{self._world.rank}.data"
