"""Getting a model onto an engine with the right starting weights, and checking that it has them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.checkpoint import foreign, hub, matching, shared
from harness.checkpoint import manifest as manifests
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.naming import Naming, added_entries
from harness.checkpoint.source import Source
from harness.compat.torch_names import buffer_slots, has_own_state_dict, is_persistent
from harness.config.parse import matches
from harness.config.schema import InitConfig
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.layout import Layout, list_parameters
from harness.engines.shards import Shard
from harness.engines.tree import model_of
from harness.errors import Refusal, listing, suggest
from harness.init import state_dicts
from harness.init.state_dicts import Part
from harness.pulse import heartbeat, phase

_NEW_HEAD = "For a new head, list such names in init.allow_missing=[...] and init.allow_unexpected=[...]."


@dataclass
class Pretrained:
    """A weights file, matched to a model. `added` has its entries that are neither parameters nor buffers."""

    source: Source
    keys: dict[str, list[str]]
    summary: str
    added: dict[str, Any]
    is_ours: bool  # whether it has the tensors as the model held them, and not as its `state_dict` gave them

    def load(self, shards: list[Shard], layout: Layout, device: torch.device) -> None:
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
        parameters = {param.name for param in layout.params}
        for name in (name for name in self.keys if name not in parameters):
            layout.set_buffer(name, self.source.tensor(self.keys[name][0]), device)

    def load_added(self, engine: Engine | Part, shards: list[Shard]) -> None:
        """Collective. Call after `load`: have the model's own hooks take `added`, and see the other tensors."""
        if state_dicts.is_customised(engine.model):
            written = state_dicts.load(engine, self.added)
            if self.is_ours:  # undo what else they wrote
                self.load([it for it in shards if it.name in written], engine.layout, engine.world.device)


def open_pretrained(engine: Engine | Part, config: InitConfig, cure: str = _NEW_HEAD) -> Pretrained | None:
    """Collective. From `init.weights`, or else from what the model's `pretrained` attribute names."""
    model, layout, world = engine.model, engine.layout, engine.world
    hints: Any = getattr(model, "pretrained", None)
    hints = hints if isinstance(hints, dict) else {}
    location = config.weights or hints.get("source")
    if location is None:
        return None
    with phase("load"):
        with world.main_first("download the weights"):
            source = foreign.open_weights(hub.fetch(location))
        ours = shared.verify(source.folder, world) if _is_ours(source) else None  # type: ignore[attr-defined]
    # Our checkpoints have tensors under their own names; any other file is what the model's `state_dict` gave.
    naming, expected = (Naming(), {}) if ours else state_dicts.describe(engine)
    base, mixed = getattr(model, "base_model_prefix", ""), isinstance(source, DcpFolder)
    names = {*shapes_of(layout), *layout.aliases, *naming.renamed, *expected}
    keys = matching.respell([*source.shapes, *source.objects], names, base, mixed)
    ignored = config.allow_unexpected + hints.get("ignored", [])
    unknown = [name for name, key in keys.items() if name not in names and key in source.shapes and not ours]
    taken = {*expected, *(name for name in unknown if _may_take(layout, name) and not matches(name, ignored))}
    added = {
        name: source.objects[key] if key in source.objects else source.tensor(key)
        for name, key in keys.items()
        if name in taken
    }
    keys = {
        naming.renamed.get(name, name): key for name, key in keys.items() if name not in added and key in source.shapes
    }
    wanted = shapes_of(layout) | {name: source.shapes[keys[name]] for name in keys if _may_reshape(layout, name, ours)}
    match = matching.pair(wanted, layout.aliases, source.shapes, keys)
    # Buffers that this model computes may have been stored by an older version of it.
    match.unexpected = [name for name in match.unexpected if name not in layout.all_buffer_names]
    never_stored = set(naming.hidden) - set(naming.renamed.values())
    match.missing = [it for it in match.missing if not it.endswith("num_batches_tracked") and it not in never_stored]
    match.require(location, config.allow_missing + hints.get("new", []), ignored, cure)
    fresh = [*match.missing, *match.misshapen, *(name for name in expected if name not in added)]
    summary = f"{len(match.keys)} tensors from {location}" + (f"; new: {listing(fresh, 4)}" if fresh else "")
    if ours and isinstance(source, DcpFolder):
        added = {key: it for key, it in added_entries(source, world.device).items() if not matches(key, ignored)}
    return Pretrained(source, match.keys, summary, added, is_ours=bool(ours))


def open_checkpoint(engine: Engine, stored: DcpFolder, manifest: Manifest, ema: bool) -> Pretrained:
    """The run's own parameters and buffers; with `ema`, the moving average in place of those that have one."""
    layout = engine.layout
    keys = {key.removeprefix("model."): key for key in stored.shapes if key.startswith("model.")}
    wanted, reshaped = shapes_of(layout), manifest.get("model", {}).get("reshaped", [])
    for name in {*keys, *layout.model_buffers}:
        if name in keys and _may_reshape(layout, name, manifest):
            wanted[name] = stored.shapes[keys[name]]
        elif name not in keys and (name not in layout.first_shapes or name in reshaped):
            del wanted[name]  # it was None when the checkpoint was written
            layout.set_buffer(name, None, engine.world.device)
    match = matching.pair(wanted, layout.aliases, stored.shapes, keys)
    cure = "Use the run's own model settings, or load it with init.weights."
    match.require(f"the checkpoint {stored.folder}", [], [], cure)
    averaged = {name: f"ema.{name}" for name in match.keys if ema and f"ema.{name}" in stored.shapes}
    chosen = {name: [averaged.get(name, found[0])] for name, found in match.keys.items()}
    return Pretrained(stored, chosen, "", added_entries(stored, engine.world.device), is_ours=True)


def _is_ours(source: Source) -> bool:
    return isinstance(source, DcpFolder) and (source.folder / manifests.NAME).exists()


def _may_take(layout: Layout, name: str) -> bool:
    """Whether an entry that the model lacks is one that its module's own loading code may know what to do with."""
    holder = layout.holder_of(name)
    return holder is not None and has_own_state_dict(holder[0]) and name not in layout.all_buffer_names


def _may_reshape(layout: Layout, name: str, manifest: Manifest | None) -> bool:
    """Whether this is a buffer that takes the shape that is stored. Our checkpoints list those that have changed it."""
    if (holder := layout.holder_of(name)) is None:
        return False
    module, attribute = holder
    slots = dict(buffer_slots(module).items())
    if manifest and "model" in manifest:
        has_changed = attribute in slots and layout.first_shapes.get(name) != getattr(slots[attribute], "shape", None)
        return is_persistent(module, attribute) and (has_changed or name in manifest["model"]["reshaped"])
    if attribute not in slots or not is_persistent(module, attribute):
        return False
    return bool(manifest) or slots[attribute] is None or not slots[attribute].numel() or has_own_state_dict(module)


def shapes_of(layout: Layout) -> dict[str, torch.Size]:
    """The shape of each parameter and saved buffer."""
    buffers = {name: buffer.shape for name, buffer in layout.model_buffers.items()}
    return {param.name: param.shape for param in layout.model_params} | buffers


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
    if not list(model_of(model).parameters()):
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


def require_sound(engine: Engine, shards: list[Shard], with_buffers: bool) -> None:
    """Collective. Refuse values that are not finite, as those never initialised are, or that differ among copies."""
    world = engine.world
    sums = {shard.name: float(shard.values.sum(dtype=torch.float32)) for shard in shards}  # finite if all elements are
    bad = [name for name, total in sums.items() if not math.isfinite(total)]
    named = engine.model.named_buffers(remove_duplicate=False) if with_buffers else ()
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
