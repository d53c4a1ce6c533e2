"""Refuses a loss that depends on a learnable tensor which no optimizer would train."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from harness.compat.autograd_names import no_torch_function
from harness.engines.base import Engine
from harness.engines.plain_state import is_user_class
from harness.engines.python_state import classes_and_files
from harness.errors import Refusal, listing

# The engines of all Trainers, since one Trainer's loss may use another Trainer's model, as in a GAN.
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class UntrainedTensors:
    """The tensors that require a gradient and that the user's code keeps, in attributes, closures or globals.

    Build this object before the first forward, so that it does not include the tensors that a forward creates.

    Args:
        engine: The engine that holds the model. It must have been passed to `count_as_trained`.
        task: The user's task object.
    """

    def __init__(self, engine: Engine, task: Any) -> None:
        roots = {"task": task, "model": engine.model}
        roots |= {holder.__name__: holder for holder in classes_and_files([task, *engine.tree.modules()])}
        seen: set[int] = set()
        with no_torch_function():
            found = (entry for name, root in roots.items() for entry in _learnable_in(root, name, seen, depth=8))
            self._kept = {id(tensor): (name, tensor) for name, tensor in found}  # holding the tensor keeps its id valid

    @staticmethod
    def count_as_trained(engine: Engine) -> None:
        """Make `require_none_in` treat the parameters of `engine` as trained, in the loss of any Trainer."""
        _engines.add(engine)

    def require_none_in(self, loss: Tensor) -> None:
        """Refuse `loss` if its graph has a leaf that no engine trains.

        A leaf counts only if it is a Parameter, or a tensor that the user's code already kept when this object was
        built. Any other leaf is taken to be a temporary.
        """
        trained = {id(tensor) for engine in _engines for tensor in (*engine.tree.parameters(), *engine.leaves)}
        untrained: list[str] = []
        with no_torch_function():
            for leaf in _leaves_of(loss):
                if id(leaf) in trained:
                    continue
                if id(leaf) in self._kept:
                    untrained.append(self._kept[id(leaf)][0])
                elif isinstance(leaf, nn.Parameter):
                    untrained.append(f"a Parameter of shape {list(leaf.shape)}")
        if untrained:
            raise Refusal(
                f"the loss depends on {listing(sorted(untrained), 3)}, which would not be trained or saved.",
                "Create each such tensor in a constructor, as an nn.Parameter of the model, the task or one of their "
                "modules. If it is not meant to learn, call requires_grad_(False) on it.",
            )


def _leaves_of(loss: Tensor) -> list[Tensor]:
    """Return the tensors into which a backward from `loss` would accumulate gradients."""
    seen: set[Any] = set()
    frontier: set[Any] = {loss.grad_fn}
    while frontier := frontier - seen - {None}:
        seen |= frontier
        frontier = {child for node in frontier for child, _ in node.next_functions}
    return [node.variable for node in seen if hasattr(node, "variable")]


def _learnable_in(value: Any, name: str, seen: set[int], depth: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the dotted name and the tensor for each tensor within `depth` levels of `value` that needs a gradient."""
    if id(value) in seen or depth < 0:
        return
    seen.add(id(value))
    children: dict[Any, Any] = {}
    if isinstance(value, Tensor):
        # Do not test `is_leaf` here: that would make a view of a parameter rebuild its graph too early.
        if value.requires_grad:
            yield name, value
    elif isinstance(value, dict | list | tuple) and len(value) <= 1000:  # anything longer is data
        children = value if isinstance(value, dict) else dict(enumerate(value))
    elif isinstance(value, FunctionType):
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the captured variable has no value yet
                children[key] = cell.cell_contents
    elif isinstance(value, MethodType):
        children = {"__self__": value.__self__}
    elif isinstance(value, nn.Module):
        children = {key: child for key, child in vars(value).items() if key not in ("_modules", "_parameters")}
        children |= dict(value.named_children()) | dict(value.named_parameters(recurse=False))
    elif isinstance(value, SimpleNamespace) or is_user_class(type(value)):
        children = getattr(value, "__dict__", {})
    elif isinstance(value, type | ModuleType) and "." not in name.removeprefix(value.__name__):
        # Enter a class or a Python module only if it is a root of the search, so as to skip imported libraries.
        children = {key: child for key, child in vars(value).items() if not key.startswith("__")}
    for key, child in list(children.items()):
        yield from _learnable_in(child, f"{name}.{key}", seen, depth - 1)
