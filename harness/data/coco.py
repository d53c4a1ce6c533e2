"""`data=coco`: images with boxes, from annotations in COCO's JSON format.

A sample is an image and a dict, as torchvision's detectors take them. The dict has these entries:

    boxes, labels: The corners of each object in the preprocessed image, and its class number, counted from 1. Objects
        that are marked as crowds are left out.
    image_id: The image's id in the annotations.
    original_size, fitted_size: The image's width and height in its file, and after resizing but before padding.
    true_boxes: All objects as they are annotated, with the columns of `CocoFile.objects`. Training samples lack this
        entry.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.data import holdout
from harness.data.annotated import AnnotatedPipeline
from harness.data.formats import coco_files, digests, image_files
from harness.data.formats.coco_files import CocoFile, CocoImage
from harness.data.formats.pixel_range import PixelRange
from harness.data.holdout import Holdout
from harness.data.image_survey import resolve_pixel_range, survey_files
from harness.data.loading.splits import require_known_classes
from harness.errors import BlockingNote, Refusal, listing
from harness.liveness import heartbeat


def collate(samples: Sequence[tuple[Tensor, dict[str, Any]]]) -> tuple[list[Tensor], list[dict[str, Any]]]:
    """Return the images and the targets of `samples` as two lists, which is the batch that `task=detection` takes."""
    return [image for image, _ in samples], [target for _, target in samples]


class CocoImages(Dataset):
    """Some of the images of a COCO annotation file, each with its target.

    Args:
        annotations: The content of the annotation file.
        source: The path of the file, for messages.
        numbers: The positions in the file of the images to use.
        folder: The folder to which the images' file names are relative.
        pipeline: Prepares an image and its boxes.
        is_training: Whether the images are for training, and so need no `true_boxes`.

    Attributes:
        pixel_range: The value that is white in images of more than 8 bits.
    """

    collate = staticmethod(collate)
    first_label = 1  # The label 0 is the background, as in torchvision.
    pixel_range: PixelRange = None

    def __init__(
        self,
        annotations: CocoFile,
        source: Path,
        numbers: Sequence[int],
        folder: Path,
        pipeline: AnnotatedPipeline,
        is_training: bool,
    ) -> None:
        self._annotations, self._source, self._numbers, self._folder = annotations, source, numbers, folder
        self._pipeline, self._is_training, self.is_random = pipeline, is_training, pipeline.is_random
        self.classes, self.notes = list(annotations.category_ids), list(annotations.notes)
        self.label_range = 1, len(self.classes)
        self.preparation: dict[str, Any] = {"image": pipeline.settings, "category_ids": annotations.category_ids}
        if pipeline.augment.sizes:
            self.set_epoch = pipeline.set_epoch

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Any]]:
        number, annotations = self._numbers[index], self._annotations
        entry = annotations.images[number]
        image = image_files.decode(str(self._folder / entry.file_name), image_files.FULL_SIZE, self.pixel_range)
        if entry.size not in (None, image.size):
            raise Refusal(
                f"{self._source}: image {entry.id!r} is annotated as {entry.size}, but {entry.file_name} has "
                f"{image.size} pixels.",
                "The boxes must be for the image as it is shown, upright by its EXIF data and at its present size.",
            )
        objects = torch.tensor(annotations.objects[annotations.bounds[number] : annotations.bounds[number + 1]])
        single = objects[objects[:, 5] == 0]
        corners = torch.cat([single[:, :2], single[:, :2] + single[:, 2:4]], 1)
        pixels, target = self._pipeline.with_boxes(image, corners, single[:, 6].long())
        fitted = self._pipeline.fitted_size(image.height, image.width)[::-1]
        target |= {"image_id": entry.id, "original_size": torch.tensor(image.size), "fitted_size": torch.tensor(fitted)}
        return pixels, target if self._is_training else target | {"true_boxes": objects}

    @property
    def fingerprint(self) -> str:
        """A hash of all objects, and of each image's name and file size."""
        annotations, digest = self._annotations, hashlib.sha256()
        digest.update(annotations.objects.tobytes() + annotations.bounds.tobytes())
        for image in annotations.images:
            heartbeat()
            digest.update(ascii((image.file_name, (self._folder / image.file_name).stat().st_size)).encode())
        return digest.hexdigest()

    def sample_name(self, index: int) -> str:
        """Return the `file_name` of the image at `index`, for the predictions file."""
        return self._annotations.images[self._numbers[index]].file_name


def coco(
    path: str,
    split: str,
    root: str | None = None,
    val_path: str | None = None,
    val_root: str | None = None,
    val_fraction: float = 0.1,
    split_seed: int = 0,
    size: int = 640,
    augment: Any = "none",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    squash: bool | None = None,
    transform: Any = None,
    val_transform: Any = None,
    pixel_range: PixelRange = None,
    classes: list[str] | None = None,
) -> CocoImages:
    """Return one split of a dataset in COCO's format.

    `size`, `augment`, `mean`, `std`, `squash`, `transform` and `val_transform` go to the `AnnotatedPipeline`. By
    default the pixels lie between 0 and 1, since torchvision's detectors normalise them themselves.

    Args:
        path: The annotations of the training images.
        split: "train" or "val".
        root: The folder of the images. By default it is looked for beside the annotations.
        val_path: The annotations of the validation images. If this is None, `val_fraction` of the images is held out.
        val_root: The folder of the validation images, if `root` does not have them.
        split_seed: Seeds which images are held out.
        pixel_range: The value that is white in images of more than 8 bits. None infers it.
        classes: The training data's class names. The file's categories are matched to them by name, and renumbered.

    Raises:
        Refusal: The annotations are malformed, or an image is missing.
    """
    holdout.require_split(split, "COCO annotations have")
    is_training = split == "train"
    transforms = {"transform": transform, "val_transform": val_transform, "is_training": is_training}
    pipeline = _pipeline(size, augment, mean, std, squash, **transforms)
    source = Path(path if is_training else val_path or path)
    annotations = _with_classes(coco_files.read(source), classes, source)
    if not len(annotations.objects):
        raise Refusal(f"{source} has no annotations.", "To run a model on such images, use harness predict.")
    folder = _folder_of_images(annotations, source, None if is_training else val_root, root)
    paths = [str(folder / image.file_name) for image in annotations.images]
    if (val_path or val_fraction == 1) and root and not (is_training or val_root):
        # Tools such as CVAT number each split's frames from 0, so `root` may hold training images of the same names.
        beside = _first_with_image(annotations, source, [source.parent])
        if beside and not os.path.samefile(beside, folder):
            cause = f"both {folder} and {beside} have {annotations.images[0].file_name[:200]} of {source}."
            raise Refusal(cause, "Set data.val_root to the folder of the validation images.")
    notes: list[str] = []
    numbers = np.arange(len(paths))
    if val_path is None:
        file_digests = digests.of_files(paths, os.path.abspath(source))
        is_held_out = next(Holdout(val_fraction, split_seed).masks(lambda: holdout.of_one_class([file_digests]), notes))
        numbers = numbers[is_held_out != is_training]
        notes.append(f"no data.val_path: {int(is_held_out.sum())} images of {source} are held out")
    if not is_training and not np.diff(annotations.bounds)[numbers].any():
        cure = "Raise data.val_fraction, or set data.val_path."
        notes.append(BlockingNote(f"none of the {len(numbers)} validation image(s) has an object to find.", cure))
    dataset = CocoImages(annotations, source, numbers.tolist(), folder, pipeline, is_training)
    dataset.pixel_range = resolve_pixel_range(pixel_range, lambda: survey_files(paths), None, notes)
    dataset.preparation |= {"pixel_range": dataset.pixel_range} if dataset.pixel_range else {}
    dataset.notes += notes
    return dataset


def unlabelled(
    path: str, pixel_range: PixelRange = None, root: str | None = None, val_root: str | None = None, **preparing: Any
) -> CocoImages:
    """Return the images for `harness predict`. `path` is an annotation file, an image, or a folder of images.

    Without an annotation file, an image's id is its file name without the suffix. If all these names are numbers, the
    ids are integers. `pixel_range`, `root` and `val_root` have the values that the training run passed to `coco`.
    `preparing` has that run's image settings, such as `size` and `mean`.

    Refuses a path that has no image.
    """
    source = Path(path)
    if source.suffix.lower() == ".json":
        annotations = coco_files.read(source)
        folder = _folder_of_images(annotations, source, val_root, root, are_hints=True)
    else:
        folder = source if source.is_dir() else source.parent
        files = image_files.partition(image_files.files_at(path))[0]
        if not files:
            raise Refusal(f"{path} holds no image that can be read.")
        names = [Path(file).relative_to(folder) for file in files]
        ids: list[Any] = [name.with_suffix("").as_posix() for name in names]
        ids = list(map(int, ids)) if all(map(str.isdecimal, ids)) else ids
        ids = ids if len(set(ids)) == len(ids) else [name.as_posix() for name in names]
        images = [CocoImage(image_id, name.as_posix(), None) for image_id, name in zip(ids, names, strict=True)]
        annotations = CocoFile(images, {}, np.zeros((0, 7)), np.zeros(len(images) + 1, int), [])
    dataset = CocoImages(annotations, source, range(len(annotations.images)), folder, _pipeline(**preparing), False)
    dataset.pixel_range = pixel_range
    return dataset


def _pipeline(
    size: int = 640, augment: Any = "none", mean: Any = None, std: Any = None, squash: Any = None, **others: Any
) -> AnnotatedPipeline:
    """Return an `AnnotatedPipeline` that by default pads the image, and leaves the pixels between 0 and 1."""
    return AnnotatedPipeline(size, augment, mean or [0.0] * 3, std or [1.0] * 3, bool(squash), **others)


def _with_classes(annotations: CocoFile, classes: list[str] | None, source: Path) -> CocoFile:
    """Return the `annotations` with their labels renumbered to follow `classes`, unless `classes` is None."""
    names = list(annotations.category_ids)
    if not classes or classes == names:
        return annotations
    labels, objects = annotations.objects[:, 6].astype(int), annotations.objects.copy()
    require_known_classes([names[label - 1] for label in np.unique(labels)], classes, source)
    objects[:, 6] = np.array([0, *(classes.index(name) + 1 if name in classes else 0 for name in names)])[labels]
    # A training class that this file lacks gets a category id that the file does not use.
    unused = 1 + max((value for value in annotations.category_ids.values() if isinstance(value, int)), default=0)
    category_ids = {name: annotations.category_ids.get(name, unused + place) for place, name in enumerate(classes)}
    return annotations._replace(objects=objects, category_ids=category_ids)


def _folder_of_images(
    annotations: CocoFile, source: Path, own_root: str | None, root: str | None, are_hints: bool = False
) -> Path:
    """Return the folder with the images of the annotation file `source`, and check that no image is missing.

    The search starts from `own_root`, or from `root` if `own_root` is not set. If neither is set, it starts from the
    annotation file's folder and from that folder's parent. With `are_hints`, it starts from all of these.
    """
    given = [Path(folder) for folder in (own_root, root) if folder]
    around = [source.parent, source.absolute().parent.parent]
    bases = around + given if are_hints else given[:1] or around
    folder = _first_with_image(annotations, source, bases) or bases[0]
    for image in annotations.images:
        heartbeat()
        if not os.path.isfile(folder / image.file_name):
            cause = f"{source}: image {image.id!r} is {image.file_name[:200]}, which is not in {listing([folder])}."
            raise Refusal(cause, "Set data.root, or data.val_root, to the folder of the images.")
    return folder


def _first_with_image(annotations: CocoFile, source: Path, bases: list[Path]) -> Path | None:
    """Return the first folder at or below `bases` that has the first image of the annotation file `source`.

    The images may be in a base itself, in a subfolder such as images/, or in a subfolder that is named after the
    annotation file, such as val2017 for instances_val2017.json.
    """
    name = source.stem.rpartition("_")[2].rpartition("-")[2]
    folders = [base / inner for base in bases for inner in (name, f"images/{name}", "", "images", "data")]
    return next((folder for folder in folders if (folder / annotations.images[0].file_name).is_file()), None)
