"""Saving a Trainer's state into a folder of checkpoints, and loading it from a checkpoint."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import liveness
from harness.checkpoint import collective_checks, dependencies, folder
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.remote.uploader import Uploader
from harness.checkpoint.saver import Saver
from harness.checkpoint.state_registry import StateRegistry
from harness.config.schema import CheckpointConfig
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.pretrained import description
from harness.reporting.summary import versions
from harness.training.state.progress import Progress


class CheckpointManager:
    """Writes and loads a run's checkpoints, and remembers what was last saved.

    All methods are collective, except those that are marked "Not collective".

    Args:
        registry: All the state that a checkpoint holds.
        engine: The engine. Each checkpoint's *manifest*, which is its JSON description, records the engine's settings.
        progress: The run's progress, whose step names each checkpoint.
        config: The `checkpoint` section.
        uploader: Copies checkpoints to the *mirror*, the remote folder that `checkpoint.mirror` names. Only rank 0 has
            an uploader, and only if there is a mirror.
        needed: The checkpoints of other runs that this run depends on, as its LoRA base or as teachers.
    """

    def __init__(
        self,
        registry: StateRegistry,
        engine: Engine,
        progress: Progress,
        config: CheckpointConfig,
        uploader: Uploader | None,
        needed: list[tuple[dependencies.DependencyEntry, Path]],
    ) -> None:
        self._dependencies = needed
        self.registry, self.uploader = registry, uploader
        self._engine, self._world, self._progress, self._config = engine, engine.world, progress, config
        self.saver = Saver(engine.world)
        self._own_folders: set[Path] = set()
        self._unreported: Path | None = None
        self._saved_at: tuple[int, int | None] = (0, None)  # `step` and `validated_step` at the last save or load.
        self._saved_in: Path | None = None
        self._saved_when = time.monotonic()

    @property
    def last_step(self) -> int:
        """The step of the last checkpoint that was saved or loaded."""
        return self._saved_at[0]

    def is_due_by_clock(self) -> bool:
        """Return whether this is rank 0, and `checkpoint.every_minutes` have passed since the last save.

        Not collective.
        """
        minutes = self._config.every_minutes
        return minutes is not None and self._world.is_main and time.monotonic() - self._saved_when >= 60 * minutes

    @property
    def has_published(self) -> bool:
        """Whether the last checkpoint is complete, and `finish_writing` has not returned its path yet.

        This is only ever true on rank 0. Not collective.
        """
        return self._unreported is not None and self._world.is_main and self.saver.is_done

    def is_current_in(self, checkpoints: Path) -> bool:
        """Return whether a save into the folder `checkpoints` is needless.

        It is needless if no step or validation has run since the state was loaded, or was saved into that folder.
        Not collective.
        """
        unchanged = self._saved_at == (self._progress.step, self._progress.validated_step)
        return unchanged and self._saved_in in (None, checkpoints)

    def own(self, checkpoints: Path) -> None:
        """Treat the folder `checkpoints` as this run's, without the checks that `claim` makes.

        The checkpoints that the run depends on are linked or copied into the folder.
        """
        self._own_folders.add(checkpoints.resolve())
        if self._dependencies:
            self._dependencies = self._world.broadcast_from_main(partial(self._keep_dependencies, checkpoints))

    def claim(self, checkpoints: Path) -> None:
        """Make the folder `checkpoints` this run's. Refuses a folder that holds another run's checkpoints."""
        if checkpoints.resolve() in self._own_folders:
            return
        if self._world.broadcast_from_main(lambda: bool(folder.by_step(checkpoints))):
            raise Refusal(
                f"{checkpoints} holds another run's checkpoints.", "Load from it first, or use another folder."
            )
        collective_checks.require_shared(checkpoints, self._world)
        self._world.broadcast_from_main(lambda: folder.clean_up(checkpoints))
        self.own(checkpoints)

    def save(self, checkpoints: Path, extra: Manifest, wait: bool) -> Path:
        """Write a checkpoint of the present step, and return its path. The previous write must have finished.

        Once the checkpoint is complete, older ones are pruned and the upload to the mirror starts.

        Args:
            checkpoints: The folder of the run's checkpoints.
            extra: More entries for the manifest.
            wait: Whether to write the checkpoint now. Otherwise the state is copied now, and written in the background.
        """
        self._unreported = self._write(checkpoints, extra, partial(self._after_publishing, checkpoints), wait)
        self._mark_saved(checkpoints)
        return self._unreported

    def save_provisionally(self, checkpoints: Path, extra: Manifest) -> None:
        """Write a checkpoint of the present step, which a later `save` may replace.

        No older checkpoint is deleted, nothing is uploaded, and `on_checkpoint_saved` is not called. `checkpoints` and
        `extra` are as for `save`.
        """
        self._write(checkpoints, extra, lambda: None, wait=True)

    def load(self, path: Path, manifest: Manifest) -> None:
        """Replace all state with that of the checkpoint at `path`, whose `manifest` and files have been verified."""
        self._world.checked_barrier("load")
        with liveness.phase("load"):
            self.registry.load(path, manifest)
        liveness.set_step(self._progress.step)
        self._mark_saved(None)

    def finish_writing(self) -> Path | None:
        """Wait until the last checkpoint is complete under its final name.

        Returns:
            The checkpoint's path, or None if an earlier call has returned that path already.
        """
        self.saver.wait()
        path, self._unreported = self._unreported, None
        return path

    def wait_briefly(self) -> None:
        """Give a write or an upload that is under way a few seconds to finish, when the job is failing.

        Not collective.
        """
        self.saver.wait_briefly()
        if self.uploader:
            self.uploader.wait_briefly()

    def finish_uploading(self) -> dict[str, Any] | None:
        """Wait for the uploads, and return the mirror's entry for summary.json. Returns None if there is no mirror."""
        if not self._config.mirror:
            return None
        with liveness.phase("save"):
            outcome = self.uploader.finish() if self.uploader else None
            self._world.checked_barrier("finish uploading")
            return self._world.broadcast(outcome, 0)

    def _keep_dependencies(self, checkpoints: Path) -> list[tuple[dependencies.DependencyEntry, Path]]:
        try:
            return [
                (entry, dependencies.keep(entry, path, checkpoints.absolute())) for entry, path in self._dependencies
            ]
        except OSError as error:
            raise Refusal(
                f"cannot keep the run's base or teacher in {checkpoints}: {error}.", "Free some space there."
            ) from None

    def _write(self, checkpoints: Path, extra: Manifest, then: Callable[[], None], wait: bool) -> Path:
        target = folder.path_of(checkpoints, self._progress.step)
        with liveness.phase("save"):
            items, infos = self.registry.collect()
            self.saver.save(target, items, self._about_the_writer() | infos | extra, then, wait)
        return target

    def _after_publishing(self, checkpoints: Path) -> None:
        with self.uploader.pruning if self.uploader else contextlib.nullcontext():
            folder.prune(checkpoints, self._config.keep)
        if self.uploader:
            self.uploader.request_upload()

    def _mark_saved(self, checkpoints: Path | None) -> None:
        self._saved_in = checkpoints
        self._saved_at, self._saved_when = (self._progress.step, self._progress.validated_step), time.monotonic()

    def _about_the_writer(self) -> Manifest:
        """Return the manifest's entries about the engine, the model and the libraries' versions."""
        engine = self._engine
        return {
            "engine": engine.config.name,
            "engine_schedule": engine.schedule,
            "precision": engine.precision.name,
            "world_size": self._world.size,
            "peers": self._world.peers,
            "device": self._world.device.type,
            "scaler": None,
            "ema": False,
            "aliases": engine.layout.aliases,
            "parameters": sum(param.shape.numel() for param in engine.layout.model_params),
            **description.describe(engine.model),
            **({dependencies.FOLDER: [entry for entry, _ in self._dependencies]} if self._dependencies else {}),
            "versions": versions(),
        }
