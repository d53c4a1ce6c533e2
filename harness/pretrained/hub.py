"""Downloading from the Hugging Face hub or from a URL: once on each machine, and at the same commit on all machines.

Importing this module does not import torch.
"""

import contextlib
import glob
import hashlib
import json
import re
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from harness.checkpoint.remote import downloads, remote_storage
from harness.errors import Refusal, first_line
from harness.files import locked
from harness.liveness import heartbeat

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.codes"]
# The files to ask for one by one, if the repository's files cannot be listed.
_USUAL_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "preprocessor_config.json"),
    *("processor_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"),
)
_PATIENCE_S = 10.0  # how long a rank waits for its machine's first rank to start a download, before downloading itself

_pins: dict[str, str] = {}  # the revision to take, by hub name
_folders: dict[tuple[str, str | None], str] = {}  # the results of `folder_of`, by name and revision
commits: dict[str, str] = {}  # the commit of each hub name that this process has used


def is_remote(location: str) -> bool:
    """Return whether `location` is a URL, or looks like a hub name and not like a local path."""
    if "://" in location:
        return True
    looks_local = location.endswith(_FILE_SUFFIXES) or Path(location.split("/")[0]).exists()
    return not looks_local and _HUB_NAME.fullmatch(location) is not None


def require(location: str) -> None:
    """Refuse a `location` of `init.weights` that is local, but names no file or folder."""
    if not (is_remote(location) or Path(location).exists() or glob.glob(location)):
        raise Refusal(f"init.weights is {location}, but there is no such file or folder.")


def pin(revisions: Mapping[str, str]) -> None:
    """Make all later downloads use these `revisions`, which map hub names to branches, tags or commits.

    A model's config, tokenizer and weights then all come from one revision. The shipped models do not import the
    harness, and find their files by calling `harness.models.sources.locate`. This function replaces `locate` with
    `folder_of`, so that those models use the same downloads.
    """
    import harness.models.sources

    _pins.clear()
    _pins.update(revisions)
    harness.models.sources.locate = folder_of


def folder_of(name: str, revision: str | None = None) -> str:
    """Return a local folder with the config and the tokenizer of the hub model `name`, downloading them if needed.

    A `revision` takes precedence over the pinned one. If `name` is a local path, it is returned as it is.

    Raises:
        Refusal: The download fails, or a revision is given for a local path.
    """
    if Path(name).exists() or not _HUB_NAME.fullmatch(name):
        if revision:
            raise Refusal(f"the revision is {revision}, but {name} is not a hub name.", "Leave model.revision out.")
        return name
    revision = revision or _pins.get(name)
    if (name, revision) not in _folders:
        download = partial(_download_at_common_commit, name, revision)
        _folders[name, revision] = _once_per_machine(f"{name}@{revision}", download, name, revision)
    folder = _folders[name, revision]
    commits[name] = Path(folder).name  # the hub's cache names each snapshot by its commit
    return folder


def fetch(location: str, revision: str | None = None) -> str:
    """Return the local path of the weights at `location`, downloading them unless they are local or cached.

    `revision` applies to a hub name. A download that fails is refused.
    """
    if not is_remote(location) and (Path(location).exists() or not revision):
        return location
    if remote_storage.is_url(location):
        return str(downloads.fetch_weights(location).path)
    if "://" in location:
        return _once_per_machine(location, partial(_download_url, location), location, None)
    commit = Path(folder_of(location, revision)).name
    download = partial(_download_weights, location, commit)
    return _once_per_machine(f"{location}@{commit}/weights", download, location, revision)


def config_in(folder: str | Path, name: str = "config.json") -> dict[str, Any]:
    """Return the content of the JSON file `name` in a model's `folder`; or an empty dict, if it cannot be read."""
    try:
        return json.loads(Path(folder, name).read_bytes())
    except (OSError, ValueError):
        return {}


def _once_per_machine(what: str, download: Callable[[], str], name: str, revision: str | None) -> str:
    """Have one rank of this machine call `download`. Every rank that calls this function gets the result or the error.

    This is not collective, so any subset of the ranks may call it. The rank that downloads posts the result in the
    job's key-value store, under a key made from `what`. `name` and `revision` are for the error message.
    """
    from harness.distributed.world import world_if_any

    def attempt() -> str | Refusal:
        try:
            return download()
        except Exception as error:
            return _refusal_for(error, name, revision)

    world = world_if_any()
    if world is None or world.local_size == 1:
        result = attempt()
    else:
        key = f"hub/{socket.gethostname()}/{world.rank - world.local_rank}/{what}"
        deadline = time.monotonic() + _PATIENCE_S
        while world.local_rank and world.store.read(key) is None and time.monotonic() < deadline:
            heartbeat()
            time.sleep(0.02)
        if world.store.post_first(key, world.rank) == world.rank and world.store.read(f"{key}/result") is None:
            world.store.post(f"{key}/result", attempt())
        result = world.store.wait_for(f"{key}/result")
    if isinstance(result, Refusal):
        raise result
    return result


def _refusal_for(error: Exception, name: str, revision: str | None) -> Refusal:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    log_in = "run `hf auth login`, or set HF_TOKEN."
    if isinstance(error, GatedRepoError):
        return Refusal(f"{name} is a gated model.", f"Ask for access on its page of the hub; then {log_in}")
    if isinstance(error, RevisionNotFoundError):
        return Refusal(f"{name} has no revision {revision}.", "Set model.revision to a branch, a tag or a commit.")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, RepositoryNotFoundError) or status in (401, 403):
        return Refusal(
            f"{name} is not a local path, and the hub has no such model that you may read.",
            f"Check the name. If it is private or gated, {log_in}",
        )
    return Refusal(
        f"{name} is not a local path, and downloading it failed: {first_line(error)}",
        "Check the name, or download it elsewhere and give its path.",
    )


def _download_at_common_commit(name: str, revision: str | None) -> str:
    """Download a model's config, tokenizer and processor, at the same commit on all of the job's machines.

    A branch may move between two machines' downloads. So the machine that finishes first posts its commit, and any
    machine that got another commit downloads the posted one.
    """
    from harness.distributed.world import world_if_any

    folder = _download_small_files(name, revision)
    if world := world_if_any():
        commit = world.store.post_first(f"hub/commit/{name}@{revision}", Path(folder).name)
        if commit != Path(folder).name:
            return _download_small_files(name, commit)
    return folder


def _download_small_files(name: str, revision: str | None) -> str:
    """Download a model's config, tokenizer and processor, and return their folder."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        return snapshot_download(
            name, revision=revision, tqdm_class=Silent, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"
        )
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except Exception:
        # A mirror of the hub may be unable to list a repository, and an offline cache may lack some of the files. So
        # ask for the usual files one by one.
        folder = None
        for file in _USUAL_FILES:
            with contextlib.suppress(EntryNotFoundError):
                folder = Path(hf_hub_download(name, file, revision=revision)).parent
                revision = folder.name  # so that the other files are of the same commit
            heartbeat()
            # If none of the first three files, which are configs, was found, the repository has only weights.
            if not folder and file == "tokenizer_config.json":
                return str(Path(_download_weights(name, revision)).parent)
        return str(folder)


def _download_url(url: str) -> str:
    """Download a file into torch.hub's cache, and return its path."""
    import torch.hub

    name = url.partition("?")[0].rpartition("/")[2]
    # torchvision's file names contain a checksum, and so are unique. Keep such a name, so that the harness and
    # torchvision share one download. Any other name, such as checkpoint-1000.pt, gets a hash of the URL as a prefix.
    checksum = torch.hub.HASH_REGEX.search(name) if url.startswith("https://download.pytorch.org/") else None
    unique = name if checksum else f"{hashlib.sha256(url.encode()).hexdigest()[:12]}_{name}"
    path = Path(torch.hub.get_dir(), "checkpoints", unique)
    with locked(path.with_name(path.name + ".lock")):
        if not path.exists():
            torch.hub.download_url_to_file(url, str(path), checksum[1] if checksum else None, progress=False)
    return str(path)


def _download_weights(name: str, revision: str | None) -> str:
    """Download a hub model's weights, and return the path of the file, or of the index if there are several."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in _WEIGHTS:
        try:
            path = hf_hub_download(name, file, revision=revision)
        except EntryNotFoundError:
            continue
        if file.endswith(".json"):
            for part in sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values())):
                hf_hub_download(name, part, revision=revision)
        return path
    raise FileNotFoundError("it has no model.safetensors or pytorch_model.bin, or the hub cannot be reached")
