"""Step time of the harness and its rivals on 2 CPU ranks, then start-up time: python -m benchmarks.speed"""

import argparse
import contextlib
import importlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import rivals
from benchmarks.running import ENGINES, as_under_torchrun, logged, run_command, table, workload_flags
from benchmarks.workloads import LR, WORKLOADS
from harness.cli import jobs
from tests.running import ROOT, free_port

_WARM_UP = 3


def harness_steps(workload: str, steps: int, flags: list[str]) -> list[float]:
    """The whole product: watchdog, guards, and metrics and TensorBoard at every step."""
    work = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as run:
        settings = [f"trainer.max_steps={steps}", "trainer.log_every=1", f"optimizer.lr={LR}", f"hydra.run.dir={run}"]
        ranks = ["launch.nproc=2", "launch.device=cpu", "launch.threads=1", "loader.workers=0", "log.pictures=false"]
        run_command([*workload_flags(workload, work.task, 2 * work.batch), *settings, *ranks, *flags])
        return logged(Path(run), "perf/step_time_s")[_WARM_UP:]


def rival_steps(rival: Callable[..., list[float]], workload: str, steps: int, engine: str) -> list[float]:
    clock = as_under_torchrun(2, partial(rival, WORKLOADS[workload], steps, engine))
    return [after - before for before, after in itertools.pairwise(clock[_WARM_UP - 1 :])]


def step_times(workload: str, steps: int, rounds: int, only: list[str]) -> None:
    contenders: dict[tuple[str, str], Callable[[], list[float]]] = {}
    for engine, flags in ENGINES.items():
        contenders[engine, "harness"] = partial(harness_steps, workload, steps, flags)
        others = {"hand-written": rivals.hand_written}
        if engine in ("ddp", "fsdp1", "fsdp2"):
            others |= {"Lightning": rivals.with_lightning, "accelerate": rivals.with_accelerate}
        for name, rival in others.items():
            contenders[engine, name] = partial(rival_steps, rival, workload, steps, engine)
    for option in ("precision=bf16", "precision=fp16"):
        contenders[f"fsdp1-flat {option}", "harness"] = partial(
            harness_steps, workload, steps, [*ENGINES["fsdp1-flat"], option]
        )
    contenders = {key: it for key, it in contenders.items() if not only or set(only) & {*key}}
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds):  # in turn, so that a slow minute of the machine falls on all alike
        for key, contender in list(contenders.items()):
            try:
                times[key] += contender()
            except RuntimeError as error:
                print(f"{key[1]} does not run {key[0]} here: {error}")
                del contenders[key]
    medians = {key: statistics.median(times[key]) for key in contenders}
    rows: list[list[object]] = []
    for engine, name in contenders:
        low, _, high = statistics.quantiles(times[engine, name], n=4)
        ours = medians.get((engine.split()[0], "harness"), float("nan"))
        ratio = medians[engine, name] / ours if name == "harness" else ours / medians[engine, name]
        against_ddp = f"{medians[engine, name] / medians.get(('ddp', name), float('nan')):.2f}"
        spread = f"{low * 1000:.0f} to {high * 1000:.0f}"
        rows.append([engine, name, f"{medians[engine, name] * 1000:.0f}", spread, f"{ratio:.2f}", against_ddp])
    print(f"\n{workload}: {rounds} rounds of {steps - _WARM_UP} steps. Ratio: harness to rival, or option to none.\n")
    print(table(["engine", "loop", "median ms", "quartiles", "ratio", "against its DDP"], rows))


def start_up(rounds: int) -> None:
    def until_first_step(command: list[str]) -> float:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, cwd=ROOT) as job:
            next(line for line in job.stdout or () if line.startswith("step 1"))
            elapsed = time.perf_counter() - started
            job.communicate()
        return elapsed

    def until_exit(command: list[str]) -> float:
        started = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True, cwd=ROOT)
        return time.perf_counter() - started

    times = defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as run:
            job = [sys.executable, "train.py", "+experiment=gpt_bytes", "+debug=step", "launch.nproc=2"]
            job += ["launch.device=cpu", "model.layers=2", "model.width=32", "data.seq_len=16", "trainer.batch_size=4"]
            torchrun = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nproc-per-node=2",
                f"--master-port={free_port()}",
            ]
            times["bare torchrun script, to its first step"].append(until_first_step([*torchrun, "benchmarks/bare.py"]))
            times["train.py, to its first step"].append(until_first_step([*job, f"hydra.run.dir={run}/first"]))
            times["one tiny job"].append(until_exit([*job, f"hydra.run.dir={run}/one"]))
            times["a sweep of 8"].append(until_exit([*job, "-m", "seed=range(8)", f"hydra.sweep.dir={run}/sweep"]))
            times["train.py --help"].append(until_exit([sys.executable, "train.py", "--help"]))
    rows: list[list[object]] = [
        [name, f"{statistics.median(it):.2f}", f"{min(it):.2f} to {max(it):.2f}"] for name, it in times.items()
    ]
    print(table(["command", "median s", "range"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["transformer", "resnet18", "start-up"])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[], help="engines or loops")
    options = parser.parse_args()
    jobs.preload()
    for package in ("fairscale.nn", "lightning", "accelerate"):
        with contextlib.suppress(ImportError):  # without the rivals extra, their rows say so
            importlib.import_module(package)
    for part in options.parts:
        start_up(options.rounds) if part == "start-up" else step_times(
            part, options.steps, options.rounds, options.only
        )
