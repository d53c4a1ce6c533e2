"""Splits that stay put, fingerprints, and values that only look like data."""

import shutil
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness import Refusal
from harness.data.builtin import digits
from harness.data.formats import token_cache
from harness.data.holdout import Holdout, of_one_class
from harness.data.image_folder import image_folder
from harness.data.loading import fingerprints, splits
from harness.data.loading.order import stratified_holdout
from harness.data.mask_folder import mask_folder
from harness.data.text import text
from harness.data.text_table import text_table
from tests.data.shards import all_of, picture, sentences, write_rows
from tests.data.test_text import save_tokenizer, table, tokens_of
from tests.running import cli


def add_pictures(seeds, prefix=""):
    for seed in seeds:
        Path("pets", "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        Path("pets", "ab"[seed % 2], f"{prefix}{seed}.png").write_bytes(picture(seed))


def text_of(dataset):
    return bytes(token for _, targets in all_of(dataset) for token in targets.tolist() if token >= 0).decode()


def images_in(split):
    return {Path(file).read_bytes() for file in image_folder("pets", split, 8, val_fraction=0.25).paths}


def rows_in(split):
    return {
        row_texts[0].lower() for row_texts, _ in all_of(text_table("a.jsonl", split, "tokenizer", val_fraction=0.25))
    }


def documents_in(split):
    return set(text_of(text("a.jsonl", split, 1, val_fraction=0.25)).lower().split("\0")[1:-1])


@pytest.mark.parametrize("samples_in", [images_in, rows_in, documents_in])
def test_added_data_moves_nothing_and_duplicates_fall_on_one_side(samples_in):
    save_tokenizer("tokenizer", ["a"])
    rows = [{"text": sentence, "label": at % 2} for at, sentence in enumerate(sentences(120, words=1))]
    add_pictures(range(80)), write_rows("a.jsonl", rows[:80])
    train, val = samples_in("train"), samples_in("val")
    add_pictures(range(40, 120), "copy"), write_rows("a.jsonl", [*rows[:80], *rows[40:]])
    more_train, more_val = samples_in("train"), samples_in("val")
    assert train < more_train and val < more_val and not more_train & more_val
    assert 15 < len(more_val) < 45 and len(more_train | more_val) >= 118


def test_text_added_to_a_file_leaves_its_other_passages_where_they_were(monkeypatch):
    lines, found = sentences(4000), []
    for content, piece in ((lines[1000:3000], 2**18), (lines, 5000)):
        monkeypatch.setattr(token_cache, "_CHUNK_CHARACTERS", piece)
        Path("a.txt").write_text("\n".join(content))
        train, val = (text_of(text("a.txt", split, 7, val_fraction=0.2)) for split in ("train", "val"))
        assert 0 <= len("\n".join(content)) - len(train) - len(val) < 9 and 0.1 < len(val) / len(train) < 0.4
        found.append(set(val.splitlines()) & set(lines[1200:2800]))
    assert found[0] == found[1] != set()


@given(
    st.lists(st.integers(0, 2**64 - 1), min_size=2, max_size=30, unique=True),
    st.floats(0.001, 0.999),
    st.integers(0, 9),
)
def test_neither_side_is_empty_and_blocks_do_not_matter(digests, fraction, seed):
    digests, held = np.array(digests, np.uint64), Holdout(fraction, seed)
    (mask,) = held.masks(lambda: of_one_class([digests]), [])
    assert 0 < mask.sum() < len(mask)
    assert (np.concatenate(list(held.masks(lambda: of_one_class(np.array_split(digests, 3)), []))) == mask).all()


def test_the_first_releases_split_is_still_there():
    add_pictures(range(20))
    paths = sorted(map(str, Path("pets").glob("*/*")))
    mask = stratified_holdout([Path(file).parent.name for file in paths], 0.1, 0)
    assert image_folder("pets", "val", 8, split_by="position").paths == [
        file for file, is_held_out in zip(paths, mask, strict=True) if is_held_out
    ]
    Path("a.txt").write_text(content := "\n".join(sentences(2000)))
    assert (content + "\0").endswith(text_of(text("a.txt", "val", 8, split_by="position")))


def test_resume_and_eval_say_when_the_data_has_changed_and_not_when_it_has_moved():
    add_pictures(range(20))
    job = ["train", "model=cnn_small", "data=image_folder", "data.train_size=8", "trainer.batch_size=4", "engine=ddp"]
    job += ["hydra.run.dir=run", "resume=auto"]
    cli(*job, "data.root=pets", "trainer.max_steps=1")
    shutil.copytree("pets", "moved")
    assert "has changed" not in cli(*job, "data.root=moved", "trainer.max_steps=2")
    Path("moved/a/new.png").write_bytes(picture(99))
    assert "data.val has changed since the checkpoint" in cli("eval", "checkpoint=run")
    assert "data.train has changed since the checkpoint" in cli(
        *job, "data.root=moved", "trainer.max_steps=3", status=2
    )


def test_ones_own_dataset_is_known_by_what_it_holds():
    import datasets

    def digest(dataset):
        return fingerprints.of_split(splits.as_split("train", dataset, None, None, None))["train"]["digest"]

    forms = [
        lambda values: torch.utils.data.Subset(
            torch.utils.data.TensorDataset(torch.tensor(values), torch.zeros(3)), [0, 1]
        ),
        lambda values: [(value, "a") for value in values],
        lambda values: datasets.Dataset.from_dict({"x": values}),
    ]
    for make in forms:
        assert digest(make([1, 2, 3])) == digest(make([1, 2, 3])) != digest(make([1, 5, 3]))


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("Zażółć gęślą jaźń, to jest świetna książka.", "cp1250"),
        ("Bu ürün çok güzel, ışık hızında kargo. Teşekkürler!", "cp1254"),
        ("Это очень хороший фильм, всем советую.", "cp1251"),
        ("It costs £5.", "cp1252"),
        ("Это очень хороший фильм, всем советую.", "utf-16-le"),
        ("Plain English.", "utf-16-be"),
    ],
)
def test_no_encoding_is_guessed(content, encoding):
    Path("a.txt").write_bytes(f"one\n{content}".encode(encoding))
    with pytest.raises(Refusal, match=rf"a\.txt, .*line {1 if '16' in encoding else 2}: .*Set data\.encoding"):
        tokens_of("a.txt")
    for marked in ("utf-16", "utf-32", "utf-8-sig", encoding):  # a byte-order mark comes before the setting
        Path("a.txt").write_bytes(content.encode(marked))
        assert bytes(tokens_of("a.txt", encoding=encoding)).decode() == content + "\0"


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (("fine", "NA"), "line 14: the label 'NA' looks like a missing value"),
        (("fine", "#N/A"), "missing value"),
        (("Total", "99"), "line 14: this looks like a row of totals"),
        (("", "4.5"), "row of totals"),
        (("12 reviews", "18"), "row of totals"),
        (("all of them", "Grand Total"), "row of totals"),
    ],
)
def test_what_is_no_class_is_refused_dropped_or_kept(odd, cause):
    save_tokenizer("tokenizer", ["a"])
    Path("a.csv").write_text(
        table([*((sentence, 1 + at % 2) for at, sentence in enumerate(sentences(12))), odd]), newline=""
    )
    with pytest.raises(Refusal, match=cause):
        text_table("a.csv", "train", "tokenizer")
    dropped, kept = (text_table(None, "val", "tokenizer", "a.csv", odd_labels=policy) for policy in ("drop", "keep"))
    assert (len(dropped), dropped.classes) == (12, ["1", "2"]) and "1 row(s) with no real label" in dropped.notes[0]
    assert len(kept) == 13 and odd[1] in kept.classes


@pytest.mark.parametrize(
    ("last_rows", "cause"),
    [
        ([("in all", "18"), ("reviews", "12")], "line 14: this looks like a row of totals"),
        ([("fine", "1,000")] * 3, "whether the labels 1 and 1,000 are one class"),
    ],
)
def test_two_rows_of_totals_and_thousands_become_no_classes(last_rows, cause):
    save_tokenizer("tokenizer", ["a"])
    rows = [(sentence, 1 + at % 2) for at, sentence in enumerate(sentences(12))]
    Path("a.csv").write_text(table(rows + last_rows), newline="")
    with pytest.raises(Refusal, match=cause):
        text_table("a.csv", "train", "tokenizer")


@pytest.mark.parametrize(
    "build",
    [
        digits,
        partial(image_folder, "data"),
        partial(mask_folder, "data"),
        partial(text, "data", seq_len=8),
        partial(text_table, "data", tokenizer="tokenizer"),
    ],
)
def test_a_misnamed_split_never_gives_the_training_data(build):
    with pytest.raises(Refusal, match="no (split validation|validation split)"):
        build("validation")


def test_a_table_is_not_trained_on_the_validation_and_test_files_beside_it():
    save_tokenizer("tokenizer", ["a"])
    for name in ("train", "val", "test"):
        write_rows(f"set/{name}.jsonl", [{"text": f"{name} {label}", "label": label} for label in range(2)])
    for train_path in ("set", ["set/train.jsonl", "set/val.jsonl"]):
        training = text_table(train_path, "train", "tokenizer", val_path="set/val.jsonl")
        assert all_of(training) == [(["train 0"], 0), (["train 1"], 1)]


def save_colour_png(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([values] * 3))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


@pytest.mark.parametrize(
    ("name", "white", "peak"),
    [("a.tiff", 1, 1.01), ("a.tiff", 255, 1.01), ("a.png", 4095, 1), ("a.png", 65535, 1), ("colour.png", 4095, 1)],
)
def test_deep_images_share_the_range_of_the_training_data(name, white, peak):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    for split, top in (("train", peak), ("val", 0.05)):
        (path := Path("pets", split, "a", name)).parent.mkdir(parents=True)
        values = (ramp * top * white).astype(np.float32 if "tiff" in name else np.uint16)
        save_colour_png(path, values) if "colour" in name else Image.fromarray(values).save(path)
        dataset = image_folder("pets", split, 8, [0] * 3, [1] * 3)
        np.testing.assert_allclose(dataset[0][0][1], (ramp * top).clip(max=1), atol=0.003)
        assert f"{white} as white" in dataset.notes[-1]
    assert image_folder("pets", "val", 8, [0] * 3, [1] * 3, pixel_range=white / 20)[0][0].max() > 0.99
