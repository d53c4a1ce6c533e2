"""Step time and peak memory against another checkout: python -m benchmarks.against PATH [WORKLOAD ...]

Both stay loaded, on 2 CPU ranks each, and take turns at short rounds, so that the machine's drift falls on both alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.utils.data import default_collate

import harness
from benchmarks.ratios import median_with_interval
from benchmarks.workloads import WORKLOADS

ENGINES = [("ddp", None), ("fsdp2", None), *((name, flat) for name in ("fsdp1", "fairscale") for flat in (True, False))]
RANKS, ROUND_S = 2, 0.1
# Runs a checkout's own harness, with these benchmarks.
SCRIPT = """
import sys
sys.path.insert(0, {theirs!r})
import harness
sys.path.insert(0, {ours!r})
from benchmarks.against import serve
if __name__ == "__main__":
    harness.launch(serve, {address!r}, nproc={ranks}, device="cpu", threads=1, timeout_s=3600)
"""


def peak_mib(trainer: harness.Trainer, batch: object) -> float:
    """The most that torch's allocator holds during a step, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.step(batch)
    events = sorted((it.start_ns(), it.nbytes()) for it in profile.profiler.kineto_results.events() if it.nbytes())
    return float(torch.tensor([size for _, size in events]).cumsum(0).max()) / 2**20


def serve(address: str) -> None:
    """On each rank of one checkout: do as told. It uses only the public API."""
    with Client(address) as line:
        line.send(Path(harness.__file__).parents[1])
        for command, argument in iter(line.recv, None):
            if command == "build":
                work, (name, flat) = WORKLOADS[argument[0]], argument[1]
                engine = {"name": name, "flatten_parameters": flat}
                trainer = harness.Trainer(work.model, work.task, engine=engine, trainer={"sync_batchnorm": False})
                data = work.data()
                batch = default_collate([data[index] for index in range(work.batch)])
            started = time.perf_counter()
            for _ in range(argument if command == "steps" else 3):
                trainer.step(batch)
            line.send(peak_mib(trainer, batch) if command == "memory" else time.perf_counter() - started)


class Checkout:
    def __init__(self, path: Path, folder: str) -> None:
        address = f"{folder}/{len(os.listdir(folder))}"
        self._listener = Listener(address, backlog=RANKS)
        script = Path(f"{address}.py")
        script.write_text(SCRIPT.format(theirs=str(path), ours=os.getcwd(), address=address, ranks=RANKS))
        self._process = subprocess.Popen([sys.executable, script], stdout=subprocess.DEVNULL)
        self._lines = [self._listener.accept() for _ in range(RANKS)]
        assert [line.recv() for line in self._lines] == [path] * RANKS, "the ranks have imported another harness"

    def ask(self, command: str, argument: object = None) -> float:
        for line in self._lines:
            line.send((command, argument))
        return max([line.recv() for line in self._lines])

    def close(self) -> None:
        for line in self._lines:
            line.send(None)
        self._process.wait()
        self._listener.close()


def compare(ours: Checkout, theirs: Checkout, workload: str, engine: tuple[str, bool | None], rounds: int) -> str:
    for checkout in (ours, theirs):
        checkout.ask("build", (workload, engine))
    steps = max(1, round(ROUND_S / theirs.ask("steps", 1)))
    times: dict[Checkout, list[float]] = {ours: [], theirs: []}
    for number in range(rounds):
        for checkout in (ours, theirs) if number % 2 else (theirs, ours):
            times[checkout].append(checkout.ask("steps", steps) / steps)
    ratios = [own / other for own, other in zip(times[ours], times[theirs], strict=True)]
    name = engine[0] + ("-flat" if engine[1] else "")
    cells = [
        workload,
        name,
        f"{statistics.median(times[ours]) * 1000:.0f}",
        median_with_interval(ratios),
    ]
    return "| " + " | ".join([*cells, f"{ours.ask('memory'):.1f} / {theirs.ask('memory'):.1f}"]) + " |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("workloads", nargs="*", default=["transformer", "resnet18", "six_tiny_blocks"])
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        pair = Checkout(Path.cwd(), folder), Checkout(options.path.resolve(), folder)
        print("| Workload | Engine | ms | Time, against theirs | Peak MiB, ours / theirs |\n" + "| --- " * 5 + "|")
        for workload in options.workloads:
            for engine in ENGINES:
                print(compare(*pair, workload, engine, options.rounds), flush=True)
        for checkout in pair:
            checkout.close()
