"""Fashion-MNIST and CIFAR-10, which torchvision downloads unless their files are on the disk already."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import CIFAR10, FashionMNIST

from harness.data.augment import Pipeline, augmented
from harness.data.builtin import TensorImages
from harness.errors import Refusal, first_line
from harness.files import cache_folder, locked

# For each dataset: the side of its images, and the means and standard deviations of their channels.
STATISTICS = {"fashion_mnist": (28, [0.286], [0.353]), "cifar10": (32, [0.491, 0.482, 0.447], [0.247, 0.243, 0.262])}
_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(
    root: str | None,
    split: str,
    size: int = 28,
    augment: Any = "none",
    mixup: float = 0.0,
    cutmix: float = 0.0,
    held_out: int = 0,
    transform: Any = None,
    val_transform: Any = None,
) -> Any:
    """Return a split of Zalando's Fashion-MNIST.

    Args:
        root: The folder that has the idx files, or into which they are downloaded. With None, the files are looked for
            in the cache, and then in Debian's package.
        split: "train", "val" or "test". Validation is the 10,000 test images, unless `held_out` is set.
        size: The side to which images are resized.
        augment: The augmentation of training images. It takes the same values as the setting `data.augment`.
        mixup: The Beta parameter of mixup, or 0 for none.
        cutmix: The Beta parameter of cutmix, or 0 for none.
        held_out: How many images at the end of the training set to use for validation, in place of the test images.
        transform: The user's transform of training images, as in `Pipeline`.
        val_transform: The user's transform of all other images.

    Raises:
        Refusal: The files are damaged or cannot be downloaded, or `held_out` is out of range.
    """
    prefix = "train" if split == "train" or (held_out and split == "val") else "t10k"
    root_folder = Path(root or cache_folder())
    folders = [root_folder, root_folder / "FashionMNIST/raw"]
    if not root:
        folders.append(_DEBIAN_FASHION_MNIST)

    def find(kind: str) -> Path | None:
        candidates = (folder / f"{prefix}-{kind}-ubyte{suffix}" for folder in folders for suffix in ("", ".gz"))
        return next(filter(Path.is_file, candidates), None)

    kinds = ("images-idx3", "labels-idx1")
    if not all(map(find, kinds)):
        _download(FashionMNIST, root_folder, "the four idx files")
    images, labels = (_read_idx(find(kind) or root_folder) for kind in kinds)
    if len(images) != len(labels):
        cause = f"{root_folder} has {len(images)} {prefix} images but {len(labels)} labels."
        raise Refusal(cause, "Fetch the files again.")
    if held_out and prefix == "train":
        if not (isinstance(held_out, int) and 0 < held_out < len(labels)):
            raise Refusal(f"held_out is {held_out}.", f"Give a number of images, below {len(labels)}.")
        selected = slice(None, -held_out) if split == "train" else slice(-held_out, None)
        images, labels = images[selected], labels[selected]
    pipeline = _pipeline("fashion_mnist", split, size, augment, transform, val_transform)
    dataset = TensorImages(images.unsqueeze(1), labels.tolist(), FashionMNIST.classes, pipeline)
    return augmented(dataset, pipeline, mixup, cutmix)


def cifar10(
    root: str | None,
    split: str,
    size: int = 32,
    augment: Any = "none",
    mixup: float = 0.0,
    cutmix: float = 0.0,
    transform: Any = None,
    val_transform: Any = None,
) -> Any:
    """Return a split of Krizhevsky's CIFAR-10. Any `split` but "train" is its 10,000 test images.

    `root` is the folder that has the files, or into which they are downloaded. None uses the cache. `size`, `augment`,
    `mixup`, `cutmix`, `transform` and `val_transform` are as for `fashion_mnist`.
    """
    source = _download(CIFAR10, Path(root or cache_folder()), "cifar-10-batches-py", train=split == "train")
    pipeline = _pipeline("cifar10", split, size, augment, transform, val_transform)
    images = torch.from_numpy(source.data).permute(0, 3, 1, 2)
    return augmented(TensorImages(images, source.targets, source.classes, pipeline), pipeline, mixup, cutmix)


def _pipeline(name: str, split: str, size: int, augment: Any, transform: Any, val_transform: Any) -> Pipeline:
    """Return the preprocessing for a split of the dataset `name`, which normalises by that dataset's statistics."""
    _, mean, std = STATISTICS[name]
    is_training = split == "train"
    return Pipeline(size, augment, mean, std, transform=transform, val_transform=val_transform, is_training=is_training)


def _download(dataset_class: Any, root: Path, contents: str, **options: Any) -> Any:
    """Build a torchvision dataset, under a lock so that only one process downloads it.

    `contents` names the dataset's files, for the error message.
    """
    name = dataset_class.__name__
    try:
        with locked(cache_folder() / f"{name}.lock"):
            return dataset_class(str(root), download=True, **options)
    except (RuntimeError, OSError) as error:
        cause = f"{name} is not in {root}, and downloading it failed: {first_line(error)}"
        raise Refusal(cause, f"Set data.root to a folder that holds {contents}.") from None


def _read_idx(path: Path) -> Tensor:
    """Read an array of bytes in MNIST's idx format, gzipped or not."""
    try:
        content = path.read_bytes()
        if content[:2] == b"\x1f\x8b":
            content = gzip.decompress(content)
        if content[:3] != b"\0\0\x08":
            raise ValueError("its header is not that of an array of bytes")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))
    except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
        raise Refusal(f"{path} is not a whole idx file: {first_line(error)}.", "Fetch it again.") from None
