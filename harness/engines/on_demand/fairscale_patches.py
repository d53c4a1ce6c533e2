"""The patches that let fairscale's FSDP run with current torch, and on CPU ranks.

They affect only fairscale's own modules and its own streams.
"""

import warnings
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from fairscale.internal import reduce_scatter_bucketer
from fairscale.nn.data_parallel import fully_sharded_data_parallel

from harness.compat.overlay import Overlay
from harness.compat.torch_names import all_gather_single, reduce_scatter_single
from harness.distributed.cpu import shared_memory


class _CpuStream:
    """A stand-in for a CUDA stream. CPU work is done when its call returns, so there is nothing to wait for."""

    def wait_stream(self, _other: object) -> None:
        pass

    def synchronize(self) -> None:
        pass


def install(device_type: str = "cpu") -> None:
    """Patch fairscale for ranks of this `device_type`. Call this before wrapping a model.

    fairscale calls collectives by names that torch has deprecated, so those names are pointed at the current functions.
    On CPU ranks they are pointed at the harness's collectives instead, since gloo rejects fairscale's 2-D
    reduce-scatter. On CPU ranks fairscale also gets stand-ins for the CUDA streams on which it orders its work.
    """
    warnings.filterwarnings("ignore", module=r"fairscale\.", message=".*deprecated")  # no user can act on these
    gather: Any
    scatter: Any
    if device_type == "cpu":
        gather, scatter = shared_memory.all_gather, shared_memory.reduce_scatter
        _stand_in_for_cuda()
    else:
        gather, scatter = all_gather_single, reduce_scatter_single
    for module in (fully_sharded_data_parallel, reduce_scatter_bucketer):
        module.dist = Overlay(dist, _all_gather_base=gather, _reduce_scatter_base=scatter)
        module.enable_nccl_base_collectives = True


@cache
def _stand_in_for_cuda() -> None:
    """Give fairscale's FSDP a fake `torch.cuda`, and make `Tensor.record_stream` ignore the fake stream."""
    stream, record_stream = _CpuStream(), torch.Tensor.record_stream
    cuda = SimpleNamespace(
        is_available=lambda: True,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=lambda _: nullcontext(),
        synchronize=stream.synchronize,
    )
    fully_sharded_data_parallel.torch = Overlay(torch, cuda=cuda)

    def record_unless_stand_in(tensor: torch.Tensor, s: Any) -> None:
        if s is not stream:
            record_stream(tensor, s)

    torch.Tensor.record_stream = record_unless_stand_in  # type: ignore[method-assign, assignment]
