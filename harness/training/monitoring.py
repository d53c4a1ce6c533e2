"""Choosing the monitored metric, which picks the best checkpoint, and whether higher or lower is better."""

import difflib
import re
from dataclasses import replace

from harness.config.schema import TrainerConfig
from harness.optim.schedules import MonitoredMetric
from harness.tasks.directions import direction_of
from harness.tasks.task import TaskAdapter
from harness.training.state.progress import Progress, require_metric


def choose(config: TrainerConfig, task: TaskAdapter, prefixes: list[str]) -> tuple[MonitoredMetric, str]:
    """Return the monitored metric, and a phrase that gives the reason for its direction.

    The metric is the one that `config.monitor` names, or else the one that the `task` names. `prefixes` are the
    prefixes of the validation sets' metrics, such as `val` or `val/night`. A name with none of these prefixes refers to
    the first set's metric. With an EMA, a name that starts with `val_raw/` refers to a metric of the weights that are
    not averaged. A metric of the test set is refused.
    """
    if config.ema_decay and (config.monitor or "").startswith("val_raw/"):
        averaged, reason = choose(replace(config, monitor=str(config.monitor).replace("_raw", "", 1)), task, prefixes)
        return averaged._replace(name=averaged.name.replace("/", "_raw/", 1)), reason
    wanted = (config.monitor or task.monitor or "val/loss").removeprefix("val/")
    if wanted.startswith("test/"):
        require_metric(wanted, [f"{prefix}/{name}" for prefix in prefixes for name in task.metric_names or ["loss"]])
    full_name = f"val/{wanted}"
    named = (known for known in prefixes if known != "val" and full_name.startswith(f"{known}/"))
    prefix = next(named, prefixes[0] if prefixes else "val")
    metric = full_name.removeprefix(f"{prefix}/") if full_name.startswith(f"{prefix}/") else wanted
    mode, reason = direction_of(metric, config.monitor_mode, task.directions)
    return MonitoredMetric(f"{prefix}/{metric}", mode), reason


def watch(progress: Progress, config: TrainerConfig, task: TaskAdapter, prefixes: list[str]) -> str:
    """Make `progress` follow the monitored metric, and return the start-up line about that metric.

    `config`, `task` and `prefixes` are as for `choose`. A resumed run keeps its direction unless `trainer.monitor_mode`
    is set. If the metric or its direction has changed, the best value so far is forgotten.
    """
    (name, mode), reason = choose(config, task, prefixes)
    if config.monitor_mode == "auto" and progress.monitor == name and progress.mode != mode:
        mode, reason = progress.mode, f"as when the run began, though trainer.monitor_mode={mode} looks right"
    if (name, mode) != (progress.monitor, progress.mode):
        progress.monitor, progress.mode = name, mode
        progress.forget_best()
    return f"{name}; {'higher' if mode == 'max' else 'lower'} is better, {reason}"


def require_known(monitor: str, names: list[str], callbacks_may_log: bool) -> None:
    """Refuse a `monitor` that is not among the `names` of a validation's metrics.

    If `callbacks_may_log` is true, a callback may supply the metric later. Then the monitor is refused only if it looks
    like a misspelling of one of the names. A name with other digits, such as `top3_accuracy` beside `top5_accuracy`, is
    no misspelling.
    """
    digits = re.findall(r"\d", monitor)
    metrics = [name.removeprefix("val/") for name in names if re.findall(r"\d", name) == digits]
    if not callbacks_may_log or difflib.get_close_matches(monitor.removeprefix("val/"), metrics, cutoff=0.85):
        require_metric(monitor, names)
