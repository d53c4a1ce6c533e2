"""A run's checkpoints at an fsspec URL: listing, uploading, downloading and removing them.

The URL is laid out like a run's folder. Object stores cannot rename a folder, so a checkpoint's manifest is uploaded
last, and the checkpoint counts as published once the manifest is there. This module does not import torch.
"""

import contextlib
import fnmatch
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness import credentials
from harness.checkpoint import dependencies, folder, history_files
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from harness.errors import Refusal, first_line
from harness.files import sync
from harness.liveness import heartbeat

# If a step is saved a second time, the new checkpoint is uploaded as step-N.2 beside the old step-N. So one copy of the
# step is always complete.
_NAME = re.compile(r"step-(\d{8,})(?:\.(\d+))?")


def is_url(location: object) -> bool:
    """Return whether `location` is a URL for fsspec. HTTP URLs do not count, as `pretrained/hub.py` downloads those."""
    return re.match(r"(?!https?://)[\w+:-]+://", str(location)) is not None


def describe_error(error: BaseException) -> str:
    """Return one line about `error` for the user, with any credentials hidden."""
    return credentials.redact_text(f"{type(error).__name__}: {first_line(error)}".rstrip("."))


class UploadedCheckpoint(NamedTuple):
    """A checkpoint's folder in the storage, which may be complete, unfinished or damaged. It prints as its URL.

    Attributes:
        step: The step in the folder's name.
        name: The folder's path below `checkpoints/`.
        url: The folder's URL.
        manifest: The manifest, if it is valid and all files have the sizes that it states. Otherwise an empty dict.
        is_damaged: Whether the folder has a manifest file but is not complete. An unfinished upload has no manifest
            file yet, and does not count as damaged.
    """

    step: int
    name: str
    url: str
    manifest: Manifest
    is_damaged: bool

    def __str__(self) -> str:
        return self.url


class RemoteStorage:
    """The files below an fsspec URL. Its methods raise the storage library's own errors; see `errors_as_refusals`.

    Args:
        url: The URL, or a plain path.

    Attributes:
        on_progress: Called whenever bytes move. By default it sends the watchdog a heartbeat.

    Raises:
        Refusal: The URL is malformed, contains credentials, or needs a package that is not installed.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        credentials.refuse_url_with_credentials(url, "the location")
        if re.match(r"\w\w+:(?!//|:)", url):
            raise Refusal(f"{url} is not a valid URL.", "Write it with two slashes, as s3://BUCKET/FOLDER.")
        self.url = url.rstrip("/")
        self.on_progress: Callable[[], None] = heartbeat
        self._callback = fsspec.Callback(hooks={"progress": lambda *_, **__: self.on_progress()})
        try:
            self.fs, self.root = fsspec.url_to_fs(self.url, skip_instance_cache=True, use_listings_cache=False)
        except ImportError as error:
            cure = "Install the s3 extra." if url.startswith("s3") else first_line(error)
            raise Refusal(f"{url} needs a package that is not installed.", cure) from None
        except Exception as error:
            raise Refusal(f"cannot use {url}: {describe_error(error)}.", "Write it as s3://BUCKET/FOLDER.") from None

    @property
    def is_local(self) -> bool:
        """Whether the storage is a folder of this machine."""
        return getattr(self.fs, "local_file", False)

    @contextlib.contextmanager
    def errors_as_refusals(self) -> Iterator[None]:
        """Raise any error of the storage library inside the block as a `Refusal`."""
        try:
            yield
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(
                f"cannot use {self.url}: {describe_error(error)}.", "Check the URL, the endpoint and the credentials."
            ) from None

    def files_in(self, *parts: str) -> dict[str, dict[str, Any]]:
        """Return fsspec's details of each entry in the folder at `parts`, by name. A missing folder is empty."""
        self.on_progress()
        try:
            # Use `ls`, because fsspec's `find` hides some errors and reports an empty folder instead.
            found = self.fs.ls("/".join([self.root, *parts]), detail=True)
        except FileNotFoundError:
            return {}
        return {info["name"].rstrip("/").rpartition("/")[2]: info for info in found}

    def listed(self) -> list[UploadedCheckpoint]:
        """Return all checkpoints, complete or not, newest first. Of two copies of one step, the later comes first."""
        matches = filter(None, map(_NAME.fullmatch, self.files_in("checkpoints")))
        found = [(int(match[1]), int(match[2] or 1), match[0]) for match in matches]
        return [self._examine(name, step) for step, _, name in sorted(found, reverse=True)]

    def published(self) -> list[UploadedCheckpoint]:
        """Return the complete checkpoints, newest first."""
        return [uploaded for uploaded in self.listed() if uploaded.manifest]

    def write(self, name: str, content: bytes) -> None:
        """Write `content` to the small file `name` below the URL."""
        self.fs.pipe_file(self._writable_path(name), content)
        self.on_progress()

    def upload(self, checkpoint: Path, content: Manifest, beside: list[UploadedCheckpoint]) -> None:
        """Upload the verified `checkpoint`, whose manifest is `content`, to the storage.

        `beside` lists the checkpoints that the storage already has. If one of them has the same step, the upload gets a
        name with a copy number, such as step-N.2.
        """
        copies = [int(other.name.partition(".")[2] or 1) for other in beside if other.name.startswith(checkpoint.name)]
        self._send(checkpoint, content, f"{checkpoint.name}.{max(copies) + 1}" if copies else checkpoint.name)

    def upload_dependencies(self, checkpoint: Path, content: Manifest) -> None:
        """Upload the dependencies of `checkpoint`, whose manifest is `content`, that the storage does not have yet."""
        for path, inner in dependencies.walk(checkpoint, content):
            name = path.relative_to(checkpoint.parent).as_posix()
            if not self._examine(name).manifest:
                self._send(path, inner, name)

    def upload_history(self, run: Path, sent: dict[str, int]) -> None:
        """Upload the history files in the folder `run` that have changed.

        `sent` has each file's size at its last upload, and is updated in place.
        """
        for pattern in history_files.ALL:
            for path in sorted(run.glob(pattern)):
                name = path.relative_to(run).as_posix()
                if sent.get(name) != path.stat().st_size:
                    content = path.read_bytes()
                    self.write(name, content)
                    sent[name] = len(content)

    def download(self, checkpoint: UploadedCheckpoint, checkpoints: Path) -> Path:
        """Download a complete `checkpoint` and its dependencies into the folder `checkpoints`, and return its path.

        A checkpoint that is already there and intact is not downloaded again.

        Raises:
            DamagedCheckpoint: The downloaded files do not match their checksums.
        """
        for entry in dependencies.listed(checkpoint.manifest):
            dependency = self._examine(str(Path(checkpoint.name).parent / dependencies.FOLDER / entry["name"]))
            if dependency.manifest:
                self.download(dependency, checkpoints)
        target = (checkpoints / checkpoint.name).with_suffix("")  # The local copy of step-N.2 is called step-N.
        with contextlib.suppress(DamagedCheckpoint):
            if manifest.verify(target) == checkpoint.manifest:
                return target
        partial = folder.partial_path(target)
        shutil.rmtree(partial, ignore_errors=True)
        try:
            for file in [*checkpoint.manifest["files"], manifest.NAME]:
                self.download_file(f"checkpoints/{checkpoint.name}/{file}", partial / Path(file).name)
            manifest.verify(partial)
            folder.publish(target)
        except DamagedCheckpoint as error:
            raise DamagedCheckpoint(error.cause.replace(str(partial), checkpoint.url), error.cure) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return target

    def download_history(self, run: Path) -> None:
        """Download the history files into the folder `run`.

        Any local history that they replace is first appended to the run's `superseded-*` files.
        """
        names = [*self.files_in(), *(f"{history_files.EVENTS}/{name}" for name in self.files_in(history_files.EVENTS))]
        run.mkdir(parents=True, exist_ok=True)
        for pattern in history_files.ALL:
            for name in fnmatch.filter(names, pattern):
                history_files.replace_with_copy(run, name, self.fs.cat_file(f"{self.root}/{name}"))
                self.on_progress()

    def download_file(self, name: str, target: Path) -> None:
        """Download the file `name` below the URL to `target`. An empty name means that the URL itself is the file."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self.fs.get_file(f"{self.root}/{name}" if name else self.root, str(target), callback=self._callback)
        sync(target)

    def remove(self, checkpoint: UploadedCheckpoint, keep_as: str | None = None) -> None:
        """Delete `checkpoint`, or rename it to `keep_as` if that is given.

        The manifest is removed first, so that a kill leaves nothing behind that looks complete.
        """
        path = f"{self.root}/checkpoints/{checkpoint.name}"
        for file in sorted(self.files_in("checkpoints", checkpoint.name), key=lambda name: name != manifest.NAME):
            if keep_as:
                self.fs.cp_file(f"{path}/{file}", self._writable_path(f"checkpoints/{keep_as}/{file}"))
            self.fs.rm_file(f"{path}/{file}")
            self.on_progress()
        if not self.fs.async_impl:  # Object stores have no folder to remove.
            with contextlib.suppress(OSError):
                self.fs.rmdir(path)

    def drop_copy_number(self, checkpoint: UploadedCheckpoint) -> UploadedCheckpoint:
        """Rename `checkpoint` from step-N.2 to step-N if possible, and return its description.

        A user may pass a storage that is a local folder as an ordinary run's folder, where only checkpoints called
        step-N are found. So the rename happens only in a local folder, and only if the name step-N is free.
        """
        path = Path(self.root, "checkpoints", checkpoint.name)
        plain = path.with_suffix("")
        if not self.is_local or plain.exists():
            return checkpoint
        path.rename(plain)
        return checkpoint._replace(name=plain.name, url=checkpoint.url.removesuffix(path.suffix))

    def _send(self, checkpoint: Path, content: Manifest, name: str) -> None:
        """Upload a checkpoint's files under `name`, check their sizes, and then publish them with the manifest."""
        for file in content["files"]:
            target = self._writable_path(f"checkpoints/{name}/{file}")
            self.fs.put_file(str(checkpoint / file), target, callback=self._callback)
        if not _has_all_files(self.files_in("checkpoints", name), content):
            raise OSError(f"the uploaded files of {name} do not have the sizes in its manifest")
        self.write(f"checkpoints/{name}/{manifest.NAME}", (checkpoint / manifest.NAME).read_bytes())

    def _writable_path(self, name: str) -> str:
        """Return fsspec's path for the file `name`, and create its folder if the storage has folders.

        Object stores have no folders. `makedirs` is skipped for them, because s3fs would create a new bucket if the
        user had mistyped the bucket's name.
        """
        path = f"{self.root}/{name}"
        if not self.fs.async_impl:
            self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _examine(self, name: str, step: int = 0) -> UploadedCheckpoint:
        """Read the manifest in the folder `name` below `checkpoints/`, and compare the files' sizes with it."""
        files = self.files_in("checkpoints", name)
        url = f"{self.url}/checkpoints/{name}"
        if manifest.NAME in files:
            with contextlib.suppress(DamagedCheckpoint, FileNotFoundError):
                content = manifest.decode(
                    self.fs.cat_file(f"{self.root}/checkpoints/{name}/{manifest.NAME}"), Path(name)
                )
                if _has_all_files(files, content):
                    return UploadedCheckpoint(step, name, url, content, is_damaged=False)
        return UploadedCheckpoint(step, name, url, {}, is_damaged=manifest.NAME in files)


def split_url(url: str) -> tuple[str, str | None]:
    """Split `url` into the run's URL and the name of the checkpoint, which is None if the URL names the whole run."""
    run, found, rest = (url.rstrip("/") + "/").rpartition("/checkpoints/")
    if found and (not rest or _NAME.fullmatch(rest[:-1])):
        return run, rest[:-1] or None
    return url.rstrip("/"), None


def _has_all_files(files: dict[str, dict[str, Any]], content: Manifest) -> bool:
    """Return whether a folder's listing has every file of a manifest, with the stated size."""
    return all(files.get(name, {}).get("size") == stated["bytes"] for name, stated in content["files"].items())
