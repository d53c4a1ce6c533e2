"""Summing up ratios of times that were taken in turns."""

import statistics


def median_with_interval(ratios: list[float]) -> str:
    """The median and its 95% interval, which spans about the square root of their number on each side."""
    ordered, middle, reach = sorted(ratios), len(ratios) // 2, round(len(ratios) ** 0.5)
    return f"{statistics.median(ratios):.2f} ({ordered[middle - reach]:.2f} to {ordered[middle + reach]:.2f})"
