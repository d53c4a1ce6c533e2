"""Runs torch's learning rate schedulers on copies of the optimizers' parameter groups.

A torch scheduler writes to its optimizer's groups. Here the scheduler gets a stand-in optimizer whose groups are
copies, and `Schedule` reads the scheduled rates from those copies. A scheduler can therefore be built once the run's
length is known, and built again when the length or the config has changed, whatever has happened to the real optimizer
in the meantime.
"""

import hashlib
import inspect
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import MultiplicativeLR, OneCycleLR, ReduceLROnPlateau

from harness.checkpoint.format import objects
from harness.config import targets
from harness.errors import HarnessError, Refusal, first_line
from harness.liveness import heartbeat
from harness.optim.sharded import LiveGroup, Settings

SchedulerFactory = Callable[[torch.optim.Optimizer], Any]


class _UnreadableState:
    """The stand-in optimizer's `state`, which refuses every read.

    If `state` were an empty dict, a scheduler that reads it would silently compute a wrong rate.
    """

    def _refuse(self, *_: Any) -> Any:
        raise Refusal(
            "the scheduler reads optimizer.state, of which each rank has only a part.",
            "Have the scheduler use its own last_epoch, which counts the updates.",
        )

    __getitem__ = __iter__ = __len__ = __contains__ = get = values = items = keys = _refuse


class _Timms:
    """Gives a timm `scheduler` the interface of a torch scheduler, and steps it as timm's training script does."""

    def __init__(self, scheduler: Any) -> None:
        self.inner, self._count = scheduler, 0

    def step(self) -> None:
        self._count += 1
        (self.inner.step if self.inner.t_in_epochs else self.inner.step_update)(self._count)

    def state_dict(self) -> dict[str, Any]:
        # The inner state includes the scheduler's settings, so `TorchSchedulers.fingerprint` covers them.
        return {"count": self._count, "inner": self.inner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state["inner"])
        self._count = state["count"]


def is_timms_by_epoch(custom: Any) -> bool:
    """Return whether `custom` is a `_target_` spec of a timm scheduler that counts epochs, which is timm's default."""
    if not targets.is_spec(custom):
        return False
    arguments = targets.arguments_of(targets.locate(custom["_target_"], "scheduler")) or {}
    return any(key in arguments and custom.get(key, True) for key in ("t_in_epochs", "step_on_epochs"))


class TorchSchedulers:
    """The torch schedulers that schedule a run's parameter `groups`: one for each optimizer that owns such a group.

    `factory` builds each scheduler. The schedulers start at step 0, even in the middle of a run, and `advance_to` or
    `restore` then brings them to the run's step. Schedulers that watch a metric start from `restart_factor` times the
    configured rates, but keep the limits that they have derived from those rates.

    Attributes:
        first: The first optimizer's scheduler. One factory builds all schedulers, so the first one shows the type and
            settings of them all.
        name: The name of the schedulers' class.
        counts_epochs: For timm's schedulers, whether they count epochs and not updates. It is None for other
            schedulers, which do not say.
        position: The number of times that the schedulers have been stepped.
        watches_a_metric: Whether the schedulers are stepped with a validation metric, and not after each update or
            epoch.
        fingerprint: A hash of the schedulers' initial state. A saved state fits only schedulers with the same
            fingerprint.
    """

    def __init__(self, factory: SchedulerFactory, groups: list[LiveGroup], restart_factor: float) -> None:
        self.groups = groups
        self.position = 0
        self._copies: dict[LiveGroup, Settings] = {}
        self._schedulers, self._stand_ins = [], []
        self._original_keys: dict[LiveGroup, set[str]] = {}  # each copy's keys before a scheduler added any
        for optimizer in dict.fromkeys(group.optimizer for group in groups):
            own = [group for group in groups if group.optimizer is optimizer]
            copies = [group.settings | group.configured | {"params": list(group.settings["params"])} for group in own]
            stand_in = torch.optim.Optimizer(copies, dict(getattr(optimizer.inner, "defaults", {})))
            stand_in.state = _UnreadableState()  # type: ignore[assignment]
            self._copies |= zip(own, copies, strict=True)
            self._original_keys |= zip(own, map(set, copies), strict=True)
            self._stand_ins.append(stand_in)
            self._schedulers.append(_build(factory, stand_in))
        self.first = self._schedulers[0]
        timms = self.first.inner if isinstance(self.first, _Timms) else None
        self.name = type(timms or self.first).__name__
        self.counts_epochs: bool | None = timms and bool(timms.t_in_epochs)
        takes_metrics = "metrics" in inspect.signature(self.first.step).parameters
        self.watches_a_metric = isinstance(self.first, ReduceLROnPlateau) or takes_metrics
        self.fingerprint = hashlib.sha256(self.encode()).hexdigest()[:16]
        if self.watches_a_metric:
            for copy in self._copies.values():
                copy["lr"] = copy["lr"] * restart_factor

    @property
    def equalises_rates(self) -> bool:
        """Whether the schedulers have given one rate to groups that had different rates.

        Read this before the schedulers' first step.
        """
        configured = {group.configured["lr"] for group in self._copies}
        return len(configured) > len({copy.get("initial_lr", copy["lr"]) for copy in self._copies.values()})

    def changes(self, group: LiveGroup) -> Settings:
        """Return the scheduled rate of `group`, and any other setting that has been scheduled, such as momentum."""
        copy = self._copies[group]
        changed = [key for key, initial in group.configured.items() if key in copy and _differ(copy[key], initial)]
        return {key: copy[key] for key in (*changed, "lr")}

    def added(self, group: LiveGroup) -> Settings:
        """Return the entries that the scheduler has added to `group`, such as `initial_lr`."""
        return {key: value for key, value in self._copies[group].items() if key not in self._original_keys[group]}

    def advance_to(self, position: int, metrics: list[float]) -> None:
        """Step the schedulers until they have made `position` steps.

        Schedulers that watch a metric ignore `position`. They are stepped once with each value of `metrics` that they
        have not seen yet.
        """
        if self.watches_a_metric:
            for value in metrics[self.position :]:
                self._step(value)
            return
        if isinstance(self.first, OneCycleLR):  # OneCycleLR raises an error if it is stepped past its end.
            position = min(position, self.first.total_steps - 1)
        while self.position < position:
            heartbeat()
            self._step()

    def encode(self) -> bytes:
        """Return the schedulers' state, with the settings that they have changed in or added to the groups."""
        states: list[Any] = [getattr(scheduler, "state_dict", dict)() for scheduler in self._schedulers]
        scheduled = [self.changes(group) | self.added(group) for group in self._copies]
        try:
            return objects.encode((self.position, states, scheduled))
        except pickle.PickleError:  # The state may hold a function. A resume then replays the steps instead.
            return objects.encode((self.position, None, scheduled))

    def restore(self, content: bytes, wanted: int) -> None:
        """Load `content`, which `encode` returned for schedulers with the same fingerprint.

        If the schedulers' state could not be saved or cannot be loaded, nothing changes, and `advance_to` replays the
        steps. The same holds if that state is past the position `wanted`, as it may be once the warm-up has grown. It
        also holds if the state leaves out a function, since the fingerprint does not show whether that has changed.
        """
        position, states, scheduled = objects.decode(content, torch.device("cpu"))
        # MultiplicativeLR goes on from its last rate, so its present function says nothing about the steps so far.
        may_differ = _omits_function(states) and not isinstance(self.first, MultiplicativeLR)
        is_usable = states is not None and (self.watches_a_metric or (position <= wanted and not may_differ))
        if is_usable and all(hasattr(scheduler, "load_state_dict") for scheduler in self._schedulers):
            self.position = position
            for scheduler, state in zip(self._schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            for copy, settings in zip(self._copies.values(), scheduled, strict=True):
                copy.update(settings)

    def _step(self, *metric: float) -> None:
        with warnings.catch_warnings():
            # torch warns because the stand-in optimizer is never stepped.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            for scheduler in self._schedulers:
                try:
                    scheduler.step(*metric)
                except (ValueError, ZeroDivisionError) as error:
                    raise HarnessError(
                        f"{type(scheduler).__name__} fails at its step {self.position + 1}: {first_line(error)}",
                        "Give the scheduler the run's length.",
                    ) from None
        self.position += 1
        written = {name for stand_in in self._stand_ins for name in vars(stand_in) if not name.startswith("_")}
        if written := written - {"defaults", "param_groups", "state", "step"}:
            cause = f"{self.name} sets optimizer.{min(written)}, but a scheduler can change only the param_groups."
            raise Refusal(cause, "Keep that setting in the groups, or set it from a callback.")


def _build(factory: SchedulerFactory, optimizer: torch.optim.Optimizer) -> Any:
    """Call the factory, and refuse a result that cannot be stepped like a torch scheduler."""
    try:
        scheduler = factory(optimizer)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise Refusal(f"the scheduler's settings do not work: {first_line(error)}") from None
    if isinstance(scheduler, tuple) and len(scheduler) == 2:  # timm's `create_scheduler_v2` adds the number of epochs.
        scheduler = scheduler[0]
    if hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs"):
        if hasattr(scheduler, "lr_scheduler"):
            raise Refusal("timm's PlateauLRScheduler cannot be resumed.", "Use scheduler=plateau, which it imitates.")
        return _Timms(scheduler)
    if not callable(getattr(scheduler, "step", None)):
        raise Refusal(f"the scheduler's function returned a {type(scheduler).__name__}.", "Return a torch scheduler.")
    required = [
        name
        for name, argument in inspect.signature(scheduler.step).parameters.items()
        if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
    ]
    if required not in ([], ["metrics"]) and not isinstance(scheduler, ReduceLROnPlateau):
        raise Refusal(
            f"{type(scheduler).__name__}.step needs {required[0]}, which a torch scheduler's does not.",
            "Wrap the scheduler in a class whose step() takes no argument.",
        )
    return scheduler


def _omits_function(state: Any) -> bool:
    """Return whether `state` has the state of a torch scheduler that may follow a function, as `LambdaLR` does."""
    if isinstance(state, dict):
        return bool({"lr_lambdas", "_scale_fn_custom"} & state.keys()) or _omits_function(list(state.values()))
    return isinstance(state, list) and any(map(_omits_function, state))


def _differ(first: Any, second: Any) -> bool:
    """Return whether two values of a setting differ. If `first` is a tensor, they count as equal."""
    return first is not second and not isinstance(first, torch.Tensor) and first != second
