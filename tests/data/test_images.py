import copy
import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2

from harness import Refusal
from harness.checkpoint import migrate
from harness.config import images, targets
from harness.config.augment import PRESETS
from harness.config.schema import Config
from harness.data import published
from harness.data.formats import image_files
from harness.data.image_folder import image_folder
from harness.pretrained import conventions
from tests.running import cli, logged, refused, summary

COLOURS = {"=blue": (20, 20, 220), "grün": (20, 220, 20), "red": (220, 20, 20)}
IMAGES = ["train", "model=cnn_small", "data=image_folder", "data.root=pets", "data.train_size=8", "launch.nproc=2"]
IMAGES += ["trainer.batch_size=6", "trainer.max_steps=4", "hydra.run.dir=run"]


def make(folder, names=COLOURS, count=4):
    for name in names:
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (10 + index, 12), COLOURS.get(name, "white")).save(Path(folder, name, f"{index}.PNG"))


def read(root, split, **options):
    return image_folder(root, split, 8, [0, 0, 0], [1, 1, 1], **options)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("cmyk.jpg", Image.new("RGB", (8, 8), (200, 50, 0)).convert("CMYK"), (200, 50, 0)),
        ("palette.gif", Image.new("RGB", (8, 8), (204, 51, 0)).convert("P"), (204, 51, 0)),
        ("alpha.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("grey-alpha.png", Image.new("LA", (8, 8), (90, 255)), (90, 90, 90)),
        ("deep.png", Image.fromarray(np.full((8, 8), 257 * 100, np.uint16)), (100, 100, 100)),
        ("float.tiff", Image.fromarray(np.full((8, 8), 0.4, np.float32)), (102, 102, 102)),
        ("bits.bmp", Image.new("1", (8, 8), 1), (255, 255, 255)),
        ("lossy.webp", Image.new("RGB", (8, 8), (200, 50, 0)), (200, 50, 0)),
    ],
)
def test_any_mode_becomes_rgb(name, image, expected):
    image.save(name)
    assert image_files.is_image(name) and image_files.decode(name, 8).getpixel((4, 4)) == pytest.approx(expected, abs=3)


def test_exif_rotation_is_undone():
    upright = Image.new("RGB", (16, 32))
    upright.paste("white", (0, 0, 16, 8))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save("photo.JPG", exif=exif)
    assert np.abs(np.asarray(image_files.decode("photo.JPG", 64), int) - np.asarray(upright)).max() < 8


def test_too_many_pixels_are_refused_from_the_header():
    Path("huge.pgm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(Refusal, match="huge.pgm.*20000 x 20000"):
        image_files.decode("huge.pgm", 8)


def test_one_class_map_for_all_splits_whatever_lies_around():
    make("pets/Train", [*COLOURS, ".ipynb_checkpoints", "__MACOSX"])
    make("pets/VALID", ["red"])
    make("pets/VALID", ["grün"])  # as macOS spells it
    Path("pets/Train/empty").mkdir()
    for clutter in (".DS_Store", "._0.PNG", "Thumbs.db", "notes.txt"):
        Path("pets/Train/red", clutter).write_text("x")
    options = ["data.val_size=12", "data.augment=flip", "trainer.max_steps=30", "optimizer.lr=0.01"]
    output = cli(*IMAGES, *options)
    assert summary("run")["classes"] == list(COLOURS) and "notes.txt" in output and "empty" in output
    assert (summary("run")["metrics"]["val/accuracy"], summary("run")["metrics"]["val/samples"]) == (1, 8)

    make("other", ["=blue", "red"], 3)
    shutil.rmtree("pets")
    cli("eval", "checkpoint=run", "data.root=other", "predictions=out.csv", "hydra.run.dir=eval", "launch.nproc=3")
    with open("out.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["index"], row["prediction"]) for row in rows] == list(
        zip("012345", ["'=blue"] * 3 + ["red"] * 3, strict=True)
    )
    assert rows[4]["sample"].endswith("other/red/1.PNG")
    assert summary("eval")["per_class"]["red"] == {"precision": 1, "recall": 1, "f1": 1, "support": 3}


def torchvision_folder(root):
    return datasets.ImageFolder(root, transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]))


def test_a_users_own_dataset_is_mapped_by_class_name():
    make("train")
    make("val", ["red"])
    data = [f"+data.{split}={{_target_:{__name__}.torchvision_folder,root:{split}}}" for split in ("train", "val")]
    cli("train", "model=cnn_small", *data, "trainer.batch_size=6", "trainer.max_steps=30", "hydra.run.dir=run")
    assert summary("run")["metrics"]["val/accuracy"] == 1


def test_one_folder_is_split_by_class_if_that_is_asked_for():
    make("pets", [*COLOURS, "train"], count=10)
    train, val = (read("pets", split, val_fraction=0.2, split_by="position") for split in ("train", "val"))
    assert sorted(val.targets) == [0, 0, 1, 1, 2, 2, 3, 3] and len({*train.paths, *val.paths}) == 40
    assert (
        val.paths
        == read("pets", "val", val_fraction=0.2, split_by="position").paths
        != read("pets", "val", val_fraction=0.2, split_by="position", split_seed=1).paths
    )


@pytest.mark.usually("1")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named_or_skipped(workers):
    make("pets/train")
    make("pets/val")
    Path("pets/train/red/2.PNG").write_bytes(Path("pets/train/red/2.PNG").read_bytes()[:50])
    assert "pets/train/red/2.PNG" in refused(*IMAGES, f"loader.workers={workers}")
    assert "skipped 1 damaged train image" in cli(*IMAGES, "data.skip_damaged=true", "resume=auto")


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.root=nowhere", "no such folder"),
        ("data.root=pets/train/red", "no class folder"),
        ("data.root=odd", "training data lacks: mauve"),
        ("trainer.batch_size=13", "12 samples, fewer than one batch"),
        ("model.num_classes=2", "label 2, but the model's head has 2"),
        ("data.augment=flop", "Did you mean flip"),
    ],
)
def test_early_refusal(override, cause):
    for folder, names in (
        ("pets/train", COLOURS),
        ("pets/val", COLOURS),
        ("odd/train", COLOURS),
        ("odd/val", ["mauve"]),
    ):
        make(folder, names)
    assert cause in refused(*IMAGES, override)
    assert not Path("run/metrics.jsonl").exists() or not logged("run", "train/loss")


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_give_the_training_size(preset):
    make("pets")
    assert read("pets", "train", augment=preset)[0][0].shape == (3, 8, 8)


@pytest.mark.usually("mixup")
@pytest.mark.parametrize("option", ["mixup", "cutmix"])
def test_mixed_labels_are_the_shares_of_the_picture(option):
    make("pets")
    torch.manual_seed(0)
    samples = [read("pets", "train", **{option: 1.0})[index] for index in range(9)]
    assert any(0.05 < label.max() < 0.95 for _, label in samples)
    for image, label in samples:
        torch.testing.assert_close(image.mean((1, 2)) * 255, label @ torch.tensor(list(COLOURS.values())).float())
    cli(*IMAGES, f"data.{option}=1", "task.label_smoothing=0.1")


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_random_crops_are_torchvisions_within_rounding_and_exactly_so_in_a_run_of_the_first_release(interpolation):
    noise = torch.randint(60, 196, (60, 80, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    make("pets/train"), (photo := Image.fromarray(noise.numpy())).save("pets/train/=blue/0.PNG"), make("pets/val")
    steps = [v2.RandomResizedCrop(32, (0.35, 1), interpolation=v2.InterpolationMode(interpolation))]
    steps += [v2.RandomHorizontalFlip(), v2.PILToTensor()]
    spec = {"_target_": images.TARGET, "root": "pets", "split": "train", "size": 32, "mean": [0] * 3, "std": [1] * 3}
    config = Config(data={"train": spec | {"augment": "crop", "interpolation": interpolation}})

    def levels_off(stored):
        dataset, worst = targets.factory(conventions.with_model_defaults(config, stored).data["train"])(), 0
        for seed in range(8):
            torch.manual_seed(seed)
            expected = v2.Compose(steps)(photo)
            torch.manual_seed(seed)
            worst = max(worst, (dataset[0][0] * 255 - expected).abs().max().round())
        return worst

    assert (
        0 < levels_off(None) <= 2 and levels_off(migrate.upgrade({"config": {"data": copy.deepcopy(config.data)}})) == 0
    )


def write_idx(folder, count=32):
    import gzip

    Path(folder).mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (count, 28, 28), np.uint8)
    for stem, pack, ending in (("train", bytes, ""), ("t10k", gzip.compress, ".gz")):
        for kind, array in (("images-idx3", pixels), ("labels-idx1", np.arange(count, dtype=np.uint8) % 10)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(folder, f"{stem}-{kind}-ubyte{ending}").write_bytes(pack(header + array.tobytes()))
    return pixels


def test_idx_files_gzipped_or_not():
    pixels = write_idx("idx")
    for split in ("train", "val"):
        image, label = published.fashion_mnist("idx", split)[13]
        assert label == 3 and np.allclose((image[0] * 0.353 + 0.286) * 255, pixels[13], atol=1e-3)
    Path("idx/train-images-idx3-ubyte").write_bytes(Path("idx/train-images-idx3-ubyte").read_bytes()[:-1])
    with pytest.raises(Refusal, match="train-images-idx3-ubyte is not a whole idx file"):
        published.fashion_mnist("idx", "train")


def test_held_out_training_images_take_the_place_of_the_test_images():
    write_idx("idx")
    whole, test = (published.fashion_mnist("idx", split) for split in ("train", "val"))
    train, val, still_test = (published.fashion_mnist("idx", split, held_out=5) for split in ("train", "val", "test"))
    assert (len(val), still_test.targets) == (5, test.targets)
    assert torch.equal(torch.stack([image for image, _ in [*train, *val]]), torch.stack([image for image, _ in whole]))
    with pytest.raises(Refusal, match="below 32"):
        published.fashion_mnist("idx", "train", held_out=32)
