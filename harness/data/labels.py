"""Normalises the labels in a table's label column, and detects the values there that are not classes.

Such values are called *odd labels*. They are empty cells, marks for a missing value such as NA, and the labels of a
spreadsheet's totals.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from harness.errors import Refusal, listing, suggest

WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]0+)?")
_MISSING = {"na", "n/a", "n.a.", "nan", "null", "<na>", "\\n", "?", "-", "--", "–", "—", "."}
_MISSING |= {"#n/a", "#na", "#nv", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"}  # spreadsheets' errors
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|count|average|mean|summe|gesamt|totale?|suma|razem|toplam)\W*")
_POLICIES = ("refuse", "drop", "keep")
_CURE = "Mend or remove it. data.odd_labels=drop leaves out such rows, and =keep makes them classes."


class LabelReader:
    """Reads one dataset's labels, row after row.

    Args:
        column: The name of the label column, for messages.
        policy: `data.odd_labels`: whether to "refuse" an odd label, which is the default, to "drop" its row, or to
            "keep" it as a class. An empty label is never kept.

    Raises:
        Refusal: `policy` is none of these.
    """

    def __init__(self, column: str, policy: str | None) -> None:
        if policy not in (None, *_POLICIES):
            raise Refusal(f"data.odd_labels cannot be {policy!r}.", suggest(str(policy), _POLICIES))
        self._column, self._policy = column, policy
        # Maps each case-folded label to its first spelling, and to the place of that spelling.
        self._first_spellings: dict[str, tuple[str, str]] = {}
        self._may_be_thousands: dict[str, bool] = {}  # For each whole number, whether it was first written as 1,000.
        self._counts = Counter[str]()
        self._dropped_count = 0
        self._first_dropped = ""

    def read(self, cell: str | None, place: str, declared_classes: list[str] | None = None) -> str | None:
        """Return a row's class name, or None if the row is dropped.

        Args:
            cell: The label as it stands in the file.
            place: Where the row is, such as "a.csv, line 3", for messages.
            declared_classes: The names that the file gives to its class numbers. Any other label is then odd.

        Raises:
            Refusal: The label is odd and the policy refuses it, or it may or may not mean the same as an earlier one,
                as "Cat" and "cat" do, or "1,000" and "1".
        """
        label = _normalize(cell or "")
        if not label:
            cure = "Give the row a label or remove it; data.odd_labels=drop leaves out such rows."
            self._drop_or_refuse(place, f"the {self._column!r} cell is empty", cure)
            return None
        if declared_classes and label.isdecimal() and int(label) < len(declared_classes):
            label = declared_classes[int(label)]
        elif self._policy != "keep" and (declared_classes or label.casefold() in _MISSING):
            self._drop_or_refuse(place, f"the label {label!r} looks like a missing value")
            return None
        if number := WHOLE_NUMBER.fullmatch((cell or "").strip()):
            may_be_thousands = number[2] in (",000", ".000") and label != "0"
            if self._may_be_thousands.setdefault(label, may_be_thousands) != may_be_thousands:
                cause = f"{place}: it is unclear whether the labels {number[1]} and {number[1]},000 are one class."
                raise Refusal(cause, "Write whole numbers with no separator.")
        key = label.casefold() if len(label) > 1 else label  # Single letters, such as a and A, may well be two classes.
        spelling, first_place = self._first_spellings.setdefault(key, (label, place))
        if spelling != label and not declared_classes:
            first_place = first_place.removeprefix(place.rpartition(", ")[0] + ", ")  # Do not repeat the file's name.
            raise Refusal(f"{place}: the label {label!r} is {spelling!r} on {first_place}.", "Spell it one way.")
        self._counts[label] += 1
        return label

    def without_totals(self, rows: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
        """Return a spreadsheet's `rows` without any row of totals. Each row is its place and its cells, the label last.

        A row counts as a row of totals if no other row has its label, and one of these holds:

        - One of its cells is a word such as "Total".
        - It is one of the last two rows, and has no text.
        - It is one of the last two rows, and its label is the sum or the count of the data rows' labels.

        Raises `Refusal` at a row of totals, unless the policy is "drop" or "keep".
        """
        if self._policy == "keep" or len(rows) <= 2:
            return rows
        labels = [_normalize(cells[-1]) for _, cells in rows]
        counts = Counter(labels)
        totals: set[str] = set()
        # Compare with the totals only if the labels average over two rows each. Otherwise many labels occur just once,
        # and one of them could equal a total by chance.
        if len(rows) > 2 * len(counts):
            for data_labels in (labels[:-1], labels[:-2]):
                totals |= {str(sum(map(int, filter(WHOLE_NUMBER.fullmatch, data_labels)))), str(len(data_labels))}
        kept = []
        for number, ((place, cells), label) in enumerate(zip(rows, labels, strict=True)):
            if label and counts[label] == 1:
                is_footer = number >= len(rows) - 2 and (label in totals or not "".join(cells[:-1]).strip())
                if is_footer or any(_TOTAL.fullmatch(cell.strip().casefold()) for cell in cells):
                    self._drop_or_refuse(place, f"this looks like a row of totals, and {label!r} would become a class")
                    continue
            kept.append((place, cells))
        return kept

    @property
    def notes(self) -> list[str]:
        """Messages on the rows that were dropped, and on labels that occur only once and may be typing errors."""
        notes = []
        if count := self._dropped_count:
            notes.append(f"{count:,} row(s) with no real label are left out; the first is {self._first_dropped}")
        singles = [repr(label) for label, count in self._counts.items() if count == 1]
        if singles and len(singles) <= len(self._counts) / 2 and max(self._counts.values()) >= 5:
            notes.append(f"these labels occur only once, and each is a class: {listing(singles)}")
        return notes

    def _drop_or_refuse(self, place: str, cause: str, cure: str = _CURE) -> None:
        if self._policy != "drop":
            raise Refusal(f"{place}: {cause}.", cure)
        self._dropped_count += 1
        self._first_dropped = self._first_dropped or place


def in_order(names: Iterable[str], declared: list[str] | None) -> list[str]:
    """Return the list of classes, in the order of their numbers.

    The `declared` classes come first. The other `names` follow: whole numbers sorted by value, and then the rest sorted
    as text.
    """
    declared = declared or []
    others = set(names) - set(declared)
    numbers = sorted(filter(WHOLE_NUMBER.fullmatch, others), key=lambda name: (int(name), name))
    return declared + numbers + sorted(others - set(numbers))


def _normalize(cell: str) -> str:
    """Return a label without the spaces around it, with its accents in one Unicode form, and with 1.0 as 1."""
    label = unicodedata.normalize("NFC", cell.strip())
    number = WHOLE_NUMBER.fullmatch(label)
    return number[1] if number else label
