"""Saves and restores an optimizer's *common state*: the state that belongs to no single parameter.

Optimizers keep such state in their parameter groups, in attributes, in `defaults`, in `state` under a key that is not a
parameter, and in extra entries of their own `state_dict`. Prodigy's step size `d` is an example.

Settings such as the learning rate live in the same dicts, and a resume must not undo the user's edits of those
settings. A value is therefore saved only if it has changed since the optimizer was built, and its initial value is
saved with it. On a resume, the saved value is restored only if the new optimizer starts from the same initial value.
For example, Prodigy gets back the `d` that it has learnt, unless the user has changed `d0` in the config.
"""

import contextlib
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.format import objects
from harness.compat.torch_names import tree_leaves
from harness.optim.packing import ABSENT, Packer, is_optimizer

_NOT_STATE = ("params", "param_names", "state", "param_groups", "defaults", "found_inf", "grad_scale")
# The encoded initial value of each key. None stands for an initial value that may depend on the weights, and so cannot
# be compared between runs. Such a key is always saved and restored.
InitialValues = dict[Any, bytes | None]
Changes = dict[Any, tuple[bytes | None, Any]]  # the encoded initial value and the packed current value of each key


class RankConflict(Exception):
    """Two ranks have saved different tensors under the same key of the common state."""


class CommonState:
    """Tracks the common state of one optimizer. It records the initial values, so create it before any step.

    Args:
        optimizer: The optimizer, which may wrap others, as Lookahead does.
        packer: Converts the optimizer's values to plain data and back.
        depends_on_weights: Whether the optimizer's constructor has read the parameters' values. If so, any of the
            optimizer's attributes may depend on the weights.

    Attributes:
        optimizers: The optimizer under "", and each optimizer that it wraps under the dotted path of its attribute.
    """

    def __init__(self, optimizer: Any, packer: Packer, depends_on_weights: bool) -> None:
        self.packer, self.optimizers = packer, _with_wrapped(optimizer)
        self._initial = {
            place: self._initial_values(values, depends_on_weights and place[1] != "defaults")
            for place, values in self._dicts_outside_groups()
        }
        self._initial_of_groups = {
            (path, number): self._initial_values(group) for path, number, group in self._numbered_groups()
        }

    @property
    def tables(self) -> dict[str, dict[Any, Any]]:
        """The distinct `state` dicts of the optimizer and of the optimizers that it wraps, by path."""
        return self._distinct("state")

    def record_last_group(self) -> None:
        """Record the initial values of a group that the harness has just added, as for the original groups."""
        groups = self.optimizers[""].param_groups
        self._initial_of_groups["", len(groups) - 1] = self._initial_values(groups[-1])

    def initial_settings(self, number: int) -> dict[str, Any]:
        """Return the settings that the group at position `number` was built with.

        A setting that holds a tensor is left out, unless it is `lr`. A group that the user's code has added has no
        recorded values, so its current settings are returned.
        """
        group = self.optimizers[""].param_groups[number]
        settings = {}
        for key, encoded in (self._initial_of_groups.get(("", number)) or self._initial_values(group)).items():
            if encoded is not None:
                value = objects.decode(encoded, self.packer.device)
                settings[key] = float(value) if isinstance(value, Tensor) else self.packer.unpack(value)
        return settings

    def capture(self) -> dict[str, Any]:
        """Return the changed state as plain data. The tensors in the result share memory with the optimizer's."""
        groups: dict[str, list[Any]] = {path: [] for path in self._distinct("param_groups")}
        for path, number, group in self._numbered_groups():
            initial = self._initial_of_groups.get((path, number))
            changes = self._changes(group, initial or {})
            groups[path].append({"names": self.packer.names_in(group), "is_added": initial is None, "changes": changes})
        places = {place: self._changes(values, self._initial[place]) for place, values in self._dicts_outside_groups()}
        return {"groups": groups, "places": places, "extras": self._state_dict_extras()}

    def restore(self, captured: dict[str, Any]) -> None:
        """Put `captured`, which is a result of `capture`, back in the optimizer.

        This method may call the optimizer's `load_state_dict`, which casts all per-parameter state to the parameters'
        dtype. So load the per-parameter state only after this call.
        """
        optimizer = self.optimizers[""]
        if captured["extras"]:
            optimizer.load_state_dict(optimizer.state_dict() | self.packer.unpack(captured["extras"]))
        for place, values in self._dicts_outside_groups():
            self._restore(values, self._initial[place], captured["places"].get(place, {}))
        present = {name for group in optimizer.param_groups for name in self.packer.names_in(group)}
        for saved in captured["groups"][""]:
            if saved["is_added"] and present.isdisjoint(saved["names"]):  # The user's code had added this group.
                optimizer.add_param_group({"params": self.packer.parameters_called(saved["names"])})
        changes_by_name = {
            (path, name): saved["changes"]
            for path, saved_groups in captured["groups"].items()
            for saved in saved_groups
            for name in saved["names"]
        }
        for path, number, group in self._numbered_groups():
            # Groups are matched by their parameters. A saved group without parameters is matched by its position.
            keys = [(path, name) for name in self.packer.names_in(group)]
            matching = [changes_by_name[key] for key in keys if key in changes_by_name]
            at_position = captured["groups"].get(path, [])[number : number + 1]
            matching += [saved["changes"] for saved in at_position if not saved["names"]]
            self._restore(group, self._initial_of_groups.get((path, number), {}), matching[0] if matching else {})

    def numbers(self, with_attributes: bool) -> dict[Any, Any]:
        """Return the Python numbers in the common state, so that `CouplingGuard` can compare them between ranks.

        Each key of the result is a tuple that ends with the number's name. The result has the ints and floats of every
        group that has a gradient on this rank. If `with_attributes` is true, the result also has the floats outside the
        groups, including those in a list or a deque.
        """
        found: dict[Any, Any] = {}
        for path, number, group in self._numbered_groups():
            if any(parameter.grad is not None for parameter in group["params"]):
                found |= {(path, number, key): value for key, value in group.items() if type(value) in (int, float)}
        if with_attributes:
            for place, values in self._dicts_outside_groups():
                for key, value in values.items():
                    if isinstance(key, str) and type(value) is float:
                        found[place, key] = value
                    elif isinstance(key, str) and type(value) in (list, deque):
                        found |= {(place, at, key): item for at, item in enumerate(value) if isinstance(item, float)}
        return found

    def unsavable_places(self, attributes_before: dict[Tensor, set[str]]) -> list[str]:
        """Describe each place where the optimizer keeps state that a checkpoint cannot hold.

        The places are dicts keyed by a parameter's `id`, iterators, and new attributes on the parameters.
        `attributes_before` has the names of the attributes that each parameter had before the first step.
        """
        addresses = set(map(id, attributes_before))
        found = []
        for optimizer in self.optimizers.values():
            for name, value in vars(optimizer).items():
                is_by_address = isinstance(value, dict) and any(type(key) is int and key in addresses for key in value)
                if is_by_address or isinstance(value, Iterator):
                    found.append(f"self.{name}")
        added = {name for parameter, before in attributes_before.items() for name in vars(parameter).keys() - before}
        return found + [f"each parameter's .{name}" for name in sorted(added)]

    def _dicts_outside_groups(self) -> Iterator[tuple[tuple[str, str], dict[Any, Any]]]:
        """Yield `(place, dict)` for each optimizer's attributes, `defaults` and `state`.

        A *place* is a pair such as `("base", "defaults")`: the optimizer's key in `optimizers`, and which of the three
        dicts is meant.
        """
        for path, optimizer in self.optimizers.items():
            yield (path, "attributes"), vars(optimizer)
            yield (path, "defaults"), getattr(optimizer, "defaults", {})
        for path, table in self.tables.items():
            yield (path, "state"), table

    def _numbered_groups(self) -> Iterator[tuple[str, int, dict[str, Any]]]:
        for path, groups in self._distinct("param_groups").items():
            for number, group in enumerate(groups):
                yield path, number, group

    def _distinct(self, attribute: str) -> dict[str, Any]:
        """Return each optimizer's `attribute` by path.

        A wrapper may share that attribute's value with the optimizer that it wraps. A shared value appears only under
        the first path.
        """
        found: dict[int, tuple[str, Any]] = {}
        for path, optimizer in self.optimizers.items():
            if (value := getattr(optimizer, attribute, None)) is not None:
                found.setdefault(id(value), (path, value))
        return dict(found.values())

    def _packed(self, values: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """Yield `(key, packed value)` for the items of `values`.

        Items that are saved separately are skipped, and so are those that cannot be packed, such as functions.
        """
        for key, value in list(values.items()):
            if not (isinstance(key, Tensor) or key in _NOT_STATE or str(key).startswith("_optimizer_")):
                with contextlib.suppress(pickle.PickleError):
                    yield key, self.packer.pack(value)

    def _initial_values(self, values: dict[Any, Any], depends_on_weights: bool = False) -> InitialValues:
        initial = {}
        for key, value in self._packed(values):
            # Any tensor except a learning rate may have been computed from the weights, which differ on a resume.
            has_tensor = key != "lr" and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
            initial[key] = None if depends_on_weights or has_tensor else objects.encode(value)
        return initial

    def _changes(self, values: dict[Any, Any], initial: InitialValues) -> Changes:
        return {
            key: (initial.get(key), value)
            for key, value in self._packed(values)
            if initial.get(key) is None or objects.encode(value) != initial[key]
        }

    def _restore(self, values: dict[Any, Any], initial: InitialValues, saved: Changes) -> None:
        """Write the `saved` changes into `values`, except for keys whose initial value differs in this run."""
        wanted = {key: value for key, (began_as, value) in saved.items() if began_as in (None, initial.get(key))}
        # This optimizer may have made steps before the load. If those steps changed a key that the checkpoint does not
        # set, the key gets its initial value back. If they added such a key, it is deleted.
        for key in self._changes(values, initial).keys() - wanted.keys():
            if (encoded := initial.get(key)) is not None:
                wanted[key] = objects.decode(encoded, self.packer.device)
            elif key not in initial and initial:
                del values[key]
        for key, value in wanted.items():
            values[key] = self.packer.unpack(value, values.get(key))

    def _state_dict_extras(self) -> dict[str, Any]:
        """Return the entries that the class's own `state_dict` has besides `state` and `param_groups`.

        For an optimizer that wraps another, the result is empty. Its extra entries hold the wrapped optimizer's state,
        which is saved separately.
        """
        optimizer = self.optimizers[""]
        method = getattr(type(optimizer), "state_dict", None)
        if len(self.optimizers) > 1 or method in (None, torch.optim.Optimizer.state_dict):
            return {}
        return dict(self._packed(optimizer.state_dict()))


def merged(first: Any, second: Any) -> Any:
    """Merge `first` and `second`, which `capture` returned on two ranks. Where scalars differ, `first` wins.

    Raises:
        RankConflict: The ranks have different tensors, other than scalars, in the same place.
    """
    if _is_absent(first):
        return second
    if _is_absent(second):
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: merged(first.get(key), second.get(key)) for key in first | second}
    if type(first) in (list, tuple) and type(second) is type(first) and len(first) == len(second):
        return type(first)(map(merged, first, second))
    has_tensors = any(isinstance(leaf, Tensor) and leaf.dim() for leaf in tree_leaves((first, second)))
    if has_tensors and not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.equal(second)):
        raise RankConflict
    return first


def _is_absent(value: Any) -> bool:
    # The types are checked first because `==` on a tensor or an array gives no plain boolean.
    return value is None or (type(value) is tuple and all(type(item) is str for item in value) and value == ABSENT)


def _with_wrapped(optimizer: Any) -> dict[str, Any]:
    """Return the optimizer under "", and every optimizer inside it under the dotted path that leads there."""
    found = [("", optimizer)]
    for path, parent in found:  # The list grows during the loop, which makes this a breadth-first search.
        for name, value in vars(parent).items():
            children = {"": value}
            if isinstance(value, dict | list | tuple) and name not in _NOT_STATE:
                children.update(value if isinstance(value, dict) else enumerate(value))  # type: ignore[arg-type]
            for key, child in children.items():
                if is_optimizer(child) and all(child is not known for _, known in found):
                    found.append((".".join(filter(None, (path, name, str(key)))), child))
    return dict(found)
