"""Completes the *short form* of `data.test` and `data.val_sets.NAME`, which gives only what differs from `data.val`.

For example, `data.test.root=PATH` describes a test set that is built like `data.val`, but from another folder.
"""

from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from harness.cli.hydra_values import all_text, escaped, section, unresolved
from harness.errors import Refusal

# These arguments turn a training dataset into a validation dataset. Each is set only if the dataset has it.
_FOR_VALIDATION = {"split": "val", "augment": "none", "mixup": 0.0, "cutmix": 0.0}


def short_forms(raw: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the entries of the unresolved config `raw` that are in the short form, by their dotted keys.

    An entry is in the short form if it has no `_target_`, and no interpolation refers to it. If another key does refer
    to it, as in `${data.test.root}`, the entry is taken for a place to keep shared values, and not for a dataset.
    """
    data = section(raw, "data")
    val_sets = section(data, "val_sets")
    if "_target_" in val_sets:
        return {}
    entries = {"data.test": data.get("test")} | {f"data.val_sets.{name}": entry for name, entry in val_sets.items()}
    return {
        key: entry
        for key, entry in entries.items()
        if isinstance(entry, dict) and "_target_" not in entry and "${" + key not in all_text(raw)
    }


def complete(composed: DictConfig) -> None:
    """Complete each short form in the config `composed`, in place.

    The missing keys come from `data.val`, or from `data.train` if there is no validation set.

    Raises:
        Refusal: The config has a short form, but neither `data.val` nor `data.train`.
    """
    for key, entry in short_forms(unresolved(composed)).items():
        split = "val" if isinstance(composed.data.get("val"), DictConfig) else "train"
        if not isinstance(composed.data.get(split), DictConfig):
            raise Refusal(f"{key} has no _target_.", f"Add +{key}._target_=MODULE.CLASS.")
        resolved: Any = OmegaConf.to_container(composed.data[split], resolve=True)
        base = {name: escaped(value) for name, value in resolved.items()}
        if split == "train":
            base |= {name: value for name, value in _FOR_VALIDATION.items() if name in base}
        if "val_fraction" in base and {"root", "path", "train_path"} & entry.keys():
            # The entry names files of its own, which the run does not train on. So evaluate all of their samples, and
            # not just a held-out share. An inherited `val_path` is cleared, or it would be read in place of them.
            base["val_fraction"] = 1
            if "val_path" in base:
                base["val_path"] = None
            if "val_root" in base:
                base |= roots_for_new_annotations(base)
        with open_dict(composed):
            OmegaConf.update(composed, key, base | entry, merge=False)


def roots_for_new_annotations(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `root` and `val_root` for a further file of COCO annotations, given the run's `settings`.

    The file may bring images of its own, which have the same names as the run's. `coco` trusts a `val_root`, but checks
    a `root` for that. So the run's folder is passed on as `root`.
    """
    return {"root": settings["val_root"] or settings.get("root"), "val_root": None}
