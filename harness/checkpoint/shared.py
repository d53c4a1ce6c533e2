"""Checks on checkpoints that all ranks make together."""

import socket
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.checkpoint import downloads, manifest, remote
from harness.checkpoint import folder as folders
from harness.checkpoint.downloads import Fetched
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


def choose(
    location: str | Path, which: str, world: World, warn: Callable[[str], None], to_resume: bool = False
) -> tuple[Path, Manifest]:
    """Collective. The verified checkpoint that a user means by a path or a URL. Each machine downloads a URL's once.

    Only `to_resume` a run may an earlier checkpoint stand in for a damaged one, as the resume makes up for the steps.
    """
    if remote.is_url(location):
        first = partial(downloads.checkpoint, str(location), which, warn, to_resume)
        location, which = fetched(first, world).path, "latest"
    check = partial(verify, world=world)
    if to_resume and which == "latest":
        return folders.first_sound(world.broadcast_from_main(lambda: folders.candidates(Path(location))), check, warn)
    return folders.choose(Path(location), which, check)


def fetched(download: Callable[[], Fetched], world: World) -> Fetched:
    """Collective. Rank 0 chooses and downloads. Then the first rank of each other machine fetches just the same."""
    first = world.broadcast_from_main(download)
    own = downloads.weights(first.url) if world.local_rank == 0 and not world.is_main else first
    return world.gather(own)[world.rank - world.local_rank]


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
