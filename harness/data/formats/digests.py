"""The digests of many files' contents. Each file is read once, and again only if it changes."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from harness.data.formats import cache
from harness.data.holdout import digest
from harness.pulse import heartbeat


def of_files(paths: list[str], name: object) -> np.ndarray:
    """One for each path. `name` is that of the collection, in the cache."""
    keys = np.fromiter(map(_key, paths), np.uint64, len(paths))

    def scan(out: Path) -> None:
        earlier = cache.outdated("digests", name)
        pairs = np.fromfile(earlier, np.uint64).tolist() if earlier else []
        known = dict(zip(pairs[::2], pairs[1::2], strict=True))
        new = [(key, path) for key, path in zip(keys.tolist(), paths, strict=True) if key not in known]
        with ThreadPoolExecutor(8) as pool:  # a network disk answers several at once
            for start in range(0, len(new), 256):
                group = dict(new[start : start + 256])
                known.update(zip(group, pool.map(of_file, group.values()), strict=True))
                heartbeat()
        np.array([(key, known[key]) for key in keys.tolist()], np.uint64).tofile(out)

    return np.fromfile(cache.cached("digests", name, digest(keys.tobytes()), scan), np.uint64)[1::2]


def _key(path: str) -> int:
    heartbeat()
    try:
        stat = os.stat(path)
    except OSError:
        return digest(os.fsencode(path))
    return digest(b"%s %d %d %d" % (os.fsencode(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def of_file(path: str) -> int:
    """Read anew."""
    try:
        return digest(Path(path).read_bytes())
    except OSError:  # whoever decodes it reports that
        return digest(os.fsencode(os.path.basename(path)))
