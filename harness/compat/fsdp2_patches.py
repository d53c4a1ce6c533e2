"""A mend of torch's `fully_shard` on CUDA."""

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from harness.compat.overlay import Overlay


def wait_for_unused_prefetch() -> None:
    """Backward prefetches the weights of a frozen unit that it then never runs, and frees them at its end.

    It first waits for that all-gather, but on a `torch.accelerator` stream, which ignores a CUDA event. The memory is
    then reused while NCCL writes to it. So that one module is given CUDA's own streams.
    """
    accelerator = Overlay(torch.accelerator, current_stream=torch.cuda.current_stream)
    _fsdp_param_group.torch = Overlay(torch, accelerator=accelerator)  # type: ignore[assignment]
