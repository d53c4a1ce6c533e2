"""Adding up what a task's `evaluate` returns, over the batches and then over the ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import tree_map_only
from harness.distributed.world import World

PER_SAMPLE = "each/"  # the prefix of evaluated values that are kept for each sample, not summed
BY_CLASS = "class_probability"  # a value with an entry for each class, which a table gives a column each
UNLISTED = "auroc_scores"  # one that is kept for a metric, and is left out of the predictions file
_SMALL = 4096  # elements of a batch's values that may wait on the device, which spares a wait for it
Rows = Tensor | list[Any]  # one for each sample


class Tally:
    """This rank's part of one pass over a dataset. It keeps each sample's values only if it `keeps_rows`."""

    def __init__(self, keeps_rows: bool) -> None:
        self._keeps_rows = keeps_rows
        self.samples = 0
        self.count: float = 0
        self.totals: dict[str, Tensor] = {}
        self._batches: list[tuple[Sequence[int], dict[str, Rows]]] = []

    def add(self, values: Mapping[str, Any], indices: Sequence[int], count: float) -> None:
        """Take the values of a batch that is not padding."""
        self.samples, self.count, rows = self.samples + len(indices), self.count + count, {}
        for key, value in values.items():
            if not key.startswith(PER_SAMPLE):
                self.totals[key] = self.totals.get(key, 0) + value.double()
            elif self._keeps_rows:
                is_usable = has_rows(value, len(indices))
                rows[key.removeprefix(PER_SAMPLE)] = tree_map_only(Tensor, _set_aside, value) if is_usable else []
        if self._keeps_rows:
            self._batches.append((indices, rows))

    def join_ranks(self, world: World) -> None:
        """Collective. Make the sums those of all ranks."""
        shares = world.gather_over_data(
            (self.samples, self.count, {key: total.cpu() for key, total in self.totals.items()})
        )
        self.samples, self.count, self.totals = sum(it[0] for it in shares), sum(it[1] for it in shares), {}
        for key, total in (item for share in shares for item in share[2].items()):
            self.totals[key] = self.totals.get(key, 0) + total

    def rows(self, world: World, on_all_ranks: bool) -> tuple[Tensor, dict[str, Rows], list[str]]:
        """Collective. The samples' indices and values in the dataset's order, and the names that lack some samples'."""
        own = [(indices, tree_map_only(Tensor, Tensor.cpu, rows)) for indices, rows in self._batches]
        shares = world.gather_over_data(own, on_all_ranks)
        batches = sorted((batch for share in shares for batch in share), key=lambda batch: batch[0][0])
        pieces: dict[str, list[Rows]] = defaultdict(list)
        names = dict.fromkeys(name for _, rows in batches for name in rows)
        for _, rows in batches:
            for name, value in rows.items():
                pieces[name] += [value] if len(value) else []
        whole = {name: _joined(pieces[name]) for name in names if len(pieces[name]) == len(batches)}
        order = torch.tensor([index for indices, _ in batches for index in indices], dtype=torch.long)
        return order, whole, [name for name in names if name not in whole]


def as_rows(value: Any) -> Rows:
    """Numbers as a tensor. A list of anything else, such as texts, stays one."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and any(isinstance(it, Tensor) and it.dim() for it in value):
        return list(value)
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return list(value) if hasattr(value, "__len__") and not isinstance(value, str | Mapping) else [value]


def has_rows(value: Rows, samples: int) -> bool:
    """Whether it has a row for each of so many samples."""
    return (isinstance(value, list) or value.dim() > 0) and len(value) == samples


def _set_aside(values: Tensor) -> Tensor:
    """A copy, since a view would keep all of the model's output."""
    return values.detach().to(values.device if values.numel() <= _SMALL else "cpu", copy=True)


def _joined(pieces: list[Any]) -> Rows:
    """One tensor if the rows have one shape, and otherwise a list of them."""
    if all(isinstance(it, Tensor) for it in pieces) and len({it.shape[1:] for it in pieces}) == 1:
        return torch.cat(pieces)
    return [row for piece in pieces for row in piece]
