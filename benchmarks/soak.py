"""50 SIGKILLs must not change a run, and 50 short jobs must all exit 0: python -m benchmarks.soak"""

import itertools
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.running import ENGINES, logged, run_command, start_command
from harness.checkpoint import folder
from harness.checkpoint.format.dcp import DcpFolder
from harness.cli import jobs

JOB = ["train", "+experiment=cnn_digits", "model.dropout=0.2", "trainer.max_epochs=null", "trainer.log_every=1"]
JOB += ["trainer.max_val_samples=64", "log.pictures=false"]
TIMES, STEPS = 50, 400


def newest(run: Path) -> int:
    return next(iter(folder.by_step(run / "checkpoints")), 0)


def survive_kills(root: Path) -> None:
    job = [*JOB, "engine=fairscale", "precision=fp16", "trainer.ema_decay=0.9", f"trainer.max_steps={STEPS}"]
    job += ["checkpoint.every=2", "resume=auto"]
    run, calm, chance, mid_save = root / "killed", root / "calm", random.Random(0), 0
    for kill in range(TIMES):
        step, process = newest(run), start_command([*job, f"hydra.run.dir={run}"])
        if kill % 5 == 0:  # any moment of the start and the resume
            time.sleep(chance.uniform(0.05, 1.0))
        else:
            while newest(run) == step and process.is_alive():
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.1))
            while kill % 5 == 1 and not any(run.glob("checkpoints/.*.partial")) and process.is_alive():
                time.sleep(0.0005)
        assert process.pid and process.is_alive(), f"the job ended by itself, with status {process.exitcode}"
        (os.killpg if kill % 2 else os.kill)(process.pid, signal.SIGKILL)
        process.join()
        mid_save += any(run.glob("checkpoints/.*.partial"))
    for target in (run, calm):
        run_command([*job, f"hydra.run.dir={target}"])
    ours, theirs = (DcpFolder(folder.path_of(it / "checkpoints", STEPS)) for it in (run, calm))
    assert ours.shapes == theirs.shapes and all(torch.equal(ours.tensor(it), theirs.tensor(it)) for it in ours.shapes)
    assert all(logged(run, tag) == logged(calm, tag) for tag in ("train/loss", "val/loss"))
    print(f"{TIMES} kills, {mid_save} during a save: all {len(ours.shapes)} tensors and the metrics are bit-identical")


def exit_cleanly(root: Path) -> None:
    for number, flags in zip(range(TIMES), itertools.cycle(ENGINES.values())):
        run_command([*JOB, *flags, "trainer.max_steps=2", f"hydra.run.dir={root}/{number}"])
    print(f"{TIMES} short jobs in a row exited 0")


if __name__ == "__main__":
    jobs.preload()
    import harness.engines.on_demand.fairscale  # noqa: F401  (once, rather than in each job)

    with tempfile.TemporaryDirectory() as scratch:
        survive_kills(Path(scratch))
        exit_cleanly(Path(scratch))
