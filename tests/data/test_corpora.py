"""Parquet, Arrow and tar shards give what the plain formats give."""

import csv
import io
import os
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from harness import Refusal
from harness.data.chat import chat
from harness.data.image_shards import image_table, webdataset
from harness.data.text import text
from harness.data.text_pairs import text_pairs
from harness.data.text_table import text_table
from tests.data.shards import all_of, picture, sentences, write_rows, write_tar
from tests.data.test_text import save_tokenizer, tokens_of
from tests.running import cli, summary

FORMATS = ["a.parquet", "a.arrow", "a.feather", "a.tar", "a.tar.gz", "a.json"]
PLAIN = {"size": 8, "mean": [0, 0, 0], "std": [1, 1, 1], "val_fraction": 1}


@pytest.mark.parametrize("name", FORMATS)
def test_texts_tables_pairs_and_chats_from_every_format(name):
    texts = sentences(30)
    rows = [
        {"Text": sentence, "label": at % 3, "prompt": f"q{at} ", "completion": sentence}
        for at, sentence in enumerate(texts)
    ]
    write_rows(name, rows), write_rows("a.jsonl", rows), save_tokenizer("tokenizer", texts)
    assert bytes(tokens_of(name)).decode() == "".join(f"{sentence}\0" for sentence in texts)
    table = text_table(None, "val", "tokenizer", val_path=name)
    assert all_of(table) == [([sentence], at % 3) for at, sentence in enumerate(texts)]
    assert table.classes == ["0", "1", "2"]
    pairs = text_pairs(None, "val", "tokenizer", val_path=name, source_column="prompt", target_column="text")
    assert all_of(pairs) == [(row["prompt"], row["Text"]) for row in rows]
    torch.testing.assert_close(*(all_of(chat(file, "train", "tokenizer")) for file in (name, "a.jsonl")))


def test_lists_ranges_and_the_hubs_folders():
    for number, content in enumerate("abc"):
        write_tar(f"part-{number:02d}.tar", [("0.txt", content * 9), ("._0.txt", b"\xff")])
    write_rows("d.parquet", [{"text": "d"}])
    assert bytes(tokens_of(["part-{01..02}.tar", "*.parquet", "part-01.tar"])) == b"b" * 9 + b"\0" + b"c" * 9 + b"\0d\0"
    with pytest.raises(Refusal, match="part-03.tar, but no such file"):
        tokens_of("part-{01..03}.tar")
    for split in ("train", "validation", "test"):
        write_rows(f"set/data/{split}-00000-of-00001.parquet", [{"text": split * 5}])
    Path("set/README.md").write_text("about")
    assert bytes(tokens_of("set")) == b"validation" * 5 + b"\0"
    assert len(text("set", "train", 5)) == 5
    assert "would be trained on" in text("set/data/*.parquet", "train", 5).notes[0]


def test_null_texts_are_counted():
    write_rows("a.parquet", [{"text": "a" * 9, "label": 0}, {"text": None, "label": 1}])
    save_tokenizer("tokenizer", ["a"])
    assert "1 record(s) whose text is null" in text("a.parquet", "val", 8, val_fraction=1).notes[0]
    assert (
        "1 row(s) of a.parquet have a label but no text" in text_table(None, "val", "tokenizer", "a.parquet").notes[0]
    )


def pixels_of(content):
    return torch.from_numpy(np.array(Image.open(io.BytesIO(content)))).permute(2, 0, 1) / 255


def write_images(kind):
    contents, names = [picture(at) for at in range(12)], ["ant", "bee", "cat"] * 4
    pairs = list(enumerate(zip(contents, names, strict=True)))
    if kind == "hub.parquet":
        features = datasets.Features(
            {"img": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "ant", "bee"])}
        )
        columns = {"img": [{"bytes": content, "path": None} for content in contents], "label": names}
        datasets.Dataset.from_dict(columns, features).to_parquet(kind)
    elif kind == "bytes.arrow":
        write_rows(kind, [{"image": content, "label": name} for _, (content, name) in pairs])
    elif kind == "folders.tar":
        write_tar(kind, [(f"./{name}/{at}.PNG", content) for at, (content, name) in pairs])
    else:  # a sample's members lie far apart
        labels = [(f"{at}.cls", f"{name}\n") if at % 2 else (f"{at}.json", {"label": name}) for at, (_, name) in pairs]
        write_tar(kind, [*((f"{at}.png", content) for at, (content, _) in pairs), *reversed(labels)])
    return contents, names


@pytest.mark.parametrize("kind", ["hub.parquet", "bytes.arrow", "folders.tar", "apart.tar", "apart.tgz"])
def test_images_from_shards(kind):
    contents, names = write_images(kind)
    dataset = (image_table if kind.endswith(("parquet", "arrow")) else webdataset)(kind, "val", **PLAIN)
    assert [dataset.classes[label] for _, label in all_of(dataset)] == names
    assert dataset.classes == (["cat", "ant", "bee"] if "hub" in kind else ["ant", "bee", "cat"])
    torch.testing.assert_close([image for image, _ in all_of(dataset)], list(map(pixels_of, contents)))
    is_copied = any(contents[0] in path.read_bytes() for path in Path("cache/samples").iterdir())
    assert is_copied != kind.endswith(".tar")


def test_a_replaced_image_changes_the_fingerprint_of_the_table_that_names_it():
    def fingerprint_with(content):
        Path("0.png").write_bytes(content)
        return image_table("paths.parquet", "val", **PLAIN).fingerprint

    Path("1.png").write_bytes(picture(1))
    write_rows("paths.parquet", [{"image": f"{number}.png", "label": number} for number in range(2)])
    first = fingerprint_with(picture(0))
    assert fingerprint_with(picture(2)) != first
    assert fingerprint_with(picture(0)) == first


def captioned(record):
    return record["__key__"], record["txt"], record["json"]["id"], record["png"]


def test_a_function_of_ones_own_makes_the_samples():
    members = [
        (f"{at}.{kind}", member)
        for at in range(3)
        for kind, member in (("png", picture(at)), ("txt", "é"), ("json", {"id": at}))
    ]
    write_tar("a.tar", members)
    dataset = webdataset("a.tar", "val", val_fraction=1, transform=f"{__name__}.captioned")
    assert all_of(dataset) == [(str(at), "é", at, picture(at)) for at in range(3)]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("a.tar", lambda raw: raw[:2048], "a.tar is damaged or cut short"),
        ("a.tar", lambda raw: raw[:1024] + b"x" * 512 + raw[1536:], "no member and no end at byte 1024"),
        ("a.tar", lambda raw: raw + raw, "joined by cat"),
        ("a.tar", lambda raw: b"<html>", "not a tar file"),
        ("a.tar.gz", lambda raw: raw[:-200], "damaged or cut short"),
        ("a.parquet", lambda raw: raw[:-9], "a.parquet is damaged"),
        ("a.arrow", lambda raw: raw[:-99], "a.arrow is damaged"),
    ],
)
def test_a_damaged_shard_is_never_read_in_part(name, damage, cause):
    write_rows(name, [{"text": sentence} for sentence in sentences(20)])
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    with pytest.raises(Refusal, match=cause):
        tokens_of(name)
    assert not [entry for entry in os.listdir("cache/tokens") if not entry.endswith(".lock")]


@pytest.mark.parametrize(
    "names",
    [["train/cat/1.png", "val/cat/2.png"], ["cat/images/1.png", "dog/images/2.png"], ["a/1.png", "a/2.png", "a/2.cls"]],
)
def test_folders_that_are_not_plainly_classes_are_refused(names):
    write_tar("a.tar", [(name, "0" if "cls" in name else picture(at)) for at, name in enumerate(names)])
    with pytest.raises(Refusal, match="is not labelled as sample"):
        webdataset("a.tar", "train")


def test_a_damaged_image_is_named_or_skipped():
    write_tar("a.tar", [(f"{at % 2}/{at}.png", picture(at)[: 40 if at == 2 else None]) for at in range(4)])
    with pytest.raises(Refusal, match="a.tar, sample 0/2"):
        all_of(webdataset("a.tar", "val", **PLAIN))
    dataset = webdataset("a.tar", "val", skip_damaged=True, **PLAIN)
    assert len(all_of(dataset)) == 3 and "skipped 1 damaged" in dataset.notes[0]


def test_training_on_shards_and_predicting_from_parquet():
    def plain(colour, at):
        Image.new("RGB", (8 + at, 8), colour).save(file := io.BytesIO(), "png")
        return file.getvalue()

    colours = ["blue", "red"]
    write_tar("shards/0.tar", [(f"{colour}/{at}.png", plain(colour, at)) for colour in colours for at in range(12)])
    settings = ["data.train_size=8", "data.val_fraction=0.3", "trainer.batch_size=4", "trainer.max_steps=20"]
    settings += ["optimizer.lr=0.01", "trainer.val_every=20", "launch.nproc=2", "loader.workers=1"]
    cli("train", "model=cnn_small", "data=webdataset", "data.path=shards", *settings, "hydra.run.dir=run")
    assert summary("run")["metrics"]["val/accuracy"] == 1
    write_rows("new.parquet", [{"photo": plain(colour, 40)} for colour in ("red", "blue", "red")])
    cli("predict", "checkpoint=run", "input=new.parquet", "predictions=out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["prediction"] for row in rows] == ["red", "blue", "red"] and rows[1]["sample"].endswith("row 2")
