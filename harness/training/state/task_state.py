"""The entries of the state registry that save a task: its tensors, its modules' extra state, and its own state dict."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from harness import credentials
from harness.checkpoint.format import checksums
from harness.checkpoint.format.dcp import DcpFolder, SaveItem
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.state_registry import SavedState, State
from harness.compat.torch_names import has_own_state_dict
from harness.config.schema import Spec
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.errors import Refusal, listing
from harness.init import state_dicts
from harness.init.state_dicts import ModuleOnEngine
from harness.init.task_modules import modules_of
from harness.runs import data_changes
from harness.tasks.task import TaskAdapter
from harness.training.state.buffers import RankBuffers
from harness.training.state.entries import ObjectState


def entries(
    engine: Engine,
    buffers: RankBuffers,
    task: TaskAdapter,
    spec: Spec,
    allows_change: bool,
    warn: Callable[[str], None],
) -> tuple["TaskTensors | None", dict[str, ObjectState]]:
    """Collective. Make the entries for a `task`.

    The arguments `engine`, `buffers`, `spec`, `allows_change` and `warn` are as for TaskTensors.

    Returns:
        A pair. The first item is the entry for the task's tensors, or None if the task has no tensors. That entry must
        be loaded before the model's. The second item has the entries for the rest of the task's state, by name, which
        must be loaded after the model's.
    """
    owners: dict[str, Any] = {"task": task.inner} if task.keeps_state else {}
    root, modules = modules_of(task.inner, engine.model, [])
    teachers = {id(module) for teacher in engine.layout.teachers for module in teacher.module.modules()}
    is_customised = any(has_own_state_dict(module) for module in modules.values() if id(module) not in teachers)
    if is_customised and (extra := _ExtraState(ModuleOnEngine(root, Layout(root, []), engine))).state_dict():
        owners["task_modules"] = extra
    tensors = TaskTensors(engine, buffers, spec, allows_change, warn) if engine.layout.task_prefix else None
    return tensors, {name: ObjectState(name, owner, engine.world, warn) for name, owner in owners.items()}


class TaskTensors:
    """Saves the task's parameters and buffers. The constructor is collective.

    A *teacher* is a frozen model that the task holds, as in distillation. Each job builds the teachers anew, so a
    checkpoint need not hold their weights. It holds a checksum of each teacher's initial weights, and only those of the
    teacher's tensors that have changed since the teacher was built.

    Args:
        engine: The engine, which holds the task's modules beside the model.
        buffers: This rank's buffers.
        spec: The `task` section of the config.
        allows_change: The value of `data.allow_change`.
        warn: Shows a warning to the user.
    """

    def __init__(
        self, engine: Engine, buffers: RankBuffers, spec: Spec, allows_change: bool, warn: Callable[[str], None]
    ) -> None:
        self._spec, self._allows_change = spec, allows_change
        self._engine, self._buffers, self._warn, layout = engine, buffers, warn, engine.layout
        self._shards = [
            shard for shard in engine.shards if layout.belongs_to_task(shard.name) and not shard.param.follows
        ]
        self._first_checksums = first = self._checksums(layout.buffers)
        self._digests: dict[str, str] = {}
        for teacher in layout.teachers:
            if not teacher.follows_ema:
                own = {name: checksum for name, checksum in first.items() if name.startswith(teacher.path + ".")}
                self._digests[teacher.path] = checksums.digest(own)

    def state_dict(self) -> State:
        """Collective. Return this rank's shards of the task's tensors, and the teachers' checksums."""
        self._engine.writeback(thoroughly=True)
        layout, first = self._engine.layout, self._first_checksums
        buffers = {name: buffer for name, buffer in self._buffers.agreed().items() if layout.belongs_to_task(name)}
        unchanged = {name for name, checksum in self._checksums(buffers).items() if checksum == first.get(name)}
        return State(self._items(buffers, unchanged), {"teachers": self._digests})

    def load_state_dict(self, saved: SavedState) -> None:
        """Collective. Load the task's tensors. A tensor that the checkpoint lacks keeps its present values."""
        self.load(saved.tensors, saved.manifest, ema=False)

    def load(self, stored: DcpFolder, manifest: Manifest, ema: bool) -> None:
        """Collective. Load the task's tensors from the files `stored` of a checkpoint with this `manifest`.

        With `ema`, each tensor that has a moving average gets the average's values.

        Raises:
            Refusal: A tensor has another shape in the checkpoint, or a teacher's initial weights are not the ones that
                the checkpoint was written with.
        """
        engine, missing, info = self._engine, [], manifest.get("task_tensors") or {}
        engine.release()
        for shard in self._shards:
            key = self._key(shard.name)
            if key in stored.shapes and stored.shapes[key] != shard.shape:
                raise Refusal(
                    f"{shard.name} is {list(shard.shape)}, but {list(stored.shapes[key])} in the checkpoint.",
                    "Use the run's own task settings, or take only the model with init.weights.",
                )
            if key in stored.shapes:
                averaged = f"ema.{shard.name}"
                stored.read_region(averaged if ema and averaged in stored.shapes else key, shard.region, shard.values)
            elif shard.param.trainable:
                missing.append(shard.name)
        parameters, prefix = {self._key(shard.name) for shard in self._shards}, str(engine.layout.task_prefix)
        for key in (key for key in stored.shapes if key.startswith("task.") and key not in parameters):
            name = prefix + key.removeprefix("task.")
            values = stored.tensor(f"ema.{name}" if ema and f"ema.{name}" in stored.shapes else key)
            engine.layout.set_buffer(name, values, engine.world.device)
        if missing:
            self._warn(f"the checkpoint has no values for {listing(missing, 3)}, which start anew")
        for path, digest in info.get("teachers", {}).items():
            if self._digests.get(path, digest) != digest:
                cause = f"{path} does NOT have the weights that it had when the checkpoint was written"
                is_named = credentials.redact_config(self._spec) != manifest.get("config", {}).get("task")
                if not (is_named or self._allows_change):
                    raise Refusal(f"{cause}.", f"Restore the earlier weights. {data_changes.ALLOW_CHANGE_CURE}")
                self._warn(cause)

    def _key(self, name: str) -> str:
        return "task." + name.removeprefix(str(self._engine.layout.task_prefix))

    def _items(self, buffers: dict[str, Tensor], unchanged: set[str]) -> Iterator[SaveItem]:
        is_main = self._engine.world.is_main
        for shard in self._shards:
            if shard.name not in unchanged and (shard.shape.numel() or is_main):
                yield SaveItem.of_shard(self._key(shard.name), shard, shard.values.float())
        for name, buffer in buffers.items():
            if is_main and name not in unchanged:
                yield SaveItem.whole(self._key(name), buffer)

    def _checksums(self, buffers: dict[str, Tensor]) -> dict[str, int]:
        """Collective. Return a checksum of each teacher tensor, which is the same on any engine and rank count."""
        world, paths = self._engine.world, tuple(f"{teacher.path}." for teacher in self._engine.layout.teachers)
        own = {shard.name: checksums.of_shard(shard) for shard in self._shards if shard.param.teacher}
        own |= {
            name: checksums.of_tensor(buffer) * world.is_main
            for name, buffer in buffers.items()
            if name.startswith(paths)
        }
        return checksums.sum_over_ranks(own, world) if paths else {}


class _ExtraState:
    """The entries in the state dicts of a task's modules that are neither parameters nor buffers."""

    def __init__(self, part: ModuleOnEngine) -> None:
        self._part = part

    def state_dict(self) -> dict[str, Any]:
        return state_dicts.describe(self._part)[1]

    def load_state_dict(self, added: dict[str, Any]) -> None:
        state_dicts.load(self._part, added)
