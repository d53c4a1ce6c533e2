"""Builds torchvision's classifiers, detectors and segmenters by name."""

import re
from typing import Any

from torch import nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from .errors import UnknownName

_AUXILIARY_HEADS = {"googlenet": ["aux1", "aux2"], "inception_v3": ["AuxLogits"]}

# For each backbone that has a feature pyramid, the index of the child module with which each of its stages starts.
_STAGE_STARTS = {"resnet50": [0, 4, 5, 6, 7], "mobilenet": [0, 2, 4, 7, 13, 16]}


def build(name: str, num_classes: int, weights: str | None = None, **options: Any) -> nn.Module:
    """Build a torchvision classifier. Its weights are not loaded here, only described in its `pretrained` attribute.

    Args:
        name: The model's name in torchvision, such as `resnet50`.
        num_classes: The number of logits.
        weights: The name of published weights, such as `DEFAULT`. None starts from random weights.
        **options: Further arguments of the model's constructor.

    Raises:
        UnknownName: torchvision does not know the model or the weights.
    """
    _require_known(name, models, "classifier")
    if name in _AUXILIARY_HEADS:
        options = {"aux_logits": False, "init_weights": True, "transform_input": weights is not None} | options
    if name.startswith("vit_") and weights:  # Some of these weights are for images larger than 224 pixels.
        options = {"image_size": _published(name, weights).meta["min_size"][0]} | options
    model: Any = models.get_model(name, num_classes=num_classes, **options)
    head = [path for path, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
    return _described(model, name, weights, [head], _AUXILIARY_HEADS.get(name, []))


def detector(
    name: str, num_classes: int, image_size: int | None = None, weights: str | None = None, **options: Any
) -> nn.Module:
    """Build a torchvision detector, whose `num_classes` include the background.

    The model resizes its input to `image_size`, or leaves the input's size alone if that is None. An SSD always has a
    size of its own. `name`, `weights` and `options` are as in `build`. With `weights`, parts of the backbone are
    frozen, as torchvision freezes them.
    """
    _require_known(name, models.detection, "detector")
    trained_stages = options.pop("trainable_backbone_layers", None) if weights else None
    sizes = {"min_size": image_size, "max_size": image_size} if image_size and not name.startswith("ssd") else {}
    model = models.get_model(name, num_classes=num_classes, **{"weights_backbone": None} | sizes | options)
    if not (sizes or name.startswith("ssd") or {"min_size", "max_size"} & options.keys()):
        model.transform.resize = _same_size
    heads = ["roi_heads.box_predictor", "head.classification_head.cls_logits", "head.classification_head.module_list"]
    if weights:
        _freeze_backbone(model.backbone, name, trained_stages)
    return _described(model, name, weights, heads, [])


def segmenter(name: str, num_classes: int, weights: str | None = None, **options: Any) -> nn.Module:
    """Build a torchvision segmenter. `name`, `num_classes`, `weights` and `options` are as in `build`."""
    _require_known(name, models.segmentation, "segmenter")
    model = models.get_model(name, num_classes=num_classes, **{"weights_backbone": None} | options)
    heads = ["classifier.4", "classifier.low_classifier", "classifier.high_classifier"]
    return _described(model, name, weights, heads, ["aux_classifier"])


def _same_size(image: Any, target: Any = None) -> tuple[Any, Any]:
    return image, target


def _freeze_backbone(backbone: Any, name: str, trained_stages: int | None) -> None:
    """Freeze the first stages and the BatchNorm layers of the detector `name`, as torchvision does for its weights.

    torchvision freezes them only if it loads the weights itself, which it does not do here. `trained_stages` is the
    number of stages at the backbone's end that train, or None for torchvision's default.
    """
    if name.startswith("ssd"):
        if trained_stages is not None:
            raise ValueError(f"{name} takes no trainable_backbone_layers. Use trainer.freeze.")
        if name == "ssd300_vgg16":
            backbone.features[:4].requires_grad_(False)
        return
    starts = next(starts for kind, starts in _STAGE_STARTS.items() if kind in name)
    count = 3 if trained_stages is None else trained_stages
    if count not in range(len(starts) + 1):
        raise ValueError(f"trainable_backbone_layers must be from 0 to {len(starts)}, but it is {count}.")
    for layer in list(backbone.body.children())[: starts[-count] if count else None]:
        layer.requires_grad_(False)
    if not name.endswith("_v2"):
        # These two models' published weights were trained with an epsilon of 0.
        eps = 0.0 if name in ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn") else 1e-5
        for path, module in list(backbone.named_modules()):
            if isinstance(module, nn.BatchNorm2d):
                backbone.set_submodule(path, FrozenBatchNorm2d(module.num_features, eps))


def _require_known(name: str, package: Any, noun: str) -> None:
    if name not in (known := models.list_models(package)):
        raise UnknownName(f"torchvision has no {noun} {name}", name, known)


def _described(model: Any, name: str, weights: str | None, new: list[str], ignored: list[str]) -> nn.Module:
    """Describe the published `weights` in `model.pretrained`, and return the model.

    The weights may lack the modules listed in `new`, and the model may lack those listed in `ignored`.
    """
    if weights is not None:
        model.pretrained = {"source": _published(name, weights).url, "new": new, "ignored": ignored}
        if name.startswith("densenet"):
            model.pretrained["load"] = _load_densenet
    return model


def _published(name: str, weights: str) -> Any:
    published = models.get_model_weights(name).__members__
    if weights not in published:
        raise UnknownName(f"{name} has no weights {weights}", weights, list(published))
    return published[weights]


def _load_densenet(model: nn.Module, state: dict[str, Any]) -> None:
    """Load DenseNet's published `state`, which has names such as `norm.1` for the layer `norm1`."""
    renamed = {re.sub(r"(denselayer\d+\.\w+)\.(\d)\.", r"\1\2.", key): value for key, value in state.items()}
    model.load_state_dict(renamed, strict=False)
