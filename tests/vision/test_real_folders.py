"""Images, masks and annotations as other tools lay them out, and models as other libraries publish them."""

import json
import re
import shutil
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
import torchvision
import transformers
from harness.models import torchvision_zoo
from PIL import Image
from torchvision.transforms import v2

from harness import Refusal, Trainer
from harness.data import unlabelled
from harness.data.coco import coco
from harness.data.image_folder import image_folder
from harness.data.mask_folder import mask_folder
from harness.errors import BlockingNote
from harness.export import hf_assets
from harness.pretrained import published_images
from harness.tasks.segmentation import Segmentation
from harness.training.trainer import components_of
from tests.running import cli, on_ranks, refused, summary
from tests.vision import shapes
from tests.vision.test_detection import job
from tests.vision.test_masks import expected_masks, masks_in


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def names_in(data):
    return sorted(Path(data.sample_name(index)).stem for index in range(len(data)))


def test_a_users_transform_gets_a_jpeg_at_its_full_size():
    save("photos/cat/0.jpg", Image.new("RGB", (1024, 1024)))
    sizes = []
    data = image_folder(
        "photos", "val", 16, val_fraction=1, val_transform=lambda image: sizes.append(image.size) or image
    )
    assert data[0][0].shape == (3, 16, 16) and sizes[-1] == (1024, 1024)


def test_a_test_set_of_16_bit_images_takes_its_white_from_the_training_images():
    for path, level in {"deep/train/a/0": 3000, "deep/train/a/1": 2500, "other/a/0": 819}.items():
        save(f"{path}.png", Image.fromarray(np.full((8, 8), level, np.uint16)))

    def run():
        images = {"_target_": "harness.data.image_folder.image_folder", "pixel_range": None, "size": 8}
        images |= {"mean": [0] * 3, "std": [1] * 3}
        train = images | {"root": "deep", "split": "train", "val_fraction": 0.01}
        data = {"train": train, "test": images | {"root": "other", "split": "val", "val_fraction": 1}}
        trainer = Trainer(lambda: torch.nn.Linear(8, 2), data=data, trainer={"batch_size": 1})
        return components_of(trainer).sets.test.dataset[0][0].mean().item()

    assert on_ranks(1, run)[0] == pytest.approx(819 / 4095, abs=0.005)


def exported_as_by_cvat(split):
    """Write a split with its images beside its annotations. All splits' images have the same names."""
    source = Path(shapes.write_coco("source", split, 6))
    shutil.copytree(f"source/{split}2017", f"{split}/images")
    return shutil.copy(source, f"{split}/boxes.json")


def test_validation_images_that_are_in_two_places_are_refused():
    train, val = map(exported_as_by_cvat, ("train", "val"))
    with pytest.raises(Refusal, match="Set data.val_root"):
        coco(train, "val", root="train/images", val_path=val)


def test_new_annotations_are_scored_on_their_own_images_and_keep_their_ids():
    train, val, test = map(exported_as_by_cvat, ("train", "val", "test"))
    files = [f"data.path={train}", f"data.val_path={val}", "data.root=train/images", "data.val_root=val/images"]
    cli(*job("retinanet", *files, "trainer.max_steps=1", "launch.nproc=1"))
    Path("test/images/1000.png").write_bytes(b"This file shows which folder is read.")
    for key in ("path", "val_path"):
        assert "test/images" in refused("eval", "checkpoint=run", f"data.{key}={test}", "data.root=null")
    assert "test/images" in refused("eval", "checkpoint=run", f"data.path={test}")
    Path("apart").mkdir()  # These annotations have no images beside them, and so are for the run's.
    cli("eval", "checkpoint=run", f"data.path={shutil.copy(val, 'apart')}", "hydra.run.dir=eval")
    assert summary("eval")["metrics"]["val/map"] == summary("run")["metrics"]["val/map"]

    content = json.loads(Path(val).read_text()) | {"annotations": [], "categories": [{"id": 3, "name": "green"}]}
    Path("val/other.json").write_text(json.dumps(content))
    for name in ("found.json", "found.jsonl"):
        cli("predict", "checkpoint=run", "input=val/other.json", f"predictions={name}")
    names = [name for line in Path("found.jsonl").read_text().splitlines() for name in json.loads(line)["prediction"]]
    ids = [box["category_id"] for box in json.loads(Path("found.json").read_text())]
    assert "red" in names and ids == [{"red": "red", "green": 3, "blue": 20}[name] for name in names]


def test_boxes_that_a_transform_converts_are_corners_again():
    path = shapes.write_coco()
    plain, converted = (coco(path, "train", transform=it) for it in (None, v2.ConvertBoundingBoxFormat("CXCYWH")))
    torch.testing.assert_close(converted[0][1]["boxes"], plain[0][1]["boxes"])


def test_the_splits_of_coco_stuff():
    shapes.write_masks(count=5, images="images/train2017", masks="annotations/train2017")
    root = shapes.write_masks(count=3, images="images/val2017", masks="annotations/val2017")
    assert [len(mask_folder(root, split)) for split in ("train", "val")] == [5, 3]


def test_the_splits_of_voc():
    root = shapes.write_masks(count=4, images="JPEGImages", masks="SegmentationClass")
    lists = Path(root, "ImageSets/Segmentation")
    lists.mkdir(parents=True), Path(root, "Annotations").mkdir()
    (lists / "train.txt").write_text("00\r\n03\r\n"), (lists / "val.txt").write_text("01\n")
    assert [names_in(mask_folder(root, split)) for split in ("train", "val")] == [["00", "03"], ["01"]]
    (lists / "val.txt").write_text("01\n99\n")
    with pytest.raises(Refusal, match="has 2 names, and 1 of them"):
        mask_folder(root, "val")


def test_a_held_out_folder_among_the_training_images_is_refused():
    for path in ("cat/0", "cat/1", "test/cat/0"):
        save(f"photos/{path}.png", Image.new("RGB", (8, 8)))
    with pytest.raises(Refusal, match="test would be trained on as a class"):
        image_folder("photos", "train")
    with pytest.raises(Refusal, match="dev would be trained on"):
        mask_folder(shapes.write_masks(images="images/dev", masks="masks/dev"), "train")


def test_masks_that_are_painted_on_a_transparent_canvas():
    root = shapes.write_masks()
    for seed in range(12):
        canvas = np.full((*shapes.mask_of(seed).shape, 4), 200, np.uint8)
        canvas[..., 3] = 255 * (shapes.mask_of(seed) % 255 > 0)
        save(f"masks/masks/{seed:02}.png", Image.fromarray(canvas))
    assert torch.equal(masks_in(root), (expected_masks() > 0).long())


def test_masks_whose_values_are_unclear_stop_the_run():
    root = shapes.write_masks(count=4)
    for seed in range(4):
        save(f"masks/masks/{seed:02}.png", Image.new("L", shapes.scene(seed)[0].size))
    assert any(isinstance(note, BlockingNote) for note in mask_folder(root, "train", ["road", "car"]).notes)
    white = Image.new("P", shapes.scene(0)[0].size, 1)
    white.putpalette([0] * 3 + [255] * 3)
    save("masks/masks/00.png", white), save("masks/masks/01.png", Image.new("L", shapes.scene(1)[0].size, 255))
    with pytest.raises(Refusal, match="index 1 in .*00.png, and the grey level 255 in .*01.png"):
        mask_folder(root, "train")


def test_the_class_255_is_not_ignored_unasked():
    model, batch = torch.nn.Conv2d(3, 300, 1), (torch.ones(1, 3, 2, 2), torch.tensor([[[255, 3], [299, 0]]]))
    with pytest.raises(Refusal, match="task.ignore_index=null"):
        Segmentation().loss(model, batch)
    assert Segmentation(ignore_index=None).evaluate(model, batch)["support"][255] == 1


def test_a_detector_sees_images_at_the_datas_size():
    for image_size, side in ((None, 128), (64, 64)):
        model = torchvision_zoo.detector("fasterrcnn_mobilenet_v3_large_320_fpn", 3, image_size).eval()
        assert model.transform([torch.rand(3, 128, 128)])[0].tensors.shape[-1] == side


@pytest.mark.exhaustive
def test_densenets_published_names_are_understood(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    state = {key: value for key, value in torchvision.models.densenet121().state_dict().items() if "batches" not in key}
    file = Path("torch/hub/checkpoints", torchvision.models.DenseNet121_Weights.DEFAULT.url.rpartition("/")[2])
    file.parent.mkdir(parents=True)
    torch.save({re.sub(r"(layer\d+\.(norm|conv))(\d)", r"\1.\3", key): value for key, value in state.items()}, file)
    spec = {"_target_": "harness.models.torchvision_zoo.build", "name": "densenet121", "weights": "DEFAULT"}
    loaded = on_ranks(1, lambda: Trainer(spec | {"num_classes": 2}).state_dict())[0]
    theirs = torchvision.models.densenet121(weights="DEFAULT").features.state_dict(prefix="features.")
    torch.testing.assert_close({key: loaded[key] for key in theirs}, dict(theirs))


def test_a_vision_transformer_has_the_size_of_its_published_weights():
    with torch.device("meta"):
        assert torchvision_zoo.build("vit_b_16", 2, "IMAGENET1K_SWAG_E2E_V1").image_size == 384


@pytest.mark.parametrize("is_annotated", [False, True])
def test_an_exported_processor_neither_swaps_channels_nor_crops_a_segmenters_input(is_annotated):
    transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=32).save_pretrained("source")
    image = published_images.of_transformers("source") | ({"size": 16, "is_annotated": True} if is_annotated else {})
    manifest = {"published": {"source": "source"}, "preparation": {"image": image}}
    Path("out").mkdir()
    remarks = hf_assets.write(manifest, Path("out"))
    pixels = transformers.AutoImageProcessor.from_pretrained("out")(Image.new("RGB", (90, 40), "red")).pixel_values[0]
    red = torch.tensor([1.0, 0, 0]).view(3, 1, 1).expand(3, image["size"], image["size"])
    torch.testing.assert_close(torch.as_tensor(pixels), red)
    assert any("padded its images" in remark for remark in remarks) == is_annotated


def test_an_archive_beside_the_images_does_not_replace_them_as_the_input():
    for name in "abc":
        save(f"input/{name}.png", Image.new("RGB", (8, 8)))
    shutil.move(shutil.make_archive("old", "tar", "input", "a.png"), "input")
    spec, _ = unlabelled.spec_for("input", {"val": {"_target_": "harness.data.image_folder.image_folder", "size": 8}})
    assert names_in(hydra.utils.instantiate(spec)) == ["a", "b", "c"]


def test_an_export_with_no_image_processor_says_how_the_images_were_prepared():
    image = {"size": 16, "mean": [0.25] * 3, "std": [0.5] * 3, "squash": True, "is_annotated": True}
    (remark,) = hf_assets.write({"preparation": {"image": image}}, Path())
    assert "NO image processor" in remark and "16 pixels" in remark and "0.25" in remark
