"""An exponential moving average of the trainable weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from harness.checkpoint.dcp import SaveItem
from harness.checkpoint.register import SavedState, State
from harness.compat.torch_names import foreach_lerp_
from harness.engines.base import Engine
from harness.engines.shards import Shard


class EMA:
    """It starts from the present weights."""

    def __init__(self, engine: Engine, decay: float) -> None:
        self._engine, self._decay = engine, decay
        self._shards: list[Shard] = []
        self._weights: list[Tensor] = []
        self._averages: list[Tensor] = []
        self.take_in_thawed()

    def take_in_thawed(self) -> None:
        """Start an average for each trainable parameter that has none. A frozen one's would be its value."""
        known = {shard.name for shard in self._shards}
        new = [shard for shard in self._engine.shards if shard.param.trainable and shard.name not in known]
        self._shards += new
        self._weights += [shard.values for shard in new]
        self._averages += [shard.values.clone() for shard in new]

    def update(self) -> None:
        """Move the average towards the present weights."""
        foreach_lerp_(self._averages, self._weights, 1 - self._decay)

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Inside the block, the weights and their average have changed places."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> State:
        """This rank's part of the average."""
        pairs = zip(self._shards, self._averages, strict=True)
        return State((SaveItem.of_shard(f"ema.{shard.name}", shard, values) for shard, values in pairs), info=True)

    def load_state_dict(self, saved: SavedState) -> None:
        """Where the checkpoint has no average, it starts from the checkpoint's weights."""
        for shard, values in zip(self._shards, self._averages, strict=True):
            kind = "ema" if f"ema.{shard.name}" in saved.tensors.shapes else "model"
            saved.tensors.read(f"{kind}.{shard.name}", shard.start, values)

    def _swap(self) -> None:
        self._engine.release()
        for weights, values in zip(self._weights, self._averages, strict=True):
            held = weights.clone()
            weights.copy_(values)
            values.copy_(held)
