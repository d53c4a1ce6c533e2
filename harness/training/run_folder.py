"""A run's folder: keeping it from other jobs, finding the checkpoint to go on from, and readying it for that."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from harness import credentials
from harness.checkpoint import folder, shared
from harness.checkpoint.manifest import Damaged, Manifest
from harness.checkpoint.mirror import Mirror
from harness.config.parse import completed, differences, matches
from harness.config.schema import OF_ONE_COMMAND, Config
from harness.distributed.world import World
from harness.errors import Refusal, listing
from harness.files import replacing
from harness.pulse import phase
from harness.reporting import history
from harness.training import conventions

_RUN_ID = ".run_id"
# A resume that changes only these is the same run, made longer or moved, and not a branch of it.
_SAME_RUN = ["launch", "engine", "loader", "checkpoint", "log", "loggers", "ranks", "trainer.log_every"]
_SAME_RUN += ["trainer.max_steps", "trainer.max_epochs", "trainer.micro_batch_size", "trainer.val_batch_size"]


@dataclass(frozen=True)
class RunSpec:
    """Where a run is kept, and what the command that started it knows about it."""

    folder: Path
    template: dict[str, Any] | None = None  # the config with its references to other keys kept, for eval.py
    swept: dict[str, Any] = field(default_factory=dict)  # the settings that vary in this job's sweep
    sweep: str | None = None  # the sweep's name
    restarted: bool = False  # a launcher may have run this very job before
    quiet: bool = False  # other jobs share the terminal
    is_claimed: bool = False  # the command has locked the folder, and has checked what is in it
    given: dict[str, Any] | None = None  # how the config came about, for a command that resumes the run
    identity: str | None = None  # in a sweep: the hash of the job's config

    @property
    def checkpoints(self) -> Path:
        """The folder of its checkpoints."""
        return self.folder / "checkpoints"


@dataclass(frozen=True)
class Resume:
    """A verified checkpoint that a run goes on from."""

    path: Path
    manifest: Manifest

    def changes(self, config: Config, world: World) -> dict[str, tuple[Any, Any]]:
        """The settings that differ from the stored ones, each with its old and its new value."""
        stored = self.manifest.get("config")
        changed = differences(completed(stored, Config), json_values(config)) if stored else {}
        if self.manifest["world_size"] != world.size:
            changed["ranks"] = (self.manifest["world_size"], world.size)
        changed = {
            key: pair for key, pair in changed.items() if not conventions.is_newly_stated(key, *pair, self.manifest)
        }
        return {key: pair for key, pair in changed.items() if key not in ("launch.nproc", *OF_ONE_COMMAND)}

    def require_classes(self, classes: list[str] | None) -> None:
        """Refuse data with other classes than the checkpoint was trained on."""
        stored = self.manifest.get("classes")
        if stored and classes and stored != classes:
            raise Refusal(
                f"the checkpoint was trained on the classes {listing(stored)}, but the data has {listing(classes)}.",
                "To fine-tune on other classes, use init.weights instead of resume.",
            )


def json_values(config: Config) -> dict[str, Any]:
    """The config as a manifest holds it."""
    return credentials.scrubbed_config(json.loads(json.dumps(dataclasses.asdict(config), default=str)))


def mirror_url(config: Config, run: RunSpec) -> str | None:
    """Each job of a sweep has a folder of its own there."""
    url = config.checkpoint.mirror and config.checkpoint.mirror.rstrip("/")
    if not (url and run.identity):
        return url
    return f"{url}/{run.folder.name}" + ("" if run.folder.name.endswith(run.identity) else f"_{run.identity}")


def open_mirror(config: Config, run: RunSpec | None, world: World, warn: Callable[[str], None]) -> Mirror | None:
    """Collective. Rank 0's, if there is one. A run that is to go on first gets from it what its folder lacks."""
    opened: list[Mirror] = []

    def on_main(url: str, run: RunSpec) -> None:
        opened.append(Mirror(url, run.folder, config.checkpoint.keep, warn))
        if config.resume == "auto" or run.restarted or world.attempt:
            folder.tidy(run.checkpoints)
            opened[0].bring_newer()

    if run and (url := mirror_url(config, run)):
        with phase("load"):
            world.broadcast_from_main(partial(on_main, url, run))
    return next(iter(opened), None)


def claim(run: RunSpec, resume: str | None, world: World) -> contextlib.ExitStack:
    """Collective. Keep other jobs out of the folder until the result is closed, and check that all ranks see it."""
    lock = contextlib.ExitStack()

    def take() -> None:
        lock.enter_context(folder.reserved(run.folder, "folder"))
        try:
            folder.require_own(run.folder, resume, run.restarted or world.attempt > 0)
        except Refusal:
            lock.close()
            raise

    if not run.is_claimed:
        world.broadcast_from_main(take)
    shared.require_shared(run.checkpoints, world)
    return lock


def find_resume(wanted: str | None, run: RunSpec | None, world: World, warn: Callable[[str], None]) -> Resume | None:
    """Collective. After a restart, the folder's own checkpoints come first, whatever `resume` says."""
    own = world.broadcast_from_main(partial(_own_checkpoints, run.checkpoints)) if run else []
    check = partial(shared.verify, world=world)
    with phase("load"):
        if run and own and (wanted == "auto" or run.restarted or world.attempt):
            try:
                return Resume(*folder.first_sound(own, check, warn))
            except Damaged as error:
                raise Refusal(
                    f"{error.cause} {run.folder} has no intact checkpoint to go on from.",
                    "Make one readable, or restore it from a copy. To start afresh, use another folder.",
                ) from None
        if wanted in (None, "auto"):
            return None
        return Resume(*shared.choose(str(wanted), "latest", world, warn, to_resume=True))


def identify(run: RunSpec | None, resume: Resume | None, config: Config, world: World) -> tuple[str, bool]:
    """On rank 0, before `make_ready`. The id under which trackers know the run, and whether it is a new one.

    A run keeps its id when it goes on from where it was. Going back to an earlier checkpoint, or taking another
    folder's with other settings or in a sweep, makes a branch, whose curves must not mix with those of its source.
    """
    known = None
    if resume is not None:
        is_own = run is not None and resume.path.resolve().parent == run.checkpoints.resolve()
        is_latest = next(iter(folder.by_step(resume.path.parent).values()), None) == resume.path
        is_same = not (run and run.sweep) and all(matches(key, _SAME_RUN) for key in resume.changes(config, world))
        passed_damaged = is_own and (config.resume == "auto" or bool(run and run.restarted) or world.attempt > 0)
        if passed_damaged or (is_latest and (is_own or is_same)):
            known = (_noted_id(run) if is_own else None) or resume.manifest.get("run_id")
    elif run is not None and (config.resume == "auto" or run.restarted or world.attempt):
        known = _noted_id(run)  # an earlier start that ended before its first checkpoint
    run_id = known or uuid.uuid4().hex[:16]
    if run is not None:
        with replacing(run.folder / _RUN_ID) as aside:
            aside.write_text(run_id)
    return run_id, known is None


def make_ready(run: RunSpec, resume: Resume | None, warn: Callable[[str], None]) -> None:
    """On rank 0. Leave the folder as it was, or would have been, at the checkpoint's step."""
    step = resume.manifest["progress"]["step"] if resume else 0
    foreign = resume is not None and resume.path.resolve() != folder.path_of(run.checkpoints, step).resolve()
    source = resume.path.resolve() if resume else run.folder
    if moved := folder.set_aside_after(run.checkpoints, -1 if foreign else step):
        warn(f"the checkpoints that this run replaces are kept as {listing(path.name for path in moved)}")
    if resume and foreign:
        folder.adopt(source, run.checkpoints)
        history.copy(source.parent.parent, run.folder)
    if resume and (best_step := resume.manifest["progress"]["best_step"]) not in (None, step):
        best = folder.find_best(source.parent, resume.manifest)
        if best is None:
            warn(f"the best checkpoint so far, of step {best_step}, is gone. There is no best until it is beaten.")
        else:
            folder.adopt(best, run.checkpoints)
    validated = resume is not None and resume.manifest["progress"]["validated_step"] == step
    history.rewind(run.folder, step, validated)


def _noted_id(run: RunSpec | None) -> str | None:
    return (run.folder / _RUN_ID).read_text().strip() if run and (run.folder / _RUN_ID).exists() else None


def _own_checkpoints(checkpoints: Path) -> list[Path]:
    folder.tidy(checkpoints)
    return list(folder.by_step(checkpoints).values())
