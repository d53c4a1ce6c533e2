"""An exponential moving average of the trainable weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.checkpoint.dcp import DcpFolder, SaveItem
from harness.compat.torch_names import foreach_lerp_
from harness.engines.base import Engine


class EMA:
    def __init__(self, engine: Engine, decay: float) -> None:
        self._engine, self._decay = engine, decay
        self._shards = [shard for shard in engine.shards if shard.param.trainable]
        self._weights = [shard.values for shard in self._shards]
        self.values = [weights.clone() for weights in self._weights]

    def update(self) -> None:
        foreach_lerp_(self.values, self._weights, 1 - self._decay)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def parts(self) -> Iterator[SaveItem]:
        for shard, values in zip(self._shards, self.values, strict=True):
            yield SaveItem(
                f"ema.{shard.name}", shard.shape, shard.start + shard.owned_slice.start, values[shard.owned_slice]
            )

    def restore(self, stored: DcpFolder) -> None:
        """Where the checkpoint has no average, it starts from the weights."""
        for shard, values in zip(self._shards, self.values, strict=True):
            kind = "ema" if f"ema.{shard.name}" in stored.shapes else "model"
            stored.read(f"{kind}.{shard.name}", shard.start, values)

    def _swap(self) -> None:
        self._engine.release()
        for weights, values in zip(self._weights, self.values, strict=True):
            held = weights.clone()
            weights.copy_(values)
            values.copy_(held)
