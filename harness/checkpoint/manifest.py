"""manifest.json: what a checkpoint is, and the checksums that prove it whole. Does not import torch."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import credentials
from harness.errors import Refusal
from harness.pulse import heartbeat

NAME = "manifest.json"
FORMAT_VERSION = 2

Manifest = dict[str, Any]


class Damaged(Refusal):
    """A checkpoint that fails its checks."""

    @classmethod
    def at(cls, path: Path, problem: str) -> "Damaged":
        """The error for one file. `problem` completes a sentence that starts with its path."""
        return cls(f"the checkpoint is damaged: {path} {problem}.", "Name an earlier checkpoint, or use resume=auto.")


def encode(manifest: Manifest) -> bytes:
    """The file's content, with the format version and its own checksum."""
    content = credentials.scrubbed(json.loads(json.dumps({"format_version": FORMAT_VERSION, **manifest}, default=str)))
    return json.dumps({**content, "sha256": _own_checksum(content)}, indent=1).encode() + b"\n"


def read(folder: Path) -> Manifest:
    """A checkpoint's manifest, checked against its own checksum. The other files are not looked at."""
    try:
        return decode((folder / NAME).read_bytes(), folder)
    except OSError as error:
        raise Damaged.at(folder / NAME, f"cannot be read ({error.strerror})") from None


def decode(content: bytes, folder: Path) -> Manifest:
    """The same from the file's content."""
    path = folder / NAME
    try:
        manifest = json.loads(content.decode("utf-8-sig"))
        stated, version = manifest.pop("sha256"), manifest["format_version"]
    except (ValueError, KeyError, AttributeError, TypeError):
        raise Damaged.at(path, "is not a manifest") from None
    if stated != _own_checksum(manifest):
        raise Damaged.at(path, "does not match its checksum")
    if version > FORMAT_VERSION:
        raise Refusal(f"{folder} has format version {version}, newer than this release reads.", "Upgrade fsdp-harness.")
    return manifest


def verify(folder: Path, share: slice = slice(None), on_progress: Callable[[], None] = heartbeat) -> Manifest:
    """Read the manifest and check the files, or the share of them that falls to this rank."""
    manifest = read(folder)
    for name, stated in sorted(manifest["files"].items())[share]:
        path, digest = folder / name, hashlib.sha256()
        try:
            if path.stat().st_size != stated["bytes"]:
                raise Damaged.at(path, f"has {path.stat().st_size} bytes instead of {stated['bytes']}")
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
                    on_progress()
        except OSError as error:
            raise Damaged.at(path, f"cannot be read ({error.strerror})") from None
        if digest.hexdigest() != stated["sha256"]:
            raise Damaged.at(path, "does not match its checksum")
    return manifest


def _own_checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
