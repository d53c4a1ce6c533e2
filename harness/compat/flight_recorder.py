"""NCCL's flight recorder. torch dumps it only when its own timeout fires, which the watchdog never lets happen."""

import json
from typing import Any

import torch

_c10d: Any = torch._C._distributed_c10d


def progress() -> list[tuple[int, int]]:
    """For each process group, the numbers of the last collective calls that began and that ended on the GPU."""
    groups = json.loads(_c10d._dump_nccl_trace_json(includeCollectives=False)).get("pg_status") or {}
    return [(int(it["last_started_collective"]), int(it["last_completed_collective"])) for it in groups.values()]


def trace() -> bytes:
    """The whole record, pickled."""
    return _c10d._dump_nccl_trace(includeStackTraces=True)
