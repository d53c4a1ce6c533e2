"""fairscale's ShardedGradScaler, with the fixes that the harness needs."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from fairscale.optim.grad_scaler import OptState, ShardedGradScaler, _refresh_per_optimizer_state

from harness.compat.torch_scaler import WaitsForCopies


class FairscaleScaler(WaitsForCopies, ShardedGradScaler):
    """fairscale's scaler, made to work on CPU ranks and on ranks that hold no gradient.

    The inherited `step` fails on fused optimizers. The harness never calls that method, and steps the optimizer itself.

    Args:
        device: The device that the job computes on.
        init_scale: The first loss scale.
        growth_interval: The number of steps without an overflow after which the scale grows.
    """

    def __init__(self, device: torch.device, init_scale: float, growth_interval: int) -> None:
        # fairscale's constructor is skipped, since it would turn scaling off without CUDA.
        scaler: Any = self
        torch.amp.GradScaler.__init__(scaler, device.type, init_scale, growth_interval=growth_interval)
        self._per_optimizer_states: Any = defaultdict(_refresh_per_optimizer_state)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Collective. Unscale the gradients of `optimizer`, and record whether any rank has found an overflow.

        fairscale's own method drops the reduced overflow flag of CPU gradients, and skips the all-reduce on a rank that
        has no gradient.
        """
        found = torch.zeros(1, device=self._scale.device)
        inverse = self._scale.double().reciprocal().float()
        for flag in self._unscale_grads_(optimizer, inverse, found, True).values():
            found += flag.to(found.device)
        # Take the maximum and not the sum, since fairscale's `update` sees an overflow only if the flag is exactly 1.
        dist.all_reduce(found, dist.ReduceOp.MAX)
        self._per_optimizer_states[id(optimizer)].update(
            stage=OptState.UNSCALED, found_inf_per_device={found.device: found}
        )

    def _amp_update_scale_cpu_(self, found_inf: torch.Tensor) -> None:
        super()._amp_update_scale_cpu_(found_inf)
        # fairscale's method leaves an int here, on which `state_dict` fails.
        self._growth_tracker: Any = torch.as_tensor(self._growth_tracker, dtype=torch.int32)
