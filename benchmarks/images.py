"""JPEG photos to training batches on one core, against torchvision's ImageFolder: python -m benchmarks.images"""

import io
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import datasets
from torchvision.transforms import v2

from benchmarks.ratios import median_with_interval
from benchmarks.running import table
from benchmarks.turns import stay_on_one_core
from harness.config.images import USUAL
from harness.data.image_folder import image_folder
from harness.data.loading import splits
from harness.data.loading.batches import Fetcher, Request
from harness.data.loading.order import Position

BATCH, ROUNDS = 8, 100
SIZES = {"As in ImageNet": (500, 375), "From the web": (1280, 960), "From a phone": (4000, 3000)}


def write_photos(folder: Path, size: tuple[int, int]) -> None:
    """scikit-learn's two photos, with some grain, so that the large ones do not compress unduly well."""
    for number, photo in enumerate(load_sample_images().images):
        pixels = np.asarray(Image.fromarray(photo).resize(size)) + np.random.default_rng(0).normal(
            0, 3, (*size[::-1], 1)
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "jpeg", quality=90)
        for split, copy in itertools.product(("train", "val"), range(BATCH // 2)):
            (place := folder / split / str(number)).mkdir(parents=True, exist_ok=True)
            (place / f"{copy}.jpg").write_bytes(file.getvalue())


def compare(folder: Path) -> list[str]:
    steps = [v2.RandomResizedCrop(224, (0.35, 1.0)), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(USUAL["mean"], USUAL["std"])]
    theirs, indices = datasets.ImageFolder(str(folder / "train"), v2.Compose(steps)), range(BATCH)
    ours = Fetcher(splits.describe("train", image_folder(str(folder), "train", augment="crop"), None, None, None), 0)
    loaders = [
        lambda _: torch.utils.data.default_collate([theirs[it] for it in indices]),
        lambda epoch: ours.fetch(Request(epoch, [indices], [], Position())),
    ]
    times: list[list[float]] = [[], []]
    for number in range(ROUNDS):
        for which in (number % 2, 1 - number % 2):
            started = time.perf_counter()
            loaders[which](number)
            times[which].append(time.perf_counter() - started)
    rates = [f"{BATCH / statistics.median(it):.0f}" for it in times]
    return [*rates, median_with_interval([slow / fast for slow, fast in zip(*times, strict=True)])]


if __name__ == "__main__":
    torch.set_num_threads(1)
    stay_on_one_core()
    rows: list[list[object]] = []
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_photos(Path(folder), size)
            rows.append([f"{name}, {size[0]} x {size[1]}", *compare(Path(folder))])
    print(table(["Photos", "torchvision, images/s", "harness", "Ratio"], rows))
