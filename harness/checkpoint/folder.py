"""A run's `checkpoints/` folder: naming, finding, publishing and pruning checkpoints.

A checkpoint is written under a hidden name, and is *published* by renaming it to `step-N`. So a folder called `step-N`
is never half written. No function here is collective, and this module does not import torch.
"""

import contextlib
import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from harness.checkpoint import retention
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from harness.errors import Refusal, did_you_mean_path
from harness.files import locked, sync
from harness.liveness import heartbeat

_NAME = re.compile(r"step-(\d{8,})")

Candidate = TypeVar("Candidate")  # A local checkpoint's path, or an uploaded checkpoint.
Checked = TypeVar("Checked")


def path_of(folder: Path, step: int) -> Path:
    """Return the path that the checkpoint of `step` has in `folder`."""
    return folder / f"step-{step:08d}"


def by_step(folder: Path) -> dict[int, Path]:
    """Return the paths of the published checkpoints in `folder` by their steps, newest first."""
    found = {int(match[1]): path for path in folder.glob("step-*") if (match := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def manifests(folder: Path, pattern: str = "step-*") -> dict[Path, Manifest]:
    """Return the readable manifests of the checkpoints in `folder` whose names match `pattern`, newest first."""
    found = {}
    for path in sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name), reverse=True):
        with contextlib.suppress(DamagedCheckpoint):
            found[path] = manifest.read(path)
    return found


def _checkpoints_at(path: Path) -> list[Path]:
    """Return `[path]` if `path` is a checkpoint, even a damaged one. Otherwise return the checkpoints below `path`.

    The newest checkpoint comes first.
    """
    if (path / manifest.NAME).exists() or (path.is_dir() and _NAME.fullmatch(path.name)):
        return [path]
    return list((by_step(path / "checkpoints") or by_step(path)).values())


def has_checkpoint(path: Path) -> bool:
    """Return whether `path` is a checkpoint, a folder of checkpoints, or the folder of a run with checkpoints."""
    return bool(_checkpoints_at(path))


@contextlib.contextmanager
def locked_run(run: Path, key: str) -> Iterator[None]:
    """Lock the run's folder `run` against other jobs inside the block.

    Raises:
        Refusal: Another job holds the lock, or the folder is not writable. The message advises changing `key`, the
            setting that names the folder.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(run / ".lock", patience_s=1))
        except TimeoutError:
            raise Refusal(f"another job is running in {run}.", f"Wait for it, or set another {key}.") from None
        except OSError as error:
            raise Refusal(f"cannot write to {run}: {error.strerror}.", f"Set another {key}.") from None
        yield


def require_no_other_run(run: Path, resume: str | None, restarted: bool) -> None:
    """Refuse a run's folder that has checkpoints, unless this job resumes from them.

    Args:
        run: The run's folder.
        resume: The value of the `resume` setting.
        restarted: Whether a launcher has run this job before.
    """
    # torchrun restarts a job even after this refusal, and the restart must not take the checkpoints for its own. So the
    # folder remembers which of torchrun's jobs it has refused.
    refused, job = run / ".refused", repr([os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")])
    is_own_restart = restarted and not (refused.exists() and refused.read_text() == job)
    is_resumed = resume == "auto" or is_own_restart or (resume and Path(resume).resolve().is_relative_to(run.resolve()))
    if by_step(run / "checkpoints") and not is_resumed:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            refused.write_text(job)
        raise Refusal(f"{run} holds another run's checkpoints.", "Add resume=auto to go on, or use another folder.")
    refused.unlink(missing_ok=True)


def candidates(path: Path) -> list[Path]:
    """Return the checkpoints that `path` may mean: the path itself, or the checkpoints of a run, newest first.

    Raises:
        Refusal: There is no checkpoint at `path`.
    """
    if not path.exists():
        hint = (
            "Give the path alone, without checkpoint=."
            if str(path).startswith("checkpoint=")
            else did_you_mean_path(path)
        )
        raise Refusal(f"there is no checkpoint or run folder at {path}.", hint)
    found = _checkpoints_at(path)
    if not found:
        raise Refusal(
            f"{path} holds no checkpoint.",
            "Name a run folder or one of its checkpoints/step-*. For a sweep, `harness report` lists the runs; for "
            "plain weights, use init.weights.",
        )
    return found


def first_intact(
    checkpoints: list[Candidate], check: Callable[[Candidate], Checked], warn: Callable[[str], None]
) -> tuple[Candidate, Checked]:
    """Return the first of `checkpoints` that passes `check`, and the check's result.

    `warn` is called with a message for each damaged checkpoint that is skipped.

    Raises:
        DamagedCheckpoint: No checkpoint passes. The error is the one that the last checkpoint raised.
    """
    for checkpoint in checkpoints[:-1]:
        try:
            return checkpoint, check(checkpoint)
        except DamagedCheckpoint as error:
            warn(f"{error.cause} Trying the one before it.")
    return checkpoints[-1], check(checkpoints[-1])


def find_best(folder: Path, content: Manifest) -> Path | None:
    """Return the checkpoint in `folder` that the manifest `content` records as the best, or None if it is gone.

    The step alone does not identify the checkpoint. A run that went back to an earlier step may have two checkpoints of
    the same step, one of them renamed to `superseded-*`. So the best value of the metric must match too.
    """
    step, value = content["progress"]["best_step"], content["progress"]["best_value"]
    found = manifests(folder, f"*step-{step:08d}")
    return min((path for path, other in found.items() if other["progress"]["best_value"] == value), default=None)


def print_warning(message: str) -> None:
    """Print `message` as a warning, for the commands that have no console."""
    print(f"warning: {message}", file=sys.stderr)


def require_which(which: str) -> None:
    """Refuse a `which` other than "latest" or "best"."""
    if which not in ("latest", "best"):
        raise Refusal(f"which is {which!r}.", "Use latest or best.")


def choose(path: Path, which: str, check: Callable[[Path], Manifest]) -> tuple[Path, Manifest]:
    """Return the path and manifest of the checkpoint that the user means, never falling back to an earlier one.

    Args:
        path: A checkpoint, or a run's folder.
        which: "latest" or "best", among the checkpoints of a run.
        check: Verifies a checkpoint, and returns its manifest.

    Raises:
        Refusal: There is no such checkpoint, or it is damaged.
    """
    require_which(which)
    latest, *earlier = candidates(path)
    try:
        content = manifest.read(latest) if which == "best" else check(latest)
    except DamagedCheckpoint as error:
        raise suggest_intact(error, earlier, check) from None
    if which == "latest":
        return latest, content
    step = content["progress"]["best_step"]
    if step is None:
        raise Refusal(f"{path} has no best checkpoint, because no validation has chosen one.", "Use the latest.")
    best = find_best(latest.parent, content)
    if best is None:
        raise Refusal(f"the best checkpoint of {path}, of step {step}, is damaged or gone.", "Use the latest.")
    return best, check(best)


def suggest_intact(
    error: DamagedCheckpoint, others: list[Candidate], check: Callable[[Candidate], object]
) -> DamagedCheckpoint:
    """Return `error` with the advice to use the first checkpoint among `others` that passes `check`.

    If no checkpoint passes, `error` is returned unchanged.
    """
    for other in others:
        with contextlib.suppress(DamagedCheckpoint):
            check(other)
            return DamagedCheckpoint(error.cause, f"{other} is intact. To use that checkpoint, name it.")
    return error


def partial_path(target: Path) -> Path:
    """Return the hidden path under which the folder `target` is written until it is complete."""
    return target.with_name(f".{target.name}.partial")


def publish(target: Path) -> None:
    """Rename the complete folder at `partial_path(target)` to `target`. The files in it must be synced already."""
    old = target.with_name(f".{target.name}.old")
    sync(partial_path(target))
    if target.exists():  # A step is saved twice if a stop signal interrupted that step's validation.
        target.rename(old)
    partial_path(target).rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def prune(folder: Path, keep: int) -> None:
    """Delete the checkpoints in `folder` that `retention.removable` selects, where `keep` is `checkpoint.keep`.

    A checkpoint whose manifest cannot be read is never deleted.
    """
    readable = manifests(folder)
    published = {step: readable[path] for step, path in by_step(folder).items() if path in readable}
    for step in retention.removable(published, keep):
        path = path_of(folder, step)
        path.rename(partial_path(path))  # A kill must never leave half a checkpoint under a published name.
        shutil.rmtree(partial_path(path))


def clean_up(folder: Path) -> None:
    """Clean up `folder` after a job that was killed while it saved or pruned a checkpoint."""
    for old in folder.glob(".step-*.old"):
        target = old.with_name(old.stem[1:])
        if target.exists():
            shutil.rmtree(old)
        else:  # The job was killed between the two renames of `publish`.
            old.rename(target)
    for unfinished in folder.glob(".step-*.partial"):
        shutil.rmtree(unfinished)


def set_aside_after(folder: Path, step: int) -> list[Path]:
    """Rename the checkpoints in `folder` that are later than `step` to `superseded-*`, and return their new paths.

    A run that resumes at `step` will write those steps again. The old checkpoints are not deleted, because the user may
    still want them.
    """
    moved = []
    for saved_step, path in by_step(folder).items():
        if saved_step > step:
            names = (folder / f"superseded-{number}-{path.name}" for number in itertools.count(1))
            moved.append(path.rename(next(name for name in names if not name.exists())))
    return moved


def adopt(checkpoint: Path, folder: Path) -> None:
    """Link or copy `checkpoint` into `folder`, unless the folder has a checkpoint of that step already."""
    link_or_copy(checkpoint, path_of(folder, manifest.read(checkpoint)["progress"]["step"]))


def link_or_copy(checkpoint: Path, target: Path) -> None:
    """Copy `checkpoint` to `target`, by hard links where the file system allows. Do nothing if `target` exists."""

    def link(source: str, copy: str) -> None:
        try:
            os.link(source, copy)
        except OSError:
            shutil.copy2(source, copy)
            sync(Path(copy))
        heartbeat()

    if not target.exists():
        shutil.rmtree(partial_path(target), ignore_errors=True)
        shutil.copytree(checkpoint, partial_path(target), copy_function=link)
        publish(target)
