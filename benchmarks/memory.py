"""Peak memory at start-up and on resume, checkpoint stalls, and `harness plan` against real runs. Linux only.

python -m benchmarks.memory [init] [resume] [plan]
"""

import itertools
import os
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness.models.gpt import GPT
from safetensors.torch import save_file

from benchmarks.running import logged, run_command, table
from harness import api
from harness.cli import jobs
from harness.config.parse import parse
from harness.config.schema import Config
from harness.data.builtin import RandomTokens
from harness.jobs.plan import estimate
from harness.reporting import summary
from harness.training.trainer import CommandTrainer, components_of
from tests.running import on_ranks

SHARDED = ("fairscale", "fsdp1", "fsdp2")


def _status_mib(key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _start_up(engine: str, layers: int, weights: str | None) -> tuple[float, float, float]:
    """The idle process has built a tiny model, so that it has loaded the same code."""
    api.Trainer(partial(GPT, 16, 8, 2, 8, 2), engine=engine, init={"mode": "meta"})
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle, started = _status_mib("VmRSS"), time.perf_counter()
    trainer = api.Trainer(partial(GPT, 8192, 256, layers, 2048, 16), engine=engine, init={"weights": weights})
    layout = components_of(trainer).engine.layout
    units = [unit.numel * 4 / 2**20 for unit in [*layout.units, layout.root]]
    return _status_mib("VmHWM") - idle, sum(units) / 4 + 2 * max(units), time.perf_counter() - started


def start_up() -> None:
    rows: list[list[object]] = []
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("meta"):
            shapes = {name: it.shape for name, it in GPT(8192, 256, 8, 2048, 16).named_parameters()}
        save_file(
            {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}, f"{folder}/w.safetensors"
        )
        for engine, (layers, file) in itertools.product(
            SHARDED, [(4, None), (8, None), (8, f"{folder}/w.safetensors")]
        ):
            peak, limit, seconds = map(max, zip(*on_ranks(4, _start_up, engine, layers, file), strict=True))
            rows.append([engine, layers, "file" if file else "seed", f"{peak:.0f}", f"{limit:.0f}", f"{seconds:.1f}"])
    print(
        f"A GPT of width 2048 on 4 ranks; with 8 layers, {sum(map(torch.Size.numel, shapes.values())):,} parameters.\n"
    )
    print(table(["engine", "layers", "weights", "peak above idle, MiB", "shard + 2 units", "seconds"], rows))


def resume() -> None:
    rows: list[list[object]] = []
    model = [
        "+experiment=gpt2_124m",
        "engine.compile=false",
        "data.seq_len=16",
        "trainer.batch_size=2",
        "launch.nproc=2",
    ]
    model += ["launch.device=cpu", "log.pictures=false", "trainer.max_val_samples=2", "trainer.log_every=1"]
    for engine in SHARDED:
        with tempfile.TemporaryDirectory() as folder:
            # Synchronous saves, since the copy that an asynchronous one makes would hide the peak of the load.
            legs = {
                "fresh": ["trainer.max_steps=3", "checkpoint.asynchronous=false"],
                "resumed": ["trainer.max_steps=5", "checkpoint.asynchronous=false", f"resume={folder}/fresh"],
                "async": ["trainer.max_steps=3"],
            }
            for name, flags in legs.items():
                run_command(["train", *model, f"engine={engine}", *flags, f"hydra.run.dir={folder}/{name}"])
            fresh, resumed = (
                summary.read(Path(folder, name))["perf"]["perf/peak_memory_mib"] for name in ("fresh", "resumed")
            )
            waits, stall = (logged(Path(folder, name), "perf/checkpoint_stall_s")[-1] for name in ("fresh", "async"))
            figures = [f"{fresh:.0f}", f"{resumed:.0f}", f"{resumed / fresh:.2f}", f"{waits:.2f}", f"{stall:.2f}"]
            rows.append([engine, *figures, f"{stall / waits:.2f}"])
    print(f"GPT-2's 124M shape with AdamW on 2 ranks, saved to {tempfile.gettempdir()}.\n")
    print(
        table(
            ["engine", "fresh peak, MiB", "resumed", "ratio", "synchronous save, s", "asynchronous stall", "ratio"],
            rows,
        )
    )


def _tensor_peak(sizes: dict[str, int], settings: dict[str, Any]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer = CommandTrainer(partial(GPT, **sizes), "causal_lm", init={"mode": "meta"}, **settings)
        for batch in itertools.islice(trainer.batches(RandomTokens(64, sizes["seq_len"], sizes["vocab_size"])), 3):
            trainer.step(batch)
    return allocator_peak(profile)


def allocator_peak(profile: Any) -> int:
    """The most that torch's allocator has had out at once."""
    totals, nodes = [], profile.profiler.kineto_results.experimental_event_tree()
    while nodes:
        node = nodes.pop()
        totals.append(getattr(node.extra_fields, "total_allocated", 0))
        nodes += node.children
    return max(totals)


def plan() -> None:
    rows: list[list[object]] = []
    cases = {
        "mostly weights": ({"seq_len": 32, "width": 512}, 2, {}, "fp32"),
        "mostly activations": ({"seq_len": 256, "width": 128}, 16, {}, "fp32"),
        "bf16, checkpointing": ({"seq_len": 128, "width": 384}, 4, {"activation_checkpointing": True}, "bf16"),
    }
    for name, (sizes, batch_size, options, precision) in cases.items():
        sizes, row = sizes | {"vocab_size": 1024, "layers": 6, "heads": 4}, []
        for engine in (*SHARDED, "ddp"):
            settings = {
                "engine": {"name": engine, **options},
                "precision": {"name": precision},
                "trainer": {"batch_size": batch_size},
            }
            data = {
                "_target_": "harness.data.builtin.RandomTokens",
                "length": 64,
                "seq_len": sizes["seq_len"],
                "vocab_size": 1024,
            }
            specs = {
                "model": {"_target_": "harness.models.gpt.GPT", **sizes},
                "data": {"train": data},
                "plan": {"world_size": 2},
            }
            specs |= {
                "task": {"_target_": "harness.tasks.causal_lm.CausalLM"},
                "optimizer": {"_target_": "torch.optim.AdamW"},
            }
            planned, real = (
                on_ranks(1, estimate, parse(Config, settings | specs))[0].peak,  # autograd must not precede a fork
                on_ranks(2, _tensor_peak, sizes, settings)[0],
            )
            row.append(f"{planned / 2**20:.0f} / {real / 2**20:.0f} ({planned / real - 1:+.0%})")
        rows.append([name, *row])
    print("Planned / measured tensor memory in MiB, of 6-layer GPTs on 2 ranks.\n")
    print(table(["case", *SHARDED, "ddp"], rows))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jobs.preload()
    for part in sys.argv[1:] or ("init", "resume", "plan"):
        {"init": start_up, "resume": resume, "plan": plan}[part]()
