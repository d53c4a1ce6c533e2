"""Downloading checkpoints and weights from an fsspec URL into the cache. This module does not import torch.

Several processes of one machine may ask for the same URL. A lock on the cache's folder makes sure that the files are
downloaded only once.

A run's *mirror* is the copy of its checkpoints and its metrics history at the URL `checkpoint.mirror`.
"""

import hashlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness.checkpoint import folder
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from harness.checkpoint.remote import remote_storage
from harness.checkpoint.remote.remote_storage import RemoteStorage, UploadedCheckpoint
from harness.errors import Refusal
from harness.files import cache_folder, locked, mark_used, remove_unused

# An outdated download is removed after this many days in which no job has asked for it. A job that runs for longer is
# not harmed, because jobs read weights only at start-up.
_UNUSED_DAYS = 2
# A checkpoint of transformers' Trainer also has files with these prefixes. They hold no weights, and are skipped.
_NOT_WEIGHTS = ("optimizer.", "scheduler.", "rng_state", "training_args.")
# If any of these entries in fsspec's details of a file differs, the file has changed and is downloaded again.
_VERSION_KEYS = ("name", "size", "ETag", "etag", "mtime", "created")


class FetchedCheckpoint(NamedTuple):
    """The `path` of a downloaded copy, and a `url` that names this checkpoint even after the run saves newer ones."""

    path: Path
    url: str


def has_checkpoint(location: str) -> bool:
    """Return whether there is a checkpoint at `location`, which is a path or a URL."""
    if not remote_storage.is_url(location):
        return folder.has_checkpoint(Path(location))
    storage = RemoteStorage(remote_storage.split_url(location)[0])
    with storage.errors_as_refusals():
        return bool(storage.published())


def manifest_at(location: str, which: str) -> tuple[str, Manifest]:
    """Return the path or URL of a checkpoint and its manifest, without downloading or verifying its other files.

    `location` is the path or URL of a checkpoint or a run, and `which` is "latest" or "best".
    """
    if not remote_storage.is_url(location):
        path, content = folder.choose(Path(location), which, manifest.read)
        return str(path), content
    storage = RemoteStorage(remote_storage.split_url(location)[0])
    with storage.errors_as_refusals():
        chosen = _candidates(location, which, storage.published())[0]
    return chosen.url, chosen.manifest


def fetch_checkpoint(url: str, which: str, warn: Callable[[str], None], to_resume: bool = False) -> FetchedCheckpoint:
    """Download and verify a checkpoint, unless the cache has it already, and return the copy.

    Args:
        url: The URL of a mirror, or of one checkpoint in it.
        which: "latest" or "best".
        warn: Shows a warning to the user.
        to_resume: Whether training will continue from the checkpoint. If so, a damaged checkpoint is skipped in favour
            of an earlier one. The run's best checkpoint and its metrics history are then downloaded too.

    Raises:
        Refusal: The storage cannot be read, or the checkpoint is missing or damaged.
    """
    run_url, name = remote_storage.split_url(url)
    storage = RemoteStorage(run_url)
    run = _cache_folder_for(storage.url)
    download = partial(storage.download, checkpoints=run / "checkpoints")
    with storage.errors_as_refusals(), locked(run / ".lock"):
        listed = storage.listed()
        published = [uploaded for uploaded in listed if uploaded.manifest]
        candidates = _candidates(url, which, published)
        damaged = [uploaded for uploaded in listed if uploaded.is_damaged and uploaded.step > published[0].step]
        if to_resume and which == "latest":
            chosen, path = folder.first_intact(candidates, download, warn)
        elif damaged and name is None:
            # The run's newest checkpoint is damaged, and falling back to an older one is not allowed.
            cause = f"{damaged[0]} is damaged: its manifest is invalid, or a file is missing or truncated."
            raise folder.suggest_intact(DamagedCheckpoint(cause), candidates, download)
        else:
            chosen, *earlier = candidates
            try:
                path = download(chosen)
            except DamagedCheckpoint as error:
                raise folder.suggest_intact(error, earlier, download) from None
        if to_resume:
            fetch_best_and_history(storage, chosen, published, run, warn)
        mark_used(path)
        steps = {uploaded.step for uploaded in published}
        remove_unused([copy for step, copy in folder.by_step(path.parent).items() if step not in steps], _UNUSED_DAYS)
    return FetchedCheckpoint(path, chosen.url)


def fetch_weights(url: str) -> FetchedCheckpoint:
    """Download the checkpoint, file or folder at `url`, and return the copy. A run's URL gives its latest checkpoint.

    Raises:
        Refusal: The storage cannot be read, or has nothing at the URL.
    """
    storage = RemoteStorage(url)
    with storage.errors_as_refusals():
        is_file = storage.fs.isfile(storage.root)
        if not is_file and RemoteStorage(remote_storage.split_url(url)[0]).files_in("checkpoints"):
            return fetch_checkpoint(url, "latest", folder.print_warning)
        files = {
            name: info
            for name, info in storage.files_in().items()
            if info["type"] == "file" and (is_file or not name.startswith(_NOT_WEIGHTS))
        }
        if not files:
            raise Refusal(f"there is nothing at {url}.", "Name a mirror, a file of weights, or their folder.")
        versions = [[info.get(key) for key in _VERSION_KEYS] for info in files.values()]
        target = _cache_folder_for(storage.url) / hashlib.sha256(ascii(versions).encode()).hexdigest()[:16]
        with locked(target.with_name(".lock")):
            if not target.exists():
                shutil.rmtree(folder.partial_path(target), ignore_errors=True)
                remove_unused(filter(Path.is_dir, target.parent.iterdir()), _UNUSED_DAYS)
                for name in files:
                    storage.download_file("" if is_file else name, folder.partial_path(target) / name)
                folder.publish(target)
            mark_used(target)
    return FetchedCheckpoint(target / next(iter(files)) if is_file else target, storage.url)


def fetch_best_and_history(
    storage: RemoteStorage,
    chosen: UploadedCheckpoint,
    published: list[UploadedCheckpoint],
    run: Path,
    warn: Callable[[str], None],
) -> None:
    """Download what a resume needs besides its checkpoint: the best checkpoint so far, and the history.

    Args:
        storage: The run's mirror.
        chosen: The checkpoint that the run resumes from.
        published: All complete checkpoints in the mirror.
        run: The local folder to download into.
        warn: Reports that the best checkpoint is damaged, which does not prevent the resume.
    """
    best = _best_for(chosen, published)
    if best and best.step != chosen.step:
        try:
            storage.download(best, run / "checkpoints")
        except DamagedCheckpoint as error:
            warn(error.cause)
    storage.download_history(run)


def _candidates(url: str, which: str, published: list[UploadedCheckpoint]) -> list[UploadedCheckpoint]:
    """Return the `published` checkpoints that match `url` and `which`, newest first.

    With "latest", a run's URL matches all of its checkpoints. With "best", the list has only the best checkpoint.
    """
    folder.require_which(which)
    name = remote_storage.split_url(url)[1]
    found = [uploaded for uploaded in published if name in (None, uploaded.name, uploaded.name.partition(".")[0])]
    if not found:
        raise Refusal(
            f"there is no whole checkpoint at {url}.",
            "Give the URL that the run had as checkpoint.mirror. For a job of a sweep, append its folder's name.",
        )
    if which == "latest":
        return found
    if best := _best_for(found[0], published):
        return [best]
    raise Refusal(f"{url} holds no best checkpoint.", "Use the latest.")


def _best_for(checkpoint: UploadedCheckpoint, published: list[UploadedCheckpoint]) -> UploadedCheckpoint | None:
    """Return the checkpoint that the manifest of `checkpoint` records as the best, or None if `published` lacks it."""
    progress = checkpoint.manifest["progress"]
    for other in published:
        if other.step == progress["best_step"] and other.manifest["progress"]["best_value"] == progress["best_value"]:
            return other
    return None


def _cache_folder_for(url: str) -> Path:
    return cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:20]
