"""Class labels as people type them, and what in a label column is no class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from harness.errors import Refusal, listing, suggest

_WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]0+)?")
_MISSING = {"na", "n/a", "n.a.", "nan", "null", "<na>", "\\n", "?", "-", "--", "–", "—", "."}
_SPREADSHEET_ERROR = re.compile(r"#(n/a|na|nv|value!|ref!|div/0!|name\?|num!|null!)")
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|count|average|mean|summe|gesamt|totale?|suma|razem|toplam)\W*")
_POLICIES = ("refuse", "drop", "keep")
_CURE = "Mend or remove it. data.odd_labels=drop leaves out such rows, and =keep makes them classes."


class Labels:
    """Reads one dataset's labels in turn. `policy` is `data.odd_labels`."""

    def __init__(self, column: str, policy: str | None) -> None:
        if policy not in (None, *_POLICIES):
            raise Refusal(f"data.odd_labels cannot be {policy!r}.", suggest(str(policy), _POLICIES))
        self._column, self._policy = column, policy or "refuse"
        self._spellings: dict[str, tuple[str, str]] = {}
        self._counts, self._dropped, self._first_dropped = Counter[str](), 0, ""

    def read(self, typed: str | None, place: str, names: list[str] | None = None) -> str | None:
        """The class, or None if the row is left out. `names` are those that the file gives to its numbers."""
        label = tidied(typed or "")
        if names is not None and label.isdecimal() and int(label) < len(names):
            label = names[int(label)]
        elif not label:
            if self._policy != "drop":
                cure = "Give the row a label or remove it; data.odd_labels=drop leaves out such rows."
                raise Refusal(f"{place}: the {self._column!r} cell is empty.", cure)
            self._odd(place, "")
            return None
        elif self._policy != "keep" and (names is not None or _is_missing(label.casefold())):
            self._odd(place, f"the label {label!r} looks like a missing value")
            return None
        first, where = self._spellings.setdefault(label.casefold() if len(label) > 1 else label, (label, place))
        if first != label and names is None:
            where = where.removeprefix(place.rpartition(", ")[0] + ", ")
            raise Refusal(f"{place}: the label {label!r} is {first!r} on {where}.", "Spell it one way.")
        self._counts[label] += 1
        return label

    def without_totals(self, rows: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
        """A spreadsheet's rows, each a place and cells that end with the label, less any that sum up the others."""
        labels = [tidied(cells[-1]) for _, cells in rows]
        counts, kept = Counter(labels), []
        numbers = [int(it) for it in labels[:-1] if _WHOLE_NUMBER.fullmatch(it)]
        sums = {str(sum(numbers)), str(len(rows) - 1)} if len(rows) > 2 * len(counts) else set()
        for at, ((place, cells), label) in enumerate(zip(rows, labels, strict=True)):
            is_rare = self._policy != "keep" and label and counts[label] == 1 < len(rows) - 1
            is_last = is_rare and at >= len(rows) - 2 and (label in sums or not "".join(cells[:-1]).strip())
            if is_last or (is_rare and any(_TOTAL.fullmatch(cell.strip().casefold()) for cell in cells)):
                self._odd(place, f"this looks like a row of totals, and {label!r} would become a class")
            else:
                kept.append((place, cells))
        return kept

    @property
    def notes(self) -> list[str]:
        """On the rows that were left out, and on classes that may be slips."""
        notes = []
        if self._dropped:
            notes.append(
                f"{self._dropped:,} row(s) with no real label are left out; the first is {self._first_dropped}"
            )
        single = [repr(label) for label, count in self._counts.items() if count == 1]
        if single and len(single) <= len(self._counts) / 2 and max(self._counts.values()) >= 5:
            notes.append(f"these labels occur only once, and each is a class: {listing(single)}")
        return notes

    def _odd(self, place: str, what: str) -> None:
        if self._policy != "drop":
            raise Refusal(f"{place}: {what}.", _CURE)
        self._dropped, self._first_dropped = self._dropped + 1, self._first_dropped or place


def tidied(typed: str) -> str:
    """Without the spaces around it, with accents in one form, and 1.0 as 1."""
    label = unicodedata.normalize("NFC", typed.strip())
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(label)) else label


def in_order(names: Iterable[str], stated: list[str] | None = None) -> list[str]:
    """The classes that the files have stated; then the other whole numbers by value, and the rest by name."""
    others = set(names) - set(stated or ())
    return [
        *(stated or ()),
        *sorted(others, key=lambda name: (0, int(name), "") if _WHOLE_NUMBER.fullmatch(name) else (1, 0, name)),
    ]


def _is_missing(label: str) -> bool:
    return label in _MISSING or _SPREADSHEET_ERROR.fullmatch(label) is not None
