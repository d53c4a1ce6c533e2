"""What ranks find out about a model by running it, and the notes that tell the user what was done about it."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from harness.engines.layout import ParamInfo
from harness.errors import listing


class Kind(Enum):
    """What was found about a parameter."""

    THAWED = "it was frozen, and now requires a gradient"
    HOOKED = "it has gradient hooks"
    CHANGED = "this pass changed it in place"
    EDITED = "it was changed between two passes"
    OUTSIDE = "it was used while its unit's module was not running"
    HELD = "its unit could not be freed after its forward"


class Finding(NamedTuple):
    """One rank's news for all the others, at the end of a pass."""

    kind: Kind
    param: int
    place: str = ""  # the user's line, if it is known


def of_kind(findings: Iterable[Finding], kind: Kind) -> dict[int, str]:
    """The parameters with such a finding, each with a line. In the same order on all ranks."""
    return dict(sorted((it.param, it.place) for it in findings if it.kind is kind))


def size(count: float) -> str:
    """A number of bytes, for a note."""
    return f"{count / 2**20:,.1f} MiB" if count >= 2**17 else f"{count / 2**10:.1f} KiB"


def subject(params: list[ParamInfo], places: Iterable[str] = ()) -> str:
    """The start of a note: the parameters' names, the first line that is known, and the verb."""
    place = next(filter(None, places), "")
    names = listing((param.name for param in params), 3) + (f" (at {place})" if place else "")
    return f"{names} {'is' if len(params) == 1 else 'are'}"
