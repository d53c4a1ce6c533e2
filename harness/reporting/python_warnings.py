"""Shows Python's warnings on the terminal. Otherwise they would reach only the rank's log, where nobody looks."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from harness.distributed.watchdog.stacks import users_line

_MAX_SHOWN = 10
_DEPRECATIONS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)


def forward_to(warn: Callable[[str], None]) -> None:
    """From now on, also pass the first line of each distinct warning to `warn`, except for deprecations.

    This wraps `warnings.showwarning`, which Python calls only after applying the user's filters. Calling
    `forward_to` again replaces the earlier wrapper. At most ten warnings are passed on. Warnings that are raised in a
    DataLoader worker are never passed on.
    """
    original = getattr(warnings.showwarning, "harness_original", warnings.showwarning)
    rank_pid = os.getpid()
    shown: set[str] = set()

    def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        original(message, category, *args, **kwargs)
        text = str(message).strip().partition("\n")[0]
        is_worker = os.getpid() != rank_pid
        if is_worker or issubclass(category, _DEPRECATIONS) or text in shown or len(shown) >= _MAX_SHOWN:
            return
        shown.add(text)
        source_line = users_line()
        warn(f"{text} (at {source_line})" if source_line else text)
        if len(shown) == _MAX_SHOWN:
            warn("further Python warnings go only to logs/rank-0.log")

    show.harness_original = original  # type: ignore[attr-defined]
    warnings.showwarning = show
