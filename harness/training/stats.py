"""The scalars of one step, such as its loss and gradient norm.

The scalars are summed over the ranks in one all-reduce, and copied to the host (the CPU) asynchronously. The host waits
for the GPU only when a value is first read.
"""

import array
import math
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.tasks.task import int_if_whole
from harness.training.loss_parts import LossParts


class HostValues(NamedTuple):
    """The values that a rank computes on the host, and adds to the step's all-reduce.

    Attributes:
        samples: The number of the rank's samples.
        counted: The sum of the task's `count` over the rank's micro-batches.
        save_due: 1 on rank 0 if `checkpoint.every_minutes` have passed.
        lr_mark: A small hash of the learning rate. Its sum shows whether all ranks have the same rate.
        tokens: The number of input tokens, if the task counts tokens.
        elements: The number of elements in the samples' tensors, if model FLOPs utilisation (MFU) is reported.
        squared_elements: The sum over the samples of the square of each sample's number of elements.
        late_parts: 1 if the task returned a named value beside its loss, such as `kl`, whose name not all ranks know
            yet. The all-reduce has no place for that value, so the rank posts it to the store; see `loss_parts.py`.
    """

    samples: float
    counted: float
    save_due: float
    lr_mark: float
    tokens: float
    elements: float
    squared_elements: float
    late_parts: float = 0


_FIRST_HOST_VALUE, _FIRST_FLAG = 3, 3 + len(HostValues._fields)


class StepStats:
    """The results of a step, over all ranks. On CUDA, the first read of a result waits for the step to finish.

    The constructor is collective, since it starts the step's all-reduce. The reduced vector holds, in order: `own`,
    `host`, `used`, and two numbers for each named part of the loss.

    Args:
        step: The step's number, counted from 1.
        world: The job's ranks.
        own: Three scalars: this rank's share of the mean loss, this rank's sum of squared gradients, and the loss
            scale. None counts as 0. Since the ranks' values are summed, only rank 0 gives the loss scale of fp16.
        host: This rank's values from the host.
        used: For each parameter, whether this rank's loss depended on it.
        parts: This rank's named parts of the loss.

    Attributes:
        lr: The learning rate of the parameters that no group matches, or the highest rate if every parameter is in a
            group. The Updater sets `lr` and `lrs` when it makes the update.
        lrs: The learning rate of each parameter group, by its label.
        phases: For a task with phases, the results of each phase's update, by the phase's name.
        on_device: The reduced vector on the device. Kernels can read it without making the host wait. It is not public.
        own_lr_mark: This rank's `lr_mark`, before the all-reduce. It is not public.
    """

    lr: float
    lrs: dict[str, float]

    def __init__(
        self, step: int, world: World, own: list[Tensor | None], host: HostValues, used: list[bool], parts: LossParts
    ) -> None:
        self.step, self.own_lr_mark = step, host.lr_mark
        self.phases: dict[str, StepStats] = {}
        named, self._late_key, has_posted = parts.end_step()
        self._part_names, self._store, device = list(named), world.store, world.device
        host = host._replace(late_parts=has_posted)
        # Under tensor or context parallelism several ranks have the same samples. Only their leader adds the loss and
        # the counts, so that each sample counts once.
        if not world.is_data_leader:
            own, host = [None, *own[1:]], host._replace(samples=0, counted=0, tokens=0, elements=0, squared_elements=0)
        on_host = [0.0 if value is None or not value.is_cpu else value.item() for value in own]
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
        # Only the results are kept, because a CUDA event or a store cannot be pickled.
        return {name: getattr(self, name) for name in ("step", "lr", "lrs", "parts", "phases", "_values")}

    @cached_property
    def _values(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host.tolist()

    @property
    def loss(self) -> float:
        """The mean loss over the global batch's samples or tokens."""
        return self._values[0]

    @property
    def grad_norm(self) -> float:
        """The norm of all gradients together, before clipping."""
        return math.sqrt(self._values[1])

    @cached_property
    def parts(self) -> dict[str, float]:
        """The named values, such as `kl`, that the task returned beside its loss.

        Each is a mean over the micro-batches that returned that name.
        """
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
        """The factor that the loss was multiplied by before backward. It is None unless the precision is fp16."""
        return self._values[2] or None

    @property
    def samples(self) -> int:
        """The number of samples in the global batch."""
        return int(self.from_hosts.samples)

    @property
    def count(self) -> float:
        """The denominator of the mean loss: the number of samples, or the sum of the task's `count`."""
        return int_if_whole(self.from_hosts.counted)

    @property
    def skipped(self) -> bool:
        """Whether the weights were left as they were, because the loss or a gradient was not finite."""
        return not math.isfinite(self._values[0] + self._values[1])

    @property
    def from_hosts(self) -> HostValues:
        """The sums of all ranks' HostValues. This property is not public."""
        return HostValues(*self._values[_FIRST_HOST_VALUE:_FIRST_FLAG])

    def was_used(self, index: int) -> bool:
        """Return whether any rank's loss depended on the parameter with this `index`. This method is not public."""
        return self._values[_FIRST_FLAG + index] > 0


class PhasedStats(StepStats):
    """The results of a step that has made one update for each of the `phases`.

    The loss is the sum of the phases' losses. The step counts as skipped if any phase's update was skipped.
    """

    def __init__(self, phases: dict[str, StepStats]) -> None:
        self.phases, self._first = phases, next(iter(phases.values()))
        vars(self).update({name: getattr(self._first, name) for name in ("step", "lr", "lrs", "own_lr_mark")})

    @cached_property
    def _values(self) -> list[float]:
        loss = sum(stats.loss for stats in self.phases.values())
        squared_norm = sum(stats.grad_norm**2 for stats in self.phases.values())
        return [loss, squared_norm, self._first.loss_scale or 0.0, *self._first.from_hosts]

    @cached_property
    def parts(self) -> dict[str, float]:
        """Each phase's loss, gradient norm, loss scale and parts, under names such as `generator/loss`."""
        parts: dict[str, float] = {}
        for name, stats in self.phases.items():
            values = {"loss": stats.loss, "grad_norm": stats.grad_norm, "loss_scale": stats.loss_scale} | stats.parts
            parts |= {f"{name}/{key}": value for key, value in values.items() if value is not None}
        return parts
