"""Building a model, sharding it on an engine, and filling the shards with initial weights or from a checkpoint."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.checkpoint.dependencies import DependencyEntry
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.format.manifest import Manifest
from harness.compat.torch_names import default_group_timeout
from harness.config.sections import ModelSettings
from harness.distributed import sync_batchnorm
from harness.distributed.store import FOREVER
from harness.distributed.world import World
from harness.engines import registry
from harness.engines.base import Engine
from harness.engines.transforms import precision
from harness.errors import Refusal, listing
from harness.init import checks, key_value_cache, lora, modes, task_modules, ties, weights
from harness.init.construction import Construction, Factory, construct
from harness.init.lora_base import FrozenBase
from harness.parallel.model import require_divisible
from harness.pretrained import heads


class ShardedModel(NamedTuple):
    """A model on an engine, with what a run's start-up summary and its checkpoints' manifests say about the weights.

    Attributes:
        engine: The engine that holds the model and the task's modules.
        origin: Where the weights came from, in words.
        teachers: A line of the start-up summary for each teacher, which is a module of the task that never trains.
        base: The frozen base, under LoRA.
        start: Where the run's initial weights came from, or None if `init.weights` named none. The key "given" holds
            that setting's value when the run began, and "source" holds the file or checkpoint that it resolved to then.
        dependencies: The checkpoints of other runs from which the base and the teachers were read.
    """

    engine: Engine
    origin: str
    teachers: list[str]
    base: FrozenBase | None
    start: dict[str, Any] | None
    dependencies: list[tuple[DependencyEntry, Path]]


def shard_model(
    factory: Factory,
    task: Any,
    config: ModelSettings,
    world: World,
    stored: Manifest | None,
    users_code: str | None,
    classes: list[str] | None = None,
) -> ShardedModel:
    """Collective. Build the model, shard it together with the task's modules, and give both their initial weights.

    Args:
        factory: Builds the model, without LoRA's adapters.
        task: The task object, whose modules and parameters are sharded too.
        config: The settings that shape the model and its engine.
        world: The job's ranks.
        stored: The manifest of the checkpoint that the caller will load, or None for a new run. The shards that the
            checkpoint will fill have no values until the caller calls `load_weights`.
        users_code: If the user's own script or callback may touch the model, a phrase that says so, for messages.
            Otherwise None. With such a phrase, `engine.schedule=auto` takes the on-demand schedule.
        classes: The names of the data's classes. A pretrained head's outputs are put in this order.

    Raises:
        Refusal: The model, the task or the weights do not fit the settings or each other.
    """
    # Build the plain model, and adapt it to the task, the data and the weights.
    number_format = precision.choose(config.precision, world.device)
    built = construct(lora.with_adapters(factory, config), config.seed, config.init.mode, world)
    require_divisible(built.model, config.engine)  # Refuse now, before any weights are downloaded.
    kept_in_eval = modes.frozen_eval_modules(built.model)
    notes = [f"{listing(kept_in_eval, 3)}: built frozen and in eval mode, and so left in it"] if kept_in_eval else []
    notes += task_modules.show_model_to_task(task, built.model, factory, config, number_format.dtype, stored)
    heads.plan_class_order(built.model, classes)
    ties.untie_as_stored(built.model, task, config.init, stored, world)
    notes += number_format.convert(built.model, config.engine.tp_size)

    # Join the model and the task's modules, and make sure that all ranks have the same tree.
    tree = task_modules.build_module_tree(built.model, task, notes)
    notes += sync_batchnorm.prepare(tree, config.sync_batchnorm, world.size, world.device)
    weights.freeze(tree, config.freeze)
    checks.require_same_model(tree, world)
    task_modules.broadcast_parameters(tree, world)
    left_on_meta = {name for name, param in tree.named_parameters() if param.is_meta} - built.pending

    # Shard the tree.
    if not type(task).__module__.startswith("harness.tasks."):
        users_code = users_code or "the task is your own"
    with default_group_timeout(FOREVER):
        engine = registry.build(tree, config.engine, number_format, world, users_code, bool(config.lora.quantize))
    if config.engine.activation_checkpointing or config.engine.cp_size > 1:
        key_value_cache.disable_with_gradients(engine.model)
    engine.notes += notes

    # Fill the shards, and check them. A parameter that the user's code has left on the meta device starts as NaN, so
    # that `require_initialised` reports the parameter unless a file fills it. An EMATeacher's parameters are skipped,
    # because the moving average fills them later.
    for shard in engine.shards:
        if shard.name in left_on_meta and not shard.param.follows:
            with shard.writing() as values:
                values.fill_(torch.nan)
    for teacher in engine.layout.teachers:
        heads.plan_class_order(teacher.module, classes)
    teachers, files = task_modules.fill_teachers(engine, config.init.ema)
    base = FrozenBase(engine, config) if config.lora.rank else None
    origin, start = _fill_model(engine, built, base, config, stored)
    checks.require_initialised(engine, includes_model=stored is None)
    modes.start_training(engine.model, kept_in_eval)

    if base and base.pretrained:
        files.append(base.pretrained)
    return ShardedModel(engine, origin, teachers, base, start, [file.dependency for file in files if file.dependency])


def _fill_model(
    engine: Engine, built: Construction, base: FrozenBase | None, config: ModelSettings, stored: Manifest | None
) -> tuple[str, dict[str, Any] | None]:
    """Collective. Fill the model's shards that no checkpoint will fill. Return ShardedModel's `origin` and `start`."""
    if stored:
        if base:
            base.reopen(stored.get("lora"))
        return built.how, stored.get("start")
    pretrained = weights.open_pretrained(engine, config.init)
    weights.fill(engine, engine.shards, built, pretrained)
    if base:
        base.start(pretrained)
    if not pretrained:
        return built.how, None
    engine.notes += pretrained.notes
    start = {key: pretrained.provenance[key] for key in ("given", "source")} if config.init.weights else None
    return f"{built.how}; {pretrained.summary}", start


def load_weights(model: ShardedModel, stored: DcpFolder, manifest: Manifest, ema: bool = False) -> None:
    """Collective. Load all parameters and buffers of `model` from the checkpoint `stored`, which has this `manifest`.

    With `ema`, the checkpoint's moving average is loaded in place of its plain weights.

    Raises:
        Refusal: The checkpoint does not fit the model or its LoRA settings.
    """
    engine = model.engine
    engine.release()
    omitted = model.base.restore(manifest.get("lora")) if model.base else set()
    if "lora" in manifest and not model.base:
        raise Refusal(
            f"{stored.folder} holds LoRA adapters of rank {manifest['lora']['rank']}, but lora.rank is not set.",
            "Use the run's own lora settings; or start from the merged model, with init.weights.",
        )
    weights.open_checkpoint(engine, stored, manifest, ema, omitted).load_through_hooks(engine, engine.shards)
    engine.replicate(manifest.get("model", {}).get("kept_whole", []))


def load_for_evaluation(model: ShardedModel, stored: DcpFolder, manifest: Manifest, ema: bool) -> None:
    """Collective. Call `load_weights` with `model`, `stored`, `manifest` and `ema`, and fill the EMATeachers too.

    In training, the moving average fills an EMATeacher. An evaluation keeps no moving average, so the teacher's weights
    are read from the checkpoint.
    """
    load_weights(model, stored, manifest, ema)
    for shard in model.engine.shards:
        original = shard.param.follows
        if original and original.is_base:  # the checkpoint may omit LoRA's base, so copy the model's shard
            shard.values.copy_(model.engine.shards[original.index].values)
        elif original:
            section = "ema" if f"ema.{original.name}" in stored.shapes else "model"
            stored.read_region(f"{section}.{original.name}", shard.region, shard.values)
