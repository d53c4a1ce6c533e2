"""One step's scalars. They cross the ranks in one collective, and reach the host only when somebody reads them."""

import math
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor


class StepStats:
    """Collective."""

    lr: float = 0.0
    loss_scale: float | None = None

    def __init__(self, loss: Tensor, squares: Tensor, samples: int, count: int, used: Tensor) -> None:
        """This rank's shares of the mean loss and of the squared gradient norm, and a flag for each parameter."""
        device = loss.device
        known = torch.tensor([samples, count])
        if device.type == "cuda":
            known, used = (it.pin_memory() if it.is_cpu else it for it in (known.float(), used))
        pieces = [piece.to(device, torch.float32, non_blocking=True).view(-1) for piece in (loss, squares, known, used)]
        self.on_device = torch.cat(pieces)
        dist.all_reduce(self.on_device)
        self._on_host = self.on_device.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    @cached_property
    def _values(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._on_host.tolist()

    @property
    def loss(self) -> float:
        """The mean over the global batch's samples or tokens."""
        return self._values[0]

    @property
    def grad_norm(self) -> float:
        """Before clipping."""
        return math.sqrt(self._values[1])

    @property
    def samples(self) -> int:
        return int(self._values[2])

    @property
    def count(self) -> int:
        return int(self._values[3])

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self._values[1])

    def was_used(self, index: int) -> bool:
        return self._values[4 + index] > 0
