"""`data=webdataset` and `data=image_table`: images from tar shards, or from Parquet and Arrow files.

The files are indexed once (see `formats.index`), and then act as a map-style dataset. If `data.transform` is a
function, it gets each record as a dict and returns the sample. The records then need not be images.
"""

import inspect
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from torch.utils.data import Dataset

from harness.config import targets
from harness.data import holdout, labels
from harness.data.augment import Pipeline, augmented
from harness.data.formats import arrow_files, digests, image_files, locations, records, tar_files, text_files
from harness.data.formats.index import IndexedSample, IndexReport, IndexSplit, SampleIndex
from harness.data.formats.locations import Location
from harness.data.formats.pixel_range import PixelRange
from harness.data.holdout import Holdout
from harness.data.image_folder import Decoder
from harness.data.image_survey import Extremes, find_extremes, resolve_pixel_range, surveyed
from harness.data.loading.splits import require_known_classes
from harness.data.text import text
from harness.errors import BlockingNote, Refusal, listing

_CURE = "Set data.image_column and data.label_column."


class ShardedImages(Dataset):
    """Pairs of an image and its class number, or the images alone if there are no classes.

    Args:
        samples: For each image, its content or path, and a text such as "a.parquet, row 3" that says where it is.
        classes: The class names, in the order of their numbers, or None for prediction.
        decoder: Turns an image into a tensor.
        notes: Messages for the user.
    """

    def __init__(self, samples: IndexSplit, classes: list[str] | None, decoder: Decoder, notes: list[str]) -> None:
        self._samples, self._decoder, self.classes, self.notes = samples, decoder, classes, notes
        self.targets, self.fingerprint, self.label_range = samples.targets, samples.fingerprint, samples.label_range
        self.is_random, self.preparation = decoder.pipeline.is_random, decoder.preparation()

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        image = self._decoder(*self._samples[index])
        return (image, int(self.targets[index])) if self.classes else image

    def sample_name(self, index: int) -> str:
        """Return the file and the row or member of the image at `index`, for the predictions file."""
        return self._samples[index][1]


class TransformedRecords(Dataset):
    """The results of the user's `transform` on each record in `samples`. `notes` are messages for the user."""

    def __init__(self, samples: IndexSplit, transform: Callable[[dict[str, Any]], Any], notes: list[str]) -> None:
        self._samples, self._transform, self.notes = samples, transform, notes
        self.fingerprint = samples.fingerprint

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._samples[index])


def webdataset(
    path: Location, split: str, tokenizer: str = "bytes", seq_len: int = 256, classes: Any = None, **options: Any
) -> Any:
    """Return one `split` of the tar shards at `path`. `classes` and `options` are as for `image_table`.

    If the first sample has a text and no image, the shards are read as a corpus for a language model, as with
    `data=text`. Only then are `tokenizer` and `seq_len` used.
    """
    files = locations.split_files(path, options.get("val_path"), tar_files.SUFFIXES).of(split)
    first = first_record(files[0])
    if options.get("transform") is None and "text" in first and not has_image(first, options.get("image_column")):
        text_options = {key: options[key] for key in ("val_path", "val_fraction", "split_seed") if key in options}
        return text(path, split, seq_len, tokenizer, **text_options)
    return _read_split(tar_files.SUFFIXES, path, split, classes=classes, **options)


def image_table(path: Location, split: str, classes: Any = None, **options: Any) -> Any:
    """Return one `split` of the Parquet or Arrow files at `path`, which have an image in each row.

    `classes` are the training data's class names. `options` are the arguments of `_read_split` and of `Decoder`. See
    also docs/corpora.md.
    """
    return _read_split(arrow_files.SUFFIXES, path, split, classes=classes, **options)


def unlabelled(path: str, image_column: str | None = None, skip_damaged: bool = False, **preparing: Any) -> Any:
    """Return all images in the shards at `path`, in their order and without labels, for `harness predict`.

    `image_column` and `skip_damaged` are as for `_read_split`, and `preparing` are the arguments of `Decoder`.
    """
    files, notes = locations.find_files(path, "input", locations.SHARD_SUFFIXES)
    index = _index_images(files, image_column, None, None, skip_damaged)
    return ShardedImages(index.select(None, "val", []), None, Decoder(**preparing), notes + index.notes)


def makes_samples(transform: Any) -> bool:
    """Return whether `transform` makes a sample from a whole record, instead of transforming a decoded image.

    A function, a function's dotted name and a `_partial_` config make samples. Any other callable object transforms
    images.
    """
    if targets.is_spec(transform):
        return bool(transform.get("_partial_"))
    return isinstance(transform, str | partial) or inspect.isroutine(transform)


def first_record(path: Path) -> dict[str, Any]:
    """Return the first record of the file at `path`, or an empty dict if it has none."""
    return next((record for _, record in records.read(path, None)), {})


def has_image(record: dict[str, Any], column: str | None) -> bool:
    """Return whether `record` has the image column `column`. If `column` is None, the column is detected."""
    return records.find_key(column or _default_image_column(record), record) is not None


def _read_split(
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
    """Return one split of tar, Parquet or Arrow shards. The arguments not listed here are as for `image_folder`.

    Args:
        suffixes: The file types to take from a folder.
        path: The training shards, or a folder with the shards of several splits.
        val_path: The validation shards. If there are none, `val_fraction` of the samples is held out. A hash of a
            sample's content decides whether the sample is held out.
        image_column: The column or tar member with the image. With None, it is detected in each record.
        label_column: The column or tar member with the label.
        odd_labels: What to do with a label that looks like a missing value; see `labels.LabelReader`.
        transform: A function, or its dotted name, that makes a sample from a record. The `Decoder` is then not used.
            Any other kind of transform takes an image, and is passed to the `Decoder`.
        **preparing: The arguments of `Decoder`.
    """
    holdout.require_split(split, "shards have")
    all_files = locations.split_files(path, val_path, suffixes)
    files = all_files.of(split, val_fraction)
    rule = None if all_files.val else Holdout(val_fraction, split_seed)
    notes = all_files.notes if split == "train" else []
    if makes_samples(transform):
        if preparing.get("val_transform") is not None:
            raise Refusal("data.transform makes the samples by itself.", "Leave out data.val_transform.")
        if mixup or cutmix or skip_damaged or preparing.get("augment", "none") != "none":
            raise Refusal("data.transform makes the samples by itself.", "Leave out augment, mixup and skip_damaged.")
        if isinstance(transform, str):
            transform = targets.locate(transform, "data.transform")
        index = SampleIndex(files, "records", partial(_whole_records, files))
        return TransformedRecords(index.select(rule, split, []), transform, notes)
    settings = (image_column, label_column, odd_labels, skip_damaged)
    index = _index_images(files, *settings)
    classes = classes or labels.in_order(index.counts, index.classes)
    require_known_classes(index.counts, classes, locations.describe(files))
    if len(classes) < 2 and split == "train":
        cause = f"all images of {locations.describe(files)} have the class {classes[0]!r}."
        notes.append(BlockingNote(cause, "Set data.label_column to the column with the labels."))
    samples = index.select(rule, split, classes)
    notes += index.notes + samples.notes
    if rule:
        notes += holdout.notes_on_empty_classes(split, classes, samples.counts)
    has_other_training_files = all_files.train and files is not all_files.train
    training = (lambda: _survey(_index_images(all_files.train, *settings))) if has_other_training_files else None
    pixel_range = resolve_pixel_range(pixel_range, partial(_survey, index), training, notes)
    decoder = Decoder(pixel_range=pixel_range, transform=transform, is_training=split == "train", **preparing)
    return augmented(ShardedImages(samples, classes, decoder, notes), decoder.pipeline, mixup, cutmix)


# The keys that `webdataset` and `image_table` accept in their `options`.
OPTIONS = {*inspect.signature(_read_split).parameters, *inspect.signature(Pipeline).parameters}
OPTIONS -= {"suffixes", "preparing", "is_training"}


def _survey(index: SampleIndex) -> Extremes:
    return find_extremes((source for source, _ in surveyed(index)), index.fingerprint, None)


def _index_images(
    files: list[Path], image_column: str | None, label_column: str | None, odd_labels: str | None, skip_damaged: bool
) -> SampleIndex:
    """Index the images, with their labels if there is a `label_column`.

    Each sample of the index is a pair: the image's bytes or its path, and its place, such as "a.parquet, row 3".
    """

    def read(report: IndexReport) -> Iterator[IndexedSample]:
        reader = labels.LabelReader(str(label_column), odd_labels)
        damaged = []
        for path in files:
            declared_classes = records.class_names(path, label_column) if label_column else None
            report.add_classes(declared_classes)
            layouts: dict[object, str] = {}
            for place, record in records.read(path, None, [image_column or "image", *filter(None, [label_column])]):
                label: str | None = ""
                if label_column:
                    label = reader.read(_raw_label(record, label_column, place, layouts), place, declared_classes)
                try:
                    source = _image_source(record, image_column or _default_image_column(record), path, place)
                    if skip_damaged:
                        image_files.decode(source, 16, name=place)
                except Refusal:
                    if not skip_damaged:
                        raise
                    damaged.append(place)
                    continue
                if label is not None:
                    if isinstance(source, str):
                        report.facts["stamps"] = report.facts.get("stamps", 0) + digests.stamp_of(source)
                    digest = holdout.digest(source) if isinstance(source, bytes) else digests.of_file(source)
                    yield IndexedSample((source, place), digest, label)
        report.notes += reader.notes
        if damaged:
            report.notes.append(f"skipped {len(damaged)} damaged image(s): {listing(damaged, 3)}")

    settings = ("images", image_column, label_column, odd_labels, skip_damaged)
    index = SampleIndex(files, settings, read)
    # Some rows may name image files, which can change while the table stays the same. "stamps" sums a digest of each
    # such file's path, size and times. If that sum has changed, the cached index is out of date.
    if "stamps" in index.facts:
        stamps = sum(digests.stamp_of(source) for source, _ in index if isinstance(source, str))
        if stamps != index.facts["stamps"]:
            index = SampleIndex(files, (*settings, stamps), read)
    if not index:
        raise Refusal(f"{locations.describe(files)} holds no image that can be used.", _CURE)
    return index


def _default_image_column(record: dict[str, Any]) -> str:
    """Return the name of the record's image column, for when the user has named none.

    The name is usually "image". If a table has no such column but has exactly one column of bytes, that column is
    taken. The bytes may be wrapped in a dict, as Hugging Face stores images.
    """
    if "image" in record or "__key__" in record:  # `tar_files.samples` puts a sample's image under "image".
        return "image"
    binary = [key for key in record if _holds_bytes(record[key])]
    return binary[0] if len(binary) == 1 else "image"


def _holds_bytes(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)


def _image_source(record: dict[str, Any], column: str, table_path: Path, place: str) -> bytes | str:
    """Return the content of the record's image, or the absolute path of its file."""
    value = records.require_field(record, column, place, _CURE)
    if isinstance(value, dict):  # Hugging Face's Image feature
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise Refusal(f"{place}: {column!r} holds no image.", f"{_CURE} data.skip_damaged=true leaves out such rows.")
    file = table_path.absolute().parent / value
    if not os.path.isfile(file):
        raise Refusal(f"{place}: there is no image at {value[:200]!r}.", _CURE)
    return str(file)


def _raw_label(record: dict[str, Any], column: str, place: str, layouts: dict[object, str]) -> str | None:
    """Return the record's label as text. If a tar file's sample is only an image, its folder is its label.

    All samples of a file must be labelled in the same way. To check this, `layouts` maps each way of labelling seen so
    far in the file to the place of the first sample that used it. A label in a column or a member has the key None. A
    label that is a folder's name has that folder's parent as its key: "train/cat/1.jpg" has the key "train".
    """
    folder = PurePosixPath(record.get("__key__", "")).parent
    is_in_class_folder = folder.name and column == "label" and len(record.keys() - {"__key__", "image"}) == 1
    layouts.setdefault(folder.parent if is_in_class_folder else None, place)
    if len(layouts) > 1:
        first_sample = next(iter(layouts.values())).rpartition(", ")[2]
        cure = "Give each sample a .cls member, or put all class folders side by side, or use data=image_folder."
        raise Refusal(f"{place} is not labelled as {first_sample} is.", cure)
    if is_in_class_folder:
        return folder.name
    hint = " A member's name is cut at its first dot." if any("." in key for key in record) else ""
    value = records.require_field(
        record, column, place, f"{_CURE}{hint} For samples of other kinds, set data.transform."
    )
    if isinstance(value, list | dict | bytes):
        raise Refusal(f"{place}: {column!r} is not one label.", _CURE)
    return value if isinstance(value, str | None) else json.dumps(value, default=str)


def _whole_records(files: list[Path], _: IndexReport) -> Iterator[IndexedSample]:
    """Yield each record with all its fields.

    A record's digest decides whether the record is held out. For a tar file's sample with an image, the digest is a
    hash of that image. For any other record, it is a hash of all fields.
    """
    for path in files:
        is_tar = text_files.suffix(path) in tar_files.SUFFIXES
        for _place, record in records.read(path, None):
            fields = {key: value for key, value in record.items() if key != "__key__"}
            content = fields["image"] if is_tar and isinstance(fields.get("image"), bytes) else ascii(fields).encode()
            yield IndexedSample(record, holdout.digest(content))
