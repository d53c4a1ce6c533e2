"""`data=image_folder`: image files in one folder for each class.

The `Decoder` in this module also serves `data=image_table`, `data=webdataset` and `harness predict`.
"""

import hashlib
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from harness.config import images
from harness.data import holdout
from harness.data.augment import Pipeline, augmented
from harness.data.formats import cache, digests, image_files, locations
from harness.data.formats.library_limits import pillow_pixel_limit
from harness.data.formats.locations import Location
from harness.data.formats.pixel_range import PixelRange
from harness.data.holdout import Holdout
from harness.data.image_survey import Extremes, resolve_pixel_range, survey_files, surveyed
from harness.data.loading.splits import require_known_classes
from harness.errors import Refusal, listing
from harness.liveness import heartbeat

LabelledFile = tuple[str, str]  # an image's path and its class name


class Decoder:
    """Turns an image file into a normalised square tensor.

    Args:
        augment: The augmentation, as `data.augment` gives it.
        pixel_range: The value that is white in images of more than 8 bits. It may also be set later, as an attribute.
        **settings: The other arguments of `Pipeline`. None and "auto" stand for an argument's default. Here `size`
            defaults to 224, `mean` and `std` to ImageNet's, and `resize_with` to None.
    """

    def __init__(self, augment: Any = "none", pixel_range: PixelRange = None, **settings: Any) -> None:
        given = {key: value for key, value in settings.items() if value is not None and str(value) != "auto"}
        settings = images.DEFAULTS | {"resize_with": None} | given
        self.pipeline = Pipeline(augment=augment, **settings)
        self.pixel_range = pixel_range

    def preparation(self) -> dict[str, Any]:
        """Return the settings as a dataset's `preparation`, which checkpoints record."""
        return {"image": self.pipeline.settings} | ({"pixel_range": self.pixel_range} if self.pixel_range else {})

    def __call__(self, source: str | bytes, name: str | None = None) -> Tensor:
        """Decode and transform the image whose path or content is `source`. `name` names it in error messages."""
        image = image_files.decode(source, self.pipeline.min_side, self.pixel_range, name)
        with pillow_pixel_limit(image.width * image.height):  # Pillow also refuses to crop a very large image.
            return self.pipeline(image)


class ImageFolder(Dataset):
    """Pairs of an image and its class number. Each image is decoded when it is accessed.

    Args:
        files: Each image's path and class name.
        classes: The class names, in the order of their numbers.
        decoder: Turns a file into a tensor.
        notes: Messages for the user.

    Attributes:
        fingerprinted_files: The files that `fingerprint` covers. If validation images are held out from the training
            folder, these are the files of both splits.
    """

    def __init__(self, files: list[LabelledFile], classes: list[str], decoder: Decoder, notes: list[str]) -> None:
        class_numbers = {name: number for number, name in enumerate(classes)}
        self.paths = [path for path, _ in files]
        self.targets = [class_numbers[name] for _, name in files]
        self.fingerprinted_files, self.classes, self._decoder, self.notes = files, classes, decoder, notes
        self.is_random, self.preparation = decoder.pipeline.is_random, decoder.preparation()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._decoder(self.paths[index]), self.targets[index]

    @property
    def fingerprint(self) -> str:
        """A hash of each file's name, size and class, and of the content of 200 files."""
        digest = hashlib.sha256()
        for path, name in self.fingerprinted_files:
            heartbeat()
            with suppress(OSError):  # The error is reported later, when the image is decoded.
                digest.update(os.fsencode(f"{os.path.basename(path)} {os.stat(path).st_size} {name}\n"))
        digest.update(str([digests.of_file(path) for path, _ in surveyed(self.fingerprinted_files)]).encode())
        return digest.hexdigest()

    def sample_name(self, index: int) -> str:
        """Return the path of the image at `index`, for the predictions file."""
        return self.paths[index]


def image_folder(
    root: Location,
    split: str,
    size: int | str = "auto",
    mean: Sequence[float] | str = "auto",
    std: Sequence[float] | str = "auto",
    augment: Any = "none",
    mixup: float = 0.0,
    cutmix: float = 0.0,
    val_fraction: float = 0.1,
    split_seed: int = 0,
    skip_damaged: bool = False,
    classes: list[str] | None = None,
    crop_fraction: float | None = None,
    interpolation: str | None = None,
    squash: bool | None = None,
    split_by: str | None = None,
    pixel_range: PixelRange = None,
    resize_with: str | None = None,
    transform: Any = None,
    val_transform: Any = None,
) -> Any:
    """Return one split of a folder of images. docs/data.md describes the layouts that are understood.

    `size`, `mean`, `std`, `augment`, `crop_fraction`, `interpolation`, `squash`, `resize_with`, `transform` and
    `val_transform` go to the `Decoder`.

    Args:
        root: One or more folders. Each holds the class folders, directly or inside train/, val/ and test/.
        split: "train", "val" or "test".
        mixup: The Beta parameter of mixup, or 0 for none.
        cutmix: The Beta parameter of cutmix, or 0 for none.
        val_fraction: The share of the images that is held out if there is no validation folder.
        split_seed: Seeds which images are held out.
        skip_damaged: Whether to decode each image once at the start, and leave out those that fail.
        classes: The training data's class names. By default they are the class folders' names, sorted.
        split_by: What decides whether an image is held out: a hash of its file's "content", which is the default, or
            its "position" in the list of files.
        pixel_range: The value that is white in images of more than 8 bits. None infers it from the training images.

    Raises:
        Refusal: A setting or the folder's layout is invalid, no image is left, or a class is not among `classes`.
    """
    # Build the decoder first, so that a bad setting is refused before the files are listed, which may take long.
    resizing: dict[str, Any] = {"crop_fraction": crop_fraction, "interpolation": interpolation, "squash": squash}
    transforms = {"transform": transform, "val_transform": val_transform, "is_training": split == "train"}
    decoder = Decoder(augment, size=size, mean=mean, std=std, resize_with=resize_with, **resizing, **transforms)
    roots = list(map(Path, locations.expand(root)))
    holdout.require_split(split, "a folder of images has", has_test=True)
    by_position = holdout.is_by_position(split_by)
    notes: list[str] = []
    split_files, all_files = [], []
    has_holdout = False
    for folder, is_shared in (_split_folder(path, split) for path in roots):
        first_note = len(notes)
        files = _list_images(folder, notes)
        all_files += files
        rule = Holdout(val_fraction, split_seed, split_by) if is_shared else None
        # With val_fraction=1 the whole folder is the validation split, so there is nothing to divide.
        if rule and not (split == "val" and val_fraction == 1):
            has_holdout = True
            mask = _holdout_mask(files, folder, rule, notes)
            files = [file for file, is_held_out in zip(files, mask, strict=True) if is_held_out == (split == "val")]
            if split == "val":  # The training split has shown this folder's other notes already.
                notes[first_note:] = [f"no val folder: {len(files)} images of {folder} are held out"]
        if skip_damaged:
            files = without_damaged(files, f"{folder}:{split}", notes, f"{split} image(s)")
        split_files += files
    if not split_files:
        cure = "Each class needs at least two readable images."
        raise Refusal(f"no {split} images are left in {listing(roots)}.", cure)
    found = sorted({name for _, name in split_files})
    classes = classes or found
    require_known_classes(found, classes, listing(roots))
    survey_training = None if split == "train" or has_holdout else partial(_survey_training, roots)
    decoder.pixel_range = resolve_pixel_range(pixel_range, partial(_survey, all_files), survey_training, notes)
    dataset = ImageFolder(split_files, classes, decoder, notes)
    dataset.fingerprinted_files = all_files
    if has_holdout and not by_position:
        dataset.preparation["split_by"] = "content"
        counts = np.bincount(dataset.targets, minlength=len(classes))
        dataset.notes += holdout.notes_on_empty_classes(split, classes, counts)
    return augmented(dataset, decoder.pipeline, mixup, cutmix)


def without_damaged(files: list[LabelledFile], cache_name: str, notes: list[str], noun: str) -> list[LabelledFile]:
    """Return the `files` that can be decoded.

    All files are decoded now, because the dataset's length must be fixed before training starts. The result is cached
    under `cache_name`. A message that counts the damaged files is appended to `notes`. `noun` is its word for the
    files, such as "train image(s)".
    """
    paths = [path for path, _ in files]

    def find_damaged() -> list[str]:
        damaged = []
        for path in paths:
            heartbeat()
            try:
                image_files.decode(path, 16)
            except Refusal:
                damaged.append(path)
        return damaged

    damaged = set(cache.cached_json("damaged", cache_name, cache.file_stamps(paths), find_damaged))
    if damaged:
        notes.append(f"skipped {len(damaged)} damaged {noun}: {listing(sorted(damaged), 3)}")
    return [file for file in files if file[0] not in damaged]


def _holdout_mask(files: list[LabelledFile], folder: Path, rule: Holdout, notes: list[str]) -> np.ndarray:
    names = [name for _, name in files]
    if rule.by == "position":
        return next(rule.masks_by_position([names]))
    file_digests = digests.of_files([path for path, _ in files], os.path.abspath(folder))
    _, class_numbers = np.unique(names, return_inverse=True)
    return next(rule.masks(lambda: [(file_digests, class_numbers)], notes))


def _survey(files: list[LabelledFile]) -> Extremes:
    return survey_files([path for path, _ in files])


def _survey_training(roots: list[Path]) -> Extremes:
    """Return the extreme pixel values of some training images under `roots`.

    The result is empty if there are no training images, as in a folder that is only for evaluation.
    """
    try:
        files = [file for root in roots for file in _list_images(_split_folder(root, "train")[0], [])]
    except Refusal:
        return {}
    return _survey(files)


def _split_folder(root: Path, split: str) -> tuple[Path, bool]:
    """Return the folder that holds the split's class folders, and whether training and validation must share it."""
    if not root.is_dir():
        raise Refusal(f"data.root is {root}, but there is no such folder.", _hint_for_shards([root]))

    def folders_named(*names: str) -> list[Path]:
        return [path for path in image_files.subfolders(root) if path.name.lower() in names]

    if split == "test":
        if not (test := folders_named("test", "testing")):
            raise Refusal(f"{root} has no test folder.", "Make one beside train/, or set data.test.root=FOLDER.")
        return test[0], False
    train, val = folders_named("train", "training"), folders_named(*locations.VAL_NAMES)
    for paths in (train, val):
        if len(paths) > 1:
            raise Refusal(f"{root} has both {paths[0].name} and {paths[1].name}.", "Keep one, or rename the other.")
    if split == "val" and val:
        return val[0], False
    # A folder called train may also be a class, as in a dataset of vehicles. It is taken for the training split only if
    # it holds folders, or if there is a validation folder beside it.
    if train and (val or image_files.subfolders(train[0])):
        return train[0], not val
    if val:
        raise Refusal(f"{root} has {val[0].name} but no train folder.", "Put the training images in train/.")
    for folder in filter(locations.is_named_as_held_out, image_files.subfolders(root)):
        if image_files.subfolders(folder):
            raise Refusal(f"{folder} would be trained on as a class.", "Put the training classes in train/.")
    return root, True


def _list_images(folder: Path, notes: list[str]) -> list[LabelledFile]:
    """Return the images in the folder's class folders, and add notes on empty classes and on ignored files."""
    files: list[LabelledFile] = []
    ignored, empty_classes = [], []
    for class_folder in image_files.subfolders(folder):
        name = unicodedata.normalize("NFC", class_folder.name)  # macOS stores accents in another Unicode form.
        class_images, others = image_files.partition(image_files.walk(class_folder))
        files += [(path, name) for path in class_images]
        ignored += others
        if not class_images:
            empty_classes.append(name)
    if not files:
        cure = _hint_for_shards([*folder.iterdir(), *map(Path, ignored)]) or f"Lay them out as {folder}/CLASS/IMAGE."
        raise Refusal(f"{folder} holds no class folder with images.", cure)
    for path in folder.iterdir():
        if path.is_file() and image_files.is_image(path.name) and not image_files.is_clutter(path.name):
            ignored.append(str(path))
    if empty_classes:
        notes.append(f"class folders with no images in {folder}: {listing(empty_classes)}")
    if ignored:
        notes.append(f"ignored {len(ignored)} file(s) that are not images in a class folder: {listing(ignored, 3)}")
    return files


def _hint_for_shards(paths: list[Path]) -> str:
    has_shards = any(suffix in locations.SHARD_SUFFIXES for path in paths for suffix in path.suffixes)
    return "For Parquet or Arrow use data=image_table, and for tar shards data=webdataset." if has_shards else ""
