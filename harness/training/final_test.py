"""`data.test`: one evaluation at the end of a run, with the weights of its best checkpoint."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from harness import liveness
from harness.checkpoint import collective_checks, folder
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.state_registry import SavedState
from harness.data.loading.source import DataSource
from harness.engines.shards import Shard
from harness.init.sharding import load_for_evaluation
from harness.training.build import TrainerComponents
from harness.training.evaluation_sets import of_plain_weights


def run(components: TrainerComponents, data: DataSource) -> dict[str, Any]:
    """Collective. Evaluate the test set `data` with the Trainer's `components`, and log the metrics.

    The best checkpoint's weights are loaded for the evaluation, and the run's last weights are put back afterwards. If
    there is no best checkpoint, the last weights are evaluated. If the run keeps a moving average but monitors a metric
    of the plain weights, then the plain weights are evaluated too, as `test_raw`.

    Returns:
        The `step` whose weights were evaluated, and the `metrics`.
    """
    loop = components.loop
    step, best = loop.progress.step, loop.progress.best_step
    path = None
    if best is not None and best != step:
        path = loop.checkpoint_dir and folder.path_of(loop.checkpoint_dir, best)
        if not (path and loop.world.broadcast_from_main(path.exists)):
            loop.console.warn(
                f"the best weights, of step {best}, are in no checkpoint, so data.test gets the last ones"
            )
            path = None

    def metrics_with(ema: bool) -> dict[str, float]:
        weights = _weights_of(path, components, ema) if path else nullcontext()
        with loop.reporter.pause(), loop.evaluator.active(ema), weights:
            return loop.evaluator.validate(loop.task, data, "test").metrics

    metrics = metrics_with(ema=True)
    if str(loop.progress.monitor).startswith("val_raw/"):
        metrics |= of_plain_weights(metrics_with(ema=False))
    loop.reporter.log(metrics)
    return {"step": best if path else step, "metrics": metrics}


@contextmanager
def _weights_of(path: Path, components: TrainerComponents, ema: bool) -> Iterator[None]:
    """Give the model and the task the weights of the checkpoint at `path` inside the block.

    If `ema` is true and the checkpoint has a moving average, the weights are that average.

    Use this context inside `Evaluator.active`, which afterwards restores the buffers, the modules' extra state, and the
    step that `harness.current_step()` returns.
    """
    engine, loop = components.engine, components.loop
    entries: dict[str, Any] = loop.checkpoints.registry.entries
    task_states = {name: entries[name] for name in ("task", "task_modules") if name in entries}
    manifest, stored = collective_checks.verify(path, engine.world), DcpFolder(path)
    base = components.model.base
    # Back up only the shards that the load will overwrite. Two kinds of shard are not overwritten:
    # - A LoRA run's checkpoints omit each frozen tensor that still equals the pretrained file. The load skips a tensor
    #   that the best checkpoint omits, and that a save made now would omit too.
    # - A frozen teacher, which is one that is not the model's EMA, is loaded only if the checkpoint holds its tensors.
    omitted = base.describe()["omitted"].keys() & manifest["lora"]["omitted"].keys() if base else set()

    def is_overwritten(shard: Shard) -> bool:
        if shard.param.teacher and not shard.param.follows:
            return "task." + shard.name.partition(".")[2] in stored.shapes
        return shard.name not in omitted

    held = [(shard, shard.values.to("cpu", copy=True)) for shard in engine.shards if is_overwritten(shard)]
    states = [(entry.owner, copy.deepcopy(entry.owner.state_dict())) for entry in task_states.values()]
    try:
        with liveness.phase("load"):
            if "task_tensors" in entries:
                entries["task_tensors"].load(stored, manifest, ema and bool(manifest["ema"]))
            load_for_evaluation(components.model, stored, manifest, ema and bool(manifest["ema"]))
            for name, state in task_states.items():
                state.load_state_dict(SavedState(stored, manifest.get(name), manifest))
        liveness.set_step(manifest["progress"]["step"])
        yield
    finally:
        for owner, own_state in states:
            owner.load_state_dict(own_state)
        engine.release()
        for shard, values in held:
            with shard.writing() as own:
                own.copy_(values)
