"""An exponential moving average of the trainable weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.checkpoint.dcp import SaveItem
from harness.checkpoint.register import SavedState, State
from harness.compat.torch_names import foreach_lerp_
from harness.engines.base import Engine


class EMA:
    """It starts from the present weights."""

    def __init__(self, engine: Engine, decay: float) -> None:
        self._engine, self._decay = engine, decay
        self._shards = [shard for shard in engine.shards if shard.param.trainable]
        self._weights = [shard.values for shard in self._shards]
        self._averages = [weights.clone() for weights in self._weights]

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
