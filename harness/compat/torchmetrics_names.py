"""The private names of torchmetrics that the harness needs. The package is never imported: the user's code has."""

import sys
from typing import Any


def is_imported() -> bool:
    """Whether there can be any such object."""
    return "torchmetrics" in sys.modules


def is_metric(value: Any) -> bool:
    """Whether it is a Metric or a MetricCollection."""
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(value, package.Metric | package.MetricCollection)


def members(metric: Any) -> dict[str, Any]:
    """The Metrics in it that hold state, itself too, by their paths."""
    return {path: it for path, it in metric.named_modules() if isinstance(it, sys.modules["torchmetrics"].Metric)}


def reductions(metric: Any) -> dict[str, Any]:
    """The names of its states, each with the function that joins several processes' values, or None."""
    return metric._reductions


def defaults(metric: Any) -> dict[str, Any]:
    """Its states' values after a reset."""
    return metric._defaults


def is_computed(metric: Any) -> bool:
    """Whether `compute` has been called since its last update."""
    return metric._computed is not None


def set_update_count(metric: Any, count: int) -> None:
    """Call after replacing its states. It also forgets the last result."""
    metric._update_count, metric._computed = count, None


def set_syncing(metric: Any, on_compute: bool, on_step: bool) -> None:
    """Whether it makes collective calls of its own."""
    metric.sync_on_compute, metric._to_sync, metric.dist_sync_on_step = on_compute, on_compute, on_step
