"""The parts of Python's own runtime that ranks need: forking safely, reading stacks, and shutting down in stages."""

import atexit
import contextlib
import gc
import io
import logging
import multiprocessing.util
import os
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

_THREAD_TIMEOUT_S = 10.0
_FILE_BASE: Any = io.IOBase.__base__  # the native class behind every file object

_exit_lock = threading.Lock()  # the first thread to call `exit_process` takes this lock, and never releases it
_inherited_files: list[Any] = []  # weak references to the files that were open for writing at the last fork
_users_handlers: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []  # held-back handlers and their arguments


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Switch off cyclic garbage collection inside the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def long_lived_imports() -> Iterator[None]:
    """Enclose heavy imports, and hide the objects that they create from the garbage collector.

    Those objects live as long as the process, and the collector's scans of them would take a fifth of the import time.
    """
    with collection_paused():
        yield
        gc.freeze()


def after_fork(collects: bool = True) -> None:
    """Keep a forked child from destroying what it inherited. Call this first after a fork inside `collection_paused`.

    Inherited objects are dangerous in three ways. The destructor of a torch.distributed store joins a thread that only
    the parent has. The destructor of a CUDA tensor calls into a driver that does not survive a fork. And the inherited
    exit handlers would remove the parent's temporary folders.

    Args:
        collects: Whether to switch garbage collection on again.
    """
    gc.freeze()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    atexit._clear()
    # The standard library's own handlers are needed again, to clean up whatever the child itself creates.
    for handler in (logging.shutdown, multiprocessing.util._exit_function, finalize._exitfunc):  # type: ignore[attr-defined]
        atexit.register(handler)
    if collects:
        gc.enable()


@contextlib.contextmanager
def holding_users_exit_handlers() -> Iterator[None]:
    """Enclose the launcher's import of the user's modules, and hold back their `atexit` handlers for the ranks.

    The *launcher* is the process that starts the ranks. Users expect their handlers to run in the ranks, because under
    plain torchrun only the ranks import the user's modules. The launcher exits after the ranks, so a handler that ran
    in the launcher could overwrite a rank's results with empty ones. Handlers that libraries register are not held
    back, and run in the launcher.
    """
    register = atexit.register
    # A module that runs `from atexit import register` inside the block can still call `register_or_hold` after the
    # block. This flag makes such a late call register its handler as usual.
    holding = True

    def register_or_hold(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_code.co_filename
        if not holding or "-packages/" in caller or caller.startswith(("<", sysconfig.get_path("stdlib"))):
            return register(function, *args, **kwargs)
        _users_handlers.append((function, args, kwargs))
        return function

    atexit.register = register_or_hold  # type: ignore[assignment]
    try:
        yield
    finally:
        atexit.register = register
        holding = False


def adopt_users_exit_handlers() -> None:
    """Register the handlers that `holding_users_exit_handlers` has held back.

    Call this in a rank that did not import the user's modules itself.
    """
    while _users_handlers:
        function, args, kwargs = _users_handlers.pop(0)
        atexit.register(function, *args, **kwargs)


def flush_before_fork() -> None:
    """Flush all open files. Otherwise each forked child would write the buffered content again.

    The files are also remembered, so that `run_exit_handlers` can flush them in the child. The child cannot find them
    itself, because `after_fork` hides all inherited objects from `gc.get_objects`.
    """
    _inherited_files[:] = map(weakref.ref, _flush(_open_files()))


def thread_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each thread, by thread id. Read the frames inside `collection_paused`."""
    return sys._current_frames()


def finish_threads() -> None:
    """Shut down thread pools and wait for non-daemon threads, as Python does at exit, but with a bounded wait."""
    for handler in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        handler()
    deadline = time.monotonic() + _THREAD_TIMEOUT_S
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


def run_exit_handlers() -> None:
    """Run the `atexit` handlers and flush every open file, for a process that will leave through `os._exit`."""
    inherited = [file for reference in _inherited_files if (file := reference()) is not None]
    files = _flush(_open_files() + inherited)
    atexit._run_exitfuncs()
    for file in _flush(files):
        if type(file).__module__ in ("gzip", "bz2", "lzma"):  # these write their trailer only when closed
            with contextlib.suppress(OSError, ValueError):
                file.close()
    _flush([*files, sys.stdout, sys.stderr])


def exit_process(status: int) -> NoReturn:
    """Run the exit handlers, flush open files, and exit with `status`, without Python's usual shutdown.

    A rank exits this way because gloo's threads sometimes abort a finished job while the interpreter shuts down. Any
    thread may call this.
    """
    _exit_lock.acquire()
    try:
        run_exit_handlers()
    finally:
        os._exit(status)


def _open_files() -> list[Any]:
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), _FILE_BASE)]


def _flush(files: list[Any]) -> list[Any]:
    """Flush the files, and return those that are open for writing."""
    written = []
    for file in files:
        with contextlib.suppress(Exception):  # the file is closed, half built, or on a full disk
            if file.writable():
                file.flush()
                written.append(file)
    return written
