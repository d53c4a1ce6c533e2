"""Writes the optimizers' state to a checkpoint, and reads it back on any engine and rank count.

During a run, a parameter's state is either sharded like the parameter, or lies whole on one rank, the parameter's
*owner*. In both cases the checkpoint stores the state by the parameter's name and in the parameter's full shape.

A *table* is an optimizer's `state` dict. An optimizer that wraps others, as Lookahead does, may have several tables. A
table's `path` is the dotted path of the attribute that holds the wrapped optimizer, or "" for the outermost optimizer.
Each key of a parameter's entry in a table is stored in one of these formats:

- "elements": a tensor of the parameter's shape, such as `exp_avg`. Each rank reads only its own region.
- "Tensor", "bool", "int" or "float": any other tensor, or a Python number. One rank writes all of it.
- "object": anything else. All such values of one parameter are packed and encoded together.

The *common state* is the state that belongs to no single parameter. It is stored under `optimizer.common`; see
`common_state`.
"""

import functools
import hashlib
import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.format import objects
from harness.checkpoint.format.dcp import DcpFolder, SaveItem
from harness.checkpoint.state_registry import SavedState, State
from harness.compat.torch_names import tree_leaves
from harness.distributed.world import World
from harness.engines.boxes import Region
from harness.engines.shards import Shard
from harness.errors import Refusal
from harness.optim import common_state
from harness.optim.local import LocalOptimizer

_COMMON = "optimizer.common"
_WHOLE_ENTRY = "__entry__"  # the key under which a parameter's state is saved if that state is not a dict
Formats = dict[str, str]  # the format in which each key of a table's entries is stored
# A survey describes what one rank has in a table. Each tuple has a key, the format that fits the key's value, and
# whether that value is on the CPU while its parameter is not. For plain Adam on a GPU, the tuples include
# `("exp_avg", "elements", False)` and `("step", "Tensor", True)`. A key appears more than once if the format or the
# device differs between parameters.
Survey = set[tuple[str, str, bool]]


def collect(optimizers: list[LocalOptimizer], placement: str, world: World) -> State:
    """Collective. Return what this rank saves of the state of `optimizers`.

    Args:
        optimizers: The run's optimizers.
        placement: A fingerprint of how the state is divided among the ranks, which is stored so that `load` can tell
            whether the division has changed.
        world: The ranks, which must agree on the format of each key.
    """
    common = objects.encode([optimizer.common.capture() for optimizer in optimizers])
    surveys = {
        (number, path): _survey(optimizer, path)
        for number, optimizer in enumerate(optimizers)
        for path in optimizer.common.tables
    }
    digests, surveys_by_rank = zip(*world.gather((hashlib.sha256(common).digest(), surveys)), strict=True)
    infos: list[dict[str, Any]] = [{"class": optimizer.name, "state": {}, "on_host": {}} for optimizer in optimizers]
    items: list[SaveItem] = []
    for number, path in surveys:
        combined = set().union(*(of_rank[number, path] for of_rank in surveys_by_rank))
        formats = infos[number]["state"][path] = _formats(combined)
        infos[number]["on_host"][path] = sorted({key for key, _, on_host in combined if on_host})
        items += _save_items(optimizers[number], path, formats)
    # Rank 0 writes its common state. On a sharded engine, so does each rank whose common state differs from rank 0's.
    writers = [0] + [rank for rank, digest in enumerate(digests) if optimizers[0].is_sharded and digest != digests[0]]
    if world.rank in writers:
        items.append(SaveItem.of_bytes(f"{_COMMON}.{world.rank}", common))
    info = {"class": _class_names(optimizers), "state": infos[0]["state"].get("", {}), "optimizers": infos}
    return State(items, info | {"writers": writers, "placement": placement})


def require_savable(optimizer: LocalOptimizer) -> None:
    """Raise a `Refusal` if `optimizer` has per-parameter state that a checkpoint cannot hold."""
    for path in optimizer.common.tables:
        for _ in _save_items(optimizer, path, _formats(_survey(optimizer, path))):
            pass


def load(optimizers: list[LocalOptimizer], saved: SavedState, placement: str, world: World) -> None:
    """Replace all state of `optimizers` with that in `saved`. `placement` and `world` are as for `collect`.

    Raises:
        Refusal: A parameter was saved with another class of optimizer, the state is not plain data, or the common
            state differs between ranks and the placement has changed.
    """
    infos = saved.info["optimizers"]
    # `captures` has the common state of each saved optimizer. A checkpoint with no common state was written by a single
    # optimizer that had all parameters, and None stands for that optimizer.
    captures: list[Any] = [None]
    if f"{_COMMON}.0" in saved.tensors.shapes:
        captures = _read_common_state(saved, placement, world, optimizers[0].device)
    saved_names = [_parameter_names(capture) for capture in captures]
    # The sources of an optimizer are the saved optimizers that had any of its parameters.
    sources_of = {
        optimizer: [
            number
            for number, capture in enumerate(captures)
            if not capture or not saved_names[number].isdisjoint(optimizer.parameters)
        ]
        for optimizer in optimizers
    }
    if any(infos[number]["class"] != optimizer.name for optimizer in optimizers for number in sources_of[optimizer]):
        before, now = saved.info["class"], _class_names(optimizers)
        raise Refusal(
            f"the checkpoint holds the state of {before}, but this run uses {now}"
            f"{', on other parameters' if before == now else ''}.",
            "To take only its weights, use init.weights instead of resume.",
        )
    for optimizer, sources in sources_of.items():
        if sources and captures[sources[0]]:
            optimizer.common.restore(captures[sources[0]])
        known = {name for number in sources for name in saved_names[number]}
        for path, table in optimizer.common.tables.items():
            for name, parameter, state in _read_table(optimizer, path, saved, [infos[number] for number in sources]):
                if state:
                    table[parameter] = state.get(_WHOLE_ENTRY, state)
                elif name in known or not optimizer.reads_weights:
                    # The checkpoint has no state for this parameter, so any present state is dropped. One case does not
                    # reach this line: if no saved optimizer had the parameter, it keeps any state that this optimizer's
                    # constructor has made, such as Adagrad's `sum`.
                    table.pop(parameter, None)


def device_of(key: str, optimizer: LocalOptimizer) -> torch.device:
    """Return the device on which `optimizer` expects the tensor `key` of a parameter's state.

    torch keeps step counts on the CPU, unless a fused or capturable kernel reads them.
    """
    defaults = getattr(optimizer.inner, "defaults", {})
    on_host = key in ("step", "mu_product") and not (defaults.get("fused") or defaults.get("capturable"))
    return torch.device("cpu") if on_host else optimizer.device


def _class_names(optimizers: list[LocalOptimizer]) -> str:
    return " and ".join(dict.fromkeys(optimizer.name for optimizer in optimizers))


def _key_prefix(path: str, section: str) -> str:
    """Return the prefix of the checkpoint's keys for a table. The outermost optimizer's `path` is empty."""
    return f"optimizer.wrapped.{path}.{section}." if path else f"optimizer.{section}."


def _entries(optimizer: LocalOptimizer, path: str) -> Iterator[tuple[Shard, Tensor, bool, dict[Any, Any]]]:
    """Yield `(shard, parameter, is_owner, state)` for each non-empty parameter in this rank's table at `path`."""
    table = optimizer.common.tables[path]
    for shard, parameter, is_owner in optimizer.with_local_state():
        if parameter in table and parameter.numel():
            state = table[parameter]
            yield shard, parameter, is_owner, state if isinstance(state, dict) else {_WHOLE_ENTRY: state}


def _survey(optimizer: LocalOptimizer, path: str) -> Survey:
    """Return the `Survey` of this rank's table at `path`.

    The survey leaves out values of None, and keys that are not strings or that contain a dot. Such items are stored in
    the format "object".
    """
    found = set()
    for _, parameter, _, state in _entries(optimizer, path):
        for key, value in state.items():
            if value is None or not isinstance(key, str) or "." in key:
                continue
            if type(value) is Tensor and value.layout == torch.strided:
                form = "elements" if value.shape == parameter.shape and key != "step" else "Tensor"
                found.add((key, form, value.is_cpu and not parameter.is_cpu))
            else:
                found.add((key, type(value).__name__ if type(value) in (bool, int, float) else "object", False))
    return found


def _formats(survey: Survey) -> Formats:
    """Choose for each key the one format that can hold all its values."""
    formats: Formats = {}
    for key, form, _ in sorted(survey):
        if formats.setdefault(key, form) != form:
            formats[key] = "Tensor" if {formats[key], form} == {"elements", "Tensor"} else "object"
    return formats


def _save_items(optimizer: LocalOptimizer, path: str, formats: Formats) -> Iterator[SaveItem]:
    """Yield this rank's items of a table.

    A value that is not sharded is written by the parameter's owner, or else by the rank that saves the parameter's
    first element.
    """
    for shard, _, is_owner, state in _entries(optimizer, path):
        is_writer = is_owner or shard.owned_region.has_first_element
        others = {}
        for key, value in state.items():
            name = f"{_key_prefix(path, 'state')}{shard.name}.{key}"
            form = "object" if value is None else formats.get(key, "object")
            if form == "elements" and not is_owner:
                yield SaveItem.of_shard(name, shard, value.detach().contiguous())
                continue
            if optimizer.is_sharded and not is_owner:
                _require_only_scalars(optimizer, key, value)
            if form == "object":
                others[key] = value
            elif is_writer:
                yield SaveItem.whole(name, torch.as_tensor(value, dtype=torch.float64 if form == "float" else None))
        if others and is_writer:
            try:
                content = objects.encode(optimizer.common.packer.pack(others))
            except pickle.PickleError as error:
                raise Refusal(
                    f"the state that {optimizer.name} has for {shard.name} cannot be saved: {error}.",
                    f"Keep to {objects.SUPPORTED}.",
                ) from None
            yield SaveItem.of_bytes(_key_prefix(path, "objects") + shard.name, content)


def _require_only_scalars(optimizer: LocalOptimizer, key: Any, value: Any) -> None:
    """Refuse a `value` that holds a tensor of several elements, since a resume could not reshard that tensor."""
    if any(isinstance(leaf, Tensor) and leaf.numel() > 1 for leaf in tree_leaves(value)):
        raise Refusal(
            f"{optimizer.name} is declared elementwise, but its state {key} is neither a number nor one tensor of its "
            "parameter's shape.",
            "Declare the optimizer per_parameter instead.",
        )


def _read_object(stored: DcpFolder, key: str, device: torch.device) -> Any:
    try:
        return objects.decode(stored.read_bytes(key), device)
    except pickle.UnpicklingError as error:
        raise Refusal(f"the optimizer's saved state is not plain data: {error}.", "Use init.weights instead.") from None


def _read_common_state(saved: SavedState, placement: str, world: World, device: torch.device) -> list[Any]:
    """Return each saved optimizer's common state, merged over the ranks that saved it.

    If the ranks' states conflict, return this rank's own state. That is right only if `placement` is unchanged.
    """
    writers = saved.info["writers"]

    def read(rank: int) -> Any:
        return _read_object(saved.tensors, f"{_COMMON}.{rank}", device)

    try:
        return functools.reduce(common_state.merged, map(read, writers))
    except common_state.RankConflict:
        if saved.info["placement"] == placement:
            return read(world.rank if world.rank in writers else 0)
        raise Refusal(
            f"{saved.info['class']} kept tensors outside its `state` that differ from rank to rank, so they cannot be "
            "divided anew.",
            f"Resume on {saved.manifest['engine']} and {saved.manifest['world_size']} ranks, as before. To move a run, "
            "keep each parameter's tensors in state[parameter].",
        ) from None


def _parameter_names(capture: Any) -> set[str]:
    """Return the names of the parameters in the groups that a captured common state records."""
    return {name for group in capture["groups"][""] for name in group["names"]} if capture else set()


def _read_table(
    optimizer: LocalOptimizer, path: str, saved: SavedState, infos: list[dict[str, Any]]
) -> Iterator[tuple[str, Tensor, dict[Any, Any]]]:
    """Yield `(name, parameter, state)` for each parameter whose state belongs on this rank. The state may be empty.

    `infos` has the manifest's entries for the saved optimizers that had those parameters.
    """
    stored = saved.tensors
    formats = {key: form for info in infos for key, form in info["state"].get(path, {}).items()}
    on_host = {key for info in infos for key in info.get("on_host", {}).get(path, ())}
    is_fused = getattr(optimizer.inner, "defaults", {}).get("fused")
    keys_under = defaultdict(list)
    for name in stored.shapes:
        prefix, _, key = name.rpartition(".")
        keys_under[prefix].append(key)
    for shard, parameter, is_owner in optimizer.with_local_state():
        prefix = _key_prefix(path, "state") + shard.name
        state: dict[Any, Any] = {}
        for key in keys_under[prefix]:
            name = f"{prefix}.{key}"
            device = torch.device("cpu") if key in on_host and not is_fused else device_of(key, optimizer)
            if formats.get(key) == "elements" or (stored.shapes[name] == shard.shape and shard.shape.numel() > 1):
                state[key] = torch.empty(parameter.shape, dtype=stored.dtypes[name], device=device)
                stored.read_region(name, Region.whole(shard.shape) if is_owner else shard.region, state[key].view(-1))
            elif formats.get(key) in ("bool", "int", "float"):
                state[key] = stored.tensor(name).item()
            else:
                state[key] = stored.tensor(name).to(device)
                # Some checkpoints store a scalar parameter's state in the shape (1,). `checkpoint.migrate` marks those
                # checkpoints with `has_flat_scalars`.
                if saved.info.get("has_flat_scalars") and not shard.shape and state[key].numel() == 1:
                    state[key] = state[key].reshape(())
        if (name := _key_prefix(path, "objects") + shard.name) in stored.shapes:
            state |= optimizer.common.packer.unpack(_read_object(stored, name, optimizer.device))
        yield shard.name, parameter, state
