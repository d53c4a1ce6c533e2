"""Telling a GPU that waits for other ranks from one that hangs. NCCL calls return at once, so no stack shows it."""

import contextlib
import os
from pathlib import Path

import torch

from harness.compat import flight_recorder


def enable_recording() -> None:
    """Call before the process group is made. NCCL then records when each collective call begins on the GPU."""
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")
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

    def is_in_collective(self) -> bool | None:
        """Whether a collective call has begun on the GPU and not ended. None if that is not recorded."""
        groups = flight_recorder.progress() if self._records_starts else []
        return any(started > completed for started, completed in groups) if groups else None

    def dump(self) -> None:
        """Write NCCL's record of the latest collective calls, in the form that `torchfrtrace` reads."""
        with contextlib.suppress(OSError):
            self._dump_file.write_bytes(flight_recorder.trace())
