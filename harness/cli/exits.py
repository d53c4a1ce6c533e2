"""Showing the error that ends a command."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from harness import credentials
from harness.errors import HarnessError, Stopped


def show(error: HarnessError) -> int:
    """Print the error, once a machine, and return its exit status."""
    text = credentials.hidden(str(error))
    if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
        with contextlib.suppress(OSError):  # after SIGHUP there is no terminal
            print(text if isinstance(error, Stopped) else f"error: {text}", file=sys.stderr, flush=True)
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(1)  # torchrun ends the rank that prints as soon as another exits
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun ends its own report with this text
        details = {"py_callstack": text, "timestamp": str(int(time.time()))}
        with contextlib.suppress(OSError):
            Path(error_file).write_text(json.dumps({"message": {"message": text, "extraInfo": details}}))
    return error.status
