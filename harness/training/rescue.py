"""Saving the training so far when a validation, or a callback after it, raises an error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from harness import pulse
from harness.distributed.world import World
from harness.errors import HarnessError, Stopped

_PATIENCE_S = 5.0


@contextlib.contextmanager
def saving_on_failure(world: World, save: Callable[[], None]) -> Iterator[None]:
    """Collective. If the block fails on any rank, all ranks save before the error goes on its way.

    That needs every rank to leave the block. If the others wait for the failed rank inside it, the error goes on alone.
    """
    try:
        yield
    except Stopped:
        raise
    except Exception:
        if _meet(world, has_failed=True):
            with contextlib.suppress(Exception):  # the first error is the one to show
                save()
        raise
    if _meet(world, has_failed=False):
        save()
        time.sleep(_PATIENCE_S)  # so that the failed rank's own error is the first
        raise HarnessError("a validation has failed on another rank.")


@pulse.waits_for_ranks
def _meet(world: World, has_failed: bool) -> bool:
    """Whether all ranks have come, and any of them has failed. A failed rank waits only for a moment."""
    key, store = f"validated/{pulse.announce('finish a validation')}", world.store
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
