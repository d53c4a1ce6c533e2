"""`+callbacks=norms`: the norm of each layer's gradients and weights."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from harness.callbacks.options import whole_number

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class Norms:
    """Logs `grad_norm/LAYER`, before clipping, and `weight_norm/LAYER`, after the update, every so many steps.

    A layer is a module that has parameters of its own; or, with `depth`, all that share that many parts of their name.
    """

    makes_requests = False

    def __init__(self, every: int | None = None, depth: int | None = None) -> None:
        self._every, self._depth = whole_number(every, "every"), whole_number(depth, "depth")
        self._gradient_norms: dict[str, float] | None = None

    def on_before_update(self, trainer: "Trainer") -> None:
        """Measure the gradients of a step that is due."""
        if (trainer.steps + 1) % (self._every or trainer.config.trainer.log_every) == 0:
            self._gradient_norms = trainer.gradient_norms()

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """Log them, with the weights."""
        if self._gradient_norms is not None:
            gradients, self._gradient_norms = self._gradient_norms, None
            trainer.log(self._by_layer("grad_norm", gradients) | self._by_layer("weight_norm", trainer.weight_norms()))

    def _by_layer(self, prefix: str, norms: dict[str, float]) -> dict[str, float]:
        layers = defaultdict(list)
        for name, norm in norms.items():
            layers[".".join(name.split(".")[:-1][: self._depth]) or name].append(norm)
        return {f"{prefix}/{layer}": math.hypot(*own) for layer, own in layers.items()}
