"""From a function that builds a model to that model on an engine, with its first weights."""

import torch

from harness.checkpoint import matching
from harness.checkpoint.dcp import DcpFolder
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
        pretrained = weights.open_pretrained(built.model, engine.layout, config.init, world)
        fresh = [shard for shard in engine.shards if not pretrained or shard.name not in pretrained.keys]
        built.fill(fresh, world)
        for shard in (shard for shard in fresh if shard.name in left_on_meta):
            shard.values.fill_(torch.nan)  # so that require_sound names it
        if pretrained:
            with phase("load"):
                pretrained.load(engine.shards, engine.layout.buffers)
            origin += f"; {pretrained.summary}"
        weights.require_sound(engine)
    engine.model.train()
    return engine, origin


def load_weights(engine: Engine, stored: DcpFolder, ema: bool = False) -> None:
    """Read the parameters and buffers, or the moving average in place of those that have one, from a checkpoint."""
    layout = engine.layout
    keys = {key.removeprefix("model."): key for key in stored.shapes if key.startswith("model.")}
    match = matching.pair(weights.shapes_of(layout), layout.aliases, stored.shapes, keys)
    cure = "Use the run's own model settings, or load it with init.weights."
    match.require(f"the checkpoint {stored.folder}", [], [], cure)
    averaged = {name: f"ema.{name}" for name in match.keys if ema and f"ema.{name}" in stored.shapes}
    chosen = {name: [averaged.get(name, found[0])] for name, found in match.keys.items()}
    engine.release()
    weights.Pretrained(stored, chosen, "").load(engine.shards, layout.buffers)
