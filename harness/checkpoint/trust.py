"""Keeping the config in someone else's checkpoint from running arbitrary code.

Such a config may call only code that is known to do nothing but build an object: the harness's own targets, the
builders of some libraries, and the user's own project. The user's own checkpoints are not checked. They are recognised
by a marker file in the user's cache folder. Each save creates a marker file, whose name is a hash of the config.
"""

import contextlib
import hashlib
import importlib.util
import json
import re
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import Any

from harness.checkpoint.format.manifest import Manifest
from harness.config import targets
from harness.config.parse import leaves, matches
from harness.errors import Refusal
from harness.files import cache_folder, without_file_scheme

_CLASS, _FUNCTION = r"[A-Z]\w*", r"[a-z]\w*"
# The patterns of the allowed targets, by package. A pattern is matched against the `__module__` and `__qualname__` of
# the imported target. Matching the dotted name in the config would be unsafe, because such a name can reach any
# function through a module's imports, as `torch.os.system` does.
_BUILDERS = {
    "harness": [
        r"models\.(?!sources\.)\w+\.\w+",
        rf"(tasks|callbacks|reporting\.loggers)\.\w+\.{_CLASS}",
        r"data\.(builtin|chat|chat\.datasets|coco|image_folder|image_shards)\.\w+",
        r"data\.(mask_folder|mixture|published|text|text_pairs|text_table)\.\w+",
        r"data\.(audio_table|squad|tagged_text)\.\w+",
        r"data\.loading\.mixing\.Mixture|optim\.(muon\.Muon|sam\.SAM)|init\.teachers\.(frozen|EMATeacher)",
    ],
    "torch": [
        rf"(nn\.modules|optim)\.\w+\.{_CLASS}",
        r"utils\.data\.(dataset\.\w+|_utils\.collate\.default_collate)",
        r"_VariableFunctionsClass\.(tensor|zeros|ones|full|arange|rand|randn|randint)",
    ],
    "torchvision": [
        r"models\.(?!_utils\.)[\w.]+",
        rf"(datasets|transforms|ops)\.[\w.]+\.{_CLASS}",
    ],
    "timm": [
        r"models\._factory\.create_model|data\.transforms_factory\.create_transform",
        rf"models\.{_FUNCTION}\.\w+",
        rf"(layers|loss|optim|scheduler)\.\w+\.{_CLASS}",
    ],
    "transformers": [
        rf"(models\.\w+\.\w+|data\.data_collator)\.{_CLASS}",
        r"(?!.*(?i:retriev))[\w.]+\.(from_pretrained|from_config|for_model)",
        r"optimization\.\w+",
    ],
    "peft": [r"mapping\w*\.get_peft_model|tuners\.\w+\.config\.\w+Config"],
    "torchmetrics": [rf"(?!functional\.)[\w.]+\.{_CLASS}"],
    "datasets": [r"load\.(load_dataset|load_from_disk)"],
}
# These settings take a function's dotted name as a plain string.
_NAMES_OF_CODE = ("collate", "transform", "val_transform", "text_metrics")

_trusts_all = False


def trust_all(wanted: bool) -> None:
    """Set whether every checkpoint is trusted from now on. `wanted` is the value of the `trust` setting."""
    global _trusts_all
    _trusts_all = wanted


def mark_as_own(content: Manifest) -> None:
    """Record that this user saved the config in the manifest `content`.

    If the cache is read-only, nothing is recorded, and the checkpoint will be checked like someone else's.
    """
    marker = _marker_of(content)
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def is_trusted(content: Manifest) -> bool:
    """Return whether the config in the manifest `content` may call any code."""
    return _trusts_all or _marker_of(content).exists()


def require_no_resolvers(settings: Any, checkpoint: str | Path) -> None:
    """Refuse `settings` that use an OmegaConf resolver, because a resolver runs code.

    Plain references to other keys, such as `${data.root}`, are allowed. Call this before the settings are resolved.
    `checkpoint` is the path or URL that the settings come from, which the error names.
    """
    for key, value in leaves(settings):
        if isinstance(value, str) and "${" in re.sub(r"\$\{[\w.]+\}", "", value):
            raise _refusal(checkpoint, f"has a resolver in {key}")


def require_known(
    settings: Any, checkpoint: str | Path, given: Collection[str] = (), used: list[str] | None = None
) -> None:
    """Refuse settings that would call or load unknown code. Call this before anything in them is imported.

    Args:
        settings: The resolved settings.
        checkpoint: The path or URL of the checkpoint that the settings come from.
        given: What the user has named in this command, which is always allowed. An item is either a target, such as
            "my_package.Net", or an argument with its value, such as "trust_remote_code=True".
        used: Patterns for the keys of the settings that the command uses. By default, all settings are checked.
    """
    for key, value in leaves(settings):
        if used is not None and not matches(key, used):
            continue
        require_no_resolvers({key: value}, checkpoint)  # Instantiating a target resolves its arguments once more.
        name = re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2]  # For a list item such as `x.0`, the name is `x`.
        is_code = name == "_target_" or (name in _NAMES_OF_CODE and isinstance(value, str) and "." in value)
        if is_code and value not in given and not _is_known(str(value), Path(without_file_scheme(checkpoint))):
            raise _refusal(checkpoint, f"would call {value}, as {key}")
        if loads_code(name, value) and f"{name}={value}" not in given:
            raise _refusal(checkpoint, f"would load code through {key}={value}")


def loads_code(argument: str, value: Any) -> bool:
    """Return whether passing `value` as `argument` makes a library's builder run code from a file or from the hub."""
    if argument in ("trust_remote_code", "use_kernels"):
        return bool(value)
    if argument == "weights_only":
        return not value
    return "_implementation" in argument and "/" in str(value)  # This names a kernel on the hub.


def _is_known(target: str, checkpoint: Path) -> bool:
    """Return whether `target` is an allowed builder or the user's own code.

    An import runs code too, so the target is imported only if its package is a known one or the user's.
    """
    parts = target.split(".")
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return False
    if parts[0] not in _BUILDERS:
        spec = importlib.util.find_spec(parts[0])
        if spec is None:
            # The package cannot be imported, so no code can run. The job reports the missing package later.
            return True
        places = [Path(root, *parts[1:]) for root in spec.submodule_search_locations or ()]
        if not places and not spec.has_location:  # The module is built into Python.
            return False
        if not all(_is_users_code(place, checkpoint) for place in places or [Path(str(spec.origin))]):
            return False
    found = targets.locate(target, "the checkpoint's config")
    module = str(getattr(found, "__module__", None))
    package, _, name = f"{module}.{getattr(found, '__qualname__', None)}".partition(".")
    if package in _BUILDERS:
        return any(re.fullmatch(pattern, name) for pattern in _BUILDERS[package])
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and _is_users_code(Path(file), checkpoint)


def _is_users_code(path: Path, checkpoint: Path) -> bool:
    """Return whether `path` is outside Python, the installed packages, and the files that came with `checkpoint`."""
    path, checkpoint = path.resolve(), checkpoint.resolve()
    run = next((folder.parent for folder in checkpoint.parents[:3] if folder.name == "checkpoints"), checkpoint)
    is_installed = "-packages/" in str(path) or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    # `run` is the folder above `checkpoints/`. It is normally someone else's run folder, and no code in it is the
    # user's. But the user may have put the checkpoint into a `checkpoints/` folder of their own project. `run` is taken
    # for such a project if it has none of a run's files and contains the working directory. Then only the files inside
    # the checkpoint are someone else's.
    is_a_run = (run / "metrics.jsonl").exists() or (run / "summary.json").exists() or not Path.cwd().is_relative_to(run)
    return not (is_installed or path.is_relative_to(run if is_a_run else checkpoint))


def _marker_of(content: Manifest) -> Path:
    config = json.dumps([content.get(key) for key in ("config", "template", "given")], sort_keys=True)
    return cache_folder() / "own" / hashlib.sha256(config.encode()).hexdigest()


def _refusal(checkpoint: str | Path, what: str) -> Refusal:
    cure = "If you trust it, add trust=true; for an export, --trust."
    return Refusal(f"{checkpoint} is not known to be yours, and its config {what}.", cure)
