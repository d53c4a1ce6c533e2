"""What fairscale's FSDP needs in order to run on CPU ranks. CUDA jobs never call `install`.

fairscale orders its work on CUDA streams, and reduce-scatters a 2-D tensor that gloo rejects. Its two modules get a
stand-in for `torch.cuda` and for their two collectives; everything else in them runs as it is.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from fairscale.internal import reduce_scatter_bucketer
from fairscale.nn.data_parallel import fully_sharded_data_parallel

from harness.compat import cpu_collectives


class _Overlay:
    """A module with some names replaced."""

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(vars(module), **names)


def install() -> None:
    def nothing(*_: Any) -> None:
        """CPU work is done when its call returns, so there is nothing to wait for."""

    stream = SimpleNamespace(wait_stream=nothing, synchronize=nothing)
    cuda = SimpleNamespace(
        is_available=lambda: True,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=lambda _: nullcontext(),
        synchronize=nothing,
    )
    fully_sharded_data_parallel.torch = _Overlay(torch, cuda=cuda)
    for module in (fully_sharded_data_parallel, reduce_scatter_bucketer):
        module.dist = _Overlay(
            dist, _all_gather_base=cpu_collectives.all_gather, _reduce_scatter_base=cpu_collectives.reduce_scatter
        )
        module.enable_nccl_base_collectives = True
    torch.Tensor.record_stream = nothing  # type: ignore[method-assign, assignment]
