"""Formats the start-up lines that describe the optimizers, their parameter groups and the learning-rate schedule."""

from harness.optim.local import LocalOptimizer
from harness.optim.schedules import Schedule
from harness.optim.sharded import LiveGroup, ShardedOptimizer

_ALWAYS_SHOWN = ("lr", "weight_decay")
_NEVER_SHOWN = ("name", "initial_lr", "use_muon", "ns_dtype")


def optimizer_lines(optimizer: ShardedOptimizer, schedule: Schedule) -> dict[str, str]:
    """Return the descriptions of `optimizer` and `schedule`, for `Console.facts`.

    `optimizer` wraps one or more torch optimizers. Each of those gets a line that says how it is sharded, followed by a
    line for each of its parameter groups.
    """
    sizes, start_steps = {}, {}
    for plan in optimizer.grouping.plans:
        for planned in plan.groups:
            for param in planned.params:
                sizes[param.name] = param.shape.numel()
                start_steps[param.name] = planned.rule.start_step if planned.rule else 1
    lines = []
    for local in optimizer.optimizers:
        phases = f"; in phase {', '.join(local.plan.phases)}" if local.plan.phases else ""
        lines.append(f"{local.name}, {_describe_sharding(local)}{phases}")
        for group in optimizer.groups:
            if group.optimizer is local and (names := group.names):
                size = f"{sum(sizes[name] for name in names):,} parameters in {len(names)} tensor(s)"
                start = max(start_steps[name] for name in names)
                delay = f"; from step {start}" if start > 1 else ""
                lines.append(f"  {group.label}: {size}; {_describe_settings(group)}{delay}")
    return {"optimizer": "\n".join(lines), "schedule": schedule.describe()}


def _describe_sharding(local: LocalOptimizer) -> str:
    """Say whether an optimizer steps on flat shards, or on whole tensors that are each sent to one rank."""
    if not local.is_sharded:
        return "whole on every rank"
    if local.takes_closure:
        return "whole on rank 0, as it takes a closure"
    if not local.moved:
        return "on flat pieces"
    text = f"{len(local.moved)} whole tensor(s) divided among the ranks"
    if local.is_checked:
        return f"{text}; each step is checked for coupled parameters, unless trainer.optimizer_kind is set"
    return f"{text}, the rest on flat pieces" if local.direct else text


def _describe_settings(group: LiveGroup) -> str:
    """List a group's learning rate and weight decay, and its settings that differ from the optimizer's defaults."""
    defaults = getattr(group.optimizer.inner, "defaults", {})
    shown = {key: group.configured[key] for key in _ALWAYS_SHOWN if key in group.configured}
    for key, value in group.configured.items():
        if key not in _NEVER_SHOWN and repr(value) != repr(defaults.get(key)):
            shown[key] = value
    return " ".join(
        f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value!s}" for key, value in shown.items()
    )
