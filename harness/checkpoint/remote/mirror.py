"""A run's mirror, and the checks that the mirror belongs to that run.

The mirror is a copy of the run's checkpoints and history at the URL `checkpoint.mirror`. `mirror_startup` uses a
`Mirror` before training, and the `Uploader` uses it during training.
"""

from collections.abc import Callable
from pathlib import Path

from harness.checkpoint import folder
from harness.checkpoint.remote.remote_storage import RemoteStorage, UploadedCheckpoint
from harness.errors import Refusal

_MARKER = ".mirror"


class Mirror:
    """A run's folder and its copy at a URL. Only rank 0 has a `Mirror`, so no method is collective.

    Args:
        url: An fsspec URL.
        run: The run's folder.
        warn: Shows a warning to the user.

    Raises:
        Refusal: The URL is malformed, or lies inside the run's folder.
    """

    def __init__(self, url: str, run: Path, warn: Callable[[str], None]) -> None:
        self.storage = RemoteStorage(url)
        self.url = self.storage.url
        self.run = run
        self.checkpoints = run / "checkpoints"
        self.warn = warn
        if self.storage.is_local and Path(self.storage.root).resolve().is_relative_to(run.resolve()):
            raise Refusal(f"checkpoint.mirror is {url}, in the run's own folder.", "Name a place that outlives it.")
        # The ids of the runs whose checkpoints the mirror may hold: this run, and the earlier runs that it continues.
        self.run_ids: set[str | None] = set()
        self.is_unreachable = False  # Whether listing the mirror failed when the job started.
        self._is_marked = False

    def accept_run_ids(self, published: list[UploadedCheckpoint]) -> None:
        """Record that this run continues the runs that wrote the `published` checkpoints.

        From now on, `require_same_run` accepts the checkpoints of those runs.
        """
        self.run_ids |= {uploaded.manifest.get("run_id") for uploaded in published}

    def require_same_run(self, listed: list[UploadedCheckpoint]) -> None:
        """Refuse the mirror if another run wrote any complete checkpoint among `listed`."""
        self.run_ids |= {content.get("run_id") for content in folder.manifests(self.checkpoints, "*step-*").values()}
        if any(uploaded.manifest and uploaded.manifest.get("run_id") not in self.run_ids for uploaded in listed):
            alternative = "" if folder.manifests(self.checkpoints) else ", or add resume=auto to go on from it"
            raise Refusal(
                f"{self.url} holds another run's checkpoints.", f"Set another checkpoint.mirror{alternative}."
            )

    def require_no_foreign_folders(self, listed: list[UploadedCheckpoint]) -> None:
        """Refuse the mirror if a folder among `listed` may be another program's checkpoint.

        The uploader takes any folder without a manifest for an unfinished upload, and deletes it. That is safe only if
        the mirror has the marker file, which shows that the harness has written to this URL before.
        """
        unfinished = [uploaded for uploaded in listed if not (uploaded.manifest or uploaded.is_damaged)]
        if unfinished and not self._is_marked and _MARKER not in self.storage.files_in():
            raise Refusal(f"{unfinished[0]} is not the harness's.", "Set another checkpoint.mirror.")

    def mark(self) -> None:
        """Write the marker file, which shows that the harness has written to this URL."""
        if not self._is_marked:
            self.storage.write(_MARKER, b"A copy of a run's checkpoints, by fsdp-harness.\n")
            self._is_marked = True
