"""`data=image_folder`: one folder a class."""

import json
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from harness.compat.limits import pillow_allowing
from harness.config import images
from harness.data.augment import Pipeline, mixed
from harness.data.formats import cache, image_files
from harness.data.loading.order import held_out
from harness.data.loading.splits import unknown_classes
from harness.errors import Refusal, listing
from harness.pulse import heartbeat

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation")}


class ImageFolder(Dataset):
    """Image files with their class names, decoded and augmented one at a time."""

    def __init__(self, files: list[tuple[str, str]], classes: list[str], pipeline: Pipeline, size: int) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        self.paths, self.targets = [path for path, _ in files], [numbers[name] for _, name in files]
        self.classes, self.is_random = classes, pipeline.is_random
        self.notes: list[str] = []
        self._pipeline, self._size = pipeline, size
        self.preparation = {"image": pipeline.settings}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = image_files.decode(self.paths[index], 2 * self._size)
        with pillow_allowing(image.width * image.height):  # Pillow checks the size of a crop too
            return self._pipeline(image), self.targets[index]

    def sample_name(self, index: int) -> str:
        """The image's path, for the predictions file."""
        return self.paths[index]


def image_folder(
    root: str,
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
) -> Any:
    """Index one split. docs/data.md describes the arguments."""
    given: dict[str, Any] = {"size": size, "mean": mean, "std": std}
    given = {key: images.USUAL[key] if isinstance(it, str) and it == "auto" else it for key, it in given.items()}
    pipeline = Pipeline(
        preset=augment, crop_fraction=crop_fraction, interpolation=interpolation, squash=squash, **given
    )
    folder, carve = _folder_of(Path(str(root)), split)
    notes: list[str] = []
    files = _index(folder, notes)
    if carve and not 0 < val_fraction <= 1:
        raise Refusal(f"{root} has no val folder, so data.val_fraction must be in (0, 1], but it is {val_fraction}.")
    if carve and not (val_fraction == 1 and split == "val"):  # 1 evaluates on a whole folder
        marks = held_out([name for _, name in files], val_fraction, split_seed)
        files = [file for file, mark in zip(files, marks, strict=True) if mark == (split == "val")]
        notes = [f"no val folder: {len(files)} images of {folder} are held out"] if split == "val" else notes
    if skip_damaged:
        sound = set(without_damaged([path for path, _ in files], f"{folder}:{split}", notes, f"{split} "))
        files = [file for file in files if file[0] in sound]
    if not files:
        raise Refusal(f"no {split} images are left in {folder}.", "Each class needs at least two readable images.")
    found = sorted({name for _, name in files})
    unknown_classes(found, classes or found, folder)
    dataset = ImageFolder(files, classes or found, pipeline, given["size"])
    dataset.notes = notes
    return mixed(dataset, mixup, cutmix)


def _folder_of(root: Path, split: str) -> tuple[Path, bool]:
    """The folder with this split's class folders, and whether the two splits share it."""
    if not root.is_dir():
        raise Refusal(f"data.root is {root}, but there is no such folder.")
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
        raise Refusal(f"{folder} holds no class folder with images.", f"Lay them out as {folder}/CLASS/IMAGE.")
    others += [str(path) for path in folder.iterdir() if path.is_file() and image_files.is_image(path.name)]
    others = [path for path in others if not image_files.is_clutter(os.path.basename(path))]
    if empty:
        notes.append(f"class folders with no images in {folder}: {listing(empty)}")
    if others:
        notes.append(f"ignored {len(others)} file(s) that are not images in a class folder: {listing(others, 3)}")
    return files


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
