"""Time to the first step, of a job and of a sweep: python -m benchmarks.start_up"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

from benchmarks.running import table
from tests.running import ROOT, free_port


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
    start_up(rounds=3)
