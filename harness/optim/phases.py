"""Handles a task's *phases*: several updates in one training step, each of which changes its own parameters.

A GAN, for example, updates the discriminator in one phase and the generator in the next. While a phase runs, the
parameters that only other phases update are frozen.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from harness.config.parse import matches, setting_value
from harness.config.schema import TrainerConfig
from harness.engines.layout import Layout, ParamInfo
from harness.errors import Refusal, suggest


@dataclass(frozen=True, eq=False)
class Phase:
    """One of a step's updates.

    Attributes:
        name: The name that the task gives the phase. A task without phases has a single `Phase`, whose name is empty.
        others: The parameters that only other phases update.
    """

    name: str
    others: list[ParamInfo]

    @cached_property
    def idle(self) -> frozenset[int]:
        """The indices of `others`."""
        return frozenset(param.index for param in self.others)


def resolve(patterns: Mapping[str, list[str]], layout: Layout) -> list[Phase]:
    """Return the task's phases in order.

    `patterns` maps each phase's name to the name patterns of its parameters, which are looked up in `layout`.

    Raises:
        Refusal: A pattern matches no parameter.
    """
    if not patterns:
        return [Phase("", [])]
    members = {
        name: {param.index for pattern in own for param in matching(layout, pattern, f"the task's phase {name}")}
        for name, own in patterns.items()
    }
    in_any = set().union(*members.values())
    return [Phase(name, [layout.params[index] for index in sorted(in_any - own)]) for name, own in members.items()]


def clip_norms(config: TrainerConfig, phases: list[Phase]) -> dict[str, float | None]:
    """Return the limit that `config` sets on the gradient norm of each of the `phases`, by the phase's name.

    Raises:
        Refusal: `trainer.clip_norms` has a key that is not a phase's name, or has a value that is not a positive
            number.
    """
    limits = {phase.name: config.clip_norm for phase in phases}
    for name, limit in config.clip_norms.items():
        if name not in limits:
            raise Refusal(f"trainer.clip_norms has {name}, which is no phase of the task.", suggest(name, limits))
        limits[name] = setting_value(float | None, limit, f"trainer.clip_norms.{name}", above=0)
    return limits


def not_finished_in(phases: list[Phase], count: int) -> dict[str, frozenset[int]]:
    """Return, by the name of each of the `phases`, the indices of the parameters that the phase does not finish.

    A phase *finishes* a parameter if it is the last phase of the step to update that parameter. After each phase, the
    EMA skips the returned parameters, so each parameter's average moves only once in a step. `count` is the number of
    parameters.
    """
    result, in_later = {}, frozenset[int]()
    for phase in reversed(phases):
        result[phase.name] = phase.idle | in_later
        in_later |= frozenset(range(count)) - phase.idle
    return result


def matching(layout: Layout, pattern: str, source: str) -> list[ParamInfo]:
    """Return the parameters of `layout` that `pattern` names, except those of teachers.

    Raises:
        Refusal: No parameter matches. The message names `source` as the setting that has the pattern.
    """
    params = [param for param in layout.params if not param.teacher]
    found = [param for param in params if any(matches(name, [pattern]) for name in param.names)]
    if not found:
        names = {name for name, _ in layout.root.module.named_modules() if name}
        hint = suggest(pattern, names | {param.name for param in params})
        raise Refusal(f"{source} has {pattern}, which matches no parameter.", hint)
    return found


@contextmanager
def freezing(params: Iterable[ParamInfo]) -> Iterator[None]:
    """Freeze the `params` inside the block."""
    frozen = [param.tensor for param in params if param.tensor.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)
