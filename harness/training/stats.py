"""One step's scalars. They cross the ranks in one collective, and reach the host only when somebody reads them."""

import array
import math
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.tasks.task import whole_if_possible
from harness.training.loss_parts import LossParts


class HostValues(NamedTuple):
    """What a rank's host adds to the sums."""

    samples: float
    counted: float  # what the loss is a mean over
    save_due: float  # 1 on rank 0 when the clock calls for a checkpoint
    lr_mark: float  # a small hash of the learning rate, which shows whether the ranks have the same
    late_parts: float = 0  # 1 if the rank has posted parts of the loss that the other ranks have no names for


_FIRST_HOST_VALUE, _FIRST_FLAG = 3, 3 + len(HostValues._fields)


class StepStats:
    """What a step did, over all ranks. On CUDA, the first read of a value waits for the step to finish."""

    def __init__(self, step: int, sums: "StepSums", lr: float, lrs: dict[str, float]) -> None:
        self.step = step  # counted from 1
        self.lr = lr  # of the parameters that have the optimizer's own; if none has, the highest
        self.lrs = lrs  # of each group, by its label
        self._sums = sums

    @property
    def loss(self) -> float:
        """The mean over the global batch's samples or tokens."""
        return self._sums.loss

    @property
    def loss_scale(self) -> float | None:
        """What the loss was multiplied by. None unless the precision is fp16."""
        return self._sums.loss_scale

    @property
    def parts(self) -> dict[str, float]:
        """The same mean of each other value that the loss has named, over the micro-batches that had it."""
        return self._sums.parts

    @property
    def grad_norm(self) -> float:
        """The norm of all gradients together, before clipping."""
        return self._sums.grad_norm

    @property
    def samples(self) -> int:
        """The samples in the global batch."""
        return int(self._sums.from_hosts.samples)

    @property
    def count(self) -> float:
        """What the loss is a mean over: samples, or what the task counts."""
        return whole_if_possible(self._sums.from_hosts.counted)

    @property
    def skipped(self) -> bool:
        """Whether the weights were left as they were, since the loss or a gradient was not finite."""
        return not self._sums.is_finite


class StepSums:
    """Collective. Adds up each rank's share of the mean loss and of the squared gradient norm, with some flags."""

    def __init__(
        self, world: World, own: list[Tensor | None], host: HostValues, used: list[bool], parts: LossParts
    ) -> None:
        """`own` has the loss, the squared norm, and on rank 0 in fp16 the loss scale.

        `used` has a flag for each parameter.
        """
        named, self._late_key, has_posted = parts.end_step()
        self._part_names, self._store, device = list(named), world.store, world.device
        host = host._replace(late_parts=has_posted)
        if not world.is_data_leader:  # another rank has the same samples, and counts them
            own, host = [None, *own[1:]], host._replace(samples=0, counted=0)
        on_host = [0.0 if it is None or not it.is_cpu else it.item() for it in own]
        known = torch.frombuffer(array.array("f", [*on_host, *host, *used]), dtype=torch.float32)
        if device.type == "cuda":
            known = known.pin_memory().to(device, non_blocking=True)
            for place, value in enumerate(own):
                if value is not None and not value.is_cpu:
                    known[place] = value
        self.on_device = torch.cat([known, *named.values()]) if named else known
        world.all_reduce_(self.on_device)
        self._on_host = self.on_device.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def __getstate__(self) -> dict[str, Any]:
        return {"_values": self._values, "parts": self.parts}  # neither a CUDA event nor the store can be pickled

    @cached_property
    def _values(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host.tolist()

    @property
    def loss(self) -> float:
        """The mean loss."""
        return self._values[0]

    @property
    def grad_norm(self) -> float:
        """The norm of all gradients."""
        return math.sqrt(self._values[1])

    @cached_property
    def parts(self) -> dict[str, float]:
        """The means of the loss's named parts."""
        pairs = self._values[len(self._values) - 2 * len(self._part_names) :]
        totals = Counter(dict(zip(self._part_names, pairs[::2], strict=True)))
        weights = Counter(dict(zip(self._part_names, pairs[1::2], strict=True)))
        for number in range(int(self.from_hosts.late_parts)):
            for name, (total, weight) in self._store.wait_for(f"{self._late_key}/{number + 1}").items():
                totals[name] += total
                weights[name] += weight
        return {name: total / weights[name] for name, total in totals.items() if weights[name]}

    @property
    def loss_scale(self) -> float | None:
        """None if there is none."""
        return self._values[2] or None

    @property
    def is_finite(self) -> bool:
        """Whether both are."""
        return math.isfinite(self._values[0] + self._values[1])

    @property
    def from_hosts(self) -> HostValues:
        """The sums of the hosts' values."""
        return HostValues(*self._values[_FIRST_HOST_VALUE:_FIRST_FLAG])

    def was_used(self, index: int) -> bool:
        """Whether any rank's loss depended on this parameter."""
        return self._values[_FIRST_FLAG + index] > 0
