"""Prints the error that ends a command."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from harness import credentials
from harness.errors import HarnessError, Stopped


def show(error: HarnessError) -> int:
    """Print `error`, once on each machine, and return its exit status."""
    text = credentials.redact_text(str(error))
    if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
            print(text if isinstance(error, Stopped) else f"error: {text}", file=sys.stderr, flush=True)
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(1)  # torchrun ends all processes as soon as one exits, so give local rank 0 time to print.
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun quotes this file in its failure report.
        details = {"py_callstack": text, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):
            Path(error_file).write_text(json.dumps({"message": {"message": text, "extraInfo": details}}))
    return error.status
