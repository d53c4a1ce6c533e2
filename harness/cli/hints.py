"""The commands that the harness suggests to its user, written as that user would type them."""

import os
import re
import shlex
import sys
from pathlib import Path

from harness.cli.hydra_values import quoted
from harness.reporting import summary


def short_path(path: Path) -> str:
    """Return `path` relative to the working folder if it lies there, and otherwise unchanged."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command_line(command: str) -> str:
    """Return how to call `command`: through train.py or eval.py if the user ran one of those, or else `harness`."""
    script = Path(sys.argv[0])
    if script.name in ("train.py", "eval.py") and command in ("train", "eval"):
        return f"{_program('python')} {shlex.quote(str(script.with_name(command + '.py')))}"
    return f"{_program('harness')} {command}"


def next_steps(run: Path, logs: Path) -> str:
    """Return the commands to suggest after training, each on a line with a label.

    One command evaluates the run in the folder `run`, and is left out if the run has no validation or test data. The
    other command opens TensorBoard on `logs`.
    """
    curves = f"curves     {_program('tensorboard')} --logdir {shlex.quote(short_path(logs))}"
    result = summary.read(run)
    if not (result.get("test") or any(name.endswith("/samples") for name in result.get("metrics", {}))):
        return curves  # The run has no validation or test data, so `eval` would have nothing to evaluate.
    path = short_path(run)
    checkpoint = shlex.quote("checkpoint=" + (path if re.fullmatch(r"[\w/.+-]+", path, re.ASCII) else quoted(path)))
    return f"evaluate   {command_line('eval')} {checkpoint} which=best\n{curves}"


def _program(name: str) -> str:
    """Return how to call a program of this Python environment: by its path, unless the environment is activated."""
    path = Path(sys.executable).with_name(name)
    if str(path.parent) in os.get_exec_path() or not path.exists():
        return name
    return shlex.quote(short_path(path))
