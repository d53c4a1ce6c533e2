"""The collective calls that both schedules give to FSDP2 and DDP. Gradients are summed, and never averaged."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from harness.compat import cpu_collectives
from harness.distributed.watchdog import gpu
from harness.distributed.world import World


def configure_fsdp2(module: FSDPModule, world: World) -> None:
    """Have a module that `fully_shard` has wrapped sum its gradients; on CPU ranks, through shared memory."""
    if world.data_size > 1:
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    if world.device.type == "cpu":
        use_cpu_collectives(module)


def use_cpu_collectives(module: Any) -> None:
    """Give a module that `fully_shard` has wrapped the all-gather and the reduce-scatter for CPU ranks."""
    module.set_custom_all_gather(_AllGather())
    module.set_custom_reduce_scatter(_ReduceScatter())


def summing_ddp(module: nn.Module, world: World) -> DistributedDataParallel:
    """Collective. DDP that sends nothing but gradients.

    Ranks start from the same weights already, and buffers are reconciled only when they are read.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch 2.11 lacks the new name of broadcast_buffers
        ddp = DistributedDataParallel(module, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True)
    shares_memory = world.device.type == "cpu" and world.size == world.local_size
    ddp.register_comm_hook(None, sum_in_shared_memory if shares_memory else _sum)
    return ddp


def sum_in_shared_memory(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's communication hook for the CPU ranks of one machine."""
    cpu_collectives.all_reduce(bucket.buffer())
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _sum(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gpu.mark()
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


class _Buffers:
    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Buffers):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        cpu_collectives.all_gather(output_tensor, input_tensor, group)


class _ReduceScatter(_Buffers):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        cpu_collectives.reduce_scatter(output_tensor, input_tensor, group)
