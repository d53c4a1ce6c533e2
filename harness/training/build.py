"""Building a Trainer's components from its arguments. The commands and the Python API both come through here.

`build_components` runs six numbered stages in order. Every function in this module is collective.

A *spec* is a dict with a `_target_`, which names the class or function that builds an object.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from harness import seeding
from harness.callbacks.profiler import Profiler
from harness.checkpoint.format import naming
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.state_registry import StateRegistry
from harness.config import targets
from harness.config.schema import Config, EngineConfig, Spec, TrainerConfig
from harness.config.sections import DataSettings, ModelSettings
from harness.data.loading.source import DataSource, val_batch_size
from harness.diagnostics.step_checks import StepChecks
from harness.diagnostics.trial import Trial
from harness.distributed.cpu import allocator
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.transforms import precision
from harness.errors import Refusal
from harness.init import construction, state_dicts
from harness.init.sharding import ShardedModel
from harness.optim import importing
from harness.optim.groups import Grouping
from harness.optim.loss_scale import LossScaleState
from harness.optim.schedules import Schedule
from harness.optim.sharded import ShardedOptimizer
from harness.planning import auto
from harness.planning.memory_estimate import Workload
from harness.pretrained import conventions
from harness.reporting.console import Console
from harness.reporting.loggers.group import Loggers
from harness.reporting.meter import Meter
from harness.runs import run_folder
from harness.runs.record import RunRecord
from harness.runs.run_folder import RunSpec
from harness.tasks.task import TaskAdapter
from harness.training import evaluation_sets, monitoring, setup
from harness.training.evaluation_sets import EvaluationSets
from harness.training.hooks import CallbackRunner
from harness.training.loop import Loop
from harness.training.reporter import Reporter
from harness.training.state import task_state
from harness.training.state.buffers import RankBuffers
from harness.training.state.checkpoints import CheckpointManager
from harness.training.state.entries import DataLoaderEntry, ModelState, ModuleState, ObjectState, RandomState
from harness.training.state.progress import Progress, StepTriggers
from harness.training.step import Updater
from harness.training.takeover import Takeover
from harness.training.trainer_args import TrainerArgs
from harness.training.validation import Evaluator


@dataclass(frozen=True)
class TrainerComponents:
    """The components of a Trainer. `loop` holds the components that take part in steps, validations and saves.

    Attributes:
        build_model: Builds another, unsharded model.
        train: The training data, if the Trainer was given any.
        sets: The validation and test data that the Trainer was given.
        folder_lock: Keeps other jobs out of the run's folder. Closing this ExitStack releases the lock.
        has_users_code: Whether a script, a callback or a task of the user's runs between the steps.
        takeover: Sets the step and the position in the data when a new run continues the run of another training
            script (`init.progress`). It is None for any other run.
    """

    loop: Loop
    model: ShardedModel
    buffers: RankBuffers
    record: RunRecord
    build_model: Callable[[], nn.Module]
    train: DataSource | None
    sets: EvaluationSets
    folder_lock: contextlib.ExitStack
    has_users_code: bool
    takeover: Takeover | None

    @property
    def engine(self) -> Engine:
        """The engine that holds the model."""
        return self.model.engine


def build_components(
    trainer: Any, args: TrainerArgs, run: RunSpec | None, checkpoint_dir: Path | None, world: World, in_script: bool
) -> TrainerComponents:
    """Build everything that a Trainer consists of, and load the checkpoint that it resumes from.

    Args:
        trainer: The Trainer, which is passed to callbacks. It is not ready for use yet.
        args: The Trainer's checked arguments.
        run: The run's folder, if there is one.
        checkpoint_dir: The folder for scheduled checkpoints and for the checkpoint after a stop signal, if any.
        world: The job's ranks.
        in_script: Whether the user's own script has made the Trainer. It is false for a command's Trainer.

    Raises:
        Refusal: The arguments cannot be honoured, or do not fit the checkpoint.
    """
    # 1. The process, the run's folder, and the checkpoint to resume from.
    config, console = args.config, Console(world.is_main, quiet=bool(run and run.quiet))
    console.show_python_warnings()
    setup.prepare_rank(config, world)
    loggers = Loggers(args.loggers if world.is_main else {}, console.warn)
    hooks = CallbackRunner(args.callbacks, trainer, config.seed, world)
    if run and config.log.profile_steps:
        hooks.add("log.profile_steps", Profiler(config.log.profile_steps, run.folder / "profile"))
    storage = run_folder.open_storage(run, config.resume, config.checkpoint, world, console.warn)
    stored = storage.resume.manifest if storage.resume else None

    # 2. The data, and the settings that follow from it. The config does not change after this stage.
    config, train, sets = _build_data(args, stored, world, console)

    # 3. The task and the sharded model.
    build_model, task = _model_factory(args.model, config.model), setup.make_task(_given(args.task, config.task))
    users_code, classes = _users_code(in_script, hooks), train.classes if train else None
    model = setup.shard_with_task(build_model, task, ModelSettings.of(config), world, stored, users_code, classes)
    engine, generators = model.engine, RandomState(config.seed, world)
    if not targets.is_spec(args.task):
        engine.attach_to_task()

    # 4. The optimizer, the schedule, and the updater that makes a step with them.
    optimizer = _build_optimizer(args, config.trainer, config.seed, engine, task, saves=checkpoint_dir is not None)
    if config.init.optimizer_state and stored is None:
        model = model._replace(origin=f"{model.origin}; {importing.load(config.init, optimizer, engine)}")
    progress, buffers = Progress(tokens=0 if task.counts_tokens else None), RankBuffers(engine)
    if checkpoint_dir:
        buffers.require_dense()
    monitor, _ = monitoring.choose(config.trainer, task, sets.prefixes)
    schedule = Schedule(
        config.scheduler,
        args.scheduler,
        optimizer,
        progress.schedule_position,
        monitor,
        config.trainer.max_steps,
        config.trainer.max_tokens,
    )
    trial = Trial(engine, config.trainer.channels_last)
    check = StepChecks(trial, config.trainer, setup.is_built_in(args.model), console, buffers.in_agreement)
    meter = Meter(world.device, world.size, task.counts_tokens)
    reporter = Reporter(engine, progress, console, loggers, meter, check.outcome)
    allows_change = bool(config.data.get("allow_change"))
    task_tensors, task_states = task_state.entries(engine, buffers, task, config.task, allows_change, console.warn)
    has_extra_state = "task_modules" in task_states
    updater = Updater(
        engine, optimizer, schedule, buffers, progress, config.trainer, has_extra_state, reporter.count_step
    )
    if config.settings_in_tokens:
        updater.follow_tokens(task, config.settings_in_tokens[0])

    # 5. Everything that a checkpoint holds, in the order in which it is loaded.
    model_state = ModelState(model, buffers, updater.follow_unfreezing)
    registry = StateRegistry(
        {
            # "task_tensors" loads the same values into the task's buffers on all ranks. It must come before "model",
            # which overwrites those values with the ones that each rank has saved for itself.
            "task_tensors": task_tensors,
            "model": model_state,
            "lora": model_state.lora,
            "conventions": conventions.Conventions(task.inner, engine.tree),
            "optimizer": optimizer,
            "schedule": schedule,
            "ema": updater.ema,
            **{f"scaler.{name}".rstrip("."): LossScaleState(scaler) for name, scaler in updater.scalers.items()},
            "progress": progress,
            "logged": reporter,
            "bookmark": DataLoaderEntry(progress, world, console.notes),
            **_object_entries(hooks, engine, console),
            **task_states,
            "first_step_check": check,
            "generators": generators,
        }
    )
    checkpoints = CheckpointManager(registry, engine, progress, config.checkpoint, storage.uploader, model.dependencies)
    record = RunRecord(config, _eval_template(args, config, run, engine), run, model, console)
    if run:
        checkpoints.own(run.checkpoints)
    if storage.resume:
        checkpoints.load(storage.resume.path, storage.resume.manifest)
        record.resumed_from(storage.resume)
    takeover = Takeover(config, progress, updater) if config.init.progress and stored is None else None

    # 6. The loop that drives all of these.
    loop = Loop(
        config=config,
        world=world,
        task=task,
        progress=progress,
        triggers=StepTriggers(config, progress),
        updater=updater,
        evaluator=Evaluator(
            engine, config.trainer, lambda: progress.step, record.preparation, buffers, updater.ema, optimizer
        ),
        checkpoints=checkpoints,
        reporter=reporter,
        console=console,
        hooks=hooks,
        lora_base=model.base,
        check=check,
        checkpoint_dir=checkpoint_dir,
        describe_run=record.for_manifest,
    )
    has_users_code = in_script or bool(hooks.users_callbacks) or task.has_custom_loss
    return TrainerComponents(
        loop, model, buffers, record, build_model, train, sets, storage.lock, has_users_code, takeover
    )


def _build_data(
    args: TrainerArgs, stored: Manifest | None, world: World, console: Console
) -> tuple[Config, DataSource | None, EvaluationSets]:
    """Build the datasets.

    Returns three things: the config, with the model's defaults and each `auto` filled in; the training data; and the
    validation and test sets.
    """
    config = conventions.with_model_defaults(args.config, stored)
    data = args.data | {key: value for key, value in config.data.items() if value != args.config.data[key]}
    train = None
    if data.get("train") is not None:
        train = DataSource("train", data["train"], data.get("collate"), DataSettings.of(config), world)
    config = setup.with_sizes_from_data(config, train and train.dataset, train and train.example())
    if auto.is_requested(config):
        if train is None:
            raise Refusal("auto needs the training data from the start.", "Pass data={'train': ...} to the Trainer.")
        config = _choose_engine_and_micro_batch(config, args, train, world, stored, console)
        train = train.with_settings(DataSettings.of(config))
    evaluation_sets.require_not_trained_on(data)
    classes, white = (train.classes, train.preparation.get("pixel_range")) if train else (None, None)
    sets = evaluation_sets.build(data, DataSettings.of(config), world, classes, pixel_range=white)
    if train:
        train.for_training()  # This refuses data that is too short, before any time is spent on building the model.
    return config, train, sets


def _choose_engine_and_micro_batch(
    config: Config, args: TrainerArgs, train: DataSource, world: World, stored: Manifest | None, console: Console
) -> Config:
    """Return the config with an `auto` engine and micro-batch size replaced by rank 0's choice.

    Rank 0 chooses with its own copies of the model and the task.
    """
    room = auto.memory_budget(config.trainer.memory_gib, world)

    def choose() -> tuple[EngineConfig, TrainerConfig]:
        work = Workload(
            _model_factory(args.model, config.model),
            lambda: setup.make_task(copy.deepcopy(_given(args.task, config.task))),
            args.optimizer,
            args.rules,
            train.split,
            train.samples_by_size(thoroughly=True)[-1],
            precision.choose(config.precision, world.device).name,
            world.size,
        )
        with seeding.preserved(world.device):
            chosen, note = auto.choose(config, work, room, stored)
        console.notes([note])
        return chosen.engine, chosen.trainer

    engine, trainer = world.broadcast_from_main(choose)
    return dataclasses.replace(config, engine=engine, trainer=trainer)


def _given(argument: Any, section: Spec) -> Any:
    """Return the Trainer's `argument` as it is, unless it is a spec.

    For a spec, return the config's `section`, which is that spec with each `auto` filled in.
    """
    return section if targets.is_spec(argument) else argument


def _model_factory(argument: Any, section: Spec) -> Callable[[], nn.Module]:
    """Return the function that builds the model.

    If the Trainer's `argument` is a function, it is returned as it is. If it is a spec, the returned function builds
    the config's `section`, which is that spec with each `auto` filled in.
    """
    return partial(targets.build_model, section) if targets.is_spec(argument) else argument


def _users_code(in_script: bool, hooks: CallbackRunner) -> str | None:
    """Return a clause for a message, which says what code of the user's can reach the model through the Trainer.

    The result is None if there is no such code.
    """
    if in_script:
        return "your script can reach the model through the Trainer"
    return f"callbacks.{hooks.users_callbacks[0]} is your own" if hooks.users_callbacks else None


def _build_optimizer(
    args: TrainerArgs, config: TrainerConfig, seed: int, engine: Engine, task: TaskAdapter, saves: bool
) -> ShardedOptimizer:
    """Group the parameters, and build the optimizers on this rank's shards."""
    if any(teacher.follows_ema for teacher in engine.layout.teachers) and not config.ema_decay:
        raise Refusal("the task's teacher is the moving average, but the run keeps none.", "Set trainer.ema_decay.")
    grouping = Grouping(engine.layout, args.optimizer, args.rules, config, not engine.precision.is_mixed, task.phases)
    optimizer = ShardedOptimizer(grouping, engine, config.optimizer_kind, seed, saves)
    if engine.world.device.type == "cpu" and sum(shard.shape.numel() for shard in engine.shards) < construction.LARGE:
        # Reusing freed memory makes steps faster. It costs a few percent more memory, so a large model does without it.
        allocator.keep_freed_memory()
    return optimizer


def _object_entries(hooks: CallbackRunner, engine: Engine, console: Console) -> dict[str, ObjectState]:
    """Return the registry's entries for the callbacks that keep state, and for a model that has extra state."""
    owners = {}
    for name, callback in hooks.callbacks.items():
        if hasattr(callback, "state_dict") or hasattr(callback, "load_state_dict"):
            owners[f"callbacks.{name}"] = callback
    if state_dicts.is_customised(engine.model):
        owners[naming.ENTRY] = ModuleState(engine)
    return {name: ObjectState(name, owner, engine.world, console.warn) for name, owner in owners.items()}


def _eval_template(args: TrainerArgs, config: Config, run: RunSpec | None, engine: Engine) -> dict[str, Any] | None:
    """Return the config that `harness eval` starts from, or None if the run's objects cannot be built from a config.

    Each `auto` is replaced by the value that it took, so that an evaluation gives the logged numbers on any machine.
    """
    template = run.template if run else None
    if template is None and args.is_all_specs:
        template = run_folder.config_as_json(args.config) | {"choices": {}}
    if template is None:
        return None
    model, task = template["model"], template["task"]
    chosen = {"micro_batch_size": config.trainer.micro_batch_size, "auto_micro_batch": False}
    return template | {
        "model": model
        | {key: value for key, value in config.model.items() if args.config.model.get(key, "auto") == "auto"},
        "task": task | {key: value for key, value in config.task.items() if value != args.config.task[key]},
        "precision": template["precision"] | {"name": engine.precision.name},
        "engine": template["engine"] | {"name": config.engine.name, "sharding": config.engine.sharding},
        "trainer": template["trainer"] | chosen | {"val_batch_size": val_batch_size(config.trainer, engine.world)},
    }
