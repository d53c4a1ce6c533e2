"""The entry point of the `harness` command, of train.py and of eval.py.

The modules of the commands are imported only when they are needed, so that `--help` starts fast.
"""

import os
import signal
import sys
from typing import NoReturn

from harness import __version__, credentials
from harness.cli.exits import show
from harness.compat import log_filters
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
    """Run the command in `sys.argv`, and exit with its status.

    If `command` is given, as train.py and eval.py do, `sys.argv` holds only that command's arguments.
    """
    status = run([command, *sys.argv[1:]] if command else sys.argv[1:])
    # Skip the interpreter's shutdown. Unloading torch takes half a second, and closing a TCPStore hangs if its
    # connection is lost.
    run_exit_handlers()
    os._exit(status)


def run(arguments: list[str]) -> int:
    """Run the command that `arguments` start with, print any error, and return the exit status."""
    log_filters.install()
    try:
        return _dispatch(*arguments)
    except KeyboardInterrupt:
        return show(Stopped(signal.SIGINT))
    except HarnessError as error:
        return show(error)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except SystemExit as request:  # argparse, Hydra's --help and a failed job all end this way.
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
    for argument in arguments:  # Refuse credentials before Hydra writes the arguments anywhere.
        credentials.refuse_url_with_credentials(
            argument, argument.partition("=")[0] if "=" in argument.partition("://")[0] else "PATH"
        )
    if command in ("export", "inspect", "report"):
        from harness.cli import tools

        return tools.run(command, list(arguments))
    from harness.cli import composition

    return composition.run(command, list(arguments))
