"""The state of an optimizer that belongs to no one parameter: in its groups, its attributes and its own state dict.

Only what has changed since the optimizer was built is saved, beside what it was at first. So a resumed run gets back
what the optimizer has learnt, and still takes any setting that its config now gives differently.
"""

import contextlib
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import objects
from harness.compat.torch_names import tree_leaves
from harness.optim.packing import ABSENT, Packer, is_optimizer

_NOT_STATE = ("params", "param_names", "state", "param_groups", "defaults", "found_inf", "grad_scale")
Firsts = dict[Any, bytes | None]  # each key's first value, encoded. None if that cannot tell whether it has changed.
Changes = dict[Any, tuple[bytes | None, Any]]  # each changed key's first value, and its present one


class Conflict(Exception):
    """Ranks hold different tensors in the same place."""


class CommonState:
    """Make it as soon as the optimizer is built. `from_weights` says that its constructor has read the parameters."""

    def __init__(self, optimizer: Any, packer: Packer, from_weights: bool) -> None:
        self.packer, self.family = packer, _family(optimizer)
        self._firsts = {
            place: self._encoded(values, blank=from_weights and place[1] != "defaults")
            for place, values in self._holders()
        }
        self._group_firsts = {
            (path, number): self._encoded(group) for path, it in self._groups() for number, group in enumerate(it)
        }

    @property
    def tables(self) -> dict[str, dict[Any, Any]]:
        """The `state` of the optimizer, under "", and of each that it wraps, under its attribute's name."""
        distinct = {
            id(it.state): (path, it.state) for path, it in reversed(self.family.items()) if hasattr(it, "state")
        }
        return dict(reversed(distinct.values()))

    def note_last_group(self) -> None:
        """Take the group that was added last as one that the optimizer was built with."""
        groups = self.family[""].param_groups
        self._group_firsts["", len(groups) - 1] = self._encoded(groups[-1])

    def first_settings(self, number: int) -> dict[str, Any]:
        """The plain settings that a group was built with; of one that the user's code has added, its present ones."""
        firsts = self._group_firsts.get(("", number)) or self._encoded(self.family[""].param_groups[number])
        settings = {key: objects.decode(it, self.packer.device) for key, it in firsts.items() if it is not None}
        return {key: float(it) if isinstance(it, Tensor) else self.packer.unpack(it) for key, it in settings.items()}

    def capture(self) -> dict[str, Any]:
        """As plain data. Its tensors are not copies."""
        groups = {
            path: [
                {
                    "names": self._names(group),
                    "is_added": (path, number) not in self._group_firsts,
                    "changes": self._changes(group, self._group_firsts.get((path, number), {})),
                }
                for number, group in enumerate(groups)
            ]
            for path, groups in self._groups()
        }
        places = {place: self._changes(values, self._firsts[place]) for place, values in self._holders()}
        return {"groups": groups, "places": places, "extras": self._extras()}

    def restore(self, captured: dict[str, Any]) -> None:
        """Call it before the parameters' own state is filled in, which `load_state_dict` would cast."""
        optimizer = self.family[""]
        if captured["extras"]:
            optimizer.load_state_dict(optimizer.state_dict() | self.packer.unpack(captured["extras"]))
        for place, values in self._holders():
            self._restore(values, self._firsts[place], captured["places"].get(place, {}))
        present = {name for group in optimizer.param_groups for name in self._names(group)}
        for saved in captured["groups"][""]:
            if saved["is_added"] and present.isdisjoint(saved["names"]):  # by the user's code, during the run
                optimizer.add_param_group({"params": self.packer.parameters_called(saved["names"])})
        for path, groups in self._groups():
            saved_groups = captured["groups"].get(path, [])
            by_name = {name: saved for saved in saved_groups for name in saved["names"]}
            for number, group in enumerate(groups):
                matching = [by_name[name] for name in self._names(group) if name in by_name]
                matching += [it for it in saved_groups[number : number + 1] if not it["names"]]
                firsts = self._group_firsts.get((path, number), {})
                self._restore(group, firsts, matching[0]["changes"] if matching else {})

    def numbers(self, attributes: bool) -> dict[Any, Any]:
        """The Python numbers in the groups that have a gradient; and, if asked for, the floats outside the groups."""
        found: dict[Any, Any] = {
            (path, number, key): value
            for path, groups in self._groups()
            for number, group in enumerate(groups)
            if any(parameter.grad is not None for parameter in group["params"])
            for key, value in group.items()
            if type(value) in (int, float)
        }
        for place, values in self._holders() if attributes else ():
            found |= {(*place, key): it for key, it in values.items() if type(it) is float and isinstance(key, str)}
            histories = {key: it for key, it in values.items() if type(it) in (list, deque) and isinstance(key, str)}
            for key, history in histories.items():
                found |= {(*place, at, key): it for at, it in enumerate(history) if isinstance(it, float)}
        return found

    def unsaved(self, parameters: list[Tensor], given: list[set[str]]) -> list[str]:
        """The places with state that no checkpoint can hold. `given` has each parameter's attributes at the start."""
        addresses, found = set(map(id, parameters)), []
        for key, value in (item for it in self.family.values() for item in vars(it).items()):
            is_by_address = isinstance(value, dict) and any(type(it) is int and it in addresses for it in value)
            found += [f"self.{key}"] if is_by_address or isinstance(value, Iterator) else []
        added = {key for it, own in zip(parameters, given, strict=True) for key in vars(it).keys() - own}
        return found + [f"each parameter's .{key}" for key in sorted(added)]

    def _holders(self) -> Iterator[tuple[tuple[str, str], dict[Any, Any]]]:
        for path, optimizer in self.family.items():
            yield (path, "attributes"), vars(optimizer)
            yield (path, "defaults"), getattr(optimizer, "defaults", {})
        yield from (((path, "state"), table) for path, table in self.tables.items())

    def _groups(self) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """A wrapper usually has the very groups of what it wraps."""
        distinct = {id(it.param_groups): (path, it.param_groups) for path, it in reversed(self.family.items())}
        return reversed(distinct.values())

    def _names(self, group: dict[str, Any]) -> list[str]:
        return [name for name in map(self.packer.name_of, group["params"]) if name]

    def _packed(self, values: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """Leaves out what is not data, such as functions, and what is saved elsewhere."""
        for key, value in list(values.items()):
            if not (isinstance(key, Tensor) or key in _NOT_STATE or str(key).startswith("_optimizer_")):
                with contextlib.suppress(pickle.PickleError):
                    yield key, self.packer.pack(value)

    def _encoded(self, values: dict[Any, Any], blank: bool = False) -> Firsts:
        def is_open(key: Any, value: Any) -> bool:  # a tensor may have been made from the weights of that moment
            return blank or (key != "lr" and any(isinstance(it, Tensor) for it in tree_leaves(value)))

        return {key: None if is_open(key, value) else objects.encode(value) for key, value in self._packed(values)}

    def _changes(self, values: dict[Any, Any], firsts: Firsts) -> Changes:
        return {
            key: (firsts.get(key), value)
            for key, value in self._packed(values)
            if firsts.get(key) is None or objects.encode(value) != firsts[key]
        }

    def _restore(self, values: dict[Any, Any], firsts: Firsts, changes: Changes) -> None:
        wanted = {key: value for key, (first, value) in changes.items() if first in (None, firsts.get(key))}
        for key in self._changes(values, firsts).keys() - wanted.keys():  # this trainer has trained before the load
            if (first := firsts.get(key)) is not None:
                wanted[key] = objects.decode(first, self.packer.device)
            elif key not in firsts and firsts:
                del values[key]
        for key, value in wanted.items():
            values[key] = self.packer.unpack(value, values.get(key))

    def _extras(self) -> dict[str, Any]:
        """What a `state_dict` of the class's own adds. A wrapper's has the wrapped state, which is saved as it is."""
        optimizer = self.family[""]
        if len(self.family) > 1 or getattr(type(optimizer), "state_dict", None) in (
            None,
            torch.optim.Optimizer.state_dict,
        ):
            return {}
        return dict(self._packed(optimizer.state_dict()))


def merged(first: Any, second: Any) -> Any:
    """Two ranks' captures as one. Of two different numbers, the first rank's is kept."""
    if _is_nothing(first) or _is_nothing(second):
        return second if _is_nothing(first) else first
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: merged(first.get(key), second.get(key)) for key in first | second}
    if type(first) in (list, tuple) and type(second) is type(first) and len(first) == len(second):
        return type(first)(map(merged, first, second))
    has_tensors = any(isinstance(it, Tensor) and it.dim() for it in tree_leaves((first, second)))
    if has_tensors and not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.equal(second)):
        raise Conflict
    return first


def _is_nothing(value: Any) -> bool:
    return value is None or (type(value) is tuple and all(type(it) is str for it in value) and value == ABSENT)


def _family(optimizer: Any) -> dict[str, Any]:
    """The optimizer and those that it wraps, by the attributes that lead to them."""
    found, unsearched = {"": optimizer}, [("", optimizer)]
    for path, parent in unsearched:
        for name, value in vars(parent).items():
            inside = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            children = {"": value} | (inside if isinstance(inside, dict) and name not in _NOT_STATE else {})
            for key, child in children.items():
                if is_optimizer(child) and all(child is not it for it in found.values()):
                    unsearched.append((".".join(filter(None, (path, name, str(key)))), child))
                    found.update(unsearched[-1:])
    return found
