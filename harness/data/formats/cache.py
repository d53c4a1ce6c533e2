"""Files derived from users' data, made once and shared by all ranks and jobs."""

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
from harness.files import cache_folder, locked, mark_used, remove_unused, replacing

_UNUSED_DAYS = 30  # longer than a job runs without a restart


def stamps(paths: Iterable[str | Path]) -> list[object]:
    """What changes when any of these files does."""
    stats = {os.path.abspath(path): os.stat(path) if os.path.exists(path) else None for path in paths}
    return [(path, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) for path, stat in stats.items()]


def cached(kind: str, name: object, version: object, make: Callable[[Path], None]) -> Path:
    """The file for `name`, made anew when `version` differs. Outdated ones go once they are long unused."""
    stem = _hashed(name)
    path = cache_folder() / kind / f"{stem}-{_hashed(version)}"
    if path.exists():
        return mark_used(path)
    try:
        with locked(path.with_name(f"{stem}.lock")):
            if not path.exists():
                with replacing(path) as aside:
                    make(aside)
                remove_unused(list(path.parent.glob(f"{stem}-*")), _UNUSED_DAYS)
                remove_unused(list(path.parent.glob(f".{stem}-*")), 0)  # left unfinished by a killed job
    except OSError as error:
        raise Refusal(f"cannot build the cache {path}: {error}.", "Set HARNESS_CACHE to a folder with room.") from None
    return path


def outdated(kind: str, name: object) -> Path | None:
    """Inside `make`: the file that is being replaced, if there is one."""
    return max((cache_folder() / kind).glob(f"{_hashed(name)}-*"), key=os.path.getmtime, default=None)


class Writer:
    """Appends to the sections of an `Archive`. `body` goes straight to the file; the others are joined to it last."""

    def __init__(self, file: IO[bytes], stack: ExitStack) -> None:
        self.body, self._stack = file, stack
        self.sections: dict[str, IO[bytes]] = {}

    def add(self, name: str, content: bytes) -> None:
        """Append to a section."""
        if name not in self.sections:
            self.sections[name] = self._stack.enter_context(tempfile.TemporaryFile(dir=Path(self.body.name).parent))  # noqa: SIM115
        self.sections[name].write(content)


class Archive:
    """A cache file of arrays, which are mapped and not read, and of some `facts`.

    It holds the body, the other sections, JSON with the facts and each section's place, and that JSON's length.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._content = path, np.memmap(path, np.uint8, mode="r")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        size = int.from_bytes(self._content[-8:].tobytes(), "little")
        self._places, self.facts = json.loads(self._content[-8 - size : -8].tobytes())

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Archive, (self.path,)

    @classmethod
    def cached(cls, kind: str, name: object, version: object, fill: Callable[[Writer], dict[str, Any]]) -> "Archive":
        """As the function `cached`. `fill` writes the sections, and returns the facts."""

        def make(out: Path) -> None:
            with out.open("wb") as file, ExitStack() as stack:
                facts = fill(writer := Writer(file, stack))
                places = {"body": (0, file.tell())}
                for section, content in writer.sections.items():
                    file.write(bytes(-file.tell() % 8))
                    places[section] = (file.tell(), file.tell() + content.tell())
                    content.seek(0)
                    shutil.copyfileobj(content, file)
                ending = json.dumps([places, facts]).encode()
                file.write(ending + len(ending).to_bytes(8, "little"))

        return cls(cached(kind, ("archive", name), version, make))

    def array(self, name: str, dtype: Any) -> np.ndarray:
        """A section, which is empty if nothing was added to it."""
        start, stop = self._places.get(name, (0, 0))
        return np.asarray(self._content[start:stop]).view(dtype)

    def read(self, offset: int, size: int) -> bytes:
        """Bytes of the body. Unlike mapped ones, they do not stay in the process's memory."""
        return os.pread(self._descriptor, size, offset)

    def blocks(self, name: str, dtype: Any) -> Iterable[np.ndarray]:
        """A section a piece at a time, read in that way."""
        (start, stop), step = self._places.get(name, (0, 0)), 2**16 * np.dtype(dtype).itemsize
        return (np.frombuffer(self.read(at, min(step, stop - at)), dtype) for at in range(start, stop, step))


def _hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
