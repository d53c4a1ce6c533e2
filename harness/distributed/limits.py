"""The machine's limits on open files and shared memory: raising what can be raised, and naming what ran out."""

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


def raise_open_files(pid: int = 0) -> int:
    """Raise a process's soft limit as far as is useful and allowed, and return it. Its later children inherit it."""
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE) if pid else resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return max(soft, wanted)
    with contextlib.suppress(OSError, ValueError):  # macOS allows less than it says
        if pid:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (wanted, hard))
        else:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        return wanted
    return soft


def raise_open_files_of_torchrun() -> None:
    """torchrun's agent, the parent of this process, hosts the store and so holds every rank's connections."""
    with contextlib.suppress(OSError, AttributeError):
        raise_open_files(os.getppid())


def require_open_files(ranks: int, own_ranks: int) -> None:
    """For the process that hosts the store: two connections a rank, and a pipe and a handle for each own rank."""
    needed, limit = 2 * ranks + 3 * own_ranks + _SPARE_FILES, raise_open_files()
    if limit < needed:
        raise Refusal(f"{ranks} ranks need about {needed} open files on rank 0's machine.", _open_files_cure())


def free_shared_memory() -> int | None:
    """The bytes left in /dev/shm. None where there is no such folder."""
    return shutil.disk_usage(SHARED_MEMORY).free if os.path.isdir(SHARED_MEMORY) else None


def cure_for_shortage(error: BaseException) -> str:
    """What to do if the error comes of too few open files or too little shared memory. Empty for any other."""
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE) or _NO_FILES.search(str(error)):
        return _open_files_cure()
    free = free_shared_memory()
    no_space = getattr(error, "errno", None) == errno.ENOSPC and free is not None and free < 2**20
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
