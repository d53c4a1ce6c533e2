"""Holding out samples by their content, so that each stays on its side whatever else the data gains or loses."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data.loading.order import held_out
from harness.errors import Refusal, listing, suggest
from harness.seeding import derive

Block = tuple[np.ndarray, np.ndarray]  # some samples' digests and class numbers
_WAYS = ("content", "position")


def digest(content: bytes) -> int:
    """64 bits that follow from the bytes."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def digest_of_texts(*texts: str) -> int:
    """The same for texts, of which letter case and spacing do not count."""
    return digest("\0".join(" ".join(text.casefold().split()) for text in texts).encode(errors="replace"))


def by_position(split_by: str | None) -> bool:
    """Whether `data.split_by` asks for the first release's way."""
    if split_by not in (None, *_WAYS):
        raise Refusal(f"data.split_by cannot be {split_by!r}.", suggest(str(split_by), _WAYS))
    return split_by == "position"


@dataclass(frozen=True)
class Holdout:
    """A sample draws a number in [0, 1) from its digest and the seed, and is held out if that is below `fraction`."""

    fraction: float
    seed: int = 0
    by: str | None = None

    def __post_init__(self) -> None:
        by_position(self.by)
        if isinstance(self.fraction, bool) or not (isinstance(self.fraction, int | float) and 0 < self.fraction <= 1):
            raise Refusal(f"with no validation data, data.val_fraction must be in (0, 1], but it is {self.fraction}.")

    def draws(self, digests: np.ndarray) -> np.ndarray:
        """By splitmix64's finaliser, so that two seeds give unrelated splits."""
        mixed = digests.astype(np.uint64) ^ np.uint64(derive(self.seed, "split"))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) / 2.0**53

    def marks(self, blocks: Callable[[], Iterable[Block]], notes: list[str]) -> Iterator[np.ndarray]:
        """For each block of samples, which are held out.

        Each class keeps at least its highest draw for training, and validation gets at least the lowest of the others.
        """
        highest, lowest = np.zeros(0), 1.0
        for digests, classes in blocks():
            highest = np.pad(highest, (0, max(0, classes.max(initial=0) + 1 - len(highest))))
            np.maximum.at(highest, classes, self.draws(digests))
        for digests, classes in blocks():
            draws = self.draws(digests)
            lowest = min(lowest, draws[draws < highest[classes]].min(initial=1))
        if lowest == 1 > self.fraction:
            notes.append("each class has only one sample, or copies of one, so they are held out by position")
            return self.by_position([classes for _, classes in blocks()])
        limits = np.minimum(np.nextafter(highest, 0), max(self.fraction, lowest)) if self.fraction < 1 else highest
        return (self.draws(digests) <= limits[classes] for digests, classes in blocks())

    def by_position(self, blocks: Sequence[Any]) -> Iterator[np.ndarray]:
        """The same from each sample's class alone: that share of each class, which moves when the data changes."""
        marks = np.array(
            held_out([it for block in blocks for it in np.asarray(block).tolist()], self.fraction, self.seed), bool
        )
        return iter(np.split(marks, np.cumsum([len(block) for block in blocks]))[:-1])


def of_one_class(digests: Iterable[np.ndarray]) -> Iterator[Block]:
    """Blocks of samples that have no classes."""
    return ((block, np.zeros(len(block), np.int64)) for block in digests)


def notes_on(split: str, classes: list[str], counts: Iterable[int]) -> list[str]:
    """For a split by content, which can leave a small class out of validation."""
    lacking = [name for name, count in zip(classes, counts, strict=False) if not count]
    return [f"no sample of these classes falls in the {split} split: {listing(lacking)}"] if lacking else []
