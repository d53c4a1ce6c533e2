"""Torch schedulers, which act on copies of the optimizers' groups.

So a scheduler can be built once the run's length is known, and built again when that or the config has changed,
whatever the optimizer has learnt in the meantime.
"""

import hashlib
import inspect
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from harness.checkpoint import objects
from harness.errors import HarnessError, Refusal, first_line
from harness.optim.sharded import LiveGroup, Settings

SchedulerFactory = Callable[[torch.optim.Optimizer], Any]


class _NoState:
    """In place of an empty `state`, from which a scheduler would compute a wrong rate."""

    def _refuse(self, *_: Any) -> Any:
        raise Refusal(
            "the scheduler reads optimizer.state, of which each rank has only a part.",
            "Go by its own last_epoch, which counts the updates.",
        )

    __getitem__ = __iter__ = __len__ = __contains__ = get = values = items = keys = _refuse


class TorchSchedulers:
    """One scheduler for each optimizer, at the start of the run."""

    def __init__(self, factory: SchedulerFactory, groups: list[LiveGroup]) -> None:
        self.groups, self.position = groups, 0
        self._copies: dict[LiveGroup, Settings] = {}
        self._added: dict[LiveGroup, set[str]] = {}  # the keys that the scheduler has put in each, such as max_lr
        self._schedulers = []
        for optimizer in dict.fromkeys(group.optimizer for group in groups):
            own = [group for group in groups if group.optimizer is optimizer]
            copies = [group.settings | group.configured | {"params": list(group.settings["params"])} for group in own]
            stand_in = torch.optim.Optimizer(copies, dict(getattr(optimizer.inner, "defaults", {})))
            stand_in.state = _NoState()  # type: ignore[assignment]
            self._copies |= zip(own, stand_in.param_groups, strict=True)
            before = {group: set(self._copies[group]) for group in own}
            self._schedulers.append(_build(factory, stand_in))
            self._added |= {group: self._copies[group].keys() - before[group] for group in own}
        self.first = self._schedulers[0]
        self.watches_a_metric = isinstance(self.first, ReduceLROnPlateau) or "metrics" in _arguments(self.first)
        self.fingerprint = hashlib.sha256(self.encode()).hexdigest()[:16]  # of all that it was built from

    @property
    def levels_the_rates(self) -> bool:
        """Whether it has given one rate to groups that were given different ones. Ask before it moves."""
        rates = [(group.configured["lr"], it.get("initial_lr", it["lr"])) for group, it in self._copies.items()]
        return len({given for given, _ in rates}) > len({rate for _, rate in rates})

    def changes(self, group: LiveGroup) -> Settings:
        """The rate, and whatever else of the group's own settings the scheduler has changed, such as the momentum."""
        copy = self._copies[group]
        changed = [key for key, first in group.configured.items() if key in copy and _differ(copy[key], first)]
        return {key: copy[key] for key in (*changed, "lr")}

    def advance(self, position: int) -> None:
        """Step until it has been stepped this often."""
        while self.position < position and not self.watches_a_metric:
            self._step()

    def observe(self, values: list[float]) -> None:
        """Give a scheduler that watches a metric those of its values that it has not had."""
        for value in values[self.position :] if self.watches_a_metric else ():
            self._step(value)

    def encode(self) -> bytes:
        """Their state, with the settings that they have made."""
        states: list[Any] = [getattr(it, "state_dict", dict)() for it in self._schedulers]
        scheduled = [
            self.changes(group) | {key: it for key, it in copy.items() if key in self._added[group]}
            for group, copy in self._copies.items()
        ]
        try:
            return objects.encode((self.position, states, scheduled))
        except pickle.PickleError:  # it holds a function, say; stepping it again gives the same
            return objects.encode((self.position, None, scheduled))

    def restore(self, content: bytes) -> None:
        """Take the state of schedulers that had the same fingerprint."""
        position, states, scheduled = objects.decode(content, torch.device("cpu"))
        if states is not None and all(hasattr(it, "load_state_dict") for it in self._schedulers):
            self.position = position
            for scheduler, state in zip(self._schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            for copy, settings in zip(self._copies.values(), scheduled, strict=True):
                copy.update(settings)

    def _step(self, *metric: float) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", r"Detected call of `lr_scheduler.step\(\)` before"
            )  # the copy never steps
            for scheduler in self._schedulers:
                try:
                    scheduler.step(*metric)
                except (ValueError, ZeroDivisionError) as error:
                    raise HarnessError(
                        f"{type(scheduler).__name__} fails at its step {self.position + 1}: {first_line(error)}",
                        "Give it the run's length.",
                    ) from None
        self.position += 1


def _build(factory: SchedulerFactory, optimizer: torch.optim.Optimizer) -> Any:
    try:
        scheduler = factory(optimizer)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise Refusal(f"the scheduler's settings do not work: {first_line(error)}") from None
    if not callable(getattr(scheduler, "step", None)):
        raise Refusal(f"the scheduler's function returned a {type(scheduler).__name__}.", "Return a torch scheduler.")
    required = [
        name
        for name, it in _arguments(scheduler).items()
        if it.default is it.empty and it.kind is it.POSITIONAL_OR_KEYWORD
    ]
    if required not in ([], ["metrics"]) and not isinstance(scheduler, ReduceLROnPlateau):
        raise Refusal(
            f"{type(scheduler).__name__}.step needs {required[0]}, which a torch scheduler's does not.",
            "Wrap it in a class whose step() takes no argument.",
        )
    return scheduler


def _arguments(scheduler: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(scheduler.step).parameters)


def _differ(first: Any, second: Any) -> bool:
    return first is not second and not isinstance(first, torch.Tensor) and first != second
