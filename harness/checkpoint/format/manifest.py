"""A checkpoint's manifest.json, which describes the run and has the checksums of the checkpoint's other files.

docs/checkpoints.md lists its keys. This module does not import torch.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import credentials
from harness.checkpoint import migrate
from harness.errors import Refusal
from harness.liveness import heartbeat

NAME = "manifest.json"
FORMAT_VERSION = 2

Manifest = dict[str, Any]


class DamagedCheckpoint(Refusal):
    """A file of a checkpoint is missing, unreadable, or does not match its checksum."""

    @classmethod
    def at(cls, path: Path, problem: str) -> "DamagedCheckpoint":
        """Return the error for the file at `path`. `problem` completes a sentence that starts with the path."""
        return cls(f"the checkpoint is damaged: {path} {problem}.", "Name an earlier checkpoint, or use resume=auto.")


def encode(manifest: Manifest) -> bytes:
    """Return the bytes of manifest.json for `manifest`.

    Secrets are removed. The format version and a checksum of the manifest itself are added.
    """
    content = credentials.redact_values(
        json.loads(json.dumps({"format_version": FORMAT_VERSION, **manifest}, default=str))
    )
    return json.dumps({**content, "sha256": _own_checksum(content)}, indent=1).encode() + b"\n"


def read(folder: Path) -> Manifest:
    """Return the manifest of the checkpoint in `folder`, without looking at the other files.

    Raises:
        DamagedCheckpoint: The manifest cannot be read, or does not match its own checksum.
    """
    try:
        return decode((folder / NAME).read_bytes(), folder)
    except OSError as error:
        raise DamagedCheckpoint.at(folder / NAME, f"cannot be read ({error.strerror})") from None


def decode(content: bytes, folder: Path) -> Manifest:
    """Parse `content`, the bytes of a manifest.json, and return the manifest.

    An earlier release's manifest is converted to this release's form. `folder` is used only in error messages.

    Raises:
        DamagedCheckpoint: The content is not a manifest, or does not match its own checksum.
        Refusal: A later release wrote the manifest, in a newer format.
    """
    path = folder / NAME
    try:
        manifest = json.loads(content.decode("utf-8-sig"))
        stated, version = manifest.pop("sha256"), manifest["format_version"]
    except (ValueError, KeyError, AttributeError, TypeError):
        raise DamagedCheckpoint.at(path, "is not a manifest") from None
    if stated != _own_checksum(manifest):
        raise DamagedCheckpoint.at(path, "does not match its checksum")
    if version > FORMAT_VERSION:
        raise Refusal(f"{folder} has format version {version}, newer than this release reads.", "Upgrade fsdp-harness.")
    return migrate.upgrade(manifest)


def verify(folder: Path, part: slice = slice(None), on_progress: Callable[[], None] = heartbeat) -> Manifest:
    """Check the sizes and checksums of a checkpoint's files, and return its manifest.

    Args:
        folder: The checkpoint.
        part: The slice of the sorted file names to check. Ranks divide up the work by passing different slices.
        on_progress: Called after each block that is read.

    Raises:
        DamagedCheckpoint: The manifest or one of those files fails its check.
    """
    manifest = read(folder)
    for name, stated in sorted(manifest["files"].items())[part]:
        path, digest = folder / name, hashlib.sha256()
        try:
            if path.stat().st_size != stated["bytes"]:
                raise DamagedCheckpoint.at(path, f"has {path.stat().st_size} bytes instead of {stated['bytes']}")
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
                    on_progress()
        except OSError as error:
            raise DamagedCheckpoint.at(path, f"cannot be read ({error.strerror})") from None
        if digest.hexdigest() != stated["sha256"]:
            raise DamagedCheckpoint.at(path, "does not match its checksum")
    return manifest


def _own_checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
