"""Letting the offload code of FSDP1 and fairscale run on CPU ranks, which have no pinned memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def pinning_optional(device: torch.device) -> Iterator[None]:
    """On CPU ranks, `Tensor.pin_memory` returns the tensor itself inside the block."""
    if device.type == "cuda":
        yield
        return
    torch.Tensor.pin_memory = lambda self, *_, **__: self  # type: ignore[method-assign]
    try:
        yield
    finally:
        del torch.Tensor.pin_memory  # uncovers the inherited method
