"""`checkpoint.mirror`: a thread of rank 0 that keeps a copy of the run's checkpoints at a URL."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint import downloads, folder, manifest, remote, retention
from harness.checkpoint.manifest import Damaged, Manifest
from harness.checkpoint.remote import Remote, Uploaded
from harness.errors import Refusal
from harness.pulse import heartbeat

_LONGEST_PAUSE_S = 60.0  # between tries, while the run goes on
_LAST_TRIES = 3  # once it has ended
_PATIENCE_S = 120.0  # for an upload that moves no bytes, once it has ended
_MARKER = ".mirror"
_STAGING = ".uploading"


class Mirror:
    """Not collective. Whatever goes wrong with an upload is reported and tried again; it never ends the run."""

    def __init__(self, url: str, run: Path, keep: int, warn: Callable[[str], None]) -> None:
        self._storage = Remote(url, self._note_progress)
        self.url, self._run, self._keep, self._warn = self._storage.url, run, keep, warn
        self._checkpoints = run / "checkpoints"
        if self._storage.is_local and Path(self._storage.root).resolve().is_relative_to(run.resolve()):
            raise Refusal(f"checkpoint.mirror is {url}, in the run's own folder.", "Name a place that outlives it.")
        self.pruning = threading.Lock()  # held by whoever removes local checkpoints
        self._wake, self._state = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_behind = self._is_unreachable = self._is_marked = False
        self._run_ids: set[str | None] = set()  # of this run, and of those that it has branched from
        self._outcome: dict[str, Any] | None = None  # of `finish`, until there is more to upload
        self._failures, self._error, self._moved_at = 0, "", time.monotonic()
        self._step: int | None = None  # of the newest checkpoint there
        self._sent: dict[str, int] = {}
        self._damaged: list[Manifest] = []

    def bring_newer(self) -> None:
        """Before a resume: download its newest sound checkpoint, if the run's folder has none as new."""
        local = self._local()
        if (there := self._listed_at_start()) is None:
            return
        published = [it for it in there if it.manifest]
        if local:
            self._require_ours(published[:1])
        self._adopt_ids(published)
        step = next((it["progress"]["step"] for path, it in local.items() if _is_sound(path)), -1) if there else -1
        for damaged in (it for it in there if it.is_damaged and it.step > step):
            cause = (
                f"{self._storage.url_of(damaged)} is damaged: its manifest is unsound, or a file is missing or short."
            )
            if not (published or local):
                raise Refusal(cause, "It has no other. To start afresh, set another checkpoint.mirror.")
            self._warn(cause)
        set_aside = self._local("superseded-*").values()
        if newer := [it for it in published if it.step > step and it.manifest not in set_aside]:
            with self._storage.refusing(), contextlib.suppress(*([Damaged] if local else [])):
                chosen = downloads.first_sound(self._storage, newer, self._checkpoints, self._warn)
                downloads.bring_rest(self._storage, chosen, published, self._run, self._warn)

    def claim(self, resumed: Manifest | None, source: str | None) -> None:
        """Refuse a mirror that cannot be used, or is another run's. `source` is what `resume` names."""
        if self._is_unreachable or (there := self._listed_at_start()) is None:
            return
        published = [it for it in there if it.manifest]
        if resumed and published and published[0].step <= resumed["progress"]["step"]:
            self._run_ids.add(resumed.get("run_id"))  # another folder's run goes on in this one
        if remote.split_url(source or "")[0] != self.url:
            self._require_ours(published[:1])
        self._adopt_ids(published)  # earlier branches of the same run
        with self._storage.refusing():
            self._require_no_strangers(there)
            try:
                self._mark()
            except (FileNotFoundError, PermissionError, NotADirectoryError):  # no such bucket, or no right to write
                raise
            except Exception as error:
                self._warn(f"cannot write to {self.url} at present: {remote.problem(error)}")

    def catch_up(self) -> None:
        """Have the folder's checkpoints copied, in the background. Any thread may call it."""
        with self._state:
            self._is_behind, self._outcome = True, None
            self._wake.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
                self._thread.start()

    def finish(self) -> dict[str, Any]:
        """Wait for the uploads, unless they keep failing or stand still. Returns the entry for summary.json."""
        self._outcome = self._outcome or self._wait()
        return self._outcome

    def _wait(self) -> dict[str, Any]:
        enough, self._moved_at = self._failures + _LAST_TRIES, time.monotonic()
        while self._thread is not None and self._failures < enough:
            if time.monotonic() - self._moved_at > _PATIENCE_S:
                self._error = f"no byte has moved for {_PATIENCE_S:g} s"
                break
            if time.monotonic() - self._moved_at > 2:
                self._wake.set()  # cuts a long pause short
            heartbeat()
            time.sleep(0.02)
        if (newest := next(iter(folder.by_step(self._checkpoints)), None)) == self._step and self._thread is None:
            return {"url": self.url, "step": self._step}
        self._warn(
            f"{self.url} is NOT up to date: {self._error}. The checkpoint of step {newest} is in {self._checkpoints}; "
            "the same command with resume=auto uploads it."
        )
        return {"url": self.url, "step": self._step, "error": self._error}

    def linger(self) -> None:
        """Give an upload under way a moment to finish, when the job is failing."""
        if (thread := self._thread) is not None:
            thread.join(3)

    def _note_progress(self) -> None:
        self._moved_at = time.monotonic()
        if self._thread is None:
            heartbeat()  # a download at the start. An upload must not hide a rank that hangs.

    def _work(self) -> None:
        in_a_row = 0
        while True:
            with self._state:
                if not self._is_behind:
                    self._thread = None
                    return
                self._is_behind = False
            try:
                while self._copy_one():
                    pass
                if in_a_row:
                    self._warn(f"{self.url} is up to date again, after {in_a_row} failed tries")
                in_a_row = 0
            except Exception as error:
                self._error = error.cause.rstrip(".") if isinstance(error, Refusal) else remote.problem(error)
                in_a_row, self._failures, self._is_behind = in_a_row + 1, self._failures + 1, True
                if in_a_row == 1 or in_a_row % 10 == 0:
                    self._warn(f"an upload to {self.url} failed, and will be tried again: {self._error}")
                self._moved_at = time.monotonic()
                self._wake.clear()
                self._wake.wait(min(_LONGEST_PAUSE_S, 0.5 * 2 ** min(in_a_row, 10)))
            finally:
                shutil.rmtree(self._checkpoints / _STAGING, ignore_errors=True)

    def _copy_one(self) -> bool:
        """Prune there, and upload the checkpoint that is missed most. Returns whether there was one."""
        there = self._storage.listed()
        self._require_ours(there)  # each time, as another job may have started on the same empty mirror
        self._require_no_strangers(there)
        with self.pruning:
            newest = next((it for it in self._local().values() if it not in self._damaged), None)
        if newest is None:
            return False
        there = self._prune(there, newest)
        with self.pruning:
            local = {path: it for path, it in self._local().items() if it not in self._damaged}
            missing = [path for path, it in local.items() if it not in (other.manifest for other in there)]
            if not missing:
                return next(iter(local.values()), newest) != newest
            best_step = next(iter(local.values()))["progress"]["best_step"]
            # The best goes first, so that the newest never names one that is not there.
            path = next((it for it in missing if local[it]["progress"]["step"] == best_step), missing[0])
            shutil.rmtree(staging := self._checkpoints / _STAGING, ignore_errors=True)
            folder.adopt(path, staging)  # links, which outlive the local pruning
        try:
            content = manifest.verify(staging / path.name, on_progress=self._note_progress)
        except Damaged as error:
            self._error = error.cause.replace(f"/{_STAGING}", "").rstrip(".")
            self._warn(f"{self._error}. It is not uploaded.")
            self._damaged.append(local[path])
            return True
        self._mark()
        self._storage.upload_records(self._run, self._sent)  # first, so that they are never behind a checkpoint
        self._storage.upload_dependencies(path, content)
        self._storage.upload(staging / path.name, content, there)
        return True

    def _prune(self, there: list[Uploaded], newest: Manifest) -> list[Uploaded]:
        """A whole checkpoint goes only where `keep` newer ones stay. Returns those that are left."""
        whole = [it for it in there if it.manifest]
        if newest in (it.manifest for it in whole) and not self._damaged:  # the run has gone back on any later ones
            for later in (it for it in whole if it.step > newest["progress"]["step"]):
                self._storage.remove(later, keep_as=f"superseded-{int(time.time())}-{later.name}")
            whole = [it for it in whole if it.step <= newest["progress"]["step"]]
            there = [it for it in there if it in whole or not it.manifest]
        latest = [it for at, it in enumerate(whole) if it.step not in (other.step for other in whole[:at])]
        # What is there may be older than the run's last change of settings, so the newest local one has a say too.
        manifests = {it.step: it.manifest or {} for it in latest}
        removable = set(retention.removable(manifests, self._keep)) - {*newest["progress"].get("former_bests", [])}
        own = list(self._local().values())  # these would only be uploaded again
        kept = [it for it in latest if it.step not in removable or it.manifest in own]
        for other in (it for it in there if it not in kept):
            self._storage.remove(
                other, keep_as=f"damaged-{int(time.time())}-{other.name}" if other.is_damaged else None
            )
        kept = list(map(self._storage.give_plain_name, kept))
        self._step = max((it.step for it in kept), default=None)
        return kept

    def _local(self, pattern: str = "step-*") -> dict[Path, Manifest]:
        """The manifests of the run's own folder that can be read, newest first."""
        found = {}
        for path in sorted(self._checkpoints.glob(pattern), key=lambda it: (len(it.name), it.name), reverse=True):
            with contextlib.suppress(Damaged):
                found[path] = manifest.read(path)
        return found

    def _listed_at_start(self) -> list[Uploaded] | None:
        """None if it cannot be reached, and the run has checkpoints of its own. Starting afresh might lose days."""
        try:
            with self._storage.refusing():
                return self._storage.listed()
        except Refusal as error:
            if not self._local():
                raise
            self._warn(f"{error.cause} The run goes on from its own folder.")
        self._is_unreachable = True
        return None

    def _adopt_ids(self, published: list[Uploaded]) -> None:
        self._run_ids |= {it.manifest.get("run_id") for it in published if it.manifest}

    def _require_ours(self, published: list[Uploaded]) -> None:
        self._run_ids |= {it.get("run_id") for it in self._local("*step-*").values()}
        if any(it.manifest and it.manifest.get("run_id") not in self._run_ids for it in published):
            cure = "Set another checkpoint.mirror" + (
                "." if self._local() else ", or add resume=auto to go on from it."
            )
            raise Refusal(f"{self.url} holds another run's checkpoints.", cure)

    def _require_no_strangers(self, there: list[Uploaded]) -> None:
        """A folder with no manifest is cleared away as unfinished, which is safe only where we have written."""
        unfinished = [it for it in there if not (it.manifest or it.is_damaged)]
        if unfinished and not self._is_marked and _MARKER not in self._storage.files_in():
            raise Refusal(
                f"{self._storage.url_of(unfinished[0])} is not the harness's.", "Set another checkpoint.mirror."
            )

    def _mark(self) -> None:
        if not self._is_marked:
            self._storage.write(_MARKER, b"A copy of a run's checkpoints, by fsdp-harness.\n")
            self._is_marked = True


def _is_sound(path: Path) -> bool:
    try:
        return bool(manifest.verify(path))
    except Damaged:
        return False
