"""`engine.compile`: what is compiled, and telling the user when torch compiles it again."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from harness import pulse
from harness.compat import dynamo_names
from harness.errors import listing

P = ParamSpec("P")
T = TypeVar("T")
_MOST_NOTES = 5

_active: "Compiler | None" = None  # that of the engine which is running its model


class Compiler:
    """Compiles an engine's modules and losses. It adds to `notes` when a pass has had to compile again."""

    def __init__(self, notes: list[str]) -> None:
        self._notes, self._noted = notes, 0
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._misses = dynamo_names.guard_failures()
        self._purposes: set[Hashable] = set()
        self.recompilations = 0

    def forward_of(self, module: nn.Module, name: str, is_unit: bool) -> Callable[..., Any]:
        """Modules of one class and size share their compiled code.

        Only units get the compiler's own random numbers. Release 0.1.0 compiled nothing else, and its runs must resume
        with the same dropout masks.
        """
        kind: Any = type(module), tuple(it.shape for it in module.parameters()), is_unit
        options = None if is_unit else {"fallback_random": True}
        return functools.partial(self.caller(kind, name, options), module.forward)

    def caller(self, kind: Hashable, name: str, options: dict[str, Any] | None = None) -> Callable[..., Any]:
        """A compiled function that calls its first argument with the others.

        torch keeps a few variants for each code object, and runs any others uncompiled. Blocks of several sizes, in
        training and validation, would use those up. So each kind gets a code object of its own.
        """
        if kind not in self._compiled:
            code = _call.__code__.replace(co_name=re.sub(r"\W", "_", name))
            self._compiled[kind] = torch.compile(FunctionType(code, globals()), options=options)
        return self._compiled[kind]

    @contextlib.contextmanager
    def running(self, purpose: Hashable) -> Iterator[None]:
        """Around one run of the model. The first with each `purpose`, such as validation, is expected to compile."""
        global _active
        is_first = purpose not in self._purposes
        self._purposes.add(purpose)
        _active, started = self, time.perf_counter()
        try:
            yield
        finally:
            _active = None
        before, self._misses = self._misses, dynamo_names.guard_failures()
        again = [code for code, (count, _) in self._misses.items() if count > before.get(code, (0, ""))[0]]
        if again and not is_first:
            self.recompilations += len(again)
            self._report(again, time.perf_counter() - started)

    def _report(self, again: list[CodeType], seconds: float) -> None:
        self._noted += 1
        if self._noted <= _MOST_NOTES:
            reason = re.sub(r"^\d+/\d+: |\s+#.*", "", self._misses[again[0]][1].strip().partition("\n")[0])
            self._notes.append(
                f"step {pulse.read().step} recompiled {listing([it.co_name for it in again], 3)}, which took about "
                f"{seconds:.1f} s: {reason}" + "; perf/recompilations counts later ones" * (self._noted == _MOST_NOTES)
            )
        for code in filter(dynamo_names.has_all_its_variants, again):
            note = (
                f"{code.co_name} has been compiled as often as torch allows, and runs UNCOMPILED in any new form. Keep "
                "the shapes, and the Python values that it reads, the same from step to step"
            )
            self._notes += [note] * (note not in self._notes)


def _call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


def compiled_with_the_model(function: Callable[P, T]) -> Callable[P, T]:
    """For the arithmetic of a built-in loss: it is compiled when an engine with `compile` calls it."""

    @functools.wraps(function)
    def either(*args: P.args, **kwargs: P.kwargs) -> T:
        if _active is None or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return _active.caller(function, function.__name__.lstrip("_"))(function, *args, **kwargs)

    return either


def outside_units(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    """The largest modules with parameters that lie beside the units, such as the embedding and the head.

    A language model's head stays by itself, as the loss may take over its work.
    """
    apart, found = set(units), dict[nn.Module, None]()
    for module in (it for it in model.modules() if hasattr(it, "get_output_embeddings")):
        with contextlib.suppress(NotImplementedError):
            apart.add(module.get_output_embeddings())  # type: ignore[operator]
    unvisited = [] if model in units else list(model.children())
    while unvisited:
        if (module := unvisited.pop(0)) in units or not list(module.parameters()):
            continue
        is_container = type(module).forward is nn.Module.forward
        if is_container or any(it in apart for it in module.modules() if it is not module):
            unvisited += module.children()
        elif not any(getattr(it, "max_norm", None) or getattr(it, "sparse", None) for it in module.modules()):
            found[module] = None
    return list(found)
