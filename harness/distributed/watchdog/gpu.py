"""Telling a GPU that waits for other ranks from one that hangs. NCCL calls return at once, so no stack shows it.

Each rank puts a numbered mark on its stream before the collective calls that all ranks make. The GPUs that wait have
passed the mark before the call that they wait in, and the one that hangs has not. NCCL can tell the same with
TORCH_NCCL_ENABLE_TIMING=1, which is left off, as torch warns that it makes its own watchdog likelier to hang.
"""

import contextlib
import os
from collections import deque
from pathlib import Path

import torch

from harness.compat import flight_recorder

_MOST_MARKS = 4096  # many more than the host ever runs ahead of its GPU

_marks: deque[tuple[int, torch.cuda.Event]] | None = None  # each with its number; None unless ranks have GPUs


def mark(*_: object) -> None:
    """Put the next mark on the current stream. All ranks must do so at the same points. It may serve as a hook."""
    if _marks is not None:
        number = _marks[-1][0] + 1 if _marks else 0
        event = _marks.popleft()[1] if len(_marks) == _MOST_MARKS else torch.cuda.Event()
        event.record()
        _marks.append((number, event))


def enable_recording(ranks: int) -> None:
    """Call before the process group is made. NCCL then keeps a record of the latest collective calls."""
    global _marks
    _marks = deque() if ranks > 1 else None
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # the variable's older name
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")


class Gpu:
    """The heartbeat thread's view of its rank's GPU."""

    def __init__(self, device: torch.device, dump_file: Path) -> None:
        self._device, self._dump_file = device, dump_file
        self._records_starts = os.environ.get("TORCH_NCCL_ENABLE_TIMING", "0").lower() in ("1", "y", "yes", "t", "true")

    def is_busy(self) -> bool:
        """Whether work is queued that the host would have to wait for."""
        try:
            with torch.cuda.device(self._device):  # this thread's own default is GPU 0
                return not torch.cuda.default_stream().query()
        except RuntimeError:  # the GPU has failed, which the main thread reports at its next call
            return False

    def marks_passed(self) -> int | None:
        """The number of marks that the GPU has passed. None if there are none, or the GPU has failed."""
        marks = _marks.copy() if _marks else ()
        with contextlib.suppress(RuntimeError), torch.cuda.device(self._device):
            if marks:
                return next((number for number, event in marks if not event.query()), marks[-1][0] + 1)
        return None

    def is_in_collective(self) -> bool | None:
        """Whether a collective call has begun on the GPU and not ended. None if that is not recorded."""
        groups = flight_recorder.progress() if self._records_starts else []
        return any(started > completed for started, completed in groups) if groups else None

    def dump(self) -> None:
        """Write NCCL's record of the latest collective calls, in the form that `torchfrtrace` reads."""
        with contextlib.suppress(OSError):
            self._dump_file.write_bytes(flight_recorder.trace())
