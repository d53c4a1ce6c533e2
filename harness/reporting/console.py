"""Rank 0's messages to the user, and its progress bar.

A rank's `sys.stdout` is usually redirected to the rank's log file, while `terminal()` returns the stream of the user's
terminal. If that stream is in fact a pipe or a file, progress is printed as plain lines.
"""

import math
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import rich.console
from rich.progress import BarColumn, Progress, TextColumn

from harness import credentials
from harness.distributed.launch.rank import terminal
from harness.errors import BlockingNote, Refusal
from harness.reporting import python_warnings
from harness.reporting.tables import format_number, format_table

_LINE_EVERY_S, _REDRAW_EVERY_S = 10.0, 0.1  # how often progress is shown as a plain line, and in the bar
_MAX_CLASSES = 20  # in the table of scores by class


class Console:
    """Prints a run's messages.

    Args:
        is_main: Whether this is rank 0. On other ranks nothing is printed.
        quiet: Whether messages go to the rank's log alone, and not to the terminal too.
    """

    def __init__(self, is_main: bool, quiet: bool) -> None:
        self._is_main = is_main
        self._uses_terminal = is_main and not quiet
        self._bar: Any = None
        self._seen_notes: set[str] = set()
        self._blocking_notes: list[BlockingNote] = []
        self._progress_shown_at = -_LINE_EVERY_S

    def say(self, text: str) -> None:
        """Print `text` with its credentials hidden, above the progress bar if there is one."""
        # Control characters in a file's or a class's name must not reach the terminal as escape sequences.
        text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f]", "?", credentials.redact_text(text))
        with suppress(OSError):  # a closed pipe or a full disk is no reason to lose a run
            if self._bar is not None:
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
            elif self._uses_terminal:
                print(text, file=terminal(), flush=True)
            if self._is_main and (terminal() is not sys.stdout or not self._uses_terminal):
                print(text)  # to the rank's log

    def warn(self, text: str) -> None:
        """Print `text` as a warning."""
        self.say(f"warning: {text}")

    def show_python_warnings(self) -> None:
        """From now on, show Python's warnings on the terminal if they would otherwise reach only the rank's log."""
        if self._uses_terminal and terminal() is not sys.stdout:
            python_warnings.forward_to(self.warn)

    def notes(self, notes: Iterable[str]) -> None:
        """Print each of the `notes` that has not been seen before.

        A `BlockingNote`, which warns that the run's result would be wrong, is not printed here. It is kept for
        `report_blocking_notes`.
        """
        for note in notes:
            if note in self._seen_notes:
                continue
            self._seen_notes.add(note)
            if isinstance(note, BlockingNote):
                self._blocking_notes.append(note)
            else:
                self.say(f"note: {note}")

    def report_blocking_notes(self, stops: bool) -> None:
        """Raise the first pending `BlockingNote` as a Refusal if `stops` is true. Otherwise print all as warnings."""
        if self._blocking_notes and stops:
            raise Refusal(self._blocking_notes[0])
        while self._blocking_notes:
            self.warn(self._blocking_notes.pop(0))

    def facts(self, facts: Mapping[str, str]) -> None:
        """Print the names and the texts of `facts` in two columns. A text may have several lines."""
        self.say("\n".join(f"{name:<11}{text}".replace("\n", "\n" + " " * 11) for name, text in facts.items()))

    def per_class(self, scores: Mapping[str, Mapping[str, float]]) -> None:
        """Print a table of each class's `scores`. Of more than 20 classes, only the worst 20 are shown."""
        shown = list(scores)
        if len(shown) > _MAX_CLASSES:
            metric = "f1" if "f1" in scores[shown[0]] else next(iter(scores[shown[0]]))
            shown = sorted(shown, key=lambda name: (math.isnan(scores[name][metric]), scores[name][metric]))
            del shown[_MAX_CLASSES:]
        rows = [[name, *map(format_number, scores[name].values())] for name in shown]
        self.say(format_table(["class", *scores[shown[0]]], rows))
        if len(shown) < len(scores):
            self.say(f"These are the worst {_MAX_CLASSES} of {len(scores)} classes; summary.json has all.")

    def progress(self, step: int, total: int | None, details: str, step_s: float) -> None:
        """Update the progress bar. With no terminal, print a line every few seconds and at the last step.

        Args:
            step: The step that has just finished.
            total: The run's number of steps, if it is known.
            details: The text to show after the step, such as the loss.
            step_s: The seconds that a step takes, for the estimate of the time left.
        """
        if total:
            line = f"step {step}/{total}  {details}  {timedelta(seconds=round((total - step) * step_s))} left"
        else:
            line = f"step {step}  {details}"
        if self._uses_terminal and terminal().isatty() and terminal() is not sys.stdout:
            with suppress(OSError):  # the terminal may have been closed
                self._draw_bar(step, total, line)
        elif time.monotonic() - self._progress_shown_at >= _LINE_EVERY_S or step == total:
            self._progress_shown_at = time.monotonic()
            self.say(line)

    def close(self) -> None:
        """End the progress bar, if there is one."""
        if self._bar is not None:
            with suppress(OSError):
                self._bar.stop()
            self._bar = None

    def _draw_bar(self, step: int, total: int | None, line: str) -> None:
        if self._bar is None:
            columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
            screen = rich.console.Console(file=terminal())
            self._bar = Progress(
                *columns, console=screen, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(line, total=total)
            self._bar.start()
            screen.show_cursor(True)  # rich hides the cursor, and a killed rank could not show it again
        self._bar.update(0, completed=step, description=line)
        if time.monotonic() - self._progress_shown_at >= _REDRAW_EVERY_S:
            self._progress_shown_at = time.monotonic()
            self._bar.refresh()
