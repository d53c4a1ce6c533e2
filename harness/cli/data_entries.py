"""The short form of `data.test` and `data.val_sets.NAME`: only what differs from `data.val`."""

from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from harness.config.parse import flatten
from harness.errors import Refusal


def complete(composed: DictConfig) -> None:
    """Give each such entry that has no `_target_` the rest of `data.val`, or else of `data.train`."""
    raw: Any = OmegaConf.to_container(composed)
    data = raw["data"] if isinstance(raw.get("data"), dict) else {}
    sets = data.get("val_sets") if isinstance(data.get("val_sets"), dict) else {}
    entries = {"test": data.get("test")} | {f"val_sets.{name}": it for name, it in (sets or {}).items()}
    texts = " ".join(map(str, flatten(raw).values()))
    for key, entry in entries.items():
        if (
            not isinstance(entry, dict)
            or "_target_" in entry
            or f"${{data.{key}" in texts
            or "_target_" in (sets or {})
        ):
            continue
        name = next((it for it in ("val", "train") if isinstance(composed.data.get(it), DictConfig)), None)
        if name is None:
            raise Refusal(f"data.{key} has no _target_.", f"Add +data.{key}._target_=MODULE.CLASS.")
        base: Any = OmegaConf.to_container(composed.data[name], resolve=True)
        base = {it: value.replace("${", r"\${") if isinstance(value, str) else value for it, value in base.items()}
        base |= {it: off for it, off in _FOR_VALIDATION.items() if it in base and name == "train"}
        if "val_fraction" in base and {"root", "path"} & entry.keys():  # other data has no part that training saw
            base |= {"val_fraction": 1} | ({"val_path": None} if "val_path" in base else {})
        with open_dict(composed):
            OmegaConf.update(composed, f"data.{key}", base | entry, merge=False)


_FOR_VALIDATION = {"split": "val", "augment": "none", "mixup": 0.0, "cutmix": 0.0}
