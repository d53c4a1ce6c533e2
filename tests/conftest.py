"""Tests fork real launchers and ranks from the pytest process, which has imported everything once."""

import collections
import gc
import os

import pytest

# A process that has touched CUDA cannot fork. The CUDA tests start fresh interpreters that see the GPUs again.
os.environ["HIDDEN_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OMP_WAIT_POLICY"] = "passive"  # idle threads would spin on the cores that other tests need
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")

from hypothesis import settings

from harness.cli import jobs

jobs.preload()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

import harness.api  # noqa: E402
import harness.cli.composition  # noqa: E402
import harness.data.image_folder  # noqa: E402
import harness.engines.fairscale  # noqa: E402
import harness.jobs.evaluate  # noqa: E402
import harness.jobs.predict  # noqa: E402
import harness.jobs.verify  # noqa: E402
import harness.reporting.loggers.tensorboard  # noqa: E402, F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`usually(0, 2)` leaves all variants of a test but its first and its third to `make test-all`."""
    places = collections.Counter()
    for item in items:
        place = places[item.path, item.originalname]
        places[item.path, item.originalname] += 1
        if (usual := item.get_closest_marker("usually")) and place not in usual.args:
            item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    gc.freeze()  # the test modules' imports, which each launch would otherwise scan for open files


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
