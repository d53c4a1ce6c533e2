"""The entries of the register of saved state that have no other home: the model, the generators, users' objects."""

import dataclasses
import hashlib
import pickle
from collections.abc import Callable, Container, Iterator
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
from harness.init import modes, state_dicts
from harness.init.sharding import ShardedModel, load_weights
from harness.training.buffers import RankBuffers


def _own_tensors(saved: SavedState, world: World, kind: str) -> dict[str, Tensor]:
    """What this rank saved for itself under `rank.N.KIND`. Nothing if the rank count has changed."""
    prefix, stored = f"rank.{world.rank}.{kind}", saved.tensors
    keys = (
        [key for key in stored.shapes if key.startswith(prefix)] if saved.manifest["world_size"] == world.size else []
    )
    return {key.removeprefix(prefix): stored.tensor(key) for key in keys}


class ModelState:
    """The parameters and which of them train; the buffers' agreed values; and each rank's own where they differ."""

    def __init__(self, model: ShardedModel, buffers: RankBuffers, after_thawing: Callable[[], None]) -> None:
        self._model, engine = model, model.engine
        self._kept_in_eval = self._built_frozen = model.kept_in_eval
        self.lora = LoraState()
        self._engine, self._buffers, self._world, self._after_thawing = engine, buffers, engine.world, after_thawing
        self._trained_at_first = {param.name: param.trainable for param in engine.layout.params}

    def state_dict(self) -> State:
        """Collective. This rank's part of the weights, and the buffers."""
        engine, layout, at_first = self._engine, self._engine.layout, self._trained_at_first
        engine.settle(thoroughly=True)
        layout.require_unchanged(thoroughly=True)
        naming, agreed = state_dicts.describe(engine)[0], self._buffers.agreed()
        shapes = {name: it.shape for name, it in agreed.items()}
        # Only what has changed since the model was built, so that a resumed run can still change trainer.freeze.
        info = {
            "requires_grad": {
                it.name: not at_first[it.name] for it in layout.params if it.tensor.requires_grad != at_first[it.name]
            },
            "thawed": [it.name for it in layout.params if it.trainable and not at_first[it.name]],
            "kept_whole": [param.name for param in engine.kept_whole],
            "kept_in_eval": self._kept_in_eval,
            "reshaped": sorted({name for name, _ in shapes.items() ^ layout.first_shapes.items()}),
        }
        self.lora.info = self._model.base.describe() if self._model.base else None
        return State(self._items(agreed, (self.lora.info or {}).get("omitted", {})), info | dataclasses.asdict(naming))

    def load_state_dict(self, saved: SavedState) -> None:
        """On another rank count, every rank starts from the agreed buffers."""
        load_weights(self._model, saved.tensors, saved.manifest)
        self._buffers.assign(_own_tensors(saved, self._world, "buffers."))
        self._buffers.record_data(any(_own_tensors(saved, self._world, "fed").values()))
        # Releases that had no such list ran those parts in training mode, and such a run goes on as it began.
        kept = [it for it in self._built_frozen if it in (saved.info or {}).get("kept_in_eval", ())]
        if kept != self._kept_in_eval:
            modes.start_training(self._engine.model, kept)
            self._kept_in_eval = kept
        if saved.info:
            wanted = self._trained_at_first | saved.info["requires_grad"]
            for param in self._engine.layout.params:
                param.tensor.requires_grad_(wanted[param.name])
            self._engine.thaw(saved.info["thawed"])
            self._after_thawing()

    def _items(self, agreed: dict[str, Tensor], omitted: Container[str]) -> Iterator[SaveItem]:
        own, is_main = f"rank.{self._world.rank}", self._world.is_main
        layout = self._engine.layout
        for shard in (
            it for it in self._engine.shards if (it.shape.numel() or is_main) and not layout.is_tasks(it.name)
        ):
            if shard.name not in omitted:
                yield SaveItem.of_shard(f"model.{shard.name}", shard, shard.values.float())
        yield SaveItem.whole(f"{own}.fed", torch.tensor(self._buffers.has_seen_data))
        yield from (
            SaveItem.whole(f"model.{name}", it) for name, it in agreed.items() if is_main and not layout.is_tasks(name)
        )
        for name, buffer in self._engine.layout.buffers.items():
            if not torch.equal(buffer, agreed[name]):
                yield SaveItem.whole(f"{own}.buffers.{name}", buffer)


class LoraState:
    """Puts into the manifest what the model's entry, which comes before it, has found out about LoRA's base."""

    info: dict[str, Any] | None = None

    def state_dict(self) -> State:
        """No tensors."""
        return State(info=self.info)

    def load_state_dict(self, saved: SavedState) -> None:
        """The model's entry has read it."""


class ModuleState:
    """What the model's own `state_dict` has besides parameters and buffers. An ObjectState saves it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        """Collective. This rank's extra state, and whatever else hooks have added."""
        return state_dicts.describe(self._engine)[1]

    def load_state_dict(self, added: dict[str, Any]) -> None:
        """Collective. The model has rank 0's by now. Give the rank its own, and leave the tensors as they are."""
        engine = self._engine
        if not any(engine.world.gather(objects.encode(added) != objects.encode(self.state_dict()))):
            return
        put_back_buffers, values = engine.layout.remember_buffers(), [it.values.clone() for it in engine.shards]
        state_dicts.load(engine, added)
        engine.release()
        put_back_buffers()
        for shard, exact in zip(engine.shards, values, strict=True):
            shard.values.copy_(exact)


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
        seeding.seed_all(seeding.derive(self._seed, "rank", self._world.data_rank, step), self._world.device)


class ObjectState:
    """A callback's or a task's own `state_dict`. Rank 0's is saved, and another rank's only if it differs."""

    def __init__(self, name: str, owner: Any, world: World, warn: Callable[[str], None]) -> None:
        self._name, self.owner, self._world, self._warn = name, owner, world, warn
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
            if not isinstance(self.owner, ModuleState) or self.owner.state_dict():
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
        self.owner.load_state_dict(state)

    def _encoded(self) -> bytes:
        state = self.owner.state_dict()
        try:
            return objects.encode(state)
        except pickle.PickleError as error:
            raise Refusal(
                f"the state_dict of {self._name} cannot be saved: {error}.", f"Keep to {objects.SUPPORTED}."
            ) from None
