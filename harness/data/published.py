"""Fashion-MNIST and CIFAR-10, downloaded through torchvision unless their files are at hand."""

import gzip
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import CIFAR10, FashionMNIST

from harness.data.augment import Pipeline, mixed
from harness.data.builtin import Images
from harness.errors import Refusal, first_line
from harness.files import cache_folder, locked

# Each one's size, and the mean and deviation of its channels.
STATISTICS = {"fashion_mnist": (28, [0.286], [0.353]), "cifar10": (32, [0.491, 0.482, 0.447], [0.247, 0.243, 0.262])}
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(
    root: str | None,
    split: str,
    size: int = 28,
    augment: str = "none",
    mixup: float = 0.0,
    cutmix: float = 0.0,
    held_out: int = 0,
) -> Any:
    """Zalando's Fashion-MNIST. Validation is its 10,000 test images, or else the last `held_out` training images."""
    stem = "train" if split == "train" or (held_out and split == "val") else "t10k"
    home = Path(root) if root else cache_folder()
    folders = [home, home / "FashionMNIST" / "raw", *([] if root else [_DEBIAN_FASHION])]

    def find(kind: str) -> Path | None:
        names = [f"{stem}-{kind}-ubyte{ending}" for ending in ("", ".gz")]
        return next((folder / name for folder in folders for name in names if (folder / name).is_file()), None)

    kinds = ("images-idx3", "labels-idx1")
    if not all(map(find, kinds)):
        _download(FashionMNIST, home, "the four idx files")
    images, labels = (_read_idx(find(kind) or home) for kind in kinds)
    if len(images) != len(labels):
        raise Refusal(f"{home} has {len(images)} {stem} images but {len(labels)} labels.", "Fetch the files again.")
    if held_out and stem == "train":
        if not (isinstance(held_out, int) and 0 < held_out < len(labels)):
            raise Refusal(f"held_out is {held_out}.", f"Give a number of images, below {len(labels)}.")
        own = slice(None, -held_out) if split == "train" else slice(-held_out, None)
        images, labels = images[own], labels[own]
    pipeline = Pipeline(size, augment, *STATISTICS["fashion_mnist"][1:])
    return mixed(Images(images.unsqueeze(1), labels.tolist(), FashionMNIST.classes, pipeline), mixup, cutmix)


def cifar10(
    root: str | None, split: str, size: int = 32, augment: str = "none", mixup: float = 0.0, cutmix: float = 0.0
) -> Any:
    """Krizhevsky's CIFAR-10. Validation is its 10,000 test images."""
    source = _download(CIFAR10, Path(root) if root else cache_folder(), "cifar-10-batches-py", train=split == "train")
    pipeline = Pipeline(size, augment, *STATISTICS["cifar10"][1:])
    images = torch.from_numpy(source.data).permute(0, 3, 1, 2)
    return mixed(Images(images, source.targets, source.classes, pipeline), mixup, cutmix)


def _download(kind: Any, root: Path, contents: str, **options: Any) -> Any:
    try:
        with locked(cache_folder() / f"{kind.__name__}.lock"):
            return kind(str(root), download=True, **options)
    except (RuntimeError, OSError) as error:
        raise Refusal(
            f"{kind.__name__} is not in {root}, and downloading it failed: {first_line(error)}",
            f"Set data.root to a folder that holds {contents}.",
        ) from None


def _read_idx(path: Path) -> Tensor:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        if content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as one of bytes does")
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy())
    except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
        raise Refusal(f"{path} is not a whole idx file: {first_line(error)}.", "Fetch it again.") from None
