"""Starting contenders in processes forked from this one, so that none pays for imports or inherits another's state."""

import contextlib
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.cli import main
from harness.errors import first_line
from tests.running import free_port

ENGINES = {
    "ddp": ["engine=ddp"],
    "fsdp2": ["engine=fsdp2"],
    "fsdp1-flat": ["engine=fsdp1", "engine.flatten_parameters=true"],
    "fsdp1": ["engine=fsdp1", "engine.flatten_parameters=false"],
    "fairscale-flat": ["engine=fairscale", "engine.flatten_parameters=true"],
    "fairscale": ["engine=fairscale", "engine.flatten_parameters=false"],
}


def start_command(arguments: list[str]) -> multiprocessing.process.BaseProcess:
    """A `harness` command in a process group of its own, with its ordinary output dropped."""

    def command() -> None:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os._exit(main.run(arguments))

    sys.stdout.flush()
    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    return process


def run_command(arguments: list[str]) -> None:
    process = start_command(arguments)
    process.join()
    if process.exitcode:
        raise RuntimeError(f"harness {' '.join(arguments)} exited with status {process.exitcode}")


def start_ranks(count: int, function: Callable[[], Any]) -> list[multiprocessing.process.BaseProcess]:
    """Call the function in plain processes, with none of the harness. Each has a process group of its own."""
    port = free_port()

    def rank(number: int) -> None:
        place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": 0, "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
        os.setsid()
        torch.set_num_threads(1)  # torch was imported before the variable was set
        function()
        os._exit(0)

    sys.stdout.flush()
    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in range(count)]
    for process in ranks:
        process.start()
    return list(ranks)


def as_under_torchrun(count: int, function: Callable[[], Any], timeout_s: float | None = None) -> Any:
    """Call the function on such ranks. Returns rank 0's result, or raises."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def reporting() -> None:
        try:
            result = function()
        except Exception as error:
            result = RuntimeError(first_line(error))
        if os.environ.get("RANK", "0") == "0":
            sender.send(result)

    ranks = start_ranks(count, reporting)
    sender.close()
    result: Any = RuntimeError("rank 0 died")
    try:
        with contextlib.suppress(EOFError):
            result = receiver.recv() if receiver.poll(timeout_s) else RuntimeError("the time is up")
    finally:
        for process in ranks:
            process.join(2)
            process.kill()
    if isinstance(result, RuntimeError):
        raise result
    return result


def logged(run: Path, tag: str) -> list[float]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[tag] for row in rows if tag in row]


def workload_flags(name: str, task: str, batch_size: int) -> list[str]:
    specs = {"model": "model_of", "data.train": "data_of", "data.val": "data_of"}
    flags = [f"+{key}={{_target_:benchmarks.workloads.{target},workload:{name}}}" for key, target in specs.items()]
    flags += ["trainer.sync_batchnorm=false"]  # so that it computes what the hand-written loops do
    return ["train", *flags, f"task={task}", f"trainer.batch_size={batch_size}", "trainer.max_val_samples=2"]


def table(header: list[str], rows: list[list[object]]) -> str:
    """Markdown, to paste into the docs."""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"
