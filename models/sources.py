"""Where the files of a published model are."""

from collections.abc import Callable
from pathlib import Path


def _download(name: str, revision: str | None) -> str:
    from huggingface_hub import snapshot_download

    return name if Path(name).exists() else str(snapshot_download(name, revision=revision, allow_patterns="*.json"))


# From a hub name or a folder, to a folder with its config. In a job, the trainer puts a function here with which one
# process a machine downloads, and all ranks get the same commit.
locate: Callable[[str, str | None], str] = _download
