"""Changes to torch's DataLoader that hold only inside the harness's own loader workers."""

import math
from functools import partial
from typing import Any

import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


def collate_in_private_memory(below_bytes: float = math.inf) -> None:
    """Keep `default_collate` from stacking tensors into shared memory, for results smaller than `below_bytes`.

    Each tensor in shared memory has three costs: room in /dev/shm, an open file, and a handshake with the parent
    process. This function does nothing if the user has registered a collate function of their own for tensors.
    """
    registered = default_collate_fn_map[torch.Tensor]
    if registered is collate_tensor_fn or getattr(registered, "func", None) is _stack:
        default_collate_fn_map[torch.Tensor] = partial(_stack, below_bytes)


def _stack(below_bytes: float, batch: list[torch.Tensor], **options: Any) -> torch.Tensor:
    first = batch[0]
    if first.layout is torch.strided and not first.is_nested and first.nbytes * len(batch) < below_bytes:
        return torch.stack(batch)
    return collate_tensor_fn(batch, **options)
