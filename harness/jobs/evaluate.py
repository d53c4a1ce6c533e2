"""`harness eval`."""

from functools import partial
from pathlib import Path
from typing import Any

from harness import pulse
from harness.checkpoint import folder, shared
from harness.checkpoint.dcp import DcpFolder
from harness.config import targets
from harness.config.schema import EvalConfig
from harness.data.loading.source import DataSource
from harness.distributed.world import current_world
from harness.errors import Refusal
from harness.init.sharding import load_weights, shard_model
from harness.jobs.spec import JobSpec
from harness.reporting import predictions, summary
from harness.reporting.console import Console
from harness.tasks.classification import Classification, class_scores
from harness.training import setup
from harness.training.validation import Evaluator


def evaluate(spec: JobSpec, options: EvalConfig) -> dict[str, Any]:
    """Collective. Returns the summary."""
    world = current_world()
    config, console = spec.config, Console(world.is_main, spec.run.quiet)
    setup.prepare_rank(config, world)
    path, manifest = folder.choose(
        Path(options.checkpoint), options.which, lambda it: shared.verify(it, world), console.warn
    )
    if options.ema and not manifest["ema"]:
        raise Refusal(f"ema=true, but {path} holds no moving average.", "Leave ema out.")
    ema, classes = manifest["ema"] and options.ema is not False, manifest.get("classes")
    data = DataSource("val", config.data["val"], config.data.get("collate"), config, world, classes)
    task = setup.make_task(config.task)
    engine, _ = shard_model(partial(targets.build_model, config.model), config, world, initialises=False)
    setup.require_fit(data.dataset, engine, task)
    with pulse.phase("load"):
        load_weights(engine, DcpFolder(path), manifest, ema)
    pulse.set_step(manifest["progress"]["step"])
    console.facts({"checkpoint": f"{path}" + (" (moving average)" if ema else ""), **summary.setup_lines(engine)})
    console.notes([*world.notes, *engine.notes, *data.notes])
    evaluator = Evaluator(engine, config.trainer.channels_last)
    result = evaluator.validate(task, data.for_validation(), keeps_records=options.predictions is not None)
    content = summary.describe("finished", manifest["progress"]["step"], engine, result.metrics, classes)
    content |= {"checkpoint": str(path.absolute()), "ema": ema}
    if isinstance(task.inner, Classification):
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
        summary.write(spec.run.folder, content)
    return content
