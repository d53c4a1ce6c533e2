"""Summing up ratios of times that were taken in turns."""

import statistics


def interval(ratios: list[float]) -> tuple[float, float]:
    """The median's 95% interval, which spans about the square root of their number on each side."""
    ordered, outside = sorted(ratios), max(0, round(len(ratios) / 2 - len(ratios) ** 0.5) - 1)
    return ordered[outside], ordered[-1 - outside]


def reach(ratios: list[float]) -> float:
    """Half the interval's width, as a share of the median."""
    low, high = interval(ratios)
    return (high - low) / 2 / statistics.median(ratios)


def median_with_interval(ratios: list[float]) -> str:
    low, high = interval(ratios)
    return f"{statistics.median(ratios):.2f} ({low:.2f} to {high:.2f})"
