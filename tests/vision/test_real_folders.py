"""Images, masks and annotations as other tools lay them out, and models as other libraries publish them."""

from pathlib import Path

from PIL import Image

from harness.data.image_folder import image_folder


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
