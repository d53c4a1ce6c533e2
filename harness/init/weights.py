"""Getting a model onto an engine with the right starting weights, and checking that it has them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.checkpoint import foreign, hub, manifest, matching, shared
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.source import Source
from harness.config.parse import matches
from harness.config.schema import InitConfig
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.layout import Layout, list_parameters
from harness.engines.shards import Shard
from harness.errors import Refusal, listing, suggest
from harness.pulse import heartbeat, phase


@dataclass
class Pretrained:
    """A weights file, matched to a model."""

    source: Source
    keys: dict[str, list[str]]
    summary: str

    def load(self, shards: list[Shard], buffers: Mapping[str, Tensor]) -> None:
        """Read this rank's ranges, and the buffers, from the file."""
        for shard in shards:
            if shard.name not in self.keys:
                continue
            own, *tied = self.keys[shard.name]
            self.source.read(own, shard.start, shard.values)
            for key in tied:
                self.source.read(key, shard.start, other := torch.empty_like(shard.values))
                if not torch.equal(other, shard.values):
                    raise Refusal(f"the model ties {own} to {key}, but the weights differ in them.", "Untie the model.")
            heartbeat()
        for name, buffer in buffers.items():
            if name in self.keys:
                buffer.copy_(self.source.read_whole(self.keys[name][0], buffer.dtype))


def open_pretrained(model: nn.Module, layout: Layout, config: InitConfig, world: World) -> Pretrained | None:
    """Collective. From `init.weights`, or else from what the model's `pretrained` attribute names."""
    hints: Any = getattr(model, "pretrained", None)
    hints = hints if isinstance(hints, dict) else {}
    location = config.weights or hints.get("source")
    if location is None:
        return None
    with phase("load"):
        with world.main_first("download the weights"):
            source = foreign.open_weights(hub.fetch(location))
        if isinstance(source, DcpFolder) and (source.folder / manifest.NAME).exists():
            shared.verify(source.folder, world)
    wanted = shapes_of(layout)
    base, mixed = getattr(model, "base_model_prefix", ""), isinstance(source, DcpFolder)
    keys = matching.respell(list(source.shapes), {*wanted, *layout.aliases}, base, mixed)
    match = matching.pair(wanted, layout.aliases, source.shapes, keys)
    # Buffers that this model computes may have been stored by an older version of it.
    match.unexpected = [name for name in match.unexpected if name not in layout.all_buffer_names]
    match.missing = [name for name in match.missing if not name.endswith("num_batches_tracked")]
    match.require(
        location,
        config.allow_missing + hints.get("new", []),
        config.allow_unexpected + hints.get("ignored", []),
        "For a new head, list such names in init.allow_missing=[...] and init.allow_unexpected=[...].",
    )
    fresh = [*match.missing, *match.misshapen]
    summary = f"{len(match.keys)} tensors from {location}" + (f"; new: {listing(fresh, 4)}" if fresh else "")
    return Pretrained(source, match.keys, summary)


def shapes_of(layout: Layout) -> dict[str, torch.Size]:
    """The shape of each parameter and saved buffer."""
    buffers = {name: buffer.shape for name, buffer in layout.buffers.items()}
    return {param.name: param.shape for param in layout.params} | buffers


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """Turn off the gradients of the parameters that the patterns match. Each must match one."""
    params = list_parameters(model)
    for pattern in patterns:
        chosen = [param for param in params if any(matches(name, [pattern]) for name in param.names)]
        if not chosen:
            hint = suggest(pattern, (name for name, _ in model.named_modules() if name))
            raise Refusal(f"trainer.freeze has {pattern}, which matches no parameter.", hint)
        for param in chosen:
            param.tensor.requires_grad_(False)


def require_same_model(model: nn.Module, world: World) -> None:
    """Collective. Refuse a model whose parameters differ from rank 0's in name, shape or freezing."""
    own = [(name, list(it.shape), it.requires_grad) for name, it in model.named_parameters()]
    if not own:
        raise Refusal(
            "the model has no parameters.", "Keep its layers in attributes or an nn.ModuleList, not a plain list."
        )
    first = world.broadcast_from_main(lambda: own)
    if own != first:
        odd = next((mine for mine, theirs in zip(own, first, strict=False) if mine != theirs), own[-1])
        raise Refusal(
            f"rank {world.rank} built another model than rank 0; they differ at {odd[0]} {odd[1]}.",
            "Build the same one on every rank.",
        )


def require_sound(engine: Engine) -> None:
    """Collective. Refuse values that are not finite, as those never initialised are, or that differ among copies."""
    world = engine.world
    sums = {shard.name: float(shard.values.sum()) for shard in engine.shards}  # finite only if every element is
    bad = [name for name, total in sums.items() if not math.isfinite(total)]
    buffers = [buffer for _, buffer in engine.model.named_buffers(remove_duplicate=False)]
    named = zip(engine.layout.all_buffer_names, buffers, strict=True)
    bad += [name for name, buffer in named if buffer.is_meta or buffer.isnan().any()]  # masks may be infinite
    if bad:
        raise Refusal(
            f"these tensors were never initialised, or are not finite: {listing(bad)}.",
            "Initialise them in the model's constructor, or load them with init.weights.",
        )
    if engine.group_size < world.size:
        first = world.gather(sums)[world.rank % engine.group_size]
        if differing := [name for name in sums if abs(sums[name] - first[name]) > 1e-3 * (1 + abs(first[name]))]:
            raise Refusal(
                f"ranks built different values for {listing(differing)}.", "Draw only from seeded generators."
            )
