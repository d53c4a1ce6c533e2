"""The entries of the register of saved state that have no other home: the model, the generators, users' objects."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from harness import seeding
from harness.checkpoint import objects
from harness.checkpoint.dcp import SaveItem
from harness.checkpoint.register import SavedState, State
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.init.sharding import load_weights
from harness.training.buffers import RankBuffers


def _own_tensors(saved: SavedState, world: World, kind: str) -> dict[str, Tensor]:
    """What this rank saved for itself under `rank.N.KIND`. Nothing if the rank count has changed."""
    prefix, stored = f"rank.{world.rank}.{kind}", saved.tensors
    keys = (
        [key for key in stored.shapes if key.startswith(prefix)] if saved.manifest["world_size"] == world.size else []
    )
    return {key.removeprefix(prefix): stored.tensor(key) for key in keys}


class ModelState:
    """The parameters; the buffers' agreed values; and each rank's own buffers where they differ from those."""

    def __init__(self, engine: Engine, buffers: RankBuffers) -> None:
        self._engine, self._buffers, self._world = engine, buffers, engine.world

    def state_dict(self) -> State:
        """Collective. This rank's part of the weights, and the buffers."""
        return State(self._items(self._buffers.agreed()))

    def load_state_dict(self, saved: SavedState) -> None:
        """On another rank count, every rank starts from the agreed buffers."""
        load_weights(self._engine, saved.tensors)
        self._buffers.assign(_own_tensors(saved, self._world, "buffers."))
        self._buffers.record_data(any(_own_tensors(saved, self._world, "fed").values()))

    def _items(self, agreed: dict[str, Tensor]) -> Iterator[SaveItem]:
        own, is_main = f"rank.{self._world.rank}", self._world.is_main
        for shard in (shard for shard in self._engine.shards if shard.shape.numel() or is_main):
            yield SaveItem.of_shard(f"model.{shard.name}", shard, shard.values)
        yield SaveItem.whole(f"{own}.fed", torch.tensor(self._buffers.has_seen_data))
        for name, buffer in self._engine.layout.buffers.items():
            if is_main:
                yield SaveItem.whole(f"model.{name}", agreed[name])
            if not torch.equal(buffer, agreed[name]):
                yield SaveItem.whole(f"{own}.buffers.{name}", buffer)


class RandomState:
    """Each rank's global random generators, which draw its dropout masks. Making it seeds them."""

    def __init__(self, seed: int, world: World) -> None:
        self._seed, self._world = seed, world
        self._reseed(0)

    def state_dict(self) -> State:
        """This rank's generators."""
        states = seeding.capture(self._world.device)
        return State([SaveItem.whole(f"rank.{self._world.rank}.rng.{name}", it) for name, it in states.items()])

    def load_state_dict(self, saved: SavedState) -> None:
        """On another rank count they are seeded anew, from the step."""
        if own := _own_tensors(saved, self._world, "rng."):
            seeding.restore(own, self._world.device)
        else:
            self._reseed(saved.manifest["progress"]["step"])

    def _reseed(self, step: int) -> None:
        seeding.seed_all(seeding.derive(self._seed, "rank", self._world.rank, step), self._world.device)


class ObjectState:
    """A callback's or a task's own `state_dict`. Rank 0's is saved, and another rank's only if it differs."""

    def __init__(self, name: str, owner: Any, world: World, warn: Callable[[str], None]) -> None:
        self._name, self._owner, self._world, self._warn = name, owner, world, warn
        self._encoded()  # so that a state that cannot be saved is refused before the first update

    @classmethod
    def of(cls, name: str, owner: Any, world: World, warn: Callable[[str], None]) -> "ObjectState | None":
        """None for an object that keeps no state."""
        methods = [method for method in ("state_dict", "load_state_dict") if hasattr(owner, method)]
        if len(methods) == 1:
            raise Refusal(
                f"{name} has only {methods[0]}, and so could not resume.", "Give it state_dict and load_state_dict."
            )
        return cls(name, owner, world, warn) if methods else None

    def state_dict(self) -> State:
        """Collective. The owner's state as one tensor of bytes."""
        content, world = self._encoded(), self._world
        digests = world.gather(hashlib.sha256(content).digest())
        key = self._name if world.is_main else f"rank.{world.rank}.{self._name}"
        tensor = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        items = [SaveItem.whole(f"state.{key}", tensor)] if world.is_main or digests[world.rank] != digests[0] else []
        return State(items, {"same_on_all_ranks": len(set(digests)) == 1})

    def load_state_dict(self, saved: SavedState) -> None:
        """On the same rank count each rank gets its own state; on another, all get rank 0's."""
        if saved.info is None:
            self._warn(f"the checkpoint has no state for {self._name}, which starts anew")
            return
        key = f"state.rank.{self._world.rank}.{self._name}"
        same_ranks = saved.manifest["world_size"] == self._world.size
        if not same_ranks and not saved.info["same_on_all_ranks"]:
            self._warn(
                f"the state of {self._name} differed between ranks, and their number has changed: all take rank 0's"
            )
        stored = saved.tensors.tensor(key if same_ranks and key in saved.tensors.shapes else f"state.{self._name}")
        try:
            state = objects.decode(stored.numpy().tobytes(), self._world.device)
        except pickle.UnpicklingError as error:
            raise Refusal(
                f"the saved state of {self._name} is not plain data: {error}.", "Use init.weights instead."
            ) from None
        self._owner.load_state_dict(state)

    def _encoded(self) -> bytes:
        state = self._owner.state_dict()
        try:
            return objects.encode(state)
        except pickle.PickleError as error:
            raise Refusal(
                f"the state_dict of {self._name} cannot be saved: {error}.", f"Keep to {objects.SUPPORTED}."
            ) from None
