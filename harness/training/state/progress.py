"""How far a run has come, and what is due at its present step."""

import math
from dataclasses import asdict, dataclass, field

from harness.checkpoint.state_registry import SavedState, State
from harness.config.schema import TrainerConfig
from harness.data.loading.order import DataLoaderState, Position
from harness.errors import Refusal, suggest
from harness.optim.schedules import SchedulePosition


@dataclass
class Progress:
    """The step, the position in the data, and the best validation so far.

    All ranks have the same values of the fields, and a checkpoint's manifest holds every field. `loader_state` is not a
    field, and DataLoaderEntry saves it.

    Attributes:
        step: The number of steps made, including skipped ones.
        epoch: The number of whole passes over the training data.
        offset: The number of samples used in the present epoch.
        updates: The number of steps that changed the weights. The learning rate schedule follows this number.
        bad_steps: The number of steps in a row whose loss or gradients were not finite.
        validated_step: The step that `fit` last validated.
        metrics: The metrics of that validation.
        monitor: The name of the metric that picks the best checkpoint.
        mode: Whether that metric is best at its `min` or its `max`.
        since_best: The number of validations since the best one.
        former_bests: The steps that were best before the metric or the data changed. Their checkpoints are kept.
        loader_state: The position together with a stream's or a mixture's own state. It is None for other data.
    """

    step: int = 0
    epoch: int = 0
    offset: int = 0
    updates: int = 0
    bad_steps: int = 0
    validated_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    monitor: str | None = None
    mode: str = "min"
    best_step: int | None = None
    best_value: float | None = None
    since_best: int = 0
    former_bests: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.loader_state: DataLoaderState | None = None

    @property
    def position(self) -> Position:
        """The position in the data at which the next batch starts."""
        return self.loader_state or Position(self.epoch, self.offset)

    def schedule_position(self) -> SchedulePosition:
        """Return how far the run has come, as a learning rate schedule counts it."""
        return SchedulePosition(self.updates, self.epoch)

    def advance(self, after: Position | None) -> None:
        """Count a step. `after` is the position after the step's batch, or None if the user made the batch."""
        self.step += 1
        after = after or self.position
        self.epoch, self.offset = after
        self.loader_state = after if isinstance(after, DataLoaderState) else None

    def record_outcome(self, updated: bool, bad: bool) -> None:
        """Count whether a step `updated` the weights, and whether it was `bad`.

        A skipped step is not bad if its gradients merely overflowed in fp16, which a lower loss scale will cure.
        """
        self.updates += updated
        self.bad_steps = self.bad_steps + 1 if bad else 0

    def state_dict(self) -> State:
        """Return all fields, for the manifest."""
        return State(info=asdict(self))

    def load_state_dict(self, saved: SavedState) -> None:
        """Take all fields from the manifest. `monitoring.watch` later notices if the monitored metric has changed."""
        vars(self).update(saved.info)

    def forget_best(self) -> None:
        """Start the search for the best validation anew, because later scores will not compare with earlier ones.

        The checkpoint of the best so far is kept.
        """
        self.former_bests = [*self.former_bests, *filter(None, [self.best_step])]
        self.best_step, self.best_value, self.since_best = None, None, 0

    def record_validation(self, metrics: dict[str, float], config: TrainerConfig) -> None:
        """Record the present step's `metrics`.

        The step is the new best if its monitored metric beats the best so far by more than `config.min_delta`.
        """
        if self.monitor:
            require_metric(self.monitor, list(metrics))
        self.validated_step, self.metrics = self.step, metrics
        if not self.monitor:
            return
        value, sign = metrics[self.monitor], 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self.best_value is None or sign * (value - self.best_value) > config.min_delta):
            self.best_step, self.best_value, self.since_best = self.step, value, 0
        else:
            self.since_best += 1


def require_metric(monitor: str, names: list[str]) -> None:
    """Refuse the `monitor` unless it is one of the metrics' `names`."""
    if monitor not in names:
        raise Refusal(f"trainer.monitor is {monitor}, which is no metric.", suggest(monitor, names))


class StepTriggers:
    """Says whether the present step is to be logged, validated or saved, and whether it is the last.

    Args:
        config: The `trainer` section.
        save_every: The value of `checkpoint.every`.
        progress: The run's progress.

    Attributes:
        is_cut_short: Whether all ranks have agreed to a callback's request to stop at the present step.
    """

    def __init__(self, config: TrainerConfig, save_every: int | None, progress: Progress) -> None:
        self._config, self._save_every, self._progress = config, save_every, progress
        self.max_epochs = config.max_epochs or (None if config.max_steps else 1)
        self.is_cut_short = False

    @property
    def out_of_patience(self) -> bool:
        """Whether `trainer.patience` validations have passed with no new best."""
        return self._progress.since_best >= (self._config.patience or math.inf)

    @property
    def ends(self) -> bool:
        """Whether the present step is the last."""
        progress = self._progress
        limits = progress.step >= (self._config.max_steps or math.inf), progress.epoch >= (self.max_epochs or math.inf)
        return any(limits) or self.out_of_patience or self.is_cut_short

    @property
    def logs(self) -> bool:
        """Whether the present step is a multiple of `trainer.log_every`."""
        return self._progress.step % self._config.log_every == 0

    @property
    def is_validation_due(self) -> bool:
        """Whether the present step is a multiple of `trainer.val_every` or, without that setting, ends an epoch."""
        every = self._config.val_every
        return self._progress.step % every == 0 if every else self._progress.offset == 0

    @property
    def validates(self) -> bool:
        """Whether the present step still needs a validation, because one is due or the run ends."""
        progress = self._progress
        return (self.is_validation_due or self.ends) and progress.step not in (0, progress.validated_step)

    @property
    def saves(self) -> bool:
        """Whether the present step is a multiple of `checkpoint.every`, the best so far, or the last."""
        due = self._save_every is not None and self._progress.step % self._save_every == 0
        return due or self._progress.best_step == self._progress.step or self.ends
