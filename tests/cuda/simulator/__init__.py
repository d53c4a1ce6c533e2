"""Simulated GPUs, on which torch's CUDA build runs with no card. docs/testing.md says what they do and do not show.

The C++ files stand in for the CUDA runtime and NCCL, and `startup/` computes each CUDA operator with its CPU kernel.
Everything between those and the user's code is torch's own.
"""

import ctypes
import hashlib
import importlib.metadata
import platform
import shutil
import subprocess
from pathlib import Path

from harness.files import atomic_write, locked

HERE = Path(__file__).parent
_PACKAGES = Path(importlib.metadata.distribution("torch").locate_file(""))
# torch's CUDA 13 build installs these. Only triton's copy of the runtime's headers has crt/.
_HEADERS = [_PACKAGES / it for it in ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")]


def obstacle():
    """Why this machine cannot simulate GPUs, or None."""
    if platform.system() != "Linux" or not all(folder.is_dir() for folder in _HEADERS):
        return f"torch {importlib.metadata.version('torch')} is not a CUDA 13 build for Linux"
    return None if shutil.which("g++") else "g++ is not installed"


def build():
    """The library to preload. It is compiled once for each version of its sources."""
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    content = b"".join(path.read_bytes() for path in sources) + importlib.metadata.version("torch").encode()
    library = HERE.parents[2] / "build" / f"simulator-{hashlib.sha256(content).hexdigest()[:12]}" / "libcuda.so.1"
    with locked(library.with_name("lock")):
        if not library.exists():
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
            flags += [f"-isystem{folder}" for folder in _HEADERS]
            with atomic_write(library) as aside:
                subprocess.run(["g++", *flags, *(it for it in sources if it.suffix == ".cpp"), "-o", aside], check=True)
    return library


def environment(base, gpus, folder):
    """`base` with that many simulated GPUs. `folder` gets their messages, and the faults that they find."""
    paths = filter(None, [str(HERE / "startup"), base.get("PYTHONPATH")])
    own = {"LD_PRELOAD": str(build()), "PYTHONPATH": ":".join(paths)}
    visible = {name: value for name, value in base.items() if name != "CUDA_VISIBLE_DEVICES"}
    return visible | own | {"SIMULATOR_GPUS": str(gpus), "SIMULATOR_FOLDER": str(folder)}


def faults(folder):
    """The races and misuses of CUDA that any process has reported."""
    path = Path(folder, "faults")
    return path.read_text().splitlines() if path.exists() else []


def counter(name):
    """On a simulated rank, its `races`, `waits` for the GPU, `pinned_bytes` or `opened_devices` so far. Else 0."""
    function = getattr(ctypes.CDLL(None), f"simulator_{name}", None)
    if function is None:
        return 0
    function.restype = ctypes.c_long
    return function()


def hang():
    """Give this rank's default stream a kernel that never ends."""
    ctypes.CDLL(None).simulator_hang(None)
