"""Checkpoints and weights at an fsspec URL, brought into the cache for whoever reads them. Does not import torch."""

import hashlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness.checkpoint import folder, manifest, remote
from harness.checkpoint.manifest import Damaged, Manifest
from harness.checkpoint.remote import Remote, Uploaded
from harness.errors import Refusal
from harness.files import cache_folder, locked, mark_used, remove_unused

_UNUSED_DAYS = 2  # weights are large, and a job reads them soon after it has asked for them
_NOT_WEIGHTS = ("optimizer.", "scheduler.", "rng_state", "training_args.")  # what transformers' Trainer adds


class Fetched(NamedTuple):
    """A local copy, and a URL that names the same thing even after the run has gone on."""

    path: Path
    url: str


def holds_any(location: str) -> bool:
    """Whether there is a checkpoint at a path or a URL."""
    if not remote.is_url(location):
        return folder.holds_any(Path(location))
    storage = Remote(remote.split_url(location)[0])
    with storage.refusing():
        return bool(storage.published())


def manifest_at(location: str, which: str) -> tuple[str, Manifest]:
    """Where the checkpoint is that a user means by a path or a URL, and its manifest. Nothing is downloaded."""
    if not remote.is_url(location):
        path, content = folder.choose(Path(location), which, manifest.read)
        return str(path), content
    storage = Remote(remote.split_url(location)[0])
    with storage.refusing():
        chosen = _candidates(location, which, storage.published())[0]
    return storage.url_of(chosen), chosen.manifest or {}


def checkpoint(url: str, which: str, warn: Callable[[str], None], to_resume: bool = False) -> Fetched:
    """The checkpoint that a user means. `to_resume` it, the run's best one and its history come too."""
    storage = Remote(remote.split_url(url)[0])
    run = _folder_for(storage.url)
    with storage.refusing(), locked(run / ".lock"):
        there = storage.listed()
        published = [it for it in there if it.manifest]
        candidates = _candidates(url, which, published)
        if to_resume and which == "latest":
            chosen = first_sound(storage, candidates, run / "checkpoints", warn)
        else:
            newer = [it for it in there if it.is_damaged and it.step > published[0].step]
            chosen = _just_first(storage, candidates, [] if remote.split_url(url)[1] else newer, run / "checkpoints")
        if to_resume:
            bring_rest(storage, chosen, published, run, warn)
        path, steps = mark_used(folder.path_of(run / "checkpoints", chosen.step)), {it.step for it in published}
        remove_unused([it for step, it in folder.by_step(path.parent).items() if step not in steps], _UNUSED_DAYS)
    return Fetched(path, storage.url_of(chosen))


def weights(url: str) -> Fetched:
    """The latest checkpoint there; or else the file, or the files of the folder."""
    run, storage = Remote(remote.split_url(url)[0]), Remote(url)
    with storage.refusing():
        is_file = storage.fs.isfile(storage.root)
        if not is_file and run.files_in("checkpoints"):
            return checkpoint(url, "latest", folder.print_warning)
        files = {name: it for name, it in storage.files_in().items() if it["type"] == "file"}
        files = {name: it for name, it in files.items() if is_file or not name.startswith(_NOT_WEIGHTS)}
        if not files:
            raise Refusal(f"there is nothing at {url}.", "Name a mirror, a file of weights, or their folder.")
        stamps = [
            [it.get(key) for key in ("name", "size", "ETag", "etag", "mtime", "created")] for it in files.values()
        ]
        target = _folder_for(storage.url) / hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]
        with locked(target.with_name(".lock")):
            if not target.exists():
                shutil.rmtree(folder.partial_path(target), ignore_errors=True)
                remove_unused([it for it in target.parent.iterdir() if it.is_dir()], _UNUSED_DAYS)
                for name in files:
                    storage.download_file("" if is_file else name, folder.partial_path(target) / name)
                folder.publish(target)
            mark_used(target)
    return Fetched(target / next(iter(files)) if is_file else target, storage.url)


def first_sound(
    storage: Remote, candidates: list[Uploaded], checkpoints: Path, warn: Callable[[str], None]
) -> Uploaded:
    """Download the first that passes its checksums. If none does, the last one's error is raised."""
    for candidate in candidates[:-1]:
        try:
            storage.download(candidate, checkpoints)
            return candidate
        except Damaged as error:
            warn(f"{error.cause} Trying the one before it.")
    storage.download(candidates[-1], checkpoints)
    return candidates[-1]


def _just_first(storage: Remote, candidates: list[Uploaded], newer: list[Uploaded], checkpoints: Path) -> Uploaded:
    """Download the first candidate. It is an error if that is damaged, or if there are `newer`, damaged ones."""
    try:
        if newer:
            raise Damaged(f"{storage.url_of(newer[0])} is damaged: its manifest is unsound, or a file is short.")
        storage.download(candidates[0], checkpoints)
    except Damaged as error:
        others = candidates if newer else candidates[1:]
        checks = {storage.url_of(it): partial(storage.download, it, checkpoints) for it in others}
        raise folder.with_intact_one(error, checks) from None
    return candidates[0]


def bring_rest(
    storage: Remote, chosen: Uploaded, published: list[Uploaded], run: Path, warn: Callable[[str], None]
) -> None:
    """What a resume needs besides its checkpoint: the best one so far, and the history."""
    if (best := remote.best_for(chosen.manifest or {}, published)) and best.step != chosen.step:
        try:
            storage.download(best, run / "checkpoints")
        except Damaged as error:
            warn(error.cause)
    storage.download_records(run)


def _candidates(url: str, which: str, published: list[Uploaded]) -> list[Uploaded]:
    if which not in ("latest", "best"):
        raise Refusal(f"which is {which!r}.", "Use latest or best.")
    name = remote.split_url(url)[1]
    if not (found := [it for it in published if name in (None, it.name, it.name.partition(".")[0])]):
        raise Refusal(
            f"there is no whole checkpoint at {url}.",
            "Name what a run had as checkpoint.mirror; for a job of a sweep, add its folder's name.",
        )
    if which == "best" and not (found := list(filter(None, [remote.best_for(found[0].manifest or {}, published)]))):
        raise Refusal(f"{url} holds no best checkpoint.", "Use the latest.")
    return found


def _folder_for(url: str) -> Path:
    return cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:20]
