"""The error with which the native schedule stops a model that it cannot run, and the line that the error names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from harness.distributed.watchdog import stacks
from harness.errors import Refusal

CURE = "Set engine.schedule=on_demand, which runs such a model as plain PyTorch does."

_made: list[Refusal] = []  # the latest


def unsupported(what: str, place: str = "", cure: str = CURE) -> Refusal:
    """The error for something that the model has done at `place`; by default, at the line that is running."""
    _made[:] = [Refusal(f"engine.schedule=native cannot go on: {what}, at {place or running_line()}", cure)]
    return _made[0]


@contextmanager
def never_swallowed() -> Iterator[None]:
    """A refusal inside the block ends it, even if the user's code has caught it or the compiler has wrapped it."""
    _made.clear()
    try:
        yield
    finally:
        if _made:
            raise Refusal(_made[0].cause, _made.pop().cure)


def running_line() -> str:
    """The user's line that is running. A CUDA backward calls hooks on a thread of its own, whose stack lacks it."""
    return stacks.place(stacks.of_main_thread(stacks.of_threads()))


def definition_of(function: Callable[..., Any]) -> str:
    """The line at which a function or a method is defined."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return str(stacks.Frame(code.co_filename, code.co_firstlineno, code.co_name)) if code else repr(function)


def forward_of(module: nn.Module) -> str:
    """The line at which a module's `forward` is defined, for a fault that shows only once the module has run."""
    return definition_of(type(module).forward)
