"""What torchrun, Slurm and the machine say about this process. Does not import torch."""

import contextlib
import os
import re
import socket
from dataclasses import dataclass

import psutil

from harness.errors import Refusal


@dataclass(frozen=True)
class RankInfo:
    """A rank that another launcher has assigned to this process."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str
    port: int


def given_rank() -> RankInfo | None:
    env = os.environ
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            return RankInfo(
                int(env["RANK"]), int(env["WORLD_SIZE"]), *local, env["MASTER_ADDR"], int(env["MASTER_PORT"])
            )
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


def interface_towards(host: str) -> str | None:
    """The network interface that reaches a host. gloo would go by this machine's name, which often means loopback."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # only looks up the route; nothing is sent
        own = probe.getsockname()[0]
        names = (name for name, found in psutil.net_if_addrs().items() if any(it.address == own for it in found))
        return None if own.startswith("127.") else next(names, None)
    return None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_per_rank(local_size: int) -> int:
    """A rank's share of the cores. Slurm has already divided them if it binds each task to its own."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, cores() // local_size)
