"""The settings stored in a checkpoint, from which a later command or Trainer starts.

Stored settings can name code to run, so they are checked unless the checkpoint is *trusted*. A checkpoint is trusted if
this user saved it, or if the user has set `trust=true`; see `trust.py`. This module does not import torch.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness.checkpoint import folder, migrate, trust
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.remote import downloads, remote_storage
from harness.config import secrets
from harness.config.parse import leaves, matches
from harness.config.schema import Config
from harness.errors import Refusal


@dataclasses.dataclass(frozen=True)
class StoredSettings:
    """The manifest of a checkpoint whose settings a job starts from.

    Attributes:
        path: The checkpoint's path or URL.
        manifest: The checkpoint's manifest. The other files have not been verified yet.
        is_in_own_folder: Whether the checkpoint lies in the job's own folder or mirror, as opposed to another run's.
    """

    path: str
    manifest: Manifest
    is_in_own_folder: bool = False

    def sanitized(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return `settings`, one of the manifest's configs, with every setting filled in and safe to resolve.

        Only the keys of the schema are kept, so that a stored `hydra` section cannot steer Hydra.

        Raises:
            Refusal: The checkpoint is not trusted, and its settings use an OmegaConf resolver.
        """
        is_trusted = trust.is_trusted(self.manifest)
        values = migrate.explicit_settings(settings)
        values = {field.name: values[field.name] for field in dataclasses.fields(Config)}
        # Reset `resume`, `trust` and `data.allow_change`, which apply only to the command that gives them.
        values |= {"resume": None, "trust": False, "data": dict(values["data"])}
        values["data"].pop("allow_change", None)
        values = secrets.without_unreadable_variables(values, may_read=is_trusted)
        if not is_trusted:
            trust.require_no_resolvers(values, self.path)
        return values

    def dependents_of(self, keys: Collection[str]) -> dict[str, Any]:
        """Return the original text of each setting that was stored resolved, but that referred to one of `keys`.

        A path such as `${extra.folder}/images` is stored as an absolute path. If the user now gives `extra.folder`, the
        path must follow. A text that calls a resolver is never returned.
        """
        return {
            key: text
            for key, text in self.manifest.get("given", {}).get("expressions", {}).items()
            if not matches(key, [*keys]) and not re.search(r"\$\{(?![\w.]+\})", str(text))
            if any(f"${{{given}}}" in str(text) for given in keys)
        }

    def require_known(self, resolved: dict[str, Any], used: list[str], given: Collection[str]) -> None:
        """Refuse settings by which an untrusted checkpoint would run unknown code.

        Call this before any `_target_` in the settings is imported.

        Args:
            resolved: The job's resolved settings.
            used: Patterns for the keys of the settings that the job uses. Only those settings are checked.
            given: What the user has named in this command, as `named_in` returns it. Code that is named there may run.
        """
        if not trust.is_trusted(self.manifest):
            trust.require_known(resolved, self.path, given, used)

    def require_own_destinations(self, taken: dict[str, Any], asked_now: dict[str, Any]) -> None:
        """Refuse to send logs or checkpoints to a place that only an untrusted checkpoint names.

        Args:
            taken: The settings that the job would run with.
            asked_now: The settings that the job would have without the checkpoint.
        """
        asked = dict(leaves(asked_now))
        for key, value in leaves(taken):
            is_destination = matches(key, ["loggers", "checkpoint.mirror"]) and value is not None
            if is_destination and value != asked.get(key) and not trust.is_trusted(self.manifest):
                cause = f"{self.path} is not known to be yours, and its config would send your results by {key}."
                raise Refusal(cause, "Set that key yourself, to your own value or to null. Or add trust=true.")


def named_in(settings: Any) -> set[str]:
    """Return every string in `settings`, and every setting as NAME=VALUE, where NAME is the last part of its key.

    For example, `{"model": {"name": "gpt"}}` gives "gpt" and "name=gpt".

    The caller passes the settings that the user gives in this command. Code that the user names there may run even if
    the checkpoint is not trusted.
    """
    pairs = [(key.rpartition(".")[2], value) for key, value in leaves(settings)]
    return {f"{name}={value}" for name, value in pairs} | {value for _, value in pairs if isinstance(value, str)}


def find_for_resume(resume: str | None, run: Path | None, mirror: str | None, restarted: bool) -> StoredSettings | None:
    """Return the settings of the checkpoint from which a job would resume. Only manifests are read.

    This is a first look, to learn the job's config. The ranks later choose and verify the checkpoint themselves, in
    `run_folder.open_storage`.

    Args:
        resume: The value of the `resume` setting.
        run: The job's folder, if it has one.
        mirror: The URL of the run's remote copy, as in `checkpoint.mirror`. None means the mirror that the run has had
            so far, and "" means no mirror.
        restarted: Whether a launcher may have run this job before. The job's own checkpoints then take precedence over
            `resume`.

    Returns:
        None if there is no readable checkpoint. The job then starts afresh, or reports what is wrong.
    """
    if run and (resume == "auto" or restarted):
        newest = _newest_at(str(run))
        if mirror is None and newest and trust.is_trusted(newest.manifest):
            mirror = newest.manifest.get("config", {}).get("checkpoint", {}).get("mirror")
        found = [stored for stored in (newest, _newest_at(mirror) if mirror else None) if stored]
        if found:
            newest = max(found, key=lambda stored: stored.manifest["progress"]["step"])
            return dataclasses.replace(newest, is_in_own_folder=True)
    named = None if resume in (None, "auto") else _newest_at(str(resume))
    if named and run and Path(named.path).resolve().is_relative_to(run.resolve()):
        return dataclasses.replace(named, is_in_own_folder=True)
    return named


def _newest_at(location: str) -> StoredSettings | None:
    """Return the newest checkpoint with a readable manifest at a path or a URL, or None."""
    with contextlib.suppress(Refusal):
        if remote_storage.is_url(location):
            return StoredSettings(*downloads.manifest_at(location, "latest"))
        path, content = folder.first_intact(folder.candidates(Path(location)), manifest.read, lambda _: None)
        return StoredSettings(str(path), content)
    return None
