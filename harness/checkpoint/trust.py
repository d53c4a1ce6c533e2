"""A checkpoint is data: the config in someone else's may call only code that is known to do nothing but build.

That is the harness's own targets, the builders of some libraries, and the user's own project. A checkpoint counts as
the user's own, and is not checked, if the cache holds a mark that was made when its config was first saved.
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

from harness.checkpoint.manifest import Manifest
from harness.config import targets
from harness.config.parse import leaves
from harness.errors import Refusal
from harness.files import cache_folder

# These go by where a class or a function is defined, and not by the name that reaches it.
_CLASS, _FUNCTION = r"[A-Z]\w*", r"[a-z]\w*"
_BUILDERS = {
    "harness": [
        r"models\.(?!sources\.)\w+\.\w+",
        rf"(tasks|callbacks|reporting\.loggers)\.\w+\.{_CLASS}",
        r"data\.(builtin|chat|chat\.datasets|image_folder|image_shards|mixture|published|text|text_pairs|text_table)\.\w+",
        r"data\.loading\.mixing\.Mixture|optim\.muon\.Muon|init\.teachers\.(frozen|EMATeacher)",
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
_NAMES_OF_CODE = ("collate", "transform")  # the settings that take a function's dotted name as plain text
_CURE = "If you trust it, add trust=true; for an export, --trust."

_trusts_all = False


def trust_all(wanted: bool) -> None:
    """Say whether this command's user has given `trust=true`."""
    global _trusts_all
    _trusts_all = wanted


def mark_as_own(content: Manifest) -> None:
    """Call when a checkpoint is saved. If the cache is read-only, the checkpoint will merely be checked."""
    with contextlib.suppress(OSError):
        _mark_of(content).parent.mkdir(parents=True, exist_ok=True)
        _mark_of(content).touch()


def is_trusted(content: Manifest) -> bool:
    """Whether the config in this manifest may call anything."""
    return _trusts_all or _mark_of(content).exists()


def require_no_resolvers(settings: Any, checkpoint: str | Path) -> None:
    """Call before stored settings are resolved. A resolver is code, and so they may refer only to each other."""
    for key, value in leaves(settings):
        if isinstance(value, str) and "${" in re.sub(r"\$\{[\w.]+\}", "", value):
            raise _refusal(checkpoint, f"has a resolver in {key}")


def require_known(settings: Any, checkpoint: str | Path, given: Collection[str] = ()) -> None:
    """Call before resolved settings are imported or built. `given` has the targets that the user has named now."""
    require_no_resolvers(settings, checkpoint)  # building resolves them once more
    for key, value in leaves(settings):
        name = key.rpartition(".")[2]
        is_code = name == "_target_" or (name in _NAMES_OF_CODE and isinstance(value, str) and "." in value)
        if is_code and value not in given and not _is_known(str(value), Path(checkpoint)):
            raise _refusal(checkpoint, f"would call {value}, as {key}")
        if loads_code(name, value) and f"{name}={value}" not in given:
            raise _refusal(checkpoint, f"would load code through {key}={value}")


def loads_code(argument: str, value: Any) -> bool:
    """Whether this argument of a library's builder has it run code from a file or from the hub."""
    is_hub_kernel = "_implementation" in argument and "/" in str(value)
    return is_hub_kernel or bool(
        value if argument in ("trust_remote_code", "use_kernels") else argument == "weights_only" and not value
    )


def _is_known(target: str, checkpoint: Path) -> bool:
    """Nothing is imported unless the package is a known one, or the user's."""
    package, *rest = parts = target.split(".")
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return False
    if package not in _BUILDERS:
        spec = importlib.util.find_spec(package)
        if spec is None:
            return True  # it cannot be imported, and the usual error says so
        places = [Path(it, *rest) for it in spec.submodule_search_locations or ()] or [Path(str(spec.origin))]
        if not spec.has_location and not spec.submodule_search_locations:
            return False
        if not all(_is_users(place, checkpoint) for place in places):
            return False
    found = targets.locate(target, "the checkpoint's config")
    module, name = str(getattr(found, "__module__", None)), str(getattr(found, "__qualname__", None))
    home, _, inside = f"{module}.{name}".partition(".")
    if home in _BUILDERS:
        return any(re.fullmatch(pattern, inside) for pattern in _BUILDERS[home])
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and _is_users(Path(file), checkpoint)


def _is_users(path: Path, checkpoint: Path) -> bool:
    """Whether a file belongs neither to Python, nor to an installed package, nor to what came with the checkpoint."""
    path, checkpoint = path.resolve(), checkpoint.resolve()
    run = next((it.parent for it in checkpoint.parents[:3] if it.name == "checkpoints"), checkpoint)
    is_installed = "-packages/" in str(path) or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    is_a_run = (run / "metrics.jsonl").exists() or (run / "summary.json").exists() or not Path.cwd().is_relative_to(run)
    return not (is_installed or path.is_relative_to(run if is_a_run else checkpoint))


def _mark_of(content: Manifest) -> Path:
    config = json.dumps([content.get(key) for key in ("config", "template", "given")], sort_keys=True)
    return cache_folder() / "own" / hashlib.sha256(config.encode()).hexdigest()


def _refusal(checkpoint: str | Path, what: str) -> Refusal:
    return Refusal(f"{checkpoint} is not known to be yours, and its config {what}.", _CURE)
