"""The CUDA tests, then the harness beside a hand-written compiled loop on one card: python -m benchmarks.gpu

It needs no network. With --small it checks itself on a tiny model, on any machine.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import rivals
from benchmarks.running import as_under_torchrun, logged, table, workload_flags
from benchmarks.workloads import LR, WORKLOADS
from tests.running import ROOT

_STEPS, _WINDOW = 30, 5


def compare(name: str, small: bool) -> list[object]:
    work = WORKLOADS[name]
    # This process never touches CUDA, so it can fork.
    clock = as_under_torchrun(
        1, partial(rivals.hand_written, work, _STEPS, "fsdp2", tuned_for_gpu=True, log_every=_WINDOW)
    )
    theirs = statistics.median(after - before for before, after in itertools.pairwise(clock)) / _WINDOW
    with tempfile.TemporaryDirectory() as run:
        settings = ["engine.compile=true", "launch.nproc=1", f"optimizer.lr={LR}", "log.pictures=false"]
        settings += [f"trainer.max_steps={_STEPS}", f"trainer.log_every={_WINDOW}", f"hydra.run.dir={run}"]
        settings += ["log.peak_tflops=0.1"] if small else ["launch.device=cuda"]
        flags = workload_flags(name, work.task, work.batch)
        subprocess.run([sys.executable, "-m", "harness", *flags, *settings], check=True, cwd=ROOT, stdout=sys.stderr)
        ours = statistics.median(logged(Path(run), "perf/step_time_s")[1:])
        mfu = logged(Path(run), "perf/mfu")[1:]
    shown = f"{statistics.median(mfu):.1%}" if mfu else "unknown card"
    return [name, f"{ours * 1000:.1f}", f"{theirs * 1000:.1f}", f"{ours / theirs:.2f}", shown]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/cuda"]
    # `make test` has the cases that would need simulated GPUs here, and they take minutes.
    status = subprocess.call(tests, cwd=ROOT, env=os.environ | {"REAL_GPUS_ONLY": "1"})
    rows = [compare(name, small) for name in (["tiny"] if small else ["gpt2_124m", "gpt_1b"])]
    print(table(["model", "harness ms", "hand-written ms", "ratio", "MFU"], rows))
    sys.exit(status)
