"""Decides whether the monitored metric is better when it is higher or when it is lower."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# A metric is minimised if its name contains one of these substrings, or has one of the words below as a whole word.
_MINIMISED_SUBSTRINGS = "loss|perplexity|error|mae|mse"
_MINIMISED_WORDS = {
    *("wer", "cer", "ter", "mer", "wil", "der", "eer", "err", "fpr", "fnr", "far", "frr"),
    *("nll", "ppl", "bpc", "bpb", "bpd", "bits", "entropy", "ce", "xent", "kl", "kld", "divergence", "brier", "ece"),
    *("fid", "kid", "fvd", "fad", "lpips", "mape", "smape", "rmsd", "rmsle", "msle", "mase", "l1", "l2", "crps"),
    *("epe", "ade", "fde", "mpjpe", "absrel", "distance", "dist", "chamfer", "hausdorff", "hd95", "regret", "cost"),
}


class Direction(NamedTuple):
    """A metric's `mode`, "min" or "max", and the `reason` for that mode, which is printed when the run starts."""

    mode: str
    reason: str


def direction_of(metric: str, configured: str, declared: Mapping[str, bool]) -> Direction:
    """Return a metric's direction: as configured, or else as the task declares, or else as its name suggests.

    Args:
        metric: The metric's name, without `val/` and without the name of its validation set.
        configured: `trainer.monitor_mode`, which is "min", "max" or "auto".
        declared: Whether higher is better, by metric name, as the task declares.
    """
    if configured != "auto":
        return Direction(configured, "as trainer.monitor_mode says")
    if metric in declared:
        return Direction("max" if declared[metric] else "min", "as the task says")
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()  # splits camel case into words
    is_minimised = re.search(_MINIMISED_SUBSTRINGS, name) or _MINIMISED_WORDS & set(re.split(r"[\W_]+", name))
    return Direction("min" if is_minimised else "max", "guessed from its name; trainer.monitor_mode sets it")
