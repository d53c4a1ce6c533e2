"""What rank 0 does with the run's mirror before training.

The mirror is the copy of the run's checkpoints and metrics history at the URL `checkpoint.mirror`. Rank 0 downloads the
mirror's newest checkpoint if the run's folder is behind, and checks that the run may upload to the mirror.
"""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

from harness.checkpoint import folder, history_files
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from harness.checkpoint.remote import downloads, remote_storage
from harness.checkpoint.remote.mirror import Mirror
from harness.checkpoint.remote.remote_storage import UploadedCheckpoint
from harness.errors import Refusal


def download_newer(mirror: Mirror) -> None:
    """Download the newest intact checkpoint of `mirror` into the run's folder, if it is newer than the local ones.

    Raises:
        Refusal: The mirror belongs to another run. Or there is nothing to resume from: the run's folder has no
            checkpoint, and the mirror is unreachable or has only damaged ones.
    """
    local = folder.manifests(mirror.checkpoints)
    listed = _list_if_reachable(mirror)
    if not listed:
        return
    published = [uploaded for uploaded in listed if uploaded.manifest]
    if local:
        mirror.require_same_run(published[:1])
    mirror.accept_run_ids(published)
    local_step = _newest_intact_step(list(local))
    for uploaded in listed:
        if uploaded.is_damaged and uploaded.step > local_step:
            cause = f"{uploaded} is damaged: its manifest is invalid, or a file is missing or truncated."
            if not (published or local):
                raise Refusal(cause, "No other checkpoint exists. To start afresh, set another checkpoint.mirror.")
            mirror.warn(cause)
    # The run abandoned these checkpoints when it went back to an earlier step, so they are not downloaded again.
    superseded = folder.manifests(mirror.checkpoints, "superseded-*").values()
    newer = [uploaded for uploaded in published if uploaded.step > local_step and uploaded.manifest not in superseded]
    if not newer:
        return
    try:
        with mirror.storage.errors_as_refusals():
            download = partial(mirror.storage.download, checkpoints=mirror.checkpoints)
            chosen, _ = folder.first_intact(newer, download, mirror.warn)
            downloads.fetch_best_and_history(mirror.storage, chosen, published, mirror.run, mirror.warn)
    except DamagedCheckpoint:
        if not local:  # A run that has local checkpoints can resume from those instead.
            raise


def check_and_mark(mirror: Mirror, resumed: Manifest | None, resume: str | None) -> None:
    """Check that this run may upload to its mirror, and write the harness's marker file there.

    Args:
        mirror: The run's mirror.
        resumed: The manifest of the checkpoint that the run resumes from, if there is one.
        resume: The value of the `resume` setting.

    Raises:
        Refusal: The mirror cannot be used, or belongs to another run.
    """
    if mirror.is_unreachable or (listed := _list_if_reachable(mirror)) is None:
        return
    published = [uploaded for uploaded in listed if uploaded.manifest]
    if resumed and published and published[0].step <= resumed["progress"]["step"]:
        # Accept the checkpoints of the run that is resumed, so that a run can move to a new folder and keep its mirror.
        mirror.run_ids.add(resumed.get("run_id"))
    if remote_storage.split_url(resume or "")[0] != mirror.url:
        mirror.require_same_run(published[:1])
    mirror.accept_run_ids(published)
    with mirror.storage.errors_as_refusals():
        mirror.require_no_foreign_folders(listed)
        if not published:
            _keep_orphaned_history(mirror, is_resumed=resumed is not None)
        try:
            mirror.mark()
        except (FileNotFoundError, PermissionError, NotADirectoryError):
            raise  # There is no such bucket, or no right to write.
        except Exception as error:  # Any other error may be temporary, so the run goes on.
            mirror.warn(f"cannot write to {mirror.url} at present: {remote_storage.describe_error(error)}")


def _keep_orphaned_history(mirror: Mirror, is_resumed: bool) -> None:
    """Save the metrics history of a mirror that has no checkpoint, since this run's uploads would overwrite it.

    The mirror's history is appended to the `superseded-*` files in the run's folder. But if this run starts afresh and
    the history shows that the mirror once had checkpoints, the mirror is refused instead.
    """
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        mirror.storage.download_history(copy)
        if not is_resumed and history_files.records_a_checkpoint(copy):
            raise Refusal(
                f"{mirror.url} holds the history of a run, but none of its checkpoints.",
                "Restore those checkpoints to go on, or set another checkpoint.mirror.",
            )
        for file in (history_files.SUPERSEDED_METRICS, history_files.SUPERSEDED_EVENTS, history_files.METRICS):
            mirrored = history_files.read(copy, file)
            if mirrored not in history_files.read(mirror.run, file):
                history_files.set_aside(mirror.run, file, mirrored)


def _list_if_reachable(mirror: Mirror) -> list[UploadedCheckpoint] | None:
    """Return the mirror's checkpoints, or None if it is unreachable and the run has local checkpoints to resume from.

    Without local checkpoints an unreachable mirror is refused, because starting afresh might lose days of training.
    """
    try:
        with mirror.storage.errors_as_refusals():
            return mirror.storage.listed()
    except Refusal as error:
        if not folder.manifests(mirror.checkpoints):
            raise
        mirror.warn(f"{error.cause} The run goes on from its own folder.")
    mirror.is_unreachable = True
    return None


def _newest_intact_step(checkpoints: list[Path]) -> int:
    """Return the step of the first intact one among `checkpoints`, or -1 if none is intact."""
    for path in checkpoints:
        with contextlib.suppress(DamagedCheckpoint):
            return manifest.verify(path)["progress"]["step"]
    return -1
