"""Errors that users read as a message, with no traceback, and the phrases that they share."""

import difflib
import itertools
import signal
from collections.abc import Iterable
from pathlib import Path


class HarnessError(Exception):
    """The job failed while running. `cause` says what went wrong and where; `cure`, if known, what to do about it."""

    status = 1  # the exit status of a command that ends with this error

    def __init__(self, cause: object = "", cure: object = "") -> None:
        super().__init__(cause, *([cure] if cure else []))
        self.cause, self.cure = str(cause), str(cure)

    def __str__(self) -> str:
        on_one_line = self.cause.endswith((".", "?")) and "\n" not in self.cause
        return (" " if on_one_line else "\n").join(filter(None, (self.cause, self.cure)))


class Refusal(HarnessError):
    """The config or an input is bad."""

    status = 2


class Crash(HarnessError):
    """A rank raised, died or hung: the one kind of failure that a restart may get past."""


class Stopped(HarnessError):
    """A signal ended the job."""

    def __init__(self, signum: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signum).name}")
        self.args = (signum,)  # pickle builds a copy from these
        self.signum = signum
        self.status = 128 + signum


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that gives the choice nearest to a mistyped word. Empty if none is near."""
    nearest = _nearest(word, choices)
    return "" if nearest is None else f"Did you mean {nearest}?"


def nearest_beside(path: Path) -> str:
    """The same for a path that does not exist, among the names in its folder."""
    try:
        names = [it.name for it in itertools.islice(path.parent.iterdir(), 1000)]
    except OSError:
        return ""
    nearest = _nearest(path.name, names)
    return "" if nearest is None else f"Did you mean {path.with_name(nearest)}?"


def _nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word, sorted(choices), n=1, cutoff=0.5)), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """`did_you_mean`, followed by the choices themselves if they are few or none is near."""
    options = sorted(choices)
    nearest = did_you_mean(word, options)
    if options and (len(options) <= 16 or not nearest):
        return f"{nearest} Choose from: {listing(options, 16)}.".strip()
    return nearest


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def byte_size(count: float) -> str:
    """A number of bytes, for a message."""
    return f"{count / 2**20:,.1f} MiB" if count >= 2**17 else f"{count / 2**10:.1f} KiB"


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
