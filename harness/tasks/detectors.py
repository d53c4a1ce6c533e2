"""Gives torchvision's and transformers' detectors one interface, and finds out what they divide their losses by.

A detector's loss has several terms. In most detectors, each term is a sum over the batch divided by a count over the
batch, such as the number of boxes. That count is the term's *divisor*. A detector that the user wrote is called like
one from torchvision.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_convert

from harness.errors import Refusal
from harness.parallel.forwards import shadowing
from harness.pretrained.conversions import is_transformers_model
from harness.pretrained.description import unwrap_peft

_KNOWN_IN_TORCHVISION = (detection.FasterRCNN, detection.RetinaNet, detection.FCOS, SSD)
_KNOWN_IN_TRANSFORMERS = "conditional_detr dab-detr deformable_detr detr rt_detr rt_detr_v2 table-transformer yolos"
_MAX_DETECTIONS = 100  # in one image, as COCO's metrics count them
Terms = tuple[dict[str, Tensor], dict[str, float]]  # a loss's terms by name, and the known divisors by name


def is_known(model: nn.Module) -> bool:
    """Return whether `model` is a detector for which the function `losses` can find the divisor of every term."""
    core = unwrap_peft(model)
    if is_transformers_model(core):
        return core.config.model_type in _KNOWN_IN_TRANSFORMERS.split()
    return type(core) in _KNOWN_IN_TORCHVISION


def classes_of(model: nn.Module) -> int | None:
    """Return the number of classes in the head of `model`, without the background, or None if that is unknown.

    Raises:
        Refusal: The model also predicts masks or keypoints.
    """
    core = unwrap_peft(model)
    if isinstance(core, detection.MaskRCNN | detection.KeypointRCNN):
        raise Refusal(
            f"{type(core).__name__} needs masks or keypoints, but task=detection has only boxes.", "Use FasterRCNN."
        )
    if is_transformers_model(core):
        return core.config.num_labels
    if isinstance(core, detection.FasterRCNN):
        outputs = getattr(getattr(core.roi_heads.box_predictor, "cls_score", None), "out_features", None)
    else:
        head = getattr(getattr(core, "head", None), "classification_head", None)
        outputs = getattr(head, "num_classes", getattr(head, "num_columns", None))
    return outputs and outputs - 1


def losses(model: nn.Module, images: list[Tensor], targets: list[dict[str, Any]]) -> Terms:
    """Run `model` in training mode on `images` and `targets`, and return the terms of its loss and their divisors.

    Refuses a model that returns no losses in training mode.
    """
    core = unwrap_peft(model)
    if is_transformers_model(core):
        return _losses_in_transformers(model, core.config, images, targets)
    counts: dict[str, float] = {}

    def count_sampled(name: str, sampler: Any) -> Any:
        def sample(labels: Any) -> Any:
            positives, negatives = sampler(labels)
            counts[name] = float(torch.cat([*positives, *negatives]).count_nonzero())
            return positives, negatives

        return sample

    def count_matched(*arguments: Any) -> Any:
        counts["matched"] = float((torch.cat(arguments[-1]) >= 0).sum())
        return compute_loss(*arguments)

    with ExitStack() as stack:
        if isinstance(core, detection.FasterRCNN):
            for name, part in (("rpn", core.rpn), ("roi_heads", core.roi_heads)):
                stack.enter_context(shadowing(part, "fg_bg_sampler", count_sampled(name, part.fg_bg_sampler)))
        elif isinstance(core, detection.FCOS | SSD):
            holder = core if isinstance(core, SSD) else core.head
            compute_loss = holder.compute_loss
            stack.enter_context(shadowing(holder, "compute_loss", count_matched))
        terms = model(images, targets)
    if not isinstance(terms, Mapping):
        raise Refusal(
            f"{type(core).__name__} returns no dict of losses.", "In training, a detector must act as torchvision's do."
        )
    if "loss" in terms:
        return {"total": terms["loss"]}, {}
    if "rpn" in counts:
        rpn_terms = ("loss_objectness", "loss_rpn_box_reg")
        return dict(terms), {name: counts["rpn" if name in rpn_terms else "roi_heads"] for name in terms}
    # RetinaNet averages over the images, and so has no divisors.
    return dict(terms), dict.fromkeys(terms, counts["matched"]) if counts else {}


def detect(model: nn.Module, images: list[Tensor]) -> list[dict[str, Tensor]]:
    """Return the "boxes", "scores" and "labels" that `model` finds in each of the `images`. Labels count from 1."""
    core = unwrap_peft(model)
    if not is_transformers_model(core):
        return model(images)
    output = model(pixel_values=_stacked(images))
    boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy") * _sides(images[0])
    if _has_background(output, core.config):  # Each query has one class.
        scores, labels = output.logits.float().softmax(-1)[..., :-1].max(-1)
    else:
        flat, classes = output.logits.float().sigmoid().flatten(1), output.logits.shape[-1]
        scores, places = flat.topk(min(_MAX_DETECTIONS, flat.shape[1]))
        boxes, labels = boxes.take_along_dim(places[..., None] // classes, 1), places % classes
    return [
        dict(zip(("boxes", "scores", "labels"), found, strict=True))
        for found in zip(boxes, scores, labels + 1, strict=True)
    ]


def _losses_in_transformers(
    model: nn.Module, config: Any, images: list[Tensor], targets: list[dict[str, Any]]
) -> Terms:
    labels = [
        {"class_labels": target["labels"] - 1, "boxes": box_convert(target["boxes"] / _sides(image), "xyxy", "cxcywh")}
        for image, target in zip(images, targets, strict=True)
    ]
    output = model(pixel_values=_stacked(images), labels=labels)
    counts = [len(target["labels"]) for target in targets]
    if not _has_background(output, config):
        return {"loss_boxes_and_classes": output.loss}, {"loss_boxes_and_classes": sum(counts)}
    # DETR's cross-entropy is a weighted mean over the queries, in which the background has a lower weight.
    classes: Any = sum(term for name, term in output.loss_dict.items() if name.startswith("loss_ce"))
    queries = output.logits.shape[1]
    matched = sum(min(count, queries) for count in counts)
    weights = matched + config.eos_coefficient * (queries * len(images) - matched)
    terms = {"loss_classes": classes, "loss_boxes": output.loss - classes}
    return terms, {"loss_classes": weights, "loss_boxes": sum(counts)}


def _has_background(output: Any, config: Any) -> bool:
    """Return whether the logits of a transformers detector have a "no object" class, and so need a softmax."""
    return output.logits.shape[-1] > config.num_labels


def _stacked(images: list[Tensor]) -> Tensor:
    if len({image.shape for image in images}) > 1:
        raise Refusal(
            "transformers' detectors need images of one size.", "Resize them in your dataset, as data=coco does."
        )
    return torch.stack(images)


def _sides(image: Tensor) -> Tensor:
    """Return the width, height, width and height of `image`."""
    return torch.tensor(image.shape[:0:-1] * 2).to(image.device, non_blocking=True)
