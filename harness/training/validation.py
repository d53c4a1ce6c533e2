"""Validation that counts each sample once, on all ranks together, and leaves the run as it found it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness import seeding
from harness.data.loading.batches import MicroBatch, to_device
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.optim.ema import EMA
from harness.optim.sharded import ShardOptimizer
from harness.pulse import phase
from harness.tasks.task import PER_SAMPLE, TaskAdapter
from harness.training.buffers import RankBuffers


@dataclass
class Validation:
    """The result of one pass over a dataset."""

    metrics: dict[str, float]
    totals: dict[str, Tensor]
    records: dict[str, Tensor]  # if asked for, on rank 0: "index" and the task's per-sample values, in dataset order


class Evaluator:
    """Runs a model without training it. Of one that is being trained, give it the `buffers`, `ema` and `optimizer`."""

    def __init__(
        self,
        engine: Engine,
        channels_last: bool,
        buffers: RankBuffers | None = None,
        ema: EMA | None = None,
        optimizer: ShardOptimizer | None = None,
    ) -> None:
        self._engine, self._channels_last, self._buffers, self._ema = engine, channels_last, buffers, ema
        self._optimizer = optimizer
        self.is_active = self._uses_ema = False

    @contextmanager
    def active(self, ema: bool | None = None) -> Iterator[None]:
        """Collective. Eval mode, agreed buffers and the moving average. Afterwards the run is as it was.

        Inside such a block, another changes only the weights, and only if its `ema` is given.
        """
        if self.is_active:
            with self._weights(self._uses_ema if ema is None else ema):
                yield
            return
        engine = self._engine
        modes = [(module, module.training) for module in engine.model.modules()]
        with ExitStack() as stack:
            if self._buffers:
                stack.enter_context(self._buffers.in_agreement())
            if self._optimizer:
                stack.enter_context(self._optimizer.evaluating())
            stack.enter_context(self._weights(ema is None or bool(ema)))
            stack.enter_context(seeding.preserved(engine.world.device))
            engine.model.eval()
            self.is_active = True
            try:
                yield
            finally:
                self.is_active = False
                for module, training in modes:  # outermost first
                    if module.training != training:
                        module.train(training)  # its own method may undo more than the flag
                engine.release()
                for module, training in modes:
                    module.training = training

    @contextmanager
    def _weights(self, ema: bool) -> Iterator[None]:
        outer, self._uses_ema = self._uses_ema, ema
        try:
            with self._ema.swapped() if self._ema and ema != outer else nullcontext():
                yield
        finally:
            self._uses_ema = outer

    def to_device(self, data: Any) -> Any:
        """A batch as the model is given it."""
        return to_device(data, self._engine.world.device, self._channels_last)

    def validate(
        self,
        task: TaskAdapter,
        batches: Iterable[MicroBatch],
        name: str = "val",
        keeps_records: bool = False,
        may_stop: bool = True,
    ) -> Validation:
        """Collective. If it `may_stop`, a stop signal raises Stopped, on all ranks at the same batch."""
        world = self._engine.world
        world.checked_barrier("validate")
        totals: dict[str, Tensor] = {}
        columns: dict[str, list[Tensor]] = defaultdict(list)
        samples: int = 0
        count: float = 0
        with phase("validation"), self.active():
            for data, indices in batches:
                if may_stop:
                    world.stop_points.check()
                own_count = task.count(data, len(indices) or 1)
                sums = self._engine.run(partial(task.evaluate, batch=self.to_device(data), count=own_count), "validate")
                if not indices:  # padding
                    continue
                samples, count = samples + len(indices), count + own_count
                for key, value in (sums | {PER_SAMPLE + "index": torch.tensor(indices)}).items():
                    if not key.startswith(PER_SAMPLE):
                        totals[key] = totals.get(key, 0) + value.double()
                    elif keeps_records and len(value) == len(indices):
                        columns[key.removeprefix(PER_SAMPLE)].append(value)
            shares = world.gather((samples, count, {key: total.cpu() for key, total in totals.items()}))
            records = {key: torch.cat(values).cpu() for key, values in columns.items()}
            records = _in_order(world.gather_to_main(records)) if keeps_records else {}
        samples, count = (sum(share[place] for share in shares) for place in (0, 1))  # type: ignore[misc]
        if not count:
            raise Refusal(
                "data.val has nothing to validate on: all of its targets are -100.", "Give some samples a target."
            )
        totals = {}
        for key, total in (item for share in shares for item in share[2].items()):
            totals[key] = totals.get(key, 0) + total
        metrics = task.summarize(totals, count) | {"samples": samples}
        return Validation({f"{name}/{key}": value for key, value in metrics.items()}, totals, records)


def _in_order(shares: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    shares = [share for share in shares if share]
    if not shares:
        return {}
    joined = {name: torch.cat([share[name] for share in shares]) for name in shares[0]}
    order = joined["index"].argsort()
    return {name: values[order] for name, values in joined.items()}
