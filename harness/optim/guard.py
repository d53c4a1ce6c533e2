"""The step of an optimizer that the harness does not know, on a rank that owns only some of its parameters.

The other parameters stay in its groups with no gradient, so that places and names mean what they do in one process.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from harness.checkpoint import objects
from harness.compat import collective_calls
from harness.distributed.world import World
from harness.errors import HarnessError, Refusal
from harness.optim.common_state import CommonState
from harness.optim.tracing import Coupling, Tracer


class Guard:
    """With a `tracer` it ends the run at a step in which parameters are coupled, before any weight has changed."""

    def __init__(self, common: CommonState, tracer: Tracer | None, world: World) -> None:
        self._common, self._tracer, self._world = common, tracer, world
        self._optimizer = common.family[""]
        self._is_first, self._hides_absent = True, False

    def step(self, owned: dict[str, nn.Parameter]) -> None:
        """Collective. Step the optimizer, whose `owned` parameters have their values and gradients."""
        problem = None
        try:
            self._first_step(owned) if self._is_first else self._step(owned)
        except Coupling as coupling:
            problem = str(coupling)
        if self._tracer:
            numbers = self._common.numbers(attributes=self._tracer.has_read_numbers)
            problems, all_numbers = zip(*self._world.gather((problem, numbers)), strict=True)
            if found := next(filter(None, problems), None) or _disagreement(all_numbers):
                raise self._refusal(found)
        self._is_first = False

    @contextmanager
    def showing(self, owned: dict[str, nn.Parameter]) -> Iterator[None]:
        """Around a call of the optimizer. One that cannot pass over a parameter with no gradient is shown none."""
        present = {id(parameter) for parameter in owned.values()}
        groups = [group for it in self._common.family.values() for group in it.param_groups if self._hides_absent]
        whole = [{key: group[key] for key in ("params", "param_names") if key in group} for group in groups]
        for group, lists in zip(groups, whole, strict=True):
            shown = [place for place, parameter in enumerate(lists["params"]) if id(parameter) in present]
            group.update({key: [items[place] for place in shown] for key, items in lists.items()})
        try:
            yield
        finally:
            for group, lists in zip(groups, whole, strict=True):
                group.update(lists)

    def _first_step(self, owned: dict[str, nn.Parameter]) -> None:
        """If it fails on the parameters that have no gradient, undo the step, and make it again without them."""
        common, parameters = self._common, list(owned.values())
        given = [(parameter, parameter.data, parameter.grad) for parameter in parameters]
        tensors = [(it, it.clone()) for _, *pair in given for it in pair if it is not None]
        held = {
            id(it): it
            for optimizer in common.family.values()
            for group in optimizer.param_groups
            for it in group["params"]
        }
        states = [
            {it: copy.deepcopy(table[it], held) for it in parameters if it in table} for table in common.tables.values()
        ]
        captured = objects.encode(common.capture())
        try:
            self._step(owned)
        except (AttributeError, TypeError, KeyError, RuntimeError):
            common.restore(objects.decode(captured, common.packer.device))
            for table, state in zip(common.tables.values(), states, strict=True):
                for parameter in parameters:
                    table.pop(parameter, None)
                table.update(state)
            for tensor, values in tensors:
                tensor.copy_(values)
            for parameter, weights, gradient in given:
                parameter.data, parameter.grad = weights, gradient
            self._hides_absent = True
            self._step(owned)
        unseen = self._tracer and not self._tracer.written
        if unseen and not all(tensor.equal(values) or values.isnan().any() for tensor, values in tensors):
            raise Coupling("changes the weights in code that is not torch's, which cannot be checked")

    def _step(self, owned: dict[str, nn.Parameter]) -> None:
        if self._tracer:
            self._tracer.begin(dict(owned), checks=True)
        with (
            self.showing(owned),
            collective_calls.announced(_refuse_collective),
            torch.compiler.set_stance("force_eager") if self._tracer else nullcontext(),
            self._tracer or nullcontext(),
        ):
            self._optimizer.step()

    def _refusal(self, problem: str) -> HarnessError:
        return (Refusal if self._is_first else HarnessError)(
            f"{type(self._optimizer).__name__} {problem}, but on sharded ranks each parameter is updated on a rank "
            "that has only some of the others. No weight has changed in this step.",
            "Use engine=ddp, where every rank runs the whole optimizer. If it only clips by the global norm, turn that "
            "off and set trainer.clip_norm. If no parameter's update depends on another, set "
            "trainer.optimizer_kind=per_parameter.",
        )


def _refuse_collective(*_: Any) -> None:
    raise Refusal(
        "the optimizer makes collective calls of its own, as if every rank had every parameter.", "Use engine=ddp."
    )


def _disagreement(all_numbers: tuple[dict[Any, Any], ...]) -> str | None:
    seen: dict[Any, Any] = {}
    for numbers in all_numbers:
        for key, value in numbers.items():
            if repr(seen.setdefault(key, value)) != repr(value):
                return f"keeps a number that depends on several parameters ({key[-1]})"
    return None
