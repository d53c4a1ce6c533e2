"""Converting an earlier release's manifest to today's form. Knowledge of earlier releases belongs in this module.

A stored run must continue with the behaviour that it began with. So wherever a default has changed since, the manifest
gets the former value as an explicit setting. This module does not import torch.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.config import images
from harness.config.parse import with_defaults
from harness.config.schema import Config

# The settings that release 0.2.0 lacked or had another default for, by config section. Each value reproduces the
# behaviour of that release.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "trainer": {"sync_batchnorm": False, "freeze_statistics": False, "limits_take": "first"},
    "init": {"ema": False},
}
_FULL_16_BITS = {"integer": 65535.0}
# The dataset arguments that release 0.1.0 lacked, by the dataset's `_target_`. For example, that release chose
# validation samples by their position, and today's default chooses them by their content. With today's default, a
# resumed run of that release would validate on samples that it had trained on.
_FORMER_DATA_ARGUMENTS: dict[str, dict[str, Any]] = {
    images.TARGET: {**images.DEFAULTS, **images.DEFAULT_RESIZING}
    | {"split_by": "position", "pixel_range": _FULL_16_BITS, "resize_with": "pillow"},
    "harness.data.text.text": {"split_by": "position", "split_seed": 0, "bos": False},
    "harness.data.text_table.text_table": {"split_by": "position", "odd_labels": "keep"},
}
_CAUSAL_LM = "harness.tasks.causal_lm.CausalLM"


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    """Convert `manifest` in place to today's form, and return it. A manifest of this release stays as it is."""
    is_of_first_release = "conventions" not in manifest
    omits_aux_loss = is_of_first_release or manifest["conventions"].get("omits_aux_loss")
    for name in ("config", "template"):  # The template is the config with its `${...}` references kept.
        if name not in manifest:
            continue
        settings = manifest[name]
        if is_of_first_release:
            _add_former_data_arguments(settings.get("data", {}), as_references=name == "template")
        if omits_aux_loss and manifest.get("transformers_config") and settings["task"].get("_target_") == _CAUSAL_LM:
            settings["task"]["aux_loss"] = False
        _replace_former_values(settings.get("data", {}))
    if is_of_first_release:
        manifest.setdefault("preparation", _preparation_of(manifest.get("config", {}).get("data", {})))
    optimizer = manifest.get("optimizer")
    if optimizer and "optimizers" not in optimizer:
        optimizer["optimizers"] = [{"class": optimizer["class"], "state": {"": optimizer["state"]}}]
        optimizer["has_flat_scalars"] = True  # The state of a scalar parameter was stored with one dimension.
    return manifest


def explicit_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `stored` config with a value for every setting of this release, keeping the run's behaviour."""
    sections = {name: values | dict(stored.get(name) or {}) for name, values in _FORMER_DEFAULTS.items()}
    return with_defaults({**stored, **sections}, Config)


def _dataset_specs(section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the datasets in the `data` section that one of the harness's own functions builds."""
    for value in section.values():
        if isinstance(value, dict) and str(value.get("_target_")).startswith("harness.data."):
            yield value
        elif isinstance(value, dict):
            yield from _dataset_specs(value)


def _add_former_data_arguments(data: dict[str, Any], as_references: bool) -> None:
    """Give the datasets in `data` the arguments that release 0.1.0 lacked, with values that keep their behaviour.

    An argument such as `split_by` is added both to each dataset (`data.train.split_by`) and to the section itself
    (`data.split_by`), as in the shipped configs. An override such as `data.split_by=...` then finds its key. With
    `as_references`, the datasets get the interpolation `${data.split_by}` in place of the value.
    """
    taken = set(data)
    for spec in list(_dataset_specs(data)):
        for key, value in _FORMER_DATA_ARGUMENTS.get(spec["_target_"], {}).items():
            if key in spec:
                continue
            spec[key] = value
            if key not in taken:
                data[key] = value
                spec[key] = f"${{data.{key}}}" if as_references else value


def _replace_former_values(data: dict[str, Any]) -> None:
    """Replace the values in the `data` section that this release no longer accepts."""
    for section in (data, *_dataset_specs(data)):
        if section.get("pixel_range") == "type":
            section["pixel_range"] = _FULL_16_BITS
        encoding = section.get("encoding")
        if isinstance(encoding, str) and "${" not in encoding:
            # In an earlier release, `encoding` could list several encodings to try. Only the first encoding is kept, so
            # a file in any other encoding stops the job.
            section["encoding"] = encoding.partition(",")[0]


def _preparation_of(data: dict[str, Any]) -> dict[str, Any]:
    """Return how release 0.1.0 prepared a run's samples, which its manifests did not record."""
    preparation: dict[str, Any] = {"bos": False, "split_by": "position"}
    val = data.get("val")
    if isinstance(val, dict) and val.get("_target_") == images.TARGET:
        preparation["image"] = {key: val[key] for key in (*images.DEFAULTS, *images.DEFAULT_RESIZING)}
    return preparation
