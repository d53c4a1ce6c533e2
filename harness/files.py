"""File helpers: crash-safe writes, locks between processes, text encodings, and the cache folder."""

import errno
import json
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from harness.liveness import heartbeat

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)  # from a file system that has no locks
_LEASE_S = 15.0  # a lease file (see `locked`) expires if its holder has not renewed it for this long


def sync(path: Path) -> None:
    """Flush the file at `path` to the disk. For a folder, flush its entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    A crash therefore leaves either the old content or the new, and never a partial file at `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def append(path: Path, content: bytes) -> None:
    """Append `content` to the file at `path`, and flush it to the disk. Empty content does not create the file."""
    if content:
        with path.open("ab") as file:
            file.write(content)
        sync(path)


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as JSON that every parser accepts.

    NaN and infinities become null, and objects of unknown types become strings. `indent` is as in `json.dumps`.
    """
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def write_json(path: Path, value: Any) -> None:
    """Atomically replace the file at `path` with `value` as strict JSON."""
    with atomic_write(path) as temporary:
        temporary.write_text(strict_json(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def locked(path: Path, patience_s: float = math.inf) -> Iterator[None]:
    """Hold a lock on `path` inside the block. Another process can take the lock if this one dies.

    Raises:
        TimeoutError: Another process has kept the lock for `patience_s` seconds.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            lock = filelock.FileLock(path, patience_s, thread_local=False, fallback_to_soft=False)
            stack.enter_context(lock.acquire(cancel_check=_keep_waiting))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            # Some Lustre and NFS mounts have no locks. Use a lease file there, which expires once its holder stops
            # renewing it.
            lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_S, thread_local=False)
            stack.enter_context(lease.acquire(patience_s + _LEASE_S, cancel_check=_keep_waiting))
        yield


def _keep_waiting() -> bool:
    """Tell the watchdog that this rank is not stuck, and return False, which tells filelock not to cancel the wait.

    This heartbeat cannot hide a hang: if the process that holds the lock hangs, its own watchdog reports that.
    """
    heartbeat()
    return False


def encoding_of(start: bytes, given: str | None = None) -> str:
    """Return the encoding of a text whose first bytes are `start`.

    A byte-order mark decides if there is one. Otherwise the encoding is `given`, or UTF-8 if that is None.
    """
    # Without a byte-order mark, `detect_encoding` only guesses. So keep only the answers that come from a mark.
    marked = json.detect_encoding(start)
    return marked if marked in ("utf-8-sig", "utf-16", "utf-32") else given or "utf-8"


def without_file_scheme(location: str | Path) -> str:
    """Return the path that `location` stands for if it is a `file://` URL, and otherwise `location` itself."""
    return re.sub(r"^(\w+::)*(file|local)://", "", str(location))


def cache_folder() -> Path:
    """Return the folder for downloads and token caches: $HARNESS_CACHE, or fsdp-harness in the user's cache folder."""
    return Path(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("fsdp-harness"))


def remove_unused(paths: Iterable[Path], days: float) -> None:
    """Remove each of the cached files and folders in `paths` that no job has marked as used in the last `days` days.

    The wait protects a job on another machine that still has an outdated cache entry open. On NFS, that job's reads
    would fail if the entry were removed as soon as a newer one replaced it.
    """
    for path in paths:
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime <= days * 86400:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def mark_used(path: Path) -> Path:
    """Touch `path` so that `remove_unused` spares it, and return it. A read-only cache is left as it is."""
    with suppress(OSError):
        os.utime(path)
    return path
