"""The evaluation job."""

from pathlib import Path
from typing import Any

from harness import pulse
from harness.checkpoint import folder, shared
from harness.config.schema import EvalConfig
from harness.distributed.world import current_world
from harness.errors import Refusal
from harness.reporting import predictions, summary
from harness.reporting.console import Console
from harness.tasks.classification import Classification, class_scores
from harness.training import job
from harness.training.job import Data, JobSpec


def evaluate(spec: JobSpec, options: EvalConfig) -> dict[str, Any]:
    """Collective. Returns the summary."""
    world = current_world()
    config, console = spec.config, Console(world.is_main, spec.quiet)
    job.prepare(config, world)
    path, manifest = folder.choose(
        Path(options.checkpoint), options.which, lambda it: shared.verify(it, world), console.warn
    )
    if options.ema and not manifest["ema"]:
        raise Refusal(f"ema=true, but {path} holds no moving average.", "Leave ema out.")
    ema, classes = manifest["ema"] and options.ema is not False, manifest.get("classes")
    data = Data("val", config, world, classes)
    learner = job.make_learner(config, world, [data.dataset], initialises=False)
    learner.load_weights(path, ema)
    pulse.set_step(manifest["progress"]["step"])
    console.facts(
        {"checkpoint": f"{path}" + (" (moving average)" if ema else ""), **summary.setup_lines(learner.engine)}
    )
    console.notes([*learner.engine.notes, *data.notes])
    result = learner.validate(data.for_validation(), keeps_records=options.predictions is not None)
    content = summary.describe("finished", manifest["progress"]["step"], learner.engine, result.metrics, classes)
    content |= {"checkpoint": str(path.absolute()), "ema": ema}
    if isinstance(learner.task.inner, Classification):
        scores = class_scores(result.totals)
        names = (classes or []) + [str(label) for label in range(len(classes or []), len(scores["support"]))]
        content["per_class"] = {
            name: {key: values[label].item() for key, values in scores.items()}
            for label, name in enumerate(names[: len(scores["support"])])
        }
        console.per_class(content["per_class"])
    if world.is_main:
        if options.predictions:
            predictions.write(Path(options.predictions), result.records, classes, data.dataset)
        summary.write(spec.folder, content)
    return content
