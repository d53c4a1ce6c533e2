"""Datasets that need no download: scikit-learn's digits, and random ones for benchmarks and `harness plan`."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from harness.data.loading.order import stratified_holdout
from harness.errors import Refusal, suggest

# The size, mean and standard deviation with which to prepare another image like a digit. The digits are 8 pixels
# square, and this mean and deviation map grey values from [0, 1] to the digits' range of [-1, 1].
DIGITS_STATISTICS = 8, [0.5], [0.5]
_DIGIT_TARGETS = ("class", "properties", "value", "mask")
_PROPERTIES = {
    "even": [0, 2, 4, 6, 8],
    "prime": [2, 3, 5, 7],
    "above_four": [5, 6, 7, 8, 9],
    "has_a_loop": [0, 6, 8, 9],
}


class TensorImages(Dataset):
    """Pairs of an image and its class number, from `images` that are held in memory as one tensor.

    `labels` are indices into the class names `classes`. `pipeline`, if given, transforms each image when it is read.
    """

    def __init__(self, images: Tensor, labels: Any, classes: list[str], pipeline: Any = None) -> None:
        self._images, self._pipeline = images, pipeline
        self.targets, self.classes = list(map(int, labels)), classes
        self.is_random = pipeline is not None and pipeline.is_random

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self._images[index]
        return self._pipeline(image) if self._pipeline else image, self.targets[index]


def digits(split: str, target: str = "class") -> Dataset:
    """Return a split of scikit-learn's 1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak).

    Args:
        split: "train" or "val". A fifth of each class is held out for validation.
        target: What is to be predicted: the digit's "class"; its "value", for regression; its "properties", for
            multi-label classification; or a "mask" of its ink, for segmentation.

    Raises:
        Refusal: The target or the split does not exist, or scikit-learn is not installed.
    """
    if target not in _DIGIT_TARGETS:
        raise Refusal(f"the digits have no target {target}.", suggest(str(target), _DIGIT_TARGETS))
    if split not in ("train", "val"):
        raise Refusal(f"the digits have no {split} split.", "Use train or val.")
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise Refusal("data=digits needs scikit-learn.", "Install the digits extra: pip install scikit-learn.")
    # Read the file of scikit-learn's load_digits directly, since importing scikit-learn takes longer than a short run.
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",", dtype=int)
    rows = table[stratified_holdout(table[:, -1].tolist(), 0.2, seed=0) == (split == "val")]
    images = torch.tensor(rows[:, :-1], dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    labels = torch.tensor(rows[:, -1])
    if target == "class":
        return TensorImages(images, labels.tolist(), list("0123456789"))
    if target == "value":
        return TensorDataset(images, labels.float())
    if target == "mask":
        dataset: Any = TensorDataset(images, (images[:, 0] > -0.5) * (labels[:, None, None] + 1))
        dataset.classes = ["paper", *"0123456789"]
    else:
        has_property = [torch.isin(labels, torch.tensor(members)) for members in _PROPERTIES.values()]
        dataset = TensorDataset(images, torch.stack(has_property, 1).float())
        dataset.classes = list(_PROPERTIES)
    return dataset


class RandomTokens(Dataset):
    """A dataset of `length` random sequences, each of `seq_len` token ids below `vocab_size`.

    A sample is a sequence and its targets, which are the next token at each position. Each sequence is seeded by its
    index alone.
    """

    is_random = False

    def __init__(self, length: int, seq_len: int, vocab_size: int) -> None:
        self._length, self._seq_len, self.vocab_size = length, seq_len, vocab_size

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens = torch.randint(self.vocab_size, (self._seq_len + 1,), generator=torch.Generator().manual_seed(index))
        return tokens[:-1], tokens[1:]

    def largest_sample(self) -> tuple[Tensor, Tensor]:
        """Return the first sample, since all have the same length."""
        return self[0]


def random_images(length: int, size: int, num_classes: int) -> TensorImages:
    """Return `length` RGB images of noise, `size` pixels square, with random labels below `num_classes`."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(length, 3, size, size, generator=generator)
    labels = torch.randint(num_classes, (length,), generator=generator)
    return TensorImages(images, labels, list(map(str, range(num_classes))))
