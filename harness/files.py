"""Writing files so that a crash leaves the old content or the new, and locking them."""

import errno
import fcntl
import json
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.pulse import heartbeat

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_LEASE_S = 15.0


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield aside
        sync(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def append(path: Path, content: bytes) -> None:
    """Add to the end of a file, and flush that to the disk. With no content, no file is made."""
    if content:
        with path.open("ab") as file:
            file.write(content)
        sync(path)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that every parser accepts: NaN and infinities become null."""

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [clean(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(clean(value), indent=indent, default=str)


def write_json(path: Path, value: Any) -> None:
    """Replace the file with the value as strict JSON."""
    with replacing(path) as aside:
        aside.write_text(strict_json(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def locked(path: Path, patience_s: float = math.inf) -> Iterator[None]:
    """Hold a lock that is freed when this process dies. Raises TimeoutError if another keeps it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience_s
    with path.open("a") as file, ExitStack() as stack:
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except (BlockingIOError, PermissionError):
                _wait_a_moment(path, deadline)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                stack.enter_context(_leased(path.with_name(path.name + ".lease"), deadline))
                break
        yield


@contextmanager
def _leased(path: Path, deadline: float) -> Iterator[None]:
    """A lock for Lustre and NFS mounts that have none: a file whose holder keeps changing it.

    One that has not changed for a while was left by a killed process, and is taken over. Only the waiting process's
    own clock is used, as those of two machines may differ.
    """
    seen, seen_since = None, time.monotonic()
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            break
        except FileExistsError:
            with suppress(FileNotFoundError):  # its holder has just let go
                content = path.read_bytes()
                if content != seen:  # a second value proves that the holder lives, and only then may patience end
                    _wait_a_moment(path, math.inf if seen is None else deadline)
                    seen, seen_since = content, time.monotonic()
                elif time.monotonic() - seen_since > _LEASE_S:
                    path.unlink()
                else:
                    _wait_a_moment(path, math.inf)
    released = threading.Event()

    def renew() -> None:
        while not released.is_set():
            with suppress(OSError):
                os.pwrite(descriptor, uuid.uuid4().hex.encode(), 0)
                os.fsync(descriptor)
            released.wait(_LEASE_S / 15)

    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        os.close(descriptor)
        path.unlink(missing_ok=True)


def _wait_a_moment(path: Path, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError(path) from None
    heartbeat()  # the holder has a watchdog of its own
    time.sleep(0.05)


def cache_folder() -> Path:
    """Where downloads and token caches go: $HARNESS_CACHE, or fsdp-harness in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "fsdp-harness"
    return Path(os.environ.get("HARNESS_CACHE", default))


def remove_unused(paths: Iterable[Path], days: float) -> None:
    """Remove those of a cache's files and folders that no job has marked as used for so long.

    An outdated one cannot go at once. A job on another machine may have it open, and on NFS would then fail.
    """
    for path in paths:
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > days * 86400:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def mark_used(path: Path) -> Path:
    """Keep `remove_unused` off a cache's file or folder, and return its path. A read-only cache is left as it is."""
    with suppress(OSError):
        os.utime(path)
    return path
