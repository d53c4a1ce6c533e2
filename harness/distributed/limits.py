"""Raises the limit on open files, and explains errors that come from too few files or too little shared memory."""

import contextlib
import errno
import os
import re
import resource
import shutil

from harness.errors import Refusal

SHARED_MEMORY = "/dev/shm"
_WANTED_FILES = 2**16
_SPARE_FILES = 64  # for libraries, logs and pipes
_NO_FILES = re.compile(r"Too many open files|received 0 items of ancdata")
_NO_SHARED_MEMORY = re.compile(r"/torch_\d+_\d+|/dev/shm/nccl|(allocate|out of|creating) shared memory")  # torch, NCCL


def raise_open_files() -> None:
    """Raise this process's soft limit on open files as far as is useful and allowed. Later children inherit it."""
    with contextlib.suppress(OSError, ValueError):  # macOS may refuse a value that is below the hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, _raised(*resource.getrlimit(resource.RLIMIT_NOFILE)))


def raise_open_files_of_torchrun() -> None:
    """Raise the limit on open files of torchrun's agent, which is this process's parent.

    The agent hosts the job's TCPStore, and needs one open file for each client connection.
    """
    agent = os.getppid(), resource.RLIMIT_NOFILE
    with contextlib.suppress(OSError, AttributeError):  # only Linux has `prlimit`
        resource.prlimit(*agent, _raised(*resource.prlimit(*agent)))


def _raised(soft: int, hard: int) -> tuple[int, int]:
    return max(soft, min(hard, _WANTED_FILES)), hard


def require_open_files(ranks: int, local_ranks: int) -> None:
    """Refuse a job if the limit on open files is too low for this process, which hosts the TCPStore.

    The process needs two connections to the store for each of the job's `ranks`, and three pipe ends for each of the
    `local_ranks` that it starts itself. Call `raise_open_files` before this function.
    """
    needed = 2 * ranks + 3 * local_ranks + _SPARE_FILES
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < needed:
        raise Refusal(f"{ranks} ranks need about {needed} open files on rank 0's machine.", _open_files_cure())


def free_shared_memory() -> int | None:
    """Return the number of free bytes in /dev/shm, or None if there is no such folder."""
    return shutil.disk_usage(SHARED_MEMORY).free if os.path.isdir(SHARED_MEMORY) else None


def cure_for_shortage(error: BaseException) -> str:
    """Return advice if `error` comes from too few open files or too little shared memory, and otherwise ""."""
    code = getattr(error, "errno", None)
    if code in (errno.EMFILE, errno.ENFILE) or _NO_FILES.search(str(error)):
        return _open_files_cure()
    free = free_shared_memory()
    no_space = code == errno.ENOSPC and free is not None and free < 2**20
    if no_space or _NO_SHARED_MEMORY.search(str(error)):
        return (
            f"Shared memory ran out: {SHARED_MEMORY} has {(free or 0) / 2**20:,.0f} MiB free. With Docker add "
            "--shm-size=8g; in Kubernetes mount an emptyDir of medium Memory there."
        )
    return ""


def _open_files_cure() -> str:
    return (
        f"The limit on open files is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}, and could not be raised further. "
        "Raise it with `ulimit -n 65536`, or with Docker's --ulimit nofile=65536."
    )
