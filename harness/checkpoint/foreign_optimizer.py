"""Reading the optimizer state that a plain torch script or a fairscale script has saved, by parameter name."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from harness.checkpoint import foreign, matching, positions
from harness.checkpoint.positions import Fits, Pairing
from harness.engines.layout import ParamInfo
from harness.errors import Refusal, listing

_GIVE_NAMES = "Save it again with the names: set group['param_names'] in each of its param_groups."
_SAVE_SHARDS = "Save each rank's optimizer.state_dict() with its local_metadata_dict()."


class Pieces(NamedTuple):
    """A tensor of a parameter's shape, as flat ranges with their starts."""

    ranges: list[tuple[int, Tensor]]

    def shifted(self, position: int) -> "Pieces":
        """The same, counted from this element."""
        return Pieces([(start - position, values) for start, values in self.ranges])


class Entry(NamedTuple):
    """What the file has for one parameter."""

    state: dict[Any, Any]
    group: dict[str, Any]


class KnownGroup(NamedTuple):
    """Parameters that the run's config puts together, and their rate."""

    params: list[Any]
    lr: float


@dataclass(frozen=True)
class Target:
    """The run that takes the state."""

    model: nn.Module
    params: list[ParamInfo]
    groupings: list[list[KnownGroup]]  # ways in which its config may describe the file's groups
    is_elementwise: bool  # so that each entry must have a tensor of its parameter's shape


def read(location: str, weights_location: str | None, target: Target) -> dict[str, Entry]:
    """`weights_location` is searched for fairscale's metadata, if the files at `location` have none."""
    contents = foreign.load_torch_files(location)
    states = [found for content in contents for found in _state_dicts_in(content)]
    if not states:
        raise Refusal(f"{location} holds no optimizer state.", "Name a file in which optimizer.state_dict() was saved.")
    if "param_id_map" in states[0] and len(states) == 1:
        return _gathered(states[0], location, target)
    metadata = foreign.shard_metadata(contents)
    if not metadata and weights_location and (len(states) > 1 or _is_flat(states[0])):
        metadata = foreign.shard_metadata(foreign.load_torch_files(weights_location, missing_ok=True))
    if metadata:
        return _shards(states, metadata, location, target)
    if len(states) > 1:
        raise Refusal(
            f"{location} holds {len(states)} optimizer states.",
            "Name one file with one. If they are fairscale's shards, save each rank's local_metadata_dict() with them.",
        )
    return _plain(states[0], location, target)


def _state_dicts_in(content: Any, depth: int = 3) -> Iterator[Mapping[str, Any]]:
    if isinstance(content, Mapping) and isinstance(content.get("state"), Mapping) and "param_groups" in content:
        yield content
    elif depth and isinstance(content, Mapping | list | tuple):
        for inner in content.values() if isinstance(content, Mapping) else content:
            yield from _state_dicts_in(inner, depth - 1)


def _is_flat(saved: Mapping[str, Any]) -> bool:
    return all(it.dim() <= 1 for state in saved["state"].values() for it in _tensors(state))


def _tensors(state: Any) -> list[Tensor]:
    return [it for it in state.values() if isinstance(it, Tensor) and it.dim()] if isinstance(state, Mapping) else []


def _groups_of(saved: Mapping[str, Any], location: str) -> dict[Any, dict[str, Any]]:
    """The group of each entry's number."""
    try:
        groups = {number: group for group in saved["param_groups"] for number in group["params"]}
        if all(number in groups and isinstance(state, Mapping) for number, state in saved["state"].items()):
            return groups
    except (TypeError, KeyError):
        pass
    raise Refusal(f"{location} is not laid out as torch's optimizer.state_dict() is.", "Save that, unchanged.")


def _by_shape(saved: Mapping[str, Any], target: Target) -> Fits:
    shapes = {number: [it.shape for it in _tensors(state)] for number, state in saved["state"].items()}

    def fits(number: Any, param: ParamInfo) -> bool:
        if not (own := shapes.get(number)) or param.shape in own:
            return True
        # A factored or flattened state has its parameter's sizes, in other arrangements.
        sizes = {1, param.shape.numel(), *param.shape, param.shape[1:].numel()}
        return not target.is_elementwise and any(set(shape) <= sizes for shape in own)

    return fits


def _plain(saved: Mapping[str, Any], location: str, target: Target) -> dict[str, Entry]:
    groups, fits = _groups_of(saved, location), _by_shape(saved, target)
    pairing = _by_name(saved, location, target) or _by_place(saved, target.params, fits, location, target)
    if wrong := [param.name for number, param in pairing.items() if not fits(number, param)]:
        raise Refusal(f"{location} has state of another shape for {listing(wrong, 4)}.", "Use the model that wrote it.")
    return {it.name: Entry(dict(saved["state"].get(number, {})), groups[number]) for number, it in pairing.items()}


def _by_name(saved: Mapping[str, Any], location: str, target: Target) -> Pairing | None:
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    names = [name for group in saved["param_groups"] for name in group.get("param_names", group["params"])]
    if len(names) != len(numbers) or not all(isinstance(name, str) for name in names):
        return None
    return dict(zip(numbers, _params_called(names, location, target), strict=True))


def _params_called(names: list[str], location: str, target: Target) -> list[ParamInfo]:
    params = {name: param for param in target.params for name in param.names}
    base = getattr(target.model, "base_model_prefix", "")
    spelt = {key: name for name, key in matching.respell(names, set(params), base, mixed=False).items()}
    if unknown := [name for name in names if spelt.get(name) not in params]:
        raise Refusal(
            f"{location} has state for {listing(unknown, 4)}, which the model lacks.", "Use the model that wrote it."
        )
    return [params[spelt[name]] for name in names]


def _by_place(saved: Mapping[str, Any], params: list[Any], fits: Fits, location: str, target: Target) -> Pairing:
    lists = [group["params"] for group in saved["param_groups"]]
    count, trainable = sum(map(len, lists)), [param for param in params if param.trainable]
    if count not in (len(params), len(trainable)):
        raise Refusal(
            f"{location} is for {count} parameters, but the model has {len(params)}, of which {len(trainable)} train.",
            "Freeze what its script left out, with trainer.freeze. If it is one of fairscale's shards, name all of "
            "them, each saved with its local_metadata_dict().",
        )
    found = positions.in_groups(lists, params if count == len(params) else trainable, fits)
    if found is not None and len(found) == 1:
        return found[0]
    if found == []:
        raise Refusal(f"the shapes in {location} do not follow the model's parameters.", _GIVE_NAMES)
    for grouping in target.groupings:
        if pairing := _as_configured(saved["param_groups"], grouping, fits):
            return pairing
    raise Refusal(
        f"{location} has {len(lists)} groups and no names, and its shapes fit the model in more than one way.",
        f"Give param_groups the same groups and rates as its script had. Or: {_GIVE_NAMES}",
    )


def _as_configured(groups: list[dict[str, Any]], known: list[KnownGroup], fits: Fits) -> Pairing | None:
    """Groups of the same shapes are told apart by their rates, as shares of the highest, since it may have decayed."""
    groups = [group for group in groups if group["params"]]
    rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
    highest = max(it.lr for it in known)
    pairing: Pairing = {}
    for group, rate in zip(groups, rates, strict=True):
        same = [
            it for it in known if len(it.params) == len(group["params"]) and all(map(fits, group["params"], it.params))
        ]
        if len(same) > 1:
            same = [it for it in same if math.isclose(it.lr * max(rates), rate * highest, rel_tol=1e-4)]
        if len(same) != 1:
            return None
        pairing |= dict(zip(group["params"], same[0].params, strict=True))
    return pairing if len({param.name for param in pairing.values()}) == len(pairing) else None


def _gathered(saved: Mapping[str, Any], location: str, target: Target) -> dict[str, Entry]:
    """From `gather_full_optim_state_dict`, which numbers the parameters wrapper by wrapper."""
    moments = [own for state in saved["state"].values() if len(own := _tensors(state)) > 1 and own[0].any()]
    if moments and all(it.equal(own[0]) for own in moments for it in own):
        raise Refusal(
            f"each parameter's moments in {location} are all the same: on CPU ranks, fairscale's "
            "gather_full_optim_state_dict overwrites one with the next.",
            _SAVE_SHARDS,
        )
    wrapper_of = saved["param_id_map"]
    wrappers = [list(numbers) for _, numbers in itertools.groupby(sorted(wrapper_of), wrapper_of.get)]
    found = positions.in_wrappers(wrappers, target.model, target.params, _by_shape(saved, target))
    if len(found) != 1 or saved.get("uncollected_local_ids"):
        ways = "several ways" if found else "no way"
        raise Refusal(
            f"the {len(wrappers)} wrapped units of {location} fit the model's modules in {ways}.",
            f"Use the model that wrote it. Or: {_SAVE_SHARDS}",
        )

    def of_first_rank(value: Any) -> Any:  # it lists each rank's copy of a scalar
        return value[0] if isinstance(value, list) and value and isinstance(value[0], Tensor) else value

    states = {number: {key: of_first_rank(it) for key, it in state.items()} for number, state in saved["state"].items()}
    return {param.name: Entry(states.get(number, {}), saved["param_groups"][0]) for number, param in found[0].items()}


@dataclass(frozen=True, eq=False)
class _Backing:
    """One of the tensors that fairscale gave the optimizer: a flat parameter, or a parameter that is not flattened."""

    params: list[ParamInfo]
    counts: list[int]  # the elements of each rank's shard, without its padding
    size: int  # with it
    order: tuple[int, int]  # in `model.parameters()`

    @property
    def name(self) -> str:
        return self.params[0].name

    @property
    def trainable(self) -> bool:
        return any(param.trainable for param in self.params)


def _backings(metadata: list[Any], location: str, target: Target) -> list[_Backing]:
    units = metadata[0]["param_metadata"]
    prefixes = [unit["fsdp_path"] + "." if unit["fsdp_path"] else "" for unit in units]
    names = [
        prefix + name
        for prefix, unit in zip(prefixes, units, strict=True)
        for it in unit["params"].values()
        for name in it["names"]
    ]
    params = dict(zip(names, _params_called(names, location, target), strict=True))
    modules = {path: place for place, (path, _) in enumerate(target.model.named_modules(remove_duplicate=False))}
    found = []
    for index, (prefix, unit) in enumerate(zip(prefixes, units, strict=True)):
        for key, held in unit["params"].items():
            own = [params[prefix + name] for name in held["names"]]
            paddings = [it["param_metadata"][index]["params"][key]["padding"] for it in metadata]
            total = sum(param.shape.numel() for param in own)
            size, rest = divmod(total + sum(paddings), len(metadata))
            if rest or list(held["numels"]) != [param.shape.numel() for param in own]:
                raise _incomplete(location)
            is_flat = key.startswith("flat_param")
            depth = held["names"][0].count(".") + 1 if is_flat else 1
            module = ".".join(own[0].name.split(".")[:-depth])
            found.append(_Backing(own, [size - it for it in paddings], size, (modules.get(module, 0), own[0].index)))
    return sorted(found, key=lambda it: it.order)


def _shards(ranks: list[Mapping[str, Any]], metadata: list[Any], location: str, target: Target) -> dict[str, Entry]:
    """Each rank's `optimizer.state_dict()`, in rank order."""
    if len(ranks) != len(metadata):
        raise _incomplete(location)
    first, backings = ranks[0], _backings(metadata, location, target)
    groups = _groups_of(first, location)
    sizes = {it.numel() for state in first["state"].values() for it in _tensors(state)}
    if sizes and max(sizes) not in {it.size for it in backings}:  # with a rank missing, each would have held more
        raise _incomplete(location)

    def fits(number: Any, backing: Any) -> bool:
        own = _tensors(first["state"].get(number))
        return not own or any(it.numel() == backing.size for it in own)

    of_param = {backing.name: backing for backing in backings if len(backing.params) == 1}
    groupings = [
        [KnownGroup([of_param[p.name] for p in it.params if p.name in of_param], it.lr) for it in some]
        for some in target.groupings
    ]
    pairing: Any = _by_place(first, backings, fits, location, Target(target.model, [], groupings, True))
    entries = {}
    for number, backing in pairing.items():
        states = [rank["state"].get(number, {}) for rank in ranks]
        if any(state.keys() != states[0].keys() for state in states):
            raise _incomplete(location)
        joined = {key: _joined([state[key] for state in states], backing, location) for key in states[0]}
        position = 0
        for param in backing.params:
            own = {key: it.shifted(position) if isinstance(it, Pieces) else it for key, it in joined.items()}
            entries[param.name], position = Entry(own, groups[number]), position + param.shape.numel()
    return entries


def _joined(values: list[Any], backing: _Backing, location: str) -> Any:
    """All ranks' values of one key: the pieces of a flat tensor, or copies of a scalar."""
    if not (isinstance(values[0], Tensor) and values[0].dim()):
        return values[0]
    if any(shard.numel() != backing.size for shard in values):
        raise Refusal(
            f"some state in {location} was computed from a flat shard as a whole, and so fits no parameter.",
            "Leave out init.optimizer_state.",
        )
    starts = itertools.accumulate(backing.counts, initial=0)
    return Pieces([(at, it.reshape(-1)[:count]) for at, it, count in zip(starts, values, backing.counts, strict=False)])


def _incomplete(location: str) -> Refusal:
    return Refusal(
        f"{location} does not hold the optimizer state and metadata of every rank of a fairscale run of this model.",
        "Name the folder or the pattern of all its files.",
    )
