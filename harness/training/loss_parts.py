"""The named parts of a task's loss, which cross the ranks in the step's one all-reduce.

That takes the same names, in the same order, on every rank. The ranks compare their names in the first step. A name
that first appears later may do so on one rank only, so its values go through the store until all ranks know it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from harness.distributed.world import World


class LossParts:
    """Adds up one rank's parts over a step's micro-batches."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._agreed: list[str] | None = None  # the names that all ranks know
        self._sums: dict[str, Tensor] = {}  # under each name, a weighted value and its weight
        self._store_key = ""

    def begin_step(self, number: int) -> None:
        """Start from nothing. `number` tells this step from all others of the job, and is the same on all ranks."""
        self._sums, self._store_key = {}, f"loss_parts/{number}"

    def add(self, means: dict[str, Tensor], weight: Tensor | float) -> None:
        """Take a micro-batch's means, which weigh by its share of the global batch."""
        for name, mean in means.items():
            mean = mean.to(self._world.device, non_blocking=True)
            self._sums[name] = self._sums.get(name, 0) + torch.stack([mean, torch.ones_like(mean)]) * weight

    def end_step(self) -> tuple[dict[str, Tensor], str, bool]:
        """Collective in the first step.

        Returns:
            The sums under every agreed name; the store's key for the others; and whether this rank has posted any.
        """
        world = self._world
        if self._agreed is None:
            self._agreed = sorted(set().union(*world.poll("name the parts of the loss", tuple(self._sums), usual=())))
        sums = self._sums if world.is_data_leader else {}
        if late := {name: pair.tolist() for name, pair in sums.items() if name not in self._agreed}:
            world.store.post(f"{self._store_key}/{world.store.count(self._store_key)}", late)
        agreed = {name: sums[name] if name in sums else torch.zeros(2, device=world.device) for name in self._agreed}
        return agreed, self._store_key, bool(late)

    def agree_on(self, names: Iterable[str]) -> None:
        """Add the names of a finished step. All ranks must call this for that step, and before the same later one."""
        assert self._agreed is not None
        self._agreed += sorted(set(names) - set(self._agreed))
