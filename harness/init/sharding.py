"""From a function that builds a model to that model on an engine, with its first weights."""

import torch

from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.manifest import Manifest
from harness.compat.torch_names import default_group_timeout
from harness.config.schema import Config
from harness.distributed.store import FOREVER
from harness.distributed.world import World
from harness.engines import precision, registry
from harness.engines.base import Engine
from harness.init import weights
from harness.init.construction import Factory, construct
from harness.pulse import phase


def shard_model(factory: Factory, config: Config, world: World, initialises: bool) -> tuple[Engine, str]:
    """Collective. The engine, and a phrase that says where its weights came from.

    Unless it `initialises` them, the weights have no values until `load_weights`.
    """
    number_format = precision.choose(config.precision, world.device)
    built = construct(factory, config.seed, config.init.mode, world)
    weights.freeze(built.model, config.trainer.freeze)
    weights.require_same_model(built.model, world)
    left_on_meta = {name for name, it in built.model.named_parameters() if it.is_meta} - built.pending
    with default_group_timeout(FOREVER):
        engine = registry.engine_class(config.engine)(built.model, config.engine, number_format, world)
    origin = built.how
    if initialises:
        pretrained = weights.open_pretrained(engine, config.init)
        fresh = [shard for shard in engine.shards if not pretrained or shard.name not in pretrained.keys]
        built.fill(fresh, world)
        for shard in (shard for shard in fresh if shard.name in left_on_meta):
            shard.values.fill_(torch.nan)  # so that require_sound names it
        if pretrained:
            with phase("load"):
                pretrained.load(engine.shards, engine.layout, world.device)
                pretrained.load_added(engine)
            origin += f"; {pretrained.summary}"
        weights.require_sound(engine)
    engine.model.train()
    return engine, origin


def load_weights(engine: Engine, stored: DcpFolder, manifest: Manifest, ema: bool = False) -> None:
    """Collective. Read the whole model from a checkpoint; with `ema`, the moving average in place of its weights."""
    engine.release()
    checkpoint = weights.open_checkpoint(engine, stored, manifest, ema)
    checkpoint.load(engine.shards, engine.layout, engine.world.device)
    checkpoint.load_added(engine)
    engine.keep_whole(manifest.get("model", {}).get("kept_whole", []))
