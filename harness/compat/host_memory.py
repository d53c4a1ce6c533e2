"""Letting the offload code of FSDP1 and fairscale run on CPU ranks, which have no pinned memory and no streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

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


class _Stream(torch.cpu.Stream):
    def synchronize(self) -> None:
        """CPU work is done when its call returns."""


def cpu_with_synchronisable_stream(device_handle: Any) -> Any:
    """FSDP1's handle on the CPU, but with the `current_stream().synchronize()` that it calls under offload."""
    stream = _Stream()
    names = {name: getattr(device_handle, name) for name in dir(torch.cpu) if not name.startswith("__")}
    return SimpleNamespace(**names | {"current_stream": lambda *_: stream})
