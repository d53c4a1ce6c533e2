"""The parts of Python's own runtime that ranks need: forking safely, reading stacks, and a shutdown in stages."""

import atexit
import contextlib
import gc
import io
import logging
import multiprocessing.util
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

_THREAD_PATIENCE_S = 10.0
_FILE_BASE: Any = io.IOBase.__base__  # the native class behind every file object

_inherited_files: list[Any] = []
_users_handlers: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []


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
    CUDA tensor's calls into a driver that does not survive a fork, and exit handlers remove temporary folders.
    """
    gc.freeze()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    atexit._clear()
    # The standard library's own handlers act on whatever the process has made by the time it exits.
    for handler in (logging.shutdown, multiprocessing.util._exit_function, finalize._exitfunc):  # type: ignore[attr-defined]
        atexit.register(handler)
    if collects:
        gc.enable()


@contextlib.contextmanager
def holding_users_exit_handlers() -> Iterator[None]:
    """Around the launcher's import of the user's modules. Their exit handlers are kept for the ranks.

    Under torchrun each rank would import those modules, and the launcher would not. Run in the launcher, last, such a
    handler could overwrite a rank's results with nothing. A library's handlers stay with the launcher.
    """
    register, holding = atexit.register, True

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
        atexit.register, holding = register, False


def adopt_users_exit_handlers() -> None:
    """In a rank that has not imported the user's modules itself: register the handlers that were held for it."""
    while _users_handlers:
        function, args, kwargs = _users_handlers.pop(0)
        atexit.register(function, *args, **kwargs)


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
