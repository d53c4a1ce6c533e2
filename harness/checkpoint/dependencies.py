"""Keeping the checkpoints of other runs that a run depends on: its LoRA base and its distillation teachers.

The run that wrote such a checkpoint may prune it at any time. So the dependent run keeps its own copy of the checkpoint
in `checkpoints/dependencies/`, made of hard links where possible. The manifest of each of the dependent run's
checkpoints lists these dependencies. This module does not import torch.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.checkpoint import folder
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import Manifest

FOLDER = "dependencies"
# A dependency's entry in a manifest has three keys. `name` is the name of the copy in FOLDER. `given` is the location
# that the user gave, and `source` is the checkpoint that this location resolved to at the time.
DependencyEntry = dict[str, Any]
KeptDependency = tuple[DependencyEntry, Path]  # An entry, and the path of the kept copy.

_pinned: list[KeptDependency] = []


def listed(content: Manifest) -> list[DependencyEntry]:
    """Return the dependencies that the manifest `content` lists.

    An entry whose name is not a hash is left out, because a name such as `../x` would lead out of the folder.
    """
    return [entry for entry in content.get(FOLDER, []) if re.fullmatch(r"[0-9a-f]+", entry["name"])]


def kept_beside(checkpoint: Path, content: Manifest) -> list[KeptDependency]:
    """Return the dependencies in the manifest `content` that have a copy beside `checkpoint`, with each copy's path."""
    paths = ((entry, checkpoint.parent / FOLDER / entry["name"]) for entry in listed(content))
    return [(entry, path) for entry, path in paths if path.exists()]


def pin(checkpoint: Path | None, content: Manifest | None) -> None:
    """Make `find` return the copies of the dependencies of `checkpoint`, whose manifest is `content`.

    A job that loads `checkpoint` then reads its LoRA base and teachers from those copies, even if the originals have
    changed or are gone. These *pinned* dependencies apply to the whole process, and replace any that were pinned
    before. If `checkpoint` is None, no dependency stays pinned.
    """
    _pinned[:] = kept_beside(checkpoint, content) if checkpoint and content else []


def find(location: str, among: list[KeptDependency] = _pinned) -> KeptDependency | None:
    """Return the dependency that was copied from `location`, or None if there is no such dependency.

    `among` lists the dependencies to search. It defaults to the dependencies that `pin` has set.
    """
    for entry, path in among:
        if _absolute(location) in (entry["given"], entry["source"]):
            return entry, path
    return None


def entry_for(content: Manifest, given: str, source: str) -> DependencyEntry:
    """Return the entry that records a dependency. The entry's `name` is a hash of the checkpoint's file checksums.

    Args:
        content: The manifest of the checkpoint that is depended on.
        given: The location that the user gave, which may be a run's folder.
        source: The checkpoint that `given` resolved to.
    """
    name = hashlib.sha256(json.dumps(content["files"], sort_keys=True).encode()).hexdigest()[:16]
    return {"name": name, "given": _absolute(given), "source": source}


def keep(entry: DependencyEntry, checkpoint: Path, checkpoints: Path) -> Path:
    """Link or copy a dependency, and its own dependencies, into a run's folder. Return the path of the copy.

    Args:
        entry: The dependency's entry, which names the copy.
        checkpoint: Where the dependency is now.
        checkpoints: The `checkpoints/` folder of the dependent run.
    """
    target = checkpoints / FOLDER / entry["name"]
    if not target.exists():
        for inner, path in kept_beside(checkpoint, manifest.read(checkpoint)):
            keep(inner, path, target.parent)
        folder.link_or_copy(checkpoint, target)
    return target


def walk(checkpoint: Path, content: Manifest) -> Iterator[tuple[Path, Manifest]]:
    """Yield the path and manifest of each direct or indirect dependency of `checkpoint`, whose manifest is `content`.

    If A depends on B, then B is yielded before A.
    """
    for _, path in kept_beside(checkpoint, content):
        inner = manifest.read(path)
        yield from walk(path, inner)
        yield path, inner


def _absolute(location: str) -> str:
    return location.rstrip("/") if "://" in location else os.path.abspath(location)
