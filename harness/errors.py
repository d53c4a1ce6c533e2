"""The errors that users see as a message with no traceback, and helpers for wording such messages."""

import difflib
import itertools
import signal
from collections.abc import Iterable
from pathlib import Path

_MIN_LIKENESS = 0.65  # how alike, from 0 to 1, a choice must be to a mistyped word to be suggested


class HarnessError(Exception):
    """The job failed while running.

    Attributes:
        cause: What went wrong, and where.
        cure: What the user can do about it. It is empty if no remedy is known.
        status: The exit status of a command that ends with this error.
    """

    status = 1

    def __init__(self, cause: object = "", cure: object = "") -> None:
        super().__init__(cause, *([cure] if cure else []))
        self.cause, self.cure = str(cause), str(cure)

    def __str__(self) -> str:
        on_one_line = self.cause.endswith((".", "?")) and "\n" not in self.cause
        return (" " if on_one_line else "\n").join(filter(None, (self.cause, self.cure)))


class Refusal(HarnessError):
    """The config or an input is bad. A job that ends with this error is never restarted."""

    status = 2


class BlockingNote(str):
    """A start-up note which warns that the result would be wrong. Its text is `cause` followed by `cure`.

    A new run is refused if it has such a note. A resumed run only prints the note as a warning, because the run has
    already been training with the same problem.
    """

    def __new__(cls, cause: str, cure: str = "") -> "BlockingNote":
        return super().__new__(cls, f"{cause} {cure}".strip())


class Crash(HarnessError):
    """A rank raised an exception, died or hung. This is the only kind of failure after which a job is restarted."""


class Stopped(HarnessError):
    """The signal with the number `signum` ended the job."""

    def __init__(self, signum: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signum).name}")
        self.args = (signum,)  # pickle calls the constructor with `args`
        self.signum = signum
        self.status = 128 + signum


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return "Did you mean X?" for the one of `choices` that is nearest to the mistyped `word`, or "" if none is."""
    nearest = _nearest(word, choices)
    return "" if nearest is None else f"Did you mean {nearest}?"


def did_you_mean_path(path: Path) -> str:
    """Return "Did you mean X?" for the existing sibling whose name is nearest to the missing `path`, or ""."""
    try:
        names = [sibling.name for sibling in itertools.islice(path.parent.iterdir(), 1000)]
    except OSError:
        return ""
    nearest = _nearest(path.name, names)
    return "" if nearest is None else f"Did you mean {path.with_name(nearest)}?"


def _nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that is most like `word`, or None if none is similar enough."""
    section, dot, last = word.rpartition(".")

    def likeness(choice: str) -> float:
        # If both keys start with the same section, such as `data.`, compare only the rest. The shared prefix would make
        # any two keys of that section look alike.
        first = last if choice.startswith(section + dot) else word
        second = choice.removeprefix(section + dot)
        is_part = min(len(first), len(second)) > 2 and (first in second or second in first)
        return max(difflib.SequenceMatcher(None, first, second).ratio(), _MIN_LIKENESS if is_part else 0.0)

    similar = [choice for choice in sorted(choices) if likeness(choice) >= _MIN_LIKENESS]
    return max(similar, key=likeness, default=None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return advice on which of the `choices` to write in place of the mistyped `word`.

    The advice starts with the result of `did_you_mean`. It also lists the choices if there are at most 16, or if none
    of them is similar to `word`.
    """
    options = sorted(choices)
    nearest = did_you_mean(word, options)
    if options and (len(options) <= 16 or not nearest):
        return f"{nearest} Choose from: {listing(options, 16)}.".strip()
    return nearest


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` of the `items`, joined by commas, and say how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def byte_size(count: float) -> str:
    """Format `count` bytes as KiB or MiB."""
    return f"{count / 2**20:,.1f} MiB" if count >= 2**17 else f"{count / 2**10:.1f} KiB"


def first_line(error: BaseException) -> str:
    """Return the first line of `error`, cut to 300 characters. If the error has no text, return its type's name."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
