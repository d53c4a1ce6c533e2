"""`checkpoint.mirror`: a thread of rank 0 that keeps a copy of the run's checkpoints at a URL."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint import downloads, folder, manifest, remote
from harness.checkpoint.manifest import Damaged, Manifest
from harness.checkpoint.remote import Remote, Uploaded
from harness.errors import Refusal
from harness.pulse import heartbeat

_LONGEST_PAUSE_S = 60.0  # between tries, while the run goes on
_LAST_TRIES = 3  # once it has ended
_PATIENCE_S = 120.0  # for an upload that moves no bytes, once it has ended
_STAGING = ".uploading"


class Mirror:
    """Not collective. Whatever goes wrong with an upload is reported and tried again; it never ends the run."""

    def __init__(self, url: str, run: Path, keep: int, warn: Callable[[str], None]) -> None:
        self._storage = Remote(url, self._note_progress)
        self.url, self._run, self._keep, self._warn = self._storage.url, run, keep, warn
        self._checkpoints = run / "checkpoints"
        self.pruning = threading.Lock()  # held by whoever removes local checkpoints
        self._wake, self._state = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_behind = self._is_known_as_ours = False
        self._failures, self._error, self._moved_at = 0, "", time.monotonic()
        self._step: int | None = None  # of the newest checkpoint there
        self._sent: dict[str, int] = {}
        self._damaged: list[Manifest] = []

    def bring_newer(self) -> None:
        """Before a resume: download its newest sound checkpoint, if the run's folder has none as new."""
        local = self._local()
        try:
            with self._storage.refusing():
                published = self._storage.published()
        except Refusal as error:
            if not local:  # starting afresh might throw away days of training
                raise
            self._warn(f"{error.cause} The run goes on from its own folder.")
            return
        if local:
            self._require_ours(published)
        set_aside = self._local("superseded-*")
        newer = [it for it in published if it.manifest not in set_aside.values()]
        if newer and local:
            sound = (it for it in local if _is_sound(it))
            step = next((local[it]["progress"]["step"] for it in sound), -1)
            newer = [it for it in newer if it.step > step]
        if newer:
            with self._storage.refusing(), contextlib.suppress(*([Damaged] if local else [])):
                chosen = downloads.first_sound(self._storage, newer, self._checkpoints, self._warn)
                downloads.bring_rest(self._storage, chosen, published, self._run, self._warn)
        self._is_known_as_ours = True

    def claim(self, resumed: Manifest | None, source: str | None) -> None:
        """Refuse a mirror that cannot be used, or is another run's. `source` is what `resume` names."""
        if self._local() and not self._is_known_as_ours:
            if source != "auto":  # for which `bring_newer` has just failed to reach it
                try:
                    published = self._storage.published()
                except Exception:  # it is asked again before the first upload
                    return
                self._require_ours(published)
            return
        with self._storage.refusing():
            published = [] if self._is_known_as_ours else self._storage.published()
            newest = published[0].manifest if published else None
            continues = newest and resumed and newest.get("run_id") == resumed.get("run_id")
            continues = continues and published[0].step <= resumed["progress"]["step"]  # type: ignore[index]
            if not (continues or remote.split_url(source or "")[0] == self.url):
                self._require_ours(published)
            self._is_known_as_ours = True
            try:
                self._storage.write(".mirror", b"A copy of a run's checkpoints, by fsdp-harness.\n")
            except (FileNotFoundError, PermissionError, NotADirectoryError):  # no such bucket, or no right to write
                raise
            except Exception as error:
                self._warn(f"cannot write to {self.url} at present: {remote.problem(error)}")

    def catch_up(self) -> None:
        """Have the folder's checkpoints copied, in the background. Any thread may call it."""
        with self._state:
            self._is_behind = True
            self._wake.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
                self._thread.start()

    def finish(self, patience_s: float = _PATIENCE_S) -> dict[str, Any]:
        """Wait for the uploads, unless they keep failing or stand still. Returns the entry for summary.json."""
        enough, self._moved_at = self._failures + _LAST_TRIES, time.monotonic()
        while self._thread is not None and self._failures < enough:
            if time.monotonic() - self._moved_at > patience_s:
                self._error = f"no byte has moved for {patience_s:g} s"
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
        if not self._is_known_as_ours:
            self._require_ours([it for it in there if it.manifest])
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
        self._storage.upload_records(self._run, self._sent)  # first, so that they are never behind a checkpoint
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
        best = remote.best_for(latest[0].manifest or {}, latest) if latest else None
        kept = [it for it in latest if it is not best][: self._keep] + ([best] if best else [])
        own = list(self._local().values())  # these would only be uploaded again
        kept += [it for it in latest if it not in kept and it.manifest in own]
        for other in (it for it in there if it not in kept):
            self._storage.remove(other)
        self._step = max((it.step for it in kept), default=None)
        return kept

    def _local(self, pattern: str = "step-*") -> dict[Path, Manifest]:
        """The manifests of the run's own folder that can be read, newest first."""
        found = {}
        for path in sorted(self._checkpoints.glob(pattern), key=lambda it: (len(it.name), it.name), reverse=True):
            with contextlib.suppress(Damaged):
                found[path] = manifest.read(path)
        return found

    def _is_ours(self, published: list[Uploaded]) -> bool:
        known = {it.get("run_id") for it in self._local("*step-*").values()}
        return not published or (published[0].manifest or {}).get("run_id") in known

    def _require_ours(self, published: list[Uploaded]) -> None:
        if not self._is_ours(published):
            cure = "Set another checkpoint.mirror" + (
                "." if self._local() else ", or add resume=auto to go on from it."
            )
            raise Refusal(f"{self.url} holds another run's checkpoints.", cure)
        self._is_known_as_ours = True


def _is_sound(path: Path) -> bool:
    try:
        return bool(manifest.verify(path))
    except Damaged:
        return False
