"""Steps an optimizer that the harness does not know, on a rank that owns only some of the parameters.

On a sharded engine, each full parameter is updated on one rank, its *owner*. That gives the right result only if the
optimizer does not *couple* parameters, that is, if no parameter's update depends on another parameter. Clipping by the
global norm is an example of a coupling.

The parameters of other ranks stay in the optimizer's groups as *placeholders*, which have the right shape but no values
and no gradient. Positions and names in the groups therefore mean the same as in a single process.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from harness.checkpoint.format import objects
from harness.compat import collective_calls
from harness.distributed.world import World
from harness.errors import HarnessError, Refusal
from harness.optim.common_state import CommonState
from harness.optim.tracing import Coupling, Tracer


class CouplingGuard:
    """Steps an optimizer. If a step couples parameters, the guard ends the run before any shard has changed.

    Args:
        common: The optimizer's *common state*, which belongs to no single parameter, such as Prodigy's step size. The
            guard also reaches the optimizer through this object.
        tracer: Detects couplings. It is None if the optimizer itself or `trainer.optimizer_kind` declares what an
            update depends on. The steps are then not checked.
        world: The ranks, which tell each other what they have found.
    """

    def __init__(self, common: CommonState, tracer: Tracer | None, world: World) -> None:
        self._common, self._tracer, self._world = common, tracer, world
        self._optimizer = common.optimizers[""]
        self._is_first_step = True
        self._hides_placeholders = False

    def step(self, owned: dict[str, nn.Parameter]) -> None:
        """Collective. Step the optimizer. `owned` has this rank's parameters, with their full values and gradients.

        Raises:
            HarnessError: Some rank has found a coupling. In the first step the error is a `Refusal`.
        """
        problem = None
        try:
            if self._is_first_step:
                self._first_step(owned)
            else:
                self._step(owned)
        except Coupling as coupling:
            problem = str(coupling)
        if self._tracer:
            numbers = self._common.numbers(with_attributes=self._tracer.has_read_numbers)
            problems, numbers_by_rank = zip(*self._world.gather((problem, numbers)), strict=True)
            if found := next(filter(None, problems), None) or _disagreement(numbers_by_rank):
                error_type = Refusal if self._is_first_step else HarnessError
                raise error_type(
                    f"{type(self._optimizer).__name__} {found}, but on sharded ranks each parameter is updated on a "
                    "rank that has only some of the others. No weight has changed in this step.",
                    "Use engine=ddp, where every rank runs the whole optimizer. If it only clips by the global norm, "
                    "turn that off and set trainer.clip_norm. If no parameter's update depends on another, set "
                    "trainer.optimizer_kind=per_parameter. If it needs a closure, set trainer.optimizer_kind=closure.",
                )
        self._is_first_step = False

    @contextmanager
    def hiding_placeholders(self, owned: dict[str, nn.Parameter]) -> Iterator[None]:
        """Inside the block, remove all but the `owned` parameters from the groups, if the optimizer needs that.

        Some optimizers fail on placeholders, because those have no gradient. The first step shows whether this
        optimizer is one of them. If it is not, the groups are left as they are.
        """
        owned_ids = set(map(id, owned.values()))
        groups = self._all_groups() if self._hides_placeholders else []
        originals: list[Any] = [
            {key: group[key] for key in ("params", "param_names") if key in group} for group in groups
        ]
        for group, lists in zip(groups, originals, strict=True):
            shown = [index for index, parameter in enumerate(lists["params"]) if id(parameter) in owned_ids]
            group.update({key: [items[index] for index in shown] for key, items in lists.items()})
        try:
            yield
        finally:
            for group, lists in zip(groups, originals, strict=True):
                group.update(lists)

    def _all_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._common.optimizers.values() for group in optimizer.param_groups]

    def _first_step(self, owned: dict[str, nn.Parameter]) -> None:
        """Make the first step. If the optimizer fails, undo the step and repeat it with the placeholders hidden."""
        common, parameters = self._common, list(owned.values())
        bindings = [(parameter, parameter.data, parameter.grad) for parameter in parameters]
        backups = [(tensor, tensor.clone()) for _, *pair in bindings for tensor in pair if tensor is not None]
        memo = {id(parameter): parameter for group in self._all_groups() for parameter in group["params"]}
        states = [
            {parameter: copy.deepcopy(table[parameter], memo) for parameter in parameters if parameter in table}
            for table in common.tables.values()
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
            for tensor, backup in backups:
                tensor.copy_(backup)
            for parameter, weights, gradient in bindings:
                parameter.data, parameter.grad = weights, gradient
            self._hides_placeholders = True
            self._step(owned)
        traced_no_write = self._tracer and not self._tracer.written
        if traced_no_write and not all(tensor.equal(backup) or backup.isnan().any() for tensor, backup in backups):
            raise Coupling("changes the weights in code that is not torch's, which cannot be checked")

    def _step(self, owned: dict[str, nn.Parameter]) -> None:
        if self._tracer:
            self._tracer.begin(owned, checks=True)
        with (
            self.hiding_placeholders(owned),
            collective_calls.listening(_refuse_collective),
            torch.compiler.set_stance("force_eager") if self._tracer else nullcontext(),
            self._tracer or nullcontext(),
        ):
            self._optimizer.step()


def _refuse_collective(*_: Any) -> None:
    raise Refusal(
        "the optimizer makes collective calls of its own, as if every rank had every parameter.", "Use engine=ddp."
    )


def _disagreement(numbers_by_rank: tuple[dict[Any, Any], ...]) -> str | None:
    """Describe the first number of the optimizer's common state on which two ranks differ, or return None.

    The ranks differ only in which parameters they own, so such a number must depend on several parameters.
    """
    seen: dict[Any, Any] = {}
    for numbers in numbers_by_rank:
        for key, value in numbers.items():
            if repr(seen.setdefault(key, value)) != repr(value):  # By `repr`, a NaN equals a NaN.
                return f"keeps a number that depends on several parameters ({key[-1]})"
    return None
