"""`optimizer=sam`: sharpness-aware minimisation (Foret et al., 2021), as an ordinary torch optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from harness.errors import Refusal, suggest

_BASES = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}


class SAM(torch.optim.Optimizer):
    """Updates the weights with the gradient at a point that lies `rho` uphill from them.

    Args:
        params: The parameters, or their groups.
        base: The optimizer that makes the update: "sgd" or "adamw".
        rho: The distance from the weights to that point, as a Euclidean norm over all parameters together.
        **settings: The arguments of the base optimizer. An argument that is None gets the base optimizer's default.

    Raises:
        Refusal: `base` is unknown.
    """

    def __init__(self, params: Any, base: str = "sgd", rho: float = 0.05, **settings: Any) -> None:
        if base not in _BASES:
            raise Refusal(f"optimizer.base cannot be {base!r}.", suggest(str(base), _BASES))
        settings = {key: value for key, value in settings.items() if value is not None}
        if base == "adamw" and "momentum" in settings:
            settings = {"betas": (settings.pop("momentum"), 0.999)} | settings
        self.base = _BASES[base](params, **settings)
        for group in self.base.param_groups:
            if base == "adamw" and "momentum" in group:
                group["betas"] = (group["momentum"], group["betas"][1])
        super().__init__(self.base.param_groups, self.base.defaults | {"rho": rho})
        self.base.param_groups, self.base.state = self.param_groups, self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `state_dict`. torch replaces the groups and the state, so the base optimizer is given the new ones."""
        super().load_state_dict(state_dict)
        self.base.param_groups, self.base.state = self.param_groups, self.state

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> None:  # type: ignore[override]
        """Make one update. The parameters must have gradients. `closure` must compute new ones in their place."""
        used = [(param, group) for group in self.param_groups for param in group["params"] if param.grad is not None]
        norm = torch.nn.utils.get_total_norm([param.grad for param, _ in used])
        start = [param.clone() for param, _ in used]
        for param, group in used:
            param.add_(param.grad * (group["rho"] / (norm + 1e-12)))
        with torch.enable_grad():
            closure()
        for (param, _), values in zip(used, start, strict=True):
            param.copy_(values)
        self.base.step()
