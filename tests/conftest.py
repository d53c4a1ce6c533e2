"""Tests fork real launchers and ranks from the pytest process, which has imported everything once."""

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
import harness.engines.on_demand.fairscale  # noqa: E402
import harness.jobs.evaluate  # noqa: E402
import harness.jobs.predict  # noqa: E402
import harness.jobs.verify  # noqa: E402
import harness.reporting.loggers.tensorboard  # noqa: E402, F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`usually("fsdp2", "ddp-*")` leaves the test's other variants to `make test-all`. A name may end in `*`."""
    unmatched = {}
    for item in items:
        if usual := item.get_closest_marker("usually"):
            matching = {name for name in usual.args if names_variant(name, item.callspec.id)}
            unmatched.setdefault((item.path, item.originalname), set(usual.args)).difference_update(matching)
            if not matching:
                item.add_marker(pytest.mark.exhaustive)
    selects_variants = any("[" in argument for argument in config.args)
    if not selects_variants and (missing := {test: names for (_, test), names in unmatched.items() if names}):
        raise pytest.UsageError(f"`usually` names variants that do not exist: {missing}")


def names_variant(name, variant):
    return variant.startswith(name[:-1]) if name.endswith("*") else variant == name


def pytest_collection_finish():
    gc.freeze()  # the test modules' imports, which each launch would otherwise scan for open files


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
