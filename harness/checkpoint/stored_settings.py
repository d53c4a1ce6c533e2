"""The settings in a checkpoint, as a later command or Trainer takes them over. Does not import torch."""

import contextlib
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness.checkpoint import downloads, folder, manifest, remote, trust
from harness.checkpoint.manifest import Manifest
from harness.config import secrets
from harness.config.parse import completed, leaves, matches
from harness.config.schema import Config
from harness.errors import Refusal


@dataclasses.dataclass(frozen=True)
class Stored:
    """A checkpoint's manifest, and where it is."""

    path: str
    manifest: Manifest
    is_in_own_folder: bool = False  # the job goes on in the folder of the run that wrote it, or in that run's mirror

    def usable(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Some of the manifest's settings, complete and safe to resolve. Keys that Hydra would obey are left out."""
        values, is_trusted = completed(settings, Config), trust.is_trusted(self.manifest)
        values = {field.name: values[field.name] for field in dataclasses.fields(Config)}
        values |= {"resume": None, "trust": False, "data": dict(values["data"])}
        values["data"].pop("allow_change", None)
        values = secrets.without_unreadable_variables(values, may_read=is_trusted)
        if not is_trusted:
            trust.require_no_resolvers(values, self.path)
        return values

    def require_fit_for_use(self, resolved: dict[str, Any], used: list[str], given: Collection[str]) -> None:
        """Call before anything in the `used` settings is imported. `given` is as `named_in` has it."""
        secrets.require_present(resolved, used)
        if not trust.is_trusted(self.manifest):
            trust.require_known({key: it for key, it in leaves(resolved) if matches(key, used)}, self.path, given)


def named_in(settings: Any) -> set[str]:
    """What the user asks for by giving these settings now, and so needs no trust: each text, and each NAME=VALUE."""
    pairs = [(key.rpartition(".")[2], value) for key, value in leaves(settings)]
    return {f"{name}={value}" for name, value in pairs} | {value for _, value in pairs if isinstance(value, str)}


def to_resume(resume: str | None, run: Path | None, mirror: str | None, restarted: bool) -> Stored | None:
    """The newest checkpoint from which a job with these settings would go on. Only its manifest is read.

    None if there is none that can be read; the job itself then starts afresh, or says what is wrong.
    """
    if run and (resume == "auto" or restarted):
        own = [it for it in (_newest(str(run)), _newest(mirror) if mirror else None) if it]
        if own:
            return dataclasses.replace(max(own, key=lambda it: it.manifest["progress"]["step"]), is_in_own_folder=True)
    if resume in (None, "auto") or (found := _newest(str(resume))) is None:
        return None
    is_own = run is not None and Path(found.path).resolve().is_relative_to(run.resolve())
    return dataclasses.replace(found, is_in_own_folder=is_own)


def _newest(location: str) -> Stored | None:
    with contextlib.suppress(Refusal):
        if remote.is_url(location):
            return Stored(*downloads.manifest_at(location, "latest"))
        path, content = folder.first_sound(folder.candidates(Path(location)), manifest.read, lambda _: None)
        return Stored(str(path), content)
    return None
