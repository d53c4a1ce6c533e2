"""From a path, a folder, a pattern or a list of them to the files of each split."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.data.formats import arrow_files, image_files, tar_files, text_files
from harness.errors import Refusal, listing, nearest_beside

Location = str | Path | Sequence[str | Path]
SHARDS = (*arrow_files.SUFFIXES, *tar_files.SUFFIXES)
_VAL_NAMES = ("val", "valid", "validation")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


class Files(NamedTuple):
    """Those of both splits. With none for validation, a part of the others is held out."""

    train: list[Path]
    val: list[Path]
    notes: list[str]

    def of(self, split: str) -> list[Path]:
        """Those that hold this split's samples."""
        if not (own := self.val if split == "val" and self.val else self.train):
            raise Refusal("the training and validation paths name the same files.", "Leave data.val_path null.")
        return own


def split_files(
    path: Location, val_path: Location | None, suffixes: tuple[str, ...], as_first_released: bool = False
) -> Files:
    """`data.path` and `data.val_path`. A folder with train beside val or test is divided by those names."""
    train, val, notes = list[Path](), list[Path](), list[str]()
    for place in listed(path):
        files, passed_over = find_files(place, "data.path", suffixes)
        own_train, own_val = _by_name(files, Path(place), as_first_released)
        if unused := sorted({*files} - {*own_train, *own_val}):
            passed_over.append(f"ignored {len(unused)} file(s) outside train and val in {place}: {listing(unused, 3)}")
        train, val, notes = train + own_train, val + own_val, notes + passed_over
    val = find_files(val_path, "data.val_path", suffixes)[0] if val_path else val
    held = {file.resolve() for file in val}
    train = [file for file in dict.fromkeys(train) if file.resolve() not in held]
    odd = [file for file in train if {"test", *_VAL_NAMES} & {*re.split(r"[-_.\d]", file.name.lower())}]
    if 0 < len(odd) < len(train):
        notes.append(f"these files are TRAINED on, whatever their names say: {listing(odd, 3)}")
    return Files(train, val, notes)


def find_files(location: Location, key: str, suffixes: tuple[str, ...]) -> tuple[list[Path], list[str]]:
    """The files that it names, each once, and notes on those that are passed over."""
    found: list[Path] = []
    notes = []
    for place in listed(location):
        if "://" in place:
            raise Refusal(f"{key} is a URL.", "Download the data, or mount it, and give its path.")
        if (path := Path(place)).is_dir():
            everything = [Path(name) for name in image_files.walk(path)]
            files = [file for file in everything if text_files.suffix(file) in suffixes]
            if any(text_files.suffix(file) in SHARDS for file in files):
                files = [file for file in files if not _describes_shards(file)]
            elif any(text_files.suffix(file) != ".json" for file in files) and ".txt" in suffixes:
                files = [file for file in files if text_files.suffix(file) != ".json"]  # a corpus's own description
        else:
            names = [place] if path.is_file() else sorted(glob.glob(place, recursive=True))
            everything = files = [Path(name) for name in names if Path(name).is_file()]
        if not files and path.is_dir():
            raise Refusal(f"{key} is {place}, a folder with no file to read.", f"Add any of: {listing(suffixes, 20)}.")
        if not files:
            raise Refusal(f"{key} is {place}, but no such file exists.", nearest_beside(path))
        if others := sorted(set(everything) - set(files)):
            notes.append(f"ignored {len(others)} file(s) of other types in {path}: {listing(others, 3)}")
        found += files
    if not found:
        raise Refusal(f"{key} is an empty list.", "Name a file, a folder or a pattern.")
    return list(dict.fromkeys(found)), notes


def listed(location: Location) -> list[str]:
    """Each of its paths. A range such as {000..127} stands for every number in it."""
    places = [str(it) for it in location] if isinstance(location, list | tuple) else [str(location)]
    expanded = []
    for place in places:
        if (match := _RANGE.search(place)) and not Path(place).exists():
            if int(match[1]) > int(match[2]):
                raise Refusal(f"the range in {place} runs backwards.", "Put the lower number first.")
            numbers = (str(it).zfill(len(match[1])) for it in range(int(match[1]), int(match[2]) + 1))
            expanded += listed([place.replace(match[0], number, 1) for number in numbers])
        else:
            expanded.append(place)
    return expanded


def named(files: list[Path]) -> str:
    """The files, for a message."""
    return str(files[0]) + (f" and {len(files) - 1} more file(s)" if len(files) > 1 else "")


def _describes_shards(file: Path) -> bool:
    """What the tools that write shards leave beside them."""
    return file.suffix.lower() in (".md", ".json") or re.fullmatch(r"cache-\w+\.arrow", file.name) is not None


def _by_name(files: list[Path], root: Path, as_first_released: bool) -> tuple[list[Path], list[Path]]:
    def name_of(file: Path) -> str:
        parts = [part.lower() for part in file.relative_to(root).parts]
        if as_first_released:
            return parts[0].split(".")[0]
        if text_files.suffix(file) not in SHARDS:  # train-timetable.txt is no split
            return re.split(r"\.|[-_]\d", parts[0])[0]
        words = (word for part in parts for word in re.split(r"[-_.]", part))  # as in data/train-00000-of-00004.parquet
        return next((word for word in words if word in ("train", "test", *_VAL_NAMES)), "")

    names = {file: name_of(file) for file in files} if root.is_dir() else {}
    if "train" not in names.values() or not {*_VAL_NAMES, "test"} & set(names.values()):
        return files, []
    return [file for file in files if names[file] == "train"], [file for file in files if names[file] in _VAL_NAMES]
