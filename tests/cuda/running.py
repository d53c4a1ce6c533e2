"""python -m tests.cuda.running RESULTS MODULE FUNCTION [WORD ...] calls the function on a rank for each GPU."""

import importlib
import pickle
import sys
from pathlib import Path

import harness


def call(module, name, *words):
    return getattr(importlib.import_module(module), name)(*words)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(harness.launch(call, *sys.argv[2:], device="cuda")))
