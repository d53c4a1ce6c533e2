"""A run's checkpoints/ folder: naming, finding, publishing and pruning. Does not import torch."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from harness.checkpoint import manifest, retention
from harness.checkpoint.manifest import Damaged, Manifest
from harness.errors import Refusal, nearest_beside
from harness.files import locked, sync
from harness.pulse import heartbeat

_NAME = re.compile(r"step-(\d{8,})")


def path_of(folder: Path, step: int) -> Path:
    """Where the checkpoint of a step belongs."""
    return folder / f"step-{step:08d}"


def by_step(folder: Path) -> dict[int, Path]:
    """The published checkpoints, newest first."""
    found = {int(match[1]): path for path in folder.glob("step-*") if (match := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def is_checkpoint(path: Path) -> bool:
    """Whether the path is one checkpoint, sound or not."""
    return (path / manifest.NAME).exists() or (path.is_dir() and _NAME.fullmatch(path.name) is not None)


def holds_any(path: Path) -> bool:
    """Whether the path is a checkpoint, a folder of them, or a run's folder that has one."""
    return is_checkpoint(path) or bool(by_step(path / "checkpoints") or by_step(path))


@contextlib.contextmanager
def reserved(run: Path, key: str) -> Iterator[None]:
    """Keep other jobs out of a run's folder inside the block. `key` is the setting that names the folder."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(run / ".lock", patience_s=1))
        except TimeoutError:
            raise Refusal(f"another job is running in {run}.", f"Wait for it, or set another {key}.") from None
        except OSError as error:
            raise Refusal(f"cannot write to {run}: {error.strerror}.", f"Set another {key}.") from None
        yield


def require_own(run: Path, resume: str | None, restarted: bool) -> None:
    """Refuse a run's folder that has checkpoints, unless this job goes on from them."""
    goes_on = resume == "auto" or restarted or (resume and Path(resume).resolve().is_relative_to(run.resolve()))
    if by_step(run / "checkpoints") and not goes_on:
        raise Refusal(f"{run} holds another run's checkpoints.", "Add resume=auto to go on, or use another folder.")


def candidates(path: Path) -> list[Path]:
    """What PATH may mean, best guess first: itself, or the checkpoints of a run folder."""
    if not path.exists():
        hint = (
            "Give the path alone, without checkpoint=." if str(path).startswith("checkpoint=") else nearest_beside(path)
        )
        raise Refusal(f"there is no checkpoint or run folder at {path}.", hint)
    found = [path] if is_checkpoint(path) else list((by_step(path / "checkpoints") or by_step(path)).values())
    if not found:
        raise Refusal(
            f"{path} holds no checkpoint.",
            "Name a run folder or one of its checkpoints/step-*. For a sweep, `harness report` lists the runs; for "
            "plain weights, use init.weights.",
        )
    return found


def first_sound(
    paths: list[Path], check: Callable[[Path], Manifest], warn: Callable[[str], None]
) -> tuple[Path, Manifest]:
    """The first checkpoint that passes `check`. If none does, the last one's error is raised."""
    for path in paths[:-1]:
        try:
            return path, check(path)
        except Damaged as error:
            warn(f"{error.cause} Trying the one before it.")
    return paths[-1], check(paths[-1])


def find_best(folder: Path, content: Manifest) -> Path | None:
    """The checkpoint that a manifest calls the best, by its value too, as a rewound run may have two of one step."""
    step, value = content["progress"]["best_step"], content["progress"]["best_value"]
    for path in sorted(folder.glob(f"*step-{step:08d}")):
        with contextlib.suppress(Damaged):
            if manifest.read(path)["progress"]["best_value"] == value:
                return path
    return None


def print_warning(message: str) -> None:
    """For the commands that have no console."""
    print(f"warning: {message}", file=sys.stderr)


def choose(path: Path, which: str, check: Callable[[Path], Manifest]) -> tuple[Path, Manifest]:
    """The checkpoint that a user means by PATH and `which`. If it is damaged, no other takes its place."""
    if which not in ("latest", "best"):
        raise Refusal(f"which is {which!r}.", "Use latest or best.")
    latest, *earlier = candidates(path)
    try:
        content = manifest.read(latest) if which == "best" else check(latest)
    except Damaged as error:
        raise with_intact_one(error, {str(it): partial(check, it) for it in earlier}) from None
    if which == "latest":
        return latest, content
    if content["progress"]["best_step"] is None:
        raise Refusal(f"{path} has no best checkpoint, as it has no validation to go by.", "Use the latest.")
    if (best := find_best(latest.parent, content)) is None:
        step = content["progress"]["best_step"]
        raise Refusal(f"the best checkpoint of {path}, of step {step}, is damaged or gone.", "Use the latest.")
    return best, check(best)


def with_intact_one(error: Damaged, checks: Mapping[str, Callable[[], object]]) -> Damaged:
    """The same error, with a cure that names the first of the other checkpoints whose check passes."""
    for name, check in checks.items():
        with contextlib.suppress(Damaged):
            check()
            return Damaged(error.cause, f"{name} is intact; to use that one, name it.")
    return error


def partial_path(target: Path) -> Path:
    """The hidden name under which a folder is written until it is whole."""
    return target.with_name(f".{target.name}.partial")


def publish(target: Path) -> None:
    """Give a complete, synced checkpoint its name."""
    old = target.with_name(f".{target.name}.old")
    sync(partial_path(target))
    if target.exists():  # saved again after a validation that a stop had cut short
        target.rename(old)
    partial_path(target).rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def prune(folder: Path, keep: int) -> None:
    """Delete the checkpoints that no setting keeps. One whose manifest cannot be read stays."""
    manifests = {}
    for step, path in by_step(folder).items():
        with contextlib.suppress(Damaged):
            manifests[step] = manifest.read(path)
    for path in (path_of(folder, step) for step in retention.removable(manifests, keep)):
        path.rename(partial_path(path))  # so that a kill never leaves half of it under its name
        shutil.rmtree(partial_path(path))


def tidy(folder: Path) -> None:
    """Clear up after a job that was killed while saving."""
    for old in folder.glob(".step-*.old"):
        target = old.with_name(old.stem[1:])
        shutil.rmtree(old) if target.exists() else old.rename(target)
    for unfinished in folder.glob(".step-*.partial"):
        shutil.rmtree(unfinished)


def set_aside_after(folder: Path, step: int) -> list[Path]:
    """Rename the checkpoints that a resumed run is about to pass again. They may be damaged, or wanted."""
    moved = []
    for later in (path for number, path in by_step(folder).items() if number > step):
        taken = len(list(folder.glob(f"superseded-*-{later.name}")))
        moved.append(later.rename(later.with_name(f"superseded-{taken + 1}-{later.name}")))
    return moved


def adopt(checkpoint: Path, folder: Path) -> None:
    """Bring another run's checkpoint into this folder, unless that has one of its step."""
    link_or_copy(checkpoint, path_of(folder, manifest.read(checkpoint)["progress"]["step"]))


def link_or_copy(checkpoint: Path, target: Path) -> None:
    """Unless `target` exists, make it a copy of the checkpoint; by hard links, where the file system allows."""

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
