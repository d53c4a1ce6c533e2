"""The rule for which checkpoints a run may delete. This module does not import torch.

The same rule applies to the run's folder and to its mirror, the remote copy at the URL `checkpoint.mirror`.
"""

from collections.abc import Mapping
from typing import Any

from harness.checkpoint.format.manifest import Manifest


def removable(manifests: Mapping[int, Manifest], keep: int) -> list[int]:
    """Return the steps of the checkpoints that neither the present settings nor earlier settings keep.

    The present settings keep the best checkpoint, the checkpoints whose step is a multiple of `checkpoint.keep_every`,
    and the latest `keep` of the other checkpoints.

    The settings may have changed when the run was resumed. Each manifest records the settings of its time, and those
    earlier settings keep:

    - the checkpoints that were multiples of `checkpoint.keep_every` when they were saved, or at any time since;
    - the checkpoints that were the best by another metric, or on other data;
    - every checkpoint from before the latest change of `checkpoint.keep`, so that lowering `keep` deletes no checkpoint
      that already exists. Raising `keep` counts as a change too. Otherwise, going from 5 to 1 and back to 5 would
      delete the checkpoints that the first change spared.

    Args:
        manifests: The manifests of the run's checkpoints, by step.
        keep: The present value of `checkpoint.keep`.
    """
    steps = sorted(manifests, reverse=True)
    if not steps:
        return []
    newest = manifests[steps[0]]
    kept, kept_until = {newest["progress"]["best_step"]}, -1
    intervals = set()  # every `keep_every` that has been in force since the checkpoint of `step` was saved
    for step in steps:
        content = manifests[step]
        kept.update(content["progress"].get("former_bests", []))
        intervals.add(_settings(content).get("keep_every"))
        if any(every and step % every == 0 for every in intervals):
            kept.add(step)
        if _settings(content).get("keep", keep) != keep:
            kept_until = max(kept_until, step)
    return [step for step in steps if step > kept_until and step not in kept][keep:]


def _settings(content: Manifest) -> dict[str, Any]:
    return content.get("config", {}).get("checkpoint", {})
