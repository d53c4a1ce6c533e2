"""A task's entries in the register of saved state: its tensors, its modules' extra state, and its own state dict."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from harness import credentials
from harness.checkpoint import checksums
from harness.checkpoint.dcp import DcpFolder, SaveItem
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.register import SavedState, State
from harness.compat.torch_names import has_own_state_dict
from harness.config.schema import Config
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.errors import Refusal, listing
from harness.init import state_dicts
from harness.init.state_dicts import Part
from harness.init.task_modules import modules_of
from harness.tasks.task import TaskAdapter
from harness.training import changes
from harness.training.buffers import RankBuffers
from harness.training.state import ObjectState


def entries(
    engine: Engine, buffers: RankBuffers, task: TaskAdapter, config: Config, warn: Callable[[str], None]
) -> tuple["TaskTensors | None", dict[str, ObjectState]]:
    """Collective. The entry to load before the model's, and those to load after it."""
    owners: dict[str, Any] = {"task": task.inner} if task.keeps_state else {}
    if (extra := _ExtraState.of(task.inner, engine)) and extra.state_dict():
        owners["task_modules"] = extra
    tensors = TaskTensors(engine, buffers, config, warn) if engine.layout.task_prefix else None
    return tensors, {name: ObjectState(name, owner, engine.world, warn) for name, owner in owners.items()}


class TaskTensors:
    """Collective. The task's parameters and buffers. Of a teacher's, only those that have changed, and a checksum."""

    def __init__(self, engine: Engine, buffers: RankBuffers, config: Config, warn: Callable[[str], None]) -> None:
        self._config = config
        self._engine, self._buffers, self._warn, layout = engine, buffers, warn, engine.layout
        self._tree: Any = engine.tree
        self._shards = [it for it in engine.shards if layout.is_tasks(it.name) and not it.param.follows]
        self._at_first = self._checksums(layout.buffers)
        self._digests = {
            teacher.path: checksums.digest(
                {name: it for name, it in self._at_first.items() if name.startswith(teacher.path + ".")}
            )
            for teacher in layout.teachers
            if not teacher.follows_ema
        }

    def state_dict(self) -> State:
        """Collective. This rank's part of them."""
        self._engine.settle(thoroughly=True)
        buffers = {name: it for name, it in self._buffers.agreed().items() if self._engine.layout.is_tasks(name)}
        unchanged = {name for name, it in self._checksums(buffers).items() if it == self._at_first.get(name)}
        return State(
            self._items(buffers, unchanged), {"teachers": self._digests, "left_alone": self._tree.leaves_task_alone}
        )

    def load_state_dict(self, saved: SavedState) -> None:
        """Collective. What the checkpoint lacks keeps its present values."""
        self.load(saved.tensors, saved.manifest, ema=False)

    def load(self, stored: DcpFolder, manifest: Manifest, ema: bool) -> None:
        """Collective. With `ema`, the moving average takes the place of the parameters that have one."""
        engine, missing, info = self._engine, [], manifest.get("task_tensors") or {}
        self._tree.leaves_task_alone = manifest["format_version"] == 1 or info.get("left_alone", False)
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
        parameters, prefix = {self._key(it.name) for it in self._shards}, str(engine.layout.task_prefix)
        for key in (key for key in stored.shapes if key.startswith("task.") and key not in parameters):
            engine.layout.set_buffer(prefix + key.removeprefix("task."), stored.tensor(key), engine.world.device)
        if missing and manifest["format_version"] == 1:
            for shard in self._shards:
                shard.param.tensor.requires_grad_(False)
            self._warn(f"this run began when a task's parameters did not train, so {listing(missing, 3)} still do NOT")
        elif missing:
            self._warn(f"the checkpoint has no values for {listing(missing, 3)}, which start anew")
        for path, digest in info.get("teachers", {}).items():
            if self._digests.get(path, digest) != digest:
                cause = f"{path} does NOT have the weights that it had when the checkpoint was written"
                is_named = credentials.scrubbed_config(self._config.task) != manifest.get("config", {}).get("task")
                if not (is_named or self._config.data.get("allow_change")):
                    raise Refusal(f"{cause}.", f"Put them back. {changes.ALLOW}")
                self._warn(cause)

    def _key(self, name: str) -> str:
        return "task." + name.removeprefix(str(self._engine.layout.task_prefix))

    def _items(self, buffers: dict[str, Tensor], unchanged: set[str]) -> Iterator[SaveItem]:
        is_main = self._engine.world.is_main
        for shard in (it for it in self._shards if it.name not in unchanged and (it.shape.numel() or is_main)):
            yield SaveItem.of_shard(self._key(shard.name), shard, shard.values.float())
        for name in (name for name in buffers if is_main and name not in unchanged):
            yield SaveItem.whole(self._key(name), buffers[name])

    def _checksums(self, buffers: dict[str, Tensor]) -> dict[str, int]:
        """Collective. Of each of the teachers' tensors; the same on any engine and rank count."""
        world, paths = self._engine.world, tuple(f"{it.path}." for it in self._engine.layout.teachers)
        own = {it.name: checksums.of_shard(it) for it in self._shards if it.param.teacher}
        own |= {name: checksums.of_tensor(it) * world.is_main for name, it in buffers.items() if name.startswith(paths)}
        return checksums.joined(own, world) if paths else {}


class _ExtraState:
    """The entries of the state dict of a task's modules that are neither parameters nor buffers."""

    def __init__(self, part: Part) -> None:
        self._part = part

    @classmethod
    def of(cls, task: Any, engine: Engine) -> "_ExtraState | None":
        root, modules = modules_of(task, engine.model, [])
        teachers = {id(it) for teacher in engine.layout.teachers for it in teacher.module.modules()}
        is_customised = any(has_own_state_dict(it) for it in modules.values() if id(it) not in teachers)
        return cls(Part(root, Layout(root, []), engine)) if is_customised else None

    def state_dict(self) -> dict[str, Any]:
        return state_dicts.describe(self._part)[1]

    def load_state_dict(self, added: dict[str, Any]) -> None:
        state_dicts.load(self._part, added)
