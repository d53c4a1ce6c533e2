"""Matching a weights file or a checkpoint to a model on an engine, and loading it.

`open_pretrained` opens initial weights from any source. It passes the file through a series of lazy conversions from
`harness.pretrained`, and then pairs the file's tensors with the model's. `open_checkpoint` opens the run's own
checkpoint, which must fit exactly. Both return a `PretrainedWeights`, from which each rank reads only its own shards.

A model's *hints* say where its published weights are, and how to load them. `pretrained.description.hints_of` lists the
hints.
"""

import glob
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.checkpoint import collective_checks, dependencies, folder
from harness.checkpoint.dependencies import KeptDependency
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.format.naming import Naming, read_extra_state
from harness.checkpoint.format.source import TensorSource
from harness.checkpoint.remote import downloads, remote_storage
from harness.compat.torch_names import buffer_slots, has_own_state_dict, is_persistent
from harness.config.parse import matches
from harness.config.schema import InitConfig
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.layout import Layout, ParamInfo, list_parameters
from harness.engines.shards import Shard
from harness.errors import Refusal, listing, suggest
from harness.init import state_dicts
from harness.init.construction import Construction
from harness.init.state_dicts import ModuleOnEngine
from harness.liveness import heartbeat, phase
from harness.pretrained import adapters, conversions, heads, hub, key_remap, load_pretrained, matching, resizing
from harness.pretrained.description import hints_of, named_tensors, unwrap_peft
from harness.pretrained.lazy_tensors import DerivedSource
from harness.pretrained.stored_model import StoredModel

_NEW_HEAD = (
    "Build the model with the file's sizes. If a part such as a head should be trained from scratch, list its names in "
    "init.allow_missing=[...] and init.allow_unexpected=[...]."
)


@dataclass
class PretrainedWeights:
    """A weights file or a checkpoint, matched to a model.

    Attributes:
        source: The tensors.
        keys: Maps the name of each parameter and buffer that `source` provides to its keys in `source`. A tied
            parameter may have several keys.
        added: The state-dict entries that are neither parameters nor buffers, for the model's own hooks to load.
        is_checkpoint: Whether `source` is a checkpoint of the harness, which holds the parameters and buffers
            unchanged. Any other file holds the output of the model's `state_dict()`, which hooks may have changed.
        summary: What is loaded from where, for the summary that is printed when a run starts.
        provenance: How to open the same file again. The manifests of the run's checkpoints record this.
        notes: Notes for the user.
        dependency: Set if the file is another run's checkpoint. The other run may delete that checkpoint, so this run
            keeps a copy.
        resized: The names of the embeddings that were resized to fit the model.
    """

    source: TensorSource
    keys: dict[str, list[str]]
    added: dict[str, Any]
    is_checkpoint: bool
    summary: str = ""
    provenance: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    dependency: KeptDependency | None = None
    resized: list[str] = field(default_factory=list)

    def file_key(self, name: str) -> str | None:
        """Return the key under which the model's tensor `name` can be read from the file again.

        Return None if the tensor is not in the file as it is, but was computed for this model: by the model's own
        loading code, or by resizing or reordering.
        """
        assert isinstance(self.source, DerivedSource)
        entry = self.source.entries[self.keys[name][0]]
        return entry if isinstance(entry, str) else None

    def load(self, shards: list[Shard], layout: Layout | None, device: torch.device) -> None:
        """Fill those of `shards` that the file has. If a `layout` is given, also load its buffers, onto `device`.

        Raises:
            Refusal: The file has different values for two names of one tied parameter.
        """
        for shard in shards:
            if shard.name not in self.keys:
                continue
            first, *tied = self.keys[shard.name]
            with shard.writing() as values:
                self.source.read_region(first, shard.region, values)
            for key in tied:
                self.source.read_region(key, shard.region, other := torch.empty_like(shard.values))
                if not torch.equal(other, shard.values):
                    raise Refusal(
                        f"the model ties {first} to {key}, but the file has different values for the two.",
                        "Untie the model.",
                    )
            heartbeat()
        if layout:
            params = {param.name for param in layout.params}
            for name, keys in self.keys.items():
                if name not in params:
                    layout.set_buffer(name, self.source.tensor(keys[0]), device)

    def load_through_hooks(self, engine: Engine | ModuleOnEngine, shards: list[Shard]) -> None:
        """Collective. Load `shards` and the buffers of `engine`. Then run the model's load hooks, passing `added`."""
        self.load(shards, engine.layout, engine.world.device)
        if state_dicts.is_customised(engine.model):
            written = state_dicts.load(engine, self.added)
            if self.is_checkpoint:  # a checkpoint's tensors need no conversion, so undo the hooks' changes
                self.load([shard for shard in shards if shard.name in written], engine.layout, engine.world.device)


def fill(
    engine: Engine | ModuleOnEngine,
    shards: list[Shard],
    construction: Construction | None,
    pretrained: PretrainedWeights | None,
) -> None:
    """Collective. Fill the `shards` of `engine` from `pretrained`, or from `construction` if the file lacks them."""
    if construction:
        in_file = pretrained.keys if pretrained else {}
        construction.fill([shard for shard in shards if shard.name not in in_file], engine.world)
    if pretrained:
        with phase("load"):
            pretrained.load_through_hooks(engine, shards)


def open_pretrained(
    engine: Engine | ModuleOnEngine, config: InitConfig, cure: str = _NEW_HEAD, given_as: str | None = None
) -> PretrainedWeights | None:
    """Collective. Open the initial weights, and match them to the model. Return None if the model has none to load.

    Args:
        engine: Holds the model.
        config: The `init` section. If it has no `weights`, the model's `pretrained` attribute may name them.
        cure: The advice to give if the weights do not fit.
        given_as: The weights' location as the user wrote it when the run began. The model's hints about its published
            file apply only if their `source` equals this or `config.weights`. A resumed run needs this argument,
            because its `config.weights` may have been resolved, say from a relative path to an absolute one.

    Raises:
        Refusal: The weights cannot be read, or do not fit the model.
    """
    model, layout, core = engine.model, engine.layout, unwrap_peft(engine.model)
    location, hints = _location_and_hints(model, config, given_as)
    if location is None:
        return None
    # Given the model's parameters, `_open` can decode fairscale shards that lack their metadata. A LoRA run does not
    # pass them, and so accepts only a file that can be decoded alone: an export must later read it without a model.
    params = None if adapters.layers_of(model) else layout.model_params
    file, manifest, provenance, dependency = _open(location, hints.get("revision"), engine.world, config, params)
    is_checkpoint = manifest is not None
    ignored = config.allow_unexpected + hints.get("ignored", [])

    # Give the file's tensors the model's names and shapes. A checkpoint has each tensor under its attribute's name,
    # whereas any other file has the names that the model's `state_dict()` gives.
    naming, expected_added = (Naming(), {}) if is_checkpoint else state_dicts.describe(engine)
    shapes = _shapes_of(layout)
    names = {*shapes, *layout.aliases, *naming.renamed, *expected_added}
    source, originals = _with_model_names(file, model, names, set(naming.hidden), hints.get("load"), is_checkpoint)
    if manifest and provenance["ema"]:
        source = _with_moving_average(source, manifest["aliases"])
    labels, notes = provenance.pop("labels"), []
    if "rows" not in hints and (rows := heads.row_order(model, labels)):  # The file is not the model's published one.
        hints = hints | {"rows": rows}
        notes.append(f"the head of {location} is for {listing(labels, 4)}; its outputs are put in the data's order")
    if hints.get("rows") and config.optimizer_state:
        raise Refusal(
            f"the head of {location} has the data's classes in another order, and init.optimizer_state would keep "
            "that order.",
            "Leave out init.optimizer_state.",
        )
    source = heads.with_rows_reordered(source, hints)
    tied_shapes = {alias: shapes[name] for alias, name in layout.aliases.items() if name in shapes}
    source, resized = resizing.with_embeddings_resized(source, model, shapes | tied_shapes)

    # Set aside the entries for the model's own hooks, and pair the other tensors with the parameters and buffers.
    if isinstance(file, DcpFolder) and is_checkpoint:
        entries = read_extra_state(file, engine.world.device)
        added = {key: value for key, value in entries.items() if not matches(key, ignored)}
    else:
        added = _entries_for_hooks(source, layout, names, set(expected_added), ignored)
    keys = {naming.renamed.get(name, name): name for name in source.shapes if is_checkpoint or name not in added}
    shapes |= {name: source.shapes[key] for name, key in keys.items() if _takes_stored_shape(layout, name, manifest)}
    match = matching.pair(shapes, layout.aliases, source.shapes, keys)

    # Refuse missing, misshapen and unexpected tensors, except those that are harmless or that the settings allow.
    harmless = set(naming.hidden) - set(naming.renamed.values())
    if originals:  # the file has the model as it was before peft changed it, so the adapters may be missing
        harmless |= names - originals.keys()
    _drop_harmless(match, core, layout, harmless, ignored)
    may_lack = config.allow_missing + hints.get("new", [])
    may_lack += [glob.escape(name) for name, original in originals.items() if matches(original, may_lack)]
    match.require(location, cure, may_lack, [] if hints.get("strict", True) else ["*"])

    new = [*match.missing, *match.misshapen, *(name for name in expected_added if name not in added)]
    summary = f"{len(match.keys)} tensors from {provenance['source'] if is_checkpoint else location}"
    summary += " (its moving average)" if provenance.get("ema") else ""
    summary += f" at {provenance['revision'][:12]}" if provenance["revision"] else ""
    summary += f"; resized: {listing(resized, 4)}" if resized else ""
    summary += f"; new: {listing(new, 4)}" if new else ""
    provenance |= {"given": given_as or location, "converted": _needs_conversion(file, core, is_checkpoint)}
    notes += [f"the model has no use for {listing(match.unexpected, 4)} of {location}"] if match.unexpected else []
    return PretrainedWeights(source, match.keys, added, is_checkpoint, summary, provenance, notes, dependency, resized)


def open_unchecked(model: nn.Module, config: InitConfig, world: World) -> TensorSource | None:
    """Collective over `world`. Open the initial weights, renamed to fit `model`, before an engine holds the model.

    The weights are found through `config` as in `open_pretrained`, but nothing checks that they fit the model.
    """
    location, hints = _location_and_hints(model, config, None)
    if location is None:
        return None
    file, manifest, *_ = _open(location, hints.get("revision"), world, config, list_parameters(model))
    return _with_model_names(file, model, set(named_tensors(model)), set(), None, manifest is not None)[0]


def _location_and_hints(
    model: nn.Module, config: InitConfig, given_as: str | None
) -> tuple[str | None, dict[str, Any]]:
    """Return where the weights are, and those of the model's hints (see `hints_of`) that apply to them."""
    hints = hints_of(unwrap_peft(model))
    location = config.weights or hints.get("source")
    if not hints.get("source") or hints["source"] not in (location, given_as):
        # Drop the hints that describe the model's own published file, since `init.weights` names another file.
        hints = {key: value for key, value in hints.items() if key not in ("revision", "strict", "load", "rows")}
    return location, hints


def _open(
    location: str, revision: str | None, world: World, config: InitConfig, params: list[ParamInfo] | None
) -> tuple[TensorSource, Manifest | None, dict[str, Any], KeptDependency | None]:
    """Collective. Fetch and open the weights. If the run keeps a copy of the checkpoint at `location`, open that copy.

    Returns:
        The tensors, the manifest, and the `provenance` and `dependency` of PretrainedWeights. The manifest is None
        unless the weights are a checkpoint without LoRA. A checkpoint with LoRA is read like a plain file, with its
        adapters merged into the base. The provenance also has the `labels` of the weights' head, if they are known.
    """
    with phase("load"):
        if kept := dependencies.find(location):
            path, source = str(kept[1]), kept[0]["source"]
        elif remote_storage.is_url(location):
            download = collective_checks.fetch_to_all_machines(lambda: downloads.fetch_weights(location), world)
            path, source = str(download.path), download.url
        else:
            path, source = hub.fetch(location, revision), None
        if not folder.has_checkpoint(Path(path)):
            source = location if hub.is_remote(location) else os.path.abspath(location)
            provenance: dict[str, Any] = {"source": source, "revision": hub.commits.get(location)}
            provenance["labels"] = heads.labels_beside(Path(path))
            return load_pretrained.open_weights(path, params), None, provenance, None
        checkpoint, manifest = folder.choose(Path(path), "latest", partial(collective_checks.verify, world=world))
    # An imported optimizer state belongs to the plain weights, so by default it rules out the moving average.
    wants_ema = not config.optimizer_state if config.ema is None else config.ema
    ema = bool(manifest["ema"]) and wants_ema
    provenance = {"source": source or os.path.abspath(checkpoint), "revision": None, "ema": ema}
    provenance["labels"] = manifest.get("classes")
    dependency = kept or (dependencies.entry_for(manifest, location, provenance["source"]), checkpoint.absolute())
    if "lora" in manifest:
        return StoredModel(checkpoint, manifest, ema), None, provenance, dependency
    return DcpFolder(checkpoint), manifest, provenance, dependency


def _needs_conversion(file: TensorSource, core: nn.Module, is_checkpoint: bool) -> bool:
    """Return whether the file needs transformers' conversions.

    A checkpoint of the harness needs none, and is recognised in two ways. Without LoRA, `is_checkpoint` is true. With
    LoRA, `is_checkpoint` is false, but `file` is a StoredModel, whose `identity` is set.
    """
    return conversions.is_transformers_model(core) and not is_checkpoint and not file.identity


def _with_model_names(
    file: TensorSource,
    model: nn.Module,
    names: set[str],
    hidden: set[str],
    load: key_remap.Load | None,
    is_checkpoint: bool,
) -> tuple[DerivedSource, dict[str, str]]:
    """Rename and convert the file's tensors, so that they have the model's `names`.

    Args:
        file: The weights.
        model: The model, which may have peft's adapters.
        names: All keys that the model accepts in a state dict.
        hidden: Those of `names` that the model's `state_dict()` leaves out, and that a file therefore lacks.
        load: The model's own function for loading this file, if its hints have one.
        is_checkpoint: Whether the file is a checkpoint of the harness.

    Returns:
        The tensors, and a map of names. If the model has peft's adapters and the file holds the model without them, the
        map is `adapters.original_names(model)`. Otherwise the map is empty.
    """
    core, originals = unwrap_peft(model), adapters.original_names(model)
    peft_names = {name for name in names if originals.get(name) != name}  # those that peft has added or changed
    if any(key.split(".", cut)[-1] in peft_names for key in file.shapes for cut in range(3)):
        originals = {}  # the file is the state dict of the peft model, and not of its base
    if originals and adapters.starts_from_weights(model):
        raise Refusal(
            "this kind of adapter starts from the base's weights, which the model did not have when it was built.",
            "Load them in your function, with from_pretrained, before peft adds the adapters.",
        )
    wanted = set(originals.values()) | (names - peft_names) if originals else names
    is_dcp = isinstance(file, DcpFolder)
    if _needs_conversion(file, core, is_checkpoint):
        file = conversions.as_loaded(file, core, wanted)
    body = getattr(core, "base_model_prefix", "")
    source = DerivedSource(file, matching.match_prefixes(list(file.shapes), wanted, body, is_dcp))
    missing = wanted - source.shapes.keys() - hidden
    if load:
        source = key_remap.through_loading_code(source, model, wanted, load)
    elif missing and source.shapes.keys() - wanted and not is_checkpoint and state_dicts.is_customised(core):
        source = key_remap.through_loading_code(source, model, missing, None)
    if originals:
        entries, taken = source.entries, set(originals.values())
        renamed = {name: entries[original] for name, original in originals.items() if original in entries}
        source = DerivedSource(file, {key: entry for key, entry in entries.items() if key not in taken} | renamed)
    return source, originals


def _with_moving_average(source: DerivedSource, aliases: dict[str, str]) -> DerivedSource:
    """Return a checkpoint's tensors with the moving average in place of each tensor that has one.

    The average of a tied parameter is stored only under its first name. `aliases` maps the other names to that one.
    """
    stored = {name: key.removeprefix("model.") for name, key in source.entries.items() if isinstance(key, str)}
    averages = {name: f"ema.{aliases.get(key, key)}" for name, key in stored.items()}
    return source.updated({name: key for name, key in averages.items() if key in source.source.shapes})


def _entries_for_hooks(
    source: DerivedSource, layout: Layout, names: set[str], expected: set[str], ignored: list[str]
) -> dict[str, Any]:
    """Read the entries of a file that go to the model's own loading code.

    These are the `expected` entries, which the model's `state_dict()` adds to its parameters and buffers. A tensor that
    is not among the model's `names` is taken too, if it belongs to a module that has loading code of its own.
    """
    taken = set(expected)
    for name in source.shapes.keys() - names - set(layout.all_buffer_names):
        holder = layout.locate_buffer(name)
        if holder and has_own_state_dict(holder[0]) and not matches(name, ignored):
            taken.add(name)
    tensors = {name: source.tensor(name) for name in source.shapes if name in taken}
    object_keys = matching.match_prefixes(list(source.objects), names)
    return tensors | {name: source.objects[key] for name, key in object_keys.items() if name in taken}


def _drop_harmless(
    match: matching.Match, core: nn.Module, layout: Layout, harmless: set[str], ignored: list[str]
) -> None:
    """Remove from the missing and the unexpected names of `match` those that do not matter.

    These include the `harmless` names, the unexpected names that fit the `ignored` patterns, and the names that
    transformers would ignore.
    """
    # An older version of the model may have stored buffers that this version computes.
    unexpected = [name for name in match.unexpected if name not in layout.all_buffer_names]
    if conversions.is_transformers_model(core):
        harmless = harmless | conversions.ignorable_names(core, match.missing, unexpected)
    match.missing = [
        name for name in match.missing if name not in harmless and not name.endswith("num_batches_tracked")
    ]
    match.unexpected = [name for name in unexpected if name not in harmless and not matches(name, ignored)]


def open_checkpoint(
    engine: Engine, stored: DcpFolder, manifest: Manifest, ema: bool, omitted: set[str]
) -> PretrainedWeights:
    """Match the run's own checkpoint to the model. A buffer that was None at the save is set to None again.

    Args:
        engine: Holds the model.
        stored: The checkpoint's tensors.
        manifest: The checkpoint's manifest.
        ema: Whether to take the moving average in place of each tensor that has one.
        omitted: The names of the parameters of a LoRA base that the checkpoint leaves out.

    Raises:
        Refusal: The checkpoint does not fit the model.
    """
    layout = engine.layout
    shapes = {name: shape for name, shape in _shapes_of(layout).items() if name not in omitted}
    keys = {key.removeprefix("model."): key for key in stored.shapes if key.startswith("model.")}
    keys = {name: key for name, key in keys.items() if layout.aliases.get(name, name) not in omitted}
    shapes |= {name: stored.shapes[key] for name, key in keys.items() if _takes_stored_shape(layout, name, manifest)}
    reshaped = manifest.get("model", {}).get("reshaped", [])
    for name in layout.model_buffers.keys() - keys.keys():
        if name not in layout.initial_buffer_shapes or name in reshaped:
            del shapes[name]
            layout.set_buffer(name, None, engine.world.device)
    match = matching.pair(shapes, layout.aliases, stored.shapes, keys)
    match.require(
        f"the checkpoint {stored.folder}", "Use the run's own model and lora settings, or load it with init.weights."
    )
    chosen = {
        name: [f"ema.{name}" if ema and f"ema.{name}" in stored.shapes else found[0]]
        for name, found in match.keys.items()
    }
    return PretrainedWeights(stored, chosen, read_extra_state(stored, engine.world.device), is_checkpoint=True)


def _takes_stored_shape(layout: Layout, name: str, manifest: Manifest | None) -> bool:
    """Return whether `name` is a buffer whose shape may change, so that it is loaded in whatever shape is stored."""
    if (holder := layout.locate_buffer(name)) is None or not is_persistent(*holder):
        return False
    module, attribute = holder
    slots = dict(buffer_slots(module).items())
    # A forward may resize a buffer. So accept the checkpoint's shape if the buffer's shape has changed since the model
    # was built, either in this run (`has_changed`) or in the run that wrote the checkpoint ("reshaped").
    if manifest and "model" in manifest:
        has_changed = layout.initial_buffer_shapes.get(name) != getattr(slots.get(attribute), "shape", None)
        return (attribute in slots and has_changed) or name in manifest["model"]["reshaped"]
    if attribute not in slots:
        return False
    return bool(manifest) or slots[attribute] is None or not slots[attribute].numel() or has_own_state_dict(module)


def _shapes_of(layout: Layout) -> dict[str, torch.Size]:
    """Return the shape of each of the model's parameters and persistent buffers."""
    buffers = {name: buffer.shape for name, buffer in layout.model_buffers.items()}
    return {param.name: param.shape for param in layout.model_params} | buffers


def select_params(model: nn.Module, setting: str, *patterns: str) -> list[ParamInfo]:
    """Return the parameters of `model` that match any of `patterns`.

    Raises:
        Refusal: No parameter matches. The message names the first pattern, and the config key `setting`.
    """
    chosen = [param for param in list_parameters(model) if any(matches(name, list(patterns)) for name in param.names)]
    if not chosen:
        hint = suggest(patterns[0], (name for name, _ in model.named_modules() if name))
        raise Refusal(f"{setting} has {patterns[0]}, which matches no parameter.", hint)
    return chosen


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """Freeze the parameters of `model` that match the `patterns` of `trainer.freeze`.

    Raises:
        Refusal: A pattern matches no parameter.
    """
    for pattern in patterns:
        for param in select_params(model, "trainer.freeze", pattern):
            param.tensor.requires_grad_(False)
