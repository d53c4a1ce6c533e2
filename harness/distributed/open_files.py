"""Gives a forked process offsets of its own in the files that its parent had opened for reading.

A dataset often opens its file on first use, so that each loader worker opens its own. But the harness looks at some
samples before it forks the workers, and imports the user's modules before it forks the ranks. The children would then
share one offset in such a file, and one child's `seek` would make another child read the wrong bytes.
"""

import contextlib
import fcntl
import os
import stat
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")  # Only Linux has this folder, and the harness forks only on Linux.
_offsets: dict[int, tuple[os.stat_result, int]] = {}  # the file and the offset of each file descriptor


def record_offsets() -> None:
    """Record the offset in each regular file that is open only for reading. Call this just before a fork."""
    _offsets.clear()
    for descriptor in [int(path.name) for path in _DESCRIPTORS.glob("*")]:
        with contextlib.suppress(OSError):  # The descriptor has been closed since it was listed.
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                _offsets[descriptor] = status, os.lseek(descriptor, 0, os.SEEK_CUR)


def reopen() -> None:
    """In the forked child, open each recorded file again, under its old descriptor and at its recorded offset."""
    for descriptor, (status, offset) in _offsets.items():
        with contextlib.suppress(OSError):
            # Another thread may have closed the file before the fork, and the descriptor may now be another file's.
            if os.path.samestat(status, os.fstat(descriptor)):
                with open(_DESCRIPTORS / str(descriptor), "rb", buffering=0) as file:
                    file.seek(offset)
                    os.dup2(file.fileno(), descriptor, os.get_inheritable(descriptor))
