"""`data=webdataset` and `data=image_table`: images, or samples of any kind, from tar shards, Parquet or Arrow."""

import contextlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from torch.utils.data import Dataset

from harness.config import targets
from harness.data import holdout, image_survey, labels
from harness.data.augment import mixed
from harness.data.formats import arrow_files, digests, image_files, locations, records, tar_files, text_files
from harness.data.formats.index import Entry, Findings, Index, Part
from harness.data.formats.locations import Location
from harness.data.formats.pixel_range import PixelRange
from harness.data.holdout import Holdout
from harness.data.image_folder import Decoder
from harness.data.loading.splits import unknown_classes
from harness.data.text import text
from harness.errors import Refusal, listing

_CURE = "Set data.image_column and data.label_column."


class ShardedImages(Dataset):
    """Images with class numbers; without `classes`, the images alone."""

    def __init__(self, part: Part, classes: list[str] | None, decoder: Decoder, notes: list[str]) -> None:
        self._part, self._decoder, self.classes, self.notes = part, decoder, classes, notes
        self.targets, self.fingerprint, self.label_range = part.targets, part.fingerprint, part.label_range
        self.is_random, self.preparation = decoder.is_random, decoder.preparation

    def __len__(self) -> int:
        return len(self._part)

    def __getitem__(self, index: int) -> Any:
        image = self._decoder(*self._part[index])
        return (image, int(self.targets[index])) if self.classes else image

    def sample_name(self, index: int) -> str:
        """The file, and the image's place in it, for the predictions file."""
        return self._part[index][1]


class Transformed(Dataset):
    """Whatever the user's function makes of each record."""

    def __init__(self, part: Part, transform: Callable[[dict[str, Any]], Any], notes: list[str]) -> None:
        self._part, self._transform, self.notes, self.fingerprint = part, transform, notes, part.fingerprint

    def __len__(self) -> int:
        return len(self._part)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._part[index])


def webdataset(
    path: Location, split: str, tokenizer: str = "bytes", seq_len: int = 256, classes: Any = None, **options: Any
) -> Any:
    """One split of tar shards. Those with texts and no images are read as by `data=text`."""
    files = locations.split_files(path, options.get("val_path"), tar_files.SUFFIXES).of(split)
    first = first_record(files[0])
    if options.get("transform") is None and "text" in first and not has_image(first, options.get("image_column")):
        own = {key: options[key] for key in ("val_path", "val_fraction", "split_seed") if key in options}
        return text(path, split, seq_len, tokenizer, **own)
    return _read(tar_files.SUFFIXES, path, split, classes=classes, **options)


def image_table(path: Location, split: str, classes: Any = None, **options: Any) -> Any:
    """One split of Parquet or Arrow files with an image in each row. docs/corpora.md describes the arguments."""
    return _read(arrow_files.SUFFIXES, path, split, classes=classes, **options)


def unlabelled(path: str, image_column: str | None = None, skip_damaged: bool = False, **preparing: Any) -> Any:
    """All images of such files, in their order, for `harness predict`."""
    files, notes = locations.find_files(path, "input", locations.SHARDS)
    index = _images_of(files, image_column, None, None, skip_damaged)
    return ShardedImages(index.part(None, "val", []), None, Decoder(**preparing), notes + index.notes)


def first_record(path: Path) -> dict[str, Any]:
    """Empty if it has none."""
    with contextlib.closing(records.read(path, None)) as found:  # type: ignore[type-var]
        return next(found, ("", {}))[1]


def has_image(record: dict[str, Any], column: str | None) -> bool:
    """Whether the record has that column, or by default one that holds an image."""
    return records.key_for(column or _image_key(record), record) is not None


def _read(
    suffixes: tuple[str, ...],
    path: Location,
    split: str,
    val_path: Location | None = None,
    val_fraction: float = 0.1,
    split_seed: int = 0,
    image_column: str | None = None,
    label_column: str = "label",
    odd_labels: str | None = None,
    skip_damaged: bool = False,
    transform: Any = None,
    mixup: float = 0.0,
    cutmix: float = 0.0,
    pixel_range: PixelRange = None,
    classes: list[str] | None = None,
    **preparing: Any,
) -> Any:
    if split not in ("train", "val"):
        raise Refusal(f"shards have no split {split}.", "Name the test set's own files as data.test.path=PATH.")
    files = locations.split_files(path, val_path, suffixes)
    own, held = files.of(split), None if files.val else Holdout(val_fraction, split_seed)
    notes = list(files.notes) if split == "train" else []
    if transform is not None:
        if mixup or cutmix or skip_damaged or preparing.get("augment", "none") != "none":
            raise Refusal("data.transform makes the samples by itself.", "Leave out augment, mixup and skip_damaged.")
        function = targets.locate(transform, "data.transform") if isinstance(transform, str) else transform
        return Transformed(Index(own, "records", partial(_whole_records, own)).part(held, split, []), function, notes)
    indexed = partial(_images_of, column=image_column, label=label_column, odd=odd_labels, skips=skip_damaged)
    index = indexed(own)
    found = labels.in_order(index.counts, index.classes)
    unknown_classes(list(index.counts), classes or found, locations.named(own))
    if len(classes or found) < 2 and split == "train":
        notes.append(
            f"ALL images of {locations.named(own)} have the class {found[0]!r}; data.label_column picks the labels"
        )
    part = index.part(held, split, classes or found)
    notes += index.notes + part.notes + (holdout.notes_on(split, classes or found, part.counts) if held else [])
    training = None if own is files.train or not files.train else lambda: _surveyed(indexed(files.train))
    decoder = Decoder(pixel_range=image_survey.settled(pixel_range, _surveyed(index), training, notes), **preparing)
    return mixed(ShardedImages(part, classes or found, decoder, notes), mixup, cutmix)


# What `webdataset` and `image_table` take as options.
OPTIONS = {*inspect.signature(_read).parameters, *inspect.signature(Decoder).parameters} - {"suffixes", "preparing"}


def _surveyed(index: Index) -> image_survey.Images:
    return image_survey.Images(len(index), lambda number: index[number][0], index.fingerprint, None)


def _images_of(files: list[Path], column: str | None, label: str | None, odd: str | None, skips: bool) -> Index:
    """Each entry's values are the image's bytes or path, and its place."""

    def read(findings: Findings) -> Iterator[Entry]:
        reader, damaged = labels.Labels(str(label), odd), []
        for path in files:
            findings.state_classes(names := records.class_names(path, label) if label else None)
            layouts: dict[object, str] = {}
            for place, record in records.read(path, None, [column or "image", *filter(None, [label])]):
                name = reader.read(_label_in(record, label, place, layouts), place, names) if label else ""
                try:
                    content = _content(record, column or _image_key(record), path, place)
                    image_files.decode(content, 16, name=place) if skips else None
                except Refusal:
                    if not skips:
                        raise
                    damaged.append(place)
                    continue
                if name is not None:
                    digest = holdout.digest(content) if isinstance(content, bytes) else digests.of_file(content)
                    yield Entry((content, place), digest, name)
        findings.notes += reader.notes
        findings.notes += [f"skipped {len(damaged)} damaged image(s): {listing(damaged, 3)}"] if damaged else []

    if not len(index := Index(files, ("images", column, label, odd, skips), read)):
        raise Refusal(f"{locations.named(files)} holds no image that can be used.", _CURE)
    return index


def _image_key(record: dict[str, Any]) -> str:
    """`image`; or else the only column that holds bytes, bare or as Hugging Face stores an image."""
    found = [key for key, it in record.items() if isinstance(it, bytes) or (isinstance(it, dict) and "bytes" in it)]
    return found[0] if len(found) == 1 and "image" not in record and "__key__" not in record else "image"


def _content(record: dict[str, Any], column: str, path: Path, place: str) -> bytes | str:
    value = records.value(record, column, place, _CURE)
    value = (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value
    if isinstance(value, str):  # the name of a file, from the table's own folder
        if not os.path.isfile(file := path.absolute().parent / value):
            raise Refusal(f"{place}: there is no image at {value[:200]!r}.", _CURE)
        return str(file)
    if not isinstance(value, bytes):
        raise Refusal(f"{place}: {column!r} holds no image.", f"{_CURE} data.skip_damaged=true leaves out such rows.")
    return value


def _label_in(record: dict[str, Any], column: str, place: str, layouts: dict[object, str]) -> str | None:
    """In a tar file of class folders, it is the folder's name. `layouts` has those of the file's samples so far."""
    folder = PurePosixPath(record.get("__key__", "")).parent
    is_bare = folder.name and column == "label" and len(record.keys() - {"__key__", "image"}) == 1
    layouts.setdefault(folder.parent if is_bare else None, place)
    if len(layouts) > 1:
        raise Refusal(
            f"{place} is not labelled as {next(iter(layouts.values())).rpartition(', ')[2]} is.",
            "Give each sample a .cls member, or put all class folders side by side, or use data=image_folder.",
        )
    if is_bare:
        return folder.name
    dotted = " A member's name is cut at its first dot." if any("." in key for key in record) else ""
    value = records.value(record, column, place, f"{_CURE}{dotted} For samples of other kinds: data.transform.")
    if isinstance(value, list | dict | bytes):
        raise Refusal(f"{place}: {column!r} is not one label.", _CURE)
    return value if isinstance(value, str | None) else json.dumps(value, default=str)


def _whole_records(files: list[Path], _: Findings) -> Iterator[Entry]:
    for path in files:
        is_tar = text_files.suffix(path) in tar_files.SUFFIXES
        for _place, record in records.read(path, None):
            own = {key: it for key, it in record.items() if key != "__key__"}
            content = own["image"] if is_tar and isinstance(own.get("image"), bytes) else ascii(own).encode()
            yield Entry(record, holdout.digest(content))
