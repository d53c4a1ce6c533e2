"""How far a run has come, and what is due at its present step."""

import bisect
import math
from dataclasses import asdict, dataclass, field

from harness.checkpoint.state_registry import SavedState, State
from harness.config.schema import Config, TrainerConfig
from harness.data.loading.batches import MapBatches
from harness.data.loading.order import DataLoaderState, Position
from harness.data.loading.streams import StreamBatches
from harness.errors import Refusal, suggest
from harness.optim.schedules import SchedulePosition


@dataclass
class Progress:
    """The step, the position in the data, and the best validation so far.

    All ranks have the same values of the fields, and a checkpoint's manifest holds every field. `loader_state` and
    `first_step` are not dataclass fields, so the manifest lacks them. DataLoaderEntry saves `loader_state`.

    Attributes:
        step: The number of steps made, including skipped ones.
        epoch: The number of whole passes over the training data.
        offset: The number of samples used in the present epoch.
        updates: The number of steps that changed the weights. The learning rate schedule follows this number.
        tokens: The number of input tokens in all steps made, or None if some step has not counted its tokens.
        last_tokens: The number of input tokens in the latest step.
        bad_steps: The number of steps in a row whose loss or gradients were not finite.
        validated_step: The step that `fit` last validated.
        metrics: The metrics of that validation.
        monitor: The name of the metric that picks the best checkpoint.
        seen_monitor: The value of `monitor` when a validation last had that metric.
        mode: Whether the monitored metric is best at its `min` or its `max`.
        since_best: The number of validations since the best one.
        former_bests: The steps that were best before the metric or the data changed. Their checkpoints are kept.
        val_batch_size: The batch size of the last validation if its scores depend on that size, and otherwise None.
        loader_state: If the training data is a stream or a mixture of datasets, its state and the position in it.
            For any other data, `epoch` and `offset` are enough, and this attribute is None.
        first_step: The step at which a new run begins, which is 0 unless `init.progress` is set.
    """

    step: int = 0
    epoch: int = 0
    offset: int = 0
    updates: int = 0
    tokens: int | None = 0
    last_tokens: int = 0
    bad_steps: int = 0
    validated_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    monitor: str | None = None
    seen_monitor: str | None = None
    mode: str = "min"
    best_step: int | None = None
    best_value: float | None = None
    since_best: int = 0
    former_bests: list[int] = field(default_factory=list)
    val_batch_size: int | None = None

    def __post_init__(self) -> None:
        self.loader_state: DataLoaderState | None = None
        self.first_step = 0

    @property
    def is_at_start(self) -> bool:
        """Whether the run has made no step of its own yet."""
        return self.step == self.first_step

    @property
    def position(self) -> Position:
        """The position in the data at which the next batch starts."""
        return self.loader_state or Position(self.epoch, self.offset)

    def schedule_position(self) -> SchedulePosition:
        """Return how far the run has come, as a learning rate schedule counts it."""
        return SchedulePosition(self.updates, self.epoch, self.tokens or 0, self.last_tokens)

    def advance(self, after: Position | None) -> None:
        """Count a step. `after` is the position after the step's batch, or None if the user made the batch."""
        self.step += 1
        after = after or self.position
        self.epoch, self.offset = after
        self.loader_state = after if isinstance(after, DataLoaderState) else None

    def skip_rest_of_epoch(self) -> None:
        """Move to the start of the next epoch."""
        self.epoch, self.offset = start = Position(self.epoch + 1, 0)
        if self.loader_state:
            self.loader_state = DataLoaderState.at(start, self.loader_state.state)

    def count_tokens(self, tokens: float | None) -> None:
        """Add a step's `tokens`. None means that the step has not counted them."""
        self.last_tokens = round(tokens or 0)
        self.tokens = None if tokens is None or self.tokens is None else self.tokens + self.last_tokens

    def has_just_passed(self, every: int | None) -> bool:
        """Return whether `every` is set, and the latest step has reached or passed a multiple of `every` tokens."""
        return bool(every and self.tokens and self.tokens // every > (self.tokens - self.last_tokens) // every)

    def record_outcome(self, updated: bool, bad: bool) -> None:
        """Count whether a step `updated` the weights, and whether it was `bad`.

        A step is bad if it was skipped because its loss or gradients were not finite. The exception is a step whose
        gradients merely overflowed in fp16, since a lower loss scale will cure that.
        """
        self.updates += updated
        self.bad_steps = self.bad_steps + 1 if bad else 0

    def state_dict(self) -> State:
        """Return all fields, for the manifest."""
        return State(info=asdict(self))

    def load_state_dict(self, saved: SavedState) -> None:
        """Take all fields from the manifest. `monitoring.watch` later notices if the monitored metric has changed."""
        vars(self).update({"tokens": None} | saved.info)

    def forget_best(self) -> None:
        """Start the search for the best validation anew, because later scores will not compare with earlier ones.

        The checkpoint of the best so far is kept.
        """
        self.former_bests = [*self.former_bests, *filter(None, [self.best_step])]
        self.best_step, self.best_value, self.since_best = None, None, 0

    def record_validation(self, metrics: dict[str, float], config: TrainerConfig, is_extra: bool) -> None:
        """Record the present step's `metrics`.

        The step is the new best if its monitored metric beats the best so far by more than `config.min_delta`.
        `is_extra` says that the validation was made only because the run ends. It then uses up no patience, since the
        run may be extended later.

        The first validation must have the monitored metric. A later one that lacks the metric is not compared, and uses
        up no patience, since a callback may compute a costly metric only now and then.
        """
        if self.monitor and self.monitor != self.seen_monitor:
            require_metric(self.monitor, list(metrics))
            self.seen_monitor = self.monitor
        self.validated_step, self.metrics = self.step, metrics
        if self.monitor is None or self.monitor not in metrics:
            return
        value, sign = metrics[self.monitor], 1 if self.mode == "max" else -1
        # A model that puts out NaN still gets an accuracy, which means nothing.
        has_diverged = math.isnan(metrics.get(f"{self.monitor.rpartition('/')[0]}/loss", 0.0))
        is_valid = math.isfinite(value) and not has_diverged
        if is_valid and (self.best_value is None or sign * (value - self.best_value) > config.min_delta):
            self.best_step, self.best_value, self.since_best = self.step, value, 0
        elif not is_extra:
            self.since_best += 1


def require_metric(monitor: str, names: list[str]) -> None:
    """Refuse the `monitor` unless it is one of the metrics' `names`."""
    if monitor not in names:
        raise Refusal(f"trainer.monitor is {monitor}, which is no metric.", suggest(monitor, names))


class StepTriggers:
    """Says whether the present step is to be logged, validated or saved, and whether it is the last.

    Args:
        config: The run's config.
        progress: The run's progress.

    Attributes:
        max_epochs: The number of epochs after which the run ends, if any.
        is_cut_short: Whether all ranks have agreed to a callback's request to stop at the present step.
    """

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config, self._checkpoint, self._progress = config.trainer, config.checkpoint, progress
        self._follows_tokens = bool(config.settings_in_tokens)
        self.max_epochs = self._config.max_epochs or (None if self._config.max_steps or self._config.max_tokens else 1)
        self.is_cut_short = False

    def run_length(self, batches: MapBatches | StreamBatches) -> tuple[int | None, int | None]:
        """Return the run's length in steps and in epochs if it trains on `batches`. An unknown length is None."""
        step, position, epochs = self._progress.step, self._progress.position, self.max_epochs
        left = batches.steps_until(position, epochs, step + 1) if epochs else None
        steps = min(filter(None, [self._config.max_steps, None if left is None else step + left]), default=None)
        if steps and batches.steps_until(Position(), 1):
            # Find the epoch that contains the last step. The search starts at the present position, since the earlier
            # steps may have had another batch size.
            left, begun = max(0, steps - step), position.epoch + bool(position.offset)
            epochs = bisect.bisect_left(
                range(begun + left), left, begun, key=lambda count: batches.steps_until(position, count, step + 1) or 0
            )
        return steps, epochs

    def expected_steps(self, total: int | None) -> int | None:
        """Return the run's length in steps: `total`, or an estimate if the budget of tokens will end it sooner."""
        progress = self._progress
        if not (self._config.max_tokens and progress.tokens and progress.last_tokens):
            return total
        left = max(0, math.ceil((self._config.max_tokens - progress.tokens) / progress.last_tokens))
        return min(filter(None, [total, progress.step + left]))

    @property
    def out_of_patience(self) -> bool:
        """Whether `trainer.patience` validations have passed with no new best."""
        return self._progress.since_best >= (self._config.patience or math.inf)

    @property
    def ends(self) -> bool:
        """Whether the present step is the last."""
        return bool(self.limits_reached) or self.out_of_patience or self.is_cut_short

    @property
    def limits_reached(self) -> list[str]:
        """Each limit of steps, epochs or tokens that the run has reached, such as "trainer.max_steps=100"."""
        progress, config = self._progress, self._config
        limits = (
            ("max_steps", progress.step, config.max_steps),
            ("max_epochs", progress.epoch, self.max_epochs),
            ("max_tokens", progress.tokens, config.max_tokens),
        )
        return [f"trainer.{key}={limit}" for key, count, limit in limits if limit and (count or 0) >= limit]

    @property
    def logs(self) -> bool:
        """Whether the present step is a multiple of `trainer.log_every`.

        If any setting counts in tokens, such as `trainer.max_tokens`, each step that is validated is logged too. The
        validation's metrics can then be plotted against the number of tokens.
        """
        return self._progress.step % self._config.log_every == 0 or (self._follows_tokens and self.is_validation_due)

    @property
    def is_validation_due(self) -> bool:
        """Whether `trainer.val_every` or `val_every_tokens` is due. If neither is set, whether an epoch has ended."""
        config, progress = self._config, self._progress
        if not (config.val_every or config.val_every_tokens):
            return progress.offset == 0
        return self._is_multiple_of(config.val_every) or progress.has_just_passed(config.val_every_tokens)

    @property
    def validates(self) -> bool:
        """Whether the present step still needs a validation, because one is due or the run ends."""
        progress = self._progress
        is_unvalidated = not progress.is_at_start and progress.step != progress.validated_step
        return is_unvalidated and (self.is_validation_due or self.ends)

    @property
    def saves(self) -> bool:
        """Whether a setting under `checkpoint` is due at the present step, or the step is the best or the last."""
        config, progress = self._checkpoint, self._progress
        is_due = self._is_multiple_of(config.every) or self._is_multiple_of(config.keep_every)
        is_due = (is_due and not progress.is_at_start) or progress.has_just_passed(config.every_tokens)
        return is_due or progress.best_step == progress.step or self.ends

    def _is_multiple_of(self, every: int | None) -> bool:
        return every is not None and self._progress.step % every == 0
