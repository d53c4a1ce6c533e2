"""The thread on rank 0 that updates the run's mirror, which is the remote copy at the URL `checkpoint.mirror`.

The thread has no queue. It compares the manifests in the run's folder with those in the mirror, and uploads or removes
one checkpoint at a time. So a retry, a restart and a run that went back to an earlier step need no special cases.
"""

import shutil
import threading
import time
from pathlib import Path
from typing import Any

from harness.checkpoint import folder, retention
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import DamagedCheckpoint, Manifest
from harness.checkpoint.remote.mirror import Mirror
from harness.checkpoint.remote.remote_storage import UploadedCheckpoint, describe_error
from harness.errors import Refusal
from harness.liveness import heartbeat

_LONGEST_PAUSE_S = 60.0  # The pause between failed tries doubles up to this length.
_LAST_TRIES = 3  # Once the run has ended, the upload is given up after this many more failures.
_PATIENCE_S = 120.0  # Once the run has ended, the upload is also given up if no bytes move for this long.
_STAGING = ".uploading"  # The folder in `checkpoints/` that holds links to the checkpoint being uploaded.


class Uploader:
    """Copies a run's checkpoints to its mirror, in the background. No method is collective.

    A failed upload is reported and tried again. It never ends the run.

    Args:
        mirror: The mirror, which `mirror_startup.check_and_mark` has checked.
        keep: The value of `checkpoint.keep`.

    Attributes:
        pruning: The lock that a caller must hold while it removes local checkpoints.
    """

    def __init__(self, mirror: Mirror, keep: int) -> None:
        self._mirror = mirror
        self._storage = mirror.storage
        self._storage.on_progress = self._note_progress
        self._staging = mirror.checkpoints / _STAGING
        self._keep = keep
        self.pruning = threading.Lock()
        self._thread_lock = threading.Lock()  # Keeps the thread from ending just as more work is requested.
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()  # Ends the pause after a failure.
        self._is_behind = False  # Whether the thread has to compare the folder with the mirror again.
        self._outcome: dict[str, Any] | None = None  # The cached result of `finish`. `request_upload` clears it.
        self._failures = 0
        self._error = ""
        self._moved_at = time.monotonic()  # When bytes last moved, or a try last failed.
        self._mirrored_step: int | None = None  # The step of the newest checkpoint in the mirror.
        self._sent: dict[str, int] = {}  # The size of each history file at its last upload.
        self._damaged: list[Manifest] = []  # The local checkpoints that failed their verification.

    def request_upload(self) -> None:
        """Start bringing the mirror up to date, in the background. Any thread may call this."""
        with self._thread_lock:
            self._is_behind, self._outcome = True, None
            self._wake.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
                self._thread.start()

    def finish(self) -> dict[str, Any]:
        """Wait for the uploads, unless they keep failing or make no progress. Return summary.json's `mirror` entry."""
        if self._outcome is None:
            self.request_upload()  # Metrics may have been logged since the last checkpoint, such as the test set's.
            self._outcome = self._wait()
        return self._outcome

    def _wait(self) -> dict[str, Any]:
        max_failures = self._failures + _LAST_TRIES
        self._note_progress()
        while self._thread is not None and self._failures < max_failures:
            idle_s = time.monotonic() - self._moved_at
            if idle_s > _PATIENCE_S:
                self._error = f"no byte has moved for {_PATIENCE_S:g} s"
                break
            if idle_s > 2:
                self._wake.set()
            heartbeat()
            time.sleep(0.02)
        newest = max(folder.by_step(self._mirror.checkpoints), default=None)
        is_done = self._thread is None  # Read this before `_mirrored_step`, which is final once the thread has ended.
        outcome = {"url": self._mirror.url, "step": self._mirrored_step}
        if is_done and newest == outcome["step"]:
            return outcome
        self._mirror.warn(
            f"{self._mirror.url} is NOT up to date: {self._error}. The checkpoint of step {newest} is in "
            f"{self._mirror.checkpoints}; the same command with resume=auto uploads it."
        )
        return outcome | {"error": self._error}

    def wait_briefly(self) -> None:
        """Give a running upload a few seconds to finish. This is called when the job is failing."""
        if (thread := self._thread) is not None:
            thread.join(3)

    def _note_progress(self) -> None:
        """Note that bytes have moved. This sends no heartbeat, since an upload must not hide a rank that hangs."""
        self._moved_at = time.monotonic()

    def _work(self) -> None:
        """Run the thread: upload until the mirror is up to date, and retry after each failure."""
        failures_in_a_row = 0
        while True:
            with self._thread_lock:
                if not self._is_behind:
                    self._thread = None
                    return
                self._is_behind = False
            try:
                while self._upload_next():
                    pass
                if failures_in_a_row:
                    self._mirror.warn(f"{self._mirror.url} is up to date again, after {failures_in_a_row} failed tries")
                failures_in_a_row = 0
            except Exception as error:
                self._error = error.cause.rstrip(".") if isinstance(error, Refusal) else describe_error(error)
                self._is_behind = True
                self._failures += 1
                failures_in_a_row += 1
                if failures_in_a_row == 1 or failures_in_a_row % 10 == 0:
                    self._mirror.warn(f"an upload to {self._mirror.url} failed, and will be tried again: {self._error}")
                self._note_progress()
                self._wake.clear()
                self._wake.wait(min(_LONGEST_PAUSE_S, 0.5 * 2 ** min(failures_in_a_row, 10)))
            finally:
                shutil.rmtree(self._staging, ignore_errors=True)

    def _upload_next(self) -> bool:
        """Prune the mirror, and upload one checkpoint that it lacks. Return whether there may be more to do."""
        listed = self._storage.listed()
        self._mirror.require_same_run(listed)  # Another job may have started on the same empty mirror meanwhile.
        self._mirror.require_no_foreign_folders(listed)
        with self.pruning:
            newest = next(iter(self._uploadable().values()), None)
        if newest is None:
            return False
        listed = self._prune(listed, newest)
        mirrored = [uploaded.manifest for uploaded in listed]
        with self.pruning:
            local = self._uploadable()
            newest_now = next(iter(local.values()), newest)
            missing = [path for path in local if local[path] not in mirrored]
            if missing:
                # Upload the best checkpoint first, because the newest manifest refers to it.
                best_step = newest_now["progress"]["best_step"]
                path = next((path for path in missing if local[path]["progress"]["step"] == best_step), missing[0])
                shutil.rmtree(self._staging, ignore_errors=True)
                folder.adopt(path, self._staging)  # These hard links let the upload survive a local pruning.
        if not missing:
            self._storage.upload_history(self._mirror.run, self._sent)
            return newest_now != newest
        try:
            content = manifest.verify(self._staging / path.name, on_progress=self._note_progress)
        except DamagedCheckpoint as error:
            self._error = error.cause.replace(f"/{_STAGING}", "").rstrip(".")
            self._mirror.warn(f"{self._error}. It is not uploaded.")
            self._damaged.append(local[path])
            return True
        self._mirror.mark()
        # Upload the history first, so that it is never older than a checkpoint in the mirror.
        self._storage.upload_history(self._mirror.run, self._sent)
        self._storage.upload_dependencies(path, content)
        self._storage.upload(self._staging / path.name, content, listed)
        return True

    def _uploadable(self) -> dict[Path, Manifest]:
        """Return the manifests of the local checkpoints that are not known to be damaged, by path, newest first."""
        local = folder.manifests(self._mirror.checkpoints)
        return {path: content for path, content in local.items() if content not in self._damaged}

    def _prune(self, listed: list[UploadedCheckpoint], newest: Manifest) -> list[UploadedCheckpoint]:
        """Remove the `listed` checkpoints that the mirror need not keep, and return the others.

        A complete checkpoint is deleted only once enough newer checkpoints have been uploaded. A damaged checkpoint, or
        one that the run abandoned by going back to an earlier step, is renamed and not deleted. `newest` is the
        manifest of the newest local checkpoint.
        """
        # The mirror may have later steps than the run's folder, if the run has gone back to an earlier step. Those
        # later checkpoints are renamed to `superseded-*` once the newest local checkpoint has been uploaded. But they
        # keep their names if a local checkpoint is damaged, because the mirror may then hold the only intact copy of
        # that checkpoint.
        has_arrived = any(uploaded.manifest == newest for uploaded in listed) and not self._damaged
        latest_copies: dict[int, UploadedCheckpoint] = {}
        remaining = list(listed)
        for uploaded in listed:
            if has_arrived and uploaded.manifest and uploaded.step > newest["progress"]["step"]:
                self._storage.remove(uploaded, keep_as=f"superseded-{int(time.time())}-{uploaded.name}")
                remaining.remove(uploaded)
            elif uploaded.manifest:
                latest_copies.setdefault(uploaded.step, uploaded)
        manifests = {step: uploaded.manifest for step, uploaded in latest_copies.items()}
        # A manifest's `former_bests` lists the steps that were the best before the run changed its metric or its data,
        # and those checkpoints are kept. The mirror's manifests may predate the last such change, so the steps that the
        # newest local manifest lists are kept too.
        removable = set(retention.removable(manifests, self._keep)) - {*newest["progress"].get("former_bests", [])}
        # The mirror keeps every checkpoint that still exists locally, since a removed copy would be uploaded again.
        local = folder.manifests(self._mirror.checkpoints).values()
        kept = [latest_copies[step] for step in manifests if step not in removable or manifests[step] in local]
        for uploaded in remaining:
            if uploaded not in kept:
                keep_as = f"damaged-{int(time.time())}-{uploaded.name}" if uploaded.is_damaged else None
                self._storage.remove(uploaded, keep_as)
        kept = [self._storage.drop_copy_number(uploaded) for uploaded in kept]
        self._mirrored_step = max((uploaded.step for uploaded in kept), default=None)
        return kept
