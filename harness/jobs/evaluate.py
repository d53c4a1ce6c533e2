"""`harness eval`: validates a checkpoint on its run's validation or test data, or on other data."""

from pathlib import Path
from typing import Any

from harness.config.schema import EvalConfig, TrainerConfig
from harness.config.sections import DataSettings
from harness.data import mixture
from harness.data.loading.source import DataSource
from harness.errors import Refusal, suggest
from harness.jobs.predict import write_predictions
from harness.jobs.restored import CheckpointJob
from harness.jobs.spec import JobSpec
from harness.reporting import predictions
from harness.reporting.tables import names_of
from harness.tasks.classification import Classification
from harness.training import evaluation_sets
from harness.training.validation import Validation


def evaluate(spec: JobSpec, options: EvalConfig) -> dict[str, Any]:
    """Collective. Run the job `spec` with the checkpoint and the split in `options`, and return its summary.

    If there are several sets, the scores by class and the predictions file cover only the first.
    """
    job = CheckpointJob(spec, options)
    sets = _build_sets(job, options.split)
    job.restore(sets.values())
    first = next(iter(sets))

    def validate_all(keeps_records: bool) -> tuple[dict[str, float], Validation]:
        """Return all sets' metrics, and the first set's complete result."""
        results = [
            job.evaluator.validate(job.task, data, prefix, keeps_records=keeps_records and prefix == first)
            for prefix, data in sets.items()
        ]
        metrics = {name: value for result in results for name, value in result.metrics.items()}
        # The means over a mixture's sources can be computed only if all of the sources were evaluated.
        if options.split in (None, "val"):
            metrics = evaluation_sets.with_mixture_means(metrics, sets)
        return metrics, results[0]

    metrics, result = validate_all(keeps_records=options.predictions is not None)
    job.console.notes(job.evaluator.notes)
    if len(sets) > 1 and (options.predictions or result.by_class):
        job.console.notes([f"predictions and scores by class are of {first} alone; split=NAME picks another set"])
    monitor = job.manifest["progress"].get("monitor") or ""
    if monitor.rpartition("/")[0] in sets and monitor not in metrics:
        job.console.notes([f"the run's {monitor} is not computed here; eval runs no callbacks"])
    extra = {}
    if result.by_class:
        extra["per_class"] = _scores_by_class(result, job)
        job.console.per_class(extra["per_class"])
    if options.predictions:
        path, records = Path(options.predictions), result.records
        # Only rank 0 has the per-sample records. If their only column is "index", the task's `evaluate` returned no
        # per-sample values, so the task's `predict` has to make the predictions.
        if job.world.broadcast(len(records) < 2, 0):
            write_predictions(job, sets[first], path)
        elif job.world.is_main:
            batches = [(records.pop("index").tolist(), records)]
            predictions.write(path, batches, job.classes, sets[first].dataset, job.category_ids)
    # The metrics so far are those of the moving average. As training does, also report those of the trained weights.
    if job.uses_ema and options.ema is None and "test" not in sets:
        job.load(ema=False)
        metrics |= evaluation_sets.of_plain_weights(validate_all(keeps_records=False)[0])
    return job.finish(metrics, extra)


def _scores_by_class(result: Validation, job: CheckpointJob) -> dict[str, dict[str, float]]:
    """Return each class's scores by its name, and for a classifier also its number of samples."""
    scores = dict(result.by_class)
    if isinstance(job.task.inner, Classification) and "support" in result.totals:
        scores["support"] = result.totals["support"].long().tolist()
    names = names_of(job.classes or [], min(map(len, scores.values())))
    return {name: {key: values[label] for key, values in scores.items()} for label, name in enumerate(names)}


def _build_sets(job: CheckpointJob, split: str | None) -> dict[str, DataSource]:
    """Collective. Build the sets that `split` names, and return them by the prefix of their metrics.

    The default is all validation sets, or the test set if the run has no validation set. If `data.val` is a mixture of
    several sources, "val" means the validation sets of all those sources.
    """
    config = job.config
    keys = list(evaluation_sets.datasets_in(config.data))
    if not keys:
        raise Refusal("the run had no validation or test data.", "Choose some with data=NAME, or data.val._target_.")
    # `split=NAME` selects `data.NAME` or `data.val_sets.NAME`. If both exist, the one that is first in `keys` is taken.
    key_by_split = {key.removeprefix("val_sets."): key for key in reversed(keys)}
    if split is None:
        wanted = [key for key in keys if key != "test"] or ["test"]
    elif split == "val" and (sources := mixture.validation_sets(config.data.get("val"))):
        wanted = [f"val_sets.{name}" for name in sources]
    elif split in key_by_split:
        wanted = [key_by_split[split]]
    else:
        raise Refusal(f"split is {split}, but the run has no such data.", suggest(split, key_by_split))
    built = evaluation_sets.build(config.data, DataSettings.of(config), job.world, job.classes, only=wanted)
    # A task that gathers across ranks or draws noise must see the same batches as in the training run's validations.
    # This job's config comes from the manifest's "template", whose val_batch_size was computed for the training run's
    # number of ranks. The manifest's "config" has the sizes as that run was given them. So take the sizes from there,
    # unless the user has overridden val_batch_size for this job.
    if job.manifest.get("template", {}).get("trainer", {}).get("val_batch_size") == config.trainer.val_batch_size:
        for data in built.all:
            stored = job.manifest["config"]["trainer"]
            sizes = {key: stored[key] for key in ("batch_size", "micro_batch_size", "val_batch_size")}
            data.set_val_batch_sizes(TrainerConfig(**sizes))
    return built.validation | ({"test": built.test} if built.test else {})
