"""Random access to the samples of files that can only be read in order: tables, Parquet, Arrow and tar files.

`SampleIndex` reads the files once, and stores each sample as JSON in a cache archive, with a table of the samples'
offsets. `SampleIndex.select` stores a train or validation split as a second, small archive of sample numbers. So after
a change of `val_fraction`, no source file has to be read again.
"""

import hashlib
import json
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.formats.cache import Archive, ArchiveWriter, file_stamps
from harness.data.formats.tar_files import MemberLocation
from harness.data.holdout import Holdout
from harness.errors import Refusal
from harness.liveness import heartbeat

# One sample's entry in the table: where its JSON lies in the archive, its digest, and the number of its label.
_ROW = np.dtype([("offset", "<u8"), ("digest", "<u8"), ("size", "<u4"), ("label", "<i4")])
# JSON cannot hold bytes. In their place, a sample's JSON has {_BYTES_KEY: [file number, offset, size]}, which says
# where the bytes are stored. The file number is an index into the list of source files. It is null if the bytes are
# stored in the archive itself.
_BYTES_KEY = "\0bytes"


class IndexedSample(NamedTuple):
    """One sample to be indexed.

    Attributes:
        values: What the index returns for the sample: JSON values, which may contain bytes.
        digest: The hash of the sample's content, which decides whether the sample is held out for validation.
        label: The sample's class name, if the data has classes.
    """

    values: Any
    digest: int
    label: str = ""


@dataclass
class IndexReport:
    """What a `SampleReader` learns about the files as a whole. The report is cached with the index.

    Attributes:
        notes: Messages for the user.
        classes: The class names that the files declare, in their order, if they declare any.
        facts: Anything else that the reader wants to keep, as JSON values.
    """

    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None

    def add_classes(self, names: list[str] | None) -> None:
        """Append the class `names` that one file declares to `classes`, leaving out duplicates."""
        if names:
            self.classes = list(dict.fromkeys([*(self.classes or ()), *names]))


SampleReader = Callable[[IndexReport], Iterable[IndexedSample]]


class SampleIndex:
    """The samples of some files, as a sequence: `index[number]` returns the values of one sample.

    A binary member of an uncompressed tar file, such as an image, is not copied: the index stores its offset, and reads
    it from the tar file. Everything else is copied to the cache.

    Args:
        files: The source files. The index is rebuilt when any of them changes.
        settings: Everything else that the samples depend on, as part of the cache key.
        read: Yields the samples and fills in the report that it is given. It is called only on a cache miss.

    Attributes:
        counts: How many samples have each label, as in `{"cat": 10, "dog": 7}`. The index stores a sample's label as
            the label's position in this dict, which is 1 for "dog".
        classes: The class names that the files declare, if any.
        notes, facts: The `notes` and `facts` of the `IndexReport` that `read` has filled in.
        fingerprint: A hash of all samples.
    """

    def __init__(self, files: list[Path], settings: object, read: SampleReader) -> None:
        self._files = [path.absolute() for path in files]
        self._cache_name = (list(map(os.path.abspath, files)), settings)
        self._archive = Archive.cached("samples", self._cache_name, file_stamps(files), partial(_write, files, read))
        self._rows = self._archive.array("rows", _ROW)
        metadata = self._archive.metadata
        self.counts, self.classes = metadata["counts"], metadata["classes"]
        self.notes, self.fingerprint = metadata["notes"], metadata["fingerprint"]
        self.facts = metadata.get("facts", {})

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Any:
        row = self._rows[number]
        return json.loads(self._archive.read(int(row["offset"]), int(row["size"])), object_hook=self._load_bytes)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def select(self, holdout: Holdout | None, split: str, classes: list[str]) -> "IndexSplit":
        """Return the samples that `holdout` puts in `split`, or all samples if `holdout` is None.

        A sample's class number in the result is the position of its label in `classes`.
        """

        def fill(writer: ArchiveWriter) -> dict[str, Any]:
            class_numbers = {name: number for number, name in enumerate(classes)}
            target_of_label = np.array([class_numbers.get(label, 0) for label in self.counts], np.int64)
            counts = np.zeros(max(1, len(classes)), np.int64)
            notes: list[str] = []
            start = 0
            for rows, is_selected in zip(self._blocks(), self._masks(holdout, split, notes), strict=True):
                targets = target_of_label[rows["label"][is_selected]]
                writer.add("numbers", (start + np.flatnonzero(is_selected)).tobytes())
                writer.add("targets", targets.tobytes())
                counts += np.bincount(targets, minlength=len(counts))
                start += len(rows)
            return {"counts": counts.tolist(), "notes": notes}

        name = (self._cache_name, holdout, holdout and split, classes)
        return IndexSplit(self, Archive.cached("splits", name, self._archive.path.name, fill))

    def _blocks(self) -> Iterable[np.ndarray]:
        return self._archive.blocks("rows", _ROW)

    def _masks(self, holdout: Holdout | None, split: str, notes: list[str]) -> Iterable[np.ndarray]:
        """Return, for each block of rows, the mask of the rows that belong to `split`."""
        if holdout is None:
            return (np.ones(len(rows), bool) for rows in self._blocks())
        if holdout.by == "position":
            names = np.array(list(self.counts), object)
            held_out = holdout.masks_by_position([names[rows["label"]] for rows in self._blocks()])
        else:
            held_out = holdout.masks(lambda: ((rows["digest"], rows["label"]) for rows in self._blocks()), notes)
        return (mask == (split == "val") for mask in held_out)

    def _load_bytes(self, value: dict[str, Any]) -> Any:
        """Return the bytes that the JSON object `value` points to, or `value` itself if it is an ordinary object."""
        if _BYTES_KEY not in value:
            return value
        file_number, offset, size = value[_BYTES_KEY]
        if file_number is None:
            return self._archive.read(offset, size)
        path = self._files[file_number]
        try:
            with path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise Refusal(f"cannot read {path}: {error.strerror}.", "Put it back.") from None


class IndexSplit:
    """The training or the validation samples of `index`, as a sequence. `archive` stores the numbers of these samples.

    Attributes:
        targets: Each sample's class number.
        counts: How many samples each class has.
        label_range: The lowest and the highest class number that occur, or None if the split is empty.
        notes: Messages for the user on how the split was made.
        fingerprint: The fingerprint of the index, with the split's length.
    """

    def __init__(self, index: SampleIndex, archive: Archive) -> None:
        self._index = index
        self._numbers, self.targets = archive.array("numbers", np.int64), archive.array("targets", np.int64)
        self.counts, self.notes = archive.metadata["counts"], archive.metadata["notes"]
        self.fingerprint = f"{index.fingerprint}:{len(self)}"
        present = np.flatnonzero(self.counts).tolist()
        self.label_range = (present[0], present[-1]) if present else None

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: int) -> Any:
        return self._index[int(self._numbers[position])]


def _write(files: list[Path], read: SampleReader, writer: ArchiveWriter) -> dict[str, Any]:
    """Write the samples that `read` yields into an archive, and return the archive's metadata."""
    file_numbers = {path: number for number, path in enumerate(files)}

    def as_json(value: Any) -> Any:
        if isinstance(value, MemberLocation):
            return {_BYTES_KEY: (file_numbers[value.path], value.offset, len(value))}
        if isinstance(value, bytes):
            return {_BYTES_KEY: (None, writer.body.tell(), writer.body.write(value))}
        return str(value)  # a date or a decimal

    encode = json.JSONEncoder(default=as_json).encode
    report = IndexReport()
    label_numbers: dict[str, int] = {}
    counts = Counter[str]()
    fingerprint = hashlib.sha256()
    for sample in read(report):
        heartbeat()
        content = encode(sample.values).encode()
        label_number = label_numbers.setdefault(sample.label, len(label_numbers))
        writer.add("rows", struct.pack("<QQIi", writer.body.tell(), sample.digest, len(content), label_number))
        writer.body.write(content)
        counts[sample.label] += 1
        fingerprint.update(f"{sample.digest} {sample.label!a} ".encode())
        # JSON that points to bytes is not hashed, since its offsets can change while the data stays the same.
        if b"\\u0000bytes" not in content:
            fingerprint.update(content)
    return {"counts": counts, "fingerprint": fingerprint.hexdigest(), **vars(report)}
