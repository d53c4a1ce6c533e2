"""Decides whether a resumed run may continue on changed data, and whether its earlier scores are still comparable.

A dataset's *fingerprint* is its sample count and a digest of its content. The sample count of a streamed dataset is
None. A checkpoint's manifest stores each fingerprint under the dataset's key in the config's `data` section.
"""

from collections.abc import Collection
from typing import Any

from harness.checkpoint.format.manifest import Manifest
from harness.config.parse import matches
from harness.errors import Refusal

Fingerprints = dict[str, dict[str, Any]]

ALLOW_CHANGE_CURE = "If that is meant, add data.allow_change=true."
# These settings only locate files, so they change no score. If the files' content changes, the fingerprint shows it.
_LOCATIONS = ["data.*root", "data.*path", "task.teacher_weights"]
_AFFECT_ALL_SCORES = ["task", "data.collate", "trainer.max_val_samples", "trainer.ema_decay", "trainer.ema_warmup"]


def changed_data(stored: Manifest, present: Fingerprints) -> dict[str, str]:
    """Return a message for each dataset that has changed, keyed by the dataset's name.

    `present` has the datasets' fingerprints now, and `stored` is the manifest with the earlier ones.
    """
    messages = {}
    for name, now in present.items():
        then = stored.get("data", {}).get(name, now)
        if all(then[key] == now[key] for key in then.keys() & now.keys()):
            continue
        old, new = then["samples"], now["samples"]
        is_resized = None not in (old, new) and old != new
        change = f"it had {old:,} samples, and has {new:,}" if is_resized else "its content differs"
        if name.startswith(("val", "test")):
            change += "; its metrics do not compare with the earlier ones"
        elif is_resized:
            change += "; until the present epoch ends, samples may repeat or be missed"
        messages[name] = f"the data of data.{name} has changed since the checkpoint: {change}"
    return messages


def require_explained(stored: Manifest, present: Fingerprints, changed_keys: Collection[str]) -> None:
    """Refuse a dataset that has changed, unless the user has changed a setting that explains the change.

    Args:
        stored: The manifest of the checkpoint that the run resumes from.
        present: The datasets' fingerprints now.
        changed_keys: The dotted keys of the settings that differ from the checkpoint's.
    """
    for name, message in changed_data(stored, present).items():
        causes = ["seed", "data.train" if name.startswith("sources.") else f"data.{name}"]
        if name.startswith("val_sets."):  # `data.val` builds the validation sets of a mixture.
            causes.append("data.val")
        # A stream's fingerprint is taken from rank 0's first samples. Which samples those are can change with the
        # number of ranks, and with the limit on samples.
        if present[name]["samples"] is None:
            causes += ["ranks", "trainer.max_val_samples" if name.startswith("val") else "trainer.max_train_samples"]
        if not any(matches(key, causes) for key in changed_keys):
            raise Refusal(f"{message}.", ALLOW_CHANGE_CURE)


def why_incomparable(
    stored: Manifest, present: Fingerprints, changed_keys: Collection[str], sets: Collection[str]
) -> list[str]:
    """Return the changed settings and datasets that make the monitored score incomparable with the checkpoint's.

    Args:
        stored: The manifest of the checkpoint that the run resumes from.
        present: The datasets' fingerprints now.
        changed_keys: The dotted keys of the settings that differ from the checkpoint's.
        sets: The validation sets that the score comes from, by their keys under `data`.
    """
    watched = [*_AFFECT_ALL_SCORES, *(f"data.{name}" for name in sets)]
    configured = stored.get("config", {}).get("data", {}).get("val_sets") or {}
    if set(sets) - {f"val_sets.{name}" for name in configured}:
        watched.append("data.val")  # `data.val` builds every validation set that `data.val_sets` does not list.
    keys = [key for key in changed_keys if matches(key, watched) and not matches(key, _LOCATIONS)]
    return keys + [f"the data of data.{name}" for name in changed_data(stored, present) if name in sets]
