"""Datasets that need no download: the digits, and random ones for benchmarks and `harness plan`."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from harness.data.loading.order import held_out
from harness.errors import Refusal, suggest

DIGITS = 8, [0.5], [0.5]  # their size, and the mean and deviation that take grey values to their range of -1 to 1
_DIGIT_TARGETS = ("class", "properties", "value", "mask")
_PROPERTIES = {
    "even": [0, 2, 4, 6, 8],
    "prime": [2, 3, 5, 7],
    "above_four": [5, 6, 7, 8, 9],
    "has_a_loop": [0, 6, 8, 9],
}


class Images(Dataset):
    """Images held in memory."""

    def __init__(self, images: Tensor, labels: Any, classes: list[str], pipeline: Any = None) -> None:
        self._images, self._pipeline = images, pipeline
        self.targets, self.classes = [int(label) for label in labels], classes
        self.is_random = pipeline is not None and pipeline.is_random

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self._images[index]
        return self._pipeline(image) if self._pipeline else image, self.targets[index]


def digits(split: str, target: str = "class") -> Dataset:
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak). A fifth is held out.

    The `target` is a digit's class; or, derived from that, its properties, its value, or a mask of its ink.
    """
    if target not in _DIGIT_TARGETS:
        raise Refusal(f"the digits have no target {target}.", suggest(str(target), _DIGIT_TARGETS))
    if split == "test":
        raise Refusal("the digits have no test split.", "Use val.")
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise Refusal("data=digits needs scikit-learn.", "Install the digits extra: pip install scikit-learn.")
    # The file that load_digits reads. Importing scikit-learn would take longer than a short run.
    table = np.loadtxt(Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz", delimiter=",", dtype=int)
    pixels, labels = table[:, :-1], table[:, -1]
    own = np.array(held_out(labels.tolist(), 0.2, seed=0)) == (split == "val")
    images = torch.tensor(pixels[own], dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    if target == "class":
        return Images(images, labels[own], list("0123456789"))
    values = torch.tensor(labels[own])
    if target == "value":
        return TensorDataset(images, values.float())
    if target == "mask":
        dataset, classes = (
            TensorDataset(images, (images[:, 0] > -0.5) * (values[:, None, None] + 1)),
            ["paper", *"0123456789"],
        )
    else:
        has = [torch.isin(values, torch.tensor(some)) for some in _PROPERTIES.values()]
        dataset, classes = TensorDataset(images, torch.stack(has, 1).float()), list(_PROPERTIES)
    dataset.classes = classes  # type: ignore[attr-defined]
    return dataset


class RandomTokens(Dataset):
    """Random sequences with their shifted targets. Each follows from its index."""

    is_random = False

    def __init__(self, length: int, seq_len: int, vocab_size: int) -> None:
        self._length, self._seq_len, self.vocab_size = length, seq_len, vocab_size

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens = torch.randint(self.vocab_size, (self._seq_len + 1,), generator=torch.Generator().manual_seed(index))
        return tokens[:-1], tokens[1:]


def random_images(length: int, size: int, num_classes: int) -> Images:
    """Noise with random labels."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(length, 3, size, size, generator=generator)
    labels = torch.randint(num_classes, (length,), generator=generator)
    return Images(images, labels, [str(label) for label in range(num_classes)])
