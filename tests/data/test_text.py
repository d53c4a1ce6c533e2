import csv
import gzip
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import Refusal
from harness.data import labels
from harness.data.formats import text_files, token_cache
from harness.data.formats.index import IndexReport
from harness.data.text import text
from harness.data.text_table import labelled_samples
from tests.running import cli, refused, summary

DOCUMENTS = ["Déjà vu — once more.\nAnd a second line.", "Another “document”."]
ROWS = [
    ("Crème brûlée, “great”", "good"),
    ('said "no";\ntwice', "bad"),
    (" =1+1 ", "good"),
    ("007", "bad"),
    ("NA", "bad"),
]


def tokens_of(path, **options):
    """All of the text, through validation's windows."""
    dataset = text(path, "val", 8, val_fraction=1, **options)
    windows = [dataset[index] for index in range(len(dataset))]
    targets = torch.cat([target for _, target in windows])
    return [int(windows[0][0][0]), *targets[targets != -100].tolist()]


def read_labelled(path, text_column, label_column):
    samples = list(labelled_samples([path], text_column, label_column, None, None, None, IndexReport()))
    return [sample.values for sample in samples], [sample.label for sample in samples]


def save_tokenizer(folder, corpus):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(special_tokens=["<end>"], show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_every_form_of_the_same_documents_gives_the_same_tokens():
    expected = list("".join(document + "\0" for document in DOCUMENTS).encode())
    lines = "".join(json.dumps({"id": 1, "Text": document}) + "\r\n\r\n" for document in DOCUMENTS)
    Path("one.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    Path("folder/deep").mkdir(parents=True)
    Path("folder/a.TXT").write_bytes(DOCUMENTS[0].replace("\n", "\r\n").encode())
    Path("folder/deep/b.txt.gz").write_bytes(gzip.compress(DOCUMENTS[1].encode("utf-16")))
    Path("folder/.hidden.txt").write_text("no")
    assert tokens_of("one.jsonl.gz") == tokens_of("folder") == tokens_of("folder/**/*.[tT]*") == expected


def test_the_cache_is_reused_until_the_source_or_the_tokenizer_changes(monkeypatch):
    monkeypatch.setattr(token_cache, "_CHUNK_CHARACTERS", 50)
    content = "the cat sat  on the mat.\n\nthe end " * 20
    Path("a.txt").write_text(content)
    tokenizer = save_tokenizer("tokenizer", [content])
    assert tokens_of("a.txt", tokenizer="tokenizer") == [*tokenizer(content).input_ids, 0]
    (cached,) = Path("cache/tokens").glob("*-*")
    inode = cached.stat().st_ino
    tokens_of("a.txt", tokenizer="tokenizer")
    assert cached.stat().st_ino == inode
    Path("a.txt").write_text(content.replace("cat", "mat"))
    assert tokens_of("a.txt", tokenizer="tokenizer") == [*tokenizer(content.replace("cat", "mat")).input_ids, 0]
    assert len(list(Path("cache/tokens").glob("*-*"))) == 2
    tokenizer = save_tokenizer("tokenizer", ["the mat sat on. end\n"])
    assert tokens_of("a.txt", tokenizer="tokenizer") == [*tokenizer(content.replace("cat", "mat")).input_ids, 0]


@pytest.mark.parametrize(("dtype", "top"), [("uint16", 50257), ("uint16", 5), ("uint32", 50257), ("uint32", 150000)])
def test_ready_made_tokens(dtype, top):
    tokens = np.random.default_rng(0).integers(0, top, 100).astype(dtype)
    tokens.tofile("a.bin")
    np.save("a.npy", tokens)
    assert tokens_of("a.bin") == tokens_of("a.npy") == tokens.tolist()
    np.save("rows.npy", np.asfortranarray(tokens.reshape(4, 25)))
    assert tokens_of("rows.npy") == tokens.tolist()
    assert text("a.npy", "train", 8).vocab_size == text("rows.npy", "train", 8).vocab_size == tokens.max() + 1


def test_training_and_validation_do_not_overlap():
    Path("set").mkdir()
    np.arange(0, 100, dtype="uint16").tofile("set/train.bin")
    np.arange(100, 120, dtype="uint16").tofile("set/val.bin")
    np.arange(120, 140, dtype="uint16").tofile("set/test.bin")
    for path, first_held in (("set", 100), ("set/train.bin", 80)):
        train, val = (text(path, split, 8, val_fraction=0.2) for split in ("train", "val"))
        assert (
            max(targets.max() for _, targets in map(train.__getitem__, range(len(train)))) < first_held == val[0][0][0]
        )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"short", "too few for one sequence"),
        ("a.txt", b"", "0 tokens"),
        ("a.txt", "é\n".encode() + b"\xe9\n", "a.txt, line 2: not valid utf-8"),
        ("a.txt.gz", gzip.compress(bytes(range(32, 99)) * 99)[:-9], "incomplete gzip"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }', "a.jsonl, line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no text under 'text'. The keys there are: body"),
        ("a.jsonl", b'{"text": "' + b"a" * 999 + b'"}', "line 1: longer than the limit"),
        ("a.bin", b"abc", "cut short"),
    ],
)
def test_bad_text_is_refused(name, content, cause, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD", 500)
    Path(name).write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        text(name, "train", 8)


def table(rows=ROWS, header=("text", "label"), above="", **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return above + file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        table().encode(),
        table(delimiter=";").encode("utf-8-sig"),
        table(delimiter="\t").encode("utf-16"),
        table(delimiter="|").encode("utf-32"),
        table(lineterminator="\n", quoting=csv.QUOTE_ALL).encode(),
        table(above="Reviews, by label\r\n;;\r\n\r\n", delimiter=";").encode(),
        table([ROWS[0], ("", ""), (), *ROWS[1:]], header=(" Text ", "LABEL")).encode(),
        table([(label, 1, text, "") for text, label in ROWS], header=("label", "id", "text", "")).encode(),
        gzip.compress(table().encode()),
    ],
)
def test_tables_as_people_save_them(content):
    Path("a.csv").write_bytes(content)
    assert read_labelled(Path("a.csv"), "text", "label") == ([[text] for text, _ in ROWS], [label for _, label in ROWS])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text("ab é,;\t|\"'\n=", max_size=8), min_size=1, max_size=5), st.sampled_from(",;|"))
def test_text_stays_the_text_that_was_typed(texts, delimiter):
    texts = [*texts, "a column with no text at all is refused"]
    Path("a.csv").write_bytes(table([(text, "x") for text in texts], delimiter=delimiter).encode())
    assert read_labelled(Path("a.csv"), "text", "label")[0] == [[text] for text in texts]


def test_unquoted_tsv_and_json_lines():
    Path("a.tsv").write_text('a\tb\tlabel\n"Hi," he said\tx\t1.0\n5" nail\ty\t0\n')
    Path("a.jsonl").write_text(
        '{"a": "\\"Hi,\\" he said", "b": "x", "label": 1}\n{"a": "5\\" nail", "B": "y", "label": 0}'
    )
    for name in ("a.tsv", "a.jsonl"):
        assert read_labelled(Path(name), ["a", "b"], "label") == (
            [['"Hi," he said', "x"], ['5" nail', "y"]],
            ["1", "0"],
        )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Title\nreview;label\na;b\n", "a.csv, line 2: no column 'text'. The columns are: review, label"),
        ("text,label\na,b\nc, d,e\n", "line 3: 3 cell"),
        ('text,label\na,b\n"c,d\ne,f\n', "line 3: unexpected end"),
        ("text,label,notes\na,b,\nHello, world,b,\n", "line 3: 4 cell"),
        ("text,label\na,\n", "line 2: the 'label' cell is empty"),
        ("text,label\na,good\nb,Good\n", "line 3: the label 'Good' is 'good' on line 2"),
        ("text,text,label\na,b,c\n", "2 columns are called 'text'"),
        ('text\tlabel\n"a\tx\nb"\ty\n', "line 3.*data.quoted"),
        ("text,label\n", "no rows"),
        ("text,label\n,a\n,b\n", "'text' is empty in every row"),
        ("PK\x03\x04", "spreadsheet"),
    ],
)
def test_broken_tables_are_refused_with_the_line(content, cause):
    Path("a.csv").write_text(content)
    with pytest.raises(Refusal, match=cause):
        read_labelled(Path("a.csv"), "text", "label")


def test_a_classifier_learns_from_a_table_and_exports():
    rows = [(f"{'very ' * (index % 3)}{word} film", word) for index in range(12) for word in ("good", "bad")]
    Path("a.csv").write_text(table(rows), newline="")
    tokenizer = save_tokenizer("tiny", [text for text, _ in rows])
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("tiny")
    common = ["train", "model=hf_classifier", "model.name=tiny", "data=text_table", "data.train_path=a.csv"]
    cli(
        *common,
        "launch.nproc=2",
        "trainer.batch_size=8",
        "trainer.max_steps=30",
        "trainer.val_every=30",
        "data.split_by=position",
        "optimizer.lr=0.01",
        "hydra.run.dir=run",
    )
    assert summary("run")["metrics"]["val/f1"] == 1 and summary("run")["classes"] == ["bad", "good"]
    cli("export", "run", "out")
    assert transformers.pipeline("text-classification", "out")("very good film")[0]["label"] == "good"
    Path("new.csv").write_text("id;Text\n1;very good film\n2;=1+1\n3;very bad film\n")
    cli("predict", "checkpoint=run", "input=new.csv", "predictions=new.out.csv")
    rows = list(csv.reader(Path("new.out.csv").read_text("utf-8-sig").splitlines()))
    assert [rows[1][1:3], rows[2][1], rows[3][1:3]] == [["very good film", "good"], "'=1+1", ["very bad film", "bad"]]
    Path("b.csv").write_text("text,label\na,dull\n")
    assert "training data lacks: dull" in refused(*common, "data.val_path=b.csv")


@pytest.mark.exhaustive
def test_a_gpt_trains_on_a_text_file():
    Path("my text=1.txt").write_text("abcdefgh" * 400)
    common = ["train", "model=gpt_tiny", "model.width=16", "task=causal_lm", "data=text", "data.path=my text=1.txt"]
    cli(
        *common,
        "data.seq_len=16",
        "trainer.batch_size=8",
        "trainer.max_steps=40",
        "optimizer.lr=0.01",
        "launch.nproc=2",
        "hydra.run.dir=run",
    )
    assert summary("run")["metrics"]["val/accuracy"] > 0.9 and len(os.listdir("cache/tokens")) == 2
    assert "256 token ids, but the model only 100" in refused(*common, "model.vocab_size=100", "trainer.batch_size=2")


def test_labels_of_one_value_have_one_order():
    assert labels.in_order(["1", "b", "001", "01", "0"], None) == ["0", "001", "01", "1", "b"]
