"""Expert parallelism for transformers' mixtures of experts: each rank holds some of a layer's experts.

Each rank runs the router on its own tokens, and an all-to-all takes each token to the ranks that hold its experts. The
model's own experts module runs there, and a second all-to-all brings the results back. No token is dropped.
"""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from harness.parallel.forwards import Forward, shadowing, wrap_forward
from harness.parallel.groups import Group
from harness.parallel.tensor import Cut


def experts_of(model: nn.Module) -> list[Any]:
    """Return the modules of `model` whose experts can be divided among ranks.

    Such a module is named in the model's `ep_plan`, and each of its parameters stacks one layer's experts along
    dimension 0.
    """
    patterns = [pattern for pattern, style in (getattr(model, "ep_plan", None) or {}).items() if "experts" in style]
    return [
        module
        for path, module in model.named_modules()
        if any(fnmatchcase(path, pattern) for pattern in patterns)
        and {len(parameter) for parameter in module.parameters()} == {getattr(module, "num_experts", None)}
    ]


class ExpertSplit:
    """Divides the experts of `model` among the ranks of `group`.

    Attributes:
        modules: Each layer's experts module.
        cuts: How each parameter of those modules is divided. The engine gives the modules their slices.
        counts_load: Whether a forward adds its routed tokens to the counts that `take_load` returns.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group, self.modules = group, experts_of(model)
        self.cuts = {parameter: Cut(group, 0) for module in self.modules for parameter in module.parameters()}
        self.counts_load = False
        self._loads: dict[nn.Module, Tensor] = {}
        for module in self.modules:
            wrap_forward(module, self._dispatch, module)

    def take_load(self, device: torch.device) -> list[Tensor]:
        """Return, on `device`, how many tokens this rank has sent to each expert of each layer since the last call."""
        loads, self._loads = self._loads, {}
        return [loads.get(module, torch.zeros(module.num_experts, device=device)) for module in self.modules]

    @torch.compiler.disable
    def _dispatch(
        self, module: Any, forward: Forward, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """Collective. Return what `module` would return if this rank held all experts.

        `top_k_index` has each token's chosen experts, and `top_k_weights` has the router's weight for each choice.
        """
        group, own_count = self._group, module.num_experts // self._group.size
        choices = top_k_index.flatten()
        order = choices.argsort(stable=True)
        counts = choices.new_zeros(module.num_experts).index_add_(0, choices, torch.ones_like(choices))
        if self.counts_load:
            self._loads[module] = self._loads.get(module, 0) + counts.float()
        arrived, sent, received = group.exchange_counts(counts.view(group.size, own_count), len(choices))
        tokens = group.all_to_all(hidden_states[order // top_k_index.shape[-1]], sent, received)
        experts = torch.arange(own_count, device=tokens.device).repeat(group.size)
        experts = experts.repeat_interleave(arrived.flatten(), output_size=len(tokens))
        if is_idle := not len(tokens):
            # No token has come to this rank. A dummy token keeps the experts in the autograd graph, so that this rank
            # still joins the backward's collective calls.
            tokens, experts = nn.functional.pad(tokens, (0, 0, 0, 1)), experts.new_zeros(1)
        with shadowing(module, "num_experts", own_count):
            results = forward(tokens, experts[:, None], top_k_weights.new_ones(len(tokens), 1))
        results = group.all_to_all(results[:0] if is_idle else results, received, sent)[order.argsort()]
        return (results.view(*top_k_index.shape, -1) * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)
