"""Images, masks and annotations as other tools lay them out, and models as other libraries publish them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness import Trainer
from harness.data.image_folder import image_folder
from harness.training.trainer import components_of
from tests.running import on_ranks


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
