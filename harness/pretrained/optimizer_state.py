"""Reading the optimizer state that a plain torch script or a fairscale script has saved, by parameter name.

`read` takes three layouts: a plain `optimizer.state_dict()`, the result of fairscale's `gather_full_optim_state_dict`,
and one `optimizer.state_dict()` for each of fairscale's ranks. In all three, the dict under `state` maps a *number* to
an *entry*, which is the state of one parameter. Where the file has no names, `optimizer_positions.py` pairs the numbers
with the parameters. `harness.optim.importing` gives the result to the run's optimizer.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from harness.engines.layout import ParamInfo
from harness.errors import Refusal, listing
from harness.pretrained import load_pretrained, matching, optimizer_positions
from harness.pretrained.optimizer_positions import Fits, Pairing

_GIVE_NAMES = "Save it again with the names: set group['param_names'] in each of its param_groups."
_SAVE_SHARDS = "Save each rank's optimizer.state_dict() with its local_state_dict()."
_SORT_KEYS = {"model": attrgetter("index"), "name": attrgetter("name")}  # by init.optimizer_order

SavedOptimizer = Mapping[str, Any]  # an `optimizer.state_dict()`


class _SeveralFits(Refusal):
    """The file's entries fit the parameters in more than one way, even when the order of the parameters is fixed."""


class FlatRanges(NamedTuple):
    """A state tensor that has its parameter's shape, given as pieces of the flattened tensor.

    Each of the `ranges` is a pair of a start index and values. The values are one rank's shard of a flat parameter,
    which also holds other parameters. So a range may start before the tensor or end after it. For example, a start of
    -3 means that the first three values belong to earlier parameters.
    """

    ranges: load_pretrained.Ranges


class ParamState(NamedTuple):
    """What the file has for one parameter: its state, and the settings of its parameter group."""

    state: dict[Any, Any]
    group: dict[str, Any]


class ConfiguredGroup(NamedTuple):
    """Parameters that the run's config puts in one group, and their learning rate."""

    params: list[Any]
    lr: float


@dataclass(frozen=True)
class ImportTarget:
    """The run into which the optimizer state is imported.

    Attributes:
        model: The run's model.
        params: The model's parameters.
        groupings: Guesses at the file's parameter groups, made from the run's config. If the shapes allow several
            pairings of entries with parameters, these guesses decide.
        is_elementwise: Whether the optimizer is elementwise, so that each entry has a tensor of its parameter's shape.
        order: `init.optimizer_order`, which is the order in which the script gave the parameters to its optimizer.
    """

    model: nn.Module
    params: list[ParamInfo]
    groupings: list[list[ConfiguredGroup]]
    is_elementwise: bool
    order: str | None = None


def read(location: str, weights_location: str | None, target: ImportTarget) -> dict[str, ParamState]:
    """Return the optimizer state that is saved at `location`, by the names of the parameters of `target`.

    fairscale's optimizer shards can be read only with the layout of the weights' shards. If the files at `location` do
    not show that layout, it is taken from the files at `weights_location`.

    Raises:
        Refusal: The state is missing or incomplete, or does not fit the model in exactly one way.
    """
    contents = load_pretrained.load_torch_files(location)
    states = list(state_dicts_in(contents))
    if not states:
        raise Refusal(f"{location} holds no optimizer state.", "Name a file in which optimizer.state_dict() was saved.")
    if "param_id_map" in states[0] and len(states) == 1:
        return _read_gathered(states[0], location, target)
    metadata = load_pretrained.shard_metadata(contents, target.params, location)
    is_flat = all(tensor.dim() == 1 for entry in states[0]["state"].values() for tensor in _tensors(entry))
    if not metadata and weights_location and (len(states) > 1 or is_flat):
        with_weights = load_pretrained.load_torch_files(weights_location, missing_ok=True)
        metadata = load_pretrained.shard_metadata(with_weights, target.params, weights_location)
    if metadata:
        return _read_shards(states, metadata, location, target)
    if len(states) > 1:
        raise Refusal(
            f"{location} holds {len(states)} optimizer states.",
            "Name a file that has just one. If they are fairscale's shards, name those of the weights in init.weights.",
        )
    return _read_plain(states[0], location, target)


def state_dicts_in(content: Any, depth: int = 4) -> Iterator[SavedOptimizer]:
    """Yield each optimizer state dict in `content` that is nested at most `depth` containers deep."""
    if isinstance(content, Mapping) and isinstance(content.get("state"), Mapping) and "param_groups" in content:
        yield content
    elif depth:
        for child in load_pretrained.children_of(content):
            yield from state_dicts_in(child, depth - 1)


def _tensors(entry: Any) -> list[Tensor]:
    """Return an entry's tensors, other than scalars such as `step`."""
    values = entry.values() if isinstance(entry, Mapping) else ()
    return [value for value in values if isinstance(value, Tensor) and value.dim()]


def _groups_by_number(saved: SavedOptimizer, location: str) -> dict[Any, dict[str, Any]]:
    """Return the parameter group of each entry's number. Refuse a state dict that is not laid out as torch's is."""
    try:
        groups = {number: group for group in saved["param_groups"] for number in group["params"]}
        if all(number in groups and isinstance(entry, Mapping) for number, entry in saved["state"].items()):
            return groups
    except (TypeError, KeyError):
        pass
    raise Refusal(f"{location} is not laid out as torch's optimizer.state_dict() is.", "Save that dict unchanged.")


def _fits_by_shape(saved: SavedOptimizer, is_elementwise: bool) -> Fits:
    shapes_of = {number: [tensor.shape for tensor in _tensors(entry)] for number, entry in saved["state"].items()}

    def fits(number: Any, param: ParamInfo) -> bool:
        if not (shapes := shapes_of.get(number)) or param.shape in shapes:
            return True
        # An optimizer that is not elementwise may factor or flatten its state, as Adafactor does. Each dimension of
        # such a state tensor is 1, a dimension of the parameter, or the product of several of those.
        sizes = {1, param.shape.numel(), *param.shape, param.shape[1:].numel()}
        return not is_elementwise and any(set(shape) <= sizes for shape in shapes)

    return fits


def _read_plain(saved: SavedOptimizer, location: str, target: ImportTarget) -> dict[str, ParamState]:
    groups = _groups_by_number(saved, location)
    fits = _fits_by_shape(saved, target.is_elementwise)
    pairing = _pair_by_name(saved, location, target) or _pair_in_either_order(saved, fits, location, target)
    if wrong := [param.name for number, param in pairing.items() if not fits(number, param)]:
        raise Refusal(f"{location} has state of another shape for {listing(wrong, 4)}.", "Use the model that wrote it.")
    return {
        param.name: ParamState(dict(saved["state"].get(number, {})), groups[number])
        for number, param in pairing.items()
    }


def _pair_by_name(saved: SavedOptimizer, location: str, target: ImportTarget) -> Pairing | None:
    """Pair the entries with the parameters by name. Return None if the file has no names.

    The names are either in each group's `param_names`, or in its `params`, where torch would put numbers.
    """
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    names = [name for group in saved["param_groups"] for name in group.get("param_names", group["params"])]
    if len(names) != len(numbers) or not all(isinstance(name, str) for name in names):
        return None
    params = _params_named(names, location, target)
    return {number: params[name] for number, name in zip(numbers, names, strict=True)}


def _params_named(keys: list[str], location: str, target: ImportTarget) -> dict[str, ParamInfo]:
    """Return the parameter that each of the file's `keys` names, allowing for the prefixes of wrappers."""
    params = {name: param for param in target.params for name in param.names}
    renamed = matching.match_prefixes(keys, set(params), getattr(target.model, "base_model_prefix", ""))
    found = {key: params[name] for name, key in renamed.items() if name in params}
    if unknown := [key for key in keys if key not in found]:
        raise Refusal(
            f"{location} has state for {listing(unknown, 4)}, which the model lacks.", "Use the model that wrote it."
        )
    return found


def _pair_in_either_order(saved: SavedOptimizer, fits: Fits, location: str, target: ImportTarget) -> Pairing:
    """Pair the entries of a file that has no parameter names.

    A script gives its optimizer the parameters either in the model's order or sorted by name. Both orders are tried,
    unless `init.optimizer_order` chooses one.
    """
    pairings, refusals = [], []
    for key in [_SORT_KEYS[target.order]] if target.order else _SORT_KEYS.values():
        groupings = [
            [ConfiguredGroup(sorted(group.params, key=key), group.lr) for group in grouping]
            for grouping in target.groupings
        ]
        try:
            pairings.append(_pair_by_position(saved, sorted(target.params, key=key), fits, location, groupings))
        except Refusal as refusal:
            refusals.append(refusal)
    if not pairings:
        raise refusals[0]
    orders_disagree = any(param is not pairings[-1][number] for number, param in pairings[0].items())
    if orders_disagree or any(isinstance(refusal, _SeveralFits) for refusal in refusals):
        raise Refusal(
            f"{location} has no names, and its shapes fit both the model's order and the order of the names.",
            "Set init.optimizer_order=model if the script passed model.parameters() to its optimizer, or "
            "init.optimizer_order=name if it sorted the parameters by name.",
        )
    return pairings[0]


def _pair_by_position(
    saved: SavedOptimizer, params: list[Any], fits: Fits, location: str, groupings: list[list[ConfiguredGroup]]
) -> dict[Any, Any]:
    """Pair the entries with `params`, which are ParamInfos or _Backings in the order that the script used.

    The file has entries either for all of `params`, or for just the trainable ones. If the shapes allow several
    pairings, the config's `groupings` decide.
    """
    groups = [group["params"] for group in saved["param_groups"]]
    count = sum(map(len, groups))
    trainable = [param for param in params if param.trainable]
    if count not in (len(params), len(trainable)):
        raise Refusal(
            f"{location} is for {count} parameters, but the model has {len(params)}, of which {len(trainable)} train.",
            "Freeze what its script left out, with trainer.freeze. If it is one of fairscale's shards, name all of "
            "them, and those of the weights in init.weights.",
        )
    pairings = optimizer_positions.in_groups(groups, params if count == len(params) else trainable, fits)
    if pairings == []:
        raise Refusal(f"the shapes in {location} do not follow the model's parameters.", _GIVE_NAMES)
    if pairings and len(pairings) == 1:
        return pairings[0]
    for grouping in groupings:
        if pairing := _pair_as_configured(saved["param_groups"], grouping, fits):
            return pairing
    raise _SeveralFits(
        f"{location} has {len(groups)} groups and no names, and its shapes fit the model in more than one way.",
        f"Give param_groups the same groups and rates as its script had. Or: {_GIVE_NAMES}",
    )


def _pair_as_configured(groups: list[dict[str, Any]], configured: list[ConfiguredGroup], fits: Fits) -> Pairing | None:
    """Pair each of the file's `groups` with the one `configured` group that fits it. Return None if that fails.

    Groups of equal shapes are told apart by their learning rates. Each rate is compared as a fraction of the highest
    rate, since the script's schedule may have lowered all rates in the file.
    """
    groups = [group for group in groups if group["params"]]
    rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
    highest = max(known.lr for known in configured)
    pairing: Pairing = {}
    for group, rate in zip(groups, rates, strict=True):
        numbers = group["params"]
        found = [
            known for known in configured if len(known.params) == len(numbers) and all(map(fits, numbers, known.params))
        ]
        if len(found) > 1:
            found = [known for known in found if math.isclose(known.lr * max(rates), rate * highest, rel_tol=1e-4)]
        if len(found) != 1:
            return None
        pairing.update(zip(numbers, found[0].params, strict=True))
    return pairing if len({param.name for param in pairing.values()}) == len(pairing) else None


def _read_gathered(saved: SavedOptimizer, location: str, target: ImportTarget) -> dict[str, ParamState]:
    """Read the result of `gather_full_optim_state_dict`, which numbers the parameters wrapper by wrapper."""
    moments = [tensors for tensors in map(_tensors, saved["state"].values()) if len(tensors) > 1 and tensors[0].any()]
    if moments and all(tensor.equal(tensors[0]) for tensors in moments for tensor in tensors):
        raise Refusal(
            f"each parameter's moments in {location} are all the same: on CPU ranks, fairscale's "
            "gather_full_optim_state_dict overwrites one with the next.",
            _SAVE_SHARDS,
        )
    wrapper_of = saved["param_id_map"]
    wrappers = [list(numbers) for _, numbers in itertools.groupby(sorted(wrapper_of), wrapper_of.get)]
    fits = _fits_by_shape(saved, target.is_elementwise)
    pairings = optimizer_positions.in_wrappers(wrappers, target.model, target.params, fits)
    if len(pairings) != 1 or saved.get("uncollected_local_ids"):
        ways = "several ways" if pairings else "no way"
        raise Refusal(
            f"the {len(wrappers)} wrapped units of {location} fit the model's modules in {ways}.",
            f"Use the model that wrote it. Or: {_SAVE_SHARDS}",
        )

    def of_first_rank(value: Any) -> Any:  # fairscale lists every rank's copy of a scalar
        return value[0] if isinstance(value, list) and value and isinstance(value[0], Tensor) else value

    states = {}
    for number, param in pairings[0].items():
        state = {key: of_first_rank(value) for key, value in saved["state"].get(number, {}).items()}
        states[param.name] = ParamState(state, saved["param_groups"][0])
    return states


@dataclass(frozen=True, eq=False)
class _Backing:
    """One of the tensors that fairscale gave the optimizer: a flat parameter, or a parameter that is not flattened.

    Like a ParamInfo, a backing has `name` and `trainable`, so that the same functions can pair it with an entry.

    Attributes:
        name: The name of its first parameter.
        trainable: Whether any of its parameters trains.
        params: The model's parameters that lie in the backing, in order.
        counts: The number of elements in each rank's shard, without padding.
        shard_size: The number of elements in every rank's shard, with padding.
        order: A key that sorts the backings as the wrapped model's `parameters()` lists them.
    """

    name: str
    trainable: bool
    params: list[ParamInfo]
    counts: list[int]
    shard_size: int
    order: tuple[int, int]


def _backings(metadata: list[Any], location: str, target: ImportTarget) -> list[_Backing]:
    """Return the backings that the ranks' `local_metadata_dict()`s describe, in the order of `parameters()`."""
    described = [
        (index, key, held, unit["fsdp_path"] + "." if unit["fsdp_path"] else "")
        for index, unit in enumerate(metadata[0]["param_metadata"])
        for key, held in unit["params"].items()
    ]
    named = _params_named([prefix + name for *_, held, prefix in described for name in held["names"]], location, target)
    module_order = {path: place for place, (path, _) in enumerate(target.model.named_modules(remove_duplicate=False))}
    backings = []
    for index, key, held, prefix in described:
        params = [named[prefix + name] for name in held["names"]]
        numels = [param.shape.numel() for param in params]
        paddings = [of_rank["param_metadata"][index]["params"][key]["padding"] for of_rank in metadata]
        shard_size, remainder = divmod(sum(numels) + sum(paddings), len(metadata))
        if remainder or list(held["numels"]) != numels:
            raise _incomplete(location)
        # Find the module whose `parameters()` lists this backing. For a flat parameter, that is the wrapped module. For
        # any other parameter, it is the module that holds the parameter.
        depth = held["names"][0].count(".") + 1 if key.startswith("flat_param") else 1
        owner = ".".join(params[0].name.split(".")[:-depth])
        counts = [shard_size - padding for padding in paddings]
        order = (module_order.get(owner, 0), params[0].index)
        trainable = any(param.trainable for param in params)
        backings.append(_Backing(params[0].name, trainable, params, counts, shard_size, order))
    return sorted(backings, key=attrgetter("order"))


def _read_shards(
    ranks: list[SavedOptimizer], metadata: list[Any], location: str, target: ImportTarget
) -> dict[str, ParamState]:
    """Read the `optimizer.state_dict()` of each of fairscale's `ranks`, with its `metadata`. Both are in rank order."""
    if len(ranks) != len(metadata):
        raise _incomplete(location)
    first, backings = ranks[0], _backings(metadata, location, target)
    groups = _groups_by_number(first, location)
    sizes = {tensor.numel() for entry in first["state"].values() for tensor in _tensors(entry)}
    if sizes and max(sizes) not in {backing.shard_size for backing in backings}:
        # Some rank's files are missing: `_backings` has divided by too few ranks, so its shard sizes are too large.
        raise _incomplete(location)

    def fits(number: Any, backing: Any) -> bool:
        tensors = _tensors(first["state"].get(number))
        return not tensors or any(tensor.numel() == backing.shard_size for tensor in tensors)

    unflattened = {backing.name: backing for backing in backings if len(backing.params) == 1}

    def of_backings(group: ConfiguredGroup) -> ConfiguredGroup:
        found = [unflattened[param.name] for param in group.params if param.name in unflattened]
        return ConfiguredGroup(found, group.lr)

    groupings = [list(map(of_backings, grouping)) for grouping in target.groupings]
    states = {}
    for number, backing in _pair_by_position(first, backings, fits, location, groupings).items():
        entries = [rank["state"].get(number, {}) for rank in ranks]
        if any(entry.keys() != entries[0].keys() for entry in entries):
            raise _incomplete(location)
        position = 0  # where the parameter starts in its backing
        for param in backing.params:
            state = {key: _joined([entry[key] for entry in entries], backing, position, location) for key in entries[0]}
            states[param.name] = ParamState(state, groups[number])
            position += param.shape.numel()
    return states


def _joined(values: list[Any], backing: _Backing, position: int, location: str) -> Any:
    """Join all ranks' `values` of one key, such as `exp_avg`, for the parameter that starts at `position` in `backing`.

    If the values are copies of a scalar, return one of them. If they are a flat tensor's shards, return FlatRanges.
    """
    if not (isinstance(values[0], Tensor) and values[0].dim()):
        return values[0]
    if any(shard.numel() != backing.shard_size for shard in values):
        raise Refusal(
            f"some state in {location} was computed from a flat shard as a whole, and so fits no parameter.",
            "Leave out init.optimizer_state.",
        )
    starts = itertools.accumulate(backing.counts, initial=-position)
    shards = [shard.reshape(-1)[:count] for shard, count in zip(values, backing.counts, strict=True)]
    return FlatRanges(list(zip(starts, shards, strict=False)))


def _incomplete(location: str) -> Refusal:
    return Refusal(
        f"{location} does not hold the optimizer state and metadata of every rank of a fairscale run of this model.",
        "Name the folder or the pattern of all its files.",
    )
