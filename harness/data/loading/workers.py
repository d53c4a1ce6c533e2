"""Runs the loading of batches in the worker processes of a torch DataLoader.

Beyond what a DataLoader does, the workers send each batch as a `SerializedBatch`, return an error as a
`HarnessError`, ignore the signals that stop a job, and are killed when their rank exits.
"""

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
from harness.data.loading.transport import BatchFiles, SerializedBatch
from harness.distributed import environment, failure, open_files, signals
from harness.distributed.world import World
from harness.errors import HarnessError
from harness.liveness import phase

_workers: weakref.WeakSet[Any] = weakref.WeakSet()


class Loader:
    """Yields `fetch(request)` for each request, in order, and raises a worker's error in the rank.

    Args:
        fetch: Loads one batch. It runs in the workers, or in the rank's own process if there are none.
        requests: The arguments for `fetch`. They are iterated over in the rank's own process.
        config: The number of workers and how far they prefetch. By default each spare core gets a worker, up to 8.
        world: This rank's device, and the ranks with which it shares the machine's cores.
        may_be_random: Whether `fetch` may use the global random generators. If so, and if there are no workers, the
            rank's generators are restored after each call.
        is_training: Whether the batches are for training. Only then do the workers keep the memory of past batches to
            use it again, since a validation's workers are idle most of the time.
    """

    def __init__(
        self,
        fetch: Callable[[Any], Any],
        requests: Iterable[Any],
        config: LoaderConfig,
        world: World,
        may_be_random: bool = True,
        is_training: bool = False,
    ) -> None:
        compute_cores = torch.get_num_threads() if world.device.type == "cpu" else 1
        spare_cores = max(0, environment.cores_per_rank(world.local_size) - compute_cores)
        workers = min(8, spare_cores) if config.workers is None else config.workers
        dataset = _FetchDataset(fetch, world.data_rank, BatchFiles(config.prefetch + 2 if is_training else 0))
        self._fetch = dataset.__getitem__ if may_be_random else fetch
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=requests,
            collate_fn=_identity,
            num_workers=workers,
            pin_memory=world.device.type == "cuda",
            generator=torch.Generator(),  # Otherwise, starting an iterator would draw from the run's generator.
            prefetch_factor=config.prefetch if workers else None,
            persistent_workers=workers > 0,
            worker_init_fn=_init_worker,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        )

    def __iter__(self) -> Iterator[Any]:
        if self._loader.num_workers:
            batches = self._start_workers()
        elif self._loader.pin_memory:
            batches = iter(self._loader)
        else:  # With no workers and nothing to pin, the DataLoader would only add its overhead.
            batches = map(self._fetch, self._loader.sampler)
        while True:
            with phase("data"):
                batch = next(batches, None)
                if isinstance(batch, HarnessError):
                    raise batch
            if batch is None:
                return
            yield batch

    def _start_workers(self) -> Iterator[Any]:
        """Return the DataLoader's iterator. The first call forks the persistent workers, which are killed at exit."""
        other_children = set(multiprocessing.active_children())
        open_files.record_offsets()
        with interpreter.collection_paused():
            batches = iter(self._loader)
        _workers.update(set(multiprocessing.active_children()) - other_children)
        # The exit handlers of torch and multiprocessing wait for the workers, so the workers must be killed first.
        # atexit runs the newest handler first, so `_kill_workers` is registered anew.
        atexit.unregister(_kill_workers)
        atexit.register(_kill_workers)
        return batches


class _FetchDataset(Dataset):
    """A dataset whose indices are requests and whose items are whole batches, or else a worker's error."""

    def __init__(self, fetch: Callable[[Any], Any], rank: int, files: BatchFiles) -> None:
        self._fetch, self._rank, self._files = fetch, rank, files

    def __getitem__(self, request: Any) -> Any:
        if torch.utils.data.get_worker_info() is None:
            with seeding.preserved():
                return self._fetch(request)
        try:
            return SerializedBatch(self._fetch(request), self._files)
        except Exception as error:  # The error is returned, since the DataLoader turns a raised one into a string.
            print(credentials.redact_text(traceback.format_exc()), file=sys.stderr)
            return failure.explain(error, f"a loader worker of rank {self._rank}", "while loading data")


def _identity(batch: Any) -> Any:
    return batch


def _init_worker(_: int) -> None:
    interpreter.after_fork()
    open_files.reopen()
    signals.die_with_parent(os.getppid())
    signal.set_wakeup_fd(-1)
    # A scheduler sends its stop signal to every process of the job. The worker ignores the signal, since its rank still
    # needs batches until it has saved a checkpoint.
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    loader_workers.collate_in_private_memory()


def _kill_workers() -> None:
    """Kill the workers, which ignore the SIGTERM with which torch and multiprocessing would end them."""
    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise an error for each killed worker.
    for worker in list(_workers):
        with contextlib.suppress(ValueError):  # The process object has been closed already.
            worker.kill()
