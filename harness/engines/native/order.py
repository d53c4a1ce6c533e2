"""A guard that all ranks make the same collective calls in the same order, which FSDP2 takes for granted.

A rank that skipped a block would hang the job, or silently compute with another block's shards. So each *pass*, which
is one run of the model, reports its *events* before the collective calls that they lead to. An event is, for example,
the call of a block. The events of the first pass are kept as a *trace*. In later passes each rank compares its events
with its own trace, which needs no communication, and stops at the first event that differs.
"""

from collections.abc import Hashable

from harness.distributed.world import World
from harness.engines.native.refusals import running_line, unsupported

_END = "finishes"  # the last event of every pass
_Trace = list[tuple[str, str]]  # the events of a pass, each with the source line that caused it


class OrderGuard:
    """Stops a rank whose pass departs from the trace. All ranks must call `report` and `end` at the same points.

    Args:
        world: The job's ranks.
        is_static: Whether all ranks are known to run the same layers, whatever their samples. If not, the ranks send
            each other every event of a pass that has no trace, such as the first pass, and compare those events.
    """

    def __init__(self, world: World, is_static: bool) -> None:
        self._world, self._is_static = world, is_static
        self._traces: dict[Hashable, _Trace] = {}
        self.begin(None)

    def begin(self, key: Hashable) -> None:
        """Start a pass. Passes with the same `key` must have the same events. With the key None, there is no trace."""
        self._key = key
        self._trace = self._traces.get(key)
        self._position = 0  # of the next event in `_trace`
        self._recorded: _Trace = []  # filled only in a pass that has no trace

    def report(self, event: str, place: str = "") -> None:
        """Collective. Check that all ranks come to this event next.

        Args:
            event: Words that complete the sentence "this rank ...".
            place: The source line to blame. The default is the line of the user's code that is running.

        Raises:
            Refusal: The event differs from the trace, or from another rank's event.
        """
        if self._world.size == 1:
            return
        if self._trace is not None:
            expected, expected_at = self._trace[self._position]
            if event != expected:
                what = f"rank {self._world.rank} {event} where in the first pass it {expected}"
                place = expected_at if event == _END else place  # no user code is running at the end of a pass
                raise unsupported(f"{what}, and the other ranks cannot follow", place)
            self._position += 1
        elif self._key is not None or not self._is_static:
            if not place and event != _END:
                place = running_line()
            self._recorded.append((event, place))
            if not self._is_static and len(events := self._world.negotiate("run the model", event)) > 1:
                places = self._world.negotiate("name the lines", place)
                raise unsupported(f"one rank {events[0]} where another {events[1]}", next(filter(None, places), ""))

    def end(self, may_loop: bool) -> None:
        """Collective. End the pass, and keep its events as the trace if its key has none yet.

        `may_loop` says whether the pass may call the model repeatedly, as text generation does. If such a pass has
        repeated an event, it has no fixed order, and its events are not kept.
        """
        self.report(_END)
        has_looped = may_loop and len({event for event, _ in self._recorded}) < len(self._recorded)
        if self._key is not None and not has_looped:
            self._traces.setdefault(self._key, self._recorded)
