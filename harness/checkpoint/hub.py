"""Fetching what a hub name or a URL names: once a machine, and at one commit. Importing it does not import torch."""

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

from harness.checkpoint import downloads, remote
from harness.errors import Refusal, first_line
from harness.files import locked
from harness.pulse import heartbeat

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SMALL_FILES = [f"*.{suffix}" for suffix in ("json", "txt", "model", "jinja", "tiktoken", "spm", "codes")]
_USUAL_FILES = [f"{name}config.json" for name in ("", "generation_", "tokenizer_", "preprocessor_", "processor_")]
_USUAL_FILES += ["tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
_USUAL_FILES += ["vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"]
_PATIENCE_S = 10.0  # for the machine's first rank to ask for the same thing

_pins: dict[str, str] = {}
_folders: dict[tuple[str, str | None], str] = {}
commits: dict[str, str] = {}  # of the hub names that this process has used


def is_remote(location: str) -> bool:
    """Whether the location is a URL, or looks like a hub name and no local path."""
    if "://" in location:
        return True
    looks_local = location.endswith(_FILE_SUFFIXES) or Path(location.split("/")[0]).exists()
    return not looks_local and _HUB_NAME.fullmatch(location) is not None


def require(location: str) -> None:
    """Refuse a local location where there is nothing."""
    if not (is_remote(location) or Path(location).exists() or glob.glob(location)):
        raise Refusal(f"init.weights is {location}, but there is no such file or folder.")


def pin(revisions: Mapping[str, str]) -> None:
    """From now on take these revisions of these names, for the config, the tokenizer and the weights alike."""
    import harness.models.sources

    _pins.clear()
    _pins.update(revisions)
    harness.models.sources.locate = folder_of


def folder_of(name: str, revision: str | None = None) -> str:
    """A local folder with the config and the tokenizer of a hub name. A folder is returned as it is."""
    if Path(name).exists() or not _HUB_NAME.fullmatch(name):
        if revision:
            raise Refusal(f"the revision is {revision}, but {name} is not a hub name.", "Leave model.revision out.")
        return name
    key = name, revision or _pins.get(name)
    if key not in _folders:
        _folders[key] = _once_a_machine(f"{name}@{key[1]}", partial(_snapshot, *key), name, key[1])
    commits[name] = Path(_folders[key]).name
    return _folders[key]


def fetch(location: str, revision: str | None = None) -> str:
    """The local path of the weights, downloading them unless they are cached."""
    if not is_remote(location) and (Path(location).exists() or not revision):
        return location
    if remote.is_url(location):
        return str(downloads.weights(location).path)
    if "://" in location:
        return _once_a_machine(location, partial(_from_url, location), location, None)
    commit = Path(folder_of(location, revision)).name
    return _once_a_machine(f"{location}@{commit}/weights", partial(_weights, location, commit), location, revision)


def _once_a_machine(what: str, download: Callable[[], str], name: str, revision: str | None) -> str:
    """The machine's first rank downloads, and the others take its answer. Not all ranks need to ask."""
    from harness.distributed.world import world_if_any

    def outcome() -> str | Refusal:
        try:
            return download()
        except Exception as error:
            return _explained(error, name, revision)

    world = world_if_any()
    if world is None or world.local_size == 1:
        result = outcome()
    else:
        key = f"hub/{socket.gethostname()}/{world.rank - world.local_rank}/{what}"
        deadline = time.monotonic() + _PATIENCE_S
        while world.local_rank and world.store.read(key) is None and time.monotonic() < deadline:
            heartbeat()
            time.sleep(0.02)
        if world.store.post_first(key, world.rank) == world.rank and world.store.read(f"{key}/result") is None:
            world.store.post(f"{key}/result", outcome())
        result = world.store.wait_for(f"{key}/result")
    if isinstance(result, Refusal):
        raise result
    return result


def _explained(error: Exception, name: str, revision: str | None) -> Refusal:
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


def _snapshot(name: str, revision: str | None) -> str:
    """All machines take the commit that the first of them has found."""
    from harness.distributed.world import world_if_any

    folder = _small_files(name, revision)
    if world := world_if_any():
        commit = world.store.post_first(f"hub/commit/{name}@{revision}", Path(folder).name)
        return folder if commit == Path(folder).name else _small_files(name, commit)
    return folder


def _small_files(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    patterns = {"allow_patterns": _SMALL_FILES, "ignore_patterns": ["*/*"]}
    try:
        return str(snapshot_download(name, revision=revision, tqdm_class=Silent, **patterns))
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except Exception:  # a mirror may not list files, and a cache that is used offline may lack some
        found = []
        for file in _USUAL_FILES:
            with contextlib.suppress(EntryNotFoundError):
                found.append(Path(hf_hub_download(name, file, revision=revision)).parent)
                revision = found[0].name
            heartbeat()
            if not found and file == "tokenizer_config.json":
                return str(Path(_weights(name, revision)).parent)
        return str(found[0])


def _from_url(url: str) -> str:
    import torch.hub

    name = url.partition("?")[0].rpartition("/")[2]
    checksum = torch.hub.HASH_REGEX.search(name)  # torchvision's names carry one, and share its cache
    unique = name if checksum else f"{hashlib.sha256(url.encode()).hexdigest()[:12]}_{name}"
    path = Path(torch.hub.get_dir(), "checkpoints", unique)
    with locked(path.with_name(path.name + ".lock")):
        if not path.exists():
            torch.hub.download_url_to_file(url, str(path), checksum[1] if checksum else None, progress=False)
    return str(path)


def _weights(name: str, revision: str | None) -> str:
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
