"""Other runs' checkpoints that a run cannot do without: its LoRA base, and its teachers. Does not import torch.

The run that wrote such a checkpoint may prune it at any time. So the run that depends on it keeps hard links to its
files, or else copies, in `dependencies/` beside its own checkpoints. Each manifest lists them.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint import folder, manifest
from harness.checkpoint.manifest import Manifest

FOLDER = "dependencies"
Entry = dict[str, Any]  # its `name` in that folder, what it was `given` as, and the `source` that this meant then

_pinned: list[tuple[Entry, Path]] = []


def listed(content: Manifest) -> list[Entry]:
    """The entries of a manifest."""
    return [entry for entry in content.get(FOLDER, []) if re.fullmatch(r"[0-9a-f]+", entry["name"])]


def kept_beside(checkpoint: Path, content: Manifest) -> list[tuple[Entry, Path]]:
    """Each dependency of a checkpoint that is where it was kept, with its path."""
    paths = ((entry, checkpoint.parent / FOLDER / entry["name"]) for entry in listed(content))
    return [(entry, path) for entry, path in paths if path.exists()]


def pin(checkpoint: Path | None, content: Manifest | None) -> None:
    """From now on, the locations from which this checkpoint's run took its dependencies mean the kept ones."""
    _pinned[:] = kept_beside(checkpoint, content) if checkpoint and content else []


def find(location: str, among: list[tuple[Entry, Path]] = _pinned) -> tuple[Entry, Path] | None:
    """The kept dependency that was taken from this location. By default, among those that are pinned."""
    return next((it for it in among if _absolute(location) in (it[0]["given"], it[0]["source"])), None)


def entry_for(content: Manifest, given: str, source: str) -> Entry:
    """The entry for the checkpoint with this manifest. Its name follows from its files."""
    name = hashlib.sha256(json.dumps(content["files"], sort_keys=True).encode()).hexdigest()[:16]
    return {"name": name, "given": _absolute(given), "source": source}


def keep(entry: Entry, checkpoint: Path, checkpoints: Path) -> Path:
    """Keep a checkpoint, with its own dependencies, beside those in the folder `checkpoints`. Returns its new path."""
    target = checkpoints / FOLDER / entry["name"]
    for inner, path in () if target.exists() else kept_beside(checkpoint, manifest.read(checkpoint)):
        keep(inner, path, target.parent)
    folder.link_or_copy(checkpoint, target)
    return target


def all_of(checkpoint: Path, content: Manifest) -> Iterator[tuple[Path, Manifest]]:
    """A checkpoint's kept dependencies and theirs in turn, each after those that it needs."""
    for _, path in kept_beside(checkpoint, content):
        yield from all_of(path, inner := manifest.read(path))
        yield path, inner


def _absolute(location: str) -> str:
    return location.rstrip("/") if "://" in location else os.path.abspath(location)
