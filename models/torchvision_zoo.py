"""torchvision's classifiers by name."""

from typing import Any

from torch import nn
from torchvision import models

from .errors import UnknownName

_AUXILIARY_HEADS = {"googlenet": ["aux1", "aux2"], "inception_v3": ["AuxLogits"]}


def build(name: str, num_classes: int, weights: str | None = None, **options: Any) -> nn.Module:
    """`weights` names published weights, such as DEFAULT. They are not loaded here, only named in `pretrained`."""
    if name not in (known := models.list_models(models)):
        raise UnknownName(f"torchvision has no classifier {name}", name, known)
    if name in _AUXILIARY_HEADS:
        options = {"aux_logits": False, "init_weights": True, "transform_input": weights is not None} | options
    model: Any = models.get_model(name, num_classes=num_classes, **options)
    if weights is not None:
        published = models.get_model_weights(name).__members__
        if weights not in published:
            raise UnknownName(f"{name} has no weights {weights}", weights, list(published))
        head = [path for path, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
        model.pretrained = {"source": published[weights].url, "new": [head], "ignored": _AUXILIARY_HEADS.get(name, [])}
    return model
