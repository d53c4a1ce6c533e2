"""Letting the offload code of FSDP1 and fairscale run on CPU ranks, where memory cannot be pinned."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def pinning_optional(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        yield
        return
    torch.cpu.Stream.synchronize = lambda _: None  # type: ignore[attr-defined]  # FSDP1 calls it after each backward
    torch.Tensor.pin_memory = lambda self, *_, **__: self  # type: ignore[method-assign]
    try:
        yield
    finally:
        del torch.Tensor.pin_memory  # uncovers the inherited method
