"""Accumulates what a task's `evaluate` returns, first over a rank's batches and then over the ranks.

Sums are added up in fp64. Per-sample values, or *rows*, are kept batch by batch and finally put in the dataset's order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import tree_map_only
from harness.distributed.world import World

PER_SAMPLE = "each/"  # the prefix of the keys whose values are kept per sample, and not summed
CLASS_PROBABILITY = "class_probability"  # a per-sample value that gets one column per class in a predictions file
# These per-sample values only serve a metric, and are left out of a predictions file.
AUROC_SCORES, TRUE_BOXES = METRIC_ONLY = "auroc_scores", "true_boxes"
# Per-sample values of up to this many elements stay on the device, since a copy to the host would wait for the device.
_MAX_ELEMENTS_ON_DEVICE = 4096

Rows = Tensor | list[Any]  # one entry per sample
Batch = tuple[Sequence[int], dict[str, Rows]]  # the dataset indices of a batch's samples, and their values by name
# Three items: the dataset indices of all samples; the samples' values by name; and the names of the values that are
# left out, because some batch did not return one row per sample for them.
OrderedRows = tuple[Tensor, dict[str, Rows], list[str]]


class MetricAccumulator:
    """This rank's results in one pass over a dataset. Per-sample values are dropped unless `keeps_rows` is true.

    Attributes:
        samples: The number of samples so far.
        count: The sum of the batches' counts, as the task's `count` gives them.
        totals: The sums by name.
    """

    def __init__(self, keeps_rows: bool) -> None:
        self._keeps_rows = keeps_rows
        self.samples = 0
        self.count: float = 0
        self.totals: dict[str, Tensor] = {}
        self._batches: list[Batch] = []

    def add(self, values: Mapping[str, Any], indices: Sequence[int], count: float) -> None:
        """Add the `values` and the `count` of a batch whose samples have the dataset `indices`.

        Do not call this for a padding batch.
        """
        self.samples += len(indices)
        self.count += count
        rows = {}
        for key, value in values.items():
            if not key.startswith(PER_SAMPLE):
                self.totals[key] = self.totals.get(key, 0) + value.double()
            elif self._keeps_rows:
                is_usable = has_rows(value, len(indices))
                rows[key.removeprefix(PER_SAMPLE)] = tree_map_only(Tensor, _detached_copy, value) if is_usable else []
        if self._keeps_rows:
            self._batches.append((indices, rows))

    def merge_ranks(self, world: World) -> None:
        """Collective. Replace `samples`, `count` and `totals` with their sums over the data ranks of `world`."""
        local = self.samples, self.count, {key: total.cpu() for key, total in self.totals.items()}
        samples, counts, totals_by_rank = zip(*world.gather_over_data(local), strict=True)
        self.samples, self.count, self.totals = sum(samples), sum(counts), {}
        for totals in totals_by_rank:
            for key, total in totals.items():
                self.totals[key] = self.totals.get(key, 0) + total

    def rows(self, world: World, on_all_ranks: bool) -> OrderedRows:
        """Collective. Gather the per-sample values of all ranks of `world`, on the CPU and in the dataset's order.

        Unless `on_all_ranks` is true, only rank 0 receives the values, and the other ranks' result is empty.
        """
        local = [(indices, tree_map_only(Tensor, Tensor.cpu, rows)) for indices, rows in self._batches]
        return _in_dataset_order([batch for rank in world.gather_over_data(local, on_all_ranks) for batch in rank])

    def local_rows(self) -> OrderedRows:
        """Return the per-sample values of this rank's samples alone, in the dataset's order."""
        return _in_dataset_order(self._batches)


def _in_dataset_order(batches: list[Batch]) -> OrderedRows:
    """Sort the batches by their first sample's index, and concatenate the values that every batch has."""
    batches = sorted(batches, key=lambda batch: batch[0][0])
    complete, incomplete = {}, []
    for name in dict.fromkeys(name for _, rows in batches for name in rows):
        pieces = [rows.get(name, []) for _, rows in batches]
        if all(map(len, pieces)):
            complete[name] = _concatenate(pieces)
        else:
            incomplete.append(name)
    return torch.tensor([index for indices, _ in batches for index in indices], dtype=torch.long), complete, incomplete


def as_rows(value: Any) -> Rows:
    """Return `value` as a tensor if it consists of numbers, and otherwise as a list, as for texts or ragged tensors."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and any(isinstance(row, Tensor) and row.dim() for row in value):
        return list(value)
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return list(value) if hasattr(value, "__len__") and not isinstance(value, str | Mapping) else [value]


def has_rows(value: Rows, samples: int) -> bool:
    """Return whether `value` has exactly `samples` rows."""
    return (isinstance(value, list) or value.dim() > 0) and len(value) == samples


def _detached_copy(values: Tensor) -> Tensor:
    """Return a detached copy of `values`. Without the copy, a view would keep the model's whole output alive."""
    return values.detach().to(values.device if values.numel() <= _MAX_ELEMENTS_ON_DEVICE else "cpu", copy=True)


def _concatenate(pieces: list[Any]) -> Rows:
    """Return the batches' rows as one tensor if they all have one shape, and otherwise as a list."""
    if all(isinstance(piece, Tensor) and piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
        return torch.cat(pieces)
    return [row for piece in pieces for row in piece]
