"""Errors that users read as a message, with no traceback, and the phrases that they share."""

import difflib
import signal
from collections.abc import Iterable


class HarnessError(Exception):
    """The job failed while running. The message names the cause and the cure."""

    status = 1


class Refusal(HarnessError):
    """The config or an input is bad."""

    status = 2


class Crash(HarnessError):
    """A rank raised, died or hung: the one kind of failure that a restart may get past."""


class Stopped(HarnessError):
    """A signal ended the job."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum
        self.status = 128 + signum

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signum).name}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that gives the choice nearest to a mistyped word, and the others if they are few."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1, cutoff=0.5)
    parts = [f"Did you mean {nearest[0]}?"] if nearest else []
    if options and (len(options) <= 16 or not nearest):
        parts.append(f"Choose from: {listing(options, 16)}.")
    return " ".join(parts)


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
