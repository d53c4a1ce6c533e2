"""Where a run stands. Every rank has the same, and a checkpoint's manifest holds all of it."""

import math
from dataclasses import asdict, dataclass, field

from harness.checkpoint.register import SavedState, State
from harness.config.schema import TrainerConfig
from harness.data.loading.order import Bookmark, Position
from harness.errors import Refusal, suggest


@dataclass
class Progress:
    """The step, the position in the data, and the best validation so far."""

    step: int = 0
    epoch: int = 0
    offset: int = 0
    updates: int = 0  # steps that moved the weights; the schedule follows these
    bad_steps: int = 0  # in a row
    validated_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    monitor: str | None = None
    mode: str = "min"
    best_step: int | None = None
    best_value: float | None = None
    since_best: int = 0
    former_bests: list[int] = field(default_factory=list)  # the steps that were best by measures no longer in use

    def __post_init__(self) -> None:
        self.bookmark: Bookmark | None = None  # the position, if it is a stream's or a mixture's. It is saved apart.

    @property
    def position(self) -> Position:
        """Where the next batch starts."""
        return self.bookmark or Position(self.epoch, self.offset)

    def advance(self, after: Position | None) -> None:
        """Count a step. `after` is the position after its batch, unless the user made the batch."""
        self.step += 1
        self.epoch, self.offset = after = after or self.position
        self.bookmark = after if isinstance(after, Bookmark) else None

    def record_outcome(self, updated: bool, bad: bool) -> None:
        """Count how a step went. A skipped one is not `bad` if a lower loss scale may mend it."""
        self.updates += updated
        self.bad_steps = self.bad_steps + 1 if bad else 0

    def state_dict(self) -> State:
        """All fields."""
        return State(info=asdict(self))

    def load_state_dict(self, saved: SavedState) -> None:
        """All fields, those of the monitored metric too; `watch` then chooses it again."""
        vars(self).update(saved.info)

    def watch(self, monitor: str, mode: str) -> None:
        """Choose the metric that decides what is best."""
        if (monitor, mode) != (self.monitor, self.mode):
            self.monitor, self.mode = monitor, mode
            self.begin_new_contest()

    def begin_new_contest(self) -> None:
        """Later scores do not compare with the earlier ones. The best of those is no longer the best, but is kept."""
        self.former_bests = [*self.former_bests, *filter(None, [self.best_step])]
        self.best_step, self.best_value, self.since_best = None, None, 0

    def record_validation(self, metrics: dict[str, float], config: TrainerConfig) -> None:
        """Take this step's metrics, and see whether they are a new best."""
        require_metric(str(self.monitor), list(metrics))
        self.validated_step, self.metrics = self.step, metrics
        value, sign = metrics[str(self.monitor)], 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self.best_value is None or sign * (value - self.best_value) > config.min_delta):
            self.best_step, self.best_value, self.since_best = self.step, value, 0
        else:
            self.since_best += 1


def require_metric(monitor: str, names: list[str]) -> None:
    """Refuse a `trainer.monitor` that is not among the names."""
    if monitor not in names:
        raise Refusal(f"trainer.monitor is {monitor}, which is no metric.", suggest(monitor, names))


class Cadence:
    """When to log, validate, save and end."""

    def __init__(self, config: TrainerConfig, save_every: int | None, progress: Progress) -> None:
        self._config, self._save_every, self._progress = config, save_every, progress
        self.max_epochs = config.max_epochs or (None if config.max_steps else 1)
        self.is_cut_short = False

    def cut_short(self, wanted: bool = True) -> None:
        """End the run at the present step, as all ranks have agreed to."""
        self.is_cut_short = wanted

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
        """Whether the present step is one of every `trainer.log_every`."""
        return self._progress.step % self._config.log_every == 0

    @property
    def is_validation_due(self) -> bool:
        """Whether the present step is one of every `trainer.val_every`, or else ends an epoch."""
        every = self._config.val_every
        return self._progress.step % every == 0 if every else self._progress.offset == 0

    @property
    def validates(self) -> bool:
        """Whether the present step is to be validated, and has not been."""
        progress = self._progress
        return (self.is_validation_due or self.ends) and progress.step not in (0, progress.validated_step)

    @property
    def saves(self) -> bool:
        """Whether the present step is to be saved: by the count of steps, as the best, or as the last."""
        due = self._save_every is not None and self._progress.step % self._save_every == 0
        return due or self._progress.best_step == self._progress.step or self.ends
