"""Changes to torch's DataLoader that hold only inside the harness's own loader workers."""

from typing import Any

import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


def collate_in_private_memory() -> None:
    """Keep `default_collate` from stacking tensors into shared memory.

    Each tensor in shared memory has three costs: room in /dev/shm, an open file, and a handshake with the parent
    process. This function does nothing if the user has registered a collate function of their own for tensors.
    """
    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = _stack


def _stack(batch: list[torch.Tensor], **options: Any) -> torch.Tensor:
    is_dense = batch[0].layout is torch.strided and not batch[0].is_nested
    return torch.stack(batch) if is_dense else collate_tensor_fn(batch, **options)
