"""Restores a checkpoint's model and task for evaluation. `harness eval` and `harness predict` share this code.

A job first makes a `CheckpointJob`, which chooses the checkpoint and completes the config. The job builds its datasets
from that config, and then calls `restore`.
"""

from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import liveness
from harness.checkpoint import collective_checks, dependencies, inputs
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.state_registry import SavedState
from harness.config import targets
from harness.config.schema import EvalConfig, Spec
from harness.config.sections import ModelSettings
from harness.data.loading.source import DataSource
from harness.distributed.world import current_world
from harness.errors import Refusal
from harness.init.sharding import load_for_evaluation
from harness.jobs.spec import JobSpec
from harness.pretrained import conventions
from harness.reporting import predictions, summary
from harness.reporting.console import Console
from harness.runs import data_changes
from harness.tasks.detection import Detection
from harness.training import setup
from harness.training.state import task_state
from harness.training.state.buffers import RankBuffers
from harness.training.validation import Evaluator


class CheckpointJob:
    """Collective. Prepares this rank for the job `spec`, and chooses and verifies the checkpoint that `options` name.

    Attributes:
        config: The job's config, with the defaults that depend on the model filled in from the checkpoint.
        uses_ema: Whether to use the checkpoint's moving average in place of its plain weights.
        classes: The class names of the run's training data, if it had any.
        engine, task, evaluator: Set by `restore`.

    Raises:
        Refusal: The predictions file cannot be written or would replace an input, or the options ask for a moving
            average that is not stored.
    """

    def __init__(self, spec: JobSpec, options: EvalConfig) -> None:
        self.world = world = current_world().for_engine(spec.config.engine)
        self.console = Console(world.is_main, spec.run.quiet)
        self.console.show_python_warnings()
        setup.prepare_rank(spec.config, world)
        path, manifest = collective_checks.choose(options.checkpoint, options.which, world, self.console.warn)
        dependencies.pin(path, manifest)
        if options.predictions:
            settings = {"input": getattr(options, "input", None)}, asdict(spec.config), inputs.input_settings(manifest)
            world.broadcast_from_main(partial(predictions.require_writable, Path(options.predictions), *settings))
        if options.ema and not manifest["ema"]:
            raise Refusal(f"ema=true, but {path} holds no moving average.", "Leave ema out.")
        self._path, self.manifest = path, manifest
        self._output_folder = spec.run.folder
        self._step = manifest["progress"]["step"]
        self.uses_ema = manifest["ema"] and options.ema is not False
        self.classes = manifest.get("classes")
        self.config = conventions.with_model_defaults(spec.config, manifest)

    @property
    def category_ids(self) -> dict[str, int] | None:
        """For a detection run, the id that its training annotations gave each class. None for any other task."""
        is_detection = isinstance(self.task.inner, Detection)
        return self.manifest.get("preparation", {}).get("category_ids", {}) if is_detection else None

    def complete_prompts(self) -> None:
        """Replace the run's task with one that only generates text, with the settings in `task.generate`.

        Call this before `restore`. If the run's task is a class of the user's own and its config sets `generate`, the
        task is not replaced.
        """
        task = self.config.task
        if not (task["_target_"].startswith("harness.") or task.get("generate") is None):
            return  # The user's own task generates too, and may do so in its own way.
        generating: Spec = {"generate": task.get("generate") or {}, "text_metrics": []}
        self.config = replace(self.config, task={"_target_": "harness.tasks.causal_lm.CausalLM", **generating})

    def restore(self, sets: Collection[DataSource]) -> None:
        """Collective. Build and load the model and the task, and check that they can take the datasets in `sets`.

        The console then shows the checkpoint, the set-up and any notes.
        """
        config, manifest, world, console = self.config, self.manifest, self.world, self.console
        stored_config = manifest.get("config", {})
        self.task = task = setup.make_task(_without_teacher(config.task))
        self._stored = DcpFolder(self._path)
        # If a config file of this job sets an argument of the model to `auto`, take the value that the training run
        # chose for that argument, which the checkpoint has.
        chosen = {
            key: value for key, value in stored_config.get("model", {}).items() if config.model.get(key) == "auto"
        }
        config = replace(config, model=config.model | chosen)
        # In half precision, the library's own schedule of collective calls (`native`) and the harness's (`on_demand`)
        # round differently. If the run trained on demand, `engine.schedule=auto` therefore evaluates on demand too, to
        # reproduce the logged numbers.
        was_on_demand = manifest["engine"] == config.engine.name and manifest.get("engine_schedule") != "native"
        on_demand_reason = "the run was trained on it" if was_on_demand and config.engine.schedule == "auto" else None
        factory = partial(targets.build_model, config.model)
        self._model = setup.shard_with_task(factory, task, ModelSettings.of(config), world, manifest, on_demand_reason)
        self.engine = engine = self._model.engine
        conventions.restore_pad_token(engine.tree, manifest)
        for data in sets:
            setup.require_fit(data.dataset, engine, task)
        with liveness.phase("load"):
            allows_change = bool(config.data.get("allow_change"))
            self._task_tensors, self._task_states = task_state.entries(
                engine, RankBuffers(engine), task, config.task, allows_change, console.warn
            )
        if config.task["_target_"] != stored_config.get("task", {}).get("_target_"):
            self._task_tensors, self._task_states = None, {}  # The checkpoint's task state belongs to another task.
        self.load(self.uses_ema)
        liveness.set_step(self._step)

        checkpoint = f"{self._path} (moving average)" if self.uses_ema else str(self._path)
        console.facts({"checkpoint": checkpoint} | summary.setup_lines(engine))
        for data in sets:
            if world.is_main and data.split.name in manifest.get("data", {}):
                for change in data_changes.changed_data(manifest, data.fingerprints).values():
                    console.warn(change)
        console.notes([*world.notes, *engine.notes, *(note for data in sets for note in data.notes)])
        self.evaluator = Evaluator(engine, config.trainer, lambda: self._step, manifest.get("preparation", {}))

    def load(self, ema: bool) -> None:
        """Collective. Load the model and the task: the moving average if `ema` is true, or else the plain weights."""
        with liveness.phase("load"):
            if self._task_tensors:
                self._task_tensors.load(self._stored, self.manifest, ema)
            load_for_evaluation(self._model, self._stored, self.manifest, ema)
            for name, state in self._task_states.items():
                state.load_state_dict(SavedState(self._stored, self.manifest.get(name), self.manifest))

    def finish(self, metrics: dict[str, float], extra: dict[str, Any]) -> dict[str, Any]:
        """Return the job's summary, with its `metrics` and the `extra` entries. Rank 0 also writes it to the folder."""
        content = summary.describe("finished", self._step, self.engine, metrics, self.classes)
        content |= {"checkpoint": str(self._path.absolute()), "ema": self.uses_ema, **extra}
        if self.world.is_main:
            summary.write(self._output_folder, content)
        return content


def _without_teacher(task: Spec) -> Spec:
    """Return the `task`, or classification in place of the built-in distillation.

    The two tasks validate in the same way, but classification does not build a teacher model.
    """
    if task["_target_"] == "harness.tasks.distillation.Distillation":
        return {"_target_": "harness.tasks.classification.Classification"}
    return task
