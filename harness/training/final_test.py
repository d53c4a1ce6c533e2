"""`data.test`: one evaluation at the end of a run, of its best checkpoint."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from harness import pulse
from harness.checkpoint import folder, shared
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.register import SavedState
from harness.data.loading.source import DataSource
from harness.init.sharding import load_for_evaluation
from harness.training.assembly import Assembly


def run(parts: Assembly, data: DataSource) -> None:
    """Collective. Log the test set's metrics. The run keeps its last weights."""
    loop = parts.loop
    step, best = loop.progress.step, loop.progress.best_step
    path = folder.path_of(loop.home, best) if loop.home and best not in (None, step) else None  # type: ignore[arg-type]
    if best not in (None, step) and not (path and loop.world.broadcast_from_main(path.exists)):
        parts.console.warn(f"the best weights, of step {best}, are in no checkpoint, so data.test gets the last ones")
        path = None
    with loop.reporter.pause(), loop.evaluator.active(), _weights_of(path, parts):
        metrics = loop.evaluator.validate(loop.task, data, "test").metrics
    loop.reporter.test(metrics, best if path and best else step)


@contextmanager
def _weights_of(path: Path | None, parts: Assembly) -> Iterator[None]:
    """Inside an evaluation, which puts the buffers and the extra state back afterwards."""
    if path is None:
        yield
        return
    engine, loop = parts.engine, parts.loop
    manifest, stored = shared.verify(path, engine.world), DcpFolder(path)
    held = [
        (it, it.values.to("cpu", copy=True)) for it in engine.shards if not it.param.never_trains or it.param.follows
    ]
    held += [
        (it, it.values.to("cpu", copy=True)) for it in engine.shards if it.param.teacher and _is_in(stored, it.name)
    ]
    if base := parts.model.base:  # what a load reads from its file again need not be held
        omitted = base.describe()["omitted"].keys() & manifest["lora"]["omitted"].keys()
        held += [
            (it, it.values.to("cpu", copy=True)) for it in engine.shards if it.param.is_base and it.name not in omitted
        ]
    put_back = [
        partial(it.owner.load_state_dict, copy.deepcopy(it.owner.state_dict())) for it in parts.task_states.values()
    ]
    try:
        with pulse.phase("load"):
            if parts.task_tensors:
                parts.task_tensors.load(stored, manifest, bool(manifest["ema"]))
            load_for_evaluation(parts.model, stored, manifest, bool(manifest["ema"]))
            for name, state in parts.task_states.items():
                state.load_state_dict(SavedState(stored, manifest.get(name), manifest))
        with loop.evaluator.at_step(manifest["progress"]["step"]):
            yield
    finally:
        for restore in put_back:
            restore()
        engine.release()
        for shard, values in held:
            shard.values.copy_(values)


def _is_in(stored: DcpFolder, name: str) -> bool:
    return "task." + name.partition(".")[2] in stored.shapes
