"""Drawing from several datasets by weight. Which sample a draw takes follows from the seed and the draw's number."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from harness import seeding
from harness.config.schema import LoaderConfig, TrainerConfig
from harness.data.loading import splits
from harness.data.loading.batches import Batch, Fetcher, MapBatches, Request, Split
from harness.data.loading.order import Bookmark, Position, deal, shuffled
from harness.data.loading.workers import Loader
from harness.distributed.world import World
from harness.errors import Refusal, listing
from harness.pulse import heartbeat

_BLOCK = 1024  # places of a source that are shuffled at once


class Mixture(Dataset):
    """Datasets by name, each drawn in proportion to its weight. One epoch has as many draws as all have samples.

    The weights are shares of the tokens if all datasets have `tokens_per_sample`, and otherwise of the samples.
    """

    def __init__(self, sources: Mapping[str, Any] | Sequence[Any], weights: Any = None) -> None:
        """Both are dicts by name; or lists, whose places are then the names."""
        sources = sources if isinstance(sources, Mapping) else {str(at): it for at, it in enumerate(sources)}
        weights = dict.fromkeys(sources, 1.0) if weights is None else weights
        if not isinstance(weights, Mapping):
            weights = dict(itertools.zip_longest(sources, weights))
        if set(weights) != set(sources):
            raise Refusal(f"a mixture of {listing(sources)} has weights for {listing(weights)}.", "Give one to each.")
        for name, weight in weights.items():
            check_weight(name, weight)
        weights = {name: float(weight) for name, weight in weights.items()}
        names = [name for name in sources if weights[name]]
        if not names:
            raise Refusal("the mixture has no source with a weight above 0.", "Add data.sources.NAME.path=PATH.")
        for name in names:
            if isinstance(sources[name], IterableDataset) or not hasattr(sources[name], "__getitem__"):
                raise Refusal(f"the source {name} is a stream, and a mixture draws by index.", "Save it as Parquet.")
        found = [splits.classes_of(sources[name]) for name in names]
        self.classes = shared_classes(found)
        parts = [splits.describe(f"sources.{name}", sources[name], None, None, self.classes) for name in names]
        self.sources = {name: part.dataset for name, part in zip(names, parts, strict=True)}
        if len(kinds := {getattr(it.collate, "__qualname__", ""): it.name for it in parts}) > 1:
            raise Refusal(f"{listing(kinds.values())} make batches in different ways.", "Mix data of one kind.")
        self.collate = parts[0].collate
        sizes: list[Any] = [getattr(sources[name], "tokens_per_sample", None) for name in names]
        self.unit, self.sizes = "tokens" if all(sizes) else "samples", sizes if all(sizes) else [1] * len(names)
        self.rates = {name: weights[name] / size for name, size in zip(names, self.sizes, strict=True)}  # of samples
        self.is_random = any(getattr(it, "is_random", True) for it in sources.values())
        self._own = Draws(self, 0, False)
        self._describe([sources[name] for name in names], {name: weights[name] for name in names})

    def __len__(self) -> int:
        return sum(map(len, self.sources.values()))

    def __getitem__(self, index: int) -> Any:
        """The sample of this draw, with no shuffling."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        name, _, place = self._own.sample_of(index)
        return self.sources[name][place]

    def _describe(self, datasets: list[Any], weights: dict[str, float]) -> None:
        """Take over what the harness asks of any dataset."""
        preparations = [getattr(it, "preparation", None) or {} for it in datasets]
        coders = {
            (it.get("tokenizer"), getattr(data, "vocab_size", None))
            for it, data in zip(preparations, datasets, strict=True)
        }
        if len(named := {name for name, _ in coders if name}) > 1 or (named and (None, 256) in coders):
            raise Refusal("the mixture's sources have different tokenizers.", "Set one for all, as data.tokenizer.")
        self.preparation = {key: it for own in reversed(preparations) for key, it in own.items()}
        for name in ("vocab_size", "most_positions"):
            if values := [getattr(it, name) for it in datasets if hasattr(it, name)]:
                setattr(self, name, max(values))
        total, per_draw = sum(weights.values()), len(self) / sum(self.rates.values())
        lines = [
            f"{name}: {weights[name] / total:.1%} of the {self.unit}, from {len(data):,} samples, "
            f"which an epoch passes {self.rates[name] * per_draw / len(data):.3g} times"
            for name, data in self.sources.items()
        ]
        self.notes = [note for it in datasets for note in getattr(it, "notes", [])]
        self.notes.append(f"the mixture draws from {'; '.join(lines)}")


def check_weight(name: str, weight: Any) -> None:
    """Refuse what is not one."""
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise Refusal(f"the weight of the source {name} is {weight!r}.", "Give a number, at least 0.")


def shared_classes(found: Sequence[list[str] | None]) -> list[str] | None:
    """The sources' classes, if they agree; otherwise all of them, sorted."""
    stated = [it for it in found if it]
    if all(it == stated[0] for it in stated):
        return stated[0] if stated else None
    return sorted(
        {name for it in stated for name in it}, key=lambda it: (int(it), "") if it.isdecimal() else (math.inf, it)
    )


class Draws:
    """Which sample each draw takes, in constant time and memory. `before` is what each source gave before draw 0.

    The sources are halved again and again. Of the first n draws that reach a fork, floor(n * share + phase) go left,
    in exact arithmetic. So any stretch of draws has each source's share, to within a sample for each fork above it.
    """

    def __init__(self, mixture: Mixture, seed: int, shuffle: bool, before: Mapping[str, int] | None = None) -> None:
        self._seed, self._shuffle, self.before = seed, shuffle, dict(before or {})
        self._lengths = {name: len(mixture.sources[name]) for name in sorted(mixture.sources)}
        self._tree = self._fork({name: Fraction(mixture.rates[name]) for name in self._lengths})
        self._block = lru_cache(2 * len(self._lengths))(self._shuffled_block)

    def sample_of(self, draw: int) -> tuple[str, int, int]:
        """The source, how many times it has been passed, and the index in it."""
        node = self._tree
        while not isinstance(node, str):
            left, right, share, phase, whole = node
            gone, with_this = (draw * share + phase) // whole, ((draw + 1) * share + phase) // whole
            node, draw = (left, gone) if with_this > gone else (right, draw - gone)
        epoch, place = divmod(draw + self.before.get(node, 0), self._lengths[node])
        return node, epoch, self._block(node, epoch, place // _BLOCK)[place % _BLOCK] if self._shuffle else place

    def counts(self, draws: int) -> dict[str, int]:
        """How many samples each source has given in all, after so many draws."""
        counts, pending = dict(self.before), [(self._tree, draws)]
        while pending:
            node, count = pending.pop()
            if isinstance(node, str):
                counts[node] = counts.get(node, 0) + count
            else:
                left, right, share, phase, whole = node
                pending += [(left, gone := (count * share + phase) // whole), (right, count - gone)]
        return counts

    def _fork(self, rates: dict[str, Fraction]) -> Any:
        names = list(rates)
        if len(names) == 1:
            return names[0]
        left, right = (
            {name: rates[name] for name in it} for it in (names[: len(names) // 2], names[len(names) // 2 :])
        )
        whole = 2**60
        share = int(sum(left.values()) / sum(rates.values()) * whole)
        return self._fork(left), self._fork(right), share, seeding.derive(self._seed, "mixture", *names) % whole, whole

    def _shuffled_block(self, name: str, epoch: int, number: int) -> list[int]:
        places = np.arange(number * _BLOCK, min((number + 1) * _BLOCK, self._lengths[name]))
        return shuffled(places, self._lengths[name], seeding.derive(self._seed, "order", name, epoch)).tolist()


class DrawFetcher(Fetcher):
    """A request's indices are the numbers of draws."""

    def __init__(self, split: Split, seed: int, draws: Draws) -> None:
        super().__init__(split, seed)
        self._draws = draws

    def sample(self, epoch: int, index: int) -> Any:
        """The sample of one draw."""
        heartbeat()
        name, passes, place = self._draws.sample_of(index)
        if self._is_random:
            seeding.seed_all(seeding.derive(self._seed, self._split.name, name, passes, place))
        return self._split.dataset.sources[name][place]


class MixtureBatches(MapBatches):
    """Training batches of a mixture. An epoch's end leaves out no sample: each source has epochs of its own."""

    def __init__(self, split: Split, trainer: TrainerConfig, loader: LoaderConfig, seed: int, world: World) -> None:
        super().__init__(split, trainer, loader, seed, world)
        self._split, self._seed = split, seed

    def starting_at(self, position: Position) -> Iterator[Batch]:
        """If the weights or the sources have changed, each source goes on from where it was."""
        mixture, world, trainer = self._split.dataset, self._world, self._trainer
        saved = position.state if isinstance(position, Bookmark) and "counts" in position.state else {}
        is_same = saved.get("rates") == mixture.rates and saved["seed"] == self._seed
        first = saved["draws"] if is_same else 0
        draws = Draws(mixture, self._seed, trainer.shuffle, saved["before"] if is_same else saved.get("counts"))

        def steps() -> Iterator[tuple[range, Position]]:
            start = first
            for _, places, after in self._order.batches(position):
                yield range(start, start := start + len(places)), after

        requests = (
            Request(0, deal(own, world.data_rank, world.data_size, trainer.micro_batch_size), [own[0]] * 2, after)
            for own, after in steps()
        )
        loader = Loader(DrawFetcher(self._split, self._seed, draws).fetch, requests, self._loader, world)
        for batch, (own, after) in zip(loader, steps(), strict=True):
            counts = draws.counts(own.stop)
            state = {"rates": mixture.rates, "seed": self._seed, "draws": own.stop, "before": draws.before}
            yield Batch(batch.parts, Bookmark.at(after, state | {"counts": counts}, _usage(mixture, counts)))


def _usage(mixture: Mixture, counts: dict[str, int]) -> dict[str, float]:
    """For the log: each source's share of the run so far, and how often it has been passed."""
    amounts = {name: counts[name] * size for name, size in zip(mixture.sources, mixture.sizes, strict=True)}
    total = sum(amounts.values())
    shares = {f"data/{name}/share": amount / total for name, amount in amounts.items()}
    return shares | {f"data/{name}/epochs": counts[name] / len(data) for name, data in mixture.sources.items()}
