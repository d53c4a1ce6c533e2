"""An exponential moving average of the trainable weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from harness.checkpoint.dcp import SaveItem
from harness.checkpoint.register import SavedState, State
from harness.compat.torch_names import foreach_copy_, foreach_lerp_
from harness.engines.base import Engine
from harness.engines.shards import Shard


class EMA:
    """It starts from the present weights. If the task has an EMATeacher, that one's shards are the average."""

    def __init__(self, engine: Engine, decay: float) -> None:
        self._engine, self._decay = engine, decay
        self._shards: list[Shard] = []
        self._weights: list[Tensor] = []
        self._averages: list[Tensor] = []
        self._teachers = [(it, engine.shards[it.param.follows.index]) for it in engine.shards if it.param.follows]
        self._set_aside: list[Tensor] = []  # the weights, while the model and its teacher both have the average
        self.take_in_thawed()

    def take_in_thawed(self) -> None:
        """Start an average for each trainable parameter that has none. A frozen one's would be its value."""
        known, homes = {shard.name for shard in self._shards}, {it.name: own.values for own, it in self._teachers}
        new = [shard for shard in self._engine.shards if shard.param.trainable and shard.name not in known]
        self._shards += new
        self._weights += [shard.values for shard in new]
        self._averages += [homes[it.name].copy_(it.values) if it.name in homes else it.values.clone() for it in new]
        averages = {shard.name: values for shard, values in zip(self._shards, self._averages, strict=True)}
        pairs = [(own.values, averages.get(it.name, it.values)) for own, it in self._teachers]
        self._copies = [(target, source) for target, source in pairs if target is not source]
        self._fill_teachers()

    def update(self, is_bad: Tensor | None = None) -> None:
        """Move the average towards the present weights, unless the device has found that the step `is_bad`."""
        share: Any = 1 - self._decay
        if is_bad is not None:
            share = [(1 - is_bad) * share] * len(self._averages)
        foreach_lerp_(self._averages, self._weights, share)
        self._fill_teachers()

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Inside the block the model has the average; or, inside another such block, the weights again."""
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
        """Where the checkpoint has no average, it starts from the weights, which have been loaded by now."""
        for shard, values in zip(self._shards, self._averages, strict=True):
            if f"ema.{shard.name}" in saved.tensors.shapes:
                saved.tensors.read_region(f"ema.{shard.name}", shard.region, values)
            else:
                values.copy_(shard.values)
        self._fill_teachers()

    def _fill_teachers(self) -> None:
        """With what is not the average itself: the frozen parameters, and all of a second teacher."""
        if self._copies:
            foreach_copy_([target for target, _ in self._copies], [source for _, source in self._copies])
        if self._teachers:
            self._engine.shards_changed([own for own, _ in self._teachers])

    def _swap(self) -> None:
        self._engine.release()
        if self._teachers:
            sources = self._set_aside or self._averages
            self._set_aside = [] if self._set_aside else [weights.clone() for weights in self._weights]
            foreach_copy_(self._weights, sources)
            return
        for weights, values in zip(self._weights, self._averages, strict=True):
            held = weights.clone()
            weights.copy_(values)
            values.copy_(held)
