"""The ranks' use of a run's folder: locking it, finding the checkpoint to resume from, and rewinding it to that step.

A resume passes through this module twice:

1. Before the model is built, `training/build.py` calls `open_storage`. That function locks the folder, and downloads
   any newer checkpoint from the *mirror*, the remote copy that `checkpoint.mirror` names. It then chooses and verifies
   the checkpoint, which the caller loads through the `StateRegistry`.
2. Just before training, `RunRecord.open` calls `continued_id` and `prepare`. Only then are the checkpoints and the
   logged metrics of later steps moved out of the way. So if a job is refused between the two stages, those files stay
   untouched.

The job's config is decided earlier, by `cli/resuming.py` or `training/resumed_args.py`.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from harness import credentials
from harness.checkpoint import collective_checks, dependencies, folder, migrate
from harness.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from harness.checkpoint.remote import mirror_startup
from harness.checkpoint.remote.mirror import Mirror
from harness.checkpoint.remote.uploader import Uploader
from harness.config.parse import differences, matches
from harness.config.schema import PER_COMMAND_KEYS, CheckpointConfig, Config
from harness.distributed.world import World
from harness.errors import Refusal, listing
from harness.files import atomic_write
from harness.liveness import phase
from harness.reporting import history

_RUN_ID = ".run_id"
# A job that resumes from another folder still counts as the same run if it changes only these settings. A change of any
# other setting starts a branch; see `continued_id`.
_SAME_RUN = ["launch", "engine", "loader", "checkpoint", "log", "loggers", "ranks", "trainer.log_every"]
_SAME_RUN += ["trainer.max_steps", "trainer.max_epochs", "trainer.max_tokens"]
_SAME_RUN += ["trainer.unshard_to_generate", "trainer.micro_batch_size", "trainer.val_batch_size"]


@dataclass(frozen=True)
class RunSpec:
    """Where a run is kept, and what the launching command knows about the run. The Python API sets few of the fields.

    Attributes:
        folder: The run's folder.
        template: The config in which references such as `${data.root}` are left unresolved. Checkpoints store it, and
            `harness eval` starts from it.
        swept: The values of the settings that vary in this job's sweep.
        sweep: The name of the sweep.
        restarted: Whether a launcher, such as torchrun or Slurm, may have run this same job before.
        quiet: Whether other jobs share the terminal.
        is_locked: Whether the command has locked the folder already, and has checked that it is not another run's.
        given: The settings as the user gave them, which checkpoints store for a later resume. See `cli/resuming.py`.
        config_hash: In a sweep, the hash that identifies the job's config.
    """

    folder: Path
    template: dict[str, Any] | None = None
    swept: dict[str, Any] = field(default_factory=dict)
    sweep: str | None = None
    restarted: bool = False
    quiet: bool = False
    is_locked: bool = False
    given: dict[str, Any] | None = None
    config_hash: str | None = None

    @property
    def checkpoints(self) -> Path:
        """The folder of the run's checkpoints."""
        return self.folder / "checkpoints"


@dataclass(frozen=True)
class ResumePoint:
    """The local `path` and the `manifest` of the verified checkpoint that a run resumes from."""

    path: Path
    manifest: Manifest

    def changes(self, config: Config, world: World) -> dict[str, tuple[Any, Any]]:
        """Return the settings of `config` that differ from the stored ones, each with its old and its new value.

        A change in the size of `world` is listed under "ranks". Settings that apply to one command only are left out.
        """
        stored = self.manifest.get("config")
        changed = differences(migrate.explicit_settings(stored), config_as_json(config)) if stored else {}
        if self.manifest["world_size"] != world.size:
            changed["ranks"] = (self.manifest["world_size"], world.size)
        return {
            key: (old, new)
            for key, (old, new) in changed.items()
            if key not in ("launch.nproc", *PER_COMMAND_KEYS) and not _is_inferred_range(key, new, self.manifest)
        }

    def require_classes(self, classes: list[str] | None) -> None:
        """Refuse data whose `classes` differ from those that the checkpoint was trained on."""
        stored = self.manifest.get("classes")
        if stored and classes and stored != classes:
            raise Refusal(
                f"the checkpoint was trained on the classes {listing(stored)}, but the data has {listing(classes)}.",
                "To fine-tune on other classes, use init.weights instead of resume.",
            )


def config_as_json(config: Config) -> dict[str, Any]:
    """Return `config` as a manifest stores it: as JSON values, without secrets."""
    return credentials.redact_config(json.loads(json.dumps(dataclasses.asdict(config), default=str)))


@dataclass(frozen=True)
class RunStorage:
    """The result of `open_storage`.

    Attributes:
        lock: Keeps other jobs out of the run's folder until it is closed.
        uploader: Copies checkpoints to the mirror. Only rank 0 has one, and only if there is a mirror.
        resume: The checkpoint that the run resumes from, if there is one.
    """

    lock: contextlib.ExitStack
    uploader: Uploader | None
    resume: ResumePoint | None


def open_storage(
    run: RunSpec | None, resume: str | None, config: CheckpointConfig, world: World, warn: Callable[[str], None]
) -> RunStorage:
    """Collective. Lock the run's folder, update it from its mirror, and find the checkpoint to resume from.

    Args:
        run: The run's folder, or None for a Trainer that has none.
        resume: The value of the `resume` setting.
        config: The `checkpoint` section.
        world: The job's ranks.
        warn: Shows a warning to the user.

    Raises:
        Refusal: The folder or the mirror belongs to another run, or the checkpoint cannot be used.
    """
    mirror: Mirror | None = None  # Only rank 0 gets one.

    def update_folder(run: RunSpec) -> list[Path]:
        nonlocal mirror
        folder.clean_up(run.checkpoints)
        if url := mirror_url(config.mirror, run):
            mirror = Mirror(url, run.folder, warn)
            if _resumes_own_folder(run, resume, world):
                mirror_startup.download_newer(mirror)
        return list(folder.by_step(run.checkpoints).values())

    with contextlib.ExitStack() as lock:  # An error releases the lock. Otherwise `pop_all` hands it to the caller.
        if run:
            _lock(lock, run, resume, world)
        with phase("load"):
            checkpoints = world.broadcast_from_main(partial(update_folder, run)) if run else []
            point = _find_resume_point(run, checkpoints, resume, world, warn)
        stored = point.manifest if point else None
        dependencies.pin(point.path if point else None, stored)
        if config.mirror:
            world.broadcast_from_main(lambda: mirror_startup.check_and_mark(mirror, stored, resume) if mirror else None)
        return RunStorage(lock.pop_all(), Uploader(mirror, config.keep) if mirror else None, point)


def mirror_url(configured: str | None, run: RunSpec) -> str | None:
    """Return the URL of the mirror of `run`. Each job of a sweep has its own folder below the `configured` URL."""
    url = configured and configured.rstrip("/")
    if not (url and run.config_hash):
        return url
    suffix = "" if run.folder.name.endswith(run.config_hash) else f"_{run.config_hash}"
    return f"{url}/{run.folder.name}{suffix}"


def _resumes_own_folder(run: RunSpec, resume: str | None, world: World) -> bool:
    """Return whether the job continues from its own folder. A restarted job does so whatever `resume` says."""
    return resume == "auto" or run.restarted or world.attempt > 0


def _lock(lock: contextlib.ExitStack, run: RunSpec, resume: str | None, world: World) -> None:
    """Collective. Lock the run's folder until `lock` is closed.

    Refuse a folder that belongs to another run, or that is not on a file system which all ranks share.
    """

    def take() -> None:
        lock.enter_context(folder.locked_run(run.folder, "folder"))
        folder.require_no_other_run(run.folder, resume, run.restarted or world.attempt > 0)

    if not run.is_locked:
        world.broadcast_from_main(take)
    collective_checks.require_shared(run.checkpoints, world)


def _find_resume_point(
    run: RunSpec | None, checkpoints: list[Path], resume: str | None, world: World, warn: Callable[[str], None]
) -> ResumePoint | None:
    """Collective. Return the checkpoint to resume from, or None if the job starts afresh.

    A job that continues from its own folder takes the newest intact one of the run's `checkpoints`. Any other job, and
    one whose folder has no checkpoints, takes the checkpoint that `resume` names.
    """
    if run and checkpoints and _resumes_own_folder(run, resume, world):
        try:
            return ResumePoint(*folder.first_intact(checkpoints, partial(collective_checks.verify, world=world), warn))
        except DamagedCheckpoint as error:
            raise Refusal(
                f"{error.cause} {run.folder} has no intact checkpoint to go on from.",
                "Make a checkpoint readable, or restore one from a copy. To start afresh, use another folder.",
            ) from None
    if resume in (None, "auto"):
        return None
    return ResumePoint(*collective_checks.choose(str(resume), "latest", world, warn, to_resume=True))


def continued_id(run: RunSpec | None, resume: ResumePoint | None, config: Config, world: World) -> str | None:
    """Return the id of the run that this job continues, or None if the job starts a new run or a branch.

    The id names the run in experiment trackers. A *branch* is a resumed job that departs from the original run. It
    needs a new id, so that the curves of the two do not mix. A job starts a branch if it goes back to an earlier
    checkpoint. A job that takes another folder's checkpoint also starts a branch if it is part of a sweep, or changes
    a setting outside `_SAME_RUN`. Rank 0 calls this function before `prepare` changes the folder.

    Args:
        run: The run's folder, or None for a Trainer that has none.
        resume: The checkpoint that the job resumes from, if there is one.
        config: The job's config.
        world: The job's ranks.
    """
    is_automatic = run is not None and _resumes_own_folder(run, config.resume, world)
    if resume is None:
        # An earlier start of this job may have ended before its first checkpoint. If so, reuse the id that it saved.
        return _saved_id(run) if run and is_automatic else None
    stored_id = resume.manifest.get("run_id")
    is_latest = next(iter(folder.by_step(resume.path.parent).values()), None) == resume.path
    if run and resume.path.resolve().parent == run.checkpoints.resolve():
        # An automatic resume takes an earlier checkpoint only if the later ones are damaged. That does not start a
        # branch.
        return (_saved_id(run) or stored_id) if is_latest or is_automatic else None
    is_same_run = not (run and run.sweep) and all(matches(key, _SAME_RUN) for key in resume.changes(config, world))
    return stored_id if is_latest and is_same_run else None


def require_own_mirror(run: RunSpec, resume: ResumePoint, config: Config) -> None:
    """Refuse a branch in a new folder that would upload to its parent's mirror, and so delete the parent's checkpoints.

    The arguments `run`, `resume` and `config` are as for `continued_id`. A job that resumes from that very mirror
    is allowed, since it continues the run on another machine.
    """
    url = mirror_url(config.checkpoint.mirror, run)
    parents = resume.manifest.get("config", {}).get("checkpoint", {}).get("mirror") or ""
    if url == parents.rstrip("/") and not (
        str(config.resume).startswith(parents) or resume.path.is_relative_to(parents)
    ):
        raise Refusal(
            f"this job branches off from another run, but {url} is that run's mirror.",
            "Set checkpoint.mirror to another place, or to null.",
        )


def prepare(run: RunSpec, run_id: str, resume: ResumePoint | None, warn: Callable[[str], None]) -> None:
    """Make the run's folder look as if the run had just reached the checkpoint's step. Only rank 0 calls this.

    The checkpoints and the logged metrics of later steps are moved out of the way, but not deleted. If the checkpoint
    comes from another run's folder, it is linked into this folder together with that run's best checkpoint, and that
    run's logged metrics are copied.

    Args:
        run: The run's folder.
        run_id: The run's id in experiment trackers, which is saved in the folder.
        resume: The checkpoint that the job resumes from, or None if it starts at step 0.
        warn: Shows a warning to the user.
    """
    with atomic_write(run.folder / _RUN_ID) as aside:
        aside.write_text(run_id)
    if resume is None:
        _set_aside_after(run, 0, warn)
        history.rewind(run.folder, 0, False)
        return
    source, progress = resume.path.resolve(), resume.manifest["progress"]
    step, best_step = progress["step"], progress["best_step"]
    if source == folder.path_of(run.checkpoints, step).resolve():
        _set_aside_after(run, step, warn)
    else:
        _set_aside_after(run, -1, warn)
        folder.adopt(source, run.checkpoints)
        history.copy(source.parent.parent, run.folder)
    if best_step not in (None, step):
        if best := folder.find_best(source.parent, resume.manifest):
            folder.adopt(best, run.checkpoints)
        else:
            warn(
                f"the best checkpoint so far, of step {best_step}, is gone. The run has no best checkpoint until a "
                "later step scores better."
            )
    if source.name.startswith("superseded-"):
        warn(f"later training has replaced the metrics of {source.name}, so this run's history starts empty")
        step = 0
    tokens, kept_tags = (step and progress.get("tokens")) or 0, resume.manifest.get("logged", {}).get("tags", [])
    history.rewind(run.folder, step, progress["validated_step"] == step, tokens, kept_tags)


def _set_aside_after(run: RunSpec, step: int, warn: Callable[[str], None]) -> None:
    if moved := folder.set_aside_after(run.checkpoints, step):
        warn(f"the checkpoints that this run replaces are kept as {listing(path.name for path in moved)}")


def _saved_id(run: RunSpec) -> str | None:
    path = run.folder / _RUN_ID
    return (path.read_text().strip() or None) if path.exists() else None


def _is_inferred_range(key: str, value: Any, stored: Manifest) -> bool:
    """Return whether `key` belongs to a `pixel_range` setting, and the stored run inferred this same `value` for it.

    A user who now sets the range that the run inferred from its images has changed nothing.
    """
    inferred = stored.get("preparation", {}).get("pixel_range", {})
    return ".pixel_range." in key and value == inferred.get(key.rpartition(".")[2])
