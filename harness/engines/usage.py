"""Keeping ranks in step when a forward pass does not use every parameter, or every unit.

A parameter that a rank left unused gets a zero gradient there, so that all ranks reduce the same tensors; `used`
lets the update skip those that no rank used, as plain PyTorch does. A unit that only some ranks run cannot be
mended: ranks check with each other whenever they leave the order of the last pass, before any weights are gathered.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness import pulse
from harness.compat.torch_names import tree_flatten, tree_unflatten
from harness.distributed.world import World
from harness.engines.layout import ParamInfo
from harness.errors import listing


class _Anchor(torch.autograd.Function):
    """Passes a unit's outputs through, and can give its parameters zero gradients on the way back."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors[count:]]
        ctx.unused = ()
        return tuple(tensor.detach() for tensor in tensors[:count])  # not views, which could not be changed in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        zeros: list[Tensor | None] = [None] * len(ctx.kinds)
        for position in ctx.unused:
            shape, dtype, device = ctx.kinds[position]
            zeros[position] = torch.zeros(shape, dtype=dtype, device=device)
        return (None, *gradients, *zeros)


class Usage:
    """Follows which units run and which parameters get a gradient, in each pass through the model."""

    def __init__(self, world: World) -> None:
        self.used: set[int] = set()  # the indices of the params that got a gradient on this rank
        self.counts = True  # false for a pass over padding
        self._world = world
        self._anchors: dict[Any, tuple[str, list[ParamInfo]]] = {}
        self._orders: dict[bool, list[str]] = {True: [], False: []}  # of the last pass, with and without gradients
        self._order: list[str] | None = None  # set during a pass
        self._position = 0

    def watch_gradients(self, module: nn.Module, path: str, params: list[ParamInfo]) -> None:
        """Call before wrapping: the hook must see the gathered parameters."""
        module.register_forward_hook(lambda _module, _inputs, output: self._anchor(path, params, output))

    def watch_order(self, wrapper: nn.Module, path: str) -> None:
        """Call after wrapping: the hook must run before the all-gather."""
        wrapper.register_forward_pre_hook(partial(self._follow, f"run {path}"), prepend=True)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Collective. Around one pass through the model."""
        self._order, self._position = self._orders[torch.is_grad_enabled()], 0
        try:
            yield
            self._follow("the end of the model")
        finally:
            self._order = None
            self._anchors.clear()

    def complete(self, loss: Tensor, root: list[ParamInfo]) -> Tensor:
        """Collective. The loss, such that its backward gives a gradient to every parameter of the units that ran."""
        anchored = self._anchor("the root", root, loss)
        left_out = self._trace(anchored)
        self._follow(f"a backward pass without {listing(left_out)}" if left_out else "a full backward pass")
        return anchored if getattr(anchored.grad_fn, "unused", None) else loss

    def _anchor(self, path: str, params: list[ParamInfo], output: Any) -> Any:
        params = [param for param in params if param.trainable]
        if self._order is None or not params or not torch.is_grad_enabled():
            return output
        leaves, structure = tree_flatten(output)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
        if not places:
            return output
        passed = _Anchor.apply(len(places), *(leaves[i] for i in places), *(param.tensor for param in params))
        for place, tensor in zip(places, passed, strict=True):
            leaves[place] = tensor
        self._anchors[passed[0].grad_fn] = (path, params)
        return tree_unflatten(leaves, structure)

    def _follow(self, action: str, *_: Any) -> None:
        if self._order is None:  # a recomputation in backward
            return
        if self._order[self._position : self._position + 1] == [action]:
            pulse.announce(action)
        else:
            self._world.checked_barrier(action)
            self._order[self._position :] = [action]
        self._position += 1

    def _trace(self, loss: Tensor) -> list[str]:
        """Walk the graph to see which parameters the loss depends on. Returns the units that it does not reach."""
        anchors = self._anchors
        reached: set[Any] = {None}
        edges = [(loss.grad_fn, loss.output_nr)]
        while edges:
            node, output = edges.pop()
            if node in anchors:
                reached.add(node)
                if (node, output) not in reached:
                    reached.add((node, output))
                    edges.append(node.next_functions[output])  # type: ignore[union-attr]
            elif node not in reached:
                reached.add(node)
                edges.extend(node.next_functions)  # type: ignore[union-attr]
        # Reentrant checkpointing hides the parameters that it uses from the graph.
        hidden = "CheckpointFunctionBackward" in {kind.__name__ for kind in set(map(type, reached))}
        for node, (_, params) in anchors.items():
            seen = [edge in reached for edge, _ in node.next_functions[-len(params) :]]
            node.unused = [position for position, found in enumerate(seen) if not (found or hidden)]
            self.used.update(param.index for param, found in zip(params, seen, strict=True) if found and self.counts)
        return [path for node, (path, _) in anchors.items() if node not in reached]
