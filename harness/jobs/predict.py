"""`harness predict`: runs a checkpoint on data that needs no labels, and writes the predictions to a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from harness import liveness
from harness.compat.torch_names import tree_map_only
from harness.config.schema import PredictConfig
from harness.config.sections import DataSettings
from harness.data import unlabelled
from harness.data.loading.source import DataSource
from harness.data.prompts import PromptFile
from harness.errors import Refusal
from harness.export import hf_assets
from harness.jobs.restored import CheckpointJob
from harness.jobs.spec import JobSpec
from harness.pretrained import generation
from harness.pretrained.description import unwrap_peft
from harness.reporting import predictions
from harness.tasks.accumulator import Batch, has_rows
from harness.tasks.supervised import without_labels


def predict(spec: JobSpec, options: PredictConfig) -> dict[str, Any]:
    """Collective. Run the job `spec` with the checkpoint, input and output in `options`, and return its summary."""
    job, path = CheckpointJob(spec, options), Path(str(options.predictions))
    dataset, collate = unlabelled.spec_for(options.input, job.config.data)
    data = DataSource("input", dataset, collate, DataSettings.of(job.config), job.world)
    if isinstance(data.dataset, PromptFile):
        job.complete_prompts()
    job.restore([data])
    _use_exported_generation_settings(job)
    samples = write_predictions(job, data, path)
    return job.finish({}, {"samples": samples, "predictions": str(path.absolute())})


def write_predictions(job: CheckpointJob, data: DataSource, path: Path) -> int:
    """Collective. Run the task's `predict` on `data`, and have rank 0 write the predictions to `path`.

    `job` must have been restored. Returns the number of rows on rank 0, and 0 on the other ranks.
    """
    with liveness.phase("validation"), job.evaluator.active():
        batches = _predict_batches(job, data)
        if job.world.is_main:
            return predictions.write(path, batches, job.classes, data.dataset, job.category_ids)
        # The other ranks get no batches, but must run the generator to join its collective calls.
        return len(list(batches))


def _use_exported_generation_settings(job: CheckpointJob) -> None:
    """Give a transformers model the generation settings that `harness export` would write for this run."""
    if (settings := getattr(unwrap_peft(job.engine.model), "generation_config", None)) is not None:
        generation.apply(settings, hf_assets.source_folder(job.manifest), job.manifest.get("preparation", {}), None)


def _predict_batches(job: CheckpointJob, data: DataSource) -> Iterator[Batch]:
    """Collective. Yield all ranks' batches of predictions on rank 0, in the dataset's order. Other ranks get none."""

    def predict_batch(model: nn.Module, batch: Any) -> dict[str, Any]:
        # Most built-in tasks get the batch without its labels. A `predict` of the user's gets the whole batch, and so
        # does a task that sets `predicts_from_batch`, as detection does to read the images' ids and sizes.
        takes_all = job.task.has_custom("predict") or getattr(job.task.inner, "predicts_from_batch", False)
        return job.task.predict(model, batch if takes_all else without_labels(batch, model))

    if job.task.generation and not job.task.has_custom("predict"):
        batches = job.evaluator.each_completion(job.task, data)
    else:
        batches = job.evaluator.each_batch(job.task, data, predict_batch)
    for indices, columns in batches:
        for name, rows in columns.items():
            if indices and not has_rows(rows, len(indices)):
                raise Refusal(
                    f"the task's {name} does not have one row for each sample.", "Keep the batch's dimension first."
                )
        gathered = job.world.gather_over_data((list(indices), tree_map_only(Tensor, Tensor.cpu, columns)), to_all=False)
        # Skip the batches with no indices, which a rank runs only to join the collective calls.
        yield from (batch for batch in gathered if batch[0])
