"""Computes the learning rate of each parameter group for each update.

A schedule makes no lasting change to the optimizer. It returns settings that are in force during one step only. Between
steps, the optimizer's groups therefore hold only what the optimizer itself or the user's code has put there.

A group's rate for an update is the product of three terms:

- The group's own rate or, if the run has a torch scheduler, the rate that the scheduler gives the group. `onecycle`,
  `plateau` and the user's schedulers are torch schedulers; see `torch_schedulers`.
- The factor of the warm-up and of the other built-in schedules; see `lr_factor`.
- The ratio by which the user's code has changed the rate, by assigning to `trainer.lr`.

The *main group* is the group whose rate `trainer.lr` and the logged `train/lr` show.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from harness.checkpoint.format.dcp import SaveItem
from harness.checkpoint.state_registry import SavedState, State
from harness.config import targets
from harness.config.schema import SchedulerConfig
from harness.errors import BlockingNote, Refusal, listing
from harness.optim import torch_schedulers
from harness.optim.lr_factor import DECAY_SHAPES, LRFactor
from harness.optim.sharded import LiveGroup, Settings, ShardedOptimizer
from harness.optim.torch_schedulers import SchedulerFactory, TorchSchedulers

_STATE_KEY = "state.scheduler"
# The settings that only one schedule reads.
_EXCLUSIVE_SETTINGS = {
    "wsd": ("decay_ratio", "decay_steps", "decay_tokens", "decay_shape"),
    "onecycle": ("cycle_momentum",),
    "plateau": ("patience", "threshold", "cooldown"),
    "custom": ("interval",),
}


class SchedulePosition(NamedTuple):
    """How many updates, epochs and tokens a run has completed. A skipped step does not count as an update."""

    updates: int
    epochs: int
    tokens: int = 0
    # The tokens in the next update's batch. Until that number is known, this is the previous batch's number.
    batch_tokens: float = 0


class MonitoredMetric(NamedTuple):
    """The validation metric that decides which checkpoint is best."""

    name: str
    mode: str  # "min" if lower is better, and otherwise "max"


class Update(NamedTuple):
    """What a schedule prescribes for one update."""

    changes: dict[LiveGroup, Settings]  # settings that override each group's own during the step
    rates: dict[str, float]  # the learning rates to log, by the groups' labels
    lr: float  # the main group's learning rate
    logged: dict[str, float]  # other scheduled values to log


def needs_length(config: SchedulerConfig) -> bool:
    """Return whether the schedule of `config` depends on the length of the run."""
    is_stretched = config.name in ("cosine", "linear", "wsd", "onecycle")
    is_stretched |= config.final_weight_decay is not None
    return is_stretched or bool(config.warmup_ratio) or "auto" in (config.custom or {}).values()


class Schedule:
    """A run's learning rate schedule.

    Unlike a torch scheduler, it has no `step` method. Whenever it is used, it calls `now` to get the run's position.

    Args:
        config: The `scheduler` section.
        custom: The user's torch scheduler, as a `_target_` spec or as a function of an optimizer; or None.
        optimizer: The optimizers whose groups are scheduled.
        now: Returns the run's current position.
        monitor: The validation metric that a scheduler such as `plateau` watches.
        total: The number of steps in the run, if known. `set_length` can give it later.
        budget: `trainer.max_tokens`. If `total` is given too, a decay ends at whichever limit the run reaches first.

    Attributes:
        notes: Messages for the user, about settings that have no effect and about rates that a scheduler overrides.

    Raises:
        Refusal: The optimizer has no learning rate to schedule, or the torch scheduler cannot be built.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        custom: Any,
        optimizer: ShardedOptimizer,
        now: Callable[[], SchedulePosition],
        monitor: MonitoredMetric,
        total: int | None,
        budget: int | None = None,
    ) -> None:
        self._config, self._custom, self._optimizer, self._now = config, custom, optimizer, now
        self._monitor, self.total, self._budget = monitor, total, budget
        self._factor = LRFactor(config, budget)
        self._total_epochs: int | None = None
        self._length_is_in_epochs = config.interval == "epoch" or torch_schedulers.is_timms_by_epoch(custom)
        self._uses_torch = custom is not None or config.name in ("onecycle", "plateau")
        self._schedulers: TorchSchedulers | None = None  # built on demand by `_current_schedulers`
        # The fingerprint and the state of torch schedulers that were dropped, or that a checkpoint held. Newly built
        # schedulers load that state only if they have the same fingerprint, which means the same settings.
        self._saved: tuple[str, bytes] | None = None
        self._observed: list[float] = []  # the watched metric's value at each validation
        self._restart_factor = 1.0  # the fraction of the configured rates at which `reset_metric_history` restarted
        # If the user's scheduler takes an argument `warmup_steps` or `warmup_ratio`, it is given the setting of that
        # name, and does the warm-up itself.
        self._warmup_arguments = {
            key: getattr(config, key)
            for key in ("warmup_steps", "warmup_ratio")
            if targets.is_spec(custom) and targets.accepts(custom, key) and getattr(config, key)
        }
        self._scheduler_warms_up = config.name == "onecycle" or bool(self._warmup_arguments)
        self.notes = self._notes_on_unused_settings()
        self._require_countable()
        if config.final_weight_decay is not None and not any(
            group.settings.get("weight_decay") for group in optimizer.groups
        ):
            raise Refusal(
                "scheduler.final_weight_decay is set, but no group has weight decay.", "Set optimizer.weight_decay."
            )
        with_lr = [group for group in optimizer.groups if group.configured.get("lr") is not None]
        if len(with_lr) < len(optimizer.groups) and (custom is not None or config != SchedulerConfig()):
            raise Refusal("the optimizer has no learning rate to schedule.", "Set optimizer.lr, or use no scheduler.")
        # A group is labelled "default" or "muon" if neither `param_groups` nor layer decay applies to it. The first
        # such group is the main group. If there is none, the main group is the one with the highest rate.
        unmatched = [group for group in with_lr if group.label in ("default", "muon")]
        fastest = max(with_lr, key=lambda group: group.configured["lr"], default=None)
        self._main = unmatched[0] if unmatched else fastest
        self._configured_lr = self._main.configured["lr"] if self._main else 0.0
        self._base_lr = self._configured_lr  # the main group's rate before scheduling, which `set_lr` changes
        # If the run's length is known, building the torch schedulers now refuses bad settings early.
        self._current_schedulers()

    @property
    def watches_a_metric(self) -> bool:
        """Whether the schedule depends on validation results, as `plateau` does."""
        schedulers = self._current_schedulers()
        return schedulers is not None and schedulers.watches_a_metric

    @property
    def counts_epochs(self) -> bool:
        """Whether the user's scheduler is stepped after each epoch, and not after each update."""
        if self._schedulers and self._schedulers.counts_epochs is not None:
            return self._schedulers.counts_epochs
        return self._config.interval == "epoch"

    @property
    def mark(self) -> int:
        """A hash of the learning rates. Ranks compare it, in case the user's code has given them different rates."""
        rates = [group.settings["lr"] for group in self._optimizer.groups if group.configured.get("lr") is not None]
        return hash((self._base_lr, *(rate for rate in rates if isinstance(rate, int | float))))

    def describe(self) -> str:
        """Return a phrase that describes the schedule in the start-up output."""
        schedulers = self._current_schedulers()
        parts = [schedulers.name if schedulers and self._custom is not None else self._config.name]
        if schedulers and schedulers.watches_a_metric:
            parts.append(f"watching {self._watched_name(schedulers)}")
        elif self._custom is not None:
            parts.append(f"stepped after each {'epoch' if self.counts_epochs else 'update'}")
        if self._factor.warmup_tokens:
            parts.append(f"after {self._factor.warmup_tokens:,} tokens of warm-up")
        elif self._warmup:
            parts.append(f"after {self._warmup} updates of warm-up")
        return ", ".join(parts)

    def watch(self, monitor: MonitoredMetric) -> None:
        """Watch the metric `monitor` from now on. If it is a new metric, a scheduler that watches metrics restarts."""
        if monitor != self._monitor:
            self.reset_metric_history()
            self._monitor = monitor
            self._drop_schedulers()

    def reset_metric_history(self) -> None:
        """Restart a scheduler that watches a metric, because future values will not be comparable with past ones.

        The scheduler starts again from the rate that it has reached.
        """
        if self._observed:
            schedulers = self._current_schedulers()
            if schedulers and schedulers.watches_a_metric and self._main and self._configured_lr:
                self._restart_factor = float(schedulers.changes(self._main)["lr"] / self._configured_lr)
            self._schedulers, self._saved, self._observed = None, None, []

    def set_length(self, total: int | None, epochs: int | None) -> None:
        """Set the run's length to `total` steps and `epochs` epochs. Either is None if it is unknown."""
        if (total, epochs) != (self.total, self._total_epochs):
            self.total, self._total_epochs = total, epochs
            self._drop_schedulers()

    def require_length(self) -> None:
        """Raise a `Refusal` if the schedule needs a run length that is unknown, or would end before the run does."""
        if self.total is None and self._budget is None and needs_length(self._config):
            raise Refusal(
                f"scheduler={self._config.name} needs a length, and a stream or a loop of your own has none.",
                "Set trainer.max_steps.",
            )
        if self._uses_torch and self._lacks_length:
            raise Refusal(
                "the scheduler counts epochs, and a stream or a loop of your own has no known number of them.",
                "Give the scheduler a number in place of auto.",
            )
        schedulers = self._current_schedulers()
        if schedulers and isinstance(first := schedulers.first, OneCycleLR) and first.total_steps < (self._length or 0):
            raise Refusal(
                f"OneCycleLR ends after {first.total_steps} steps, but the run needs {self._length}.",
                "Set the scheduler's total_steps to the number that the run needs, or to auto.",
            )

    def next_update(self, batch_tokens: float | None = None) -> Update:
        """Return the settings for the next update. Calling this does not advance the schedule.

        `batch_tokens` is the number of tokens in that update's batch, if it is known.
        """
        schedulers, now = self._current_schedulers(), self._now()
        batch_tokens = now.batch_tokens if batch_tokens is None else batch_tokens
        lr_factor = 1.0
        if not self._scheduler_warms_up:
            lr_factor = self._factor.at(now.updates, self.total, now.tokens, batch_tokens)
        changes, rates = {}, {}
        logged: dict[str, float] = {}
        self_chosen_lr = 0.0
        for group in self._optimizer.groups:
            current, configured = group.settings.get("lr"), group.configured.get("lr")
            if configured is None:  # The optimizer chooses its own rate, as Adafactor can.
                rates[group.label] = self_chosen_lr = float(current or 0.0)
                continue
            change: Settings = schedulers.changes(group) | schedulers.added(group) if schedulers else {"lr": current}
            if schedulers and current != configured and configured:  # The user's code has changed the group's rate.
                change["lr"] = change["lr"] * current / configured
            change["lr"] = self._rescaled(change["lr"]) * lr_factor
            rates.setdefault(group.label, float(change["lr"]))
            if self._config.final_weight_decay is not None and (decay := group.settings.get("weight_decay")):
                change["weight_decay"] = self._weight_decay(decay)
                logged = logged or {"train/weight_decay": change["weight_decay"]}
            if len(change) > 1 or change["lr"] != current:
                changes[group] = change
        return Update(changes, rates, rates.get(self._main.label, 0.0) if self._main else self_chosen_lr, logged)

    def set_lr(self, lr: float) -> None:
        """Make `lr` the main group's rate in the next update. Later updates and other groups follow in proportion.

        Raises:
            Refusal: `lr` is negative or not finite, or is positive while the schedule's factor is 0. Or the groups'
                rates are in proportions that are lost, because the configured rate is 0.
        """
        if not (math.isfinite(lr) and lr >= 0):
            raise Refusal(f"the learning rate cannot be {lr}.", "Set a number, at least 0.")
        specs = (spec for plan in self._optimizer.grouping.plans for spec in plan.groups)
        if lr and not self._configured_lr and any(spec.scale != 1 for spec in specs):
            raise Refusal(
                "the groups' rates are multiples of optimizer.lr, which is 0.", "Start with a rate that is not 0."
            )
        # With a base rate of 1, `next_update` gives the factor between the base rate and the scheduled rate.
        previous, self._base_lr = self._base_lr, 1.0
        lr_factor = self.next_update().lr if self._main else 0.0
        self._base_lr = lr / lr_factor if lr_factor else previous
        if lr and not lr_factor:
            raise Refusal(
                "setting the learning rate rescales the schedule, but the schedule has reached a rate of 0.",
                "Use scheduler=constant.",
            )

    def observe(self, metrics: dict[str, float]) -> None:
        """Record the `metrics` of a validation, which must be equal on all ranks. During the warm-up they are ignored.

        Raises:
            Refusal: The scheduler watches a metric that is not in `metrics`.
        """
        schedulers = self._current_schedulers()
        if schedulers and schedulers.watches_a_metric and self._now().updates >= self._warmup:
            if (name := self._watched_name(schedulers)) not in metrics:
                raise Refusal(f"the scheduler watches {name}, which is no metric.", "Set trainer.monitor.")
            self._observed.append(metrics[name])

    def state_dict(self) -> State:
        """Return the current base rate, the configured rate, and the state of any torch schedulers."""
        info: dict[str, Any] = {"base_lr": self._base_lr, "configured_lr": self._configured_lr}
        info["warmed_at"] = list(self._factor.warmed_at)
        saved = (self._schedulers.fingerprint, self._schedulers.encode()) if self._schedulers else self._saved
        if saved is None:
            return State(info=info)
        info["fingerprint"], encoded = saved
        info["restart_factor"] = self._restart_factor
        info |= {"monitor": list(self._monitor), "observed": list(map(repr, self._observed))}
        return State([SaveItem.of_bytes(_STATE_KEY, encoded)] if self._optimizer.is_main else [], info)

    def load_state_dict(self, saved: SavedState) -> None:
        """Restore the schedule. A rate from `set_lr` is restored only if the config's rate has not changed since."""
        info = saved.info or {}
        self._base_lr = info["base_lr"] if info.get("configured_lr") == self._configured_lr else self._configured_lr
        self._schedulers, self._saved = None, None
        self._factor.warmed_at = tuple(info.get("warmed_at", (0, 0)))
        self._observed = list(map(float, info.get("observed", [])))
        self._restart_factor = info.get("restart_factor", 1.0)
        if self._observed:
            self._monitor = MonitoredMetric(*info["monitor"])
        if "fingerprint" in info:
            self._saved = info["fingerprint"], saved.tensors.read_bytes(_STATE_KEY)

    def _require_countable(self) -> None:
        """Refuse settings that mix steps and tokens in a way that has no meaning."""
        config = self._config
        if self._uses_torch and (config.warmup_tokens or (self._budget and needs_length(config))):
            raise Refusal(
                "this scheduler counts steps, and cannot follow tokens.",
                "Use scheduler=cosine, linear or wsd; or set trainer.max_steps and scheduler.warmup_steps instead.",
            )
        if config.name == "wsd" and self._budget and config.decay_steps is not None:
            raise Refusal(
                "scheduler.decay_steps counts back from the last step, which is unknown with trainer.max_tokens.",
                "Set scheduler.decay_steps to null, and use scheduler.decay_tokens or decay_ratio.",
            )
        if config.name == "wsd" and config.decay_tokens is not None and not self._budget:
            raise Refusal("scheduler.decay_tokens counts back from a budget of tokens.", "Set trainer.max_tokens.")

    @property
    def _warmup(self) -> int:
        """The number of warm-up updates that precede a torch scheduler's first step."""
        return 0 if self._scheduler_warms_up else self._factor.warmup_steps(self.total)

    @property
    def _length(self) -> int | None:
        """The number of times that a torch scheduler is stepped in the whole run, if known."""
        if self._length_is_in_epochs:
            return self._total_epochs
        return None if self.total is None else max(1, self.total - self._warmup)

    @property
    def _lacks_length(self) -> bool:
        """Whether the torch schedulers need the run's number of steps or of epochs, and that number is unknown."""
        has_auto = targets.is_spec(self._custom) and "auto" in self._custom.values()
        return (self.total is None and needs_length(self._config)) or (has_auto and self._length is None)

    def _current_schedulers(self) -> TorchSchedulers | None:
        """Return the torch schedulers, stepped up to the run's position.

        The result is None if the run uses no torch scheduler, or if the schedule needs a length that is not yet known.
        Newly built schedulers load the saved state if they have the same settings as the schedulers that saved it.
        Otherwise they replay all steps from the run's beginning.
        """
        if not self._uses_torch or self._lacks_length:
            return None
        groups = self._optimizer.groups
        if self._schedulers and self._schedulers.groups != groups:
            self._drop_schedulers()
        is_new = self._schedulers is None
        if self._schedulers is None:
            self._schedulers = TorchSchedulers(self._factory(), groups, self._restart_factor)
            if self._schedulers.equalises_rates:
                cause = f"{self._schedulers.name} replaces the groups' different rates with its own."
                self.notes.append(BlockingNote(cause, "Give the scheduler a list with one rate for each group."))
            if self._config.interval == "epoch" and not self.counts_epochs:
                raise Refusal(
                    "scheduler.interval is epoch, but timm's scheduler counts updates.",
                    "Remove scheduler.interval, or configure timm's scheduler to count epochs.",
                )
        now = self._now()
        position = now.epochs if self.counts_epochs else now.updates - self._warmup
        if is_new and self._saved and self._saved[0] == self._schedulers.fingerprint:
            self._schedulers.restore(self._saved[1], position)
        self._schedulers.advance_to(position, self._observed)
        return self._schedulers

    def _drop_schedulers(self) -> None:
        """Drop the torch schedulers, so that the next use builds new ones. The new ones may load the old state."""
        if self._schedulers and self._schedulers.position:
            self._saved = self._schedulers.fingerprint, self._schedulers.encode()
        self._schedulers = None

    def _factory(self) -> SchedulerFactory:
        if self._custom is None:
            return partial(_one_cycle, self._config, self.total) if self._config.name == "onecycle" else self._plateau
        if not targets.is_spec(self._custom):
            return self._custom
        lengths = {key: self._length for key, value in self._custom.items() if value == "auto"}
        return targets.factory(self._custom | self._warmup_arguments | lengths)

    def _plateau(self, optimizer: torch.optim.Optimizer) -> ReduceLROnPlateau:
        config = self._config
        lowest = [group["lr"] * config.min_ratio for group in optimizer.param_groups]
        settings: Any = {"threshold": config.threshold, "cooldown": config.cooldown, "min_lr": lowest, "eps": 0.0}
        return ReduceLROnPlateau(optimizer, self._monitor.mode, config.gamma, config.patience, **settings)  # type: ignore[arg-type]

    def _watched_name(self, schedulers: TorchSchedulers) -> str:
        """Return the name of the metric that the scheduler watches.

        That is usually the monitored metric. But if the monitored metric is better when higher, as accuracy is, and the
        scheduler has `mode="min"`, then the scheduler watches the validation loss.
        """
        monitor = self._monitor
        mode = getattr(schedulers.first, "mode", monitor.mode)
        if mode == monitor.mode:
            return monitor.name
        if mode == "max":
            raise Refusal(
                f"the scheduler has mode=max, but {monitor.name} is better when lower.", "Set trainer.monitor."
            )
        return monitor.name.rpartition("/")[0] + "/loss"

    def _weight_decay(self, initial: float) -> float:
        """Return the next update's weight decay for a group that began with `initial`."""
        final, now = self._config.final_weight_decay or 0.0, self._now()
        elapsed = max(now.updates / (self.total or math.inf), now.tokens / (self._budget or math.inf))
        return final + (initial - final) * DECAY_SHAPES["cosine"](min(1.0, elapsed))

    def _rescaled(self, rate: float) -> float:
        """Return the rate times the ratio by which the user's code has changed `trainer.lr`."""
        if self._base_lr == self._configured_lr:
            return rate
        if rate == self._configured_lr:  # This avoids rounding, and works for a configured rate of 0.
            return self._base_lr
        return rate * self._base_lr / self._configured_lr if self._configured_lr else rate

    def _notes_on_unused_settings(self) -> list[str]:
        config = self._config
        name = config.name if self._custom is None else "custom"
        unread = [key for schedule, keys in _EXCLUSIVE_SETTINGS.items() if schedule != name for key in keys]
        if name == "onecycle":
            unread.append("min_ratio")
        changed = [f"scheduler.{key}" for key in unread if getattr(config, key) != getattr(SchedulerConfig(), key)]
        notes = [f"{listing(changed)}: no effect with this scheduler"] if changed else []
        if config.warmup_steps and (config.warmup_tokens or config.warmup_ratio is not None):
            other = "warmup_tokens" if config.warmup_tokens else "warmup_ratio"
            notes.append(f"scheduler.warmup_steps has no effect: scheduler.{other} takes its place")
        return notes


def _one_cycle(config: SchedulerConfig, total: Any, optimizer: torch.optim.Optimizer) -> OneCycleLR:
    """Build torch's OneCycleLR, with each group's rate as its peak and the configured warm-up as its rising phase."""
    rising = config.warmup_steps / total if config.warmup_ratio is None else config.warmup_ratio
    rising = min(rising or 0.3, 1.0)
    if math.isclose(rising * total, 1):  # For a rising phase of exactly one step, torch would divide by zero.
        rising -= 1e-9
    has_momentum = "momentum" in optimizer.defaults or "betas" in optimizer.defaults
    peaks = [group["lr"] for group in optimizer.param_groups]
    return OneCycleLR(optimizer, peaks, total, pct_start=rising, cycle_momentum=config.cycle_momentum and has_momentum)
