"""Lets the offload code of FSDP1 and fairscale run on CPU ranks, which have no pinned memory."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch


def pinning_optional(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which `Tensor.pin_memory` returns the tensor itself, unless `device` is a GPU."""
    if device.type == "cuda":
        return nullcontext()
    return mock.patch.object(torch.Tensor, "pin_memory", lambda self, *_, **__: self)
