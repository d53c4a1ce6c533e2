"""Which parameter each numbered entry of an optimizer's state dict belongs to.

Such a file has no names, and a wrong pairing would train on in silence. So all pairings that fit the entries' shapes
are searched for, and the caller takes one only if it is the only one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from torch import nn

from harness.engines.layout import ParamInfo, repeated_blocks

Fits = Callable[[Any, ParamInfo], bool]  # whether the entry with this number could be that parameter's
Pairing = dict[Any, ParamInfo]  # by the entry's number
_MOST_CANDIDATES = 10_000
# A pairing under way is the list in which each parameter so far was found. Two are kept for each place that they have
# reached, which is enough to tell one from several.
Ways = dict[Any, list[tuple[int, ...]]]


def in_groups(groups: list[list[Any]], params: list[ParamInfo], fits: Fits) -> list[Pairing] | None:
    """Up to two ways to deal the parameters to the groups, each in the model's order. None if there may be many."""
    if sum(map(len, groups)) != len(params):
        return []
    ways: Ways = {(0,) * len(groups): [()]}
    for param in params:
        ways = _merged(
            ((*filled[:number], count + 1, *filled[number + 1 :]), (*way, number))
            for filled, found in ways.items()
            for number, count in enumerate(filled)
            if count < len(groups[number]) and fits(groups[number][count], param)
            for way in found
        )
        if len(ways) > _MOST_CANDIDATES:
            return None
    return [_pairing(way, groups, params) for found in ways.values() for way in found]


def in_wrappers(wrappers: list[list[Any]], model: nn.Module, params: list[ParamInfo], fits: Fits) -> list[Pairing]:
    """The same for fairscale's wrappers, outermost first. Each has a module's parameters, less those of inner ones.

    If it fits that each repeated block was wrapped, that is taken to be so. Otherwise a wrapper around all the blocks,
    with only the last of them unwrapped inside it, would always fit too.
    """
    return _in_wrappers(wrappers, model, params, fits, repeated_blocks(model)) or _in_wrappers(
        wrappers, model, params, fits, set()
    )


def _in_wrappers(
    wrappers: list[list[Any]], model: nn.Module, params: list[ParamInfo], fits: Fits, surely_wrapped: set[str]
) -> list[Pairing]:
    children, own = defaultdict(list), defaultdict(list)
    for path in (path for path, _ in model.named_modules() if path):
        children[path.rpartition(".")[0]].append(path)
    for param in params:
        own[param.name.rpartition(".")[0]].append(param)

    # A place is the number of wrappers opened so far, and how many entries of the enclosing one are taken.
    def inside(path: str, opened: int, outer: int | None, taken: int) -> Ways:
        entries = [] if outer is None else wrappers[outer][taken : taken + len(own[path])]
        if len(entries) < len(own[path]) or not all(map(fits, entries, own[path])):
            return {}
        ways: Ways = {(opened, taken + len(entries)): [(outer or 0,) * len(entries)]}
        for child in children[path]:
            ways = _merged(
                (reached, way + rest)
                for (opened, taken), found in ways.items()
                for reached, rests in wrapped_or_not(child, opened, outer, taken).items()
                for way in found
                for rest in rests
            )
        return ways

    @cache
    def wrapped_or_not(path: str, opened: int, outer: int | None, taken: int) -> Ways:
        bare = [(place, way) for place, found in inside(path, opened, outer, taken).items() for way in found]
        wrapped = inside(path, opened + 1, opened, 0) if opened < len(wrappers) else {}
        complete = [
            ((last, taken), way)
            for (last, count), found in wrapped.items()
            if count == len(wrappers[opened])
            for way in found
        ]
        return _merged(complete if path in surely_wrapped else [*bare, *complete])

    return [_pairing(way, wrappers, params) for way in wrapped_or_not("", 0, None, 0).get((len(wrappers), 0), [])]


def _merged(candidates: Iterable[tuple[Any, tuple[int, ...]]]) -> Ways:
    ways: Ways = {}
    for place, way in candidates:
        if len(found := ways.setdefault(place, [])) < 2 and way not in found:
            found.append(way)
    return ways


def _pairing(way: tuple[int, ...], lists: list[list[Any]], params: list[ParamInfo]) -> Pairing:
    remaining = [iter(entries) for entries in lists]
    return {next(remaining[number]): param for number, param in zip(way, params, strict=True)}
