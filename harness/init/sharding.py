"""From a function that builds a model to that model on an engine, with its first weights."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.dependencies import Entry
from harness.checkpoint.manifest import Manifest
from harness.compat.torch_names import default_group_timeout
from harness.config.schema import Config
from harness.distributed import sync_batchnorm
from harness.distributed.store import FOREVER
from harness.distributed.world import World
from harness.engines import precision, registry
from harness.engines.base import Engine
from harness.errors import Refusal, listing
from harness.init import heads, lora, modes, task_modules, ties, weights
from harness.init.base import FrozenBase
from harness.init.construction import Factory, construct
from harness.pulse import phase


class ShardedModel(NamedTuple):
    """A model on an engine, with what the start-up lines say of it."""

    engine: Engine
    origin: str  # where its weights came from
    teachers: list[str]  # a line for each
    kept_in_eval: list[str]  # the parts of the model that stay in eval mode
    base: FrozenBase | None  # under LoRA
    start: dict[str, Any] | None  # what init.weights was `given` as, and the `source` that this meant at the time
    dependencies: list[tuple[Entry, Path]]  # the checkpoints of other runs that its base and its teachers are


def shard_model(
    factory: Factory,
    task: Any,
    config: Config,
    world: World,
    stored: Manifest | None,
    users_code: str | None,
    classes: list[str] | None = None,
) -> ShardedModel:
    """Collective. For a `stored` checkpoint, the weights that it holds have no values until `load_weights`.

    `users_code` says what code of the user's own may touch the model, besides the model's and the task's.
    """
    number_format, initialises = precision.choose(config.precision, world.device), stored is None
    built = construct(lora.applied(factory, config), config.seed, config.init.mode, world)
    kept_in_eval = modes.built_frozen(built.model)
    notes = [f"{listing(kept_in_eval, 3)}: built frozen and in eval mode, and so left in it"] if kept_in_eval else []
    notes += task_modules.introduce(task, built.model, factory, config, number_format.dtype, stored)
    heads.follow_classes(built.model, classes)
    ties.follow_weights(built.model, task, config.init, stored, world)
    tree = task_modules.join(built.model, task, notes)
    notes += sync_batchnorm.prepare(tree, config.trainer.sync_batchnorm, world.size, world.device)
    weights.freeze(tree, config.trainer.freeze)
    weights.require_same_model(tree, world)
    task_modules.take_rank_zeros_values(tree, world)
    left_on_meta = {name for name, it in tree.named_parameters() if it.is_meta} - built.pending
    if not type(task).__module__.startswith("harness.tasks."):
        users_code = users_code or "the task is your own"
    with default_group_timeout(FOREVER):
        engine = registry.build(tree, config.engine, number_format, world, users_code)
    engine.notes += notes
    origin, (teachers, teachers_files) = built.how, task_modules.fill_teachers(engine, left_on_meta)
    for shard in (shard for shard in engine.shards if shard.name in left_on_meta and not shard.param.teacher):
        shard.values.fill_(torch.nan)  # so that require_sound names it, if nothing fills it
    base = FrozenBase(engine, config) if config.lora.rank else None
    if base and stored:
        base.reopen(stored.get("lora"))
    start = stored.get("start") if stored else None
    if initialises:
        pretrained = weights.open_pretrained(engine, config.init)
        built.fill([shard for shard in engine.shards if not pretrained or shard.name not in pretrained.keys], world)
        if pretrained:
            with phase("load"):
                pretrained.load(engine.shards, engine.layout, world.device)
                pretrained.load_added(engine, engine.shards)
            origin += f"; {pretrained.summary}"
            engine.notes += pretrained.notes
            start = {key: pretrained.whence[key] for key in ("given", "source")} if config.init.weights else None
        if base:
            base.start(pretrained)
    filled = [it for it in engine.shards if not it.param.follows and (initialises or engine.layout.is_tasks(it.name))]
    weights.require_sound(engine, filled, with_buffers=initialises)
    modes.start_training(engine.model, kept_in_eval)
    needed = [it.checkpoint for it in (*teachers_files, base.pretrained if base else None) if it and it.checkpoint]
    return ShardedModel(engine, origin, teachers, kept_in_eval, base, start, needed)


def load_weights(model: ShardedModel, stored: DcpFolder, manifest: Manifest, ema: bool = False) -> None:
    """Collective. Read the whole model from a checkpoint; with `ema`, the moving average in place of its weights."""
    engine = model.engine
    engine.release()
    omitted = model.base.restore(manifest.get("lora")) if model.base else set()
    if "lora" in manifest and not model.base:
        raise Refusal(
            f"{stored.folder} holds LoRA adapters of rank {manifest['lora']['rank']}, but lora.rank is not set.",
            "Use the run's own lora settings; or start from the merged model, with init.weights.",
        )
    checkpoint = weights.open_checkpoint(engine, stored, manifest, ema, omitted)
    checkpoint.load(engine.shards, engine.layout, engine.world.device)
    checkpoint.load_added(engine, engine.shards)
    engine.keep_whole(manifest.get("model", {}).get("kept_whole", []))


def load_for_evaluation(model: ShardedModel, stored: DcpFolder, manifest: Manifest, ema: bool) -> None:
    """Collective. The same where no EMA object keeps an EMATeacher's weights, which are read here too."""
    load_weights(model, stored, manifest, ema)
    for shard in model.engine.shards:
        if (original := shard.param.follows) and original.is_base:
            shard.values.copy_(model.engine.shards[original.index].values)
        elif original:
            kind = "ema" if f"ema.{original.name}" in stored.shapes else "model"
            stored.read_region(f"{kind}.{original.name}", shard.region, shard.values)
