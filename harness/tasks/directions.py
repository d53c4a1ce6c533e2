"""Whether a metric is better when higher or when lower."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_LOWER_PARTS = "loss|perplexity|error|mae|mse"  # anywhere in a name
_LOWER_WORDS = {
    *("wer", "cer", "ter", "mer", "wil", "der", "eer", "err", "fpr", "fnr", "far", "frr"),
    *("nll", "ppl", "bpc", "bpb", "bpd", "bits", "entropy", "ce", "xent", "kl", "kld", "divergence", "brier", "ece"),
    *("fid", "kid", "fvd", "fad", "lpips", "mape", "smape", "rmsd", "rmsle", "msle", "mase", "l1", "l2", "crps"),
    *("epe", "ade", "fde", "mpjpe", "absrel", "distance", "dist", "chamfer", "hausdorff", "hd95", "regret", "cost"),
}


class Direction(NamedTuple):
    """`mode` is min or max, and `reason` says how that is known."""

    mode: str
    reason: str


def direction_of(metric: str, configured: str, declared: Mapping[str, bool]) -> Direction:
    """`metric` is without `val/` and its set's name, and `configured` is `trainer.monitor_mode`."""
    if configured != "auto":
        return Direction(configured, "as trainer.monitor_mode says")
    if metric in declared:
        return Direction("max" if declared[metric] else "min", "as the task says")
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()
    is_lower = re.search(_LOWER_PARTS, spaced) or not _LOWER_WORDS.isdisjoint(re.split(r"[\W_]+", spaced))
    return Direction("min" if is_lower else "max", "guessed from its name; trainer.monitor_mode sets it")
