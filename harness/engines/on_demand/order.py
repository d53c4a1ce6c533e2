"""One order of collective calls on all ranks, though each may run other units, or run them in another order.

Ranks share a script: the operations of earlier passes, in one order. Every rank performs all of it in every pass. A
rank that needs a later operation first joins those before it, and one that is done joins the rest. That takes no
messages. A rank that needs something that is no longer to come plays the script to its end too. There all ranks vote,
and perform what any of them still needs, one operation a round. Afterwards they merge their orders into a new script.

A collective call of the model's own is one that no rank can join. It divides the pass into stretches, each with its own
script and vote, so that all ranks come to it with nothing left to do for the others.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from harness import pulse
from harness.distributed.world import World
from harness.errors import HarnessError


class Operation(NamedTuple):
    """A collective call for one unit, which is given by its place in the model."""

    unit: int
    reduces: bool = False  # otherwise it gathers
    in_backward: bool = False

    @property
    def urgency(self) -> tuple[int, ...]:
        """Sorts operations as a model that runs its units from first to last needs them."""
        return (1, -self.unit, self.reduces) if self.in_backward else (0, self.unit, 0)


class _Ballot(NamedTuple):
    request: Operation | None  # None from a rank that is done
    news: frozenset[Hashable] = frozenset()
    finds_script_long: bool = False
    place: str = ""  # from a rank that is at a collective call of the model's, the line of it


class Order:
    """Collective. `perform` makes an operation's call, and is also told the script's next gather, to prefetch."""

    def __init__(self, world: World, perform: Callable[[Operation, Operation | None], None]) -> None:
        self._world, self._perform = world, perform
        self._scripts: dict[Hashable, list[Operation]] = {}
        self._stretch: tuple[Hashable, int] = (None, 0)  # the pass's purpose, and the fences that it has passed
        self._to_come: deque[Operation] = deque()
        self._needed: list[Operation] = []
        self._was_extended = False
        self.ranks_differ = False  # whether ranks have been seen to need different operations

    def begin(self, purpose: Hashable) -> None:
        """Start a pass. Passes with the same `purpose` share a script."""
        self._begin_stretch((purpose, 0))

    def fence(self, place: str) -> None:
        """Return once all ranks have come to the model's next collective call, which is at this line."""
        self.finish((), place)
        self._begin_stretch((self._stretch[0], self._stretch[1] + 1))

    def _begin_stretch(self, stretch: tuple[Hashable, int]) -> None:
        self._stretch, self._to_come = stretch, deque(self._scripts.get(stretch, ()))
        self._needed, self._was_extended = [], False

    def need(self, operation: Operation) -> None:
        """Return once the operation has been performed."""
        self._needed.append(operation)
        while self._to_come:
            if self._play() == operation:
                return
        while self._vote(_Ballot(operation))[0] != operation:
            pass

    def is_near(self, operation: Operation) -> bool:
        """Whether `need` would leave the rest of the script to be used."""
        return not self._to_come or operation in self._to_come

    def finish(self, news: Iterable[Hashable], place: str = "") -> set[Hashable]:
        """End the pass, once all ranks have what they need. Returns what any rank gave as `news`."""
        while self._to_come:
            self._play()
        script = self._scripts.get(self._stretch, [])
        own = _Ballot(None, frozenset(news), 2 * len(self._needed) < len(script), place)
        while (result := self._vote(own))[0] is not None:
            pass
        ballots = result[1]
        if len(places := sorted({ballot.place for ballot in ballots})) > 1 and not places[0]:
            raise HarnessError(
                f"some ranks have finished with the model, while others make a collective call at {places[1]}",
                "Every rank must make the model's own collective calls, even one that skips the code around them.",
            )
        if self._was_extended or all(ballot.finds_script_long for ballot in ballots):
            orders = self._world.poll("agree on the order of the units", tuple(self._needed))
            self.ranks_differ |= len({frozenset(it.unit for it in order) for order in orders}) > 1
            fresh = merge(orders)
            both = merge([script, fresh])
            self._scripts[self._stretch] = both if len(both) <= 2 * len(fresh) else fresh
        return set().union(*(ballot.news for ballot in ballots))

    def _play(self) -> Operation:
        operation = self._to_come.popleft()
        self._perform(
            operation, None if operation.reduces else next((it for it in self._to_come if not it.reduces), None)
        )
        pulse.heartbeat()
        return operation

    def _vote(self, own: _Ballot) -> tuple[Operation | None, list[_Ballot]]:
        """Perform the most urgent of the ranks' requests. Returns it, and the different ballots."""
        ballots = self._world.poll("run the model", own, usual=_Ballot(None))
        chosen = min((it.request for it in ballots if it.request), key=lambda it: it.urgency, default=None)
        if chosen:
            self._was_extended = True
            self._perform(chosen, None)
        return chosen, ballots


def merge(orders: Iterable[Iterable[Operation]]) -> list[Operation]:
    """A short sequence that holds each of the orders, perhaps with other operations between."""
    queues = [deque(order) for order in orders]
    behind = Counter(operation for queue in queues for operation in list(queue)[1:])  # those that are not at a head
    merged = []
    while queues := [queue for queue in queues if queue]:
        # One that another order needs later waits, if it can, so that it is performed once for both.
        chosen = min((queue[0] for queue in queues), key=lambda it: (_is_awaited(it, queues, behind), it.urgency))
        merged.append(chosen)
        for queue in (queue for queue in queues if queue[0] == chosen):
            queue.popleft()
            if queue:
                behind[queue[0]] -= 1
    return merged


def _is_awaited(operation: Operation, queues: list[deque[Operation]], behind: Counter[Operation]) -> bool:
    return behind[operation] > 0 and any(queue[0] != operation and operation in queue for queue in queues)
