"""Indexing time and memory at one and ten times the data: python -m benchmarks.data. Linux only."""

import io
import os
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.running import as_under_torchrun, table
from harness.data.image_folder import image_folder
from harness.data.loading.order import Order, Position
from harness.data.text import text


def measure(build: Callable[[], Any]) -> list[object]:
    """Build the dataset, shuffle it and read a batch, in a new process."""

    def run() -> list[object]:
        idle, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        dataset = build()
        for index in next(Order(len(dataset), 8, 0, True, True).batches(Position()))[1]:
            dataset[index]
        grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle
        return [f"{time.perf_counter() - started:.2f}", f"{grown / 1024:.0f}"]

    return as_under_torchrun(1, run)


if __name__ == "__main__":
    rows: list[list[object]] = []
    Image.new("RGB", (32, 32)).save(picture := io.BytesIO(), "png")
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HARNESS_CACHE"] = f"{folder}/cache"
            for index in range(10_000 * scale):
                (label := Path(folder, "images", str(index % 100))).mkdir(parents=True, exist_ok=True)
                (label / f"{index}.png").write_bytes(picture.getvalue())
            with open(f"{folder}/a.txt", "w", encoding="utf-8") as file:
                file.writelines(["Déjà vu: the same line of ordinary text, again.\n" * 20_000] * 100 * scale)
            images = partial(image_folder, f"{folder}/images", "train", 32, [0], [1])
            rows.append([f"{10_000 * scale:,} images", *measure(images)])
            for state in ("first time", "cached"):
                rows.append(
                    [f"{100 * scale:,} MB of text, {state}", *measure(partial(text, f"{folder}/a.txt", "train", 256))]
                )
    print(table(["data", "seconds", "peak memory above idle, MiB"], rows))
