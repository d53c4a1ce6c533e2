"""Loader workers: how many to start, how they are set up, how their batches and errors come back, and their end."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from harness import credentials, seeding
from harness.compat import interpreter, loader_workers
from harness.config.schema import LoaderConfig
from harness.data.loading.transport import LEAST_FILE_BYTES, Parcel
from harness.distributed import environment, failure, limits, signals
from harness.distributed.world import World
from harness.errors import HarnessError
from harness.pulse import phase

_AMPLE_SHARED_MEMORY = 2**30  # with less, what there is stays free for NCCL

_workers: weakref.WeakSet[Any] = weakref.WeakSet()


class Loader:
    """The results of `fetch` for each request, in order, from loader workers if there are cores for them."""

    def __init__(
        self,
        fetch: Callable[[Any], Any],
        requests: Iterable[Any],
        config: LoaderConfig,
        world: World,
        may_draw: bool = True,
    ) -> None:
        """If `fetch` `may_draw` random numbers, the run's generators are put back after it."""
        computing = torch.get_num_threads() if world.device.type == "cpu" else 1
        spare = max(0, environment.cores_per_rank(world.local_size) - computing)
        workers = min(8, spare) if config.workers is None else config.workers
        with_workers: dict[str, Any] = {
            "prefetch_factor": config.prefetch,
            "persistent_workers": True,
            "worker_init_fn": _start_worker,
            "multiprocessing_context": "fork" if sys.platform == "linux" else None,
        }
        dataset, self._requests = _Requests(fetch, world.data_rank), requests
        self._fetch = dataset.__getitem__ if may_draw else fetch
        self._needs_loader = workers > 0 or world.device.type == "cuda"  # which pins the batches
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=requests,
            collate_fn=_as_it_is,
            num_workers=workers,
            pin_memory=world.device.type == "cuda",
            generator=torch.Generator(),  # or starting an iterator would draw from the run's
            **(with_workers if workers else {}),
        )
        self._must_start_workers = workers > 0

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = map(self._fetch, self._requests)
        if self._needs_loader:
            batches = self._start_workers() if self._must_start_workers else iter(self._loader)
        while True:
            with phase("data"):
                batch = next(batches, None)
                if isinstance(batch, HarnessError):
                    raise batch
            if batch is None:
                return
            yield batch

    def _start_workers(self) -> Iterator[Any]:
        self._must_start_workers, before = False, set(multiprocessing.active_children())
        with interpreter.collection_paused():
            batches = iter(self._loader)
        _workers.update(set(multiprocessing.active_children()) - before)
        # Registered anew, to run before the handlers of torch and multiprocessing, which would wait for the workers.
        atexit.unregister(_kill_workers)
        atexit.register(_kill_workers)
        return batches


class _Requests(Dataset):
    def __init__(self, fetch: Callable[[Any], Any], rank: int) -> None:
        self._fetch, self._rank = fetch, rank

    def __getitem__(self, request: Any) -> Any:
        if torch.utils.data.get_worker_info() is None:
            with seeding.preserved():
                return self._fetch(request)
        try:
            return self._in_worker(request)
        except Exception as error:  # DataLoader would flatten it into a string
            print(credentials.hidden(traceback.format_exc()), file=sys.stderr)
            return failure.explain(error, f"a loader worker of rank {self._rank}", "while loading data")

    def _in_worker(self, request: Any) -> Parcel:
        try:
            return Parcel(self._fetch(request))
        except (RuntimeError, OSError) as error:
            if not limits.cure_for_shortage(error):
                raise
        loader_workers.collate_in_private_memory()
        return Parcel(self._fetch(request))


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    interpreter.after_fork()
    signals.die_with_parent(os.getppid())
    signal.set_wakeup_fd(-1)
    for number in signals.STOP_SIGNALS:  # a scheduler signals every process, and the rank needs data until it has saved
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if (free := limits.free_shared_memory()) is not None and free < _AMPLE_SHARED_MEMORY:
        loader_workers.collate_in_private_memory()
    else:
        loader_workers.collate_in_private_memory(LEAST_FILE_BYTES)


def _kill_workers() -> None:
    """They ignore SIGTERM, with which torch and multiprocessing would end them."""
    with contextlib.suppress(ValueError):  # only the main thread may
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise an error over each death
    for worker in list(_workers):
        with contextlib.suppress(ValueError):  # it has been closed already
            worker.kill()
