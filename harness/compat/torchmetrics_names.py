"""The private names of torchmetrics that the harness needs.

This module never imports torchmetrics: if a metric exists, the user's code has imported the package already.
"""

import sys
from typing import Any


def is_imported() -> bool:
    """Return whether torchmetrics has been imported. If not, no metric object can exist."""
    return "torchmetrics" in sys.modules


def is_metric(value: Any) -> bool:
    """Return whether `value` is a Metric or a MetricCollection."""
    package = sys.modules.get("torchmetrics")
    return package is not None and isinstance(value, package.Metric | package.MetricCollection)


def members(metric: Any) -> dict[str, Any]:
    """Return every Metric inside `metric`, including `metric` itself if it is one, by module path."""
    metric_class = sys.modules["torchmetrics"].Metric
    return {path: module for path, module in metric.named_modules() if isinstance(module, metric_class)}


def reductions(metric: Any) -> dict[str, Any]:
    """Return, for each state of `metric`, the function that joins the values of several processes, or None."""
    return metric._reductions


def defaults(metric: Any) -> dict[str, Any]:
    """Return the value that each state of `metric` has after a reset."""
    return metric._defaults


def is_computed(metric: Any) -> bool:
    """Return whether `compute` has been called on `metric` since its last update."""
    return metric._computed is not None


def set_update_count(metric: Any, count: int) -> None:
    """Set the update `count` of `metric`, and drop its cached result. Call this after replacing its states."""
    metric._update_count = count
    metric._computed = None


def set_syncing(metric: Any, on_compute: bool, on_step: bool) -> None:
    """Set whether `metric` makes collective calls of its own in `compute` (`on_compute`) and `forward` (`on_step`)."""
    metric.sync_on_compute = metric._to_sync = on_compute
    metric.dist_sync_on_step = on_step
