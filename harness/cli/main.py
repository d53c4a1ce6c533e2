"""The `harness` command, and what train.py and eval.py call."""

import os
import signal
import sys
from typing import NoReturn

from harness import __version__, credentials
from harness.cli.exits import show
from harness.compat.interpreter import run_exit_handlers
from harness.errors import HarnessError, Refusal, Stopped, suggest

COMMANDS = {
    "train": "+experiment=NAME [overrides]   Train. -m sweeps.",
    "eval": "checkpoint=PATH [overrides]    Evaluate a checkpoint, or a run's latest; which=best for its best.",
    "predict": "checkpoint=PATH input=PATH predictions=OUT   Predict on images, a table or a dataset with no labels.",
    "export": "PATH OUT                       Write full weights: OUT.safetensors, OUT.pt or a transformers folder.",
    "inspect": "PATH                           Describe a checkpoint and verify its checksums.",
    "verify": "+experiment=NAME [overrides]   Compare a few sharded steps with unsharded ones.",
    "plan": "+experiment=NAME [overrides]   Estimate memory and traffic at plan.world_size ranks.",
    "report": "FOLDER                         Rank the runs of a sweep.",
}


def main(command: str | None = None) -> NoReturn:
    """Run the command in `sys.argv`, or `command` with its arguments, and exit."""
    status = run([command, *sys.argv[1:]] if command else sys.argv[1:])
    # Unloading torch takes half a second, and closing a store whose link is cut never ends.
    run_exit_handlers()
    os._exit(status)


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status."""
    try:
        return _dispatch(*arguments)
    except KeyboardInterrupt:
        return show(Stopped(signal.SIGINT))
    except HarnessError as error:
        return show(error)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except SystemExit as request:  # from argparse and from Hydra's --help
        return request.code if isinstance(request.code, int) else 1


def _dispatch(command: str = "--help", *arguments: str) -> int:
    if command in ("-h", "--help"):
        print("usage: harness COMMAND ...\n", *(f"  {name:<8}{text}" for name, text in COMMANDS.items()), sep="\n")
        print("\n`harness COMMAND --help` says more.")
        return 0
    if command == "--version":
        print(f"fsdp-harness {__version__}")
        return 0
    if command not in COMMANDS:
        raise Refusal(f"there is no command {command}.", suggest(command, COMMANDS))
    for argument in arguments:  # before Hydra writes them anywhere
        credentials.refuse_in(argument, argument.partition("=")[0] if "=" in argument.partition("://")[0] else "PATH")
    if command in ("export", "inspect", "report"):
        from harness.cli import tools

        return tools.run(command, list(arguments))
    from harness.cli import composition

    return composition.run(command, list(arguments))
