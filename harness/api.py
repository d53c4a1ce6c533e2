"""The Python API: starting ranks, and the Trainer to make on them. docs/api.md describes it."""

import contextlib
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness.config.parse import parse
from harness.config.schema import LaunchConfig
from harness.distributed.launch import cluster, devices, run
from harness.errors import Refusal
from harness.training.trainer import Trainer as Trainer


def launch(function: Callable[..., Any], *args: Any, logs: str | Path | None = None, **options: Any) -> list[Any]:
    """Call `function(*args)` on every rank, and return the results of the ranks that this process started.

    `options` are the config's `launch` keys. With `logs`, each rank's output goes to a file in that folder.
    Raises HarnessError if a rank fails, hangs or dies.
    """
    config = parse(LaunchConfig, options, "launch.")
    if config.jobs > 1:
        raise Refusal("jobs is a setting of sweeps, and harness.launch runs one job.", "Leave it out.")
    return launch_ranks(partial(function, *args), config, logs)


def launch_ranks(
    function: Callable[[], Any], config: LaunchConfig, logs: str | Path | None, may_fork: bool = False
) -> list[Any]:
    """`launch` with typed settings. `distributed.launch.run` says what `may_fork` promises."""
    with cluster.connect(devices.place(config).nproc, config.timeout_s) as group, contextlib.ExitStack() as stack:
        folder = Path(logs or stack.enter_context(tempfile.TemporaryDirectory()))
        # Whether the function offloads is not known yet, and its own code may well reduce CPU tensors.
        return run.run(function, group, config, folder, offloads=True, captures_output=bool(logs), may_fork=may_fork)
