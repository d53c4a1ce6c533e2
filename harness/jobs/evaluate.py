"""`harness eval`."""

from pathlib import Path
from typing import Any

from harness.config.schema import Config, EvalConfig
from harness.data import mixture
from harness.data.loading.source import DataSource
from harness.distributed.world import World, current_world
from harness.errors import Refusal, suggest
from harness.jobs import restored
from harness.jobs.predict import write_predictions
from harness.jobs.restored import Chosen
from harness.jobs.spec import JobSpec
from harness.reporting import predictions, summary
from harness.reporting.console import Console
from harness.tasks.classification import Classification, class_scores
from harness.training import conventions, data_sets, setup


def evaluate(spec: JobSpec, options: EvalConfig) -> dict[str, Any]:
    """Collective. Returns the summary. Scores by class and predictions are those of the first set."""
    world = current_world()
    config, console = spec.config, Console(world.is_main, spec.run.quiet)
    console.show_python_warnings()
    setup.prepare_rank(config, world)
    chosen = restored.choose(options, config, world, console)
    config = conventions.settled(config, chosen.manifest)
    sets = _sets(config, options.split, chosen, world)
    engine, task, evaluator = restored.restore(chosen, config, list(sets.values()), world, console)
    first, classes = next(iter(sets.values())), chosen.classes
    results = [
        evaluator.validate(task, data, prefix, keeps_records=options.predictions is not None and data is first)
        for prefix, data in sets.items()
    ]
    console.notes(evaluator.notes)
    if len(sets) > 1 and (options.predictions or isinstance(task.inner, Classification)):
        console.notes(
            [f"predictions and scores by class are of {next(iter(sets))} alone; split=NAME picks another set"]
        )
    metrics = {name: value for result in results for name, value in result.metrics.items()}
    is_whole = options.split in (None, "val")
    content = chosen.summary(engine, data_sets.with_mixture_means(metrics, sets) if is_whole else metrics)
    if isinstance(task.inner, Classification):
        scores = class_scores(results[0].totals)
        names = (classes or []) + [str(label) for label in range(len(classes or []), len(scores["support"]))]
        content["per_class"] = {
            name: {key: values[label].item() for key, values in scores.items()}
            for label, name in enumerate(names[: len(scores["support"])])
        }
        console.per_class(content["per_class"])
    if options.predictions:
        path, records = Path(options.predictions), results[0].records
        if world.broadcast(len(records) < 2, 0):  # the task's `evaluate` gives nothing for each sample
            write_predictions(path, evaluator, task, first, classes)
        elif world.is_main:
            batch = records["index"].tolist(), {name: it for name, it in records.items() if name != "index"}
            predictions.write(path, [batch], classes, first.dataset)
    if world.is_main:
        summary.write(spec.run.folder, content)
    return content


def _sets(config: Config, split: str | None, chosen: Chosen, world: World) -> dict[str, DataSource]:
    """By default all validation sets; or the test set, if there is none."""
    known = data_sets.datasets_in(config.data)
    if not known:
        raise Refusal("the run had no validation or test data.", "Choose some with data=NAME, or data.val._target_.")
    by_split = {key.removeprefix("val_sets."): key for key in reversed(known)}
    if split == "val" and (mixed := mixture.validation_sets(config.data.get("val"))):
        known, split = {f"val_sets.{name}": None for name in mixed}, None
    if split is not None and split not in by_split:
        raise Refusal(f"split is {split}, but the run has no such data.", suggest(split, by_split))
    wanted = [by_split[split]] if split else [key for key in known if key != "test"] or ["test"]
    built = data_sets.build(config.data, config, world, chosen.classes, only=wanted)
    # The stored template has a rank's share as val_batch_size. A task that looks across the ranks needs the whole.
    own, template = (chosen.manifest.get(key, {}).get("trainer", {}) for key in ("config", "template"))
    for data in built.all if template.get("val_batch_size") == config.trainer.val_batch_size else ():
        data.batch_of_one_process = own["val_batch_size"] or own["micro_batch_size"] or own["batch_size"]
    return built.validation | ({"test": built.test} if built.test else {})
