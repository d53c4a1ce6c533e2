"""Validation that counts each sample once, on all ranks together, and leaves the run as it found it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from harness import seeding
from harness.data.loading.batches import MicroBatch, to_device
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.pulse import phase
from harness.tasks.task import PER_SAMPLE, Task


@dataclass
class Validation:
    metrics: dict[str, float]
    totals: dict[str, Tensor]
    records: dict[str, Tensor]  # if asked for, on rank 0: "index" and the task's per-sample values, in dataset order


@contextmanager
def evaluating(engine: Engine) -> Iterator[None]:
    """Eval mode. Afterwards each module has its own mode back, and the random generators their state."""
    modes = [(module, module.training) for module in engine.root.modules()]
    engine.root.eval()
    try:
        with seeding.preserved(engine.world.device):
            yield
    finally:
        engine.release()
        for module, training in modes:
            module.training = training


def validate(
    engine: Engine, task: Task, batches: Iterable[MicroBatch], channels_last: bool, keeps_records: bool
) -> Validation:
    """Collective. Raises Stopped, on all ranks at once, if a signal comes during a long validation."""
    world = engine.world
    totals: dict[str, Tensor] = {}
    columns: dict[str, list[Tensor]] = defaultdict(list)
    samples = count = 0
    with phase("validation"), evaluating(engine):
        for data, indices in batches:
            world.stop_points.check()
            own_count = task.count(data, len(indices) or 1)
            data = to_device(data, world.device, channels_last)
            sums = engine.run(lambda model, data=data, n=own_count: task.evaluate(model, data, n))  # type: ignore[misc]
            if indices:
                samples, count = samples + len(indices), count + own_count
                sums[PER_SAMPLE + "index"] = torch.tensor(indices)
            for name, value in sums.items() if indices else ():
                if not name.startswith(PER_SAMPLE):
                    totals[name] = totals.get(name, 0) + value.double()
                elif keeps_records and len(value) == len(indices):
                    columns[name.removeprefix(PER_SAMPLE)].append(value)
        shares = world.gather((samples, count, {name: total.cpu() for name, total in totals.items()}))
        records = {name: torch.cat(values).cpu() for name, values in columns.items()}
        records = _in_order(world.gather_to_main(records)) if keeps_records else {}
    samples, count = (sum(share[place] for share in shares) for place in (0, 1))  # type: ignore[misc]
    if not count:
        raise Refusal(
            "data.val has nothing to validate on: all of its targets are -100.", "Give some samples a target."
        )
    totals = {}
    for name, total in (item for share in shares for item in share[2].items()):
        totals[name] = totals.get(name, 0) + total
    metrics = task.summarize(totals, count) | {"samples": samples}
    return Validation({f"val/{name}": value for name, value in metrics.items()}, totals, records)


def _in_order(shares: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    shares = [share for share in shares if share]
    if not shares:
        return {}
    joined = {name: torch.cat([share[name] for share in shares]) for name in shares[0]}
    order = joined["index"].argsort()
    return {name: values[order] for name, values in joined.items()}
