"""The optimizers' state in a checkpoint: by parameter name and in the parameters' true shapes, wherever it was held."""

import functools
import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import objects
from harness.checkpoint.dcp import DcpFolder, SaveItem
from harness.checkpoint.register import SavedState, State
from harness.compat.torch_names import tree_leaves
from harness.distributed.world import World
from harness.engines.boxes import Region
from harness.engines.shards import Shard
from harness.errors import Refusal
from harness.optim import common_state
from harness.optim.local import LocalOptimizer

_COMMON = "optimizer.common"
_WHOLE_ENTRY = "__entry__"  # the key under which a parameter's state is saved if it is not a dict
_NUMBERS = ("bool", "int", "float")
Kinds = dict[str, str]  # how each key of the parameters' state is stored: "elements", "Tensor", a number, or "object"


def collect(optimizers: list[LocalOptimizer], placement: str, world: World) -> State:
    """Collective. `placement` tells one way of dividing the state among the ranks from another."""
    common = objects.encode([optimizer.common.capture() for optimizer in optimizers])
    seen = {
        (number, path): _survey(it, table)
        for number, it in enumerate(optimizers)
        for path, table in it.common.tables.items()
    }
    digests, surveys = zip(*world.gather((hashlib.sha256(common).digest(), seen)), strict=True)
    described: list[dict[str, Any]] = [{"class": it.name, "state": {}, "on_host": {}} for it in optimizers]
    items: list[SaveItem] = []
    for number, path in seen:
        kinds, on_host = _agreed([survey[number, path] for survey in surveys])
        described[number]["state"][path], described[number]["on_host"][path] = kinds, on_host
        items += _items(optimizers[number], path, kinds)
    is_sharded = optimizers[0].is_sharded
    writers = [rank for rank, it in enumerate(digests) if not rank or (is_sharded and it != digests[0])]
    if world.rank in writers:
        items.append(_as_item(f"{_COMMON}.{world.rank}", common))
    info = {"class": _classes(optimizers), "state": described[0]["state"].get("", {}), "optimizers": described}
    return State(items, info | {"writers": writers, "placement": placement})


def require_savable(optimizer: LocalOptimizer) -> None:
    """Refuse state that a checkpoint could not hold."""
    for path, table in optimizer.common.tables.items():
        for _ in _items(optimizer, path, _agreed([_survey(optimizer, table)])[0]):
            pass


def load(optimizers: list[LocalOptimizer], saved: SavedState, placement: str, world: World) -> None:
    """Replace all state with the checkpoint's."""
    info, stored = saved.info, saved.tensors
    described = info.get("optimizers") or [{"class": info["class"], "state": {"": info["state"]}}]
    captures: list[Any] = (
        _common_state(saved, placement, world, optimizers[0].device) if "optimizers" in info else [None]
    )
    keys: dict[str, list[str]] = {}
    for name in stored.shapes:
        stem, _, key = name.rpartition(".")
        keys.setdefault(stem, []).append(key)
    pairs = [(optimizer, _sources(optimizer, captures)) for optimizer in optimizers]
    if any(described[number]["class"] != optimizer.name for optimizer, sources in pairs for number in sources):
        raise Refusal(
            f"the checkpoint holds the state of {info['class']}, but this run uses {_classes(optimizers)}"
            f"{', on other parameters' if info['class'] == _classes(optimizers) else ''}.",
            "To take only its weights, use init.weights instead of resume.",
        )
    for optimizer, sources in pairs:
        if sources and captures[sources[0]]:
            optimizer.common.restore(captures[sources[0]])
        known = {name for number in sources for name in _names_in(captures[number])}
        for path, table in optimizer.common.tables.items():
            reader = _Reader(optimizer, stored, path, [described[it] for it in sources], saved.manifest, keys)
            for shard, parameter, is_owner in optimizer.held():
                if state := reader.state_of(shard, parameter, is_owner):
                    table[parameter] = state.get(_WHOLE_ENTRY, state)
                elif shard.name in known or optimizer.is_extensible:  # otherwise its constructor has made some
                    table.pop(parameter, None)


def device_of(key: str, optimizer: LocalOptimizer) -> torch.device:
    """Where a tensor of the state belongs. torch keeps step counts on the CPU, unless a kernel reads them."""
    defaults = getattr(optimizer.inner, "defaults", {})
    on_host = key in ("step", "mu_product") and not (defaults.get("fused") or defaults.get("capturable"))
    return torch.device("cpu") if on_host else optimizer.device


def _classes(optimizers: list[LocalOptimizer]) -> str:
    return " and ".join(dict.fromkeys(optimizer.name for optimizer in optimizers))


def _prefix(path: str, what: str) -> str:
    return f"optimizer.{what}." if not path else f"optimizer.wrapped.{path}.{what}."


def _entries(optimizer: LocalOptimizer, table: dict[Any, Any]) -> Iterator[tuple[Shard, Tensor, bool, dict[Any, Any]]]:
    for shard, parameter, is_owner in optimizer.held():
        if parameter in table and parameter.numel():
            state = table[parameter]
            yield shard, parameter, is_owner, state if isinstance(state, dict) else {_WHOLE_ENTRY: state}


def _survey(optimizer: LocalOptimizer, table: dict[Any, Any]) -> set[tuple[str, str, bool]]:
    """Each key of the parameters' state, with the kinds of value that it has here, and whether they are on the CPU."""
    found = set()
    for _, parameter, _, state in _entries(optimizer, table):
        for key, value in ((key, it) for key, it in state.items() if isinstance(key, str) and "." not in key):
            if type(value) is Tensor and value.layout == torch.strided:
                kind = "elements" if value.shape == parameter.shape and key != "step" else "Tensor"
                found.add((key, kind, value.is_cpu and not parameter.is_cpu))
            elif value is not None:
                found.add((key, type(value).__name__ if type(value) in (bool, int, float) else "object", False))
    return found


def _agreed(surveys: list[set[tuple[str, str, bool]]]) -> tuple[Kinds, list[str]]:
    kinds: Kinds = {}
    for key, kind, _ in sorted(everything := set().union(*surveys)):
        pair = {kinds.get(key, kind), kind}
        kinds[key] = kind if len(pair) == 1 else "Tensor" if pair == {"elements", "Tensor"} else "object"
    return kinds, sorted({key for key, _, on_host in everything if on_host})


def _items(optimizer: LocalOptimizer, path: str, kinds: Kinds) -> Iterator[SaveItem]:
    for shard, _, is_owner, state in _entries(optimizer, optimizer.common.tables[path]):
        owns_first_element = is_owner or shard.owned_region.has_first_element
        rest = {}
        for key, value in state.items():
            name, kind = f"{_prefix(path, 'state')}{shard.name}.{key}", "object" if value is None else kinds.get(key)
            if kind == "elements" and not is_owner:
                yield SaveItem.of_shard(name, shard, value.detach().contiguous())
                continue
            if optimizer.is_sharded and not is_owner:
                _require_no_piece(optimizer, key, value)
            if kind in (None, "object"):
                rest[key] = value
            elif owns_first_element:
                yield SaveItem.whole(name, torch.as_tensor(value, dtype=torch.float64 if kind == "float" else None))
        if rest and owns_first_element:
            try:
                content = objects.encode(optimizer.common.packer.pack(rest))
            except pickle.PickleError as error:
                raise Refusal(
                    f"the state that {optimizer.name} has for {shard.name} cannot be saved: {error}.",
                    f"Keep to {objects.SUPPORTED}.",
                ) from None
            yield _as_item(_prefix(path, "objects") + shard.name, content)


def _require_no_piece(optimizer: LocalOptimizer, key: Any, value: Any) -> None:
    if any(isinstance(it, Tensor) and it.numel() > 1 for it in tree_leaves(value)):
        raise Refusal(
            f"{optimizer.name} is declared elementwise, but its state {key} is neither a number nor one tensor of its "
            "parameter's shape.",
            "Declare it per_parameter instead.",
        )


def _as_item(key: str, content: bytes) -> SaveItem:
    return SaveItem.whole(key, torch.frombuffer(bytearray(content), dtype=torch.uint8))


def _decoded(stored: DcpFolder, key: str, device: torch.device) -> Any:
    try:
        return objects.decode(stored.tensor(key).numpy().tobytes(), device)
    except pickle.UnpicklingError as error:
        raise Refusal(f"the optimizer's saved state is not plain data: {error}.", "Use init.weights instead.") from None


def _common_state(saved: SavedState, placement: str, world: World, device: torch.device) -> list[Any]:
    writers = saved.info["writers"]
    try:
        return functools.reduce(
            common_state.merged, (_decoded(saved.tensors, f"{_COMMON}.{it}", device) for it in writers)
        )
    except common_state.Conflict:
        if saved.info["placement"] == placement:
            return _decoded(saved.tensors, f"{_COMMON}.{world.rank if world.rank in writers else 0}", device)
        raise Refusal(
            f"{saved.info['class']} kept tensors outside its `state` that differ from rank to rank, so they cannot be "
            "divided anew.",
            f"Resume on {saved.manifest['engine']} and {saved.manifest['world_size']} ranks, as before. To move a run, "
            "keep each parameter's tensors in state[parameter].",
        ) from None


def _names_in(capture: Any) -> set[str]:
    return {name for group in capture["groups"][""] for name in group["names"]} if capture else set()


def _sources(optimizer: LocalOptimizer, captures: list[Any]) -> list[int]:
    """The saved optimizers that had any of this one's parameters. The first release had one, which had them all."""
    return [
        number for number, it in enumerate(captures) if not it or not _names_in(it).isdisjoint(optimizer.parameters)
    ]


class _Reader:
    """Reads one table of state, a parameter at a time."""

    def __init__(
        self,
        optimizer: LocalOptimizer,
        stored: DcpFolder,
        path: str,
        described: list[dict[str, Any]],
        manifest: dict[str, Any],
        keys: dict[str, list[str]],
    ) -> None:
        self._optimizer, self._stored, self._path, self._keys = optimizer, stored, path, keys
        self._kinds = {key: kind for it in described for key, kind in it["state"].get(path, {}).items()}
        self._on_host = {key for it in described for key in it.get("on_host", {}).get(path, ())}
        self._is_first_release = "optimizers" not in manifest["optimizer"]

    def state_of(self, shard: Shard, parameter: Tensor, is_owner: bool) -> dict[Any, Any]:
        optimizer, stored, start = self._optimizer, self._stored, _prefix(self._path, "state") + shard.name
        state: dict[Any, Any] = {}
        for key in self._keys.get(start, []):
            name, kind = f"{start}.{key}", self._kinds.get(key, "Tensor")
            if kind == "elements" or (stored.shapes[name] == shard.shape and shard.shape.numel() > 1):
                state[key] = torch.empty(parameter.shape, dtype=stored.dtypes[name], device=self._device_of(key))
                stored.read_region(name, Region.whole(shard.shape) if is_owner else shard.region, state[key].view(-1))
            elif kind in _NUMBERS:
                state[key] = stored.tensor(name).item()
            else:
                state[key] = stored.tensor(name).to(self._device_of(key))
                if self._is_first_release and not shard.shape and state[key].numel() == 1:
                    state[key] = state[key].reshape(())  # it gave a scalar parameter one dimension
        if (name := _prefix(self._path, "objects") + shard.name) in stored.shapes:
            state |= optimizer.common.packer.unpack(_decoded(stored, name, optimizer.device))
        return state

    def _device_of(self, key: str) -> torch.device:
        is_fused = getattr(self._optimizer.inner, "defaults", {}).get("fused")
        return torch.device("cpu") if key in self._on_host and not is_fused else device_of(key, self._optimizer)
