"""Getting a model onto an engine with the right starting weights, and checking that it has them."""

import glob
import math
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.checkpoint import conversions, dependencies, downloads, folder, foreign, hub, matching, remote, shared
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.description import unwrapped
from harness.checkpoint.lazy import Derived
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.naming import Naming, added_entries
from harness.checkpoint.source import Source
from harness.checkpoint.stored_model import StoredModel
from harness.compat.torch_names import buffer_slots, has_own_state_dict, is_persistent
from harness.config.parse import matches
from harness.config.schema import InitConfig
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.layout import Layout, list_parameters
from harness.engines.shards import Shard
from harness.engines.tree import model_of
from harness.errors import Refusal, listing, suggest
from harness.init import adapters, fitting, heads, state_dicts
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
    whence: dict[str, Any] = field(default_factory=dict)  # how to open the same file again
    notes: list[str] = field(default_factory=list)
    checkpoint: tuple[dependencies.Entry, Path] | None = None  # if the file is a run's, which that run may prune

    def origin(self, name: str) -> str | None:
        """The key under which opening that file again gives a tensor. None if the model's own code has made it."""
        entry = (
            self.source.entries[self.keys[name][0]] if name in self.keys and isinstance(self.source, Derived) else None
        )
        return entry if isinstance(entry, str) else None

    def read(self, shard: Shard, out: Tensor) -> None:
        """Fill `out` with the shard's region."""
        self.source.read_region(self.keys[shard.name][0], shard.region, out)

    def load(self, shards: list[Shard], layout: Layout | None, device: torch.device) -> None:
        """Read this rank's regions from the file; and the buffers, if there is a `layout` to put them in."""
        for shard in shards:
            if shard.name not in self.keys:
                continue
            own, *tied = self.keys[shard.name]
            self.source.read_region(own, shard.region, shard.values)
            for key in tied:
                self.source.read_region(key, shard.region, other := torch.empty_like(shard.values))
                if not torch.equal(other, shard.values):
                    raise Refusal(f"the model ties {own} to {key}, but the weights differ in them.", "Untie the model.")
            heartbeat()
        if layout is None:
            return
        parameters = {param.name for param in layout.params}
        for name in (name for name in self.keys if name not in parameters):
            layout.set_buffer(name, self.source.tensor(self.keys[name][0]), device)

    def load_added(self, engine: Engine | Part, shards: list[Shard]) -> None:
        """Collective. Call after `load`: have the model's own hooks take `added`, and see the other tensors."""
        if state_dicts.is_customised(engine.model):
            written = state_dicts.load(engine, self.added)
            if self.is_ours:  # undo what else they wrote
                self.load([it for it in shards if it.name in written], engine.layout, engine.world.device)


class _Opened(NamedTuple):
    file: Source
    manifest: Manifest | None  # if it is a checkpoint of a whole model
    whence: dict[str, Any]
    checkpoint: tuple[dependencies.Entry, Path] | None


def open_pretrained(
    engine: Engine | Part, config: InitConfig, cure: str = _NEW_HEAD, given_as: str | None = None
) -> Pretrained | None:
    """Collective. From `init.weights`, or else from what the model's `pretrained` attribute names."""
    model, layout, core = engine.model, engine.layout, unwrapped(engine.model)
    location, hints = _named(core, config, given_as)
    if location is None:
        return None
    file, ours, whence, checkpoint = _open(location, hints.get("revision"), engine.world)
    # Our checkpoints have tensors under their own names; any other file is what the model's `state_dict` gave.
    naming, expected = (Naming(), {}) if ours else state_dicts.describe(engine)
    names = {*shapes_of(layout), *layout.aliases, *naming.renamed, *expected}
    source, plain = _under_own_names(file, model, names, set(naming.hidden), hints.get("load"), is_ours=bool(ours))
    source = heads.reordered(source, hints)
    keys = {name: name for name in source.shapes} | matching.respell(list(source.objects), names, "", False)
    ignored = config.allow_unexpected + hints.get("ignored", [])
    unknown = [name for name in source.shapes if name not in names and not ours]
    taken = {*expected, *(name for name in unknown if _may_take(layout, name) and not matches(name, ignored))}
    added = {
        name: source.objects[key] if key in source.objects else source.tensor(key)
        for name, key in keys.items()
        if name in taken
    }
    keys = {naming.renamed.get(name, name): name for name in source.shapes if name not in added}
    wanted = shapes_of(layout) | {name: source.shapes[keys[name]] for name in keys if _may_reshape(layout, name, ours)}
    match = matching.pair(wanted, layout.aliases, source.shapes, keys)
    # Buffers that this model computes may have been stored by an older version of it.
    match.unexpected = [name for name in match.unexpected if name not in layout.all_buffer_names]
    excused = {*naming.hidden} - {*naming.renamed.values()} | (names - plain.keys() if plain else set())
    if is_converted := conversions.is_transformers_model(core):
        excused = excused.union(*conversions.excused(core, match.missing, match.unexpected))
    match.missing = [it for it in match.missing if not it.endswith("num_batches_tracked") and it not in excused]
    match.unexpected = [name for name in match.unexpected if name not in excused and not matches(name, ignored)]
    new = config.allow_missing + hints.get("new", [])
    new += [glob.escape(name) for name, it in plain.items() if matches(it, new)]
    match.require(location, new, [] if hints.get("strict", True) else ["*"], cure)
    fresh = [*match.missing, *match.misshapen, *(name for name in expected if name not in added)]
    summary = f"{len(match.keys)} tensors from {whence['source'] if ours else location}"
    summary += f" at {whence['revision'][:12]}" if whence["revision"] else ""
    summary += f"; new: {listing(fresh, 4)}" if fresh else ""
    if ours and isinstance(file, DcpFolder):
        added = {key: it for key, it in added_entries(file, engine.world.device).items() if not matches(key, ignored)}
    whence |= {"given": given_as or location, "converted": is_converted and not ours and not file.identity}
    notes = [f"the model has no use for {listing(match.unexpected, 4)} of {location}"] if match.unexpected else []
    return Pretrained(source, match.keys, summary, added, bool(ours), whence, notes, checkpoint)


def open_by_own_names(model: nn.Module, config: InitConfig, world: World) -> Source | None:
    """Collective. The same weights, unchecked, for a model that no engine has yet."""
    location, hints = _named(unwrapped(model), config, None)
    if location is None:
        return None
    file, ours, *_ = _open(location, hints.get("revision"), world)
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return _under_own_names(file, model, {name for name, _ in tensors}, set(), None, is_ours=bool(ours))[0]


def _named(model: nn.Module, config: InitConfig, given_as: str | None) -> tuple[str | None, dict[str, Any]]:
    """Where the weights are, and what the model's `pretrained` attribute says that holds for them."""
    hints: Any = getattr(model, "pretrained", None)
    hints = hints if isinstance(hints, dict) else {}
    location = config.weights or hints.get("source")
    if not hints.get("source") or hints["source"] not in (location, given_as):
        hints = {key: it for key, it in hints.items() if key not in ("revision", "strict", "load", "rows")}
    return location, hints


def _open(location: str, revision: str | None, world: World) -> _Opened:
    """Collective. A location that the run has depended on before means the checkpoint that it has kept."""
    with phase("load"):
        if kept := dependencies.find(location):
            path, source = str(kept[1]), kept[0]["source"]
        elif remote.is_url(location):
            copy = shared.fetched(lambda: downloads.weights(location), world)
            path, source = str(copy.path), copy.url
        else:
            path, source = hub.fetch(location, revision), None
        if not folder.holds_any(Path(path)):
            is_remote = hub.is_remote(location)
            whence: dict[str, Any] = {"source": location if is_remote else os.path.abspath(location)}
            return _Opened(foreign.open_weights(path), None, whence | {"revision": hub.commits.get(location)}, None)
        checkpoint, manifest = folder.choose(Path(path), "latest", partial(shared.verify, world=world))
    whence = {"source": source or os.path.abspath(checkpoint), "revision": None}
    dependency = kept or (dependencies.entry_for(manifest, location, whence["source"]), checkpoint.absolute())
    if "lora" in manifest:
        return _Opened(StoredModel(checkpoint, manifest), None, whence, dependency)
    return _Opened(DcpFolder(checkpoint), manifest, whence, dependency)


def _under_own_names(
    file: Source, model: nn.Module, names: set[str], hidden: set[str], load: fitting.Load | None, is_ours: bool
) -> tuple[Derived, dict[str, str]]:
    """The file's tensors by the model's names. If it is the base of a peft model, also each name's form in it."""
    core, plain = unwrapped(model), adapters.plain_names(model) or {}
    own = {name for name in names if plain.get(name) != name}
    if plain and any(key.split(".", cut)[-1] in own for key in file.shapes for cut in range(3)):
        plain = {}  # it is the peft model's own state dict
    elif plain and adapters.starts_from_weights(model):
        raise Refusal(
            "this kind of adapter starts from the base's weights, which the model did not have when it was built.",
            "Load them in your function, with from_pretrained, before peft adds the adapters.",
        )
    wanted, mixed = {*plain.values()} | (names - own) if plain else names, isinstance(file, DcpFolder)
    if conversions.is_transformers_model(core) and not is_ours and not file.identity:
        file = conversions.as_loaded(file, core, wanted)
    source = fitting.respelt(file, wanted, getattr(core, "base_model_prefix", ""), mixed)
    missing = wanted - source.shapes.keys() - hidden
    if load or (missing and source.shapes.keys() - wanted and not is_ours and state_dicts.is_customised(core)):
        source = fitting.through_loading_code(
            source, model, load or fitting.load_state_dict, wanted if load else missing
        )
    if plain:
        entries = {name: source.entries[it] for name, it in plain.items() if it in source.entries}
        source = Derived(file, {key: it for key, it in source.entries.items() if key not in plain.values()} | entries)
    return source, plain


def open_checkpoint(engine: Engine, stored: DcpFolder, manifest: Manifest, ema: bool, omitted: set[str]) -> Pretrained:
    """The run's own parameters and buffers; with `ema`, the moving average in place of those that have one."""
    layout = engine.layout
    keys = {key.removeprefix("model."): key for key in stored.shapes if key.startswith("model.")}
    wanted = {name: shape for name, shape in shapes_of(layout).items() if name not in omitted}
    keys = {name: key for name, key in keys.items() if layout.aliases.get(name, name) not in omitted}
    reshaped = manifest.get("model", {}).get("reshaped", [])
    for name in {*keys, *layout.model_buffers}:
        if name in keys and _may_reshape(layout, name, manifest):
            wanted[name] = stored.shapes[keys[name]]
        elif name not in keys and (name not in layout.first_shapes or name in reshaped):
            del wanted[name]  # it was None when the checkpoint was written
            layout.set_buffer(name, None, engine.world.device)
    match = matching.pair(wanted, layout.aliases, stored.shapes, keys)
    cure = "Use the run's own model and lora settings, or load it with init.weights."
    match.require(f"the checkpoint {stored.folder}", [], [], cure)
    averaged = {name: f"ema.{name}" for name in match.keys if ema and f"ema.{name}" in stored.shapes}
    chosen = {name: [averaged.get(name, found[0])] for name, found in match.keys.items()}
    return Pretrained(stored, chosen, "", added_entries(stored, engine.world.device), is_ours=True)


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
