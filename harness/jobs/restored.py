"""A checkpoint's model and task, ready to run: what `eval` and `predict` share."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import pulse
from harness.checkpoint import dependencies, inputs, shared
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.register import SavedState
from harness.config import targets
from harness.config.schema import Config, EvalConfig, Spec
from harness.data.loading.source import DataSource
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.init.sharding import load_for_evaluation, shard_model
from harness.reporting import predictions, summary
from harness.reporting.console import Console
from harness.tasks.task import TaskAdapter
from harness.training import changes, conventions, setup, task_state
from harness.training.buffers import RankBuffers
from harness.training.validation import Evaluator


@dataclass(frozen=True)
class Chosen:
    """A verified checkpoint."""

    path: Path
    manifest: Manifest
    ema: bool  # whether its moving average is to be used

    @property
    def classes(self) -> list[str] | None:
        """Those of the run's training data."""
        return self.manifest.get("classes")

    @property
    def step(self) -> int:
        """The step at which it was written."""
        return self.manifest["progress"]["step"]

    def summary(self, engine: Engine, metrics: dict[str, float]) -> dict[str, Any]:
        """The content of summary.json."""
        content = summary.describe("finished", self.step, engine, metrics, self.classes)
        return content | {"checkpoint": str(self.path.absolute()), "ema": self.ema}


def choose(options: EvalConfig, config: Config, world: World, console: Console) -> Chosen:
    """Collective. The checkpoint that the options name. It also checks the file that they name for predictions."""
    path, manifest = shared.choose(options.checkpoint, options.which, world, console.warn)
    dependencies.pin(path, manifest)
    if options.predictions:
        settings = {"input": getattr(options, "input", None)}, asdict(config), inputs.read_by(manifest)
        world.broadcast_from_main(partial(predictions.require_writable, Path(options.predictions), *settings))
    if options.ema and not manifest["ema"]:
        raise Refusal(f"ema=true, but {path} holds no moving average.", "Leave ema out.")
    return Chosen(path, manifest, manifest["ema"] and options.ema is not False)


def restore(
    chosen: Chosen, config: Config, sets: list[DataSource], world: World, console: Console
) -> tuple[Engine, TaskAdapter, Evaluator]:
    """Collective. Build and load the model and the task, check them against the data, and say what will run."""
    task, manifest, stored = setup.make_task(_without_teacher(config.task)), chosen.manifest, DcpFolder(chosen.path)
    built = manifest.get("config", {}).get("model", {})  # for an `auto` that a config file has brought back
    config = replace(
        config, model={key: built.get(key, it) if it == "auto" else it for key, it in config.model.items()}
    )
    task.move_metrics(world.device)
    model = shard_model(
        partial(targets.build_model, config.model), task.inner, config, world, manifest, _users_code(config, manifest)
    )
    engine = model.engine
    task.adopt_metrics(engine.model, world.device)
    conventions.keep_padding(engine.model, manifest)
    for data in sets:
        setup.require_fit(data.dataset, engine, task)
    is_the_runs = config.task["_target_"] == manifest.get("config", {}).get("task", {}).get("_target_")
    with pulse.phase("load"):
        tensors, states = task_state.entries(engine, RankBuffers(engine), task, config, console.warn)
        if tensors and is_the_runs:
            tensors.load(stored, manifest, chosen.ema)
        load_for_evaluation(model, stored, manifest, chosen.ema)
        for name, state in states.items() if is_the_runs else ():
            state.load_state_dict(SavedState(stored, manifest.get(name), manifest))
    pulse.set_step(chosen.step)
    facts = {"checkpoint": f"{chosen.path}" + (" (moving average)" if chosen.ema else "")}
    console.facts(facts | summary.setup_lines(engine))
    for data in sets if world.is_main else ():
        for line in changes.changed_data(
            manifest, data.fingerprints if data.split.name in manifest.get("data", {}) else {}
        ).values():
            console.warn(line)
    console.notes([*world.notes, *engine.notes, *(note for data in sets for note in data.notes)])
    return engine, task, Evaluator(engine, config.trainer, lambda: chosen.step)


def _users_code(config: Config, manifest: Manifest) -> str | None:
    """In half precision the schedules round differently, so `auto` keeps to the one that gave the logged numbers."""
    was_on_demand = manifest["engine"] == config.engine.name and manifest.get("engine_schedule") != "native"
    return "the run was trained on it" if was_on_demand and config.engine.schedule == "auto" else None


def _without_teacher(task: Spec) -> Spec:
    """The built-in distillation validates without its teacher, which then need not be built."""
    if task["_target_"] == "harness.tasks.distillation.Distillation":
        return {"_target_": "harness.tasks.classification.Classification"}
    return task
