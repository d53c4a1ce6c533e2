"""JPEG photos to training batches, against torchvision's and timm's loaders: python -m benchmarks.images [deit]"""

import collections
import io
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import torch
from omegaconf import OmegaConf
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import datasets
from torchvision.transforms import v2

import harness
from benchmarks.ratios import median_with_interval
from benchmarks.running import table
from benchmarks.turns import stay_on_one_core
from harness.config.images import DEFAULTS
from harness.data.image_folder import image_folder
from harness.data.loading import splits
from harness.data.loading.batches import BatchRequest, Fetcher
from harness.data.loading.order import Position
from tests.running import ROOT

BATCH, ROUNDS = 8, 100
DEIT_BATCH, DEIT_ROUNDS = 32, 14
SIZES = {"As in ImageNet": (500, 375), "From the web": (1280, 960), "From a phone": (4000, 3000)}


def write_photos(folder: Path, size: tuple[int, int], copies: int = BATCH // 2) -> None:
    """scikit-learn's two photos, with some grain, so that the large ones do not compress unduly well."""
    for number, photo in enumerate(load_sample_images().images):
        pixels = np.asarray(Image.fromarray(photo).resize(size)) + np.random.default_rng(0).normal(
            0, 3, (*size[::-1], 1)
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "jpeg", quality=90)
        for split, copy in itertools.product(("train", "val"), range(copies)):
            (place := folder / split / str(number)).mkdir(parents=True, exist_ok=True)
            (place / f"{copy}.jpg").write_bytes(file.getvalue())


def compare(folder: Path) -> list[str]:
    steps = [v2.RandomResizedCrop(224, (0.35, 1.0)), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(DEFAULTS["mean"], DEFAULTS["std"])]
    theirs, indices = datasets.ImageFolder(str(folder / "train"), v2.Compose(steps)), range(BATCH)
    ours = Fetcher(splits.as_split("train", image_folder(str(folder), "train", augment="crop"), None, None, None), 0)
    loaders = [
        lambda _: torch.utils.data.default_collate([theirs[it] for it in indices]),
        lambda epoch: ours.fetch(BatchRequest(epoch, [indices], [], Position())),
    ]
    times: list[list[float]] = [[], []]
    for number in range(ROUNDS):
        for which in (number % 2, 1 - number % 2):
            started = time.perf_counter()
            loaders[which](number)
            times[which].append(time.perf_counter() - started)
    rates = [f"{BATCH / statistics.median(it):.0f}" for it in times]
    return [*rates, median_with_interval([slow / fast for slow, fast in zip(*times, strict=True)])]


def deit_loaders(folder: Path, workers: int) -> list[Iterator[Any]]:
    """timm's loader and the harness's, each with all of DeiT's augmentation, and repeated samples."""
    recipe = OmegaConf.load(ROOT / "conf" / "experiment" / "deit_imagenet.yaml")
    settings: Any = OmegaConf.to_container(recipe.data)
    loader = {"workers": workers, "sampler": "repeated"}
    trainer = harness.Trainer(partial(torch.nn.Linear, 1, 1), trainer={"batch_size": DEIT_BATCH}, loader=loader)
    ours = trainer.batches(image_folder(str(folder), "train", **settings))

    mixing = {"mixup_alpha": settings["mixup"], "cutmix_alpha": settings["cutmix"], "num_classes": 2}
    arguments = {key: settings["augment"][key] for key in ("scale", "hflip", "auto_augment", "re_prob", "re_mode")}
    theirs = timm.data.create_loader(
        timm.data.create_dataset("", str(folder / "train")),
        (3, 224, 224),
        DEIT_BATCH,
        is_training=True,
        interpolation="bicubic",
        distributed=True,
        num_aug_repeats=3,
        num_workers=workers,
        persistent_workers=bool(workers),
        collate_fn=timm.data.FastCollateMixup(**mixing),
        device=torch.device("cpu"),
        **arguments,
    )
    return [itertools.chain.from_iterable(itertools.repeat(theirs)), ours]


def compare_with_timm(folder: Path, workers: int) -> list[str]:
    """A round first drains the batches that the workers have prepared while the other loader had its turn."""
    loaders, times = deit_loaders(folder, workers), [[], []]  # type: ignore[var-annotated]
    for number in range(DEIT_ROUNDS):
        for which in (number % 2, 1 - number % 2):
            collections.deque(itertools.islice(loaders[which], 3 * workers), 0)
            started = time.perf_counter()
            collections.deque(itertools.islice(loaders[which], 8), 0)
            times[which].append(time.perf_counter() - started)
            time.sleep(0.6 if workers else 0)  # Its workers fill their queues, and fall idle.
    rates = [f"{8 * DEIT_BATCH / statistics.median(it):.0f}" for it in times]
    return [*rates, median_with_interval([slow / fast for slow, fast in zip(*times, strict=True)])]


def deit() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder), SIZES["As in ImageNet"], copies=1024)
        launch = partial(harness.launch, compare_with_timm, Path(folder), device="cpu", nproc=1, threads=1)
        rows: list[list[object]] = [[workers, *launch(workers)[0]] for workers in (0, 1, 2)]
    print(table(["Workers", "timm, images/s", "harness", "Ratio"], rows))


def crops() -> None:
    torch.set_num_threads(1)
    stay_on_one_core()
    rows: list[list[object]] = []
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_photos(Path(folder), size)
            rows.append([f"{name}, {size[0]} x {size[1]}", *compare(Path(folder))])
    print(table(["Photos", "torchvision, images/s", "harness", "Ratio"], rows))


if __name__ == "__main__":
    deit() if sys.argv[1:] == ["deit"] else crops()
