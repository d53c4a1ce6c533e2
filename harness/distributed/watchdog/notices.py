"""The few keys of the store that every supervisor follows. One round trip reads them all."""

from typing import NamedTuple

from harness.distributed.store import StoreClient
from harness.distributed.watchdog.stacks import Frame
from harness.errors import HarnessError

FAILURE, ECHO, STOP_SIGNAL, STOP_POINT, BARRIER, JUDGE = (
    "failure",
    "echo",
    "stop_signal",
    "stop_point",
    "barrier",
    "judge",
)


class Barrier(NamedTuple):
    """A rank has entered the collective operation `number` as a checked barrier."""

    number: int
    action: str
    rank: int
    place: Frame


class Notices(NamedTuple):
    """What the whole job should know. The field names are the keys."""

    failure: HarnessError | None = None  # the first error, which ends the job
    echo: HarnessError | None = None  # the first error that says only that another rank went away
    stop_signal: int | None = None
    stop_point: int | None = None  # where all ranks stop; see distributed/stopping.py
    barrier: Barrier | None = None  # the latest


def beat_key(rank: int) -> str:
    """Where a supervisor posts one rank's heartbeats for the other supervisors."""
    return f"beat/{rank}"


def create(store: StoreClient, size: int) -> None:
    """Call once before any rank starts. Reading a key that does not exist would wait for it."""
    store.post_many(dict.fromkeys([*Notices._fields, JUDGE, *map(beat_key, range(size))]))


def read(store: StoreClient) -> Notices:
    """The present notices."""
    return Notices(*store.wait_for_many(Notices._fields))
