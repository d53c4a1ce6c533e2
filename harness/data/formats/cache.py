"""Files derived from users' data, made once and shared by all ranks and jobs."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.errors import Refusal
from harness.files import cache_folder, locked, replacing


def stamps(paths: Iterable[str | Path]) -> list[object]:
    """What changes when any of these files does."""
    stats = {os.path.abspath(path): os.stat(path) if os.path.exists(path) else None for path in paths}
    return [(path, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) for path, stat in stats.items()]


def cached(kind: str, name: object, version: object, make: Callable[[Path], None]) -> Path:
    """The file for `name`, made anew when `version` differs. The outdated one is then removed."""
    stem, current = (hashlib.sha256(ascii(value).encode()).hexdigest()[:20] for value in (name, version))
    path = cache_folder() / kind / f"{stem}-{current}"
    if path.exists():
        return path
    try:
        with locked(path.with_name(f"{stem}.lock")):
            if not path.exists():
                with replacing(path) as aside:
                    make(aside)
                for old in {*path.parent.glob(f"{stem}-*"), *path.parent.glob(f".{stem}-*")} - {path}:
                    old.unlink()
    except OSError as error:
        raise Refusal(f"cannot build the cache {path}: {error}.", "Set HARNESS_CACHE to a folder with room.") from None
    return path
