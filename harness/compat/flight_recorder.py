"""Reads NCCL's flight recorder, the log of a rank's latest collective calls.

torch dumps the log only when its own timeout fires, but the harness's watchdog always ends a hung job before that.
So the harness has to read the log itself.
"""

import json
from typing import Any

import torch

_c10d: Any = torch._C._distributed_c10d


def progress() -> list[tuple[int, int]]:
    """Return a pair of sequence numbers for each process group.

    The first is that of the last collective that has started on the GPU, and the second that of the last to have ended.
    """
    groups = json.loads(_c10d._dump_nccl_trace_json(includeCollectives=False)).get("pg_status") or {}
    return [
        (int(group["last_started_collective"]), int(group["last_completed_collective"])) for group in groups.values()
    ]


def trace() -> bytes:
    """Return the whole log with its stack traces, pickled."""
    return _c10d._dump_nccl_trace(includeStackTraces=True)
