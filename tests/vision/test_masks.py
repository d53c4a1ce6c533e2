"""`data=mask_folder`: masks as users save them, and `task=segmentation` on them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness import Refusal
from harness.data.mask_folder import mask_folder
from tests.reporting.test_tensorboard import events
from tests.running import cli, engine_flags, logged, resume, stored, summary
from tests.vision import shapes

COLOURS = {"background": [0, 0, 0], "red": [255, 0, 0], "green": [0, 255, 0], "blue": [0, 0, 255], "ignore": [224] * 3}


def masks_in(root, **options):
    """Every sample's mask, from both splits, in the order of the files' names."""
    splits = [mask_folder(root, split, size=32, val_fraction=0.25, **options) for split in ("train", "val")]
    named = {Path(data.sample_name(index)).stem: data[index][1] for data in splits for index in range(len(data))}
    return torch.stack([named[name] for name in sorted(named)])


def expected_masks():
    resized = [Image.fromarray(shapes.mask_of(seed)).resize((32, 32), Image.Resampling.NEAREST) for seed in range(12)]
    masks = torch.from_numpy(np.stack(resized)).long()
    return masks.masked_fill(masks == 255, -100)


@pytest.mark.parametrize(("mode", "classes"), [("P", None), ("L", None), ("RGB", COLOURS), ("P", COLOURS)])
def test_palette_grey_and_colour_masks_give_the_same_labels(mode, classes):
    assert torch.equal(masks_in(shapes.write_masks(mode=mode), class_values=classes), expected_masks())


@pytest.mark.parametrize(
    "folders",
    [("train/images", "train/masks"), ("images/training", "annotations/training"), ("JPEGImages", "SegmentationClass")],
)
def test_the_usual_layouts(folders):
    assert torch.equal(masks_in(shapes.write_masks(images=folders[0], masks=folders[1])), expected_masks())


def test_two_classes_cannot_have_one_colour():
    with pytest.raises(Refusal, match="to both red and rust"):
        masks_in(shapes.write_masks(mode="RGB"), class_values=COLOURS | {"rust": COLOURS["red"]})


def test_black_and_white_masks_have_two_classes():
    root = shapes.write_masks()
    for seed in range(12):
        Image.fromarray(shapes.mask_of(seed) % 255 > 0).save(f"masks/masks/{seed:02}.png")
    assert torch.equal(masks_in(root), (expected_masks() > 0).long())


@pytest.mark.parametrize("augment", ["crop", "shift", {"vflip": 0.5}])
def test_masks_follow_the_augmentation(augment):
    torch.manual_seed(0)
    for image, mask in mask_folder(shapes.write_masks(), "train", size=96, augment=augment, mean=[0] * 3, std=[1] * 3):
        seen = torch.where(image.amax(0) > 0.55, image.argmax(0) + 1, 0)
        assert (seen == mask)[mask >= 0].float().mean() > 0.97


def other_palette(path):
    mask = Image.open(path)
    mask.putpalette(bytes(range(9, 255)) * 3)
    mask.save(path)


DAMAGE = {
    "no mask in": Path.unlink,
    "JPEG's compression": lambda path: Image.open(path).convert("L").save(path, "JPEG"),
    "different palettes": other_palette,
    "has the colour": lambda path: Image.open(path).convert("RGB").save(path),
    "pixels, but": lambda path: Image.open(path).resize((5, 5)).save(path),
    "cannot use the mask": lambda path: path.write_bytes(path.read_bytes()[:-40]),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_an_unclear_mask_is_refused_by_name(words):
    root = shapes.write_masks()
    DAMAGE[words](Path("masks/masks/02.png"))
    with pytest.raises(Refusal, match=words) as caught:
        masks_in(root)
    assert "02.png" in str(caught.value)


@pytest.mark.usually("fairscale-fp32")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("engine", ["fsdp2", "fairscale"])
def test_segmentation_from_folders_across_a_resume(engine, precision):
    flags = ["task=segmentation", "data=mask_folder", f"data.root={shapes.write_masks()}", "data.train_size=48"]
    flags += ["data.classes=[background,red,green,blue]", "data.val_fraction=0.25", "data.augment=flip"]
    flags += ["model._target_=tests.vision.shapes.Segmenter", "+model.num_classes=auto", "optimizer.lr=0.05"]
    flags += [*engine_flags(engine), f"precision={precision}", "launch.nproc=2", "launch.threads=1", "loader.workers=0"]
    cli("train", *flags, "trainer.batch_size=4", "trainer.max_steps=15", "trainer.val_every=15", "hydra.run.dir=run")
    resume("run", "trainer.max_steps=30")
    model = shapes.Segmenter(4)
    model.load_state_dict(stored("run")["model"])
    images, masks = torch.utils.data.default_collate(list(mask_folder("masks", "val", size=48, val_fraction=0.25)))
    found, truth = model(images).argmax(1)[masks >= 0] == 0, masks[masks >= 0] == 0
    iou = float((found & truth).sum() / (found | truth).sum())
    assert logged("run", "val_by_class/iou/background")[-1][1] == pytest.approx(
        iou, abs=1e-6 if precision == "fp32" else 0.01
    )
    assert iou > 0.85 and summary("run")["step"] == 30
    assert {"train/inputs", "val/predictions"} <= set(events("run").Tags()["images"])
    cli("predict", "checkpoint=run", "input=masks/images", "predictions=masks.pt")
    assert len(torch.load("masks.pt")["mask"]) == 12
