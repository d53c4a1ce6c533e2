"""Which validation metric picks the best checkpoint, and in which direction."""

from typing import NamedTuple

from harness.config.schema import TrainerConfig
from harness.tasks.directions import direction_of
from harness.tasks.task import TaskAdapter
from harness.training.progress import Progress, require_metric


class Choice(NamedTuple):
    """The metric's full name, min or max, and how that is known."""

    name: str
    mode: str
    reason: str

    def describe(self) -> str:
        """For the start-up lines."""
        return f"{self.name}; {'higher' if self.mode == 'max' else 'lower'} is better, {self.reason}"


def choose(config: TrainerConfig, task: TaskAdapter, prefixes: list[str]) -> Choice:
    """`prefixes` are those of the validation sets. A metric that names no set is that of the first."""
    wanted = (config.monitor or task.monitor).removeprefix("val/")
    if wanted.startswith("test/"):
        require_metric(wanted, [f"{prefix}/{it}" for prefix in prefixes for it in task.metric_names or ["loss"]])
    named = (it for it in prefixes if it != "val" and f"val/{wanted}".startswith(f"{it}/"))
    prefix = next(named, prefixes[0] if prefixes else "val")
    metric = f"val/{wanted}".removeprefix(f"{prefix}/") if f"val/{wanted}".startswith(f"{prefix}/") else wanted
    return Choice(f"{prefix}/{metric}", *direction_of(metric, config.monitor_mode, task.directions))


def watch(progress: Progress, config: TrainerConfig, task: TaskAdapter, prefixes: list[str]) -> Choice:
    """Check the choice, and have the progress follow it. A resumed run keeps its direction unless told another."""
    choice = choose(config, task, prefixes)
    if names := task.metric_names:
        require_metric(choice.name, [f"{prefix}/{name}" for prefix in prefixes for name in names])
    if config.monitor_mode == "auto" and progress.monitor == choice.name and progress.mode != choice.mode:
        reason = f"as the run began, though trainer.monitor_mode={choice.mode} looks right"
        choice = Choice(choice.name, progress.mode, reason)
    progress.watch(choice.name, choice.mode)
    return choice
