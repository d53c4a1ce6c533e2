"""Sharded training that gives the same result on every engine. docs/api.md describes the names exported here."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.api import Trainer as Trainer
    from harness.api import launch as launch
    from harness.callbacks.base import Callback as Callback
    from harness.cli.main import main as main
    from harness.data.loading.mixing import Mixture as Mixture
    from harness.distributed.global_batch import all_gather as all_gather
    from harness.distributed.global_batch import current_step as current_step
    from harness.errors import HarnessError as HarnessError
    from harness.errors import Refusal as Refusal
    from harness.errors import Stopped as Stopped
    from harness.init.teachers import EMATeacher as EMATeacher
    from harness.init.teachers import frozen as frozen
    from harness.liveness import heartbeat as heartbeat
    from harness.reporting.loggers.base import Logger as Logger
    from harness.reporting.loggers.base import RunInfo as RunInfo
    from harness.tasks.causal_lm import token_losses as token_losses
    from harness.tasks.task import Task as Task
    from harness.training.stats import StepStats as StepStats

__version__ = "0.2.0"

# Each name is imported on first use, so that the command line can refuse a bad config without importing torch.
_EXPORTS = {
    "launch": "harness.api",
    "Trainer": "harness.api",
    "main": "harness.cli.main",
    "Mixture": "harness.data.loading.mixing",
    "heartbeat": "harness.liveness",
    "HarnessError": "harness.errors",
    "Refusal": "harness.errors",
    "Stopped": "harness.errors",
    "all_gather": "harness.distributed.global_batch",
    "current_step": "harness.distributed.global_batch",
    "token_losses": "harness.tasks.causal_lm",
    "frozen": "harness.init.teachers",
    "EMATeacher": "harness.init.teachers",
    "Task": "harness.tasks.task",
    "Callback": "harness.callbacks.base",
    "Logger": "harness.reporting.loggers.base",
    "RunInfo": "harness.reporting.loggers.base",
    "StepStats": "harness.training.stats",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def _import_from_checkout(name: str) -> None:
    """Make the checkout's top-level folder `name` importable as `harness.<name>`.

    In a checkout, models/ and conf/ lie beside this package. In an installed wheel they lie inside the package.
    """
    spec = PathFinder.find_spec(f"{__name__}.{name}", [str(Path(__file__).parent.parent)])
    if spec and spec.loader:
        globals()[name] = sys.modules[spec.name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if not Path(__file__).with_name("conf").is_dir():
    _import_from_checkout("conf")
    _import_from_checkout("models")
