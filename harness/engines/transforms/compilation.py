"""`engine.compile`: runs `torch.compile` on modules and losses, and tells the user when torch has to recompile.

A *pass* is one run of the model. Its *purpose* is the kind of run, such as training or validation.
"""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from harness import liveness
from harness.compat import dynamo_names
from harness.errors import listing

P = ParamSpec("P")
T = TypeVar("T")
_MAX_NOTES = 5  # about recompilations, in one run

_active: "Compiler | None" = None  # the compiler of the engine that is running a pass


class Compiler:
    """Compiles the modules and losses of one engine.

    Args:
        notes: The list of notes for the user, which gets one when a pass has had to recompile.

    Attributes:
        recompilations: How often a function has been recompiled. The first pass of each purpose is not counted, since
            it is expected to compile.
    """

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._recompiling_passes = 0
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._failure_counts = dynamo_names.guard_failure_counts()
        self._seen_purposes: set[Hashable] = set()
        self.recompilations = 0

    def forward_of(self, module: nn.Module, name: str) -> Callable[..., Any]:
        """Return the compiled `forward` of `module`. Notes about recompilation refer to it as `name`.

        Modules of one class and with equal parameter shapes share their compiled code. The notes then use the name of
        whichever module came first.
        """
        key: Any = type(module), tuple(parameter.shape for parameter in module.parameters())
        return functools.partial(self.trampoline(key, name), module.forward)

    def trampoline(self, key: Hashable, name: str) -> Callable[..., Any]:
        """Return a compiled function, called `name`, that calls its first argument with the other arguments.

        torch keeps a few compiled variants for each code object, and runs any further ones uncompiled. Blocks of
        several sizes, in training and validation, would exceed that limit. So each `key` gets its own code object.
        """
        if key not in self._compiled:
            code = _call.__code__.replace(co_name=re.sub(r"\W", "_", name))
            self._compiled[key] = torch.compile(FunctionType(code, globals()))
        return self._compiled[key]

    @contextlib.contextmanager
    def running(self, purpose: Hashable) -> Iterator[None]:
        """Enclose one pass, and report what it has recompiled. The first pass with each `purpose` is not reported."""
        global _active
        is_first = purpose not in self._seen_purposes
        self._seen_purposes.add(purpose)
        started = time.perf_counter()
        _active = self
        try:
            yield
        finally:
            _active = None
        before, self._failure_counts = self._failure_counts, dynamo_names.guard_failure_counts()
        recompiled = [code for code, count in self._failure_counts.items() if count > before.get(code, 0)]
        if recompiled and not is_first:
            self._report(recompiled, time.perf_counter() - started)

    def _report(self, recompiled: list[CodeType], seconds: float) -> None:
        """Count the functions that a pass has `recompiled`, and add a note. The pass has taken `seconds`."""
        self.recompilations += len(recompiled)
        self._recompiling_passes += 1
        if self._recompiling_passes <= _MAX_NOTES:
            names = listing([code.co_name for code in recompiled], 3)
            reason = dynamo_names.last_guard_failure(recompiled[0]).strip().partition("\n")[0]
            reason = re.sub(r"^\d+/\d+: |\s+#.*", "", reason)  # drops torch's variant number and trailing comment
            note = f"step {liveness.read().step} recompiled {names}, which took about {seconds:.1f} s: {reason}"
            if self._recompiling_passes == _MAX_NOTES:
                note += "; later recompilations are only counted, in perf/recompilations"
            self._notes.append(note)
        for code in filter(dynamo_names.is_at_recompile_limit, recompiled):
            note = (
                f"{code.co_name} has been compiled as often as torch allows, and runs UNCOMPILED in any new form. Keep "
                "the shapes, and the Python values that it reads, the same from step to step"
            )
            if note not in self._notes:
                self._notes.append(note)


def _call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


def compiled_with_the_model(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function`, a part of a built-in loss, so that it runs compiled whenever `engine.compile` is on."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if _active is None or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return _active.trampoline(function, function.__name__.lstrip("_"))(function, *args, **kwargs)

    return wrapper


def outside_units(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    """Return the largest modules of `model` that have parameters and lie outside `units`, such as the embedding.

    The loss may compute a language model's logits itself, without calling the head. So the head is returned by itself,
    and never as part of a larger module. Modules with an embedding that is sparse or has a `max_norm` are left out.
    """
    boundaries = set(units)
    for module in model.modules():
        if hasattr(module, "get_output_embeddings"):
            with contextlib.suppress(NotImplementedError):
                boundaries.add(module.get_output_embeddings())  # type: ignore[operator]
    found: list[nn.Module] = []
    unvisited = [] if model in units else list(model.children())
    while unvisited:
        module = unvisited.pop(0)
        if module in units + found or not list(module.parameters()):
            continue
        layers = list(module.modules())  # the module itself comes first
        is_container = type(module).forward is nn.Module.forward
        if is_container or boundaries.intersection(layers[1:]):
            unvisited += module.children()
        elif not any(getattr(layer, "max_norm", None) or getattr(layer, "sparse", None) for layer in layers):
            found.append(module)
    return found
