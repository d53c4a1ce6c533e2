"""Choosing, downloading and verifying a checkpoint on all ranks together, so that they reach the same result."""

import socket
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.checkpoint import folder as folders
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from harness.checkpoint.remote import downloads, remote_storage
from harness.checkpoint.remote.downloads import FetchedCheckpoint
from harness.distributed.world import World
from harness.errors import Refusal, listing


def verify(path: Path, world: World) -> Manifest:
    """Collective. Verify the checkpoint at `path`, and return its manifest. The ranks of `world` share the work.

    Raises:
        DamagedCheckpoint: Some rank has found damage. The error is raised on every rank.
    """
    damage = None
    try:
        content = manifest.verify(path, slice(world.rank, None, world.size))
    except DamagedCheckpoint as error:
        damage = error
    for reported in world.gather(damage):
        if reported:
            raise reported
    return content


def choose(
    location: str | Path, which: str, world: World, warn: Callable[[str], None], to_resume: bool = False
) -> tuple[Path, Manifest]:
    """Collective. Return the local path and the manifest of the checkpoint that the user means, after verifying it.

    Args:
        location: The path or URL of a checkpoint or a run. Each machine downloads a URL's checkpoint once.
        which: "latest" or "best", among the checkpoints of a run.
        world: The job's ranks.
        warn: Shows a warning to the user.
        to_resume: Whether training will continue from the checkpoint. If so, a damaged checkpoint is skipped in favour
            of an earlier one, since training repeats the lost steps. Otherwise a damaged checkpoint is an error.

    Raises:
        Refusal: There is no such checkpoint, or it is damaged.
    """
    if remote_storage.is_url(location):
        download = partial(downloads.fetch_checkpoint, str(location), which, warn, to_resume)
        location, which = fetch_to_all_machines(download, world).path, "latest"
    check = partial(verify, world=world)
    if to_resume and which == "latest":
        return folders.first_intact(world.broadcast_from_main(lambda: folders.candidates(Path(location))), check, warn)
    return folders.choose(Path(location), which, check)


def fetch_to_all_machines(download: Callable[[], FetchedCheckpoint], world: World) -> FetchedCheckpoint:
    """Collective. Download one checkpoint to every machine of `world`, and return this machine's copy.

    Rank 0 calls `download`, which chooses the checkpoint. The first rank of each other machine then downloads exactly
    that checkpoint, even if a newer one has appeared meanwhile.
    """
    copy = world.broadcast_from_main(download)
    if world.local_rank == 0 and not world.is_main:
        copy = downloads.fetch_weights(copy.url)
    return world.gather(copy)[world.rank - world.local_rank]


def require_shared(folder: Path, world: World) -> None:
    """Collective. Refuse a `folder` that is not writable, or that is not shared by all machines of `world`."""
    marker = folder / world.broadcast_from_main(lambda: _create_marker(folder))
    world.checked_barrier("check the checkpoint folder")
    reports = world.gather(None if marker.exists() else f"{world.rank} on {socket.gethostname()}")
    if world.is_main:
        marker.unlink()
    world.checked_barrier("check the checkpoint folder")
    if any(reports):
        raise Refusal(
            f"{folder} is not shared: rank {listing(filter(None, reports))} cannot see what rank 0 wrote there.",
            "Set hydra.run.dir to a file system that all machines mount.",
        )


def _create_marker(folder: Path) -> str:
    """Create an empty file with a unique name in `folder`, for the other ranks to look for. Return the name."""
    name = f".shared-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    except OSError as error:
        raise Refusal(f"cannot write checkpoints to {folder}: {error.strerror}.", "Choose another folder.") from None
    return name
