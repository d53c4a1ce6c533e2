"""Taking over some of the tensors that autograd saves for backward, whatever hooks the user's code has for them.

torch calls only the innermost pair of `saved_tensors_hooks`, and `torch.func` refuses to work while there is any. So
for the length of a pass, two of torch's names are patched: hooks that others enter are wrapped, and ours step aside
for `torch.func`.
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


class Claim(ABC):
    """What is kept in place of a saved tensor."""

    __slots__ = ()

    @abstractmethod
    def redeem(self) -> Tensor:
        """The tensor, for backward."""


def require_unchanged(tensor: Tensor, version: int) -> Tensor:
    """autograd's own check of a saved tensor, which it leaves out when there are hooks."""
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{tensor.type()} {list(tensor.shape)}] is at version {version_of(tensor)}; expected version {version}."
        )
    return tensor


@contextmanager
def claiming(
    claim: Callable[[Tensor], Claim | None], unseen: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Offer `claim` each tensor that is saved inside the block. `unseen` is entered wherever that is not possible."""
    enter, disable = graph.saved_tensors_hooks.__enter__, graph.disable_saved_tensors_hooks

    @never_compiled
    def pack(tensor: Tensor) -> Any:
        # Detached, since a node that holds its own output would never be freed.
        return claim(tensor) or (tensor.detach(), version_of(tensor))

    @never_compiled
    def unpack(saved: Any) -> Tensor:
        return require_unchanged(*saved) if type(saved) is tuple else saved.redeem()

    def enter_behind_ours(hooks: Any) -> None:
        if type(hooks).__module__ == "torch.utils.checkpoint":
            # It counts the tensors, and keeps them only briefly. But it must not keep a parameter, whose values may go.
            _push(lambda it: hooks.pack_hook(it.detach() if isinstance(it, nn.Parameter) else it), hooks.unpack_hook)
            return
        _push(
            never_compiled(lambda tensor: claim(tensor) or hooks.pack_hook(tensor)),
            never_compiled(lambda saved: saved.redeem() if isinstance(saved, Claim) else hooks.unpack_hook(saved)),
        )

    @contextmanager
    def disable_ours_too(error_message: str) -> Iterator[None]:
        innermost = torch._C._autograd._top_saved_tensors_default_hooks(True)
        are_ours = innermost is not None and innermost[0] is pack
        if are_ours:
            _pop()
        try:
            with unseen(), disable(error_message):
                yield
        finally:
            if are_ours:
                _push(pack, unpack)

    _push(pack, unpack)
    graph.saved_tensors_hooks.__enter__ = enter_behind_ours  # type: ignore[method-assign, assignment]
    graph.disable_saved_tensors_hooks = disable_ours_too
    try:
        yield
    finally:
        graph.saved_tensors_hooks.__enter__ = enter  # type: ignore[method-assign]
        graph.disable_saved_tensors_hooks = disable
        _pop()
