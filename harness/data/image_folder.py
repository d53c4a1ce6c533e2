"""`data=image_folder`: one folder a class."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from harness.compat.limits import pillow_allowing
from harness.config import images
from harness.data import holdout, image_survey
from harness.data.augment import Pipeline, mixed
from harness.data.formats import cache, digests, image_files, locations
from harness.data.formats.locations import Location
from harness.data.formats.pixel_range import PixelRange
from harness.data.holdout import Holdout
from harness.data.loading.splits import unknown_classes
from harness.errors import Refusal, listing
from harness.pulse import heartbeat

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation")}


class Decoder:
    """From an image's path or content to a normalised square. docs/data.md describes the arguments."""

    def __init__(
        self,
        size: int | str = "auto",
        mean: Sequence[float] | str = "auto",
        std: Sequence[float] | str = "auto",
        augment: str = "none",
        crop_fraction: float | None = None,
        interpolation: str | None = None,
        squash: bool | None = None,
        pixel_range: PixelRange = None,
        resize_with: str | None = None,
    ) -> None:
        given: dict[str, Any] = {"size": size, "mean": mean, "std": std}
        given = {key: images.USUAL[key] if isinstance(it, str) and it == "auto" else it for key, it in given.items()}
        self.pipeline = Pipeline(
            preset=augment,
            resize_with=resize_with,
            crop_fraction=crop_fraction,
            interpolation=interpolation,
            squash=squash,
            **given,
        )
        self._size, self._range, self.is_random = given["size"], pixel_range, self.pipeline.is_random
        self.preparation: dict[str, Any] = {"image": self.pipeline.settings}
        self.preparation |= {"pixel_range": pixel_range} if pixel_range else {}

    def __call__(self, source: str | bytes, name: str | None = None) -> Tensor:
        image = image_files.decode(source, 2 * self._size, self._range, name)
        with pillow_allowing(image.width * image.height):  # Pillow checks the size of a crop too
            return self.pipeline(image)


class ImageFolder(Dataset):
    """Image files with their class names, decoded and augmented one at a time."""

    def __init__(self, files: list[tuple[str, str]], classes: list[str], decoder: Decoder) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        self.paths, self.targets = [path for path, _ in files], [numbers[name] for _, name in files]
        self.classes, self.is_random, self.preparation = classes, decoder.is_random, decoder.preparation
        self.notes: list[str] = []
        self.files = files  # where a part is held out, those of both splits
        self._decoder = decoder

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._decoder(self.paths[index]), self.targets[index]

    @property
    def fingerprint(self) -> str:
        """It follows each file's name, size and class, and the content of some."""
        digest = hashlib.sha256()
        for path, name in self.files:
            heartbeat()
            try:
                digest.update(os.fsencode(f"{path.rpartition('/')[2]} {os.stat(path).st_size} {name}\n"))
            except OSError:  # whoever decodes it reports that
                continue
        digest.update(str([digests.of_file(self.files[it][0]) for it in image_survey.spread(len(self.files))]).encode())
        return digest.hexdigest()

    def sample_name(self, index: int) -> str:
        """The image's path, for the predictions file."""
        return self.paths[index]


def image_folder(
    root: Location,
    split: str,
    size: int | str = "auto",
    mean: Sequence[float] | str = "auto",
    std: Sequence[float] | str = "auto",
    augment: str = "none",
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
) -> Any:
    """Index one split. docs/data.md describes the arguments."""
    preparing = (size, mean, std, augment, crop_fraction, interpolation, squash)
    Decoder(*preparing, None, resize_with)  # refuses bad settings before any file is listed
    roots, is_old, notes = [Path(it) for it in locations.listed(root)], holdout.by_position(split_by), list[str]()
    files, listed, is_carved = [], [], False
    for folder, carve in (_folder_of(it, split) for it in roots):
        own = _index(folder, notes)
        listed += own
        if carve and not (Holdout(val_fraction).fraction == 1 and split == "val"):  # 1 evaluates on a whole folder
            marks = _held_out(own, folder, Holdout(val_fraction, split_seed, split_by), notes)
            own, is_carved = [file for file, mark in zip(own, marks, strict=True) if mark == (split == "val")], True
            notes = [f"no val folder: {len(own)} images of {folder} are held out"] if split == "val" else notes
        if skip_damaged:
            sound = set(without_damaged([path for path, _ in own], f"{folder}:{split}", notes, f"{split} "))
            own = [file for file in own if file[0] in sound]
        files += own
    if not files:
        raise Refusal(
            f"no {split} images are left in {listing(roots)}.", "Each class needs at least two readable images."
        )
    found = sorted({name for _, name in files})
    unknown_classes(found, classes := classes or found, listing(roots))
    training = None if split == "train" or is_carved else partial(_training_images, roots, listed)
    decoder = Decoder(*preparing, image_survey.settled(pixel_range, _surveyed(listed), training, notes), resize_with)
    dataset = ImageFolder(files, classes, decoder)
    if is_carved and not is_old:
        dataset.preparation["split_by"] = "content"
        notes += holdout.notes_on(split, classes, np.bincount(dataset.targets, minlength=len(classes)))
    dataset.notes, dataset.files = notes, listed
    return mixed(dataset, mixup, cutmix)


def _held_out(files: list[tuple[str, str]], folder: Path, held: Holdout, notes: list[str]) -> np.ndarray:
    names = [name for _, name in files]
    if held.by == "position":
        return next(held.by_position([names]))
    contents = digests.of_files([path for path, _ in files], os.path.abspath(folder))
    return next(held.marks(lambda: [(contents, np.unique(names, return_inverse=True)[1])], notes))


def _surveyed(files: list[tuple[str, str]]) -> image_survey.Images:
    stamps = cache.stamps(files[number][0] for number in image_survey.spread(len(files)))
    return image_survey.Images(len(files), lambda number: files[number][0], os.path.abspath(files[0][0]), stamps)


def _training_images(roots: list[Path], own: list[tuple[str, str]]) -> image_survey.Images:
    """Or the `own` ones, in a folder that is only evaluated."""
    try:
        return _surveyed([file for root in roots for file in _index(_folder_of(root, "train")[0], [])])
    except Refusal:
        return _surveyed(own)


def _folder_of(root: Path, split: str) -> tuple[Path, bool]:
    """The folder with this split's class folders, and whether the two splits share it."""
    if not root.is_dir():
        raise Refusal(f"data.root is {root}, but there is no such folder.", _for_shards([root]))
    folders = image_files.subfolders(root)
    if split == "test":
        if not (found := [path for path in folders if path.name.lower() in ("test", "testing")]):
            raise Refusal(f"{root} has no test folder.", "Make one beside train/, or set data.test.root=FOLDER.")
        return found[0], False
    named = {key: [path for path in folders if path.name.lower() in names] for key, names in _SPLIT_NAMES.items()}
    for paths in (named["train"], named["val"]):
        if len(paths) > 1:
            raise Refusal(f"{root} has both {paths[0].name} and {paths[1].name}.", "Keep one, or rename the other.")
    if split == "val" and named["val"]:
        return named["val"][0], False
    # A class may be called train, as in vehicles: a split holds class folders, not images.
    if named["train"] and (named["val"] or image_files.subfolders(named["train"][0])):
        return named["train"][0], not named["val"]
    if named["val"]:
        raise Refusal(f"{root} has {named['val'][0].name} but no train folder.", "Put the training images in train/.")
    return root, True


def _index(folder: Path, notes: list[str]) -> list[tuple[str, str]]:
    files: list[tuple[str, str]] = []
    others, empty = [], []
    for class_folder in image_files.subfolders(folder):
        name = unicodedata.normalize("NFC", class_folder.name)  # macOS spells accents in another form
        before = len(files)
        for path in image_files.walk(class_folder):
            heartbeat()
            if image_files.is_image(path):
                files.append((path, name))
            else:
                others.append(path)
        if len(files) == before:
            empty.append(name)
    if not files:
        cure = _for_shards([*folder.iterdir(), *map(Path, others)]) or f"Lay them out as {folder}/CLASS/IMAGE."
        raise Refusal(f"{folder} holds no class folder with images.", cure)
    others += [str(path) for path in folder.iterdir() if path.is_file() and image_files.is_image(path.name)]
    others = [path for path in others if not image_files.is_clutter(os.path.basename(path))]
    if empty:
        notes.append(f"class folders with no images in {folder}: {listing(empty)}")
    if others:
        notes.append(f"ignored {len(others)} file(s) that are not images in a class folder: {listing(others, 3)}")
    return files


def _for_shards(paths: list[Path]) -> str:
    has_shards = any(suffix in locations.SHARDS for path in paths for suffix in path.suffixes)
    return "For Parquet or Arrow use data=image_table, and for tar shards data=webdataset." if has_shards else ""


def without_damaged(paths: list[str], name: str, notes: list[str], kind: str = "") -> list[str]:
    """Decode every file once, so that the batches are settled before training. The answer is cached under `name`."""

    def scan(out: Path) -> None:
        damaged = []
        for path in paths:
            heartbeat()
            try:
                image_files.decode(path, 16)
            except Refusal:
                damaged.append(path)
        out.write_text(json.dumps(damaged))

    if damaged := set(json.loads(cache.cached("damaged", name, cache.stamps(paths), scan).read_text())):
        notes.append(f"skipped {len(damaged)} damaged {kind}image(s): {listing(sorted(damaged), 3)}")
    return [path for path in paths if path not in damaged]
