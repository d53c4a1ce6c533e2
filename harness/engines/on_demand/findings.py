"""What ranks find out about a model by running it, and the notes that tell the user what was done about it."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import NamedTuple

from harness.engines.layout import Layout, ParamInfo
from harness.errors import byte_size, listing


class Kind(Enum):
    """What was found about a parameter."""

    THAWED = "it was frozen, and now requires a gradient"
    HOOKED = "it has gradient hooks"
    CHANGED = "this pass changed it in place"
    ALIASED = "it was changed, and the user's code holds a view of the gathered values"
    SOURCE = "a change to another may have been computed from it, which takes both in one type"
    EDITED = "it was changed between two passes"
    OUTSIDE = "it was used while its unit's module was not running"
    HELD = "its unit could not be freed after its forward"


class Finding(NamedTuple):
    """One rank's news for all the others, at the end of a pass."""

    kind: Kind
    param: int
    place: str = ""  # the user's line, if it is known


class Findings:
    """This rank's news, and what all ranks know."""

    def __init__(self, layout: Layout, gathered_width: int | None) -> None:
        """`gathered_width` is the bytes of a gathered element; None if ranks hold whole parameters anyway."""
        self._layout, self._width = layout, gathered_width
        self._news: set[Finding] = set()
        self.known: dict[Kind, set[int]] = {kind: set() for kind in Kind}

    def report(self, kind: Kind, index: int, place: str = "") -> None:
        """Tell all ranks at the end of the pass."""
        self._news.add(Finding(kind, index, place))

    def report_once(self, kind: Kind, index: int, place: Callable[[], str] = str) -> None:
        """The same, unless they know."""
        if index not in self.known[kind]:
            self.report(kind, index, place())

    def take_news(self) -> set[Finding]:
        """What has been reported since the last call."""
        news, self._news = self._news, set()
        return news

    def learn(self, news: Iterable[Finding]) -> list[str]:
        """Take all ranks' news of a training pass. Returns notes on what was not known."""
        fresh = [it for it in news if it.param not in self.known[it.kind]]
        for finding in fresh:
            self.known[finding.kind].add(finding.param)
        return list(self._notes(fresh))

    def _notes(self, fresh: list[Finding]) -> Iterable[str]:
        params, units = self._layout.params, [*self._layout.units, self._layout.root]
        if changed := of_kind(fresh, Kind.CHANGED):
            chosen = [params[index] for index in changed]
            sources = [params[index] for index in of_kind(fresh, Kind.SOURCE) if index not in changed]
            yield (
                f"{subject(chosen, changed.values())} changed while the model runs, and so kept whole and in fp32"
                + (f", with {listing((it.name for it in sources), 3)}" if sources else "")
                + f": {byte_size(4 * sum(it.shape.numel() for it in chosen + sources))} more a rank. Each "
                "micro-batch makes that change, and validation does not"
            )
        if thawed := of_kind(fresh, Kind.THAWED):
            yield f"{subject([params[index] for index in thawed])} no longer frozen"
        if self._width is None:
            return
        if outside := {index: it for index, it in of_kind(fresh, Kind.OUTSIDE).items() if index not in changed}:
            chosen = [params[index] for index in outside]
            weights = max(unit.numel for unit in units if any(it.index in outside for it in unit.params))
            gradients = sum(it.shape.numel() for it in chosen if it.trainable)
            yield (
                f"{subject(chosen, outside.values())} used outside the forward of a unit, and so gathered on demand "
                f"there: up to {byte_size(self._width * (weights + gradients))} more a rank"
            )
        if held := of_kind(fresh, Kind.HELD):
            kept = [unit for unit in units if any(it.index in held for it in unit.params)]
            yield (
                f"{listing((unit.path for unit in kept), 3)} cannot be freed after the forward, as a view of the "
                f"weights is in use: {byte_size(self._width * sum(unit.numel for unit in kept))} more a rank"
            )


def of_kind(findings: Iterable[Finding], kind: Kind) -> dict[int, str]:
    """The parameters with such a finding, each with a line. In the same order on all ranks."""
    return dict(sorted((it.param, it.place) for it in findings if it.kind is kind))


def subject(params: list[ParamInfo], places: Iterable[str] = ()) -> str:
    """The start of a note: the parameters' names, the first line that is known, and the verb."""
    place = next(filter(None, places), "")
    names = listing((param.name for param in params), 3) + (f" (at {place})" if place else "")
    return f"{names} {'is' if len(params) == 1 else 'are'}"
