"""The Python API: `launch` starts the ranks, and each rank then makes a `Trainer`. docs/api.md describes both."""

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
    """Call `function(*args)` on every rank.

    This process starts the ranks itself. Under torchrun or srun, it joins the job that the launcher has started.

    Args:
        function: What each rank runs. It must be importable.
        *args: The arguments of `function`.
        logs: A folder in which each rank's output goes to a file. By default the ranks print to the terminal.
        **options: The keys of the config's `launch` section.

    Returns:
        What `function` returned on each of the ranks that this process started, in rank order.

    Raises:
        HarnessError: A rank failed, hung or died. Bad options raise the subclass `Refusal`.
    """
    config = parse(LaunchConfig, options, "launch.")
    if config.jobs > 1:
        raise Refusal("jobs is a setting of sweeps, and harness.launch runs one job.", "Leave it out.")
    return launch_ranks(partial(function, *args), config, logs)


def launch_ranks(
    function: Callable[[], Any], config: LaunchConfig, logs: str | Path | None, may_fork: bool = False
) -> list[Any]:
    """Do what `launch` does, for a `function` with no arguments and a parsed `config`.

    `logs` and the result are as in `launch`. `may_fork` allows CPU ranks to be forked instead of spawned. The docstring
    of `distributed.launch.run.run` says when forking is safe.
    """
    with (
        cluster.connect(devices.resolve_placement(config).nproc, config.timeout_s) as group,
        contextlib.ExitStack() as stack,
    ):
        folder = Path(logs or stack.enter_context(tempfile.TemporaryDirectory()))
        # `offloads=True` adds a backend for CPU tensors to the process group. It is always needed here, because
        # `function` may turn on CPU offload or reduce CPU tensors itself.
        return run.run(function, group, config, folder, offloads=True, captures_output=bool(logs), may_fork=may_fork)
