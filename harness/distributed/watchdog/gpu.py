"""Finds out whether a busy GPU hangs, or only waits for other ranks.

NCCL calls return at once on the host, so the Python stack does not show the difference. Instead, each rank records a
*mark*, which is a numbered CUDA event, on its stream before the collective calls that all ranks make. A GPU that waits
inside a collective call has passed that call's mark, and a GPU that hangs earlier has not.

With TORCH_NCCL_ENABLE_TIMING=1, NCCL's flight recorder shows the difference too. The harness does not set that
variable, because torch warns that it makes torch's own watchdog likelier to hang.
"""

import contextlib
import os
from collections import deque
from pathlib import Path

import torch

from harness.compat import flight_recorder

_MAX_MARKS = 4096  # the host never runs nearly this many marks ahead of its GPU

_marks: deque[tuple[int, torch.cuda.Event]] | None = None  # None unless the job has several ranks on GPUs


def mark(*_: object) -> None:
    """Record the next mark on the current stream. All ranks must record their marks at the same points.

    Arguments are ignored, so that this function can be registered as a hook.
    """
    if _marks is not None:
        number = _marks[-1][0] + 1 if _marks else 0
        event = _marks.popleft()[1] if len(_marks) == _MAX_MARKS else torch.cuda.Event()
        event.record()
        _marks.append((number, event))


def enable_recording(ranks: int) -> None:
    """Turn on NCCL's flight recorder. If there are several `ranks`, also turn on the recording of marks.

    Call this before the process group is made.
    """
    global _marks
    _marks = deque() if ranks > 1 else None
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:  # the older name of TORCH_FR_BUFFER_SIZE
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")


class Gpu:
    """The heartbeat thread's view of its rank's GPU, `device`. `dump` writes to `dump_file`."""

    def __init__(self, device: torch.device, dump_file: Path) -> None:
        self._device, self._dump_file = device, dump_file
        self._records_starts = os.environ.get("TORCH_NCCL_ENABLE_TIMING", "0").lower() in ("1", "y", "yes", "t", "true")

    def is_busy(self) -> bool:
        """Return whether the GPU's default stream has unfinished work."""
        try:
            with torch.cuda.device(self._device):  # otherwise this thread's current device would be GPU 0
                return not torch.cuda.default_stream().query()
        except RuntimeError:  # the GPU has failed, which the main thread reports at its next call
            return False

    def marks_passed(self) -> int | None:
        """Return the number of marks that the GPU has passed, or None if there are no marks or the GPU has failed."""
        marks = _marks.copy() if _marks else ()  # the main thread may add a mark meanwhile
        with contextlib.suppress(RuntimeError), torch.cuda.device(self._device):
            if marks:
                return next((number for number, event in marks if not event.query()), marks[-1][0] + 1)
        return None

    def is_in_collective(self) -> bool | None:
        """Return whether a collective call has begun on the GPU and has not ended yet.

        The result is None if NCCL does not record when calls begin, which is its default.
        """
        groups = flight_recorder.progress() if self._records_starts else []
        return any(started > completed for started, completed in groups) if groups else None

    def dump(self) -> None:
        """Write NCCL's record of the latest collective calls, in the form that `torchfrtrace` reads."""
        with contextlib.suppress(OSError):
            self._dump_file.write_bytes(flight_recorder.trace())
