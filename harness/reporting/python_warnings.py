"""Showing Python's warnings on the terminal. A rank's own output goes to its log, where nobody would look."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from harness.distributed.watchdog.stacks import users_line

_MOST = 10
_ABOUT_LATER_RELEASES = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)


class _Showing:
    """Stands in for `warnings.showwarning`, so the user's filters have had their say."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        usual = warnings.showwarning
        self.usual: Callable[..., None] = usual.usual if isinstance(usual, _Showing) else usual
        self._warn, self._pid, self._shown = warn, os.getpid(), set[str]()

    def __call__(self, message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
        self.usual(message, category, *rest, **options)
        text = str(message).strip().partition("\n")[0]
        is_worker = os.getpid() != self._pid
        if is_worker or issubclass(category, _ABOUT_LATER_RELEASES) or text in self._shown or len(self._shown) >= _MOST:
            return
        self._shown.add(text)
        place = users_line()
        self._warn(f"{text}{f' (at {place})' if place else ''}")
        if len(self._shown) == _MOST:
            self._warn("any more of Python's warnings go to logs/rank-0.log alone")


def show_through(warn: Callable[[str], None]) -> None:
    """From now on, pass each different warning to `warn` too. Those about deprecations stay in the log."""
    warnings.showwarning = _Showing(warn)
