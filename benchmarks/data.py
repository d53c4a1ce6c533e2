"""Indexing and resuming at one and ten times the data: python -m benchmarks.data. Linux only."""

import io
import itertools
import os
import random
import resource
import statistics
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.running import table
from harness.config.schema import LoaderConfig
from harness.config.sections import DataSettings
from harness.data import image_folder, image_shards, mixture, text
from harness.data.loading.order import DataLoaderState, Position
from harness.data.loading.source import DataSource
from harness.distributed.world import current_world
from tests.running import on_ranks

DOCUMENT = 1000  # characters


def documents(count: int, seed: object) -> list[str]:
    draw = random.Random(str(seed))
    return [draw.randbytes(DOCUMENT // 2).hex(" ", 3)[:DOCUMENT] for _ in range(count)]


def picture(number: int) -> bytes:
    Image.frombytes("RGB", (16, 16), random.Random(number).randbytes(768)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_tar(path: Path, members: list[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write(folder: Path, scale: int) -> None:
    for name in ("parquet", "texts", "shards", *(f"images/{label}" for label in range(100))):
        (folder / name).mkdir(parents=True)
    for shard in range(10 * scale):
        own = documents(10_000, shard)
        pq.write_table(pa.table({"text": own}), folder / f"parquet/{shard}.parquet")
        with (folder / "a.txt").open("a") as file:
            file.writelines(f"{it}\n" for it in own)
        write_tar(folder / f"texts/{shard}.tar", [(f"{at}.txt", it[::-1].encode()) for at, it in enumerate(own[:1000])])
        images = [
            (f"{number % 100}/{number}.png", picture(number)) for number in range(shard * 1000, (shard + 1) * 1000)
        ]
        write_tar(folder / f"shards/{shard}.tar", images)
        for name, content in images:
            (folder / "images" / name).write_bytes(content)


def start_late(spec: dict[str, Any]) -> tuple[float, float]:
    """On a new rank: the seconds and MiB that it takes to open the data and read 10 batches near its epoch's end."""
    idle, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    data = DataSource("train", spec, None, DataSettings(loader=LoaderConfig(workers=0)), current_world())
    assert data.fingerprints
    position = Position(0, len(data.dataset) * 9 // 10)
    if rates := getattr(data.dataset, "rates", None):
        position = DataLoaderState.at(
            position, {"rates": rates, "seed": 0, "draws": position.offset, "before": {}, "counts": {}}
        )
    assert len(list(itertools.islice(data.for_training().starting_at(position), 10))) == 10
    return time.perf_counter() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) / 1024


def specs(folder: Path, scale: int) -> dict[str, dict[str, Any]]:
    def of(function: Any, **arguments: Any) -> dict[str, Any]:
        return {"_target_": f"{function.__module__}.{function.__name__}", "split": "train", **arguments}

    sources = {name: {"path": str(folder / name)} for name in ("parquet", "texts")}
    return {
        f"{100 * scale:,} MB in a text file": of(text.text, path=str(folder / "a.txt"), seq_len=256),
        f"{100 * scale:,} MB of text in Parquet": of(text.text, path=str(folder / "parquet"), seq_len=256),
        f"{100 * scale:,} MB in Parquet, mixed with {10 * scale:,} MB in tar": of(mixture.mixture, sources=sources),
        f"{10_000 * scale:,} images in tar": of(image_shards.webdataset, path=str(folder / "shards"), size=16),
        f"{10_000 * scale:,} images in folders": of(image_folder.image_folder, root=str(folder / "images"), size=16),
    }


if __name__ == "__main__":
    by_scale = []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["HARNESS_CACHE"] = f"{temporary}/cache"
            on_ranks(1, write, Path(temporary), scale, timeout_s=3600)
            by_scale.append(rows := [])
            for name, spec in specs(Path(temporary), scale).items():
                first, *later = (on_ranks(1, start_late, spec)[0] for _ in range(6))
                seconds, memory = map(statistics.median, zip(*later, strict=True))
                rows.append([name, f"{first[0]:.1f}", f"{first[1]:.0f}", f"{seconds:.2f}", f"{memory:.0f}"])
    header = ["Data", "First start, s", "MiB", "Resume, s", "MiB"]
    print(table(header, [row for pair in zip(*by_scale, strict=True) for row in pair]))
