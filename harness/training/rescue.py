"""Saving the training so far when a validation, or a callback after it, raises an error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from harness import liveness
from harness.distributed.world import World
from harness.errors import HarnessError, Stopped

_PATIENCE_S = 5.0


class FailedElsewhere(HarnessError):
    """Is raised on the healthy ranks when a validation has failed on another rank. That rank raises the real error."""


@contextlib.contextmanager
def saving_on_failure(world: World, save: Callable[[], None]) -> Iterator[None]:
    """Collective. If the block raises on any rank of the `world`, all ranks call `save`, and then raise.

    A save needs every rank to leave the block. If the other ranks are stuck inside it, waiting for the failed rank, the
    failed rank raises its error without a save.
    """
    try:
        yield
    except Stopped:
        raise
    except FailedElsewhere:
        pass
    except Exception:
        if _all_arrived_after_failure(world, has_failed=True):
            with contextlib.suppress(Exception):  # An error in the save must not hide the validation's error.
                save()
        raise
    if _all_arrived_after_failure(world, has_failed=False):
        save()
        # The parent process shows only the first error that it gets, so give the failed rank time to raise first.
        time.sleep(_PATIENCE_S)
        raise HarnessError("a validation has failed on another rank.")


@liveness.waits_for_ranks
def _all_arrived_after_failure(world: World, has_failed: bool) -> bool:
    """Make a barrier through the job's TCPStore. Return whether all ranks arrived, and at least one has failed.

    A healthy rank waits for as long as it takes, and a failed rank only for a few seconds.
    """
    key, store = f"validated/{liveness.announce('finish a validation')}", world.store
    if world.size == 1:
        return has_failed
    if has_failed:
        store.post(f"{key}/failed", True)
    if store.count(key) == world.size:
        store.post(f"{key}/all", bool(store.read(f"{key}/failed")))
    if not has_failed:
        return store.wait_for(f"{key}/all")
    deadline = time.monotonic() + _PATIENCE_S
    while store.read(f"{key}/all") is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(store.read(f"{key}/all"))
