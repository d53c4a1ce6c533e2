"""`task=detection` and `data=coco`, against plain loops and pycocotools."""

import json
from pathlib import Path

import pytest
import torch
import torchvision
from harness.models.torchvision_zoo import detector
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert
from torchvision.transforms import v2

from harness import Refusal
from harness.data.coco import coco
from harness.errors import BlockingNote
from tests import reference
from tests.reporting.test_tensorboard import events
from tests.running import assert_close, cli, engine_flags, logged, refused, resume, stored, summary
from tests.vision import shapes

METRICS = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large", "mar_1", "mar_10", "mar_100"]


def job(kind, *overrides):
    start = reference.start_weights(shapes.detector(kind))
    files = [f"data.path={shapes.write_coco()}", f"data.val_path={shapes.write_coco(split='val', count=9, first=50)}"]
    model = ["model._target_=tests.vision.shapes.detector", f"+model.kind={kind}", f"init.weights={start}"]
    optimizer = ["optimizer=sgd", "optimizer.lr=0.01", "optimizer.weight_decay=0"]
    trainer = ["trainer.batch_size=5", "trainer.shuffle=false", "trainer.log_every=1", "trainer.val_every=100"]
    launch = ["launch.nproc=2", "launch.threads=1", "loader.workers=0", "hydra.run.dir=run"]
    return [
        "train",
        "task=detection",
        "data=coco",
        "data.train_size=32",
        *files,
        *model,
        *optimizer,
        *trainer,
        *launch,
        *overrides,
    ]


def plain(kind, steps):
    model = shapes.detector(kind).train()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    data = coco("coco/annotations/instances_train2017.json", "train", val_path="unread", size=32)
    for _, samples in zip(range(steps), reference.in_order(data, 5), strict=False):
        images, targets = map(list, zip(*samples, strict=True))
        if hasattr(model, "config"):
            labels = [
                {"class_labels": it["labels"] - 1, "boxes": box_convert(it["boxes"] / 32, "xyxy", "cxcywh")}
                for it in targets
            ]
            loss = model(pixel_values=torch.stack(images), labels=labels).loss
        else:
            loss = sum(model(images, targets).values())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.state_dict(), losses


def by_pycocotools(results):
    truth = COCO("coco/annotations/instances_val2017.json")
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {f"val/{name}": value for name, value in zip(METRICS, evaluation.stats, strict=False) if value >= 0}


@pytest.mark.usually("faster_rcnn")
@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet", "fcos", "ssd", "detr", "conditional_detr", "yolos"])
def test_a_detector_equals_a_plain_loop_across_a_resume(kind):
    cli(*job(kind, *engine_flags("fsdp2"), "trainer.max_steps=2"))
    resume("run", *engine_flags("fairscale"), "trainer.max_steps=4")
    weights, losses = plain(kind, 4)
    assert [loss for _, loss in logged("run", "train/loss")] == pytest.approx(losses, rel=1e-4)
    assert_close(stored("run")["model"], {name: weights[name] for name in stored("run")["model"]}, 2e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["fsdp2", "fairscale"])
@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet", "detr"])
def test_a_detector_trains_in_fp16_across_a_resume(kind, engine):
    cli(*job(kind, *engine_flags(engine), "precision=fp16", "precision.init_scale=64", "trainer.max_steps=2"))
    resume("run", "trainer.max_steps=4")
    assert [loss for _, loss in logged("run", "train/loss")] == pytest.approx(plain(kind, 4)[1], rel=0.05)


def test_the_map_and_the_results_file_are_those_of_pycocotools_on_any_rank_count():
    learning = ["optimizer=adamw", "optimizer.lr=0.003", "trainer.max_steps=100", "trainer.shuffle=true"]
    cli(*(it for it in job("fcos") if not it.startswith("optimizer")), *learning)
    cli(
        "predict",
        "checkpoint=run",
        "input=coco/annotations/instances_val2017.json",
        "predictions=found.json",
        "launch.nproc=3",
    )
    expected = by_pycocotools("found.json")
    assert expected["val/map_50"] > 0.3
    assert summary("run")["metrics"] == pytest.approx(expected | {"val/samples": 9}, abs=1e-9)
    assert {"train/inputs", "val/predictions"} <= set(events("run").Tags()["images"])
    by_class = [logged("run", f"val_by_class/ap/{name}")[-1][1] for name in shapes.NAMES.values()]
    assert sum(by_class) / 3 == pytest.approx(expected["val/map"])

    cli("eval", "checkpoint=run", "launch.nproc=1", "predictions=again.json", "hydra.run.dir=eval")
    assert summary("eval")["metrics"] == pytest.approx(summary("run")["metrics"], abs=1e-9)
    assert by_pycocotools("again.json") == pytest.approx(expected)
    cli("predict", "checkpoint=run", "input=coco/val2017", "predictions=folder.json", "launch.nproc=1")
    assert by_pycocotools("folder.json") == pytest.approx(expected)


@pytest.mark.exhaustive
def test_micro_batches_are_exact_or_refused():
    assert "task.depends_on_split=true" in refused(
        *job("faster_rcnn", "trainer.micro_batch_size=2", "hydra.run.dir=no")
    )
    cli(*job("retinanet", "trainer.micro_batch_size=2", "trainer.max_steps=2"))
    assert [loss for _, loss in logged("run", "train/loss")] == pytest.approx(plain("retinanet", 2)[1], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large"])
def test_torchvisions_detectors_by_name(name):
    flags = ["task=detection", "data=coco", f"data.path={shapes.write_coco()}", "data.train_size=64", "launch.nproc=2"]
    flags += ["model=torchvision_detector", f"model.name={name}", "trainer.batch_size=4", "trainer.max_steps=1"]
    cli("train", *flags, "data.val_fraction=0.3", "hydra.run.dir=run")
    assert summary("run")["best"]["metric"] == "val/map"


AUGMENTATIONS = {
    "none": {},
    "flips": {"augment": {"hflip": 0.5, "vflip": 0.5}},
    "crop": {"augment": "crop"},
    "shift": {"augment": "shift"},
    "squashed": {"augment": "flip", "squash": True},
    "own": {"transform": [v2.RandomZoomOut(p=1), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()]},
}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_boxes_follow_the_augmentation(name):
    torch.manual_seed(0)
    data = coco(shapes.write_coco(count=15), "train", val_path="unread", size=128, **AUGMENTATIONS[name])
    boxes = 0
    for image, target in data:
        assert image.shape == (3, 128, 128)
        for box, label in zip(target["boxes"], target["labels"], strict=True):
            left, top, right, bottom = box.round().int().tolist()
            is_inside = image[label - 1] > 0.55
            if min(right - left, bottom - top) > 12:
                assert is_inside[top + 3 : bottom - 3, left + 3 : right - 3].all()
                assert not is_inside[bottom + 3 : bottom + 5, left + 3 : right - 3].any()
                boxes += 1
    assert boxes >= 8


def test_crowds_count_only_in_validation_and_empty_images_stay():
    path = shapes.write_coco()
    annotations = json.loads(Path(path).read_text())["annotations"]
    training, validation = (coco(path, split, val_path=path) for split in ("train", "val"))
    assert len(training) == 12 and training[4][1]["boxes"].shape == (0, 4)
    assert sum(len(target["boxes"]) for _, target in training) == sum(not it["iscrowd"] for it in annotations)
    assert sum(len(target["true_boxes"]) for _, target in validation) == len(annotations)


def changed(key, place, **values):
    path = Path(shapes.write_coco())
    content = json.loads(path.read_text())
    content[key][place] |= values
    path.write_text(json.dumps(content))
    return str(path)


@pytest.mark.parametrize(
    ("key", "values", "words"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, "annotation 3 has the bbox"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "annotation 3 has the bbox"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "annotation 3 has the bbox"),
        ("annotations", {"bbox": ["1", 2, 3, 4]}, "annotation 3 has the bbox"),
        ("annotations", {"bbox": [500, 2, 3, 4]}, "annotation 3 .* outside its image"),
        ("annotations", {"category_id": 4}, "annotation 3 has the category_id 4"),
        ("annotations", {"image_id": [1]}, "annotation 3 has the image_id"),
        ("annotations", {"iscrowd": 2}, "annotation 3 .* iscrowd 2"),
        ("annotations", {"id": 1}, "two entries .* the id 1"),
        ("images", {"file_name": "absent.png"}, "image 998 is absent.png"),
        ("images", {"width": "wide"}, "image 998 has the width"),
        ("images", {"width": 99}, "image 998 is annotated as"),
        ("categories", {"id": None}, "entry 3 .* has no id"),
    ],
)
def test_a_malformed_annotation_is_refused_with_its_file_and_id(key, values, words):
    with pytest.raises(Refusal, match=f"instances_train2017.json: {words}"):
        list(coco(changed(key, 2, **values), "train", val_path="unread"))


@pytest.mark.parametrize("form", ["corners", "fractions"])
def test_boxes_in_another_format_stop_a_run(form):
    path = Path(shapes.write_coco())
    content = json.loads(path.read_text())
    for entry in content["annotations"]:
        left, top, width, height = entry["bbox"]
        entry["bbox"] = (
            [left, top, left + width, top + height] if form == "corners" else [it / 64 for it in entry["bbox"]]
        )
    path.write_text(json.dumps(content))
    (note,) = coco(str(path), "train", val_path="unread").notes
    assert isinstance(note, BlockingNote) and form in str(note)


def test_validation_categories_are_matched_by_name():
    path = Path(shapes.write_coco(split="val"))
    expected = [target["labels"].tolist() for _, target in coco("unread", "val", val_path=str(path))]
    content, new_ids = json.loads(path.read_text()), {3: 2, 7: 1, 20: 0}
    for entry in content["categories"]:
        entry["id"] = new_ids[entry["id"]]
    for entry in content["annotations"]:
        entry["category_id"] = new_ids[entry["category_id"]]
    path.write_text("\ufeff" + json.dumps(content, indent=1), newline="\r\n")
    data = coco("unread", "val", val_path=str(path), classes=list(shapes.NAMES.values()))
    assert [target["labels"].tolist() for _, target in data] == expected


def test_a_photo_is_turned_upright_before_its_boxes_apply():
    path = shapes.write_coco(count=1)
    expected, exif = coco(path, "train", val_path="unread")[0][0], Image.Exif()
    exif[0x0112] = 6
    shapes.scene(0)[0].rotate(90, expand=True).save("coco/train2017/1000.png", exif=exif)
    assert torch.equal(coco(path, "train", val_path="unread")[0][0], expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {})
            for name in torchvision.models.list_models(torchvision.models.detection, exclude=["mask*", "key*"])
        ),
        *(("fcos_resnet50_fpn", {"trainable_backbone_layers": count}) for count in (0, 4, 5)),
    ],
)
def test_a_pretrained_detector_is_frozen_where_torchvisions_own_is(name, options, monkeypatch):
    def structure(model):
        layers = [(path, type(module), getattr(module, "eps", None)) for path, module in model.named_modules()]
        return layers, [(path, parameter.requires_grad) for path, parameter in model.named_parameters()]

    with torch.device("meta"):
        ours = detector(name, 91, 320, "DEFAULT", **options)
        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: ours.state_dict())
        theirs = torchvision.models.get_model(name, weights="DEFAULT", **options)
    assert structure(ours) == structure(theirs)


def test_held_out_images_with_no_object_stop_the_run_before_it_trains():
    path = Path(shapes.write_coco())
    held_out = coco(str(path), "val", size=32)
    ids = {held_out[index][1]["image_id"] for index in range(len(held_out))}
    content = json.loads(path.read_text())
    content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] not in ids]
    path.write_text(json.dumps(content))
    notes = coco(str(path), "val", size=32).notes
    assert any(isinstance(note, BlockingNote) and "has an object" in note for note in notes)
