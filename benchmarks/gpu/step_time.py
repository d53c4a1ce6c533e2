"""The harness beside a hand-written loop on one card, in bf16: python -m benchmarks.gpu.step_time CASE ...

With --small, tiny models stand in for the cases, on any machine.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save_model

from benchmarks import rivals
from benchmarks.running import as_under_torchrun, logged, table, workload_flags
from benchmarks.workloads import LORA_RANK, LR, WORKLOADS
from harness.errors import first_line
from tests.running import ROOT

_STEPS, _WINDOW = 20, 5
_LIMIT_S = 480  # for all the cases of one command


class Case(NamedTuple):
    stand_in: str  # the workload for --small
    engine: str  # ddp, on one card, is compared with a loop that wraps nothing
    compiles: bool  # each takes the compiler a minute or so, which not all cases can have


CASES = {
    "gpt_1b": Case("six_tiny_blocks", "fsdp2", compiles=True),
    "gpt2_124m": Case("tiny", "fsdp2", compiles=True),
    "resnet50": Case("tiny_resnet50", "ddp", compiles=False),
    "gpt_1b_lora": Case("tiny_lora", "ddp", compiles=False),
    "gpt_1b_float8": Case("tiny_float8", "fsdp2", compiles=True),
    "gpt_1b_nf4": Case("tiny_nf4", "ddp", compiles=False),
}


def compare(name: str, case: Case, small: bool, deadline: float) -> list[object]:
    """The row of the table for a workload."""
    work, engine = WORKLOADS[name], case.engine.replace("ddp", "unwrapped")
    loop = partial(rivals.hand_written, work, _STEPS, engine, True, case.compiles, _WINDOW)
    clock = as_under_torchrun(1, loop, left_until(deadline))  # this process never touches CUDA, so it can fork
    theirs = statistics.median(after - before for before, after in itertools.pairwise(clock)) / _WINDOW
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        flags = [
            f"engine={case.engine}",
            "engine.schedule=native",
            f"engine.compile={case.compiles}",
            "launch.nproc=1",
            "launch.threads=1",
            f"optimizer.lr={LR}",
        ]
        flags += [f"trainer.max_steps={_STEPS}", f"trainer.log_every={_WINDOW}", "trainer.check_first_step=false"]
        flags += [
            "log.pictures=false",
            f"trainer.channels_last={work.task == 'classification'}",
            f"hydra.run.dir={run}",
        ]
        flags += ["log.peak_tflops=0.1" if small else "launch.device=cuda"]
        flags += [f"loader.workers={0 if small else rivals.GPU_WORKERS}"]  # as the hand-written loop has
        flags += {"float8": ["precision=float8"], "nf4": ["lora.quantize=nf4"]}.get(work.low_precision, [])
        if work.lora_targets:  # a base comes from a file
            as_under_torchrun(1, lambda: save_model(work.model().bfloat16(), f"{folder}/base.safetensors"))
            flags += [f"lora.rank={LORA_RANK}", f"lora.targets=[{','.join(work.lora_targets)}]"]
            flags += [f"init.weights={folder}/base.safetensors"]
        train(workload_flags(name, work.task, work.batch) + flags, run, deadline)
        ours, mfu = (logged(run, tag)[1:] for tag in ("perf/step_time_s", "perf/mfu"))
        peak, step = logged(run, "perf/peak_memory_mib")[-1], statistics.median(ours)
    shown = f"{statistics.median(mfu):.1%}" if mfu else "unknown"
    return [name, f"{step * 1000:.1f}", f"{theirs * 1000:.1f}", f"{step / theirs:.2f}", shown, f"{peak / 1024:.1f}"]


def train(arguments: list[str], run: Path, deadline: float) -> None:
    """Until its last step is logged. Validating and saving a large model would only take time."""
    with subprocess.Popen([sys.executable, "-m", "harness", *arguments], cwd=ROOT, stdout=sys.stderr) as job:
        try:
            while not ((run / "metrics.jsonl").exists() and len(logged(run, "train/loss")) == _STEPS // _WINDOW):
                if job.poll() is not None or not left_until(deadline):
                    raise RuntimeError(f"exit status {job.returncode}" if job.returncode else "the time is up")
                time.sleep(0.2)
        finally:
            job.kill()  # its ranks end with it


def left_until(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--small", action="store_true")
    options, deadline, status = parser.parse_args(), time.monotonic() + _LIMIT_S, 0
    header = ["Model", "The harness, ms", "Hand-written, ms", "Ratio", "MFU", "Peak memory, GiB"]
    print(table(header, []), end="", flush=True)
    for name in options.cases:
        case = CASES[name]
        try:
            row = compare(case.stand_in if options.small else name, case, options.small, deadline)
        except RuntimeError as error:
            row, status = [name, f"No result: {first_line(error)}", *[""] * (len(header) - 2)], 1
        print(table(header, [row]).splitlines()[-1], flush=True)
    sys.exit(status)
