"""Builds timm's models from a timm name, a hub name or a folder."""

import json
import sys
from pathlib import Path
from typing import Any

import timm
from torch import nn

from . import sources
from .errors import UnknownName


def build(
    name: str, num_classes: int, pretrained: bool = True, revision: str | None = None, **options: Any
) -> nn.Module:
    """Build a timm classifier. Its weights are not loaded here, only described in its `pretrained` attribute.

    Args:
        name: A timm model's name, a name on the hub, or a folder.
        num_classes: The number of logits.
        pretrained: Whether to start from the published weights, and not from random ones.
        revision: The branch, tag or commit on the hub.
        **options: Further arguments of `timm.create_model`.

    Raises:
        UnknownName: timm does not know the model, its weights or one of the options.
    """
    revision = revision and str(revision)
    timm_name, source = resolve(name, pretrained, revision)
    try:
        model: Any = timm.create_model(timm_name, num_classes=num_classes, **options)
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        raise UnknownName(f"timm's {name} does not take these settings: {error}", name, []) from None
    if pretrained:
        head = model.pretrained_cfg.get("classifier") or []
        new = [head] if isinstance(head, str) else list(head)
        model.pretrained = {"source": source, "revision": revision, "new": new, "strict": False, "load": _load}
        labels = model.pretrained_cfg.get("label_names")
        model.pretrained["labels"] = labels if isinstance(labels, list) and len(labels) == num_classes else None
    return model


def resolve(name: str, pretrained: bool, revision: str | None = None) -> tuple[str, str | None]:
    """Return `(timm_name, source)`. `name`, `pretrained` and `revision` are as in `build`.

    `timm.create_model` can build `timm_name` with no download. `source` is the hub name, folder or URL of the weights,
    or None if no weights are published.

    Raises:
        UnknownName: timm does not know the model, or `pretrained` is set and the model has no published weights.
    """
    for prefix in ("hf-hub:", "hf_hub:", "local-dir:"):
        name = name.removeprefix(prefix)
    if "/" in name or Path(name, "config.json").exists():
        folder = sources.locate(name, revision)
        file = Path(folder, "config.json")
        if not file.exists() or "architecture" not in json.loads(file.read_bytes()):
            raise UnknownName(f"{name} is no timm model; for transformers', use model=hf_image_classifier", name, [])
        return f"local-dir:{folder}", name
    if not timm.is_model(name):
        raise UnknownName(f"timm has no model {name}", name, timm.list_models())
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise UnknownName(f"timm has no weights {name}", name, tagged) from None
    source = config and (config.hf_hub_id or config.url)
    if pretrained and not source:
        raise UnknownName(f"timm has no published weights for {name}; set model.pretrained=false", name, [])
    return name, source or None


def _load(model: Any, state: dict[str, Any]) -> None:
    """Load `state` with timm's own loader.

    That loader renames old keys, resizes position embeddings, and fits the first layer to the number of channels.
    """
    config = {key: value for key, value in model.pretrained_cfg.items() if key != "source"} | {"state_dict": state}
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    channels = getattr(model, "in_chans", 3)
    timm.models.load_pretrained(model, config, model.num_classes, channels, convert, strict=False)
