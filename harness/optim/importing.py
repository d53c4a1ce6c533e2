"""Implements `init.optimizer_state`, which starts a new run's optimizers from the state of an earlier run.

The source is either a checkpoint of the harness, or files that a torch or fairscale training script wrote.
`pretrained.optimizer_state` reads such files and matches their entries with the parameters. This module copies each
rank's part of those entries into the optimizers.
"""

import inspect
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import collective_checks, folder
from harness.checkpoint.format.dcp import DcpFolder
from harness.checkpoint.remote import downloads, remote_storage
from harness.checkpoint.state_registry import SavedState
from harness.compat.torch_names import tree_map_only
from harness.config.schema import InitConfig
from harness.engines.base import Engine
from harness.engines.boxes import Region
from harness.errors import Refusal, listing
from harness.liveness import heartbeat, phase
from harness.optim import kinds, saving
from harness.optim.kinds import OptimizerKind
from harness.optim.local import LocalOptimizer
from harness.optim.sharded import LiveGroup, ShardedOptimizer
from harness.pretrained import optimizer_state
from harness.pretrained.optimizer_state import ConfiguredGroup, FlatRanges, ImportTarget, ParamState

# Keys of a group that say how the optimizer is run or scheduled, and not what it computes.
_INCIDENTAL = {"params", "param_names", "name", "lr", "lr_scale", "foreach", "fused", "capturable", "differentiable"}
_INCIDENTAL |= {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


def load(config: InitConfig, optimizer: ShardedOptimizer, engine: Engine) -> str:
    """Collective. Load the state that `config` names into `optimizer`, which trains the model of `engine`.

    Returns:
        A phrase for the start-up output that says what was loaded. Warnings are added to `optimizer.notes`.

    Raises:
        Refusal: The state was saved by a different optimizer, or covers no trainable parameter.
    """
    location = str(config.optimizer_state)
    if not config.weights:
        optimizer.notes.append(
            "init.optimizer_state is set, but init.weights is not: the run does not start from the weights that the "
            "state was saved with"
        )
    with phase("load"):
        if remote_storage.is_url(location):
            download = collective_checks.fetch_to_all_machines(partial(downloads.fetch_weights, location), engine.world)
            location = str(download.path)
        if folder.has_checkpoint(Path(location)):
            path, manifest = collective_checks.choose(location, "latest", engine.world, folder.print_warning)
            optimizer.load_state(SavedState(DcpFolder(path), manifest["optimizer"], manifest))
            return f"optimizer state from {path}"
        groups = [group for group in optimizer.groups if group.names]
        is_elementwise = all(
            kinds.kind_of(group.optimizer.inner, group.settings, "auto") is OptimizerKind.ELEMENTWISE
            for group in groups
        )
        groupings = _possible_groupings(groups, engine)
        target = ImportTarget(
            engine.model, engine.layout.model_params, groupings, is_elementwise, config.optimizer_order
        )
        entries = optimizer_state.read(location, config.weights, target)
        for group in groups:
            optimizer.notes += _import_group_state(group, entries, location)
        states = {name: entry.state for name, entry in entries.items() if entry.state}
        for local in optimizer.optimizers:
            table = _exported_table(local)
            for shard, parameter, is_owner in local.with_local_state():
                if state := states.get(shard.name):
                    region = Region.whole(shard.shape) if is_owner else shard.region
                    table[parameter] = {
                        key: _local_part(key, value, region, parameter, local) for key, value in state.items()
                    }
                    heartbeat()
        optimizer.resume_training()
    names = [name for group in groups for name in group.names]
    missing = [name for name in names if name not in states]
    if missing == names:
        raise Refusal(
            f"{location} has no state for any parameter that trains.", "Save the state after at least one step."
        )
    summary = f"optimizer state of {len(names) - len(missing)} tensors from {location}"
    return f"{summary}; none for {listing(missing, 4)}" if missing else summary


def _exported_table(optimizer: LocalOptimizer) -> dict[Any, Any]:
    """Return the `state` dict that the optimizer's `state_dict()` exports. A file's entries belong in that dict.

    A wrapper such as Lookahead often exports the wrapped optimizer's `state`, and not its own. So this function puts a
    different marker in each `state`, and sees which marker comes back.
    """
    tables = optimizer.common.tables
    if len(tables) == 1:
        return next(iter(tables.values()))
    parameter = next(iter(optimizer.parameters.values()))
    originals = {path: dict(table) for path, table in tables.items()}
    for path, table in tables.items():
        table[parameter] = {"table": path}
    paths = [state["table"] for state in optimizer.inner.state_dict().get("state", {}).values() if "table" in state]
    for path, table in tables.items():
        del table[parameter]
        table.update(originals[path])
    if len(paths) != 1:
        raise Refusal(f"{optimizer.name} wraps other optimizers, and their state cannot be told apart in a file.")
    return tables[paths[0]]


def _possible_groupings(groups: list[LiveGroup], engine: Engine) -> list[list[ConfiguredGroup]]:
    """Return two guesses at how the file's optimizer grouped the parameters.

    The first guess is this run's groups. The second guess joins the groups that differ only in weight decay.
    """
    by_label = defaultdict(list)
    for group in groups:
        by_label[group.label].append(group)

    def joined(parts: list[LiveGroup]) -> ConfiguredGroup:
        names = {name for group in parts for name in group.names}
        params = [param for param in engine.layout.model_params if param.name in names]
        return ConfiguredGroup(params, parts[0].configured.get("lr") or 0.0)

    return [[joined([group]) for group in groups], [joined(parts) for parts in by_label.values()]]


def _import_group_state(group: LiveGroup, entries: dict[str, ParamState], location: str) -> list[str]:
    """Copy into `group` the state, such as a step count, that the file's optimizer kept in its parameter groups.

    A key that is an argument of the constructor is a setting, and is not copied. Returns a note for each setting that
    differs between the file and the run.
    """
    inner, notes = group.optimizer.inner, []
    # A constructor may pass its keywords on to a base class, or to an optimizer that it wraps.
    optimizers = [inner, *(value for value in vars(inner).values() if isinstance(value, torch.optim.Optimizer))]
    classes = [base for optimizer in optimizers for base in type(optimizer).__mro__[:-1]]
    arguments = {name for base in classes for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    # A state dict does not say which class wrote it. Versions of one class may differ in flags such as `maximize`, but
    # they have the same numeric settings, such as `betas`. So a file that lacks one of this optimizer's numeric
    # settings is from another class.
    defaults = getattr(inner, "defaults", {})
    required = {key for key, value in defaults.items() if type(value) in (int, float, tuple, list)} - _INCIDENTAL
    saved_groups = {id(entries[name].group): entries[name].group for name in group.names if name in entries}
    for saved_group in saved_groups.values():
        saved = {key: value for key, value in saved_group.items() if key not in _INCIDENTAL}
        if not required <= saved.keys():
            raise Refusal(
                f"{location} is the state of another optimizer than {group.optimizer.name}: "
                f"its settings are {listing(saved)}.",
                "Choose the optimizer that wrote the file, or leave out init.optimizer_state.",
            )
        for key, value in saved.items():
            if key not in arguments and key != "decoupled_weight_decay":  # AdamW sets this flag without an argument.
                group.settings[key] = value.clone() if isinstance(value, Tensor) else value
            elif _tuple_as_list(value) != _tuple_as_list(group.settings.get(key)):
                notes.append(
                    f"{location} has {key}={value} where this run has {group.settings.get(key)}, "
                    f"for {listing(group.names, 2)}; the run's setting holds"
                )
    return notes


def _tuple_as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _local_part(key: Any, value: Any, region: Region, parameter: Tensor, optimizer: LocalOptimizer) -> Any:
    """Return this rank's copy of `value`, which a file has under `key` in the state of one parameter.

    If `value` has the parameter's full shape, as `exp_avg` does, only the elements in `region` are copied.
    """
    device = saving.device_of(key, optimizer)
    if key == "step" and type(optimizer.inner).__module__.startswith(("torch.optim", "harness.")):
        return torch.tensor(float(value), device=device)  # Older versions of torch saved a Python number.
    if isinstance(value, Tensor) and value.shape == region.shape and key not in ("step", "mu_product", "eta", "mu"):
        value = FlatRanges([(0, value.reshape(-1))])
    if not isinstance(value, FlatRanges):
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), value)
    dtype = value.ranges[0][1].dtype
    if optimizer.is_known and dtype.is_floating_point:
        dtype = torch.float32  # The file may be in half precision, but here the optimizer updates fp32 weights.
    part = torch.empty(parameter.shape, dtype=dtype, device=optimizer.device)
    for start, values in value.ranges:
        region.fill(part.view(-1), Region.of_range(region.shape, start, start + len(values)), values)
    return part
