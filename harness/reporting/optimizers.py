"""The start-up lines about the optimizers, their groups and the schedule."""

from typing import Any

from harness.optim.local import LocalOptimizer
from harness.optim.schedules import Schedule
from harness.optim.sharded import LiveGroup, ShardOptimizer

_ALWAYS_SHOWN = ("lr", "weight_decay")
_NEVER_SHOWN = ("name", "initial_lr", "use_muon", "ns_dtype")


def optimizer_lines(optimizer: ShardOptimizer, schedule: Schedule) -> dict[str, str]:
    """Each optimizer and where it runs; under it each group's size, and the settings that are its own."""
    params = {
        it.name: (it, group.rule) for plan in optimizer.grouping.plans for group in plan.groups for it in group.params
    }
    lines = []
    for local in optimizer.optimizers:
        lines.append(f"{local.name}, {_placement(local)}")
        for group in (it for it in optimizer.groups if it.optimizer is local and it.names):
            members = [params[name] for name in group.names]
            size = f"{sum(it.shape.numel() for it, _ in members):,} parameters in {len(members)} tensor(s)"
            start = max(rule.start_step if rule else 1 for _, rule in members)
            lines.append(f"  {group.label}: {size}; {_settings(group)}" + (f"; from step {start}" if start > 1 else ""))
    return {"optimizer": "\n".join(lines), "schedule": schedule.describe()}


def _placement(local: LocalOptimizer) -> str:
    if not local.is_sharded:
        return "whole on every rank"
    if not local.moved:
        return "on flat pieces"
    words = f"{len(local.moved)} whole tensor(s) divided among the ranks"
    if local.is_checked:
        return f"{words}; each step is checked for coupled parameters, unless trainer.optimizer_kind is set"
    return f"{words}, the rest on flat pieces" if local.direct else words


def _settings(group: LiveGroup) -> str:
    defaults = getattr(group.optimizer.inner, "defaults", {})
    own = {key: group.configured[key] for key in _ALWAYS_SHOWN if key in group.configured}
    own |= {
        key: it
        for key, it in group.configured.items()
        if key not in _NEVER_SHOWN and repr(it) != repr(defaults.get(key))
    }
    return " ".join(f"{key}={_text(value)}" for key, value in own.items())


def _text(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
