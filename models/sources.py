"""Finds the config files of a published model, and downloads them if need be."""

from collections.abc import Callable
from pathlib import Path


def _download(name: str, revision: str | None) -> str:
    from huggingface_hub import snapshot_download

    return name if Path(name).exists() else str(snapshot_download(name, revision=revision, allow_patterns="*.json"))


# Maps a hub name or a folder, and a revision, to a local folder with the model's config. In a job, the harness replaces
# this function with `harness.pretrained.hub.folder_of`, which downloads once on each machine, and gives all ranks the
# same commit.
locate: Callable[[str, str | None], str] = _download
