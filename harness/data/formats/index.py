"""Samples from files that can only be read in order, indexed once so that any of them can be fetched at once."""

import hashlib
import json
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.formats import cache, text_files
from harness.data.formats.cache import Archive, Writer
from harness.data.formats.tar_files import Stored
from harness.data.holdout import Holdout
from harness.errors import Refusal
from harness.pulse import heartbeat

_ROW = np.dtype([("offset", "<u8"), ("digest", "<u8"), ("size", "<u4"), ("label", "<i4")])
_BYTES = "\0bytes"  # the key of a JSON object that stands for bytes: their file's number, offset and size


class Entry(NamedTuple):
    """One sample. `values` are JSON values and bytes. `digest` decides whether it is held out."""

    values: Any
    digest: int
    label: str = ""


@dataclass
class Findings:
    """What the reader of the files has to say about them as a whole."""

    notes: list[str] = field(default_factory=list)
    classes: list[str] | None = None  # if the files state their names and order

    def state_classes(self, names: list[str] | None) -> None:
        """Add those that one file states."""
        if names:
            self.classes = list(dict.fromkeys([*(self.classes or ()), *names]))


class Index:
    """The entries that `read` gives for these files. `key` is whatever else they depend on.

    Bytes in a plain tar file stay there. All else is copied to the cache.
    """

    def __init__(self, files: list[Path], key: object, read: Callable[[Findings], Iterable[Entry]]) -> None:
        self._files, self._name = [path.absolute() for path in files], ([os.path.abspath(it) for it in files], key)
        self._archive = Archive.cached("samples", self._name, cache.stamps(files), lambda it: _fill(it, files, read))
        self._rows, facts = self._archive.array("rows", _ROW), self._archive.facts
        self.counts: dict[str, int] = facts["counts"]  # by label, in the order of their numbers
        self.classes: list[str] | None = facts["classes"]
        self.notes: list[str] = facts["notes"]
        self.fingerprint: str = facts["fingerprint"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Any:
        row = self._rows[number]
        return json.loads(self._archive.read(int(row["offset"]), int(row["size"])), object_hook=self._with_bytes)

    def part(self, holdout: Holdout | None, split: str, classes: list[str]) -> "Part":
        """The samples of one split, or all of them, with their labels numbered as in `classes`."""
        key = (self._name, holdout, holdout and split, classes)

        def fill(writer: Writer) -> dict[str, Any]:
            places = {name: number for number, name in enumerate(classes)}
            renumbered, start = np.array([places.get(label, 0) for label in self.counts], np.int64), 0
            counts, notes = np.zeros(max(1, len(classes)), np.int64), list[str]()
            for rows, is_held in zip(self._archive.blocks("rows", _ROW), self._marks(holdout, notes), strict=True):
                own = np.flatnonzero(is_held == (split == "val")) if holdout else np.arange(len(rows))
                writer.add("numbers", (start + own).tobytes())
                writer.add("targets", (targets := renumbered[rows["label"][own]]).tobytes())
                start, counts = start + len(rows), counts + np.bincount(targets, minlength=len(counts))
            return {"counts": counts.tolist(), "notes": notes}

        return Part(self, Archive.cached("splits", key, self._archive.path.name, fill))

    def _marks(self, holdout: Holdout | None, notes: list[str]) -> Iterable[Any]:
        """For each block of rows, which are held out."""
        blocks, names = partial(self._archive.blocks, "rows", _ROW), np.array(list(self.counts), object)
        if holdout is None:
            return blocks()
        if holdout.by == "position":
            return holdout.by_position([names[rows["label"]] for rows in blocks()])
        return holdout.marks(lambda: ((rows["digest"], rows["label"]) for rows in blocks()), notes)

    def _with_bytes(self, value: dict[str, Any]) -> Any:
        if _BYTES not in value:
            return value
        number, offset, size = value[_BYTES]
        if number is None:
            return self._archive.read(offset, size)
        try:
            with self._files[number].open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise Refusal(f"cannot read {self._files[number]}: {error.strerror}.", "Put it back.") from None


class Part:
    """Some of an index's samples. `targets` are their class numbers, and `counts` how many each class has."""

    def __init__(self, index: Index, archive: Archive) -> None:
        self._index, self._numbers = index, archive.array("numbers", np.int64)
        self.targets, self.counts = archive.array("targets", np.int64), archive.facts["counts"]
        self.notes: list[str] = archive.facts["notes"]
        self.fingerprint = f"{index.fingerprint}:{len(self)}"
        present = [number for number, count in enumerate(self.counts) if count]
        self.label_range = (present[0], present[-1]) if present else None

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, place: int) -> Any:
        return self._index[int(self._numbers[place])]


def _fill(writer: Writer, files: list[Path], read: Callable[[Findings], Iterable[Entry]]) -> dict[str, Any]:
    numbers, findings = {path: number for number, path in enumerate(files)}, Findings()
    labels: dict[str, int] = {}
    counts, whole = Counter[str](), hashlib.sha256()

    def as_json(value: Any) -> Any:
        if not isinstance(value, bytes):
            return str(value)  # a date or a decimal
        if isinstance(value, Stored):
            return {_BYTES: (numbers[value.path], value.offset, len(value))}
        return {_BYTES: (None, writer.body.tell(), writer.body.write(value))}

    encode = json.JSONEncoder(default=as_json).encode
    with text_files.noting(findings.notes):
        for entry in read(findings):
            heartbeat()
            content, label = encode(entry.values).encode(), labels.setdefault(entry.label, len(labels))
            writer.add("rows", struct.pack("<QQIi", writer.body.tell(), entry.digest, len(content), label))
            writer.body.write(content)
            counts[entry.label] += 1
            whole.update(f"{entry.digest} {entry.label!a} ".encode() + (b"" if b"\\u0000bytes" in content else content))
    return {"counts": counts, "fingerprint": whole.hexdigest(), **vars(findings)}
