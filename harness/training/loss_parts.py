"""The named parts of a task's loss, such as `kl`, which are summed over the ranks in the step's one all-reduce.

An all-reduce needs the same names, in the same order, on every rank. So the ranks agree on the names in the first step.
A name that first appears in a later step is called *late*. Only some ranks may have it, so its values go through the
job's TCPStore, and not the all-reduce, until all ranks know the name.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from harness.distributed.world import World


class LossParts:
    """Adds up this rank's named parts over a step's micro-batches. `world` is the job's ranks."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._agreed: list[str] | None = None  # The names that all ranks know, in one order.
        self._sums: dict[str, Tensor] = {}  # Each name has a weighted sum, and the sum of the weights.
        self._store_key = ""

    def begin_step(self, number: int) -> None:
        """Clear the sums for a new step.

        `number` goes into the step's key in the store. It must be the same on all ranks, and differ from the number of
        every other step of the job.
        """
        self._sums, self._store_key = {}, f"loss_parts/{number}"

    def add(self, means: dict[str, Tensor], weight: Tensor | float) -> None:
        """Add a micro-batch's `means`. `weight` is the micro-batch's fraction of the global batch."""
        for name, mean in means.items():
            mean = mean.to(self._world.device, non_blocking=True)
            self._sums[name] = self._sums.get(name, 0) + torch.stack([mean, torch.ones_like(mean)]) * weight

    def end_step(self) -> tuple[dict[str, Tensor], str, bool]:
        """Return this rank's sums, and post the sums of late names to the store. This is collective in the first step.

        Returns:
            Three items. The first maps each name that all ranks know to its weighted sum and its weight. The second is
            the store's key for the late names. The third says whether this rank has posted any late name.
        """
        world = self._world
        if self._agreed is None:
            names_of_ranks = world.negotiate("name the parts of the loss", tuple(self._sums), usual=())
            self._agreed = sorted(set().union(*names_of_ranks))
        sums = self._sums if world.is_data_leader else {}
        if late := {name: pair.tolist() for name, pair in sums.items() if name not in self._agreed}:
            world.store.post(f"{self._store_key}/{world.store.count(self._store_key)}", late)
        agreed = {name: sums[name] if name in sums else torch.zeros(2, device=world.device) for name in self._agreed}
        return agreed, self._store_key, bool(late)

    def agree_on(self, names: Iterable[str]) -> None:
        """Add the `names` of a finished step's parts to the names that all ranks know.

        All ranks must call this after the same step.
        """
        assert self._agreed is not None
        self._agreed += sorted(set(names) - set(self._agreed))
