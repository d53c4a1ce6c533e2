"""The guard that all ranks make the same collective calls in the same order, as FSDP2 takes for granted.

A rank that skipped a block would hang the job, or silently compute with another block's shards. So each pass reports
its *events*, such as the call of a block, before the collective calls that they lead to. The ranks compare the events
of the first pass with each other, and keep them as a trace. In later passes each rank compares its own events with the
trace, which takes no message, and stops at the first that differs.
"""

from collections.abc import Hashable

from harness.distributed.world import World
from harness.engines.native.refusals import running_line, unsupported

_END = "finishes"


class OrderGuard:
    """Collective. With `is_static`, the ranks are known to agree on the first pass, and do not compare it."""

    def __init__(self, world: World, is_static: bool) -> None:
        self._world, self._is_static = world, is_static
        self._traces: dict[Hashable, list[tuple[str, str]]] = {}  # each event with the line that caused it
        self._key: Hashable = None
        self._trace: list[tuple[str, str]] | None = None  # of the running pass, if one of its kind has run before
        self._recorded: list[tuple[str, str]] = []
        self._position = 0

    def begin(self, key: Hashable) -> None:
        """Start a pass. Passes with the same `key` must have the same events; None says that nothing is expected."""
        self._key, self._trace, self._recorded, self._position = key, self._traces.get(key), [], 0

    def report(self, event: str, place: str = "") -> None:
        """Return if all ranks come to this event next.

        Args:
            event: What completes the sentence "this rank ...".
            place: The line to name, if that is not the one that is running.
        """
        if self._world.size == 1:
            return
        if self._trace is not None:
            expected, expected_at = self._trace[self._position]
            if event != expected:
                what = f"rank {self._world.rank} {event} where in the first pass it {expected}"
                raise unsupported(f"{what}, and the other ranks cannot follow", place or self._line(event, expected_at))
            self._position += 1
        elif self._key is not None or not self._is_static:
            self._recorded.append((event, place or self._line(event, "")))
            if not self._is_static:
                self._require_same_on_all_ranks(*self._recorded[-1])

    def end(self, may_loop: bool) -> None:
        """End the pass. If it `may_loop` and has run a unit twice, as generation does, it leaves no trace."""
        self.report(_END)
        has_looped = may_loop and len({event for event, _ in self._recorded}) < len(self._recorded)
        if self._trace is None and self._key is not None and not has_looped:
            self._traces[self._key] = self._recorded

    def _require_same_on_all_ranks(self, event: str, place: str) -> None:
        if len(events := self._world.poll("run the model", event)) > 1:
            places = self._world.poll("name the lines", place)
            raise unsupported(f"one rank {events[0]} where another {events[1]}", next(filter(None, places), ""))

    @staticmethod
    def _line(event: str, otherwise: str) -> str:
        """No line of the user's is running at the end of a pass."""
        return otherwise if event == _END else running_line()
