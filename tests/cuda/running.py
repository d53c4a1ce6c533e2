"""python -m tests.cuda.running MODULE FUNCTION RESULTS calls the function on a rank for each GPU."""

import importlib
import pickle
import sys
from pathlib import Path

import harness


def call(module, name):
    return getattr(importlib.import_module(module), name)()


if __name__ == "__main__":
    Path(sys.argv[3]).write_bytes(pickle.dumps(harness.launch(call, *sys.argv[1:3], device="cuda")))
