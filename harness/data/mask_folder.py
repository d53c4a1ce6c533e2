"""`data=mask_folder`: images, and for each a mask of the same name that gives every pixel's class."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.config import images
from harness.data import holdout
from harness.data.annotated import AnnotatedPipeline
from harness.data.formats import digests, image_files, locations, mask_files
from harness.data.formats.pixel_range import PixelRange
from harness.data.holdout import Holdout
from harness.data.image_survey import resolve_pixel_range, survey_files
from harness.errors import BlockingNote, Refusal, listing
from harness.liveness import heartbeat

Pair = tuple[str, str]  # the paths of an image and of its mask
_SPLIT_NAMES = {"train": ("train", "training"), "val": locations.VAL_NAMES, "test": ("test", "testing")}
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "labels", "segmentationclass", "annotations")  # VOC's Annotations are XML.


class MaskFolder(Dataset):
    """Pairs of an image and a mask that has each pixel's class number.

    Args:
        pairs: The paths of each image and of its mask.
        labels: Maps each value in the mask files, such as a grey level, to its class number.
        by_colour: Whether the masks' values are colours; see `mask_files.read`.
        pipeline: Preprocesses an image together with its mask.

    Attributes:
        pixel_range: The value that is white in images of more than 8 bits.
    """

    pixel_range: PixelRange = None

    def __init__(self, pairs: list[Pair], labels: dict[int, int], by_colour: bool, pipeline: AnnotatedPipeline) -> None:
        self._pairs, self._by_colour, self._pipeline = pairs, by_colour, pipeline
        self._values, self._labels = np.array(sorted(labels.items())).T
        self.is_random = pipeline.is_random
        self.preparation: dict[str, Any] = {"image": pipeline.settings}
        self.classes: list[str] = []
        self.notes: list[str] = []
        if pipeline.augment.sizes:
            self.set_epoch = pipeline.set_epoch

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image_path, mask_path = self._pairs[index]
        image = image_files.decode(image_path, image_files.FULL_SIZE, self.pixel_range)
        values = mask_files.read(mask_path, self._by_colour)[0]
        if values.shape[::-1] != image.size:
            cause = f"{image_path} has {image.size} pixels, but {mask_path} has {values.shape[::-1]}."
            raise Refusal(cause, "The mask must fit the image as it is shown, upright by its EXIF data.")
        return self._pipeline.with_mask(image, torch.from_numpy(self._labels[np.searchsorted(self._values, values)]))

    @property
    def fingerprint(self) -> str:
        """A hash of each image's name and size, and of each mask's content."""
        digest = hashlib.sha256(digests.of_files([mask for _, mask in self._pairs], self._pairs[0][1]).tobytes())
        for image, _ in self._pairs:
            heartbeat()
            digest.update(os.fsencode(f"{os.path.basename(image)} {os.stat(image).st_size}\n"))
        return digest.hexdigest()

    def sample_name(self, index: int) -> str:
        """Return the path of the image at `index`, for the predictions file."""
        return self._pairs[index][0]


def mask_folder(
    root: str,
    split: str,
    class_values: Any = None,
    val_fraction: float = 0.1,
    split_seed: int = 0,
    skip_unmasked: bool = False,
    size: int = 256,
    augment: Any = "none",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    squash: bool | None = None,
    transform: Any = None,
    val_transform: Any = None,
    pixel_range: PixelRange = None,
    classes: list[str] | None = None,
) -> MaskFolder:
    """Return one split of a folder of images and masks. docs/vision.md describes the layouts that are understood.

    `size`, `augment`, `mean`, `std`, `squash`, `transform` and `val_transform` go to the `AnnotatedPipeline`.

    Args:
        root: The folder.
        split: "train", "val" or "test".
        class_values: `data.classes`. It is a list of the class names for the mask values 0, 1, 2 and so on, or a
            mapping from each class name to its value or colour.
        val_fraction: The share of the images that is held out if there is no validation folder.
        split_seed: Seeds which images are held out.
        skip_unmasked: Whether to leave out images that have no mask, which are otherwise refused.
        pixel_range: The value that is white in images of more than 8 bits. None infers it.
        classes: The training data's class names, which are used if `class_values` is None.

    Raises:
        Refusal: The layout is not understood, images and masks do not pair up, or a mask's values are unclear.
    """
    mean, std = mean or images.DEFAULTS["mean"], std or images.DEFAULTS["std"]
    pipeline = AnnotatedPipeline(
        size, augment, mean, std, squash is not False, transform, val_transform, split == "train"
    )
    holdout.require_split(split, "a folder of masks has", has_test=True)
    notes: list[str] = []
    by_split = {name: _pairs(*folders, skip_unmasked, notes) for name, folders in _layout(Path(root)).items()}
    if by_split.keys() == {"train"}:
        by_split = _as_listed_by_voc(Path(root), by_split["train"]) or by_split
    if split == "test" and split not in by_split:
        raise Refusal(f"{root} has no test folder.", "Make one beside train/, or set data.test.root=FOLDER.")
    pairs = by_split.get(split) or by_split["train"]
    if split != "test" and "val" not in by_split:
        file_digests = digests.of_files([image for image, _ in pairs], os.path.abspath(root))
        is_held_out = next(Holdout(val_fraction, split_seed).masks(lambda: holdout.of_one_class([file_digests]), notes))
        pairs = [pair for pair, is_val in zip(pairs, is_held_out, strict=True) if is_val == (split == "val")]
        notes += [f"no val folder: {int(is_held_out.sum())} images of {root} are held out"]
    every_pair = [pair for own in by_split.values() for pair in own]
    names, labels, by_colour = mask_files.labels_by_value([mask for _, mask in every_pair], class_values or classes)
    if split == "train" and len(set(labels.values()) - {-100}) < 2:
        cure = "Check that the masks were exported with their classes, and check data.classes."
        notes.append(BlockingNote(f"the masks of {root} have only one class.", cure))
    dataset = MaskFolder(pairs, labels, by_colour, pipeline)
    dataset.pixel_range = resolve_pixel_range(
        pixel_range, lambda: survey_files([image for image, _ in every_pair]), None, notes
    )
    dataset.preparation |= {"pixel_range": dataset.pixel_range} if dataset.pixel_range else {}
    dataset.classes, dataset.notes = names, notes
    return dataset


class UnmaskedImages(Dataset):
    """The images in and below `path`, for `harness predict`.

    `pixel_range` is as for `mask_folder`. `preparing` has that function's preprocessing arguments, such as `size`.
    """

    def __init__(self, path: str, pixel_range: PixelRange = None, **preparing: Any) -> None:
        self._paths = image_files.partition(image_files.files_at(path))[0]
        given = {key: value for key, value in preparing.items() if value is not None}
        settings: dict[str, Any] = images.DEFAULTS | {"squash": True} | given
        self._pipeline, self._pixel_range = AnnotatedPipeline(augment="none", **settings), pixel_range

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Tensor:
        image = image_files.decode(self._paths[index], image_files.FULL_SIZE, self._pixel_range)
        return self._pipeline.with_mask(image, torch.zeros(image.height, image.width, dtype=torch.uint8))[0]

    def sample_name(self, index: int) -> str:
        """Return the path of the image at `index`, for the predictions file."""
        return self._paths[index]


def _layout(root: Path) -> dict[str, tuple[Path, Path]]:
    """Return the folders of each split's images and masks.

    If `root` is not divided into splits, all images are for training.
    """

    def inside(folder: Path | None, names: Sequence[str]) -> Path | None:
        if folder is None:
            return None
        for name in names:
            # COCO adds a year to the names of its splits.
            found = [
                path for path in image_files.subfolders(folder) if re.fullmatch(rf"(?i){name}(20\d\d)?", path.name)
            ]
            if len(found) > 1:
                raise Refusal(f"{folder} has both {found[0].name} and {found[1].name}.", "Keep one of them.")
            if found:
                return found[0]
        return None

    if not root.is_dir():
        raise Refusal(f"data.root is {root}, but there is no such folder.")
    image_root, mask_root = inside(root, _IMAGE_FOLDERS), inside(root, _MASK_FOLDERS)
    layout = {}
    for split, names in _SPLIT_NAMES.items():
        image_folder = inside(inside(root, names), _IMAGE_FOLDERS) or inside(image_root, names)
        mask_folder = inside(inside(root, names), _MASK_FOLDERS) or inside(mask_root, names)
        if image_folder and mask_folder:
            layout[split] = image_folder, mask_folder
        elif split != "test" and (image_folder or mask_folder):
            raise Refusal(
                f"the {split} split has {image_folder or mask_folder}, but needs a folder of images and one of masks.",
                "Give the split images/ and masks/.",
            )
    if not layout and image_root and mask_root:
        if held_out := list(filter(locations.is_named_as_held_out, image_files.subfolders(image_root))):
            raise Refusal(f"{held_out[0]} would be trained on.", "Name the splits' folders train, val and test.")
        layout["train"] = image_root, mask_root
    if "train" not in layout:
        raise Refusal(f"{root} has no training images with masks.", f"Lay them out as {root}/images and {root}/masks.")
    return layout


def _as_listed_by_voc(root: Path, pairs: list[Pair]) -> dict[str, list[Pair]] | None:
    """Divide the `pairs` by VOC's lists of training and validation images, or return None if `root` lacks them."""
    files = {split: root / "ImageSets" / "Segmentation" / f"{split}.txt" for split in ("train", "val")}
    if not all(map(Path.is_file, files.values())):
        return None
    by_split = {}
    for split, file in files.items():
        names = set(file.read_text("utf-8-sig").split())
        by_split[split] = [pair for pair in pairs if Path(pair[0]).stem in names]
        if not names or len(by_split[split]) != len(names):
            cause = f"{file} has {len(names)} names, and {len(by_split[split])} of them are images with a mask."
            raise Refusal(cause, "Mend the list, or remove it.")
    return by_split


def _pairs(image_folder: Path, mask_folder: Path, skip_unmasked: bool, notes: list[str]) -> list[Pair]:
    """Pair the files of the two folders by their names. A mask's name may end in `_mask`."""

    def by_name(folder: Path, ending: str) -> dict[str, str]:
        files: dict[str, str] = {}
        for path in image_files.partition(image_files.walk(folder))[0]:
            name = re.sub(ending, "", unicodedata.normalize("NFC", os.path.splitext(os.path.relpath(path, folder))[0]))
            if files.setdefault(name, path) != path:
                raise Refusal(f"{files[name]} and {path} have the same name.", "Remove or rename one.")
        return files

    image_paths, mask_paths = by_name(image_folder, "$"), by_name(mask_folder, "$")
    if image_paths.keys().isdisjoint(mask_paths):
        mask_paths = by_name(mask_folder, "[_-]mask$")
    if orphans := [path for name, path in mask_paths.items() if name not in image_paths]:
        raise Refusal(
            f"{listing(orphans, 3)}: no image in {image_folder} has such a name.", "Name a mask like its image."
        )
    if unmasked := [path for name, path in image_paths.items() if name not in mask_paths]:
        if not (skip_unmasked and mask_paths):
            cure = "Add the masks, or set data.skip_unmasked=true."
            raise Refusal(f"{listing(unmasked, 3)}: no mask in {mask_folder} has such a name.", cure)
        notes.append(f"skipped {len(unmasked)} image(s) of {image_folder} that have no mask")
    if not mask_paths:
        raise Refusal(f"{image_folder} holds no image.")
    return [(path, mask_paths[name]) for name, path in image_paths.items() if name in mask_paths]
