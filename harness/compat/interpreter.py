"""The parts of Python's own runtime that ranks need: forking safely, reading stacks, and a shutdown in stages."""

import atexit
import contextlib
import gc
import io
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

_THREAD_PATIENCE_S = 10.0
_FILE_BASE: Any = io.IOBase.__base__  # the native class behind every file object

_inherited_files: list[Any] = []


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """No cyclic garbage collection inside the block."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """Around heavy imports. Their objects live as long as the process, and scanning them takes a fifth of the time."""
    with collection_paused():
        yield
        gc.freeze()


def after_fork(collects: bool = True) -> None:
    """Call first in a process that the harness forked inside `collection_paused`.

    The child must never destroy what it inherited. A store's destructor joins a thread that only the parent has, a
    CUDA tensor's calls into a driver that does not survive a fork, and a TemporaryDirectory's removes the folder.
    """
    gc.freeze()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    if collects:
        gc.enable()


def flush_before_fork() -> None:
    """Empty the buffers of open files, or each child would write their content again. Children flush them at exit."""
    _inherited_files[:] = map(weakref.ref, _flush(_open_files()))


def thread_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread. Read them inside `collection_paused`."""
    return sys._current_frames()


def finish_threads() -> None:
    """As Python does at exit, let thread pools and other threads that are no daemons end. The wait is bounded."""
    for handler in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        handler()
    deadline = time.monotonic() + _THREAD_PATIENCE_S
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


def run_exit_handlers() -> None:
    """Run the `atexit` handlers and write out every open file, for a process that will leave through `os._exit`."""
    files = _flush([*_open_files(), *(file for inherited in _inherited_files if (file := inherited()) is not None)])
    atexit._run_exitfuncs()
    for file in _flush(files):
        if type(file).__module__ in ("gzip", "bz2", "lzma"):  # these write their end only when closed
            with contextlib.suppress(OSError, ValueError):
                file.close()
    _flush([*files, sys.stdout, sys.stderr])


def _open_files() -> list[Any]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _FILE_BASE)}
    return [it for it in objects if type(it) in kinds]


def _flush(files: list[Any]) -> list[Any]:
    """Returns those that are open for writing."""
    written = []
    for file in files:
        with contextlib.suppress(Exception):  # it is closed, half built, or on a full disk
            if file.writable():
                file.flush()
                written.append(file)
    return written
