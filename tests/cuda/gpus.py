"""Runs Python on the machine's GPUs or on simulated ones, in new interpreters, as CUDA does not survive a fork."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cuda import simulator
from tests.running import ROOT


def with_gpus_visible():
    """The environment as it was before conftest.py hid the GPUs."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["HIDDEN_GPUS"]}
    return {name: value for name, value in environment.items() if (name, value) != ("CUDA_VISIBLE_DEVICES", "all")}


@functools.cache
def real_gpus():
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(count, env=with_gpus_visible()))


def one_or_two():
    """The GPU count for a test that is best run on two, but is worth more on one real GPU than on simulated ones."""
    return 1 if real_gpus() == 1 else 2


class Gpus:
    """`count` GPUs. They are real if the machine has that many, unless the test needs what only a simulation tells."""

    def __init__(self, count, folder=".", must_simulate=False):
        self.count, self._folder = count, Path(tempfile.mkdtemp(dir=folder)).resolve()
        self.are_simulated = must_simulate or real_gpus() < count
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = with_gpus_visible() | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        if self.are_simulated:
            if reason := "REAL_GPUS_ONLY is set" if "REAL_GPUS_ONLY" in os.environ else simulator.obstacle():
                pytest.skip(f"this needs {count} GPU(s), and they cannot be simulated: {reason}")
            self.environment = simulator.environment(self.environment, count, self._folder)
        else:
            visible = self.environment.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
            self.environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])

    @property
    def faults(self):
        return simulator.faults(self._folder)

    def start(self, *arguments, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *map(str, arguments)], env=self.environment | variables, **options)

    def finish(self, process, status=0, allow_faults=False):
        """The process's output. Any race fails the test."""
        try:
            output = process.communicate(timeout=900)[0]
        finally:
            process.kill()
        assert process.returncode == status, output
        assert allow_faults or not self.faults, "\n".join(self.faults)
        return output

    def python(self, *arguments, status=0, **variables):
        return self.finish(self.start(*arguments, **variables), status)

    def on_ranks(self, function, *words, allow_faults=False):
        """The results of a module-level function that takes strings, from a rank on each GPU."""
        results = self._folder / "results"
        process = self.start("-m", "tests.cuda.running", results, function.__module__, function.__name__, *words)
        self.finish(process, 0, allow_faults)
        return pickle.loads(results.read_bytes())
