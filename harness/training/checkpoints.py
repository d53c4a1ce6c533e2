"""Saving the register of state to a folder of checkpoints, and loading it from one."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import pulse
from harness.checkpoint import dependencies, description, folder, shared
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.mirror import Mirror
from harness.checkpoint.register import StateRegister
from harness.checkpoint.saver import Saver
from harness.config.schema import CheckpointConfig
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.reporting.summary import versions
from harness.training.progress import Progress


class Checkpoints:
    """Its methods are collective, except where they only look."""

    def __init__(
        self,
        register: StateRegister,
        engine: Engine,
        progress: Progress,
        config: CheckpointConfig,
        mirror: Mirror | None,
        needed: list[tuple[dependencies.Entry, Path]],
    ) -> None:
        """Only rank 0 has a `mirror`. `needed` has the checkpoints of other runs that this one depends on."""
        self._needed = needed
        self.register, self.mirror = register, mirror
        self._engine, self._world, self._progress, self._config = engine, engine.world, progress, config
        self._saver = Saver(engine.world)
        self._own_folders: set[Path] = set()
        self._unannounced: Path | None = None
        self._saved_at: tuple[int, int | None] = (0, None)  # the step, and the step last validated
        self._saved_in: Path | None = None
        self._saved_when = time.monotonic()

    @property
    def last_step(self) -> int:
        """The step of the last checkpoint that was saved or loaded."""
        return self._saved_at[0]

    def is_due_by_clock(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed. Only rank 0's clock counts."""
        minutes = self._config.every_minutes
        return minutes is not None and self._world.is_main and time.monotonic() - self._saved_when >= 60 * minutes

    @property
    def has_published(self) -> bool:
        """Whether this is rank 0, and a background write that `take_published` has not yet returned is complete."""
        return self._unannounced is not None and self._world.is_main and self._saver.is_done

    def is_current_in(self, checkpoints: Path) -> bool:
        """Whether nothing has happened since the last load, or since a save to this folder."""
        unchanged = self._saved_at == (self._progress.step, self._progress.validated_step)
        return unchanged and self._saved_in in (None, checkpoints)

    def own(self, checkpoints: Path) -> None:
        """Treat a folder as this run's, whatever it holds, and keep the run's dependencies there."""
        self._own_folders.add(checkpoints.resolve())
        if self._needed:
            self._needed = self._world.broadcast_from_main(partial(self._keep_dependencies, checkpoints))

    def claim(self, checkpoints: Path) -> None:
        """Make a folder this run's, unless it holds another run's checkpoints."""
        if checkpoints.resolve() in self._own_folders:
            return
        if self._world.broadcast_from_main(lambda: bool(folder.by_step(checkpoints))):
            raise Refusal(
                f"{checkpoints} holds another run's checkpoints.", "Load from it first, or use another folder."
            )
        shared.require_shared(checkpoints, self._world)
        self._world.broadcast_from_main(lambda: folder.tidy(checkpoints))
        self.own(checkpoints)

    def save(self, checkpoints: Path, extra: Manifest, wait: bool) -> Path:
        """Write the present step, and prune the folder. `extra` goes into the manifest. Call `wait` first."""
        target = self._write(checkpoints, extra, partial(self._after_publishing, checkpoints), wait)
        self._unannounced = target
        self._mark_saved(checkpoints)
        return target

    def save_provisionally(self, checkpoints: Path, extra: Manifest) -> None:
        """Write the present step, which is about to be saved again. Nothing is pruned, uploaded or announced."""
        self._write(checkpoints, extra, lambda: None, wait=True)

    def load(self, path: Path, manifest: Manifest) -> None:
        """Replace all state with that of a verified checkpoint."""
        self._world.checked_barrier("load")
        with pulse.phase("load"):
            self.register.load(path, manifest)
        pulse.set_step(self._progress.step)
        self._mark_saved(None)

    def wait(self) -> None:
        """Return once the last checkpoint is published."""
        self._saver.wait()

    def take_published(self) -> Path | None:
        """The last checkpoint's path, once. Call it when all ranks know that it is published."""
        path, self._unannounced = self._unannounced, None
        return path

    def check(self) -> None:
        """Raise the error of a background write, if one failed. Not collective."""
        self._saver.check()

    def linger(self) -> None:
        """Give a write under way a moment to finish, when the job is failing. Not collective."""
        self._saver.linger()
        if self.mirror:
            self.mirror.linger()

    def finish_uploading(self) -> dict[str, Any] | None:
        """Wait for the mirror, if there is one, and return how it stands."""
        if not self._config.mirror:
            return None
        with pulse.phase("save"):
            outcome = self.mirror.finish() if self.mirror else None
            self._world.checked_barrier("finish uploading")
            return self._world.broadcast(outcome, 0)

    def _keep_dependencies(self, checkpoints: Path) -> list[tuple[dependencies.Entry, Path]]:
        try:
            return [(entry, dependencies.keep(entry, path, checkpoints.absolute())) for entry, path in self._needed]
        except OSError as error:
            raise Refusal(
                f"cannot keep the run's base or teacher in {checkpoints}: {error}.", "Free some space there."
            ) from None

    def _write(self, checkpoints: Path, extra: Manifest, then: Callable[[], None], wait: bool) -> Path:
        target = folder.path_of(checkpoints, self._progress.step)
        with pulse.phase("save"):
            items, infos = self.register.collect()
            self._saver.save(target, items, self._about_the_writer() | infos | extra, then, wait)
        return target

    def _after_publishing(self, checkpoints: Path) -> None:
        with self.mirror.pruning if self.mirror else contextlib.nullcontext():
            folder.prune(checkpoints, self._config.keep)
        if self.mirror:
            self.mirror.catch_up()

    def _mark_saved(self, checkpoints: Path | None) -> None:
        self._saved_in = checkpoints
        self._saved_at, self._saved_when = (self._progress.step, self._progress.validated_step), time.monotonic()

    def _about_the_writer(self) -> Manifest:
        engine = self._engine
        return {
            "engine": engine.config.name,
            "engine_schedule": engine.schedule,
            "precision": engine.precision.name,
            "world_size": self._world.size,
            "device": self._world.device.type,
            "scaler": None,
            "ema": False,
            "aliases": engine.layout.aliases,
            "parameters": sum(param.shape.numel() for param in engine.layout.model_params),
            **description.describe(engine.model),
            **({dependencies.FOLDER: [entry for entry, _ in self._needed]} if self._needed else {}),
            "versions": versions(),
        }
