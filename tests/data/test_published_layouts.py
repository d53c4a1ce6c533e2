"""Text data as it is published: held-out files are never trained on, and each set is read as the user means."""

import json
from pathlib import Path

import pytest

from harness.data.formats import locations
from harness.errors import BlockingNote


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("".join(json.dumps({"text": f"{name} {number}"}) + "\n" for number in range(20)))


@pytest.mark.parametrize(
    ("path", "names", "is_held_out"),
    [
        ("a", ["c4-train.00001-of-01024.jsonl", "c4-validation.00000-of-00008.jsonl"], True),
        ("a", ["data/train-00000-of-00002.jsonl", "data/dev-00000-of-00001.jsonl"], True),
        ("a", ["en/train/0.jsonl", "en/test/3.jsonl"], True),
        ("a", ["train.jsonl", "dev_matched.jsonl"], True),
        ("a/**/*.jsonl", ["train/0.jsonl", "validation/1.jsonl"], True),
        ("a", ["trains.jsonl", "test_utils.jsonl", "docs/devices.jsonl"], False),
    ],
)
def test_files_that_are_named_as_held_out_stop_the_run(path, names, is_held_out):
    write(*(f"a/{name}" for name in names))
    notes = [note for note in locations.split_files(path, None, (".jsonl",)).notes if isinstance(note, BlockingNote)]
    assert [names[-1] in note for note in notes] == [True] * is_held_out
