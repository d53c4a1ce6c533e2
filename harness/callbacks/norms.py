"""`+callbacks=norms`: logs the norm of each layer's gradients and weights."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from harness.config.parse import setting_value

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class Norms:
    """Logs `grad_norm/LAYER`, measured before clipping, and `weight_norm/LAYER`, measured after the update.

    Args:
        every: The number of steps between reports. It defaults to `trainer.log_every`.
        depth: How many parts of a module's dotted name identify its layer. With 2, `blocks.0.attn` and `blocks.0.mlp`
            both count as the layer `blocks.0`. By default, each module that has parameters of its own is a layer.
    """

    makes_requests = False

    def __init__(self, every: int | None = None, depth: int | None = None) -> None:
        self._every = setting_value(int | None, every, "callbacks.norms.every", least=1)
        self._depth = setting_value(int | None, depth, "callbacks.norms.depth", least=1)
        self._gradient_norms: dict[str, float] | None = None

    def on_before_update(self, trainer: "Trainer") -> None:
        """Collective. Measure the gradients if a report is due at this step."""
        if (trainer.steps + 1) % (self._every or trainer.config.trainer.log_every) == 0:
            # A task with phases makes several updates in a step, and each update adds its parameters' norms.
            self._gradient_norms = (self._gradient_norms or {}) | trainer.gradient_norms()

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """Collective. If the gradients were measured in this step, log the norms of gradients and weights."""
        if self._gradient_norms is not None:
            gradients, self._gradient_norms = self._gradient_norms, None
            trainer.log(self._by_layer("grad_norm", gradients) | self._by_layer("weight_norm", trainer.weight_norms()))

    def _by_layer(self, prefix: str, norms: dict[str, float]) -> dict[str, float]:
        """Combine the parameters' `norms` into one norm for each layer, keyed `prefix/LAYER`."""
        layers = defaultdict(list)
        for name, norm in norms.items():
            module_path = name.split(".")[:-1]
            layers[".".join(module_path[: self._depth]) or name].append(norm)
        return {f"{prefix}/{layer}": math.hypot(*values) for layer, values in layers.items()}
