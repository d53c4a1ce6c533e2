"""Replaces some of the tensors that autograd saves for backward, even if the user's code has hooks for them too.

The engines in `engines/on_demand/` use this module to save a reference to a parameter in place of its unsharded values.

Plain `saved_tensors_hooks` are not enough, for two reasons. torch calls only the innermost pair of hooks, and
`torch.func` refuses to work while any pair is active. So `intercepting` patches two of torch's functions. One patch
wraps the hooks that other code installs. The other removes this module's hooks while `torch.func` runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import graph

from harness.compat.autograd_names import never_compiled, version_of

_push, _pop = torch._C._autograd._push_saved_tensors_default_hooks, torch._C._autograd._pop_saved_tensors_default_hooks


class SavedParamRef(ABC):
    """What autograd keeps in place of a saved tensor that shares a parameter's unsharded memory."""

    __slots__ = ()

    @abstractmethod
    def unpack(self) -> Tensor:
        """Return the tensor that was saved, for backward."""


def require_unchanged(tensor: Tensor, version: int) -> Tensor:
    """Check that a saved `tensor` is still at `version`, and return the tensor.

    Autograd makes this check itself, but not for a tensor that was saved through hooks.

    Raises:
        RuntimeError: The tensor has been changed in place since it was saved. The message is torch's own.
    """
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.type()} {list(tensor.shape)}] is at version {version_of(tensor)}; expected version {version}."
        )
    return tensor


@contextmanager
def intercepting(
    reference_to: Callable[[Tensor], SavedParamRef | None], untracked: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Intercept each tensor that autograd saves inside the block.

    Args:
        reference_to: Returns the reference to save in place of a tensor, or None to save the tensor as usual.
        untracked: Returns a context that is entered wherever tensors cannot be intercepted, as under `torch.func`.
    """
    enter, disable = graph.saved_tensors_hooks.__enter__, graph.disable_saved_tensors_hooks

    @never_compiled
    def pack(tensor: Tensor) -> Any:
        # The tensor is detached, since a node that holds its own output would never be freed.
        return reference_to(tensor) or (tensor.detach(), version_of(tensor))

    @never_compiled
    def unpack(saved: Any) -> Tensor:
        return require_unchanged(*saved) if type(saved) is tuple else saved.unpack()

    def enter_wrapped(hooks: Any) -> None:
        if type(hooks).__module__ == "torch.utils.checkpoint":
            # Activation checkpointing counts the saved tensors, so its hook gets them all, and none is replaced by a
            # reference. That costs little memory, since the hook keeps them only briefly. A Parameter is detached
            # first, because the Parameter object loses its values when the engine reshards it.
            _push(
                lambda tensor: hooks.pack_hook(tensor.detach() if isinstance(tensor, nn.Parameter) else tensor),
                hooks.unpack_hook,
            )
            return
        _push(
            never_compiled(lambda tensor: reference_to(tensor) or hooks.pack_hook(tensor)),
            never_compiled(
                lambda saved: saved.unpack() if isinstance(saved, SavedParamRef) else hooks.unpack_hook(saved)
            ),
        )

    @contextmanager
    def disable_and_step_aside(error_message: str) -> Iterator[None]:
        innermost = torch._C._autograd._top_saved_tensors_default_hooks(True)
        is_innermost = innermost is not None and innermost[0] is pack
        if is_innermost:
            _pop()
        try:
            with untracked(), disable(error_message):
                yield
        finally:
            if is_innermost:
                _push(pack, unpack)

    _push(pack, unpack)
    graph.saved_tensors_hooks.__enter__ = enter_wrapped  # type: ignore[method-assign, assignment]
    graph.disable_saved_tensors_hooks = disable_and_step_aside
    try:
        yield
    finally:
        graph.saved_tensors_hooks.__enter__ = enter  # type: ignore[method-assign]
        graph.disable_saved_tensors_hooks = disable
        _pop()
