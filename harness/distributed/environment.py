"""Reads what torchrun, Slurm and the machine say about this process. This module does not import torch."""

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
    """The place in a job that an external launcher has given this process.

    Such a process is called a task here, as in Slurm. Each task becomes a supervisor: a process that starts one or more
    ranks as its children, and watches them. See `launch.cluster.divide_ranks`.

    Attributes:
        rank: The task's number in the job.
        size: The number of tasks.
        local_rank: The task's number on its machine. None if the launcher does not say, as with pods that set only
            RANK and WORLD_SIZE.
        local_size: The number of tasks on the machine, or None if the launcher does not say.
        host: The host of the job's TCPStore.
        port: The port of the job's TCPStore.
        is_one_rank: Whether the launcher means the task to be exactly one rank, however many GPUs it sees.
    """

    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    host: str
    port: int
    is_one_rank: bool = False


def launcher_rank_info() -> RankInfo | None:
    """Return this process's place in a job, or None if no external launcher has started the process.

    The place is read from the environment variables that torchrun, srun or a Kubernetes pod sets.

    Raises:
        Refusal: The variables are incomplete or malformed.
    """
    env = os.environ
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            local_rank = int(env["LOCAL_RANK"]) if "LOCAL_RANK" in env else None
            local_size = int(env["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in env else None
            address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            return RankInfo(rank, size, local_rank, local_size, *address, is_one_rank=local_rank is not None)
        if local_size := _slurm_tasks_on_node():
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


def _slurm_tasks_on_node() -> int:
    """Return the number of srun's tasks on this machine. The result is 0 if srun has not started several tasks."""
    # SLURM_NTASKS would not do, because sbatch sets that variable even when srun is not used.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) <= 1:
        return 0
    return tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])[int(os.environ["SLURM_NODEID"])]


def first_host(node_list: str) -> str:
    """Return the first name in `node_list`, a Slurm host list such as `gpu[03-07,11],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def tasks_per_node(text: str) -> list[int]:
    """Expand `text`, a Slurm list of task counts such as `2(x3),1`, to `[2, 2, 2, 1]`."""
    return [int(tasks) for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def was_restarted() -> bool:
    """Return whether torchrun, Slurm or submitit may have run this same job before."""
    counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return any(count != "0" for count in counts) or "SUBMITIT_EXECUTOR" in os.environ


def will_be_requeued(signum: int) -> bool:
    """Return whether submitit will run the job again after the stop signal `signum`.

    Slurm sends SIGTERM both to preempt a job and to cancel it, and only a preempted job runs again. To tell the two
    cases apart, this function asks `squeue`, which still lists a preempted job as running.
    """
    executor = os.environ.get("SUBMITIT_EXECUTOR")
    if executor != "slurm" or signum != signal.SIGTERM:
        return executor is not None and signum == signal.SIGUSR2
    query = ["squeue", "--noheader", "--format=%i %A %T", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    jobs_listed = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return f" {os.environ['SLURM_JOB_ID']} RUNNING" in jobs_listed


def interface_towards(host: str) -> str | None:
    """Return the name of the network interface that reaches `host`, or None if that is loopback or unknown.

    By default, gloo picks the interface from this machine's host name, which often resolves to loopback.
    """
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # only looks up the route; nothing is sent
        local_ip = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if not local_ip.startswith("127.") and any(entry.address == local_ip for entry in addresses):
                return name
    return None


@contextlib.contextmanager
def gpus_hidden(hidden: bool) -> Iterator[None]:
    """If `hidden` is true, hide all GPUs from this process and its children inside the block.

    A job on CPU ranks must hide the GPUs. Otherwise torch would open GPU 0 in every rank, and a forked rank would fail
    if the user's modules had queried CUDA when they were imported.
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
    """Return an id that is equal for processes which share a host name and a network namespace."""
    network = Path("/proc/self/ns/net")
    return f"{socket.gethostname()}/{network.stat().st_ino if network.exists() else ''}"


def cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def user_thread_count() -> int | None:
    """Return OMP_NUM_THREADS if the user has set it, and otherwise None.

    If the variable is unset, torchrun sets it to 1. That value does not count as the user's choice.
    """
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        with contextlib.suppress(psutil.Error):
            # The nearest ancestor without torchrun's variables is torchrun itself. psutil returns the environment that
            # a process started with, so it shows OMP_NUM_THREADS as it was before torchrun set a value.
            environments = (parent.environ() for parent in psutil.Process().parents())
            original = next((env for env in environments if "TORCHELASTIC_RUN_ID" not in env), {})
            threads = original.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdigit() else None


def cores_per_rank(local_size: int) -> int:
    """Return the number of cores for each of this machine's `local_size` ranks."""
    tasks = _slurm_tasks_on_node()
    if tasks and "SLURM_CPUS_PER_TASK" in os.environ:  # Slurm has already divided the cores among its tasks
        return max(1, min(cores(), int(os.environ["SLURM_CPUS_PER_TASK"])) * tasks // max(local_size, tasks))
    return max(1, cores() // local_size)
