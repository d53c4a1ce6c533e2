"""Checks on checkpoints that all ranks make together."""

import socket
import uuid
from pathlib import Path

from harness.checkpoint import manifest
from harness.checkpoint.manifest import Damaged, Manifest
from harness.distributed.world import World
from harness.errors import Refusal, listing


def verify(path: Path, world: World) -> Manifest:
    """Collective. Check a checkpoint, each rank a share of the files. All ranks reach the same verdict."""
    result: Manifest | Damaged
    try:
        result = manifest.verify(path, slice(world.rank, None, world.size))
    except Damaged as error:
        result = error
    for problem in world.gather(result if isinstance(result, Damaged) else None):
        if problem is not None:
            raise problem
    assert not isinstance(result, Damaged)
    return result


def require_shared(folder: Path, world: World) -> None:
    """Collective. Refuse a folder that is not writable, or not the same one on every machine."""
    marker = folder / world.broadcast_from_main(lambda: _mark(folder))
    world.checked_barrier("check the checkpoint folder")
    blind = [who for who in world.gather(not marker.exists() and f"{world.rank} on {socket.gethostname()}") if who]
    if world.is_main:
        marker.unlink()
    world.checked_barrier("check the checkpoint folder")
    if blind:
        raise Refusal(
            f"{folder} is not shared: rank {listing(blind)} cannot see what rank 0 wrote there.",
            "Set hydra.run.dir to a file system that all machines mount.",
        )


def _mark(folder: Path) -> str:
    """Leave a new, empty file in the folder, and return its name."""
    name = f".shared-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    except OSError as error:
        raise Refusal(f"cannot write checkpoints to {folder}: {error.strerror}.", "Choose another folder.") from None
    return name
