"""Decides whether the monitored metric is better when it is higher or when it is lower."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# A metric is minimised if its name contains one of these substrings.
_MINIMISED_SUBSTRINGS = "loss|perplexity|error"
# Any other metric is maximised if the last word of its name is such a score. `mae_knn_accuracy` is an example.
_SCORE = r"(acc|accuracy|m?iou|dice|auroc|auc|f1|recall|precision)\d*"
# The remaining metrics are minimised if a word of the name is a form of mse or mae, or is one of these words. The word
# may be followed by a number, as in `fid50k` or `mse2d`.
_MINIMISED_WORDS = {
    *("wer", "cer", "ter", "mer", "wil", "der", "eer", "err", "fpr", "fnr", "far", "frr"),
    *("nll", "ppl", "bpc", "bpb", "bpd", "bits", "entropy", "ce", "xent", "kl", "kld", "divergence", "brier", "ece"),
    *("fid", "kid", "fvd", "fad", "lpips", "mape", "smape", "rmsd", "rmsle", "msle", "mase", "l1", "l2", "crps"),
    *("epe", "ade", "fde", "mpjpe", "absrel", "distance", "dist", "chamfer", "hausdorff", "hd95", "regret", "cost"),
    *("sfid", "cmmd", "mmd", "niqe", "brisque", "assd", "asd", "nme", "silog", "sqrel", "cfid", "fdd"),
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
    words = re.split(r"[\W_]+", re.sub(r"(abs|sq)[\W_]rel", r"\1rel", name))
    has_minimised_word = any(map(_is_minimised, words)) and not re.fullmatch(_SCORE, words[-1])
    is_minimised = re.search(_MINIMISED_SUBSTRINGS, name) or has_minimised_word
    return Direction("min" if is_minimised else "max", "guessed from its name; trainer.monitor_mode sets it")


def _is_minimised(word: str) -> bool:
    stem = re.sub(r"\d+[kd]?$", "", word)
    return word in _MINIMISED_WORDS or stem in _MINIMISED_WORDS or bool(re.search("^r?mse|mse$|mae$", stem))
