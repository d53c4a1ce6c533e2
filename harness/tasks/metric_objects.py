"""Makes a task's torchmetrics objects compute what they would compute in a single process.

torchmetrics' own synchronisation fails on a rank that has had no samples. It also counts *padding batches*: the dummy
batches that a rank runs when it has no samples left. That synchronisation is therefore switched off during a
validation, and `MetricObjects` merges the ranks' states instead.

A *metric object* is a `Metric` or a `MetricCollection`. Its *members* are the `Metric`s in it, which hold the state.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.compat import torchmetrics_names as names
from harness.compat.torch_names import module_slots, tree_map_only
from harness.distributed.world import World
from harness.engines.plain_state import is_user_class
from harness.errors import Refusal, listing


class MetricSources(NamedTuple):
    """The places where a task's metric objects are found.

    Attributes:
        task: The task. Its attributes are searched anew each time, since it may create metric objects at any point.
        external: The metric objects of the model and of the task's file, by name, as `find_external` returns them.
    """

    task: Any
    external: dict[str, Any]

    def find(self) -> dict[str, Any]:
        """Return all metric objects by their dotted paths.

        If the task holds an object that is also in `external`, the object is listed once, under its path in the task.
        """
        held = find_in(self.task)
        held_ids = set(map(id, held.values()))  # `==` on a Metric builds another Metric
        return {path: metric for path, metric in self.external.items() if id(metric) not in held_ids} | held

    def members(self) -> dict[str, Any]:
        """Return the members of all metric objects, under unique names."""
        return {
            f"{path}/{name}": member
            for path, metric in self.find().items()
            for name, member in names.members(metric).items()
        }

    def directions(self) -> dict[str, bool]:
        """Return the `higher_is_better` flag of each metric that sets one, keyed by the metric's logged name."""
        reported: dict[str, Any] = {}
        for path, metric in self.find().items():
            reported.update(metric.items() if _is_collection(metric) else {_reported_name(path): metric})
        flags = {name: metric.higher_is_better for name, metric in reported.items()}
        return {name: flag for name, flag in flags.items() if flag is not None}


def find_external(task: Any, model: nn.Module) -> dict[str, Any]:
    """Return the metric objects in `model`, and in the global variables of the user's file that defines `task`."""
    variables = vars(sys.modules[type(task).__module__]) if is_user_class(type(task)) else {}
    found = {name: value for name, value in variables.items() if names.is_metric(value)}
    for path, module in model.named_modules():
        if names.is_metric(module) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = module
    return found


def find_in(holder: Any, path: str = "", depth: int = 4) -> dict[str, Any]:
    """Return the metric objects in the attributes of `holder`, each under the first dotted path that leads to it.

    The search goes `depth` levels deep, through lists, dicts, modules and objects of the user's classes. `path` is the
    path of the holder itself.
    """
    if names.is_metric(holder):
        return {path: holder}
    if not (depth and names.is_imported()):
        return {}
    if isinstance(holder, dict):
        children = holder
    elif isinstance(holder, list | tuple):
        children = dict(enumerate(holder))
    else:
        children = {key: value for key, value in getattr(holder, "__dict__", {}).items() if key != "_modules"}
        if isinstance(holder, nn.Module):
            children |= module_slots(holder)
    by_id: dict[int, tuple[str, Any]] = {}
    for key, child in children.items():
        if isinstance(child, list | tuple | dict | nn.Module | SimpleNamespace) or is_user_class(type(child)):
            for name, metric in find_in(child, f"{path}.{key}" if path else str(key), depth - 1).items():
                by_id.setdefault(id(metric), (name, metric))
    return dict(by_id.values())


@contextmanager
def discarding_updates(sources: MetricSources) -> Iterator[None]:
    """Discard the updates that the block makes to the metric objects of `sources`, as for a padding batch."""
    snapshots = {name: _snapshot(metric) for name, metric in sources.members().items()}
    try:
        yield
    finally:
        for name, metric in sources.members().items():
            if name in snapshots:
                _restore(metric, *snapshots[name])
            else:
                metric.reset()  # the block created this member


class MetricObjects(ExitStack):
    """A context manager that manages the metric objects of `sources` during one validation on the ranks of `world`.

    On entry, the objects are reset and their own synchronisation is switched off. An object that training has been
    updating gets its earlier state back on exit. The other objects keep the validation's state, for a callback to read.
    """

    def __init__(self, sources: MetricSources, world: World) -> None:
        super().__init__()
        self._sources, self._world = sources, world
        # Some states are lists, to which each batch appends. For each such state, keyed by the member's name and the
        # state's name, this holds a pair per batch: the batch's first dataset index, and the list's length afterwards.
        # For example, [(0, 1), (16, 2)] says that the batches at the indices 0 and 16 each appended one item.
        self._batch_ends: dict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)

    def __enter__(self) -> "MetricObjects":
        members = self._sources.members().values()
        for metric in members:
            if metric.update_count and not names.is_computed(metric):
                self.callback(_restore, metric, *_snapshot(metric))
        self._disable_syncing()
        for metric in members:  # only after all snapshots, since resetting a wrapper also resets the members inside it
            metric.reset()
        return self

    def record_batch(self, first_index: int) -> None:
        """Record that the batch which starts at the dataset index `first_index` is done.

        With these records, `merge_ranks` can put the items of list states in the dataset's order. Do not call this for
        a padding batch.
        """
        for name, metric in self._sources.members().items():
            for key, value in _state(metric).items():
                if isinstance(value, list):
                    self._batch_ends[name, key].append((first_index, len(value)))

    def merge_ranks(self) -> None:
        """Collective. Merge the ranks' states, so that every rank has the states that a single process would have."""
        self._disable_syncing()  # the task may have created more objects during the validation
        members = self._sources.members()
        if self._world.size == 1 or not any(self._world.negotiate("join the metrics", bool(members), usual=False)):
            return
        local = {
            name: (metric.update_count, self._state_by_batch(name, metric))
            for name, metric in members.items()
            if metric.update_count
        }
        ranks = self._world.gather_over_data(tree_map_only(Tensor, Tensor.cpu, local))
        for name, metric in members.items():
            if updates := [rank[name] for rank in ranks if name in rank]:
                counts, states = zip(*updates, strict=True)
                merged = {key: _merge(metric, key, [state[key] for state in states]) for key in states[0]}
                _restore(metric, sum(counts), tree_map_only(Tensor, methodcaller("to", metric.device), merged))

    def compute_unreported(self, notes: list[str]) -> dict[str, float]:
        """Return the results of the metric objects that were updated, and that the task has not computed itself.

        A result that is not a single number is left out, and a note for the user is appended to `notes`. Raises
        `Refusal` if two results have the same name.
        """
        results: dict[str, Any] = {}
        for path, metric in self._sources.find().items():
            members = names.members(metric).values()
            if any(member.update_count for member in members) and not any(map(names.is_computed, members)):
                result, name = metric.compute(), _reported_name(path)
                if not isinstance(result, dict):
                    result = {name: result}
                elif not (_is_collection(metric) or name in result):  # so that `map` is not logged as `map/map`
                    result = {f"{name}/{key}": value for key, value in result.items()}
                if taken := sorted(results.keys() & result.keys()):
                    cure = "Rename one of them, or give each MetricCollection a prefix."
                    raise Refusal(f"{path} and another metric object would both be logged as {taken[0]}.", cure)
                results |= result
        scalars = {
            name: float(value) for name, value in results.items() if torch.is_tensor(value) and value.numel() == 1
        }
        if others := [name for name in results if name not in scalars]:
            notes.append(
                f"the metric object {listing(others, 3)} is not logged, as its result is not one number. To log it, "
                "compute numbers from it in the task's summarize"
            )
        return scalars

    def _disable_syncing(self) -> None:
        """Switch off every member's own synchronisation until the context exits."""
        for metric in self._sources.members().values():
            self.callback(names.set_syncing, metric, metric.sync_on_compute, metric.dist_sync_on_step)
            names.set_syncing(metric, on_compute=False, on_step=False)

    def _state_by_batch(self, name: str, metric: Any) -> dict[str, Any]:
        """Return a member's state, with each list split by batch into pairs: (first dataset index, items)."""
        state = _state(metric)
        for key, value in state.items():
            if isinstance(value, list):
                state[key], start = [], 0
                for first_index, end in self._batch_ends[name, key]:
                    state[key].append((first_index, value[start:end]))
                    start = end
        return state


def _merge(metric: Any, key: str, values: list[Any]) -> Any:
    """Merge the ranks' `values` of the state `key`: lists in the dataset's order, and tensors by their reduction."""
    if isinstance(values[0], list):
        batches = sorted((batch for value in values for batch in value), key=lambda batch: batch[0])
        return [item for _, items in batches for item in items]
    if len(values) == 1:
        return values[0]
    reduction = names.reductions(metric)[key]
    kind = getattr(reduction, "__name__", "")
    if kind == "dim_zero_cat":
        return reduction(values)
    stacked = torch.stack(torch.broadcast_tensors(*values))
    if kind == "dim_zero_sum":  # every rank started from the default value, which must count only once
        return reduction(stacked) - (len(values) - 1) * names.defaults(metric)[key].cpu()
    return stacked if reduction is None else reduction(stacked)


def _is_collection(metric: Any) -> bool:
    return not hasattr(metric, "update_count")


def _state(metric: Any) -> dict[str, Any]:
    return {key: getattr(metric, key) for key in names.reductions(metric)}


def _snapshot(metric: Any) -> tuple[int, dict[str, Any]]:
    """Return a member's update count and a copy of its state, as the arguments for `_restore`."""
    state = {key: list(value) if isinstance(value, list) else value.clone() for key, value in _state(metric).items()}
    return metric.update_count, state


def _restore(metric: Any, update_count: int, state: dict[str, Any]) -> None:
    for key, value in state.items():
        setattr(metric, key, value)
    names.set_update_count(metric, update_count)


def _reported_name(path: str) -> str:
    """Return the logged name of the metric object at `path`.

    This is the path's last part, so `heads.accuracy` gives `accuracy`. An item of a list keeps its whole path, such as
    `scores.0`.
    """
    last = path.rpartition(".")[2]
    return path if last.isdigit() else last.lstrip("_")
