"""Metrics of how well scores rank the positive samples above the negative ones. They need all samples at once."""

import math
from collections.abc import Iterable

from torch import Tensor


def auroc(scores: Tensor, is_positive: Tensor) -> float:
    """Return the area under the ROC curve of `scores` for the labels `is_positive`. A tie counts as half right.

    The result is NaN unless both positive and negative samples occur.
    """
    positives, negatives = _counts_by_score(scores, is_positive)
    pairs = positives.sum() * negatives.sum()
    return float((negatives * (positives.cumsum(0) - positives / 2)).sum() / pairs)


def average_precision(scores: Tensor, is_positive: Tensor) -> float:
    """Return the average precision of `scores` for the labels `is_positive`, or NaN if no sample is positive.

    The average is over the precision at each threshold, weighted by the recall that the threshold adds.
    """
    positives, negatives = _counts_by_score(scores, is_positive)
    precision = positives.cumsum(0) / (positives + negatives).cumsum(0)
    return float((precision * positives).sum() / positives.sum())


def macro_mean(values: Iterable[float]) -> float:
    """Return the mean of a metric's per-class `values`, leaving out the classes for which it is NaN."""
    defined = [value for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


def _counts_by_score(scores: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return how many positive and how many negative samples have each distinct score, from the highest score down.

    If any score is NaN, the counts are NaN too, which makes the metric NaN.
    """
    _, groups, counts = (-scores.double()).unique(return_inverse=True, return_counts=True)
    positives = groups.bincount(is_positive.double())
    if scores.isnan().any():
        positives *= math.nan
    return positives, counts - positives
