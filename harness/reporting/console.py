"""Rank 0's lines on the terminal: a progress bar, or plain lines when the output is not a terminal."""

import contextlib
import re
import sys
import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from harness import credentials
from harness.distributed.launch.rank import terminal
from harness.reporting import python_warnings
from harness.reporting.tables import as_text, number

_LINE_EVERY_S = 10.0


class Console:
    """What a run prints. On ranks other than 0 it prints nothing."""

    def __init__(self, is_main: bool, quiet: bool) -> None:
        """Everything goes to the rank's log; unless `quiet`, to the terminal too."""
        self._is_main, self._shown = is_main, is_main and not quiet
        self._bar: Any = None
        self._noted: set[str] = set()
        self._last_line = -_LINE_EVERY_S

    def say(self, text: str) -> None:
        """Print the text, above the progress bar if there is one."""
        text = credentials.hidden(text)
        text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f]", "?", text)  # file and class names must not steer the terminal
        with contextlib.suppress(OSError):  # a closed pipe or a full disk is no reason to lose a run
            if self._shown and self._bar is not None:
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
            elif self._shown:
                print(text, file=terminal(), flush=True)
            if self._is_main and (terminal() is not sys.stdout or not self._shown):
                print(text)

    def warn(self, text: str) -> None:
        """Print the text as a warning."""
        self.say(f"warning: {text}")

    def show_python_warnings(self) -> None:
        """From now on, if they would reach only the rank's log."""
        if self._shown and terminal() is not sys.stdout:
            python_warnings.show_through(self.warn)

    def notes(self, notes: Iterable[str]) -> None:
        """Print each note on a line of its own, unless it has been printed."""
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                self.say(f"note: {note}")

    def facts(self, facts: Mapping[str, str]) -> None:
        """Print names and values in two columns."""
        self.say("\n".join(f"{name:<11}{text}".replace("\n", "\n" + " " * 11) for name, text in facts.items()))

    def per_class(self, scores: Mapping[str, Mapping[str, float]]) -> None:
        """All classes if they are few; otherwise the worst."""
        shown = list(scores) if len(scores) <= 20 else sorted(scores, key=lambda name: scores[name]["f1"])[:20]
        rows = [[name, *map(number, scores[name].values())] for name in shown]
        self.say(as_text(["class", *scores[shown[0]]], rows))
        if len(shown) < len(scores):
            self.say(f"These are the worst 20 of {len(scores)} classes; summary.json has all.")

    def progress(self, step: int, total: int | None, details: str, step_s: float) -> None:
        """Move the progress bar, or print a line if the last one is some seconds old."""
        left = f"  {timedelta(seconds=round((total - step) * step_s))} left" if total else ""
        line = f"step {step}{f'/{total}' if total else ''}  {details}{left}"
        if self._shown and terminal().isatty() and terminal() is not sys.stdout:
            with contextlib.suppress(OSError):  # the terminal may have been closed
                self._draw(step, total, line)
        elif time.monotonic() - self._last_line >= _LINE_EVERY_S or step == total:
            self._last_line = time.monotonic()
            self.say(line)

    def close(self) -> None:
        """End the progress bar."""
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None

    def _draw(self, step: int, total: int | None, line: str) -> None:
        if self._bar is None:
            from rich import console, progress

            columns = progress.BarColumn(bar_width=16), progress.TextColumn("{task.description}", markup=False)
            screen = console.Console(file=terminal())
            self._bar = progress.Progress(
                *columns, console=screen, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(line, total=total)
            self._bar.start()
            screen.show_cursor(True)  # a killed rank could not bring it back
        self._bar.update(0, completed=step, description=line)
        if time.monotonic() - self._last_line >= 0.1:
            self._last_line = time.monotonic()
            self._bar.refresh()
