"""The cache of files that are derived from users' data, which all ranks and jobs on a file system share.

An entry is identified by a *kind* (its subfolder), a *name* (which data and settings it comes from) and a *version*
(the state of that data, usually `file_stamps`). One process builds a missing entry under a file lock while the others
wait. `Archive` is the file format of the large entries.
"""

import hashlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.errors import Refusal
from harness.files import atomic_write, cache_folder, locked, mark_used, remove_unused

# An old version of an entry is removed once it has been unused for this many days. A job marks an entry as used only
# when it opens the entry, so this time must be longer than any job runs.
_UNUSED_DAYS = 30
_LAYOUT = 3  # Increase this to rebuild all archives, after a change to the way in which source files are read.


def file_stamps(paths: Iterable[str | Path]) -> list[object]:
    """Return each of `paths` with its size and times.

    The result changes whenever one of the files does, so it can serve as the version of a cache entry.
    """
    stats = {os.path.abspath(path): os.stat(path) if os.path.exists(path) else None for path in paths}
    return [(path, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) for path, stat in stats.items()]


def cached(kind: str, name: object, version: object, build: Callable[[Path], object]) -> Path:
    """Return the path of a cache entry, and build the entry first if it is missing.

    Another job may be reading an older version of the entry. So a build removes only the versions that have been unused
    for `_UNUSED_DAYS`.

    Args:
        kind: The subfolder of the cache.
        name: Identifies the entry. A hash of `ascii(name)` is the first part of the entry's file name.
        version: Identifies the state of the source data. A hash of `ascii(version)` is the second part.
        build: Writes the entry to the temporary path that it is given.

    Raises:
        Refusal: The cache folder cannot be written.
    """
    stem = _hash(name)
    path = cache_folder() / kind / f"{stem}-{_hash(version)}"
    if path.exists():
        return mark_used(path)
    try:
        with locked(path.with_name(f"{stem}.lock")):
            if not path.exists():
                with atomic_write(path) as temporary:
                    build(temporary)
                remove_unused(list(path.parent.glob(f"{stem}-*")), _UNUSED_DAYS)
                remove_unused(list(path.parent.glob(f".{stem}-*")), 0)  # temporary files that a killed job left
    except OSError as error:
        raise Refusal(f"cannot build the cache {path}: {error}.", "Set HARNESS_CACHE to a folder with room.") from None
    return path


def cached_json(kind: str, name: object, version: object, compute: Callable[[], Any]) -> Any:
    """Return the result of `compute`, which is cached as JSON. `kind`, `name` and `version` are as for `cached`."""
    return json.loads(cached(kind, name, version, lambda out: out.write_text(json.dumps(compute()))).read_text())


def latest_version(kind: str, name: object) -> Path | None:
    """Return the path of the newest version of the entry with this `kind` and `name`, or None if there is none.

    A caller that builds a new version can reuse parts of the previous one.
    """
    return max((cache_folder() / kind).glob(f"{_hash(name)}-*"), key=os.path.getmtime, default=None)


class ArchiveWriter:
    """Collects the sections of a new `Archive` while the archive is being built.

    Args:
        file: The archive's file, open for writing.
        stack: Closes the sections' temporary files when the build ends.

    Attributes:
        body: The archive's file. The section "body", which is the largest, is written straight into it.
        sections: A temporary file for each other section. `Archive.cached` appends these to the archive at the end.
    """

    def __init__(self, file: IO[bytes], stack: ExitStack) -> None:
        self.body, self._stack = file, stack
        self.sections: dict[str, IO[bytes]] = {}

    def add(self, name: str, content: bytes) -> None:
        """Append `content` to the section `name`."""
        if name not in self.sections:
            self.sections[name] = self._stack.enter_context(tempfile.TemporaryFile(dir=Path(self.body.name).parent))  # noqa: SIM115
        self.sections[name].write(content)


class Archive:
    """The cache file at `path`, which holds memory-mapped arrays, called sections, and a dict of `metadata`.

    The file consists of the section "body", the other sections, a JSON footer with each section's byte range and the
    metadata, and the footer's length in 8 bytes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = np.memmap(path, np.uint8, mode="r")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        footer_size = int.from_bytes(self._content[-8:], "little")
        self._ranges, self.metadata = json.loads(self._content[-8 - footer_size : -8].tobytes())

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Archive, (self.path,)

    @classmethod
    def cached(cls, kind: str, name: object, version: object, fill: Callable[[ArchiveWriter], Any]) -> "Archive":
        """Open the archive that is cached under `kind`, `name` and `version`; see the function `cached`.

        If the archive is missing, `fill` is called to write its sections, and returns its metadata.
        """

        def build(out: Path) -> None:
            with out.open("wb") as file, ExitStack() as stack:
                writer = ArchiveWriter(file, stack)
                metadata = fill(writer)
                ranges = {"body": (0, file.tell())}
                for section, content in writer.sections.items():
                    file.write(bytes(-file.tell() % 8))  # aligns the array
                    ranges[section] = (file.tell(), file.tell() + content.tell())
                    content.seek(0)
                    shutil.copyfileobj(content, file)
                footer = json.dumps([ranges, metadata]).encode()
                file.write(footer + len(footer).to_bytes(8, "little"))

        return cls(cached(kind, ("archive", _LAYOUT, name), version, build))

    def array(self, name: str, dtype: Any) -> np.ndarray:
        """Return the section `name` as a mapped array of `dtype`. It is empty if nothing was added to the section."""
        start, stop = self._ranges.get(name, (0, 0))
        return np.asarray(self._content[start:stop]).view(dtype)

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`.

        The file is read directly, because pages that are read through the memory map would stay resident in the
        process.
        """
        return os.pread(self._descriptor, size, offset)

    def blocks(self, name: str, dtype: Any) -> Iterable[np.ndarray]:
        """Yield the section `name` as arrays of up to 65,536 items of `dtype`.

        The arrays come from `read`, so the section does not stay resident in the process.
        """
        start, stop = self._ranges.get(name, (0, 0))
        step = 2**16 * np.dtype(dtype).itemsize
        for offset in range(start, stop, step):
            yield np.frombuffer(self.read(offset, min(step, stop - offset)), dtype)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
