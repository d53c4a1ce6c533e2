"""A run's checkpoints at an fsspec URL: listing, uploading, downloading and removing them. Does not import torch.

The URL is laid out as a run's folder. A checkpoint there counts once its manifest does, which is written last.
"""

import contextlib
import fnmatch
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from harness import credentials
from harness.checkpoint import dependencies, folder, history_files, manifest
from harness.checkpoint.manifest import Damaged, Manifest
from harness.errors import Refusal, first_line
from harness.files import sync
from harness.pulse import heartbeat

_NAME = re.compile(r"step-(\d{8,})(?:\.(\d+))?")  # a step that is saved again goes beside the old copy, as step-N.2


def is_url(location: object) -> bool:
    """Whether it names storage that fsspec reaches. Plain downloads over HTTP are the hub's business."""
    return re.match(r"(?!https?://)[\w+:-]+://", str(location)) is not None


def problem(error: BaseException) -> str:
    """What went wrong, fit to be shown."""
    return credentials.hidden(f"{type(error).__name__}: {first_line(error)}".rstrip("."))


class Uploaded(NamedTuple):
    """A checkpoint's folder there. `manifest` is None unless it is sound and all files have their sizes."""

    step: int
    name: str
    manifest: Manifest | None
    is_damaged: bool = False  # as against unfinished: it has a manifest


class Remote:
    """`on_progress` is called whenever bytes move. The methods raise whatever the storage's library does."""

    def __init__(self, url: str, on_progress: Callable[[], None] = heartbeat) -> None:
        import fsspec

        credentials.refuse_in(url, "the location")
        if re.match(r"\w\w+:(?!//|:)", url):
            raise Refusal(f"{url} is no URL.", "Write it with two slashes, as s3://BUCKET/FOLDER.")
        self.url, self._on_progress = url.rstrip("/"), on_progress
        try:
            self.fs, self.root = fsspec.url_to_fs(self.url, skip_instance_cache=True, use_listings_cache=False)
        except ImportError as error:
            cure = "Install the s3 extra." if url.startswith("s3") else first_line(error)
            raise Refusal(f"{url} needs a package that is not installed.", cure) from None
        except Exception as error:
            raise Refusal(f"cannot use {url}: {problem(error)}.", "Write it as s3://BUCKET/FOLDER.") from None

    @property
    def is_local(self) -> bool:
        """Whether it is a folder of this machine."""
        return getattr(self.fs, "local_file", False)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Turn the library's errors into ours."""
        try:
            yield
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(
                f"cannot use {self.url}: {problem(error)}.", "Check the URL, the endpoint and the credentials."
            ) from None

    def files_in(self, *parts: str) -> dict[str, dict[str, Any]]:
        """What lies directly in a folder there, by name. fsspec's `find` would take some errors for an empty folder."""
        self._on_progress()
        try:
            found = self.fs.ls("/".join([self.root, *parts]), detail=True)
        except FileNotFoundError:
            return {}
        return {it["name"].rstrip("/").rpartition("/")[2]: it for it in found}

    def listed(self) -> list[Uploaded]:
        """Whole or not, newest first."""
        names = [
            (int(it[1]), int(it[2] or 1), it[0]) for it in map(_NAME.fullmatch, self.files_in("checkpoints")) if it
        ]
        return [self._looked_at(step, name) for step, _, name in sorted(names, reverse=True)]

    def published(self) -> list[Uploaded]:
        """The whole ones."""
        return [it for it in self.listed() if it.manifest]

    def write(self, name: str, content: bytes) -> None:
        """A small file, by its name below the URL."""
        self.fs.pipe_file(self._ready(name), content)
        self._on_progress()

    def upload(self, checkpoint: Path, content: Manifest, beside: list[Uploaded]) -> None:
        """Add a verified checkpoint. It never writes into one of those that are there."""
        same_step = [_NAME.fullmatch(it.name)[2] or 1 for it in beside if it.name.startswith(checkpoint.name)]  # type: ignore[index]
        name = f"{checkpoint.name}.{max(map(int, same_step)) + 1}" if same_step else checkpoint.name
        self._send(checkpoint, content, name)

    def upload_dependencies(self, checkpoint: Path, content: Manifest) -> None:
        """Add those of a checkpoint that are not there yet."""
        for path, inner in dependencies.all_of(checkpoint, content):
            name = path.relative_to(checkpoint.parent).as_posix()
            if not self._looked_at(0, name).manifest:
                self._send(path, inner, name)

    def upload_records(self, run: Path, sent: dict[str, int]) -> None:
        """The metrics and TensorBoard's events. `sent` has the sizes at which they were last uploaded."""
        for path in (path for pattern in history_files.ALL for path in sorted(run.glob(pattern))):
            if sent.get(name := path.relative_to(run).as_posix()) != path.stat().st_size:
                self.write(name, content := path.read_bytes())
                sent[name] = len(content)

    def download(self, checkpoint: Uploaded, checkpoints: Path) -> Path:
        """Bring a whole one into a local folder, unless it is there. Raises Damaged if it fails its checksums."""
        return self._receive(checkpoint, folder.path_of(checkpoints, checkpoint.step))

    def _receive(self, checkpoint: Uploaded, target: Path) -> Path:
        """With its dependencies, which lie beside it here as they do there."""
        assert checkpoint.manifest is not None
        for entry in dependencies.listed(checkpoint.manifest):
            name = PurePosixPath(checkpoint.name).parent / dependencies.FOLDER / entry["name"]
            if (needed := self._looked_at(0, str(name))).manifest:
                self._receive(needed, target.parent / dependencies.FOLDER / entry["name"])
        with contextlib.suppress(Damaged):
            if manifest.verify(target) == checkpoint.manifest:
                return target
        shutil.rmtree(partial := folder.partial_path(target), ignore_errors=True)
        try:
            for file in [*checkpoint.manifest["files"], manifest.NAME]:
                self.download_file(f"checkpoints/{checkpoint.name}/{file}", partial / Path(file).name)
                sync(partial / Path(file).name)
            manifest.verify(partial)
            folder.publish(target)
        except Damaged as error:
            raise Damaged(error.cause.replace(str(partial), self.url_of(checkpoint)), error.cure) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return target

    def download_records(self, run: Path) -> None:
        """What `upload_records` has sent."""
        names = [*self.files_in(), *(f"{history_files.EVENTS}/{it}" for it in self.files_in(history_files.EVENTS))]
        run.mkdir(parents=True, exist_ok=True)
        for name in (name for pattern in history_files.ALL for name in fnmatch.filter(names, pattern)):
            history_files.take_over(run, name, self.fs.cat_file(f"{self.root}/{name}"))
            self._on_progress()

    def download_file(self, name: str, target: Path) -> None:
        """One file, by its name below the URL; with no name, the URL itself."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self.fs.get_file(f"{self.root}/{name}" if name else self.root, str(target), callback=self._callback())

    def remove(self, checkpoint: Uploaded, keep_as: str | None = None) -> None:
        """Its manifest first, so that a kill leaves nothing that looks whole. With `keep_as`, it is only renamed."""
        there = f"{self.root}/checkpoints/{checkpoint.name}"
        for file in sorted(self.files_in("checkpoints", checkpoint.name), key=lambda it: it != manifest.NAME):
            if keep_as:
                self.fs.cp_file(f"{there}/{file}", self._ready(f"checkpoints/{keep_as}/{file}"))
            self.fs.rm_file(f"{there}/{file}")
            self._on_progress()
        if not self.fs.async_impl:
            with contextlib.suppress(OSError):
                self.fs.rmdir(there)

    def give_plain_name(self, checkpoint: Uploaded) -> Uploaded:
        """In a local folder, which is also read as any run's folder is, step-N.2 becomes step-N once that is free."""
        plain, there = checkpoint.name.partition(".")[0], f"{self.root}/checkpoints"
        if not self.is_local or Path(there, plain).exists():
            return checkpoint
        Path(there, checkpoint.name).rename(Path(there, plain))
        return checkpoint._replace(name=plain)

    def url_of(self, checkpoint: Uploaded) -> str:
        """The URL that names just this one."""
        return f"{self.url}/checkpoints/{checkpoint.name}"

    def _send(self, checkpoint: Path, content: Manifest, name: str) -> None:
        for file in content["files"]:
            self.fs.put_file(
                str(checkpoint / file), self._ready(f"checkpoints/{name}/{file}"), callback=self._callback()
            )
        if not _has_all(self.files_in("checkpoints", name), content):
            raise OSError(f"the files of {name} have other sizes there")
        self.write(f"checkpoints/{name}/{manifest.NAME}", (checkpoint / manifest.NAME).read_bytes())

    def _ready(self, name: str) -> str:
        """Object stores have no folders, and s3fs would take `makedirs` as leave to create a mistyped bucket."""
        path = f"{self.root}/{name}"
        if not self.fs.async_impl:
            self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def _looked_at(self, step: int, name: str) -> Uploaded:
        if manifest.NAME not in (files := self.files_in("checkpoints", name)):
            return Uploaded(step, name, None)
        try:
            content = manifest.decode(self.fs.cat_file(f"{self.root}/checkpoints/{name}/{manifest.NAME}"), Path(name))
        except (Damaged, FileNotFoundError):
            return Uploaded(step, name, None, True)
        return Uploaded(step, name, content) if _has_all(files, content) else Uploaded(step, name, None, True)

    def _callback(self) -> Any:
        from fsspec.callbacks import Callback

        return Callback(hooks={"progress": lambda *_, **__: self._on_progress()})


def split_url(url: str) -> tuple[str, str | None]:
    """The run's URL, and the name of the one checkpoint that this one names, if it does."""
    run, found, rest = (url.rstrip("/") + "/").rpartition("/checkpoints/")
    if found and (not rest or _NAME.fullmatch(rest[:-1])):
        return run, rest[:-1] or None
    return url.rstrip("/"), None


def best_for(content: Manifest, among: list[Uploaded]) -> Uploaded | None:
    """The checkpoint that a manifest calls the best."""
    step, value = content["progress"]["best_step"], content["progress"]["best_value"]
    return next(
        (it for it in among if it.step == step and it.manifest and it.manifest["progress"]["best_value"] == value), None
    )


def _has_all(files: dict[str, dict[str, Any]], content: Manifest) -> bool:
    return all(files.get(name, {}).get("size") == stated["bytes"] for name, stated in content["files"].items())
