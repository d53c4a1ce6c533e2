"""What the ranks find out about the parameters by running the model, and the notes that tell the user about it.

A rank reports *findings* during a *pass*, which is one run of the model. The ranks exchange their findings when the
pass ends, in `CollectiveSchedule.finish`. A *unit* is a module whose parameters are unsharded together.
"""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import NamedTuple

from harness.engines.layout import Layout, ParamInfo
from harness.errors import byte_size, listing


class FindingKind(Enum):
    """What a rank can find out about a parameter."""

    UNFROZEN = "the parameter was frozen, and now requires a gradient"
    HOOKED = "the parameter has gradient hooks"
    CHANGED = "this pass changed the parameter in place"
    ALIASED = "the parameter was changed, and the user's code holds a view of its unit's unsharded values"
    SOURCE = "a change to another parameter may be computed from this one, so both must have the same dtype"
    EDITED = "the parameter was changed between two passes"
    OUTSIDE = "the parameter was used while its unit's module was not running"
    HELD = "the parameter's unit could not be resharded after its forward"


class Finding(NamedTuple):
    """One fact that a rank has found about one parameter.

    Attributes:
        kind: What was found.
        param: The parameter's index.
        place: The user's line that is responsible, or "" if the line is not known.
    """

    kind: FindingKind
    param: int
    place: str = ""


class ParamFindings:
    """The findings that this rank has yet to send, and those that all ranks know.

    Args:
        layout: The parameters and units.
        unsharded_itemsize: The bytes in one element of an unsharded weight, for the notes' estimates of memory. None if
            every rank holds the full parameters anyway.

    Attributes:
        known: The findings that the ranks have already exchanged, as a set of parameter indices for each kind. For
            example, `known[FindingKind.HOOKED] == {3}` means that all ranks know that parameter 3 has hooks.
    """

    def __init__(self, layout: Layout, unsharded_itemsize: int | None) -> None:
        self._layout, self._itemsize = layout, unsharded_itemsize
        self._reported: set[Finding] = set()
        self.known: dict[FindingKind, set[int]] = {kind: set() for kind in FindingKind}

    def report(self, kind: FindingKind, index: int, place: str = "") -> None:
        """Queue a finding of this `kind` about the parameter `index`, made at the user's line `place`."""
        self._reported.add(Finding(kind, index, place))

    def report_once(self, kind: FindingKind, index: int, find_place: Callable[[], str] = str) -> None:
        """Queue a finding of this `kind` about the parameter `index`, unless all ranks know it already.

        `find_place` returns the user's line. It is called only for a new finding, since it may have to walk the stack.
        """
        if index not in self.known[kind]:
            self.report(kind, index, find_place())

    def take_reported(self) -> set[Finding]:
        """Return the findings that were queued since the last call, and empty the queue."""
        reported, self._reported = self._reported, set()
        return reported

    def learn(self, findings: Iterable[Finding]) -> list[str]:
        """Record all ranks' `findings` of a training pass as known, and return the notes about the new ones."""
        new = [finding for finding in findings if finding.param not in self.known[finding.kind]]
        for finding in new:
            self.known[finding.kind].add(finding.param)
        return list(self._notes(new))

    def _notes(self, new: list[Finding]) -> Iterable[str]:
        """Yield the notes that tell the user what the engine does about the `new` findings, and at what cost."""
        params, units = self._layout.params, [*self._layout.units, self._layout.root]
        if changed := of_kind(new, FindingKind.CHANGED):
            chosen = [params[index] for index in changed]
            sources = [params[index] for index in of_kind(new, FindingKind.SOURCE) if index not in changed]
            with_sources = f", with {listing((param.name for param in sources), 3)}" if sources else ""
            size = byte_size(4 * sum(param.shape.numel() for param in chosen + sources))
            yield (
                f"{note_subject(chosen, changed.values())} changed while the model runs, and so kept whole and in fp32"
                f"{with_sources}: {size} more a rank. Each micro-batch makes that change, and validation does not"
            )
        if unfrozen := of_kind(new, FindingKind.UNFROZEN):
            yield f"{note_subject([params[index] for index in unfrozen])} no longer frozen"
        if self._itemsize is None:
            return
        outside = {index: place for index, place in of_kind(new, FindingKind.OUTSIDE).items() if index not in changed}
        if outside:
            chosen = [params[index] for index in outside]
            weights = max(unit.numel for unit in units if any(param.index in outside for param in unit.params))
            gradients = sum(param.shape.numel() for param in chosen if param.trainable)
            yield (
                f"{note_subject(chosen, outside.values())} used outside the forward of a unit, and so gathered on "
                f"demand there: up to {byte_size(self._itemsize * (weights + gradients))} more a rank"
            )
        if held := of_kind(new, FindingKind.HELD):
            held_units = [unit for unit in units if any(param.index in held for param in unit.params)]
            yield (
                f"{listing((unit.path for unit in held_units), 3)} cannot be freed after the forward, as a view of the "
                f"weights is in use: {byte_size(self._itemsize * sum(unit.numel for unit in held_units))} more a rank"
            )


def of_kind(findings: Iterable[Finding], kind: FindingKind) -> dict[int, str]:
    """Select the `findings` of this `kind`, and map each one's parameter index to the user's line.

    An example is `{3: "model.py:12"}`. The order is the same on all ranks.
    """
    return dict(sorted((finding.param, finding.place) for finding in findings if finding.kind is kind))


def note_subject(params: list[ParamInfo], places: Iterable[str] = ()) -> str:
    """Return the start of a note: the names of `params`, the first non-empty line in `places`, and a verb.

    An example is "head.weight, head.bias (at model.py:12) are".
    """
    place = next(filter(None, places), "")
    names = listing((param.name for param in params), 3) + (f" (at {place})" if place else "")
    return f"{names} {'is' if len(params) == 1 else 'are'}"
