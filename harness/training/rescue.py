"""Saving the training so far when a validation, or a callback after it, raises an error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from harness import liveness
from harness.distributed.world import World
from harness.errors import HarnessError, Stopped

_PATIENCE_S = 5.0


class FailedElsewhere(HarnessError):
    """Ends the validation on a healthy rank after it has failed on another rank, which raises the real error."""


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
            with contextlib.suppress(Exception):  # The validation's error is the one to show.
                save()
        raise
    if _all_arrived_after_failure(world, has_failed=False):
        save()
        time.sleep(_PATIENCE_S)  # The failed rank's own error must reach the supervisor first.
        raise HarnessError("a validation has failed on another rank.")


@liveness.waits_for_ranks
def _all_arrived_after_failure(world: World, has_failed: bool) -> bool:
    """Meet the other ranks at the store. Returns true if all have arrived and at least one of them has failed.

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
