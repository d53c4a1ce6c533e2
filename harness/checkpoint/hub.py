"""Fetching weights that are named by a hub name or a URL. Importing it does not import torch."""

import glob
import hashlib
import json
import re
from pathlib import Path

from harness.errors import Refusal, first_line
from harness.files import locked

_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")


def is_remote(location: str) -> bool:
    """Whether the location is a URL, or looks like a hub name and no local path."""
    if location.startswith(("https://", "http://")):
        return True
    looks_local = location.endswith(_FILE_SUFFIXES) or Path(location.split("/")[0]).exists()
    return not looks_local and _HUB_NAME.fullmatch(location) is not None


def require(location: str) -> None:
    """Refuse a local location where there is nothing."""
    if not (is_remote(location) or Path(location).exists() or glob.glob(location)):
        raise Refusal(f"init.weights is {location}, but there is no such file or folder.")


def fetch(location: str) -> str:
    """The local path of the weights, downloading them unless they are cached."""
    if not is_remote(location):
        return location
    try:
        return _from_url(location) if "://" in location else _from_hub(location)
    except Exception as error:
        raise Refusal(
            f"{location} is not a local path, and downloading it failed: {first_line(error)}",
            "Check the name, or download the weights elsewhere and set init.weights to their path.",
        ) from None


def _from_url(url: str) -> str:
    import torch.hub

    name = url.rpartition("/")[2]
    checksum = torch.hub.HASH_REGEX.search(name)  # torchvision's names carry one, and share its cache
    unique = name if checksum else f"{hashlib.sha256(url.encode()).hexdigest()[:12]}_{name}"
    path = Path(torch.hub.get_dir(), "checkpoints", unique)
    with locked(path.with_name(path.name + ".lock")):
        if not path.exists():
            torch.hub.download_url_to_file(url, str(path), checksum[1] if checksum else None, progress=False)
    return str(path)


def _from_hub(name: str) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"):
        try:
            path = hf_hub_download(name, file)
        except EntryNotFoundError:
            continue
        if file.endswith(".json"):
            for part in sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values())):
                hf_hub_download(name, part)
        return path
    raise FileNotFoundError("it has no model.safetensors or pytorch_model.bin, or the hub cannot be reached")
