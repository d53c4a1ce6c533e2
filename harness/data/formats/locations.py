"""Resolves a data path to files, and divides them into the training and the validation files.

A *location* is what `data.path` may be: a file, a folder, a glob pattern, a range in braces, or a list of these. A
*shard*, in this module, is one Parquet, Arrow or tar file of a corpus.
"""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.formats import arrow_files, image_files, tar_files
from harness.data.formats.text_files import suffix
from harness.errors import BlockingNote, Refusal, did_you_mean_path, listing

Location = str | Path | Sequence[str | Path]
SHARD_SUFFIXES = (*arrow_files.SUFFIXES, *tar_files.SUFFIXES)
VAL_NAMES = ("val", "valid", "validation")
_HELD_OUT_WORD = f"(test|dev|eval|{'|'.join(VAL_NAMES)})"
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


class SplitFiles(NamedTuple):
    """The files of both splits, and notes for the user. If `val` is empty, the caller holds out part of `train`.

    `unused` has the files of a folder that belong to neither split, such as those named test.
    """

    train: list[Path]
    val: list[Path]
    notes: list[str]
    unused: list[Path]

    def of(self, split: str, val_fraction: Any = None) -> list[Path]:
        """Return the files that hold the samples of `split`.

        Raises:
            Refusal: No training file is left. Or a `val_fraction` of 1 asks to evaluate all the data, and that would be
                a folder's training files without its test files.
        """
        if split == "val" and self.val:
            return self.val
        if split == "val" and val_fraction == 1 and self.unused:
            cause = f"the training data, {describe(self.train)}, would be evaluated instead of {describe(self.unused)}."
            raise Refusal(cause, "Name the files to evaluate, and not their folder.")
        if not self.train:
            raise Refusal("the training and validation paths name the same files.", "Leave data.val_path null.")
        return self.train


def split_files(
    path: Location, val_path: Location | None, suffixes: tuple[str, ...], exact_names: bool = False
) -> SplitFiles:
    """Find the training and the validation files. Raises `Refusal` as `find_files` does.

    Args:
        path: `data.path`. A folder is divided by name if it has a file or subfolder named train, and another named val
            or test. For example, from train.txt, val.txt, test.txt and notes.txt, the first two become the two splits,
            and the other two are ignored.
        val_path: `data.val_path`. Its files replace the validation files found in `path`, and are never trained on.
        suffixes: The file types to take from a folder.
        exact_names: Whether a file counts as named after a split only if its whole stem is the split's name. If true,
            `train.txt` counts, but `train-01.txt` does not.
    """
    entries = expand(path)
    train, val, notes, all_unused = [], [], [], []
    for entry in entries:
        files, entry_notes = find_files(entry, "data.path", suffixes)
        entry_train, entry_val = _divide_by_name(files, Path(entry), exact_names)
        train += entry_train
        val += entry_val
        notes += entry_notes
        if unused := sorted({*files} - {*entry_train, *entry_val}):
            notes.append(f"ignored {len(unused)} file(s) outside train and val in {entry}: {listing(unused, 3)}")
            all_unused += unused
    if val_path:
        val, _ = find_files(val_path, "data.val_path", suffixes)
    resolved_val = {file.resolve() for file in val}
    train = [file for file in dict.fromkeys(train) if file.resolve() not in resolved_val]
    suspects = _named_like_held_out(train, set(map(Path, entries)))
    if 0 < len(suspects) < len(train):
        cure = "List the training files in data.path, as a list or a pattern, and the others in data.val_path."
        notes.append(BlockingNote(f"{listing(suspects, 3)} would be trained on, whatever the name says.", cure))
    return SplitFiles(train, val, notes, all_unused)


def find_files(location: Location, key: str, suffixes: tuple[str, ...]) -> tuple[list[Path], list[str]]:
    """Return the files that `location` names, each once, and notes on the files that are ignored.

    From a folder, only the files with one of `suffixes` are taken. Raises `Refusal`, naming the config `key`, if an
    entry of `location` is a URL or yields no file.
    """
    found, notes = [], []
    for entry in expand(location):
        if "://" in entry:
            raise Refusal(f"{key} is a URL.", "Download the data, or mount it, and give its path.")
        path = Path(entry)
        if path.is_dir():
            everything = list(map(Path, image_files.walk(path)))
            files = _data_files(everything, suffixes)
            if not files:
                cure = f"Add any of: {listing(suffixes, 20)}."
                raise Refusal(f"{key} is {entry}, a folder with no file to read.", cure)
            if ignored := sorted(set(everything) - set(files)):
                notes.append(f"ignored {len(ignored)} file(s) of other types in {path}: {listing(ignored, 3)}")
        else:
            names = [entry] if path.is_file() else sorted(glob.glob(entry, recursive=True))
            files = [file for file in map(Path, names) if file.is_file()]
            if not files:
                raise Refusal(f"{key} is {entry}, but no such file exists.", did_you_mean_path(path))
        found += files
    if not found:
        raise Refusal(f"{key} is an empty list.", "Name a file, a folder or a pattern.")
    return list(dict.fromkeys(found)), notes


def expand(location: Location) -> list[str]:
    """Return the entries of `location`, with a range such as {000..127} expanded to one entry for each number.

    Raises `Refusal` if a range runs backwards.
    """
    if isinstance(location, list | tuple):
        return [entry for item in location for entry in expand(item)]
    entry = str(location)
    match = _RANGE.search(entry)
    if not match or Path(entry).exists():
        return [entry]
    first, last = map(int, match.groups())
    if first > last:
        raise Refusal(f"the range in {entry} runs backwards.", "Put the lower number first.")
    return expand([entry.replace(match[0], str(number).zfill(len(match[1])), 1) for number in range(first, last + 1)])


def describe(files: list[Path]) -> str:
    """Return the first of `files` and the count of the others, for a message."""
    return str(files[0]) + (f" and {len(files) - 1} more file(s)" if len(files) > 1 else "")


def _data_files(everything: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files in `everything` that have one of `suffixes`, except metadata such as dataset_info.json."""
    files = [file for file in everything if suffix(file) in suffixes]
    found_suffixes = set(map(suffix, files))
    if found_suffixes.intersection(SHARD_SUFFIXES):
        return [file for file in files if not _is_shard_metadata(file)]
    if ".txt" in suffixes and found_suffixes != {".json"}:  # A .json file beside text files is taken for metadata.
        return [file for file in files if suffix(file) != ".json"]
    return files


def _is_shard_metadata(file: Path) -> bool:
    """Return whether `file` is metadata or a cache file, which the programs that write shards leave beside them."""
    return file.suffix.lower() in (".md", ".json") or bool(re.fullmatch(r"cache-\w+\.arrow", file.name))


def is_named_as_held_out(path: Path) -> bool:
    """Return whether the file or folder `path` has a name such as test, dev.txt or val-01."""
    return bool(re.fullmatch(rf"{_HELD_OUT_WORD}([-_]\d.*|\..*)?", path.name.lower()))


def _named_like_held_out(train: list[Path], entries: set[Path]) -> list[Path]:
    """Return the training files whose names suggest that they are meant to be held out.

    Examples are test.txt, test/a.txt, en/c4-test.3.txt beside en/c4-train.1.txt, and dev_matched.tsv beside train.tsv,
    but not test_utils.md. `entries` are the paths in `data.path`. A file that the user has listed there is meant to be
    trained on, whatever its name.
    """
    folders = [entry for entry in entries if entry.is_dir()]
    unnumbered = {file: re.sub(r"\d+", "0", str(file).lower()) for file in train}
    known = set(unnumbered.values())

    def is_suspect(file: Path) -> bool:
        relative = next((file.relative_to(top) for top in folders if file.is_relative_to(top)), Path(file.name))
        if is_named_as_held_out(Path(relative.parts[0])):
            return True
        path = unnumbered[file]
        for word in re.finditer(rf"(?<![a-z]){_HELD_OUT_WORD}(?![a-z])", path):
            as_train, rest = path[: word.start()] + "train", path[word.end() :]
            if as_train + rest in known or as_train + re.sub(r"^_[a-z]+", "", rest) in known:
                return True
        return False

    return [file for file in train if file not in entries and is_suspect(file)]


def _divide_by_name(files: list[Path], root: Path, exact_names: bool) -> tuple[list[Path], list[Path]]:
    """Return those `files` of the folder `root` that are named for training, and those named for validation.

    The names count only if some files are named train and others are named val or test. Otherwise all files are
    training files.
    """

    def split_name(file: Path) -> str:
        parts = [part.lower() for part in file.relative_to(root).parts]
        if exact_names:
            return parts[0].split(".")[0]
        # Unless the file is a shard, only a number or an extension may follow the split's name. So train-01.txt is
        # named after a split, and train-timetable.txt is not.
        if suffix(file) not in SHARD_SUFFIXES:
            return re.split(r"\.|[-_]\d", parts[0])[0]
        words = re.split(r"[-_./]", "/".join(parts))  # as in data/train-00000-of-00004.parquet
        return next((word for word in words if word in ("train", "test", *VAL_NAMES)), "")

    names = {file: split_name(file) for file in files} if root.is_dir() else {}
    if "train" not in names.values() or not {*VAL_NAMES, "test"} & set(names.values()):
        return files, []
    return [file for file in files if names[file] == "train"], [file for file in files if names[file] in VAL_NAMES]
