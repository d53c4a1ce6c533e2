"""Wraps a module's `forward` on the instance, so that the module keeps its name, its class and its hooks."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]


class _WrappedForward(partial):
    """A wrapped `forward`. A deep copy of its module gets the original `forward`, bound to the copy."""

    __wrapped__: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def replace_forward(module: nn.Module, forward: Forward) -> None:
    """Make `module` run `forward`. A deep copy of the module runs the original `forward`."""
    module.forward = update_wrapper(_WrappedForward(forward), module.forward)  # type: ignore[method-assign]


def wrap_forward(module: nn.Module, wrapper: Forward, *leading: Any) -> None:
    """Make a call of `module` run `wrapper(*leading, forward, *args, **kwargs)`.

    Here `forward` is the module's present `forward`, and `leading` has any arguments that `wrapper` takes before it.
    """
    replace_forward(module, partial(wrapper, *leading, module.forward))


def has_replaced_forward(module: nn.Module) -> bool:
    """Return whether `forward` was replaced on the instance `module`, other than by `replace_forward`."""
    forward = vars(module).get("forward")
    while isinstance(forward, _WrappedForward):
        forward = forward.__wrapped__
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def with_hidden(args: Any, kwargs: dict[str, Any], change: Callable[[Tensor], Tensor]) -> tuple[Any, dict[str, Any]]:
    """Return a layer's `args` and `kwargs`, with `change` applied to the hidden states.

    The hidden states are the first positional argument or, if there is none, the keyword argument `hidden_states`.
    """
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}


@contextmanager
def shadowing(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Make the attribute `name` of `module` read as `value` inside the `with` block.

    Unlike `setattr`, this also works if the attribute is a parameter, and leaves the parameter registered.
    """
    attributes = vars(module)
    had_attribute, earlier = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_attribute:
            attributes[name] = earlier
        else:
            del attributes[name]
