"""Wrapping a module in FSDP2 or DDP so that its gradients are summed over the ranks, and not averaged.

The harness weighs each micro-batch's loss by its fraction of the whole batch, so the sum is already the batch's mean.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness.distributed.cpu import shared_memory
from harness.distributed.watchdog import gpu
from harness.distributed.world import World

T = TypeVar("T")


def summing_fsdp2(module: nn.Module, world: World, offloads: bool, **options: Any) -> Any:
    """Apply `fully_shard` to `module`, and return the module. FSDP2 then sums its gradients, and does not average them.

    Args:
        module: The module to shard.
        world: The job's ranks. If they run on CPUs, FSDP2 is given the harness's collectives for CPU ranks.
        offloads: Whether to keep the shards in host memory.
        **options: The other arguments of `fully_shard`.
    """
    offload_policy = CPUOffloadPolicy(pin_memory=world.device.type == "cuda") if offloads else OffloadPolicy()
    sharded: Any = fully_shard(module, offload_policy=offload_policy, **options)
    if world.size > 1:
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    if world.device.type == "cpu":
        use_cpu_collectives(sharded)
    return sharded


def use_cpu_collectives(module: Any) -> None:
    """Make an FSDP2 `module` use the harness's all-gather and reduce-scatter for CPU ranks."""
    module.set_custom_all_gather(_CpuAllGather())
    module.set_custom_reduce_scatter(_CpuReduceScatter())


class DdpRoot(nn.Module):
    """The module that DDP wraps in place of the user's model. It holds the `parameters` whose gradients DDP sums."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], T]) -> T:
        """Return `compute()`. A call through the DDP wrapper prepares DDP for one backward."""
        return compute()


def summing_ddp(module: nn.Module, world: World) -> DistributedDataParallel:
    """Collective. Wrap `module` in a DDP that sums gradients over `world`, and makes no other collective call.

    DDP need not broadcast the weights, since all ranks start from equal weights. It need not broadcast the buffers
    either, since the harness reconciles the ranks' buffers itself whenever it reads them.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch 2.11 lacks the new name of broadcast_buffers
        ddp = DistributedDataParallel(module, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True)
    shares_memory = world.device.type == "cpu" and world.size == world.local_size
    ddp.register_comm_hook(None, sum_in_shared_memory if shares_memory else _sum)
    return ddp


def sum_in_shared_memory(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Collective. Sum a DDP `bucket` over the CPU ranks of one machine, and return a completed future."""
    shared_memory.all_reduce(bucket.buffer())
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _sum(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Collective. Start to sum a DDP `bucket` over all ranks, and return the future."""
    gpu.mark()
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


class _Allocator:
    """The `allocate` method that FSDP2 requires of a custom collective."""

    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _CpuAllGather(_Allocator):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        shared_memory.all_gather(output_tensor, input_tensor, group)


class _CpuReduceScatter(_Allocator):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        shared_memory.reduce_scatter(output_tensor, input_tensor, group)
