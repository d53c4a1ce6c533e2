"""Holds out a validation set from the training data, by a hash of each sample's content.

A sample therefore stays in its split, training or validation, when the rest of the data changes. Duplicates fall in the
same split.

The hashes, called *digests*, are passed in *blocks*: arrays that each cover some consecutive samples. The digests of a
large dataset are thus never all in memory at once.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.data.loading.order import stratified_holdout
from harness.errors import Refusal, listing, suggest
from harness.seeding import derive

Block = tuple[np.ndarray, np.ndarray]  # the digests and the class numbers of some consecutive samples
_SPLIT_BY = ("content", "position")


def digest(content: bytes) -> int:
    """Return a 64-bit hash of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def digest_of_texts(*texts: str) -> int:
    """Return a 64-bit hash of `texts` that ignores their letter case and spacing."""
    return digest("\0".join(" ".join(text.casefold().split()) for text in texts).encode(errors="replace"))


def is_by_position(split_by: str | None) -> bool:
    """Return whether the setting `split_by` asks for a split by position. Raises `Refusal` if it is invalid."""
    if split_by not in (None, *_SPLIT_BY):
        raise Refusal(f"data.split_by cannot be {split_by!r}.", suggest(str(split_by), _SPLIT_BY))
    return split_by == "position"


def require_split(split: str, subject: str, has_test: bool = False) -> None:
    """Raise `Refusal` unless `split` is train or val, or is test and the data `has_test`.

    `subject` begins the message. For example, the subject "a text has" gives "a text has no split test."
    """
    if split == "test" and not has_test:
        raise Refusal(f"{subject} no split test.", "Name the test set's own files as data.test.path=PATH.")
    if split not in ("train", "val", "test"):
        raise Refusal(f"{subject} no split {split}.", "Use train or val.")


@dataclass(frozen=True)
class Holdout:
    """A rule for holding out samples. Its `repr` is part of cache keys.

    Each sample gets a *score* in [0, 1) from its digest and the seed. A sample is held out if its score is at most
    `fraction`.

    Attributes:
        fraction: The approximate share of the samples to hold out. 1 holds out all of them.
        seed: `data.split_seed`.
        by: `data.split_by`. If it is "position", the caller is to use `masks_by_position` in place of `masks`.
    """

    fraction: float
    seed: int = 0
    by: str | None = None

    def __post_init__(self) -> None:
        is_by_position(self.by)  # refuses an unknown value
        if isinstance(self.fraction, bool) or not (isinstance(self.fraction, int | float) and 0 < self.fraction <= 1):
            raise Refusal(f"with no validation data, data.val_fraction must be in (0, 1], but it is {self.fraction}.")

    def masks(self, blocks: Callable[[], Iterable[Block]], notes: list[str]) -> Iterator[np.ndarray]:
        """Return, for each block of samples, the mask of those that are held out.

        A sample is held out if its score is at most `fraction`, with two exceptions that keep both splits from being
        empty. The sample with the highest score of each class stays in training, unless `fraction` is 1. Of all other
        samples, the one with the lowest score is always held out.

        Args:
            blocks: Returns the blocks. It is called once for each pass over the samples.
            notes: A list of messages for the user. If no class has two different samples, a split by content is
                impossible. The samples are then held out by position, and a message that says so is appended.
        """
        class_maxima = np.zeros(0)
        for digests, classes in blocks():
            class_maxima = np.pad(class_maxima, (0, max(0, classes.max(initial=0) + 1 - len(class_maxima))))
            np.maximum.at(class_maxima, classes, self._scores(digests))
        lowest = 1.0
        for digests, classes in blocks():
            scores = self._scores(digests)
            lowest = scores[scores < class_maxima[classes]].min(initial=lowest)
        if self.fraction == 1:
            thresholds = class_maxima
        elif lowest < 1:
            thresholds = np.minimum(np.nextafter(class_maxima, 0), max(self.fraction, lowest))
        else:
            notes.append("each class has only one sample, or copies of one, so they are held out by position")
            return self.masks_by_position([classes for _, classes in blocks()])
        return (self._scores(digests) <= thresholds[classes] for digests, classes in blocks())

    def masks_by_position(self, blocks: Sequence[Any]) -> Iterator[np.ndarray]:
        """Return the mask of the held-out samples for each of `blocks`, which are sequences of labels.

        `fraction` of each class is held out, whatever the samples' content. Unlike a split by content, this split may
        hold out different samples after any change to the data.
        """
        labels = [label for block in blocks for label in np.asarray(block).tolist()]
        mask = stratified_holdout(labels, self.fraction, self.seed)
        return iter(np.split(mask, np.cumsum([len(block) for block in blocks]))[:-1])

    def _scores(self, digests: np.ndarray) -> np.ndarray:
        """Map the digests to [0, 1) through splitmix64's finaliser, so that two seeds give unrelated splits."""
        mixed = digests.astype(np.uint64) ^ np.uint64(derive(self.seed, "split"))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


def of_one_class(digests: Iterable[np.ndarray]) -> Iterator[Block]:
    """Turn arrays of `digests` into blocks for `Holdout.masks`, for samples that have no classes."""
    return ((block, np.zeros(len(block), np.int64)) for block in digests)


def notes_on_empty_classes(split: str, classes: list[str], counts: Iterable[int]) -> list[str]:
    """Return a list with a note on the `classes` that have no sample in `split`, or an empty list if all have some.

    `counts` is each class's number of samples in the split. A split by content may put all samples of a small class in
    training, or all in validation.
    """
    empty = [name for name, count in zip(classes, counts, strict=False) if not count]
    return [f"no sample of these classes falls in the {split} split: {listing(empty)}"] if empty else []
