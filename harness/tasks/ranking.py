"""Metrics of how well scores rank the positive samples. They need all samples at once."""

import math

import torch
from torch import Tensor


def auroc(scores: Tensor, is_positive: Tensor) -> float:
    """The area under the ROC curve, in which a tie counts as half right. NaN unless both kinds of sample occur."""
    positives, negatives = _by_score(scores, is_positive)
    pairs = positives.sum() * negatives.sum()
    return float((negatives * (positives.cumsum(0) - positives / 2)).sum() / pairs)


def average_precision(scores: Tensor, is_positive: Tensor) -> float:
    """The precision at each threshold, weighted by the recall that it adds. NaN if no sample is positive."""
    positives, negatives = _by_score(scores, is_positive)
    precision = positives.cumsum(0) / (positives + negatives).cumsum(0)
    return float((precision * positives).sum() / positives.sum())


def macro_mean(values: list[float]) -> float:
    """The mean over the classes for which a metric is defined."""
    defined = [value for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


def _by_score(scores: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """How many positive and negative samples have each distinct score, from the highest down."""
    _, places, counts = (-scores.double()).unique(return_inverse=True, return_counts=True)
    positives = torch.zeros(len(counts), dtype=torch.float64).index_add_(0, places, is_positive.double())
    return (positives, counts - positives) if not scores.isnan().any() else (positives * math.nan,) * 2
