"""Changes to torch's DataLoader that hold only inside the harness's own loader workers."""

from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map


def collate_in_private_memory() -> None:
    """Keep `default_collate` from stacking into shared memory, which takes room in /dev/shm and a file a tensor."""

    def stack(batch: list[torch.Tensor], **_: Any) -> torch.Tensor:
        return torch.stack(batch)

    default_collate_fn_map[torch.Tensor] = stack
