"""Hashes the contents of image files. An image's digest decides whether the image is held out for validation.

The digests are cached, so a file is read again only if it changes.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.formats import cache
from harness.data.holdout import digest
from harness.liveness import heartbeat


def of_files(paths: list[str], cache_name: object) -> np.ndarray:
    """Return the uint64 digest of the content of each of `paths`.

    The cache entry `cache_name` holds each file's digest together with its *stamp*, which is a hash of the file's path,
    size and times. When some files change, only those are read again. The other files' digests are looked up by their
    stamps in the entry's previous version.
    """
    stamps = np.fromiter(map(stamp_of, paths), np.uint64, len(paths))

    def build(out: Path) -> None:
        previous = cache.latest_version("digests", cache_name)
        pairs: Any = np.fromfile(previous, np.uint64).reshape(-1, 2).tolist() if previous else []
        known = dict(pairs)
        new = [(stamp, path) for stamp, path in zip(stamps.tolist(), paths, strict=True) if stamp not in known]
        with ThreadPoolExecutor(8) as pool:  # A network disk serves several reads at once.
            for start in range(0, len(new), 256):
                group = dict(new[start : start + 256])
                known.update(zip(group, pool.map(of_file, group.values()), strict=True))
                heartbeat()
        np.array([(stamp, known[stamp]) for stamp in stamps.tolist()], np.uint64).tofile(out)

    return np.fromfile(cache.cached("digests", cache_name, digest(stamps.tobytes()), build), np.uint64)[1::2]


def of_file(path: str) -> int:
    """Read the file at `path`, bypassing the cache, and return the digest of its content."""
    try:
        return digest(Path(path).read_bytes())
    except OSError:  # The error is reported later, when the image is decoded.
        return digest(os.fsencode(os.path.basename(path)))


def stamp_of(path: str) -> int:
    """Return a digest of a file's `path`, size and times."""
    heartbeat()
    try:
        stat = os.stat(path)
    except OSError:
        return digest(os.fsencode(path))
    return digest(b"%s %d %d %d" % (os.fsencode(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
