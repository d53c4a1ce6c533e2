"""Calling the callbacks, and agreeing across the ranks on what they ask for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from harness import pulse, seeding
from harness.callbacks.base import Callback
from harness.config import targets
from harness.distributed.world import World
from harness.errors import Refusal, listing, suggest

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Requests(NamedTuple):
    """What any rank has asked for, or has to tell."""

    save: bool = False
    stop: bool = False
    published: bool = False  # the last checkpoint's background write is complete


class Hooks:
    """The callbacks, by name, in the order in which they are called. Each is given as itself or as a spec."""

    def __init__(self, given: Mapping[str, Any], trainer: Any, seed: int, world: World) -> None:
        self._trainer, self._seed, self._world = trainer, seed, world
        self.callbacks: dict[str, Any] = {}
        self.notes: list[str] = []
        self.running: str | None = None  # the hook that is being called
        self.takes_requests = False
        self._methods: dict[str, dict[str, Callable[..., Any]]] = {hook: {} for hook in HOOKS}
        self._save = self._stop = False
        for name, value in given.items():
            with seeding.preserved(world.device):
                seeding.seed_all(seeding.derive(seed, "callback", name), world.device)
                self.add(name, targets.factory(value)() if targets.is_spec(value) else value)

    def add(self, name: str, callback: Any) -> None:
        """Check a callback, and call it after the others. It replaces one of the same name."""
        if isinstance(callback, type):
            raise Refusal(f"callbacks.{name} is a class.", f"Pass an instance: {callback.__name__}().")
        methods = {hook: getattr(callback, hook) for hook in HOOKS if _defines(callback, hook)}
        strangers = [it for it in dir(callback) if it.startswith("on_") and it not in HOOKS]
        if not methods and not (hasattr(callback, "state_dict") and not strangers):
            hint = suggest(strangers[0], HOOKS) if strangers else f"Give it any of: {listing(HOOKS)}."
            raise Refusal(f"callbacks.{name} has no method that would ever be called.", hint)
        self.notes += [f"callbacks.{name}.{it} is never called. {suggest(it, HOOKS)}" for it in strangers]
        for hook, method in methods.items():
            _require_signature(f"callbacks.{name}.{hook}", method, getattr(Callback, hook))
            self._methods[hook][name] = method
        self.callbacks[name] = callback
        self.takes_requests |= getattr(callback, "makes_requests", True) or "on_checkpoint_saved" in methods

    def call(self, hook: str, step: int, *args: Any) -> None:
        """Collective, if the callbacks make it so. Call the hook of each that has it.

        Inside it the global generators are seeded from the step, alike on all ranks, and afterwards they are put back.
        So what a callback draws resumes exactly on any rank count, and does not move the run's dropout masks.
        """
        for name, method in self._methods[hook].items():
            with pulse.phase(f"callback {name}"), seeding.preserved(self._world.device):
                seeding.seed_all(seeding.derive(self._seed, "callback", name, hook, step), self._world.device)
                self.running = hook
                try:
                    method(self._trainer, *args)
                finally:
                    self.running = None

    def request(self, save: bool = False, stop: bool = False) -> None:
        """Note a request of this rank, for the next `agree`."""
        if not self.takes_requests:
            raise Refusal(
                "a save or a stop was requested, but there is no callback that makes requests.",
                "Remove the callback's `makes_requests = False`. In your own loop, call `save` or leave the loop.",
            )
        self._save, self._stop = self._save or save, self._stop or stop

    def agree(self, published: bool = False) -> Requests:
        """Collective. What any rank has requested since the last call. Costs nothing if no callback could have."""
        if not self.takes_requests:
            return Requests()
        pulse.announce("the end of the callbacks")
        own, self._save, self._stop = Requests(self._save, self._stop, published), False, False
        return Requests(*map(bool, self._world.all_reduce_sum(list(own))))


def _defines(callback: Any, hook: str) -> bool:
    """Whether it has the hook, other than as the empty one of a base class `Callback`."""
    method = getattr(callback, hook, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Callback, hook)


def _require_signature(name: str, method: Callable[..., Any], model: Callable[..., Any]) -> None:
    arguments = list(inspect.signature(model).parameters)[1:]
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        raise Refusal(
            f"{name} does not take its arguments.", f"Define it with (self, {', '.join(arguments)})."
        ) from None
    except ValueError:  # functions written in C have no signature
        pass
