"""The question behind the checks of losses and metrics: do the parts of a batch add up to the whole batch?

Ranks and micro-batches divide a batch, and the harness adds up the values of the parts. The result is right only for
values that are sums over the samples. A value is tested by computing it on a few samples at once, and on three uneven
parts of them.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.diagnostics.trial import Trial
from harness.tasks.accumulator import PER_SAMPLE

Values = dict[str, Tensor]  # sums over a batch; or, under a name that starts with "each/", a row for each sample
Measure = Callable[[list[list[Any]], int], list[Values]]  # maps batches of samples, and a seed, to each batch's values
_Split = tuple[Values, list[Values]]  # the values of a whole batch, and of each of its parts

# Relative tolerances.
_FP32_TOLERANCE = 1e-3
_HALF_SUM_TOLERANCE = 0.2
_HALF_ROW_TOLERANCE = 0.05
# With these settings, the t-test for random values raises a false alarm about once in 10,000 runs.
_DRAWS = 12
_STANDARD_ERRORS = 6
# Random code can give the same value twice by chance. So code counts as deterministic only if this many further runs
# agree with its first. The runs are made only when a job is about to be refused.
REPEATS = 16


def not_adding_up(
    trial: Trial, measure: Measure, sets: list[list[Any]], floor: float = 1e-5
) -> tuple[dict[str, str], set[str]]:
    """Collective. Find the values whose parts do not add up to the whole batch's value.

    Code that draws random numbers gives differences by chance. For such code, a value is reported only if the sum of
    its parts is consistently too high, or consistently too low, over many seeds.

    Args:
        trial: The trial that `measure` runs in.
        measure: Computes the values.
        sets: The batches of samples to try.
        floor: Differences are measured relative to a value's size, or to `floor` if the value is smaller.

    Returns:
        Two items. The first maps the name of each value that does not add up to a phrase that describes the difference.
        The second has the names of the values that were always zero, for which the check proves nothing.
    """
    splits = [_measure_split(measure, samples, seed) for seed, samples in enumerate(sets)]
    differing = defaultdict(list)  # for each name, the numbers of the sets in which it differs
    for number, (whole, parts) in enumerate(splits):
        for name in whole:
            if _gap(name, whole, parts, floor) > _tolerance(name, trial):
                differing[name].append(number)
    # In half precision, rounding depends on the batch's shape and may flip an argmax. So a value must then differ on
    # two sets of samples to become a suspect.
    needed = 1 if trial.is_exact else min(2, len(sets))
    suspects = {name: numbers[0] for name, numbers in differing.items() if len(numbers) >= needed}
    repeats = (is_deterministic(trial, measure, sets[number], number) for number in set(suspects.values()))
    if suspects and (trial.drew_random_numbers or not all(repeats)):
        splits += [_measure_split(measure, sets[seed % len(sets)], seed) for seed in range(len(sets), _DRAWS)]
        suspects = {name: number for name, number in suspects.items() if _is_biased(name, splits, trial)}
    names = {name for whole, _ in splits for name in whole}
    nonzero = {name for whole, _ in splits for name in whole if whole[name].any()}
    return {name: _describe(name, *splits[number]) for name, number in suspects.items()}, names - nonzero


def plain_means(trial: Trial, measure: Measure, sets: list[list[Any]]) -> list[str]:
    """Collective. Return the names of the values from `measure` that are a mean over independent samples.

    On each of the `sets`, such a value equals the weighted mean of its parts' values, within the tolerance of the
    `trial`, and does not equal their sum. A set on which the value is a whole number is ignored, since a count of hits
    can equal that mean by chance.
    """
    verdicts = defaultdict(list)
    for seed, samples in enumerate(sets):
        whole, parts = _measure_split(measure, samples, seed)
        weights = [len(part) / len(samples) for part in _uneven_parts(samples)]
        for name, value in whole.items():
            if not name.startswith(PER_SAMPLE) and value.frac().any():
                weighted = [{name: part[name] * weights[at]} for at, part in enumerate(parts) if name in part]
                verdicts[name].append(_gap(name, whole, weighted) <= _tolerance(name, trial) < _gap(name, whole, parts))
    return [name for name, is_mean in verdicts.items() if all(is_mean)]


def is_deterministic(trial: Trial, measure: Measure, samples: list[Any], seed: int) -> bool:
    """Collective. Return whether `measure` gives the same values in every run on `samples`.

    The first run uses `seed`. The later runs use other seeds, and take the samples in reverse order. Their values must
    agree with the first run's within a fifth of the usual tolerance for the precision of the `trial`.

    If the values differ, the code draws random numbers or pairs samples up. A single difference between a batch and its
    parts then means nothing.
    """
    (first,) = measure([samples], seed)
    for repeat in range(REPEATS):
        (later,) = measure([samples[::-1]], seed + _DRAWS + repeat)
        later = {name: value.flip(0) if name.startswith(PER_SAMPLE) else value for name, value in later.items()}
        if any(_gap(name, first, [later]) > _tolerance(name, trial) / 5 for name in first):
            return False
    return True


def differ(trial: Trial, first: Values, second: Values) -> bool:
    """Return whether `first` and `second`, results for the same samples, differ by more than rounding.

    The tolerance depends on the precision of the `trial`.
    """
    return any(_gap(name, first, [second]) > _tolerance(name, trial) for name in first)


def _measure_split(measure: Measure, samples: list[Any], seed: int) -> _Split:
    return measure([samples], seed)[0], measure(_uneven_parts(samples), seed)


def _uneven_parts(samples: list[Any]) -> list[list[Any]]:
    """Cut the samples into up to three parts of different sizes. Equal parts would hide a wrong weighting of means."""
    second_cut = max(2, len(samples) // 3)
    return [part for part in (samples[:1], samples[1:second_cut], samples[second_cut:]) if part]


def _tolerance(name: str, trial: Trial) -> float:
    if trial.is_exact:
        return _FP32_TOLERANCE
    return _HALF_ROW_TOLERANCE if name.startswith(PER_SAMPLE) else _HALF_SUM_TOLERANCE


def _joined(name: str, parts: list[Values]) -> Tensor | None:
    """Return the parts' values added up, or their rows concatenated. Return None if they do not fit together."""
    pieces = [part[name] for part in parts if name in part]
    if name.startswith(PER_SAMPLE):
        are_alike = len(pieces) == len(parts) and len({piece.shape[1:] for piece in pieces}) == 1
        return torch.cat(pieces) if are_alike else None
    return torch.stack(pieces).sum(0) if len({piece.shape for piece in pieces}) == 1 else None


def _gap(name: str, whole: Values, parts: list[Values], floor: float = 0.0) -> float:
    """Return the relative difference between a value and its joined parts, or 0 if they cannot be compared.

    The difference is divided by the largest element of the whole, the joined parts or any one part, or by `floor` if
    that is larger. The single parts are included because large parts may cancel to a small sum, which still has their
    rounding errors.
    """
    joined = _joined(name, parts)
    if joined is None or joined.shape != whole[name].shape or not joined.numel():
        return 0.0
    elements = [values[name].flatten() for values in (whole, *parts) if name in values]
    size = torch.cat([joined.flatten(), *elements]).abs().max()
    return _ratio((whole[name] - joined).abs().max(), size.clamp(min=floor))


def _ratio(numerator: Tensor, denominator: Tensor) -> float:
    """Return the quotient, or 0 if it is not finite."""
    return float((numerator / denominator).nan_to_num(0.0, 0.0, 0.0))


def _is_biased(name: str, splits: list[_Split], trial: Trial) -> bool:
    """Return whether a paired t-test finds the parts' sum consistently above or below the whole batch's value."""
    gaps = []
    for whole, parts in splits:
        if name in whole and not name.startswith(PER_SAMPLE) and (joined := _joined(name, parts)) is not None:
            at_once, in_parts = whole[name].sum(), joined.sum()
            gaps.append(_ratio(at_once - in_parts, at_once.abs().maximum(in_parts.abs())))
    if len(gaps) < _DRAWS:
        return False
    noise = _STANDARD_ERRORS * statistics.stdev(gaps) / _DRAWS**0.5
    return abs(statistics.mean(gaps)) > max(_tolerance(name, trial), noise)


def _describe(name: str, whole: Values, parts: list[Values]) -> str:
    """Return the phrase that tells the user how a value differs between a batch and its parts."""
    if name.startswith(PER_SAMPLE):
        gap = _gap(name, whole, parts)
        return f"a sample's {name.removeprefix(PER_SAMPLE)} differs by {gap:.1%} between a batch and its parts"
    joined: Any = _joined(name, parts)
    return f"a batch gives {whole[name].sum():.6g}, but its {len(parts)} parts {joined.sum():.6g}"
