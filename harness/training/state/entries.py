"""The entries of the StateRegistry that save the model, the random generators, the data loader and users' objects.

Each entry returns its part of a checkpoint from `state_dict`. That part has tensors, and JSON `info` for the
checkpoint's manifest.
"""

import dataclasses
import hashlib
import pickle
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from harness import seeding
from harness.checkpoint.format import objects
from harness.checkpoint.format.dcp import SaveItem
from harness.checkpoint.state_registry import SavedState, State
from harness.data.loading.order import DataLoaderState
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.init import state_dicts
from harness.init.sharding import ShardedModel, load_weights
from harness.training.state.buffers import RankBuffers
from harness.training.state.progress import Progress


def _own_tensors(saved: SavedState, world: World, kind: str) -> dict[str, Tensor]:
    """Return the tensors that this rank saved under the prefix `rank.N.KIND`, keyed by what follows that prefix.

    The result is empty if the number of ranks has changed.
    """
    prefix, stored = f"rank.{world.rank}.{kind}", saved.tensors
    if not world.had_same_ranks(saved.manifest):
        return {}
    return {key.removeprefix(prefix): stored.tensor(key) for key in stored.shapes if key.startswith(prefix)}


def _read_object(saved: SavedState, world: World, name: str) -> Any:
    """Return the plain data that was saved under `name`, or None if the checkpoint has none.

    A rank reads its own copy if it saved one and the number of ranks is unchanged. Otherwise it reads rank 0's copy.
    """
    own, stored = f"state.rank.{world.rank}.{name}", saved.tensors
    key = own if world.had_same_ranks(saved.manifest) and own in stored.shapes else f"state.{name}"
    try:
        return objects.decode(stored.read_bytes(key), world.device) if key in stored.shapes else None
    except pickle.UnpicklingError as error:
        raise Refusal(f"the saved state of {name} is not plain data: {error}.", "Use init.weights instead.") from None


class ModelState:
    """Saves the model's parameters and buffers, and records which parameters train.

    Buffers may differ between ranks, so each is saved with one *agreed* value from `RankBuffers.agreed`: the ranks'
    mean for a float buffer, and otherwise rank 0's value. A rank also saves each of its own buffers that differs from
    the agreed value.

    Args:
        model: The sharded model.
        buffers: This rank's buffers.
        after_unfreezing: Is called after a load has unfrozen parameters, so that the optimizer can add them.
    """

    def __init__(self, model: ShardedModel, buffers: RankBuffers, after_unfreezing: Callable[[], None]) -> None:
        self._model, self._engine, self._world = model, model.engine, model.engine.world
        self._buffers, self._after_unfreezing = buffers, after_unfreezing
        self._trained_at_first = {param.name: param.trainable for param in model.engine.layout.params}
        self.lora = LoraState()

    def state_dict(self) -> State:
        """Collective. Return this rank's shards of the weights, and the buffers."""
        engine, layout, at_first = self._engine, self._engine.layout, self._trained_at_first
        engine.writeback(thoroughly=True)
        layout.require_unchanged(thoroughly=True)
        naming, agreed = state_dicts.describe(engine)[0], self._buffers.agreed()
        shapes = {name: buffer.shape for name, buffer in agreed.items()}
        # `requires_grad` is recorded only for the parameters where it has changed since the model was built. On a
        # resume the other parameters follow trainer.freeze, so the user can still change that setting.
        info = {
            "requires_grad": {
                param.name: not at_first[param.name]
                for param in layout.params
                if param.tensor.requires_grad != at_first[param.name]
            },
            "thawed": [param.name for param in layout.params if param.trainable and not at_first[param.name]],
            "kept_whole": [param.name for param in engine.replicated_params],
            "reshaped": sorted({name for name, _ in shapes.items() ^ layout.initial_buffer_shapes.items()}),
        }
        self.lora.info = self._model.base.describe() if self._model.base else None
        return State(self._items(agreed, (self.lora.info or {}).get("omitted", {})), info | dataclasses.asdict(naming))

    def load_state_dict(self, saved: SavedState) -> None:
        """Collective. Load the weights and the buffers.

        On another number of ranks, every rank gets the agreed buffers.
        """
        load_weights(self._model, saved.tensors, saved.manifest)
        self._buffers.assign(_own_tensors(saved, self._world, "buffers."))
        self._buffers.has_seen_data = any(_own_tensors(saved, self._world, "fed").values())
        if saved.info:
            wanted = self._trained_at_first | saved.info["requires_grad"]
            for param in self._engine.layout.params:
                param.tensor.requires_grad_(wanted[param.name])
            self._engine.unfreeze(saved.info["thawed"])
            self._after_unfreezing()

    def _items(self, agreed: dict[str, Tensor], omitted: Container[str]) -> Iterator[SaveItem]:
        own, is_main, layout = f"rank.{self._world.rank}", self._world.is_main, self._engine.layout
        for shard in self._engine.shards:
            is_saved = not layout.belongs_to_task(shard.name) and shard.name not in omitted
            if is_saved and (shard.shape.numel() or is_main):
                yield SaveItem.of_shard(f"model.{shard.name}", shard, shard.values.float())
        yield SaveItem.whole(f"{own}.fed", torch.tensor(self._buffers.has_seen_data))
        for name, buffer in agreed.items():
            if is_main and not layout.belongs_to_task(name):
                yield SaveItem.whole(f"model.{name}", buffer)
        for name, buffer in layout.buffers.items():
            if not torch.equal(buffer, agreed[name]):
                yield SaveItem.whole(f"{own}.buffers.{name}", buffer)


class LoraState:
    """Puts the description of LoRA's base model into the manifest. ModelState is saved first, and sets `info`."""

    info: dict[str, Any] | None = None

    def state_dict(self) -> State:
        """Return the description, and no tensors."""
        return State(info=self.info)

    def load_state_dict(self, saved: SavedState) -> None:
        """Do nothing, since ModelState reads the description when it loads the weights."""


class ModuleState:
    """The entries in the `state_dict()` of the `engine`'s model that are neither parameters nor buffers.

    This class has a plain `state_dict` and `load_state_dict`, as a callback does, so that an ObjectState can save it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        """Collective. Return this rank's extra state, and whatever else the model's state-dict hooks add."""
        return state_dicts.describe(self._engine)[1]

    def load_state_dict(self, added: dict[str, Any]) -> None:
        """Collective. Load the entries `added` that this rank saved, without changing any parameter or buffer.

        ModelState has already loaded rank 0's entries on every rank. So this method does nothing unless some rank saved
        other entries than rank 0.
        """
        engine = self._engine
        if not any(engine.world.gather(objects.encode(added) != objects.encode(self.state_dict()))):
            return
        put_back_buffers, values = engine.layout.snapshot_buffers(), [shard.values.clone() for shard in engine.shards]
        state_dicts.load(engine, added)
        engine.release()
        put_back_buffers()
        for shard, exact in zip(engine.shards, values, strict=True):
            shard.values.copy_(exact)


class RandomState:
    """Saves each rank's global random generators, which draw its dropout masks.

    The constructor seeds the generators from the run's `seed` and this rank's place in the `world`.
    """

    def __init__(self, seed: int, world: World) -> None:
        self._seed, self._world = seed, world
        self._reseed(0)

    def state_dict(self) -> State:
        """Return the state of this rank's generators."""
        states = seeding.capture(self._world.device)
        return State([SaveItem.whole(f"rank.{self._world.rank}.rng.{name}", state) for name, state in states.items()])

    def load_state_dict(self, saved: SavedState) -> None:
        """Restore this rank's generators. On another number of ranks, seed them anew from the checkpoint's step."""
        if own := _own_tensors(saved, self._world, "rng."):
            seeding.restore(own, self._world.device)
        else:
            self._reseed(saved.manifest["progress"]["step"])

    def _reseed(self, step: int) -> None:
        seeding.seed_all(seeding.derive(self._seed, "rank", self._world.data_rank, step), self._world.device)


class DataLoaderEntry:
    """Saves `Progress.loader_state`. A stream or a mixture of datasets cannot resume from the epoch and offset alone.

    Only rank 0's state is saved, unless each rank reads a stream of its own.

    Args:
        progress: The run's progress. It must be loaded before this entry.
        world: The job's ranks.
        notes: Shows notes to the user.
    """

    def __init__(self, progress: Progress, world: World, notes: Callable[[Iterable[str]], None]) -> None:
        self._progress, self._world, self._notes = progress, world, notes

    def state_dict(self) -> State:
        """Return the state as one tensor of bytes. A state that is not plain data is left out, with a note."""
        loader_state = self._progress.loader_state
        if loader_state is None or not (loader_state.state.get("ranks") or self._world.is_main):
            return State()
        try:
            content = objects.encode(loader_state.state)
        except pickle.PickleError as error:
            self._notes(
                [f"the state_dict of data.train cannot be saved, so a resume will reread the epoch's samples: {error}"]
            )
            return State()
        key = f"state.rank.{self._world.rank}.data" if loader_state.state.get("ranks") else "state.data"
        return State([SaveItem.of_bytes(key, content)])

    def load_state_dict(self, saved: SavedState) -> None:
        """Set `Progress.loader_state` from the saved state, if there is one, and from the loaded epoch and offset."""
        self._progress.loader_state = None
        if (state := _read_object(saved, self._world, "data")) is not None:
            self._progress.loader_state = DataLoaderState.at(self._progress.position, state)


class ObjectState:
    """Saves the `state_dict()` of a callback, a task or a ModuleState.

    Rank 0's state is always saved. Another rank's state is saved only if it differs from rank 0's.

    Args:
        name: The entry's name in the checkpoint.
        owner: The object with `state_dict` and `load_state_dict`.
        world: The job's ranks.
        warn: Shows a warning to the user.

    Raises:
        Refusal: The owner has only one of the two methods, or its state is not plain data.
    """

    def __init__(self, name: str, owner: Any, world: World, warn: Callable[[str], None]) -> None:
        methods = [method for method in ("state_dict", "load_state_dict") if hasattr(owner, method)]
        if len(methods) == 1:
            raise Refusal(
                f"{name} has only {methods[0]}, and so could not resume.", "Give it state_dict and load_state_dict."
            )
        self._name, self.owner, self._world, self._warn = name, owner, world, warn
        self._encoded()  # A state that cannot be saved is refused now, and not at the first checkpoint.

    def state_dict(self) -> State:
        """Collective. Return the owner's state as one tensor of bytes."""
        content, world = self._encoded(), self._world
        digests = world.gather(hashlib.sha256(content).digest())
        key = self._name if world.is_main else f"rank.{world.rank}.{self._name}"
        is_saved = world.is_main or digests[world.rank] != digests[0]
        items = [SaveItem.of_bytes(f"state.{key}", content)] if is_saved else []
        return State(items, {"same_on_all_ranks": len(set(digests)) == 1})

    def load_state_dict(self, saved: SavedState) -> None:
        """Give the owner this rank's saved state. On another number of ranks, every rank gets rank 0's."""
        if saved.info is None:
            if not isinstance(self.owner, ModuleState) or self.owner.state_dict():
                self._warn(f"the checkpoint has no state for {self._name}, which starts anew")
            return
        if not (self._world.had_same_ranks(saved.manifest) or saved.info["same_on_all_ranks"]):
            self._warn(
                f"the state of {self._name} differed between ranks, and their number has changed: all take rank 0's"
            )
        self.owner.load_state_dict(_read_object(saved, self._world, self._name))

    def _encoded(self) -> bytes:
        state = self.owner.state_dict()
        try:
            return objects.encode(state)
        except pickle.PickleError as error:
            raise Refusal(
                f"the state_dict of {self._name} cannot be saved: {error}.", f"Keep to {objects.SUPPORTED}."
            ) from None
