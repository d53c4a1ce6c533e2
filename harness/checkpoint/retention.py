"""The rule for which checkpoints a run may delete, in its folder and in its mirror. Does not import torch."""

from collections.abc import Mapping

from harness.checkpoint.format.manifest import Manifest


def removable(manifests: Mapping[int, Manifest], keep: int) -> list[int]:
    """Return the steps of the checkpoints that neither the present settings nor earlier settings keep.

    The present settings keep the best checkpoint and the latest `keep` others. Earlier settings keep:

    - the checkpoints that were the best by another metric, or on other data;
    - every checkpoint up to the last one that was saved under another value of `checkpoint.keep`, whether higher or
      lower. Otherwise, changing `keep` from 5 to 1 and back to 5 would delete checkpoints that the first change spared.

    Args:
        manifests: The manifests of the run's checkpoints, by step.
        keep: The present value of `checkpoint.keep`.
    """
    steps = sorted(manifests, reverse=True)
    if not steps:
        return []
    bests = {manifests[steps[0]]["progress"]["best_step"]}
    kept_until = -1
    for step, content in manifests.items():
        bests.update(content["progress"].get("former_bests", []))
        if content.get("config", {}).get("checkpoint", {}).get("keep", keep) != keep:
            kept_until = max(kept_until, step)
    return [step for step in steps if step > kept_until and step not in bests][keep:]
