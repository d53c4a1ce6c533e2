"""The torchmetrics objects that a task holds, made to see what they would see in one process.

Their own syncing counts padding, and fails on a rank that has had no samples. So it is switched off for a validation,
and the ranks' states are joined here.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.compat import torchmetrics_names as names
from harness.compat.torch_names import module_slots, tree_map_only
from harness.distributed.world import World
from harness.engines.plain_state import is_users_class
from harness.errors import listing


class Holders(NamedTuple):
    """A task, with the metric objects that it may use besides its own. It stands in for the task in this file."""

    task: Any
    others: dict[str, Any]


def beside(task: Any, model: nn.Module) -> dict[str, Any]:
    """The metric objects of the model, and among the global variables of the file that defines the task."""
    if not names.is_imported():
        return {}
    file = sys.modules[type(task).__module__] if is_users_class(type(task)) else None
    found = {name: it for name, it in getattr(file, "__dict__", {}).items() if names.is_metric(it)}
    for path, module in model.named_modules():
        if names.is_metric(module) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = module
    return found


def find(holder: Any, path: str = "", depth: int = 4) -> dict[str, Any]:
    """The Metrics and MetricCollections in an object's attributes, and in the modules, lists and helpers there."""
    if isinstance(holder, Holders):
        own = find(holder.task)
        return {name: it for name, it in holder.others.items() if all(it is not mine for mine in own.values())} | own
    if names.is_metric(holder):
        return {path: holder}
    children: dict[Any, Any] = {}
    if isinstance(holder, list | tuple | dict):
        children = holder if isinstance(holder, dict) else dict(enumerate(holder))
    elif not path or _is_searched(holder):
        children = {key: it for key, it in getattr(holder, "__dict__", {}).items() if key != "_modules"}
        children |= module_slots(holder) if isinstance(holder, nn.Module) else {}
    found: dict[int, tuple[str, Any]] = {}
    for key, child in children.items() if depth and names.is_imported() else ():
        if isinstance(child, list | tuple | dict) or _is_searched(child):
            for name, metric in find(child, f"{path}.{key}" if path else str(key), depth - 1).items():
                found.setdefault(id(metric), (name, metric))
    return dict(found.values())


def _is_searched(value: Any) -> bool:
    return isinstance(value, nn.Module | SimpleNamespace) or is_users_class(type(value))


def directions(task: Any) -> dict[str, bool]:
    """Whether higher is better, by the names under which the task's metric objects are reported."""
    found: dict[str, bool] = {}
    for path, metric in find(task).items():
        named = {_reported_name(path): metric} if hasattr(metric, "update_count") else dict(metric.items())
        found |= {name: it.higher_is_better for name, it in named.items() if it.higher_is_better is not None}
    return found


@contextmanager
def undone(task: Any) -> Iterator[None]:
    """Undo the block's updates, as those of a padding batch."""
    saved = {name: (metric.update_count, _copied_state(metric)) for name, metric in _members(task).items()}
    try:
        yield
    finally:
        for name, metric in _members(task).items():
            _put_back(metric, *saved[name]) if name in saved else metric.reset()


class MetricObjects:
    """The metric objects during one validation. Entering resets them."""

    def __init__(self, task: Any, world: World) -> None:
        self._task, self._world = task, world
        self._syncing: dict[str, tuple[bool, bool]] = {}
        self._marks: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)  # of each state that is a list

    def __enter__(self) -> "MetricObjects":
        members = _members(self._task)
        in_use = {name: it for name, it in members.items() if it.update_count and not names.is_computed(it)}
        self._in_training = {name: (it.update_count, _copied_state(it)) for name, it in in_use.items()}
        self._stop_syncing()
        for metric in members.values():
            metric.reset()
        return self

    def __exit__(self, *_: Any) -> None:
        """One that training was filling gets its state back. Others keep their result, for a callback to read."""
        for name, metric in _members(self._task).items():
            if name in self._syncing:
                names.set_syncing(metric, *self._syncing[name])
            if name in self._in_training:
                _put_back(metric, *self._in_training[name])

    def note_batch(self, first_index: int) -> None:
        """Call after each batch that is not padding, so that lists can be put in the dataset's order."""
        for name, metric in _members(self._task).items():
            for key, value in _state(metric).items():
                if isinstance(value, list):
                    self._marks[name, key].append((first_index, len(value)))

    def join_ranks(self) -> None:
        """Collective. Give every rank the states that one process would have."""
        self._stop_syncing()
        members = _members(self._task)
        if self._world.size == 1 or not any(self._world.poll("join the metrics", bool(members), usual=False)):
            return
        own = {
            name: (metric.update_count, {key: self._sent(name, key, it) for key, it in _state(metric).items()})
            for name, metric in members.items()
            if metric.update_count
        }
        ranks = self._world.gather_over_data(tree_map_only(Tensor, Tensor.cpu, own))
        for name, metric in members.items():
            if shares := [rank[name] for rank in ranks if name in rank]:
                for key in names.reductions(metric):
                    joined = _joined(metric, key, [state[key] for _, state in shares])
                    setattr(metric, key, tree_map_only(Tensor, methodcaller("to", metric.device), joined))
                names.set_update_count(metric, sum(count for count, _ in shares))

    def unreported(self, notes: list[str]) -> dict[str, float]:
        """The results of those that were updated, and that the task has not computed itself."""
        results: dict[str, Any] = {}
        for path, metric in find(self._task).items():
            members = names.members(metric).values()
            if any(it.update_count for it in members) and not any(map(names.is_computed, members)):
                result, name = metric.compute(), _reported_name(path)
                prefix = f"{name}/" if hasattr(metric, "update_count") else ""
                results |= (
                    {prefix + key: it for key, it in result.items()} if isinstance(result, dict) else {name: result}
                )
        numbers = {name: float(it) for name, it in results.items() if isinstance(it, Tensor) and it.numel() == 1}
        if others := [name for name in results if name not in numbers]:
            notes.append(
                f"the metric object {listing(others, 3)} is NOT reported, as its result is not one number. Compute "
                "it in the task's summarize; if it is your own, give each of its states a dist_reduce_fx"
            )
        return numbers

    def _stop_syncing(self) -> None:
        for name, metric in _members(self._task).items():
            self._syncing.setdefault(name, (metric.sync_on_compute, metric.dist_sync_on_step))
            names.set_syncing(metric, on_compute=False, on_step=False)

    def _sent(self, name: str, key: str, value: Any) -> Any:
        """A list is sent as each batch's items, with the batch's place in the dataset."""
        marks = self._marks[name, key]
        starts = [0, *(length for _, length in marks)]
        if isinstance(value, list):
            return [(index, value[start:stop]) for (index, stop), start in zip(marks, starts, strict=False)]
        return value


def _joined(metric: Any, key: str, values: list[Any]) -> Any:
    reduction = names.reductions(metric)[key]
    if isinstance(values[0], list):
        batches = sorted((batch for value in values for batch in value), key=lambda batch: batch[0])
        return [item for _, items in batches for item in items]
    kind = getattr(reduction, "__name__", "")
    if len(values) == 1 or kind == "dim_zero_cat":
        return values[0] if len(values) == 1 else reduction(values)
    stacked = torch.stack(torch.broadcast_tensors(*values))
    if kind == "dim_zero_sum":  # each rank has started from the default
        return reduction(stacked) - (len(values) - 1) * names.defaults(metric)[key].cpu()
    return stacked if reduction is None else reduction(stacked)


def _members(task: Any) -> dict[str, Any]:
    return {f"{path}/{name}": it for path, metric in find(task).items() for name, it in names.members(metric).items()}


def _state(metric: Any) -> dict[str, Any]:
    return {key: getattr(metric, key) for key in names.reductions(metric)}


def _copied_state(metric: Any) -> dict[str, Any]:
    return {key: list(it) if isinstance(it, list) else it.clone() for key, it in _state(metric).items()}


def _put_back(metric: Any, count: int, state: dict[str, Any]) -> None:
    for key, value in state.items():
        setattr(metric, key, value)
    names.set_update_count(metric, count)


def _reported_name(path: str) -> str:
    last = path.rpartition(".")[2]
    return path if last.isdigit() else last.lstrip("_")
