"""One order of collective calls on all ranks, though each rank may run different units, or in a different order.

A *unit* is a module whose parameters are unsharded together, and an *operation* unshards or reduces one unit. A *pass*
is one run of the model.

The ranks share a *trace*: the operations that earlier passes needed, in one order. Every rank replays the whole trace
in every pass. When a rank needs an operation, it first joins all earlier operations of the trace, whether it needs them
or not. When a rank has finished its pass, it joins the rest of the trace. Replaying takes no extra messages.

A rank that needs an operation that is not in the rest of the trace also replays the trace to its end. There all ranks
negotiate: in each round they perform one of the operations that some rank still needs. Afterwards they merge the orders
in which they needed the operations into a new trace.

The model may also make collective calls of its own, and a rank cannot join such a call until its own code gets there.
So those calls divide a pass into *segments*, each with its own trace and negotiation. All ranks finish a segment before
any rank makes the model's call. No rank can then be waiting for an operation while another is inside that call.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from harness import liveness
from harness.distributed.world import World
from harness.errors import HarnessError


class Operation(NamedTuple):
    """A collective call for one unit.

    Attributes:
        unit: The unit's number. The model's blocks come first, in order, then the root unit, and then frozen units.
        reduces: Whether the call reduces the unit's gradients. Otherwise it unshards the unit.
        in_backward: Whether backward needs the call.
    """

    unit: int
    reduces: bool = False
    in_backward: bool = False

    @property
    def sort_key(self) -> tuple[int, ...]:
        """A key that sorts the forward's operations by rising unit, and then the backward's by falling unit."""
        return (1, -self.unit, self.reduces) if self.in_backward else (0, self.unit, 0)


class _Request(NamedTuple):
    """What one rank sends in a round of negotiation."""

    operation: Operation | None  # None from a rank that has finished the segment
    flags: frozenset[Hashable] = frozenset()
    is_trace_too_long: bool = False  # whether the rank needed less than half of the trace
    place: str = ""  # if the rank has reached a collective call of the model's own, that call's file and line


class CollectiveSchedule:
    """Makes all ranks perform every operation that any rank needs, in one order.

    Args:
        world: The job's ranks.
        perform: Makes the collective call of an operation. Its second argument is the next unshard in the trace, which
            it may prefetch, or None.

    Attributes:
        ranks_differ: Whether the ranks have ever needed different sets of units.
    """

    def __init__(self, world: World, perform: Callable[[Operation, Operation | None], None]) -> None:
        self._world, self._perform = world, perform
        self._traces: dict[Hashable, list[Operation]] = {}  # by segment
        self.ranks_differ = False
        self.begin(None)

    def begin(self, purpose: Hashable, segment: int = 0) -> None:
        """Start a pass, or a later `segment` of a pass. Passes with the same `purpose` share their traces."""
        self._segment = purpose, segment
        self._remaining = deque(self._traces.get(self._segment, ()))
        self._needed: list[Operation] = []  # by this rank, in this segment
        self._left_trace = False  # whether some rank has needed an operation beyond the trace

    def fence(self, place: str) -> None:
        """Collective. End the segment before a collective call of the model's own. `place` is its file and line."""
        self.finish((), place)
        purpose, segment = self._segment
        self.begin(purpose, segment + 1)

    def require(self, operation: Operation) -> None:
        """Join the other ranks' operations until all ranks have performed `operation`."""
        self._needed.append(operation)
        while self._remaining:
            if self._replay_next() == operation:
                return
        while self._negotiate(_Request(operation))[0] != operation:
            pass

    def is_on_trace(self, operation: Operation) -> bool:
        """Return whether `operation` is still to come in the trace. Also return True if no operation is left there."""
        return not self._remaining or operation in self._remaining

    def finish(self, flags: Iterable[Hashable], place: str = "") -> set[Hashable]:
        """Collective. Join the other ranks' operations until all have finished the segment, and update its trace.

        Args:
            flags: Values to make known to all ranks. They travel with the last round of negotiation.
            place: If the segment ends at a collective call of the model's own, that call's file and line.

        Returns:
            The union of all ranks' flags.

        Raises:
            HarnessError: If some ranks have finished the pass while others have reached a collective call.
        """
        while self._remaining:
            self._replay_next()
        trace = self._traces.get(self._segment, [])
        finished = _Request(None, frozenset(flags), 2 * len(self._needed) < len(trace), place)
        while True:
            performed, requests = self._negotiate(finished)
            if performed is None:
                break
        places = sorted({request.place for request in requests})
        if len(places) > 1 and not places[0]:
            raise HarnessError(
                f"some ranks have finished with the model, while others make a collective call at {places[1]}",
                "Every rank must make the model's own collective calls, even one that skips the code around them.",
            )
        if self._left_trace or all(request.is_trace_too_long for request in requests):
            orders = self._world.negotiate("agree on the order of the units", tuple(self._needed))
            self.ranks_differ |= len({frozenset(operation.unit for operation in order) for order in orders}) > 1
            latest = merge(orders)
            combined = merge([trace, latest])  # later passes may need the old operations again
            self._traces[self._segment] = combined if len(combined) <= 2 * len(latest) else latest
        return set().union(*(request.flags for request in requests))

    def _replay_next(self) -> Operation:
        """Collective. Perform the next operation of the trace, and return it."""
        operation = self._remaining.popleft()
        unshards = (later for later in self._remaining if not later.reduces)
        self._perform(operation, None if operation.reduces else next(unshards, None))
        liveness.heartbeat()
        return operation

    def _negotiate(self, request: _Request) -> tuple[Operation | None, list[_Request]]:
        """Collective. Exchange requests, and perform the requested operation that sorts first.

        Returns that operation and the ranks' distinct requests. The operation is None if all ranks have finished.
        """
        requests = self._world.negotiate("run the model", request, usual=_Request(None))
        operations = [other.operation for other in requests if other.operation]
        chosen = min(operations, key=lambda operation: operation.sort_key, default=None)
        if chosen:
            self._left_trace = True
            self._perform(chosen, None)
        return chosen, requests


def merge(orders: Iterable[Iterable[Operation]]) -> list[Operation]:
    """Return a short sequence of operations that contains each of `orders` as a subsequence."""
    queues = [deque(order) for order in orders]
    # How often each operation occurs in the queues, not counting their heads. If an operation's count is 0, `priority`
    # need not search the queues for it.
    behind = Counter(operation for queue in queues for operation in list(queue)[1:])

    def priority(head: Operation) -> tuple[bool, tuple[int, ...]]:
        # An operation that another order needs later goes last, so that one call can serve both orders.
        is_needed_later = behind[head] > 0 and any(queue[0] != head and head in queue for queue in queues)
        return is_needed_later, head.sort_key

    merged = []
    while queues := [queue for queue in queues if queue]:
        chosen = min((queue[0] for queue in queues), key=priority)
        merged.append(chosen)
        for queue in queues:
            if queue[0] == chosen:
                queue.popleft()
                if queue:
                    behind[queue[0]] -= 1
    return merged
