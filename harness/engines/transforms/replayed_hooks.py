"""Gives a checkpointed block's recomputation the forward hooks that its first run had.

A loss may register a hook for one forward, and remove it before the backward. If that hook has changed a layer's input
or output, the recomputation needs the hook again. A hook that only reads, as one that collects features does, must not
run again. So the first calls of each new hook are watched, to learn whether the hook changes anything.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from harness.compat.autograd_names import no_torch_function, version_of
from harness.compat.torch_names import forward_hook_tables, is_defined_in, tree_leaves

_Table = dict[int, Any]  # a module's hooks, or their options, by the ids of the hooks' handles


class ForwardHooks:
    """The forward hooks inside `block` as they are now. `earlier` is the record from the block's previous call."""

    def __init__(self, block: nn.Module, earlier: "ForwardHooks | None") -> None:
        self._tables = [(table, dict(table)) for part in block.modules() for table in forward_hook_tables(part)]
        known = earlier._changes if earlier else {}
        # For each hook that has been watched, whether it has changed anything.
        self._changes: dict[int, bool] = {key: known[key] for _, hooks in self._tables for key in hooks if key in known}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enclose the first run, and watch those of the user's hooks that have not been watched before."""
        new = [
            (table, key, hook)
            for table, hooks in self._tables
            for key, hook in hooks.items()
            if key not in self._changes and callable(hook) and not is_defined_in(hook, "torch.", "harness.")
        ]
        for table, key, hook in new:
            table[key] = partial(self._call, key, hook)
        try:
            yield
        finally:
            for table, key, hook in new:
                if key in table:
                    table[key] = hook

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Enclose a recomputation. It gets the recorded hooks, except removed ones that had changed nothing."""
        present = [(table, dict(table)) for table, _ in self._tables]
        for table, hooks in self._tables:
            _fill(table, {key: hook for key, hook in hooks.items() if key in table or self._changes.get(key, True)})
        try:
            yield
        finally:
            for table, hooks in present:
                _fill(table, hooks)

    def _call(self, key: int, hook: Callable[..., Any], module: nn.Module, *values: Any) -> Any:
        """Call the `hook`, and record whether it returns a value or writes to one of its arguments."""
        before = _versions(values)
        result = hook(module, *values)
        self._changes[key] = self._changes.get(key, False) or result is not None or _versions(values) != before
        return result


def _versions(values: Any) -> list[int]:
    with no_torch_function():
        return [version_of(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _fill(table: _Table, hooks: _Table) -> None:
    if table.keys() != hooks.keys():
        table.clear()  # The table is changed in place, since a hook's handle refers to it.
        table.update(hooks)
