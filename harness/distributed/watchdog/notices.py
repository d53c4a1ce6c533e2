"""The keys of the job's TCPStore through which the supervisors, the parent processes of the ranks, inform each other.

The *notices* are a few keys that every supervisor polls, such as the job's first error. Besides those, there is one key
for each rank's latest heartbeat, and one for the election of a leader among the supervisors.
"""

from typing import NamedTuple

from harness.distributed.store import StoreClient
from harness.errors import HarnessError

FAILURE = "failure"
SECONDARY_FAILURE = "secondary_failure"
STOP_SIGNAL = "stop_signal"
STOP_POINT = "stop_point"
BARRIER = "barrier"
LEADER = "leader"  # the token of the supervisor that reads all heartbeats; see hang_detector.py


class Barrier(NamedTuple):
    """Says that `rank` has called `World.checked_barrier` with `action`, from the line of code `place`.

    `number` is the barrier's position in the sequence of operations that the rank has announced; see
    `liveness.announce`.
    """

    number: int
    action: str
    rank: int
    place: str


class Notices(NamedTuple):
    """What every supervisor of the job needs to know. Each field's name is also its key in the store."""

    failure: HarnessError | None = None  # the first error, which ends the job
    secondary_failure: HarnessError | None = None  # the first error that says only that another rank went away
    stop_signal: int | None = None  # the first stop signal that any process received
    stop_point: int | None = None  # where all ranks stop; see distributed/stopping.py
    barrier: Barrier | None = None  # the checked barrier that a rank entered last


def heartbeat_key(rank: int) -> str:
    """Return the key under which the supervisor of `rank` posts that rank's heartbeats for the other supervisors."""
    return f"heartbeat/{rank}"


def create(store: StoreClient, size: int) -> None:
    """Create all keys for a job of `size` ranks in `store`, with the value None. Reading a missing key would block.

    Call this once, before any rank starts.
    """
    store.post_many(dict.fromkeys([*Notices._fields, LEADER, *map(heartbeat_key, range(size))]))


def read(store: StoreClient) -> Notices:
    """Return the current notices from `store`, in one round trip."""
    return Notices(*store.wait_for_many(Notices._fields))
