"""Keeping a command's output from overwriting a run's inputs or the run's own files. Does not import torch."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Any

from harness.checkpoint import history_files
from harness.checkpoint.format import manifest
from harness.checkpoint.format.manifest import Manifest
from harness.config.parse import leaves
from harness.errors import Refusal
from harness.files import without_file_scheme

_RUN_FILES = ("summary.json", "checkpoints/*", ".hydra/*", *history_files.ALL)
_NOT_INPUTS = ("checkpoint.mirror", "resume")


def require_safe_output(output: Path, *settings: Any) -> None:
    """Refuse an `output` path that would overwrite something that a run needs.

    The path is refused if it lies in a checkpoint, if it is one of a run's own files, or if it is a file that
    `settings` name as an input. Each of `settings` is a nested config. A setting names a file by its path, by a
    pattern, or by a folder that contains the file. But outputs usually go to the working directory, so a setting that
    names that directory, or one of its parents, is ignored.
    """
    target = Path(os.path.realpath(output))
    for parent in target.parents:
        is_run = (parent / history_files.METRICS).exists() or (parent / "checkpoints").is_dir()
        is_run_file = is_run and any(fnmatch.fnmatch(str(target.relative_to(parent)), name) for name in _RUN_FILES)
        is_in_checkpoint = (parent / manifest.NAME).exists() and (parent / ".metadata").exists()
        if is_in_checkpoint or (is_run_file and target.exists()):
            raise Refusal(f"{output} would overwrite a part of {parent}.", "Name another file.")
    if not target.is_file():
        return
    for config in settings:
        for key, text in leaves(config):
            if isinstance(text, str) and key not in _NOT_INPUTS and _refers_to(text, target):
                raise Refusal(f"{output} would overwrite an input of the run: {key} is {text}.", "Name another file.")


def input_settings(content: Manifest) -> dict[str, Any]:
    """Return the parts of the manifest `content` that name the run's inputs.

    These parts are the config, the weights that the run started from, and the LoRA base.
    """
    base = content.get("lora", {}).get("base") or {}
    return content.get("config", {}) | {"the start": content.get("start"), "the base": base.get("source")}


def _refers_to(text: str, target: Path) -> bool:
    """Return whether a setting's `text` names the file `target`: by its path, a parent folder or a pattern."""
    if not text or "\0" in text or "\n" in text:
        return False
    place = Path(os.path.realpath(os.path.expanduser(without_file_scheme(text))))
    if os.path.isdir(place):
        return target.is_relative_to(place) and not Path.cwd().resolve().is_relative_to(place)
    if os.path.exists(place):
        return place.samefile(target)
    return "/" in text and fnmatch.fnmatch(str(target), re.sub(r"\{\d+\.\.\d+\}", "*", str(place)))
