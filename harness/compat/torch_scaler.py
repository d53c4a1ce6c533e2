"""torch's ShardedGradScaler, made safe for gradients that are offloaded from a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler


class WaitsForCopies:
    """A mixin for the scalers of torch and fairscale that makes their copies to the host blocking.

    For offloaded gradients both scalers copy the scale to the host asynchronously, and may read the copy too early.
    """

    def _unscale_grads_(self, optimizer: torch.optim.Optimizer, inverse: Tensor, found: Tensor, *rest: Any) -> Any:
        if any(tensor.is_cpu for group in optimizer.param_groups for tensor in group["params"][:1]):
            inverse, found = inverse.cpu(), found.cpu()
        return super()._unscale_grads_(optimizer, inverse, found, *rest)  # type: ignore[misc]


class TorchScaler(WaitsForCopies, ShardedGradScaler):  # type: ignore[misc]
    """torch's ShardedGradScaler, with blocking copies to the host."""
