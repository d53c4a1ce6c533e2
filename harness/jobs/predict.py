"""`harness predict`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness import pulse
from harness.compat.torch_names import tree_map_only
from harness.config.schema import PredictConfig
from harness.data import unlabelled
from harness.data.loading.source import DataSource
from harness.distributed.world import World, current_world
from harness.errors import Refusal
from harness.jobs import restored
from harness.jobs.spec import JobSpec
from harness.reporting import predictions, summary
from harness.reporting.console import Console
from harness.tasks.supervised import without_labels
from harness.tasks.tally import has_rows
from harness.tasks.task import TaskAdapter
from harness.training import conventions, setup
from harness.training.validation import Evaluator


def predict(spec: JobSpec, options: PredictConfig) -> dict[str, Any]:
    """Collective. Returns the summary. Rank 0 writes each round's rows as they come."""
    world, path = current_world(), Path(str(options.predictions))
    config, console = spec.config, Console(world.is_main, spec.run.quiet)
    console.show_python_warnings()
    setup.prepare_rank(config, world)
    chosen = restored.choose(options, config, world, console)
    config = conventions.settled(config, chosen.manifest)
    dataset, collate = unlabelled.spec_for(options.input, config.data)
    data = DataSource("input", dataset, collate, config, world)
    engine, task, evaluator = restored.restore(chosen, config, [data], world, console)
    samples = write_predictions(path, evaluator, task, data, chosen.classes)
    content = chosen.summary(engine, {}) | {"samples": samples, "predictions": str(path.absolute())}
    if world.is_main:
        summary.write(spec.run.folder, content)
    return content


def write_predictions(
    path: Path, evaluator: Evaluator, task: TaskAdapter, data: DataSource, classes: list[str] | None
) -> int:
    """Collective. Those of the task's `predict`. On rank 0, returns their number."""
    world = current_world()
    with pulse.phase("validation"), evaluator.active():
        rounds = _rounds(evaluator, task, data, world)
        return predictions.write(path, rounds, classes, data.dataset) if world.is_main else sum(1 for _ in rounds)


def _rounds(evaluator: Evaluator, task: TaskAdapter, data: DataSource, world: World) -> Iterator[predictions.Batch]:
    """Collective. On rank 0, all ranks' batches, in the dataset's order."""

    def columns_of(model: nn.Module, batch: Any) -> dict[str, Any]:
        return task.predict(model, without_labels(batch, model) if task.takes_inputs_alone else batch)

    for indices, columns in evaluator.each_batch(task, data, columns_of):
        for name in (name for name, rows in columns.items() if indices and not has_rows(rows, len(indices))):
            raise Refusal(
                f"the task's {name} does not have one row for each sample.", "Keep the batch's dimension first."
            )
        shares = world.gather_to_main((list(indices), tree_map_only(Tensor, Tensor.cpu, columns)))
        yield from (share for share in shares if share[0])
