"""Small datasets of coloured rectangles, in COCO's format and as masks, and tiny detectors for them."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, fcos, retinanet, ssd
from torchvision.ops import MultiScaleRoIAlign

COLOURS = {3: (255, 0, 0), 7: (0, 255, 0), 20: (0, 0, 255)}  # by the category's id
NAMES = {3: "red", 7: "green", 20: "blue"}


def scene(seed):
    """Returns an image, and the category and the box of each rectangle in it. Every fifth image has none."""
    draw = random.Random(seed)
    image = Image.new("RGB", (draw.choice([40, 48, 64]), draw.choice([40, 48])), (20, 20, seed % 40))
    objects = []
    for column in range(0 if seed % 5 == 4 else draw.randint(1, 2)):
        category, left, top = draw.choice(list(COLOURS)), column * 20 + draw.randint(0, 3), draw.randint(0, 18)
        width, height = draw.randint(11, 16), draw.randint(11, 20)
        ImageDraw.Draw(image).rectangle((left, top, left + width - 1, top + height - 1), COLOURS[category])
        objects.append((category, [left, top, width, height]))
    return image, objects


def write_coco(root="coco", split="train", count=12, first=0):
    """Writes a split as COCO itself is laid out, and returns the annotations' path. Every seventh box is a crowd."""
    folder, path = Path(root, f"{split}2017"), Path(root, "annotations", f"instances_{split}2017.json")
    folder.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    images, annotations = [], []
    for seed in range(first, first + count):
        image, objects = scene(seed)
        image.save(folder / f"{1000 - seed}.png")
        images.append(
            {"id": 1000 - seed, "file_name": f"{1000 - seed}.png", "width": image.width, "height": image.height}
        )
        for category, box in objects:
            entry = {"id": len(annotations) + 1, "image_id": 1000 - seed, "category_id": category, "bbox": box}
            annotations.append(entry | {"area": box[2] * box[3], "iscrowd": int(len(annotations) % 7 == 6)})
    categories = [{"id": category, "name": name} for category, name in NAMES.items()]
    path.write_text(json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}))
    return str(path)


def mask_of(seed):
    image, objects = scene(seed)
    mask = np.zeros(image.size[::-1], np.uint8)
    for category, (left, top, width, height) in objects:
        mask[top : top + height, left : left + width] = 1 + list(COLOURS).index(category)
    mask[-1] = 255
    return mask


def write_masks(root="masks", count=12, mode="P", images="images", masks="masks"):
    palette = np.zeros((256, 3), np.uint8)
    palette[1:4], palette[255] = list(COLOURS.values()), 224
    for folder in (images, masks):
        Path(root, folder).mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        scene(seed)[0].save(Path(root, images, f"{seed:02}.png"))
        mask = Image.fromarray(palette[mask_of(seed)] if mode == "RGB" else mask_of(seed))
        if mode == "P":
            mask.putpalette(palette.tobytes())
        mask.save(Path(root, masks, f"{seed:02}.png"))
    return root


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU())
    layers.out_channels = 32
    return layers


def detector(kind, num_classes=4):
    """Faster R-CNN's samplers have room for every anchor and proposal, so that its loss draws nothing."""
    torch.manual_seed(1)
    sizes, anchors = {"min_size": 32, "max_size": 32}, anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    if kind == "faster_rcnn":
        parts = {"box_roi_pool": MultiScaleRoIAlign(["0"], 2, 2), "box_head": faster_rcnn.TwoMLPHead(128, 16)}
        parts |= {"box_predictor": faster_rcnn.FastRCNNPredictor(16, num_classes), "rpn_anchor_generator": anchors}
        return detection.FasterRCNN(backbone(), **parts, **sizes)
    if kind == "retinanet":
        head = retinanet.RetinaNetHead(32, 1, num_classes)
        return detection.RetinaNet(
            backbone(), num_classes, anchor_generator=anchors, head=head, score_thresh=0, **sizes
        )
    if kind == "fcos":
        head = fcos.FCOSHead(32, 1, num_classes, num_convs=1)
        return detection.FCOS(backbone(), num_classes, anchor_generator=anchors, head=head, score_thresh=0, **sizes)
    if kind == "ssd":
        boxes = anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.4])
        return ssd.SSD(backbone(), boxes, (32, 32), num_classes, head=ssd.SSDHead([32], [4], num_classes))
    import transformers

    common = {"num_labels": num_classes - 1}
    if kind == "yolos":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 5}
        return transformers.YolosForObjectDetection(transformers.YolosConfig(**sizes, **common))
    stages = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
    sizes = {"backbone_config": transformers.ResNetConfig(**stages, out_features=["stage2"]), "d_model": 32}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    sizes |= {"num_queries": 5, "dropout": 0.0, "auxiliary_loss": kind == "detr"}
    config = transformers.AutoConfig.for_model(kind, **sizes, **common)
    return transformers.AutoModelForObjectDetection.from_config(config)


class Segmenter(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, num_classes, 1))

    def forward(self, images):
        return self.layers(images)
