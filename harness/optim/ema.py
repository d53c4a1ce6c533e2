"""An exponential moving average (EMA) of a model's trainable weights and floating-point buffers.

The averaged weights are sharded like the weights themselves, so an update needs no communication.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.format.dcp import SaveItem
from harness.checkpoint.state_registry import SavedState, State
from harness.compat.autograd_names import storage_id_of
from harness.compat.torch_names import (
    buffer_slots,
    foreach_copy_,
    foreach_lerp_,
    tree_leaves,
    tree_map_only,
)
from harness.engines.base import Engine
from harness.engines.shards import Shard

Buffers = dict[str, Tensor]


class EMA:
    """A moving average that starts from the model's current weights.

    An `EMATeacher` is a frozen copy of the model that a task runs with the averaged weights. If the task has one, the
    average is stored in that teacher's shards, and takes no further memory.

    Args:
        engine: The engine that holds the model.
        decay: The fraction of the average that each update keeps.
        warms_up: Whether the decay rises from 0, as in timm, so that the initial weights are soon forgotten.
        agree: A collective function that takes this rank's buffers, and returns the values that all ranks are to use.
    """

    def __init__(self, engine: Engine, decay: float, warms_up: bool, agree: Callable[[Buffers], Buffers]) -> None:
        self._engine, self._decay, self._warms_up = engine, decay, warms_up
        self._shards: list[Shard] = []
        self._weights: list[Tensor] = []  # the values of each of `_shards`
        self._averages: list[Tensor] = []  # the average of each of `_shards`
        # Each shard of an EMATeacher, paired with the model's shard whose average it holds.
        self._teachers = [
            (shard, engine.shards[shard.param.follows.index]) for shard in engine.shards if shard.param.follows
        ]
        self._backup: list[Tensor] = []  # the trained weights during `swapped`, if there is an EMATeacher
        self._buffers = _BufferAverages(engine, agree)
        self._has_begun = False
        self.add_unfrozen()

    def add_unfrozen(self) -> None:
        """Start an average for each trainable parameter that has none.

        A frozen parameter needs no average, since the average would equal its value.
        """
        averages = {shard.name: average for shard, average in zip(self._shards, self._averages, strict=True)}
        in_teacher = {followed.name: teacher.values for teacher, followed in self._teachers}
        for shard in self._engine.shards:
            if shard.param.trainable and shard.name not in averages:
                storage = in_teacher.get(shard.name)
                averages[shard.name] = shard.values.clone() if storage is None else storage.copy_(shard.values)
                self._shards.append(shard)
                self._weights.append(shard.values)
        self._averages = list(averages.values())
        pairs = [(teacher.values, averages.get(followed.name, followed.values)) for teacher, followed in self._teachers]
        self._teacher_copies = [(target, source) for target, source in pairs if target is not source]
        self._update_teachers()

    def restart(self, is_final: bool) -> None:
        """Collective. Set the average to the present weights, which the user's code may have loaded before training.

        Call this only while the run has made no step. `is_final` says that the first step begins now. Later calls, such
        as from a callback within that step, then do nothing.
        """
        if self._has_begun:
            return
        self._has_begun = is_final
        self._engine.writeback()
        for average, weights in zip(self._averages, self._weights, strict=True):
            average.copy_(weights)
        self._buffers.reset()
        self._update_teachers()

    def update(self, step: int, is_bad: Tensor | None, left_out: frozenset[int], with_buffers: bool) -> None:
        """Move the average towards the model's weights.

        Args:
            step: The number of the step that has just been made, from 1.
            is_bad: A scalar on the device, which is 1 if the optimizer skipped the step. The average then stays as it
                is. The flag is a tensor so that the host need not wait for the device.
            left_out: The indices of the parameters whose averages stay as they are. A task with phases makes several
                updates in one step, and a parameter's average moves only after the last update of that parameter.
            with_buffers: Whether to move the buffers' averages too.
        """
        fraction: Any = max(1 - self._decay, step ** (-2 / 3)) if self._warms_up else 1 - self._decay
        if is_bad is not None:
            fraction = (1 - is_bad) * fraction
        if with_buffers:
            self._buffers.update(fraction)
        if chosen := [at for at, shard in enumerate(self._shards) if shard.param.index not in left_out]:
            _lerp_([self._averages[at] for at in chosen], [self._weights[at] for at in chosen], fraction)
        self._update_teachers()

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Collective. Give the model the averaged weights inside the `with` block.

        Each entry and each exit swaps the two sets of weights. So inside a nested `with` block, the model has its
        trained weights again.
        """
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def without_views(self, result: Any) -> Any:
        """Return `result` with copies in place of views of the model's tensors, whose values `swapped` will change."""
        views = [leaf for leaf in tree_leaves(result) if type(leaf) is Tensor and leaf.layout == torch.strided]
        swapped = {storage_id_of(tensor) for tensor in (*self._weights, *self._buffers.current().values())}
        copies = {id(view): view.clone() for view in views if storage_id_of(view) in swapped}
        return tree_map_only(Tensor, lambda leaf: copies.get(id(leaf), leaf), result) if copies else result

    def state_dict(self) -> State:
        """Collective. Return this rank's part of the average."""
        pairs = zip(self._shards, self._averages, strict=True)
        items = [SaveItem.of_shard(f"ema.{shard.name}", shard, average) for shard, average in pairs]
        return State([*items, *self._buffers.save_items()], info=True)

    def load_state_dict(self, saved: SavedState) -> None:
        """Load the average from `saved`. The model's weights must be loaded first.

        A parameter that has no average in `saved` starts a new average from its weights.
        """
        for shard, average in zip(self._shards, self._averages, strict=True):
            if f"ema.{shard.name}" in saved.tensors.shapes:
                saved.tensors.read_region(f"ema.{shard.name}", shard.region, average)
            else:
                average.copy_(shard.values)
        self._buffers.load(saved)
        self._update_teachers()

    def _update_teachers(self) -> None:
        """Bring the teachers' weights up to date, and tell the engine that they have changed.

        Most shards of a teacher are the very tensors that store the average, and need no copy. A copy is needed for a
        frozen parameter, which has no average. If there are several teachers, only one of them stores the average, and
        the others need a copy too.
        """
        if self._teacher_copies:
            targets, sources = zip(*self._teacher_copies, strict=True)
            foreach_copy_(targets, sources)
        if self._teachers:
            self._engine.on_shards_changed([teacher for teacher, _ in self._teachers])

    def _swap(self) -> None:
        self._engine.release()
        self._buffers.swap()
        if not self._teachers:
            for weights, average in zip(self._weights, self._averages, strict=True):
                backup = weights.clone()
                weights.copy_(average)
                average.copy_(backup)
        elif self._backup:
            foreach_copy_(self._weights, self._backup)
            self._backup = []
        else:  # The teacher's weights are the average, so a swap would change the teacher. Use a backup instead.
            self._backup = [weights.clone() for weights in self._weights]
            foreach_copy_(self._weights, self._averages)


class _BufferAverages:
    """The averages of buffers such as BatchNorm's statistics, which must match the averaged weights.

    Each rank averages its own buffers. The ranks agree on one value only when the average is used or saved.
    """

    def __init__(self, engine: Engine, agree: Callable[[Buffers], Buffers]) -> None:
        self._engine, self._agree = engine, agree
        self._backup: Buffers | None = None  # the model's own values, while the model holds the averages
        self.reset()

    def update(self, fraction: Tensor | float) -> None:
        """Move each average by `fraction` towards its buffer. A buffer that has changed shape starts a new average."""
        buffers = self.current()
        for name, buffer in buffers.items():
            if self._averages[name].shape != buffer.shape:
                self._averages[name] = _in_fp32(buffer).clone()
        if buffers:
            _lerp_([self._averages[name] for name in buffers], list(map(_in_fp32, buffers.values())), fraction)

    def swap(self) -> None:
        """Collective. Give the model the averages, or give it its own values back if it holds the averages."""
        if self._backup is None:
            values = self._agreed()
            self._backup = {name: buffer.clone() for name, buffer in self.current().items()}
        else:
            values, self._backup = self._backup, None
        for name, tensor in values.items():
            self._engine.layout.set_buffer(name, tensor, self._engine.world.device)

    def save_items(self) -> list[SaveItem]:
        """Collective. Return this rank's own averages, which an exact resume needs.

        Rank 0 also returns the averages that the ranks agree on, which a load on another number of ranks uses.
        """
        world = self._engine.world
        agreed = [SaveItem.whole(f"ema.{name}", average) for name, average in self._agreed().items() if world.is_main]
        own = [SaveItem.whole(f"rank.{world.rank}.ema.{name}", average) for name, average in self._averages.items()]
        return agreed + own

    def load(self, saved: SavedState) -> None:
        """Load the averages. The model's buffers must be loaded first.

        If the number of ranks has changed, every rank takes the averages that the saving ranks had agreed on.
        """
        world = self._engine.world
        self.reset()
        for name in self._averages:
            key = f"rank.{world.rank}.ema.{name}"
            if not world.had_same_ranks(saved.manifest) or key not in saved.tensors.shapes:
                key = f"ema.{name}"
            if key in saved.tensors.shapes:
                self._averages[name] = _in_fp32(saved.tensors.tensor(key)).to(world.device)

    def reset(self) -> None:
        """Start each average from the current value of its buffer."""
        layout = self._engine.layout
        teachers = tuple(f"{teacher.path}." for teacher in layout.teachers)
        self._averages: Buffers = {}
        self._slots = {}  # A module may replace a buffer, so each is looked up anew in the module's dict of buffers.
        for name, buffer in layout.buffers.items():
            if buffer.is_floating_point() and not buffer.is_sparse and not name.startswith(teachers):
                self._averages[name] = _in_fp32(buffer).clone()
                if holder := layout.locate_buffer(name):
                    self._slots[name] = buffer_slots(holder[0]), holder[1]

    def current(self) -> Buffers:
        """Return the model's buffers that are averaged, by name."""
        return {name: slots[key].detach() for name, (slots, key) in self._slots.items() if slots[key] is not None}

    def _agreed(self) -> Buffers:
        """Collective. Return the averages that all ranks are to use, in the buffers' own dtypes.

        An infinite element, as in an attention mask, has no average, and keeps the value that the model has.
        """
        averages = {}
        for name, buffer in self.current().items():
            average = self._averages[name]
            if average.shape == buffer.shape:
                averages[name] = average.where(average.isfinite(), buffer).to(buffer.dtype)
        return self._agree(averages)


def _lerp_(averages: list[Tensor], values: list[Tensor], fraction: Any) -> None:
    """Move each average towards its value, by a `fraction` that may be a number or a tensor."""
    foreach_lerp_(averages, values, [fraction] * len(averages) if isinstance(fraction, Tensor) else fraction)


def _in_fp32(tensor: Tensor) -> Tensor:
    """Return the tensor in at least fp32, because half precision would round a small update away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
