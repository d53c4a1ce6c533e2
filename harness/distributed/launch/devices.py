"""Decides which device a job runs on, how many ranks it starts, and which GPU each rank takes."""

import os
import socket
from dataclasses import dataclass

import psutil
import torch

from harness.config.schema import LaunchConfig
from harness.distributed import environment
from harness.distributed.store import StoreClient
from harness.errors import Refusal, listing

_MIN_RANK_BYTES = 200 * 2**20  # the memory that an idle CPU rank takes


@dataclass(frozen=True)
class Placement:
    """The `device_type` of a job, and the number `nproc` of ranks for this process to start.

    An external launcher may limit the process to one rank, whatever `nproc` is; see `cluster.divide_ranks`.
    """

    device_type: str
    nproc: int


def resolve_placement(config: LaunchConfig) -> Placement:
    """Resolve the device and the number of ranks in `config` against this machine, without initialising CUDA.

    Raises:
        Refusal: The config asks for GPUs that the machine lacks, or for more ranks than it can run.
    """
    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.device == "cuda" and not gpus:
        raise Refusal("launch.device=cuda, but torch finds no GPU on this machine.", "Use launch.device=cpu or auto.")
    nproc = 1 if config.in_process else config.nproc or max(gpus, 1)
    # Under an external launcher, this process starts at most one rank for each GPU, or else one CPU rank.
    if environment.launcher_rank_info() is not None:
        return Placement("cuda", min(nproc, gpus)) if gpus else Placement("cpu", 1)
    if gpus and nproc > gpus:
        raise Refusal(
            f"launch.nproc={nproc}, but this machine has {gpus} GPU(s) and each rank needs its own.",
            f"Use launch.nproc={gpus}, or launch.device=cpu.",
        )
    cores, memory = environment.cores(), psutil.virtual_memory().total
    if nproc > min(max(128, 4 * cores), memory // _MIN_RANK_BYTES):
        raise Refusal(
            f"launch.nproc={nproc} is more ranks than this machine can run: it has {cores} core(s) and "
            f"{memory / 2**30:.0f} GiB.",
            f"Use launch.nproc={cores}. To estimate a large job, use `harness plan` with plan.world_size={nproc}.",
        )
    return Placement("cuda" if gpus else "cpu", nproc)


def choose_gpu(
    store: StoreClient, rank: int, size: int, local_rank: int, nproc: int | None
) -> tuple[torch.device, list[str]]:
    """Collective. Choose this rank's GPU, and make it the current device.

    GPUs are told apart by their UUIDs, since under Slurm the index 0 may mean a different GPU in each process.

    Args:
        store: The rank's client of the job's store.
        rank: This rank's number.
        size: The number of ranks in the job.
        local_rank: This rank's number on its machine, which picks the GPU.
        nproc: The setting `launch.nproc`, which decides the advice about idle GPUs.

    Returns:
        The device, and a list that has a note for the user if some GPUs stay idle.

    Raises:
        Refusal: Two ranks would share a GPU.
    """
    host, count = socket.gethostname(), torch.cuda.device_count()
    visible = [_gpu_id(index) for index in range(count)]
    store.post(f"gpus/{rank}", (host, visible[local_rank % count], visible))
    if rank == 0:
        store.post("gpus/verdict", _check_choices(store.wait_for_many(f"gpus/{other}" for other in range(size)), nproc))
    verdict = store.wait_for("gpus/verdict")
    if isinstance(verdict, Refusal):
        raise verdict
    device = torch.device("cuda", local_rank % count)
    torch.cuda.set_device(device)
    return device, verdict


def _gpu_id(index: int) -> str:
    """Return a GPU's UUID or, if the driver gives only zeros, its number on the machine."""
    uuid = str(torch.cuda.get_device_properties(index).uuid)
    if uuid.strip("0-"):
        return uuid
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)


def _check_choices(choices: list[tuple[str, str, list[str]]], nproc: int | None) -> Refusal | list[str]:
    """Return a Refusal if two ranks have chosen the same GPU, and otherwise the notes about idle GPUs.

    `choices` has each rank's host name, chosen GPU and visible GPUs.
    """
    owners: dict[tuple[str, str], int] = {}
    for rank, (host, chosen, visible) in enumerate(choices):
        if (other := owners.setdefault((host, chosen), rank)) != rank:
            return Refusal(
                f"ranks {other} and {rank} would share one GPU on {host}, where they see {len(visible)} GPU(s).",
                "Start no more ranks on a machine than it has GPUs, or use launch.device=cpu.",
            )
    idle = {(host, gpu) for host, _, visible in choices for gpu in visible} - set(owners)
    if not idle:
        return []
    cure = "set launch.nproc=null" if nproc else "start one task per GPU or, under srun, one task per machine"
    used = f"the job uses {len(owners)} of the {len(owners) + len(idle)} GPUs that it was given"
    return [f"{used}, leaving some idle on {listing(sorted({host for host, _ in idle}), 3)}; to use all, {cure}"]
