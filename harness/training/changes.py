"""What a change of data or settings means for a run that goes on: whether it may, and whether its scores compare."""

from collections.abc import Collection
from typing import Any

from harness.checkpoint.manifest import Manifest
from harness.config.parse import matches
from harness.errors import Refusal

Fingerprints = dict[str, dict[str, Any]]

ALLOW = "If that is meant, add data.allow_change=true."
# Where data lies says nothing about its content, which its fingerprint tells.
_PLACES = ["*root", "*path", "*_weights"]
_OF_ALL_SCORES = ["task", "data.collate", "trainer.max_val_samples", "trainer.ema_decay"]
_OF_ALL_DATA = ["seed", "trainer.max_train_samples", "trainer.max_val_samples"]


def changed_data(stored: Manifest, present: Fingerprints) -> dict[str, str]:
    """By its name, a sentence on each dataset that is not what it was when the checkpoint was written."""
    lines = {}
    for name, now in present.items():
        if (then := stored.get("data", {}).get(name, now)) != now:
            counts = [it["samples"] for it in (then, now)]
            is_resized = None not in counts and counts[0] != counts[1]
            how = f"it had {counts[0]:,} samples, and has {counts[1]:,}" if is_resized else "its content differs"
            effect = "its metrics do not compare with the earlier ones"
            if not name.startswith(("val", "test")):
                effect = "until its epoch ends, samples may repeat or be missed" if is_resized else ""
            lines[name] = (
                f"the data of data.{name} has changed since the checkpoint: {'; '.join(filter(None, [how, effect]))}"
            )
    return lines


def require_named(stored: Manifest, present: Fingerprints, changed_keys: Collection[str]) -> None:
    """Refuse changed data, unless a setting that it follows has changed too."""
    for name, line in changed_data(stored, present).items():
        is_stream = present[name]["samples"] is None  # each rank may have its own, and rank 0's stands for all
        own = ["data.train"] if name.startswith("sources.") else [f"data.{name}"]
        own += ["data.val"] if name.startswith("val_sets.") else []  # a mixture's validation sets
        if not any(matches(key, [*own, *_OF_ALL_DATA, *["ranks"] * is_stream]) for key in changed_keys):
            raise Refusal(f"{line}.", ALLOW)


def why_incomparable(
    stored: Manifest, present: Fingerprints, changed_keys: Collection[str], sets: Collection[str]
) -> list[str]:
    """The settings and the data by which the monitored score now differs from the checkpoint's.

    `sets` names the validation sets that the score comes from, by their keys under `data`.
    """
    is_of_mixture = any(name not in _own_sets(stored) for name in sets)
    watched = [*_OF_ALL_SCORES, *(f"data.{name}" for name in sets), *["data.val"] * is_of_mixture]
    keys = [key for key in changed_keys if matches(key, watched) and not matches(key, _PLACES)]
    return keys + [f"the data of data.{name}" for name in changed_data(stored, present) if name in sets]


def _own_sets(stored: Manifest) -> list[str]:
    return ["val", *(f"val_sets.{name}" for name in stored.get("config", {}).get("data", {}).get("val_sets") or {})]
