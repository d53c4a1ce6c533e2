"""Building every part of a trainer from its recipe. The commands and the Python API both come through here."""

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
from harness.checkpoint import dependencies, naming
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.register import StateRegister
from harness.compat import allocator
from harness.config import targets
from harness.config.schema import Config, EngineConfig, TrainerConfig
from harness.data.loading import splits
from harness.data.loading.source import DataSource
from harness.distributed.world import World
from harness.engines import precision
from harness.engines.base import Engine
from harness.errors import Refusal
from harness.init import construction, state_dicts
from harness.init.sharding import ShardedModel, shard_model
from harness.optim import importing
from harness.optim.groups import Grouping
from harness.optim.loss_scale import LossScaleState
from harness.optim.schedules import Moment, Monitor, Schedule
from harness.optim.sharded import ShardOptimizer
from harness.reporting.console import Console
from harness.reporting.loggers.group import Loggers
from harness.reporting.meter import Meter
from harness.training import auto, conventions, data_sets, monitoring, run_folder, setup, task_state
from harness.training.buffers import RankBuffers
from harness.training.checkpoints import Checkpoints
from harness.training.data_sets import EvaluationSets
from harness.training.data_state import BookmarkState
from harness.training.first_step import FirstStepCheck
from harness.training.footprint import Workload
from harness.training.hooks import Hooks
from harness.training.loop import Loop
from harness.training.progress import Cadence, Progress
from harness.training.recipe import Recipe
from harness.training.record import RunRecord
from harness.training.reporter import Reporter
from harness.training.run_folder import RunSpec
from harness.training.state import ModelState, ModuleState, ObjectState, RandomState
from harness.training.step import Updater
from harness.training.task_state import TaskTensors
from harness.training.validation import Evaluator


@dataclass(frozen=True)
class Assembly:
    """A trainer's parts. Those that a run drives are in `loop`."""

    loop: Loop
    model: ShardedModel
    engine: Engine
    buffers: RankBuffers
    record: RunRecord
    console: Console
    build_model: Callable[[], nn.Module]
    origin: str  # where the first weights came from
    train: DataSource | None  # the recipe's datasets, if it has any
    sets: EvaluationSets
    task_tensors: TaskTensors | None
    task_states: dict[str, ObjectState]
    folder_lock: contextlib.ExitStack


def assemble(
    trainer: Any, recipe: Recipe, run: RunSpec | None, home: Path | None, world: World, in_script: bool
) -> Assembly:
    """Collective. `trainer` is what callbacks are given, and `home` the folder for unnamed checkpoints.

    It is `in_script` if the user's own script holds the Trainer, and not a command.
    """
    config, console = recipe.config, Console(world.is_main, quiet=bool(run and run.quiet))
    console.show_python_warnings()
    setup.prepare_rank(config, world)
    loggers = Loggers(recipe.loggers if world.is_main else {}, console.warn)
    hooks = Hooks(recipe.callbacks, trainer, config.seed, world)
    if run and config.log.profile_steps:
        hooks.add("log.profile_steps", Profiler(config.log.profile_steps, run.folder / "profile"))
    folder_lock = run_folder.claim(run, config.resume, world) if run else contextlib.ExitStack()
    mirror = run_folder.open_mirror(config, run, world, console.warn)
    resume = run_folder.find_resume(config.resume, run, world, console.warn)
    stored = resume.manifest if resume else None
    dependencies.pin(resume.path if resume else None, stored)
    if config.checkpoint.mirror:
        world.broadcast_from_main(lambda: mirror.claim(stored, config.resume) if mirror else None)

    config = conventions.settled(config, stored)
    data = recipe.data | {key: it for key, it in config.data.items() if it != recipe.config.data[key]}

    train = None
    if recipe.data.get("train") is not None:
        train = DataSource("train", data["train"], data.get("collate"), config, world)
    if auto.is_wanted(config):
        config = _with_auto_settled(config, recipe, train, world, stored, console)
        train = train and train.with_config(config)
    sets = data_sets.build(data, config, world, train.classes if train else None)
    if train:
        train.for_training()  # refuses data that is too short, before the model is built
    if targets.is_spec(recipe.model):
        model = splits.fill_model_arguments(config.model, train and train.dataset, train and train.example())
        config = dataclasses.replace(config, model=model)
    build_model: Any = partial(targets.build_model, config.model) if targets.is_spec(recipe.model) else recipe.model
    if targets.is_spec(recipe.task) and any(map(targets.is_spec, config.task.values())):
        filled = splits.fill_task_arguments(config.task, train and train.dataset, train and train.example())
        config = dataclasses.replace(config, task=filled)
    task = setup.make_task(config.task if targets.is_spec(recipe.task) else recipe.task)
    task.move_metrics(world.device)
    sharded = shard_model(
        build_model, task.inner, config, world, stored, _users_code(in_script, hooks), train.classes if train else None
    )
    engine, origin = sharded.engine, sharded.origin
    task.adopt_metrics(engine.model, world.device)
    if any(teacher.follows_ema for teacher in engine.layout.teachers) and not config.trainer.ema_decay:
        raise Refusal("the task's teacher is the moving average, but the run keeps none.", "Set trainer.ema_decay.")
    if not targets.is_spec(recipe.task):
        engine.lives_with_task()
    generators = RandomState(config.seed, world)
    exact = not engine.precision.is_mixed
    grouping = Grouping(engine.layout, recipe.optimizer, recipe.rules, config.trainer, exact)
    optimizer = ShardOptimizer(grouping, engine, config.trainer.optimizer_kind, config.seed, saves=home is not None)
    if config.init.optimizer_state and resume is None:
        origin += f"; {importing.load(config.init, optimizer, engine)}"
    if world.device.type == "cpu" and sum(shard.shape.numel() for shard in engine.shards) < construction.LARGE:
        allocator.keep_freed_memory()  # it costs a few percent more memory, which a large model may not have

    progress, buffers = Progress(), RankBuffers(engine)
    if home:
        buffers.require_dense()
    monitor = Monitor(*monitoring.choose(config.trainer, task, sets.prefixes)[:2])
    schedule = Schedule(
        config.scheduler,
        recipe.scheduler,
        optimizer,
        lambda: Moment(progress.updates, progress.epoch),
        monitor,
        config.trainer.max_steps,
    )
    check = FirstStepCheck(engine, config.trainer, setup.is_built_in(recipe.model), trainer, console)
    meter = Meter(world.device, world.size, task.counts_tokens)
    reporter = Reporter(engine, progress, console, loggers, meter, check.outcome)

    def before_update() -> None:
        console.notes([*engine.notes, *buffers.notes, *updater.notes])  # running the model may have added some
        if sharded.base and not progress.step:
            console.notes(sharded.base.idle_adapters())
        hooks.call("on_before_update", progress.step)

    task_tensors, task_states = task_state.entries(engine, buffers, task, config, console.warn)
    updater = Updater(
        engine,
        optimizer,
        schedule,
        buffers,
        progress,
        config.trainer,
        has_extra_state="task_modules" in task_states,
        before_update=before_update,
        on_outcome=reporter.count_step,
    )
    owners = {f"callbacks.{name}": callback for name, callback in hooks.callbacks.items()}
    owners |= {naming.ENTRY: ModuleState(engine)} if state_dicts.is_customised(engine.model) else {}
    register = StateRegister(
        {
            "task_tensors": task_tensors,  # before the model's entry, which gives each rank its own buffers
            "model": (model_state := ModelState(sharded, buffers, updater.follow_thawing)),
            "lora": model_state.lora,
            "conventions": conventions.Conventions(task.inner, engine.model),
            "optimizer": optimizer,
            "schedule": schedule,
            "ema": updater.ema,
            "scaler": LossScaleState(updater.scaler) if updater.scaler else None,
            "progress": progress,
            "bookmark": BookmarkState(progress, world, console.notes),
            **{name: ObjectState.of(name, owner, world, console.warn) for name, owner in owners.items()},
            **task_states,
            "first_step_check": check,
            "generators": generators,
        }
    )
    checkpoints = Checkpoints(register, engine, progress, config.checkpoint, mirror, sharded.dependencies)
    record = RunRecord(recipe, config, run, sharded, origin, console)
    if run:
        checkpoints.own(run.checkpoints)
    if resume:
        checkpoints.load(resume.path, resume.manifest)
        record.resumed_from(resume)
    loop = Loop(
        config=config,
        world=world,
        task=task,
        progress=progress,
        cadence=Cadence(config.trainer, config.checkpoint.every, progress),
        updater=updater,
        evaluator=Evaluator(engine, config.trainer, lambda: progress.step, buffers, updater.ema, optimizer),
        checkpoints=checkpoints,
        reporter=reporter,
        hooks=hooks,
        check=check,
        home=home,
        describe_run=record.for_manifest,
    )
    return Assembly(
        loop,
        sharded,
        engine,
        buffers,
        record,
        console,
        build_model,
        origin,
        train,
        sets,
        task_tensors,
        task_states,
        folder_lock,
    )


def _users_code(in_script: bool, hooks: Hooks) -> str | None:
    """What code of the user's own can reach the model through the Trainer, if any."""
    if in_script:
        return "your script can reach the model through the Trainer"
    own = [name for name, it in hooks.callbacks.items() if not type(it).__module__.startswith("harness.callbacks.")]
    return f"callbacks.{own[0]} is your own" if own else None


def _with_auto_settled(
    config: Config, recipe: Recipe, train: DataSource | None, world: World, stored: Manifest | None, console: Console
) -> Config:
    """Collective. Rank 0 chooses, with copies of the model and the task."""
    if train is None:
        raise Refusal("auto needs the training data from the start.", "Pass data={'train': ...} to the Trainer.")
    model: Any
    room, example, model = auto.room_of(config, world), train.example(), recipe.model
    if targets.is_spec(model):
        model = partial(targets.build_model, splits.fill_model_arguments(config.model, train.dataset, example))
    task = (
        splits.fill_task_arguments(config.task, train.dataset, example) if targets.is_spec(recipe.task) else recipe.task
    )
    number_format = precision.choose(config.precision, world.device).name
    work = Workload(
        model,
        lambda: setup.make_task(copy.deepcopy(task)),
        recipe.optimizer,
        recipe.rules,
        train.split,
        example,
        number_format,
        world.data_size,
    )

    def on_main() -> tuple[EngineConfig, TrainerConfig]:
        with seeding.preserved(world.device):
            chosen, note = auto.choose(config, work, room, stored)
        console.notes([note])
        return chosen.engine, chosen.trainer

    engine, trainer = world.broadcast_from_main(on_main)
    return dataclasses.replace(config, engine=engine, trainer=trainer)
