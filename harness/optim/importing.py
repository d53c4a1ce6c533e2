"""`init.optimizer_state`: starting the optimizers with the state that another run had."""

import inspect
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import downloads, folder, foreign_optimizer, remote, shared
from harness.checkpoint.dcp import DcpFolder
from harness.checkpoint.foreign_optimizer import Entry, KnownGroup, Pieces, Target
from harness.checkpoint.register import SavedState
from harness.compat.torch_names import tree_map_only
from harness.config.schema import InitConfig
from harness.engines.base import Engine
from harness.engines.boxes import Region
from harness.errors import Refusal, listing
from harness.optim import kinds, saving
from harness.optim.local import LocalOptimizer
from harness.optim.sharded import LiveGroup, ShardOptimizer
from harness.pulse import heartbeat, phase

# Keys of a group that say how it is run or scheduled, and not what the optimizer computes.
_INCIDENTAL = {"params", "param_names", "name", "lr", "lr_scale", "foreach", "fused", "capturable", "differentiable"}
_INCIDENTAL |= {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def load(config: InitConfig, optimizer: ShardOptimizer, engine: Engine) -> str:
    """Collective. Returns a phrase for the start-up lines; what else the user should know joins the notes."""
    location = str(config.optimizer_state)
    if not config.weights:
        optimizer.notes.append("init.optimizer_state is set, but init.weights is not: the state is for other weights")
    with phase("load"):
        if remote.is_url(location):
            location = str(shared.fetched(partial(downloads.weights, location), engine.world).path)
        if Path(location).is_dir() and folder.holds_any(Path(location)):
            path, manifest = folder.choose(Path(location), "latest", lambda it: shared.verify(it, engine.world))
            optimizer.load_state(SavedState(DcpFolder(path), manifest["optimizer"], manifest))
            return f"optimizer state from {path}"
        groups = [group for group in optimizer.groups if group.names]
        is_elementwise = all(
            kinds.kind_of(it.optimizer.inner, it.settings, "auto") is kinds.Kind.ELEMENTWISE for it in groups
        )
        target = Target(engine.model, engine.layout.model_params, _groupings(groups, engine), is_elementwise)
        entries = foreign_optimizer.read(location, config.weights, target)
        for group in groups:
            optimizer.notes += _take_group(group, entries, location)
        for local in optimizer.optimizers:
            table = _saved_table(local)
            for shard, parameter, is_owner in local.held():
                if shard.name in entries and (state := entries[shard.name].state):
                    region = Region.whole(shard.shape) if is_owner else shard.region
                    own = {key: _value(key, it, region, parameter, local) for key, it in state.items()}
                    table[parameter] = own
                    heartbeat()
        optimizer.resume_training()
    names = [name for group in groups for name in group.names]
    fresh = [name for name in names if name not in entries or not entries[name].state]
    if len(fresh) == len(names):
        raise Refusal(f"{location} has no state for any parameter that trains.", "Save it after at least one step.")
    return f"optimizer state of {len(names) - len(fresh)} tensors from {location}" + (
        f"; none for {listing(fresh, 4)}" if fresh else ""
    )


def _saved_table(optimizer: LocalOptimizer) -> dict[Any, Any]:
    """The `state` that its `state_dict` gives. That of a wrapper, such as Lookahead, is often the wrapped one's."""
    tables, parameter = optimizer.common.tables, next(iter(optimizer.parameters.values()))
    if len(tables) == 1:
        return next(iter(tables.values()))
    held = [(table, table.get(parameter)) for table in tables.values()]
    for path, table in tables.items():
        table[parameter] = {"table": path}
    try:
        shown = [it["table"] for it in optimizer.inner.state_dict().get("state", {}).values() if "table" in it]
    finally:
        for table, state in held:
            table.pop(parameter) if state is None else table.update({parameter: state})
    if len(shown) != 1:
        raise Refusal(f"{optimizer.name} wraps other optimizers, and their state cannot be told apart in a file.")
    return tables[shown[0]]


def _groupings(groups: list[LiveGroup], engine: Engine) -> list[list[KnownGroup]]:
    """The run's own groups; and the same with those joined that differ only in weight decay."""
    by_label = defaultdict(list)
    for group in groups:
        by_label[group.label].append(group)

    def known(some: list[LiveGroup]) -> KnownGroup:
        names = {name for group in some for name in group.names}
        return KnownGroup(
            [it for it in engine.layout.model_params if it.name in names], some[0].configured.get("lr") or 0.0
        )

    return [[known([group]) for group in groups], [known(some) for some in by_label.values()]]


def _take_group(group: LiveGroup, entries: dict[str, Entry], location: str) -> list[str]:
    """Take what the file's optimizer had counted in its group. Returns notes on the settings that differ."""
    inner, notes = group.optimizer.inner, []
    arguments = set(inspect.signature(type(inner)).parameters)
    sources = {id(entries[name].group): entries[name].group for name in group.names if name in entries}
    for saved in sources.values():
        own = {key: it for key, it in saved.items() if key not in _INCIDENTAL}
        if not _is_same_optimizer(own, group):
            raise Refusal(
                f"{location} is the state of another optimizer than {group.optimizer.name}: "
                f"its settings are {listing(own)}.",
                "Choose the optimizer that wrote it, or leave out init.optimizer_state.",
            )
        for key, value in own.items():
            if key not in arguments and key != "decoupled_weight_decay":
                group.settings[key] = value.clone() if isinstance(value, Tensor) else value
            elif _plain(value) != _plain(group.settings.get(key)):
                notes.append(
                    f"{location} has {key}={value} where this run has {group.settings.get(key)}, "
                    f"for {listing(group.names, 2)}; the run's setting holds"
                )
    return notes


def _is_same_optimizer(saved: dict[str, Any], group: LiveGroup) -> bool:
    """A state dict does not name its class. Another version of a class differs from it in switches, not in numbers."""

    def numeric(settings: dict[str, Any]) -> set[str]:
        return {key for key, it in settings.items() if type(it) in (int, float, tuple, list) and key not in _INCIDENTAL}

    defaults = getattr(group.optimizer.inner, "defaults", {})
    return numeric(defaults) <= saved.keys()


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _value(key: Any, value: Any, region: Region, parameter: Tensor, optimizer: LocalOptimizer) -> Any:
    """A copy of this rank's part of one value of a parameter's state."""
    if key == "step" and type(optimizer.inner).__module__.startswith(("torch.optim", "harness.")):
        return torch.tensor(float(value), device=saving.device_of(key, optimizer))  # older files have a number
    if isinstance(value, Tensor) and value.shape == region.shape and key not in ("step", "mu_product", "eta", "mu"):
        value = Pieces([(0, value.reshape(-1))])
    if not isinstance(value, Pieces):
        return tree_map_only(Tensor, lambda it: it.to(saving.device_of(key, optimizer), copy=True), value)
    # A script that trained in half precision may have state in it, but here torch's own optimizers work in fp32.
    dtype = torch.float32 if optimizer.is_known and value.ranges[0][1].is_floating_point() else value.ranges[0][1].dtype
    own = torch.empty(parameter.shape, dtype=dtype, device=optimizer.device)
    for at, values in value.ranges:
        region.fill(own.view(-1), Region.of_range(region.shape, at, at + len(values)), values)
    return own
