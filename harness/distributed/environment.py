"""What torchrun, Slurm and the machine say about this process. Does not import torch."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.errors import Refusal


@dataclass(frozen=True)
class RankInfo:
    """The place that another launcher has given this process. torchrun calls it a rank, and Slurm a task."""

    rank: int
    size: int
    local_rank: int | None  # None if the launcher does not say, as with pods that set only RANK and WORLD_SIZE
    local_size: int | None
    host: str
    port: int
    is_one_rank: bool = False  # whether the launcher means exactly one rank by it, however many GPUs it sees


def given_rank() -> RankInfo | None:
    """What torchrun, srun or a pod's variables say about this process. None if it runs on its own."""
    env = os.environ
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            local_rank, local_size = (int(env[it]) if it in env else None for it in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
            meeting_point = env["MASTER_ADDR"], int(env["MASTER_PORT"])
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            return RankInfo(rank, size, local_rank, local_size, *meeting_point, is_one_rank=local_rank is not None)
        # An sbatch script has SLURM_NTASKS too, but only srun starts a step.
        if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            local_size = tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
            step_port = 15000 + (int(env["SLURM_JOB_ID"]) * 31 + int(env["SLURM_STEP_ID"])) % 15000
            return RankInfo(
                int(env["SLURM_PROCID"]),
                int(env["SLURM_STEP_NUM_TASKS"]),
                int(env["SLURM_LOCALID"]),
                local_size,
                env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"]),
                int(env.get("MASTER_PORT", step_port)),
            )
    except (KeyError, ValueError) as error:
        raise Refusal(
            f"the environment describes a rank of a larger job, but {error} is missing or wrong.",
            "Start the job with torchrun or srun, or unset RANK and WORLD_SIZE.",
        ) from None
    return None


def first_host(node_list: str) -> str:
    """The first name of a Slurm host list such as `gpu[03-07,11],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def tasks_per_node(text: str) -> list[int]:
    """Slurm's `2(x3),1` as `[2, 2, 2, 1]`."""
    return [int(tasks) for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def was_restarted() -> bool:
    """Whether torchrun, Slurm or submitit may have run this very job before."""
    counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return any(count != "0" for count in counts) or "SUBMITIT_EXECUTOR" in os.environ


def will_be_requeued(signum: int) -> bool:
    """Whether submitit is to run the job again after this stop signal.

    Slurm sends SIGTERM both to preempt and to cancel. Only a job that it is preempting still counts as running.
    """
    executor = os.environ.get("SUBMITIT_EXECUTOR")
    if executor != "slurm" or signum != signal.SIGTERM:
        return executor is not None and signum == signal.SIGUSR2
    query = ["squeue", "--noheader", "--format=%i %A %T", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    jobs_listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return f" {os.environ['SLURM_JOB_ID']} RUNNING" in jobs_listed


def interface_towards(host: str) -> str | None:
    """The network interface that reaches a host. gloo would go by this machine's name, which often means loopback."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # only looks up the route; nothing is sent
        own = probe.getsockname()[0]
        names = (name for name, found in psutil.net_if_addrs().items() if any(it.address == own for it in found))
        return None if own.startswith("127.") else next(names, None)
    return None


@contextlib.contextmanager
def gpus_hidden(hidden: bool) -> Iterator[None]:
    """Hide all GPUs from this process and its children inside the block, for a job on CPU ranks.

    torch would otherwise open GPU 0 in every rank, and fail in a forked one if the user's imports had asked for CUDA.
    """
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    if hidden:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        yield
    finally:
        if hidden and before is None:
            del os.environ["CUDA_VISIBLE_DEVICES"]
        elif hidden and before is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = before


def machine_id() -> str:
    """The same for processes that share a host name and a loopback interface."""
    network = Path("/proc/self/ns/net")
    return f"{socket.gethostname()}/{network.stat().st_ino if network.exists() else ''}"


def cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def chosen_threads() -> int | None:
    """The user's OMP_NUM_THREADS. torchrun sets that to 1 where it is not set, which is nobody's choice."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with contextlib.suppress(psutil.Error):
            # The nearest process that torchrun has not started is torchrun. This is its environment at its start.
            environments = (parent.environ() for parent in psutil.Process().parents())
            torchruns = next((it for it in environments if "TORCHELASTIC_RUN_ID" not in it), {})
            threads = torchruns.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdigit() else None


def cores_per_rank(local_size: int) -> int:
    """A rank's share of the cores. Slurm has already divided them if it binds each task to its own."""
    env = os.environ
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_CPUS_PER_TASK" in env:
        tasks = tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
        return max(1, min(cores(), int(env["SLURM_CPUS_PER_TASK"])) * tasks // max(local_size, tasks))
    return max(1, cores() // local_size)
