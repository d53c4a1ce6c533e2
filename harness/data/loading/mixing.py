"""Training on several datasets, called sources, in fixed proportions.

The samples of a run are numbered 0, 1, 2, ... and each is called a *draw*. `MixtureOrder` needs only the seed and the
draw's number to compute which sample of which source the draw takes. So the order is the same on any number of ranks,
and a resume reads nothing again. Each source goes through epochs of its own, and is shuffled anew for each of them.
"""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from harness import seeding
from harness.data.loading import splits
from harness.data.loading.batches import Batch, BatchRequest, Fetcher, MapBatches, Split
from harness.data.loading.order import DataLoaderState, Position, shuffled
from harness.data.loading.workers import Loader
from harness.errors import BlockingNote, Refusal, listing
from harness.liveness import heartbeat

_BLOCK = 1024  # A source's order is computed for this many positions at once, to spread NumPy's overhead.
_ONE = 2**60  # The number 1 in the fixed-point arithmetic of `MixtureOrder`.


class Mixture(Dataset):
    """Map-style datasets that are drawn from in proportion to their weights.

    One epoch of the mixture has as many draws as all sources have samples together. The weights are shares of the
    tokens if every source has a `tokens_per_sample`, and otherwise shares of the samples.

    Args:
        sources: The datasets by name, or a list of them, in which case they are named "0", "1" and so on.
        weights: The sources' weights, by name or as a list. They are equal by default. A weight of 0 drops a source.

    Attributes:
        classes: The class names of all sources, merged by name, or None if they have none.
        sources: The datasets that are drawn from, by name, with their labels renumbered to follow `classes`.
        units_per_sample: For each source, its `tokens_per_sample` if the weights are shares of tokens, and otherwise 1.
        rates: For each source, its weight divided by its `units_per_sample`. Draws are in proportion to the rates.

    Raises:
        Refusal: A weight is missing or invalid, a source is iterable, or the sources differ in their collate functions
            or their tokenizers.
    """

    def __init__(self, sources: Mapping[str, Any] | Sequence[Any], weights: Any = None) -> None:
        if not isinstance(sources, Mapping):
            sources = {str(number): source for number, source in enumerate(sources)}
        weights = _positive_weights(list(sources), weights)
        datasets = {name: sources[name] for name in weights}
        for name, dataset in datasets.items():
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
                raise Refusal(f"the source {name} is a stream, and a mixture draws by index.", "Save it as Parquet.")
        self.classes = shared_classes(list(datasets.values()))
        parts = {name: splits.as_split(f"sources.{name}", datasets[name], None, None, self.classes) for name in weights}
        self.sources = {name: part.dataset for name, part in parts.items()}
        collate_kinds = {_kind_of(part.collate): part for part in parts.values()}
        if len(collate_kinds) > 1:
            names = listing(part.name for part in collate_kinds.values())
            raise Refusal(f"{names} make batches in different ways.", "Mix data of one kind.")
        self.collate = next(iter(parts.values())).collate
        tokens: dict[str, Any] = {name: getattr(datasets[name], "tokens_per_sample", None) for name in weights}
        counts_tokens = all(tokens.values())
        self.units_per_sample = tokens if counts_tokens else dict.fromkeys(weights, 1)
        self.rates = {name: weight / self.units_per_sample[name] for name, weight in weights.items()}
        self.is_random = any(getattr(source, "is_random", True) for source in sources.values())
        self._unshuffled = MixtureOrder(self, seed=0, shuffle=False)
        self._merge_attributes(list(datasets.values()))
        self.notes.append(self._plan(weights, "tokens" if counts_tokens else "samples"))

    def __len__(self) -> int:
        return sum(map(len, self.sources.values()))

    def __getitem__(self, index: int) -> Any:
        """Return the sample of draw number `index` when no source is shuffled."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        name, _, source_index = self._unshuffled.sample_of(index)
        return self.sources[name][source_index]

    def _merge_attributes(self, datasets: list[Any]) -> None:
        """Combine the sources' optional attributes, such as `vocab_size` and `notes`, into the mixture's own."""
        self.preparation: dict[str, Any] = {}
        tokenizers, has_bytes = set(), False
        for dataset in reversed(datasets):  # so that the first source's settings win
            preparation = getattr(dataset, "preparation", None) or {}
            self.preparation |= preparation
            if preparation.get("tokenizer"):
                tokenizers.add(preparation["tokenizer"])
            elif getattr(dataset, "vocab_size", None) == 256:
                has_bytes = True
        if len(tokenizers) + has_bytes > 1:
            raise Refusal("the mixture's sources have different tokenizers.", "Set one for all, as data.tokenizer.")
        for name in ("vocab_size", "most_positions"):
            if values := [getattr(dataset, name) for dataset in datasets if hasattr(dataset, name)]:
                setattr(self, name, max(values))
        self.notes = [note for dataset in datasets for note in getattr(dataset, "notes", [])]
        # The first source's `collate` makes all batches. `collate_settings` has the settings that it depends on.
        first, *others = (getattr(dataset, "collate_settings", {}) for dataset in datasets)
        if differing := [key for key in first if any(other.get(key) != first[key] for other in others)]:
            cause = f"the mixture's sources differ in {listing(differing)}, but their samples share batches."
            self.notes.append(BlockingNote(cause, "Give all sources the same value."))

    def _plan(self, weights: dict[str, float], unit: str) -> str:
        """Return the note that gives each source's share, and how many of its epochs one epoch of the mixture takes."""
        draws_per_rate = len(self) / sum(self.rates.values())
        lines = [
            f"{name}: {weights[name] / sum(weights.values()):.1%} of the {unit}, from {len(source):,} samples, "
            f"each drawn {self.rates[name] * draws_per_rate / len(source):.3g} times per epoch"
            for name, source in self.sources.items()
        ]
        return f"the mixture draws from {'; '.join(lines)}"


def _kind_of(collate: Any) -> str:
    """Return a text that differs between collate functions of different names or classes, or with other arguments."""
    if isinstance(collate, partial):
        return f"{_kind_of(collate.func)} {collate.args} {collate.keywords}"
    return getattr(collate, "__qualname__", type(collate).__qualname__)


def _positive_weights(names: list[str], weights: Any) -> dict[str, float]:
    """Check the weights that were given to a `Mixture`, and return those above 0 in the order of `names`."""
    if weights is None:
        weights = dict.fromkeys(names, 1.0)
    elif not isinstance(weights, Mapping):
        if len(weights := list(weights)) != len(names):
            raise Refusal(f"a mixture of {len(names)} source(s) has {len(weights)} weight(s).", "Give one to each.")
        weights = dict(zip(names, weights, strict=True))
    if set(weights) != set(names):
        raise Refusal(f"a mixture of {listing(names)} has weights for {listing(weights)}.", "Give one to each.")
    for name, weight in weights.items():
        check_weight(name, weight)
    if not any(weights.values()):
        raise Refusal("the mixture has no source with a weight above 0.", "Add data.sources.NAME.path=PATH.")
    return {name: float(weights[name]) for name in names if weights[name]}


def check_weight(name: str, weight: Any) -> None:
    """Raise `Refusal` unless the `weight` of the source `name` is a finite number, at least 0."""
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise Refusal(f"the weight of the source {name} is {weight!r}.", "Give a number, at least 0.")


def shared_classes(datasets: list[Any]) -> list[str] | None:
    """Return the classes of `datasets` if all that have classes agree, and otherwise their union, sorted."""
    class_lists = list(filter(None, map(splits.classes_of, datasets)))
    if all(classes == class_lists[0] for classes in class_lists):
        return class_lists[0] if class_lists else None
    # A class called "-1" is sorted as text here, after the whole numbers, whereas `labels.in_order` sorts it by value.
    # Do not make the two orders agree, since the class numbers of stored runs depend on each of them.
    return sorted(set().union(*class_lists), key=lambda name: (int(name) if name.isdecimal() else math.inf, name))


class MixtureOrder:
    """Computes which sample each draw takes, in constant time and memory.

    The sources are the leaves of a binary tree, and each draw walks from the root to a leaf. Of the first n draws that
    reach a node, floor(n * share + phase) go to the left. `share` is the rate of the sources on the left, divided by
    the rate of all sources below the node. `phase` is a seeded offset below 1.

    The arithmetic is exact. So in any range of consecutive draws, the number that a source gets differs from its exact
    proportion by at most the source's depth in the tree.

    Args:
        mixture: The sources and their rates.
        seed: Decides the phases, and each source's order in each of its epochs.
        shuffle: Whether the sources are shuffled.
        before: How many samples each source had given before draw 0. A run that resumes with other weights numbers its
            draws from 0 again, and uses these counts to continue each source where it stopped.
    """

    def __init__(self, mixture: Mixture, seed: int, shuffle: bool, before: Mapping[str, int] | None = None) -> None:
        self._seed, self._shuffle, self.before = seed, shuffle, dict(before or {})
        self._lengths = {name: len(source) for name, source in mixture.sources.items()}
        self._rates = {name: Fraction(rate) for name, rate in mixture.rates.items()}
        self._tree = self._subtree(sorted(mixture.sources))
        self._cached_block = lru_cache(2 * len(self._lengths))(self._shuffled_block)

    def sample_of(self, draw: int) -> tuple[str, int, int]:
        """Return the source of draw number `draw`, that source's epoch, and the sample's index in the source."""
        node = self._tree
        while not isinstance(node, str):  # `draw` is renumbered to count only the draws that reach `node`.
            left, right, share, phase = node
            left_before = (draw * share + phase) // _ONE
            goes_left = ((draw + 1) * share + phase) // _ONE > left_before
            node, draw = (left, left_before) if goes_left else (right, draw - left_before)
        epoch, index = divmod(draw + self.before.get(node, 0), self._lengths[node])
        if self._shuffle:
            index = self._cached_block(node, epoch, index // _BLOCK)[index % _BLOCK]
        return node, epoch, index

    def counts(self, draws: int) -> dict[str, int]:
        """Return how many samples each source has given after `draws` draws, including those `before` them."""
        counts = dict(self.before)
        pending = [(self._tree, draws)]
        while pending:
            node, count = pending.pop()
            if isinstance(node, str):
                counts[node] = counts.get(node, 0) + count
            else:
                left, right, share, phase = node
                left_count = (count * share + phase) // _ONE
                pending += [(left, left_count), (right, count - left_count)]
        return counts

    def _subtree(self, names: list[str]) -> Any:
        """Return a leaf, which is a source's name, or a node (left, right, share, phase)."""
        if len(names) == 1:
            return names[0]
        left, right = names[: len(names) // 2], names[len(names) // 2 :]
        share = sum(self._rates[name] for name in left) / sum(self._rates[name] for name in names)
        phase = seeding.derive(self._seed, "mixture", *names) % _ONE
        return self._subtree(left), self._subtree(right), int(share * _ONE), phase

    def _shuffled_block(self, name: str, epoch: int, block: int) -> list[int]:
        positions = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self._lengths[name]))
        return shuffled(positions, self._lengths[name], seeding.derive(self._seed, "order", name, epoch)).tolist()


class _MixtureFetcher(Fetcher):
    """A `Fetcher` whose indices are the numbers of draws. A sample's seed uses the epoch of its source."""

    def __init__(self, split: Split, seed: int, order: MixtureOrder) -> None:
        super().__init__(replace(split, limit=None), seed)
        self._order = order

    def sample(self, epoch: int, index: int) -> Any:
        heartbeat()
        name, source_epoch, source_index = self._order.sample_of(index)
        if self._is_random:
            seeding.seed_all(seeding.derive(self._seed, self._split.name, name, source_epoch, source_index))
        return self._split.dataset.sources[name][source_index]


class MixtureBatches(MapBatches):
    """The training batches of a mixture. The draws continue across epochs, so `drop_last` leaves out no sample."""

    def starting_at(self, position: Position, step: int = 1) -> Iterator[Batch]:
        """Yield this rank's batches from `position` on, without end. The first is for `step`.

        If the weights, the sources or the seed have changed since `position` was saved, the draws are numbered from 0
        again, and each source continues from its saved count.
        """
        mixture, settings = self._split.dataset, self._settings
        saved = position.state if isinstance(position, DataLoaderState) and "counts" in position.state else {}
        if saved.get("rates") == mixture.rates and saved["seed"] == settings.seed:
            next_draw, before = saved["draws"], saved["before"]
        else:
            next_draw, before = 0, saved.get("counts")
        order = MixtureOrder(mixture, settings.seed, settings.trainer.shuffle, before)
        fetcher = _MixtureFetcher(self._split, settings.seed, order)
        fixed_state = {"rates": mixture.rates, "seed": settings.seed, "before": order.before}
        while True:
            self.set_epoch(position.epoch)
            # The loader reads ahead of the `for` loop below, so the loader and that loop each iterate over the draws
            # separately.
            requests = (
                BatchRequest(0, self._micro_batches(draws), [draws[0]] * 2, after)
                for draws, after in self._draws_of_batches(next_draw, position, step)
            )
            loader = Loader(fetcher.fetch, requests, settings.loader, self._world, is_training=True)
            for batch, (draws, after) in zip(loader, self._draws_of_batches(next_draw, position, step), strict=True):
                next_draw, position, step = draws.stop, after, step + 1
                counts = order.counts(next_draw)
                state = fixed_state | {"draws": next_draw, "counts": counts}
                yield Batch(batch.parts, DataLoaderState.at(after, state, _usage_metrics(mixture, counts)))

    def _draws_of_batches(self, start: int, position: Position, step: int) -> Iterator[tuple[range, Position]]:
        """Yield each global batch's range of draws and the position after the batch. The first draw is `start`."""
        for _, indices, after in self._global_batches(self._order, position, step):
            yield range(start, start + len(indices)), after
            start += len(indices)


def _usage_metrics(mixture: Mixture, counts: dict[str, int]) -> dict[str, float]:
    """Return, for the log, each source's share of the run so far and the number of its epochs."""
    amounts = {name: counts[name] * units for name, units in mixture.units_per_sample.items()}
    total = sum(amounts.values())
    shares = {f"data/{name}/share": amount / total for name, amount in amounts.items()}
    return shares | {f"data/{name}/epochs": counts[name] / len(source) for name, source in mixture.sources.items()}
