"""The error that stops a model which `engine.schedule=native` cannot run, and helpers to find the line to blame."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from harness.distributed.watchdog import stacks
from harness.errors import Refusal

CURE = "Set engine.schedule=on_demand, which runs such a model as plain PyTorch does."

_latest: list[Refusal] = []  # empty, or the last error that `unsupported` has built


def unsupported(what: str, place: str = "", cure: str = CURE) -> Refusal:
    """Build the error for something that the native schedule cannot do, and record it for `never_swallowed`.

    Args:
        what: A clause that says what the model has done.
        place: The source line to blame. The default is the line of the user's code that is running.
        cure: What the user should change.
    """
    _latest[:] = [Refusal(f"engine.schedule=native cannot go on: {what}, at {place or running_line()}", cure)]
    return _latest[0]


@contextmanager
def never_swallowed() -> Iterator[None]:
    """Return a context that, when it ends, raises any error that `unsupported` has built inside it.

    The user's code may have caught the original error, or `torch.compile` may have wrapped it in another exception.
    """
    _latest.clear()
    try:
        yield
    finally:
        if _latest:
            refusal = _latest.pop()
            raise Refusal(refusal.cause, refusal.cure)


def running_line() -> str:
    """Return the line of the user's code that the main thread is running.

    A CUDA backward calls hooks on a thread of its own, whose stack has no line of the user's code.
    """
    return stacks.place(stacks.of_main_thread(stacks.of_threads()))


def definition_of(function: Callable[..., Any]) -> str:
    """Return the line at which `function` is defined, or its `repr` if it has no Python code."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return str(stacks.Frame(code.co_filename, code.co_firstlineno, code.co_name)) if code else repr(function)


def forward_of(module: nn.Module) -> str:
    """Return the line at which `module` defines `forward`.

    An error blames this line if the fault is noticed only after the forward has returned, such as in the backward.
    """
    return definition_of(type(module).forward)
