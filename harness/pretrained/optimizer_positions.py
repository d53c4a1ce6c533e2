"""Working out which parameter each numbered entry of an optimizer's state dict belongs to.

Such a state dict has no parameter names. If an entry were paired with the wrong parameter, the run would go on with no
error. So these functions search for all pairings that fit the entries' shapes, and report if there is more than one.

The entries come in lists: one list for each parameter group, or for each of fairscale's FSDP wrappers. Within a list,
the entries are in the parameters' order. So a pairing is fixed by an *assignment*, which says for each parameter which
list it is in. For example, the assignment (0, 1, 0) gives the two entries of list 0 to the first and the third
parameter.

The search is dynamic programming over the parameters. A *state* of the search says how many entries have been taken
from the lists. Two assignments are kept for each state, which is enough to tell one solution from several.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from torch import nn

from harness.engines.layout import ParamInfo, repeated_blocks

Fits = Callable[[Any, ParamInfo], bool]  # whether the entry with this number could belong to this parameter
Pairing = dict[Any, ParamInfo]  # the parameter of each entry's number
_Assignment = tuple[int, ...]
_Frontier = dict[Any, list[_Assignment]]  # for each state reached, up to two assignments of the parameters so far
_MAX_STATES = 10_000


def in_groups(groups: list[list[Any]], params: list[ParamInfo], fits: Fits) -> list[Pairing] | None:
    """Pair `params` with the entry numbers in the parameter `groups`, so that `fits` accepts each pair.

    Returns:
        A list of at most two pairings that fit, which is enough to tell whether the pairing is unique. The result is
        None if there were too many candidates to finish the search.
    """
    if sum(map(len, groups)) != len(params):
        return []
    frontier: _Frontier = {(0,) * len(groups): [()]}  # a state is the number of entries taken from each group
    for param in params:
        reached: _Frontier = {}
        for taken, assignments in frontier.items():
            for group, count in enumerate(taken):
                if count < len(groups[group]) and fits(groups[group][count], param):
                    state = (*taken[:group], count + 1, *taken[group + 1 :])
                    _add(reached, state, ((*assignment, group) for assignment in assignments))
        if len(reached) > _MAX_STATES:
            return None
        frontier = reached
    return [_pairing(assignment, groups, params) for found in frontier.values() for assignment in found]


def in_wrappers(wrappers: list[list[Any]], model: nn.Module, params: list[ParamInfo], fits: Fits) -> list[Pairing]:
    """Return up to two pairings of the `params` of `model` with the entry numbers in fairscale's `wrappers`.

    The wrappers are listed outermost first. A wrapper has the parameters of one module, except those that belong to
    wrappers inside that module. An entry is paired with a parameter only if `fits` accepts the two.

    The search first assumes that every repeated block was wrapped, and drops that assumption only if nothing fits.
    Without the assumption, two layouts can have the same shapes: a wrapper around one block, and a wrapper around the
    ModuleList in which only that block is unwrapped.
    """
    with_blocks_wrapped = _search_wrappers(wrappers, model, params, fits, repeated_blocks(model))
    return with_blocks_wrapped or _search_wrappers(wrappers, model, params, fits, set())


def _search_wrappers(
    wrappers: list[list[Any]], model: nn.Module, params: list[ParamInfo], fits: Fits, surely_wrapped: set[str]
) -> list[Pairing]:
    """Try each module both with and without a wrapper. The modules at the paths `surely_wrapped` always get one.

    A state is `(opened, taken)`. `opened` counts the wrappers that have been given to a module so far. `taken` counts
    the entries that have been taken from the enclosing wrapper. In the functions below, `outer` is the index of the
    enclosing wrapper, or None outside the root's wrapper.
    """
    children, direct_params = defaultdict(list), defaultdict(list)  # by the module's path
    for path, _ in model.named_modules():
        if path:
            children[path.rpartition(".")[0]].append(path)
    for param in params:
        direct_params[param.name.rpartition(".")[0]].append(param)

    def assign_contents(path: str, opened: int, outer: int | None, taken: int) -> _Frontier:
        """Assign the module's direct parameters to the enclosing wrapper, and then go through its children."""
        direct = direct_params[path]
        entries = [] if outer is None else wrappers[outer][taken : taken + len(direct)]
        if len(entries) < len(direct) or not all(map(fits, entries, direct)):
            return {}
        frontier: _Frontier = {(opened, taken + len(entries)): [(outer or 0,) * len(entries)]}
        for child in children[path]:
            reached: _Frontier = {}
            for (now_opened, now_taken), heads in frontier.items():
                for state, tails in assign_module(child, now_opened, outer, now_taken).items():
                    _add(reached, state, (head + tail for head in heads for tail in tails))
            frontier = reached
        return frontier

    @cache
    def assign_module(path: str, opened: int, outer: int | None, taken: int) -> _Frontier:
        """Assign the module's contents to the enclosing wrapper, or to a new wrapper that they fill exactly."""
        frontier = {} if path in surely_wrapped else assign_contents(path, opened, outer, taken)
        if opened < len(wrappers):
            for (now_opened, used), assignments in assign_contents(path, opened + 1, opened, 0).items():
                if used == len(wrappers[opened]):
                    _add(frontier, (now_opened, taken), assignments)
        return frontier

    complete = assign_module("", 0, None, 0).get((len(wrappers), 0), [])
    return [_pairing(assignment, wrappers, params) for assignment in complete]


def _add(frontier: _Frontier, state: Any, assignments: Iterable[_Assignment]) -> None:
    """Add assignments that reach `state`, keeping the first two different ones."""
    frontier[state] = list(dict.fromkeys([*frontier.get(state, []), *assignments]))[:2]


def _pairing(assignment: _Assignment, lists: list[list[Any]], params: list[ParamInfo]) -> Pairing:
    remaining = [iter(entries) for entries in lists]
    return {next(remaining[index]): param for index, param in zip(assignment, params, strict=True)}
