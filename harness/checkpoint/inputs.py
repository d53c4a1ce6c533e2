"""Keeping a command's output off the files that a run reads or consists of. Does not import torch."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Any

from harness.checkpoint import history_files, manifest
from harness.checkpoint.manifest import Manifest
from harness.config.parse import leaves
from harness.errors import Refusal

_OF_A_RUN = ("summary.json", "checkpoints/*", ".hydra/*", *history_files.ALL)
_NOT_INPUTS = ("checkpoint.mirror", "resume")


def require_none(output: Path, *settings: Any) -> None:
    """Refuse to write in a checkpoint, over a run's own file, or over a file that the settings name.

    A setting names a file by its path, by a pattern, or by a folder that it lies in. The working folder and those above
    it do not count, as outputs usually go there.
    """
    target = Path(os.path.realpath(output))
    for parent in target.parents:
        is_run = (parent / history_files.METRICS).exists() or (parent / "checkpoints").is_dir()
        is_runs_own = is_run and any(fnmatch.fnmatch(target.relative_to(parent).as_posix(), it) for it in _OF_A_RUN)
        is_in_checkpoint = (parent / manifest.NAME).exists() and (parent / ".metadata").exists()
        if is_in_checkpoint or (is_runs_own and target.exists()):
            raise Refusal(f"{output} would overwrite a part of {parent}.", "Name another file.")
    if target.is_file():
        for key, text in (pair for tree in settings for pair in leaves(tree)):
            if isinstance(text, str) and key not in _NOT_INPUTS and _names(text, target):
                raise Refusal(f"{output} would overwrite an input of the run: {key} is {text}.", "Name another file.")


def read_by(content: Manifest) -> dict[str, Any]:
    """The parts of a checkpoint's manifest that say what its run reads."""
    base = content.get("lora", {}).get("base") or {}
    return content.get("config", {}) | {"the start": content.get("start"), "the base": base.get("source")}


def _names(text: str, target: Path) -> bool:
    if not text or "\0" in text or "\n" in text:
        return False
    place = Path(os.path.realpath(os.path.expanduser(text)))
    if os.path.isdir(place):
        return target.is_relative_to(place) and not Path.cwd().resolve().is_relative_to(place)
    if os.path.exists(place):
        return place.samefile(target)
    return "/" in text and fnmatch.fnmatch(str(target), re.sub(r"\{\d+\.\.\d+\}", "*", str(place)))
