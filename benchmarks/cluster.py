"""What 1,024 ranks cost the store during a stall, and what 70B on 512 ranks costs in checkpoint metadata. Linux only.

python -m benchmarks.cluster [stall] [metadata]

torch looks up a host name for each connection to a store. `stall` makes thousands, so give it a network of its own,
where they fail at once: unshare -rn sh -c 'ip link set lo up && python -m benchmarks.cluster'
"""

import argparse
import itertools
import multiprocessing
import os
import pickle
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from harness.models.gpt import GPT
from omegaconf import OmegaConf

from benchmarks.running import as_under_torchrun, table
from harness.checkpoint import saver
from harness.checkpoint.format import index, manifest
from harness.checkpoint.format.dcp import BOX_ELEMENTS, DcpFolder
from harness.distributed import limits
from harness.distributed.launch import cluster
from harness.distributed.store import Address, StoreClient
from harness.distributed.watchdog import notices
from harness.distributed.watchdog.monitor import StoreMonitor
from harness.distributed.watchdog.rank_status import INTERVAL_S, RankStatus
from harness.engines.boxes import cover
from tests.running import ROOT

_TIMEOUT_S, _STUCK = 20.0, 700
_PATIENCE_S = 120.0
_PROCESSES = 8  # among which the supervisors' threads are divided
_PLACE = "/home/someone/project/models/transformer.py:120 in forward: return self.head(self.norm(self.blocks(x)))"


def _supervisors(address: Address, ranks: range, size: int, stuck: int | None, start: Any, reports: Any) -> None:
    """A real supervisor's thread for each rank, with its own connection. The ranks' heartbeats are scripted."""
    idle = [address.connect() for _ in ranks]  # each rank's own connection
    monitors = {
        rank: StoreMonitor(StoreClient(address.connect()), range(rank, rank + 1), size, _TIMEOUT_S, str, print)
        for rank in ranks
    }
    start.wait()
    started = time.monotonic()
    for monitor in monitors.values():
        monitor.start()
    for serial in itertools.count():
        stalled_s = time.monotonic() - started
        for rank, monitor in monitors.items():
            monitor.record_heartbeat(
                rank, RankStatus(serial, f"node{rank // 8}", 9, "forward", stalled_s, rank != stuck, _PLACE)
            )
        if all(monitor.notices.failure for monitor in monitors.values()) or stalled_s > 4 * _TIMEOUT_S:
            readings = sum(monitor.readings for monitor in monitors.values())
            reports.put((str(monitors[ranks[0]].notices.failure), stalled_s, readings / len(idle) / stalled_s))
            time.sleep(60)
        time.sleep(INTERVAL_S / 5)


def _stall(size: int, stuck: int | None) -> list[object]:
    """This process hosts the store and does nothing else, so its CPU time is the store's."""
    context = multiprocessing.get_context("fork")
    start, reports, addresses = context.Barrier(_PROCESSES + 1), context.Queue(), context.Queue()

    def child(number: int) -> None:
        _supervisors(addresses.get(), range(size)[number::_PROCESSES], size, stuck, start, reports)

    children = [context.Process(target=child, args=(number,), daemon=True) for number in range(_PROCESSES)]
    for process in children:  # forked before there is a store
        process.start()
    with cluster.connect(1, 60) as group:
        notices.create(group.store(), size)
        for _ in children:
            addresses.put(group.address)
        start.wait(_PATIENCE_S)
        before, started = sum(psutil.Process().cpu_times()[:2]), time.monotonic()
        outcomes = [reports.get(timeout=_PATIENCE_S) for _ in children]
        share = (sum(psutil.Process().cpu_times()[:2]) - before) / (time.monotonic() - started)
        for process in children:
            process.kill()
    phrase = "All ranks wait for each other" if stuck is None else f"rank {stuck} on node{stuck // 8} at step 9"
    assert all(phrase in report for report, _, _ in outcomes), outcomes[0][0]
    seconds, rate = max(it[1] for it in outcomes), min(it[2] for it in outcomes)
    return [size, "none" if stuck is None else "one", f"{share:.2f}", f"{seconds:.1f}", f"{rate:.1f}"]


def stall() -> None:
    limits.raise_open_files()
    rows = [_stall(size, stuck) for size, stuck in ((256, None), (1024, None), (1024, _STUCK))]
    print(f"A stall with launch.timeout_s={_TIMEOUT_S:g}, until every supervisor has the report.\n")
    print(table(["ranks", "stuck", "store's share of a core", "seconds", "looks a second and supervisor"], rows))


def _report_of(rank: int, ranks: int, shapes: dict[str, torch.Size]) -> bytes:
    """What a rank would tell rank 0 under FSDP2, which cuts every parameter and so has the most chunks."""
    collector, offset = index.RowCollector(rank), 0
    for name, shape in shapes.items():
        rows, row = -(-shape[0] // ranks), shape[1:].numel()
        start, stop = (min(it * rows, shape[0]) * row for it in (rank, rank + 1))
        for key in (f"model.{name}", f"optimizer.state.{name}.exp_avg", f"optimizer.state.{name}.exp_avg_sq"):
            for box in cover(shape, start, stop, BOX_ELEMENTS):
                collector.add(key, shape, torch.float32, box, offset, 4 * box.numel + 1500)
                offset += 4 * box.numel + 1500
    return pickle.dumps(
        index.WrittenFile(f"__{rank}_0.distcp", offset, "0" * 64, collector.rows(), collector.tensors, {})
    )


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def metadata(ranks: int = 512) -> None:
    sizes = {key: it for key, it in OmegaConf.load(ROOT / "conf/model/gpt_70b.yaml").items() if isinstance(it, int)}
    with torch.device("meta"):
        shapes = {name: it.shape for name, it in GPT(50304, 4096, **sizes).named_parameters()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def save() -> tuple[float, float]:
            with cluster.connect(1, 60) as group:
                store = group.store()
                for rank in range(ranks):
                    (folder / f"__{rank}_0.distcp").touch()
                    store.post(f"written/{rank}", pickle.loads(_report_of(rank, ranks, shapes)))
                idle, started = _peak_mib(), time.perf_counter()
                saver.write_metadata(folder, [store.take(f"written/{rank}") for rank in range(ranks)], {"aliases": {}})
                return time.perf_counter() - started, _peak_mib() - idle

        def load() -> tuple[float, float]:
            """Everything that a rank does to find its chunks, short of reading them."""
            idle, started = _peak_mib(), time.perf_counter()
            manifest.read(folder)
            stored, chunks = DcpFolder(folder), index.ChunkIndex(folder)
            for key, shape in stored.shapes.items():
                assert list(chunks.chunks(key, 3 * shape.numel() // ranks, 4 * shape.numel() // ranks))
            return time.perf_counter() - started, _peak_mib() - idle

        def alone(function: Any) -> Any:
            return as_under_torchrun(1, lambda: (os.environ.pop("RANK"), function())[1])

        rows = [
            [who, *(f"{it:.1f}" for it in alone(work))]
            for who, work in (("rank 0 saves", save), ("a rank loads", load))
        ]
        count = len(np.load(folder / index.CHUNKS, mmap_mode="r"))
    print(f"{sum(it.numel() for it in shapes.values()):,} parameters with AdamW on {ranks} ranks: {count:,} chunks.\n")
    print(table(["metadata", "seconds", "peak memory above idle, MiB"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["stall", "metadata"])
    for part in parser.parse_args().parts:
        {"stall": stall, "metadata": metadata}[part]()
