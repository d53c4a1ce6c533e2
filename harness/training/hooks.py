"""Calling the callbacks, and agreeing across the ranks on whether any callback has asked to save or to stop."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from harness import liveness, seeding
from harness.callbacks.base import Callback
from harness.config import targets
from harness.distributed.world import World
from harness.errors import Refusal, listing, suggest
from harness.training.argument_checks import takes

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class CallbackRunner:
    """Holds a run's callbacks, and calls them in the order in which they were added.

    Args:
        given: The callbacks by name. Each is an object, or a dict with a `_target_` that builds the object.
        trainer: The Trainer, which is every hook's first argument.
        seed: The run's seed.
        world: The job's ranks.

    Attributes:
        notes: Notes for the user about methods that look like hooks, but are never called.
        takes_requests: Whether `agree` makes an all-reduce after each round of callbacks. It must if any callback may
            ask to save or to stop. It also must if any callback has `on_checkpoint_saved`, since the ranks have to
            agree on when a background save is complete.
    """

    def __init__(self, given: Mapping[str, Any], trainer: Any, seed: int, world: World) -> None:
        self._trainer, self._seed, self._world = trainer, seed, world
        self.callbacks: dict[str, Any] = {}
        self.notes: list[str] = []
        self.running: str | None = None  # The name of the hook that is being called, if any.
        self.takes_requests = False
        self._methods: dict[str, dict[str, Callable[..., Any]]] = {hook: {} for hook in HOOKS}
        self._save = self._stop = False
        for name, value in given.items():
            with seeding.preserved(world.device):
                seeding.seed_all(seeding.derive(seed, "callback", name), world.device)
                self.add(name, targets.factory(value)() if targets.is_spec(value) else value)

    @property
    def users_callbacks(self) -> list[str]:
        """The names of the callbacks that are not built in."""
        modules = {name: type(callback).__module__ for name, callback in self.callbacks.items()}
        return [name for name, module in modules.items() if not module.startswith("harness.callbacks.")]

    def has(self, hook: str) -> bool:
        """Return whether any callback defines the method `hook`."""
        return bool(self._methods[hook])

    def add(self, name: str, callback: Any) -> None:
        """Add `callback` after the others, or in place of the callback that has this `name`.

        Raises:
            Refusal: The callback has no hook, or a hook does not take its arguments.
        """
        if isinstance(callback, type):
            raise Refusal(f"callbacks.{name} is a class.", f"Pass an instance: {callback.__name__}().")
        methods = {hook: getattr(callback, hook) for hook in HOOKS if _defines(callback, hook)}
        unknown_hooks = [member for member in dir(callback) if member.startswith("on_") and member not in HOOKS]
        if not methods and not (hasattr(callback, "state_dict") and not unknown_hooks):
            hint = suggest(unknown_hooks[0], HOOKS) if unknown_hooks else f"Give it any of: {listing(HOOKS)}."
            raise Refusal(f"callbacks.{name} has no method that would ever be called.", hint)
        self.notes += [
            f"callbacks.{name}.{member} is never called. {suggest(member, HOOKS)}" for member in unknown_hooks
        ]
        for hook, method in methods.items():
            arguments = list(inspect.signature(getattr(Callback, hook)).parameters)[1:]
            if not takes(method, arguments):
                cure = f"Define it with (self, {', '.join(arguments)})."
                raise Refusal(f"callbacks.{name}.{hook} does not take its arguments.", cure)
            self._methods[hook][name] = method
        self.callbacks[name] = callback
        self.takes_requests |= getattr(callback, "makes_requests", True) or "on_checkpoint_saved" in methods

    def call(self, hook: str, step: int, *args: Any) -> None:
        """Collective. Call the method `hook` of every callback that has it, with the Trainer and `args`.

        Inside a hook, the global random generators are seeded from `step`, with the same seed on all ranks. Afterwards
        the generators are restored. So a callback draws the same numbers after a resume on any number of ranks, and its
        draws do not change the run's dropout masks.
        """
        for name, method in self._methods[hook].items():
            with liveness.phase(f"callback {name}"), seeding.preserved(self._world.device):
                seeding.seed_all(seeding.derive(self._seed, "callback", name, hook, step), self._world.device)
                self.running = hook
                try:
                    method(self._trainer, *args)
                finally:
                    self.running = None

    def request(self, save: bool = False, stop: bool = False) -> None:
        """Record that this rank asks to `save` or to `stop`. The next `agree` tells the other ranks.

        Raises:
            Refusal: Every callback has declared that it makes no requests, so `agree` would not tell the other ranks.
        """
        if not self.takes_requests:
            raise Refusal(
                "a save or a stop was requested, but there is no callback that makes requests.",
                "Remove the callback's `makes_requests = False`. In your own loop, call `save` or leave the loop.",
            )
        self._save, self._stop = self._save or save, self._stop or stop

    def agree(self, published: bool) -> tuple[bool, ...]:
        """Collective. Return three flags, each of which is true if it is true on any rank.

        The flags say whether a callback has asked to save since the last call, whether a callback has asked to stop,
        and whether the last checkpoint's background write is complete. `published` is this rank's value of the third
        flag. Unless `takes_requests` is true, nothing is sent, and all three flags are false.
        """
        if not self.takes_requests:
            return False, False, False
        liveness.announce("the end of the callbacks")
        totals = self._world.all_reduce_sum([self._save, self._stop, published])
        self._save = self._stop = False
        return tuple(map(bool, totals))


def _defines(callback: Any, hook: str) -> bool:
    """Return whether the callback has this hook, not counting the empty one that it may inherit from `Callback`."""
    method = getattr(callback, hook, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Callback, hook)
