"""The learning rate of each group at each update.

A schedule never writes to the optimizer for good. It gives the changes that are in force during one step: the group's
own rate, or what a torch scheduler has made of it, times a factor that depends on the number of updates made.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from harness.checkpoint.dcp import SaveItem
from harness.checkpoint.register import SavedState, State
from harness.config import targets
from harness.config.schema import SchedulerConfig
from harness.errors import Refusal, listing
from harness.optim.sharded import LiveGroup, Settings, ShardOptimizer
from harness.optim.torch_schedulers import SchedulerFactory, TorchSchedulers

_SAVED = "state.scheduler"
_WARM_UP = ("warmup_steps", "warmup_ratio")
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda elapsed: 1 - elapsed,
    "cosine": lambda elapsed: (1 + math.cos(math.pi * elapsed)) / 2,
    "sqrt": lambda elapsed: 1 - math.sqrt(elapsed),
}
# The settings that each schedule reads, of those that the first release lacked.
_OWN_SETTINGS = {
    "wsd": ("decay_ratio", "decay_steps", "decay_shape"),
    "onecycle": ("cycle_momentum",),
    "plateau": ("patience", "threshold", "cooldown"),
    "custom": ("interval",),
}


class Moment(NamedTuple):
    """How far a run has come."""

    updates: int
    epochs: int


class Monitor(NamedTuple):
    """The validation metric that says which checkpoint is best."""

    name: str
    mode: str  # min or max


class Update(NamedTuple):
    """What a schedule gives for one update."""

    changes: dict[LiveGroup, Settings]  # to the groups' own settings, for the time of the step
    rates: dict[str, float]  # by label
    lr: float  # the main group's


def needs_length(config: SchedulerConfig) -> bool:
    """Whether the schedule depends on how long the run is."""
    by_name = config.name in ("cosine", "linear", "wsd", "onecycle")
    return by_name or bool(config.warmup_ratio) or "auto" in (config.custom or {}).values()


def warmup_steps(config: SchedulerConfig, total: int | None) -> int:
    """The updates of the warm-up, in a run of `total` steps."""
    return config.warmup_steps if config.warmup_ratio is None else _share(config.warmup_ratio, total or 0)


def factor(config: SchedulerConfig, updates: int, total: int | None) -> float:
    """The share of a group's rate for the update that follows `updates` others, in a run of `total` steps."""
    warmup = warmup_steps(config, total)
    if updates < warmup:
        return (updates + 1) / warmup
    if config.name == "step":
        return config.gamma ** ((updates - warmup) // config.step_size)
    if config.name not in ("cosine", "linear", "wsd") or total is None:
        return 1.0
    start, shape = warmup, config.name
    if config.name == "wsd":
        length = _share(config.decay_ratio, total) if config.decay_steps is None else config.decay_steps
        start, shape = max(warmup, total - length), config.decay_shape  # type: ignore[assignment]
    if updates < start:
        return 1.0
    elapsed = min(1.0, (updates - start) / max(1, total - start))
    return config.min_ratio + (1 - config.min_ratio) * _SHAPES[shape](elapsed)


class Schedule:
    """`custom` is the user's torch scheduler, as a spec or a function, or None. `now` tells how far the run is."""

    def __init__(
        self,
        config: SchedulerConfig,
        custom: Any,
        optimizer: ShardOptimizer,
        now: Callable[[], Moment],
        monitor: Monitor,
        total: int | None,
    ) -> None:
        self._config, self._custom, self._optimizer, self._now = config, custom, optimizer, now
        self._monitor, self.total = monitor, total
        self._total_epochs: int | None = None
        self._schedulers: TorchSchedulers | None = None
        self._saved: tuple[str, bytes] | None = None  # a loaded fingerprint and state, until a scheduler takes them
        self._observed: list[float] = []  # the metric of each validation, for a scheduler that watches one
        self._is_torchs = custom is not None or config.name in ("onecycle", "plateau")
        self._own_warm_up = {key: getattr(config, key) for key in _WARM_UP if self._takes(key) and getattr(config, key)}
        self.notes = list(self._idle_settings())
        rated = [group for group in optimizer.groups if group.configured.get("lr") is not None]
        if len(rated) < len(optimizer.groups) and (custom is not None or config != SchedulerConfig()):
            raise Refusal("the optimizer has no learning rate to schedule.", "Set optimizer.lr, or use no scheduler.")
        usual = [group for group in rated if group.label in ("default", "muon")]
        self._main = usual[0] if usual else max(rated, key=lambda it: it.configured["lr"], default=None)
        self._configured_lr = self.base_lr = self._main.configured["lr"] if self._main else 0.0
        if total or not needs_length(config):
            self._current()  # refuses what does not work

    @property
    def watches_a_metric(self) -> bool:
        """Whether validations move it."""
        schedulers = self._current()
        return schedulers is not None and schedulers.watches_a_metric

    @property
    def mark(self) -> int:
        """A number that differs between ranks whose rates the user's code has set differently."""
        groups = self._optimizer.groups
        rates = [it.settings["lr"] for it in groups if it.configured.get("lr") is not None]
        return hash((self.base_lr, *(rate for rate in rates if isinstance(rate, int | float))))

    def describe(self) -> str:
        """For the start-up lines."""
        schedulers, warmup = self._current(), self._warmup
        words = [type(schedulers.first).__name__ if schedulers and self._custom is not None else self._config.name]
        if schedulers and schedulers.watches_a_metric:
            words.append(f"watching {self._watched(schedulers)}")
        elif self._custom is not None:
            words.append(f"stepped after each {'epoch' if self._config.interval == 'epoch' else 'update'}")
        return ", ".join([*words, *([f"after {warmup} updates of warm-up"] if warmup else [])])

    def watch(self, monitor: Monitor) -> None:
        """Follow another metric from now on, if the scheduler watches one."""
        if monitor != self._monitor:
            self._monitor = monitor
            self.forget_scores()

    def forget_scores(self) -> None:
        """Have a scheduler that watches a metric start anew, as later scores do not compare with the earlier ones."""
        self._set_aside()
        self._saved = None if self._observed else self._saved
        self._observed = []

    def set_length(self, total: int | None, epochs: int | None) -> None:
        """Give the run's length, once the data has shown it. None if it has no end in sight."""
        if (total, epochs) != (self.total, self._total_epochs):
            self.total, self._total_epochs = total, epochs
            self._set_aside()

    def require_length(self) -> None:
        """Refuse a schedule that needs a length if there is none, or that ends before the run does."""
        if self.total is None and needs_length(self._config):
            raise Refusal(
                f"scheduler={self._config.name} needs a length, and a stream or a loop of your own has none.",
                "Set trainer.max_steps.",
            )
        schedulers = self._current()
        if schedulers and isinstance(first := schedulers.first, OneCycleLR) and first.total_steps < (self._length or 0):
            raise Refusal(
                f"OneCycleLR ends after {first.total_steps} steps, but the run needs {self._length}.",
                "Set its total_steps to that, or to auto.",
            )

    def next_update(self) -> Update:
        """The settings of the next update."""
        schedulers, updates = self._current(), self._now().updates
        share = (
            1.0 if self._config.name == "onecycle" or self._own_warm_up else factor(self._config, updates, self.total)
        )
        changes, rates, main = {}, {}, 0.0
        for group in self._optimizer.groups:
            own, first = group.settings.get("lr"), group.configured.get("lr")
            if first is None:  # it sets its own
                rates[group.label] = main = float(own or 0.0)
                continue
            change: Settings = schedulers.changes(group) if schedulers else {"lr": own}
            if schedulers and own != first and first:  # the user's code has moved it
                change["lr"] = change["lr"] * own / first
            change["lr"] = self._rescaled(change["lr"]) * share
            rates.setdefault(group.label, float(change["lr"]))
            if len(change) > 1 or change["lr"] != own:
                changes[group] = change
        return Update(changes, rates, rates.get(self._main.label, 0.0) if self._main else main)

    def set_lr(self, lr: float) -> None:
        """Give the next update this rate. Later ones, and the other groups, keep their proportion to it."""
        if not (math.isfinite(lr) and lr >= 0):
            raise Refusal(f"the learning rate cannot be {lr}.", "Set a number, at least 0.")
        before, self.base_lr = self.base_lr, 1.0
        share = self.next_update().lr if self._main else 0.0
        self.base_lr = lr / share if share else before
        if lr and not share:
            raise Refusal("the schedule has reached a rate of 0, which no factor raises.", "Use scheduler=constant.")

    def observe(self, metrics: dict[str, float]) -> None:
        """Take a validation's metrics, which must be the same on all ranks."""
        schedulers = self._current()
        if schedulers and schedulers.watches_a_metric and self._now().updates >= self._warmup:
            if (name := self._watched(schedulers)) not in metrics:
                raise Refusal(f"the scheduler watches {name}, which is no metric.", "Set trainer.monitor.")
            self._observed.append(metrics[name])

    def state_dict(self) -> State:
        """The base rate and the one that the config gave; and a torch scheduler's state."""
        info: dict[str, Any] = {"base_lr": self.base_lr, "configured_lr": self._configured_lr}
        saved = (self._schedulers.fingerprint, self._schedulers.encode()) if self._schedulers else self._saved
        if saved is None:
            return State(info=info)
        info |= {"fingerprint": saved[0], "monitor": list(self._monitor), "observed": list(map(repr, self._observed))}
        content = torch.frombuffer(bytearray(saved[1]), dtype=torch.uint8)
        return State([SaveItem.whole(_SAVED, content)] if self._optimizer.is_main else [], info)

    def load_state_dict(self, saved: SavedState) -> None:
        """A rate that was set during the run stays set, unless the config now gives another than it did."""
        info = saved.info or {}
        self.base_lr = info["base_lr"] if info.get("configured_lr") == self._configured_lr else self._configured_lr
        self._schedulers, self._saved = None, None
        self._observed = list(map(float, info.get("observed", [])))
        if "fingerprint" in info:
            self._monitor = Monitor(*info["monitor"]) if self._observed else self._monitor
            self._saved = info["fingerprint"], saved.tensors.tensor(_SAVED).numpy().tobytes()

    @property
    def _warmup(self) -> int:
        return 0 if self._config.name == "onecycle" or self._own_warm_up else warmup_steps(self._config, self.total)

    @property
    def _length(self) -> int | None:
        """How often a torch scheduler is stepped in the run."""
        if self._config.interval == "epoch":
            return self._total_epochs
        return None if self.total is None else max(1, self.total - self._warmup)

    def _current(self) -> TorchSchedulers | None:
        """The torch schedulers, at the run's present place. Those without a saved state are stepped up to it."""
        if not self._is_torchs or (self.total is None and needs_length(self._config)):
            return None
        groups = self._optimizer.groups
        if self._schedulers is not None and self._schedulers.groups != groups:
            self._set_aside()
        if self._schedulers is None:
            self._schedulers = TorchSchedulers(self._factory(), groups)
            if self._schedulers.levels_the_rates:
                name = type(self._schedulers.first).__name__
                self.notes.append(f"{name} replaces the groups' different rates with its own; give it a list of them")
            if self._saved and self._saved[0] == self._schedulers.fingerprint:
                self._schedulers.restore(self._saved[1])
        now = self._now()
        position = now.epochs if self._config.interval == "epoch" else now.updates - self._warmup
        is_cycle = isinstance(self._schedulers.first, OneCycleLR)  # it raises an error past its end
        self._schedulers.advance(min(position, self._schedulers.first.total_steps - 1) if is_cycle else position)
        self._schedulers.observe(self._observed)
        return self._schedulers

    def _set_aside(self) -> None:
        if self._schedulers and self._schedulers.position:
            self._saved = self._schedulers.fingerprint, self._schedulers.encode()
        self._schedulers = None

    def _factory(self) -> SchedulerFactory:
        if self._custom is None:
            return partial(_one_cycle, self._config, self.total) if self._config.name == "onecycle" else self._plateau
        if not targets.is_spec(self._custom):
            return self._custom
        lengths = {key: self._length for key, value in self._custom.items() if value == "auto"}
        return targets.factory(self._custom | self._own_warm_up | lengths)

    def _plateau(self, optimizer: torch.optim.Optimizer) -> ReduceLROnPlateau:
        config, mode = self._config, self._monitor.mode
        lowest = [group["lr"] * config.min_ratio for group in optimizer.param_groups]
        settings: Any = {"threshold": config.threshold, "cooldown": config.cooldown, "min_lr": lowest, "eps": 0.0}
        return ReduceLROnPlateau(optimizer, mode, config.gamma, config.patience, **settings)  # type: ignore[arg-type]

    def _watched(self, schedulers: TorchSchedulers) -> str:
        """The monitored metric if the scheduler wants it to move the same way; otherwise the loss."""
        mode = getattr(schedulers.first, "mode", self._monitor.mode)
        if mode != self._monitor.mode and mode == "max":
            raise Refusal(
                f"the scheduler has mode=max, but {self._monitor.name} is better when lower.", "Set trainer.monitor."
            )
        return self._monitor.name if mode == self._monitor.mode else self._monitor.name.rpartition("/")[0] + "/loss"

    def _rescaled(self, rate: float) -> float:
        """By as much as the user's code has moved `trainer.lr`."""
        if self.base_lr == self._configured_lr:
            return rate
        if rate == self._configured_lr:
            return self.base_lr
        return rate * self.base_lr / self._configured_lr if self._configured_lr else rate

    def _takes(self, argument: str) -> bool:
        return targets.is_spec(self._custom) and targets.accepts(self._custom, argument)

    def _idle_settings(self) -> list[str]:
        config, name = self._config, "custom" if self._custom is not None else self._config.name
        others = [key for owner, keys in _OWN_SETTINGS.items() if owner != name for key in keys]
        others += ["min_ratio"] if name == "onecycle" else []
        idle = [f"scheduler.{key}" for key in others if getattr(config, key) != getattr(SchedulerConfig(), key)]
        notes = [f"{listing(idle)}: no effect with this scheduler"] if idle else []
        if config.warmup_steps and config.warmup_ratio is not None:
            notes.append("scheduler.warmup_steps has no effect: scheduler.warmup_ratio takes its place")
        return notes


def _one_cycle(config: SchedulerConfig, total: Any, optimizer: torch.optim.Optimizer) -> OneCycleLR:
    """torch's, with each group's rate as its peak, and the warm-up as its rising phase."""
    rising = config.warmup_steps / total if config.warmup_ratio is None else config.warmup_ratio
    rising = min(rising or 0.3, 1.0)
    if math.isclose(rising * total, 1):  # torch would divide by the length of a phase that ends where it begins
        rising -= 1e-9
    has_momentum = "momentum" in optimizer.defaults or "betas" in optimizer.defaults
    peaks = [group["lr"] for group in optimizer.param_groups]
    return OneCycleLR(optimizer, peaks, total, pct_start=rising, cycle_momentum=config.cycle_momentum and has_momentum)


def _share(ratio: float, total: int) -> int:
    return math.ceil(round(ratio * total, 6))
