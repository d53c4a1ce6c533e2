"""Which checkpoints a run may delete. Its folder and its mirror follow this one rule. Does not import torch."""

from collections.abc import Mapping

from harness.checkpoint.manifest import Manifest


def removable(manifests: Mapping[int, Manifest], keep: int) -> list[int]:
    """Of the checkpoints with these steps, those that neither the present settings nor earlier ones have kept.

    The present ones keep the best and the latest `keep` others. Each manifest tells of the earlier ones: its own
    `keep`, under which all that is older was kept too, and the steps that were best by other measures. Any
    other `keep` counts, and not only a higher one, so that raising it does not end what an earlier lowering protects.
    """
    steps = sorted(manifests, reverse=True)
    if not steps:
        return []
    kept = {manifests[steps[0]]["progress"]["best_step"]}
    kept.update(step for it in manifests.values() for step in it["progress"].get("former_bests", []))
    keeps = {step: it.get("config", {}).get("checkpoint", {}).get("keep", keep) for step, it in manifests.items()}
    kept_until = max((step for step in steps if keeps[step] != keep), default=-1)
    return [step for step in steps if step > kept_until and step not in kept][keep:]
